"""A run that stops and goes on is the run that never stopped."""

import itertools
import random
import signal
import time

import pytest

from tests import helpers
from tests.helpers import (
    MODERN,
    SMALL,
    arguments,
    assert_same_run,
    in_new_process,
    start_process,
    train,
    wait_for,
)
from trl_components import cli
from trl_components.runs import Run

COMMON = "log.every=100 eval.every=200"
# Each stops mid-episode, and its buffer has wrapped by the end.
RUNS = {
    "sac": "replay.n_step=3 replay.prioritized=true env.num_envs=2",
    "td3": "env.kwargs.max_episode_steps=70 control.every=100 control.episodes=1",
    "td7": "target_delay=30 control.every=100 control.episodes=1 replay.n_step=2",
    "drqv2": f"{helpers.LAMP} noise.steps=300 updates_per_step=0.2",
    "iql": f"{helpers.PENDULUM_LOGS} env.id=Pendulum-v1 replay.n_step=2 policy_delay=2",
    "goal_sac": "env.kwargs.max_episode_steps=30",
    "language_sac": "hindsight.success_reward=1",
    "dqn": "epsilon.steps=300 target_period=30 dueling=true replay.n_step=2",
    "rainbow": "env.id=trl/Catch-v0 env.kwargs.size=36 auxiliary.byol=1 auxiliary.reward=1 "
    "target_period=30 batch_size=4 updates_per_step=0.2",
    "vaml": "updates_per_step=0.5 model.fit_every=70 model.likelihood_steps=150 model.max_epochs=2 "
    "model.hidden=[8] rollout.per_step=3 rollout.keep_steps=90 rollout.length=2 distractors=2 "
    "model.head=mixture model.termination=learned",
}
MORE = [
    ("sac", f"preset=fast {SMALL} lr_schedule.kind=cosine lr_schedule.updates=300 env.num_envs=2"),
    ("td3", f"{MODERN} critic.head=quantile critic.atoms=5 critic.backbone=residual"),
    ("goal_sac", f"{MODERN} env.id=tests.toys:PointGoal-v0 her.moving_share=0.5"),
    ("sac", f"preset=xqc {SMALL} compile=true"),
    ("sac", "env.id=HalfCheetah-v5"),
    ("sac", "env.id=tests.chooser:Chooser env.kwargs={masked:true,length:7}"),
    ("sac", "compile=true"),
    ("sac", "env.id=HalfCheetah-v5 compile=true"),
    ("td3", "env.id=tests.toys:PointGoal-v0 her.strategy=future replay.n_step=2 env.num_envs=3"),
]


def test_every_recipe_is_covered():
    # `continual` has a budget for each task, so it cannot be extended: see the test below.
    assert {*RUNS, "continual"} == cli.RECIPES.keys()


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "settings"), [*RUNS.items(), *MORE])
def test_400_steps_equal_200_and_200_more_in_a_new_process(recipe, settings, tmp_path):
    whole = train(recipe, tmp_path / "whole", f"{COMMON} {settings} total_steps=400")
    train(recipe, tmp_path / "parts", f"{COMMON} {settings} total_steps=200")
    in_new_process("resume", tmp_path / "parts", "total_steps=400")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    resumed = helpers.summary(tmp_path / "parts")
    assert all(resumed[key] == whole[key] for key in ("eval_return", "env_steps", "updates"))
    assert whole["updates"] > 0 and whole["compiled"] == ("compile=true" in settings)


def test_hipss_resumes_with_a_writer_that_is_training_and_labelling(tmp_path):
    settings = f"{COMMON} env.id=tests.toys:Signpost-v0 hindsight.method=hipss"
    settings += " hindsight.fit_every=40 hindsight.fit_updates=8"

    def writer_updates_and_labels():
        state = helpers.newest_checkpoint(tmp_path / "parts")["parts"]["replay"]["storage"]
        state = state["hindsight"]
        return state["writer"]["optimizer"]["state"][0]["step"], len(state["slots"])

    train("language_sac", tmp_path / "whole", f"{settings} total_steps=480")
    train("language_sac", tmp_path / "parts", f"{settings} total_steps=320")
    before = writer_updates_and_labels()
    in_new_process("resume", tmp_path / "parts", "total_steps=480")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert all(0 < old < new for old, new in zip(before, writer_updates_and_labels(), strict=True))


@pytest.mark.parametrize(
    "settings",
    [
        "method=packnet algorithm=td3 control.every=40 control.episodes=1",
        "method=ewc fisher_states=4",
        "method=scratch normalize=true",
    ],
)
def test_continual_resumes_within_tasks_and_within_fine_tuning(
    settings, tmp_path, monkeypatch, capsys
):
    settings = f"{settings} total_steps=85 finetune_updates=150"
    settings += " env.kwargs.max_episode_steps=25 log.every=20"
    train("continual", tmp_path / "whole", settings)
    report, rounds, stops = Run.report, itertools.count(1), []

    def report_with_signals(run):
        # A task has nine rounds of steps, and PackNet two more of fine-tuning.
        if next(rounds) in (7, 10, 14, 19, 24):
            signal.raise_signal(signal.SIGTERM)
        report(run)

    with monkeypatch.context() as patch:
        patch.setattr(Run, "report", report_with_signals)
        for _ in range(5):
            argv = arguments("continual", tmp_path / "parts", f"{settings} resume=true")
            helpers.refusal(capsys, argv, code=143)
            stops.append(
                helpers.newest_checkpoint(tmp_path / "parts")["parts"]["sequence"]["finetune_left"]
            )
    assert None in stops and (50 in stops) == ("packnet" in settings)
    in_new_process("resume", tmp_path / "parts")
    cli.main(["resume", str(tmp_path / "parts")])  # A finished run stays as it is.
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert (
        helpers.summary(tmp_path / "whole")["returns"]
        == helpers.summary(tmp_path / "parts")["returns"]
    )
    assert "total_steps cannot change" in helpers.refusal(
        capsys, ["resume", tmp_path / "parts", "total_steps=99"]
    )


def test_a_run_can_stop_during_warm_up_and_inside_a_round(tmp_path):
    settings = "log.every=40 normalize=true env.num_envs=2"
    train("sac", tmp_path / "whole", f"{settings} total_steps=130")
    train("sac", tmp_path / "parts", f"{settings} total_steps=3")
    for total in (23, 87, 87, 130):
        cli.main(["resume", str(tmp_path / "parts"), f"total_steps={total}"])
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_evaluation_and_checkpoints_do_not_change_training_but_the_seed_does(tmp_path):
    for name, settings in {
        "a": "",
        "b": "eval.every=20 checkpoint.every=30",
        "c": "seed=1",
    }.items():
        train("sac", tmp_path / name, settings)
    a, b, c = (helpers.newest_checkpoint(tmp_path / name)["parts"]["learner"] for name in "abc")
    helpers.assert_same(a, b)
    assert a["loss"]["log_alpha"] != c["loss"]["log_alpha"]


@pytest.mark.slow
def test_twenty_kills_at_random_moments_change_nothing(tmp_path):
    settings = "log.every=10 checkpoint.every=20 total_steps=900 updates_per_step=0.5 resume=true"
    folder, chance, mid_save = tmp_path / "run", random.Random(0), 0

    def unfinished_files():
        return set(folder.glob("checkpoints/.*"))

    for kill in range(20):
        stale, saved = unfinished_files(), set(folder.glob("checkpoints/step-*"))
        process = start_process(cli.main, arguments("sac", folder, settings))
        if kill % 3 == 0:
            wait_for(lambda stale=stale: unfinished_files() - stale, process)
        else:
            wait_for(lambda saved=saved: set(folder.glob("checkpoints/step-*")) - saved, process)
            time.sleep(chance.uniform(0, 0.15))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        mid_save += bool(unfinished_files())
    train("sac", folder, settings)
    train("sac", tmp_path / "whole", f"{settings} checkpoint.every=0")
    assert_same_run(tmp_path / "whole", folder)
    assert mid_save > 0 and not unfinished_files() and len(list(folder.glob("checkpoints/*"))) == 2
