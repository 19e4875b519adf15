"""Statistics in several networks, of the best policy, of other runs, and of an earlier format."""

import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl import objectives as torchrl_objectives

from tests.helpers import (
    TINY,
    arguments,
    assert_same,
    assert_same_run,
    metrics,
    newest_checkpoint,
    refusal,
    summary,
    train,
)
from tests.scaled_envs import PLACES, PLAYED, Gauge
from trl_components import assembly, cli, load_policy, modules, objectives, settings
from trl_components.collectors import GymCollector
from trl_components.datasets import load_dataset
from trl_components.errors import InputError
from trl_components.modules.encoders.scaling import FixedScalings
from trl_components.process.seeding import derive_seed
from trl_components.protocols import Scaling

SHORT = "warmup_steps=20 total_steps=40 updates_per_step=0.1"
WRAPPED, PLAIN = f"{PLACES['wrapper'].settings} {SHORT}", f"env.id=tests.scaled_envs:Gauge {SHORT}"
OLD = Path(__file__).parents[1] / "fixtures/format-2"


def run_with(make_loss, folder, more=""):
    """Train a loss that is made from the settings and an actor, and return it."""
    made = []

    @assembly.recipe(settings.SACSettings)
    def main(cfg):
        encoder = assembly.build_encoder(cfg, Gauge.observation_space)
        actor = modules.DeterministicActor(encoder, Gauge.action_space, hidden=cfg.hidden)
        made.append(make_loss(cfg, actor))
        learner, collector = (
            assembly.build_learner(cfg, made[0]),
            assembly.build_collector(cfg, actor),
        )
        replay = assembly.build_replay(cfg, collector)
        with assembly.open_run(cfg) as run:
            run.track(policy=actor, collector=collector, learner=learner, replay=replay)
            while run.active:
                replay.extend(collector.collect(run.frames_due))
                for batch in replay.batches(run.updates_due):
                    learner.update(batch)
                run.report()
            run.finish()

    PLAYED.clear()
    main(f"{TINY} {PLAIN} normalize=true {more} run_dir={folder}".split())
    return made[0]


def separate_critics(cfg, actor):
    encoder = assembly.build_encoder(cfg, Gauge.observation_space)
    return objectives.TD3Loss(
        actor, modules.CriticEnsemble(encoder, Gauge.action_space, hidden=cfg.hidden)
    )


def moments(loss, name):
    return [x for key, x in loss.state_dict().items() if key.endswith(f"moments.0.{name}")]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for name, more in (("wrapped", WRAPPED), ("other", f"{WRAPPED} seed=1"), ("plain", PLAIN)):
        train("sac", folder / name, more)
    return folder


def test_each_network_s_normaliser_counts_each_step_once(tmp_path, sources):
    loss = run_with(separate_critics, tmp_path, f"data.source={sources / 'plain'}")
    logged = load_dataset(sources / "plain", Gauge.observation_space, Gauge.action_space)
    seen = np.concatenate([logged["observation"], [shown for shown, *_ in PLAYED[:40]]])
    assert moments(loss, "count") == [80, 80]
    for mean, deviation in zip(moments(loss, "mean"), moments(loss, "std"), strict=True):
        assert mean == pytest.approx(seen.mean(0)) and deviation == pytest.approx(seen.std(0), 1e-5)
    more = f"data.source={sources / 'plain'} resume=true total_steps=60"
    assert moments(run_with(separate_critics, tmp_path, more), "count") == [100, 100]


def test_the_copies_in_one_of_torchrl_s_losses_are_fitted_too(tmp_path):
    class Value(torch.nn.Module):
        def __init__(self, encoder):
            super().__init__()
            self.encoder, self.linear = encoder, torch.nn.Linear(3, 1)

        def forward(self, observation, action):
            features = self.encoder.encode({"observation": observation})
            return self.linear(torch.cat([features, action], -1))

    def make_loss(cfg, actor):
        keys = ["observation", "action"], ["state_action_value"]
        critic = TensorDictModule(Value(actor.encoder.sibling()), *keys)
        return torchrl_objectives.TD3Loss(actor, critic, bounds=(-1.0, 1.0))

    loss = run_with(make_loss, tmp_path)
    expected = np.mean([shown for shown, *_ in PLAYED[:40]], 0)
    means = torch.cat([x.reshape(-1, 2) for x in moments(loss, "mean")])
    assert len(means) == 6 and means.numpy() == pytest.approx(np.tile(expected, (6, 1)))


def test_a_loaded_teacher_keeps_its_statistics(tmp_path):
    train("sac", tmp_path / "teacher", f"{PLAIN} normalize=true")

    def make_loss(cfg, actor):
        loss = separate_critics(cfg, actor)
        loss.teacher = load_policy(tmp_path / "teacher").actor
        return loss

    assert moments(run_with(make_loss, tmp_path / "run", "total_steps=30"), "count") == [30, 30, 40]


def test_the_best_policy_goes_with_the_statistics_that_it_was_scored_with(tmp_path, capsys):
    more = f"{WRAPPED} control.every=10 control.episodes=1 control.keep=best"
    more += " checkpoint.policy_every=10"
    best = train("sac", tmp_path / "whole", f"{more} total_steps=80")["best_step"]
    kept, then = load_policy(tmp_path / "whole"), load_policy(tmp_path / "whole", step=best)
    assert best <= 60
    np.testing.assert_equal(kept.observation_statistics, then.observation_statistics)
    cli.main(["eval", str(tmp_path / "whole"), "--step", str(best)])
    assert f"Return {summary(tmp_path / 'whole')['eval_return']:.2f} (" in capsys.readouterr().out
    train("sac", tmp_path / "parts", f"{more} total_steps=70")
    cli.main(["resume", str(tmp_path / "parts"), "total_steps=80"])
    policy = load_policy(tmp_path / "parts")
    np.testing.assert_equal(policy.observation_statistics, then.observation_statistics)


def test_a_run_under_wrappers_resumes_exactly(tmp_path):
    train("sac", tmp_path / "whole", f"{WRAPPED} total_steps=60 log.every=20")
    train("sac", tmp_path / "parts", f"{WRAPPED} log.every=20")
    cli.main(["resume", str(tmp_path / "parts"), "total_steps=60"])
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_a_single_instance_learns_nothing_from_its_turns_in_evaluation(tmp_path):
    more = f"{WRAPPED} eval.every=15 eval.env.kwargs.centre=0 control.every=10 control.episodes=1"
    for name in ("true", "false"):
        train("sac", tmp_path / name, f"{more} env.single_instance={name}")
    assert_same(*(newest_checkpoint(tmp_path / x)["parts"]["replay"] for x in ("true", "false")))


def test_held_out_states_are_scaled_as_the_policy_s_are(tmp_path):
    raw = GymCollector("CartPole-v1", frames_per_batch=500, seed=derive_seed(0, "held out"))
    wrapper = "env.wrappers=[gymnasium.wrappers:NormalizeObservation]"
    train("rainbow", tmp_path, f"env.id=CartPole-v1 {wrapper} {SHORT} seed=0")
    values = load_policy(tmp_path).q_values(raw.collect()["observation"][0], raw=True)
    assert metrics(tmp_path)[-1]["eval_q"] == pytest.approx(values.max(1).mean(), abs=1e-5)


@pytest.fixture
def two_tasks(tmp_path):
    (tmp_path / "tasks.yaml").write_text("tasks: [{kwargs: {centre: 30}}, {kwargs: {centre: -30}}]")
    return f"scenario={tmp_path / 'tasks.yaml'}"


@pytest.mark.parametrize(("method", "means"), [("scratch", [30, -30]), ("finetune", [0, 0])])
def test_tasks_share_statistics_only_if_they_share_a_policy(method, means, tmp_path, two_tasks):
    train("continual", tmp_path / "run", f"{WRAPPED} {two_tasks} method={method}")
    found = [load_policy(tmp_path / "run", task=k).observation_statistics[0] for k in (0, 1)]
    assert [x["mean"][0] for x in found] == pytest.approx(means, abs=2)


@pytest.mark.parametrize(("reset", "count"), [("true", 40), ("false", 80)])
def test_reward_statistics_last_as_long_as_the_critics(reset, count, tmp_path, two_tasks):
    more = f"{two_tasks} method=finetune normalize_rewards=std reset_critics={reset}"
    train("continual", tmp_path / "run", f"{WRAPPED} {more}")
    parts = newest_checkpoint(tmp_path / "run")["parts"]
    assert parts["replay"]["rewards"]["moments"][0] == count
    assert parts["collector"]["statistics"][0]["values"]["count"] == pytest.approx(count, abs=0.01)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (f"{PLAIN} init_from=@/wrapped", "of NormalizeObservation, and this environment has no"),
        (f"{WRAPPED} init_from=@/plain", "of no normaliser, and this environment has NormalizeObs"),
        (f"{WRAPPED} data.source=@/plain", "observations and new ones would be in different units"),
        (f"{WRAPPED} data.source=@/wrapped init_from=@/other", "by different statistics"),
        (f"{WRAPPED} eval.env.wrappers=[]", "and eval.env has no normaliser"),
    ],
)
def test_statistics_that_do_not_fit_are_refused_early(more, message, sources, tmp_path, capsys):
    assert message in refusal(capsys, arguments("sac", tmp_path, more.replace("@", str(sources))))
    assert not (tmp_path / "metrics.csv").exists()


def test_a_source_is_read_in_the_units_of_the_environment(sources, tmp_path):
    data = f"data.source={sources / 'wrapped'} data.updates=1 total_steps=0 normalize=true"
    for name, env, mean in (("raw", PLAIN, 30), ("scaled", WRAPPED, 0)):
        train("sac", tmp_path / name, f"{env} {data}")
        fitted = load_policy(tmp_path / name).actor.encoder.normalizer.moments[0]
        assert fitted.count == 40 and fitted.mean == pytest.approx([mean] * 2, abs=2)


def test_a_run_of_format_2_keeps_its_statistics(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    run = shutil.copytree(OLD / "normalized", tmp_path / "run")
    cli.main(["eval", str(run)])
    assert f"Return {summary(run)['eval_return']:.2f}" in capsys.readouterr().out
    assert "earlier release" in refusal(capsys, ["dataset", run, "old-v0"])
    assert "resume it once" in refusal(capsys, ["export", run])
    (before,) = load_policy(run).observation_statistics
    cli.main(["resume", str(run)])
    policy, raw = load_policy(run), np.float32([0.6, 0.8, 1])
    np.testing.assert_equal(policy.observation_statistics, [before])
    expected = policy.act((raw - before["mean"]) / np.sqrt(before["var"] + 1e-8))
    assert policy.act(raw, raw=True) == pytest.approx(expected)
    cli.main(["resume", str(run), "total_steps=80"])
    rewards, observations = newest_checkpoint(run)["parts"]["collector"]["statistics"]
    counts = [x["values"]["count"] for x in (rewards, observations)]
    assert counts == pytest.approx([80, 80 + 6], abs=0.01)  # Each episode's start counts too.
    assert "earlier release" in refusal(capsys, ["dataset", run, "mixed-v0"])


def test_a_run_of_format_2_is_a_source_of_data(tmp_path):
    run = OLD / "normalized"
    data = f"data.source={run}", "data.updates=1", "total_steps=0", f"run_dir={tmp_path}"
    cli.main(["sac", "--config", str(run / "config.yaml"), *data])
    np.testing.assert_equal(*(load_policy(x).observation_statistics for x in (run, tmp_path)))


def test_earlier_tasks_of_format_2_say_that_their_statistics_are_lost(tmp_path):
    run = shutil.copytree(OLD / "normalized_tasks", tmp_path / "run")
    cli.main(["resume", str(run)])
    assert load_policy(run).observation_statistics
    with pytest.warns(match="did not keep its observation statistics"):
        load_policy(run, task=0)


def test_a_file_can_take_what_the_outermost_wrapper_gives(tmp_path):
    train("sac", tmp_path, "env.wrappers=[gymnasium.wrappers:NormalizeObservation]")
    cli.main(["export", str(tmp_path), "--as-wrapped"])
    seen = torch.tensor([[0.5, -1.0, 2.0]])
    found = torch.export.load(tmp_path / "policy.pt2").module()(seen)
    assert found.numpy() == pytest.approx(load_policy(tmp_path).act(seen.numpy()), abs=1e-6)


def test_raw_rewards_are_not_mixed_with_those_of_a_wrapper_outside_the_normaliser(tmp_path, capsys):
    clip = "{name:'gymnasium.wrappers:ClipReward',kwargs:{min_reward:-1}}"
    train("sac", tmp_path / "a", f"env.wrappers=[gymnasium.wrappers:NormalizeReward,{clip}]")
    later = arguments("sac", tmp_path / "b", f"env.wrappers=[{clip}] data.source={tmp_path / 'a'}")
    assert "this run's go through gymnasium.wrappers.ClipReward" in refusal(capsys, later)


@pytest.mark.parametrize(("first", "second"), [("fixed", "bare"), ("bare", "fixed")])
def test_a_fixed_scaling_on_one_side_only_is_refused(first, second, tmp_path, capsys):
    here, there = (f"[tests.scaled_envs:{name}]" for name in (first, second))
    train("sac", tmp_path / "a", f"{PLAIN} env.wrappers={here}")
    uses = [f"env.wrappers={there} {x}={tmp_path / 'a'}" for x in ("init_from", "data.source")]
    for use in (*uses, f"env.wrappers={here} eval.env.wrappers={there}"):
        assert "ObservationNorm" in refusal(
            capsys, arguments("sac", tmp_path / "b", f"{PLAIN} {use}")
        )


def test_raw_observations_do_not_undo_an_outer_wrapper(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    delay = "{name:'gymnasium.wrappers:DelayObservation',kwargs:{delay:2}}"
    train("sac", tmp_path / "a", f"env.wrappers=[gymnasium.wrappers:NormalizeObservation,{delay}]")
    later = arguments("sac", tmp_path / "b", f"env.wrappers=[{delay}] data.source={tmp_path / 'a'}")
    assert "this run's go through gymnasium.wrappers.DelayObservation" in refusal(capsys, later)
    dataset = ["dataset", tmp_path / "a", "delayed-v0"]
    for command in (dataset, [*dataset, "--episodes", "1"]):
        assert "from before DelayObservation" in refusal(capsys, command)


def test_critics_that_were_trained_on_another_scale_of_rewards_are_named(tmp_path, recwarn):
    train("sac", tmp_path / "a", "normalize_rewards=std")
    for scale in (1, 10):
        more = f"normalize_rewards=std reward_scale={scale} init_from={tmp_path / 'a'}"
        train("sac", tmp_path / str(scale), more)
        assert any("critics start wrong" in str(x.message) for x in recwarn) == (scale != 1)


class Calibrates(gym.wrappers.NormalizeObservation):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps > 15:
            self.update_running_mean = False
        return super().step(action)


def test_a_normaliser_that_froze_itself_stays_frozen_after_a_resume(tmp_path):
    settings = f"{PLAIN} env.wrappers=[{__name__}:Calibrates]"
    train("sac", tmp_path / "whole", f"{settings} total_steps=60")
    train("sac", tmp_path / "parts", settings)
    train("sac", tmp_path / "parts", f"{settings} total_steps=60 resume=true")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def clipped_at(limit):
    return f"env.wrappers=[{{name:gymnasium.wrappers:ClipReward,kwargs:{{min_reward:{limit}}}}}]"


class Cubed(gym.ActionWrapper):
    def action(self, action):
        return action**3


class Shaped(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + 1, *rest


@pytest.mark.parametrize(
    ("theirs", "ours", "is_refused"),
    [
        (clipped_at(-1), "", True),
        (f"env.wrappers=[{__name__}:Cubed]", "", True),
        (clipped_at(-1), clipped_at(-2), True),
        ("", f"env.wrappers=[{__name__}:Shaped]", True),
        (clipped_at(-1), "env.wrappers=[{gymnasium.wrappers.ClipReward:{min_reward:-1}}]", False),
        (clipped_at(-1), "total_steps=0 data.updates=2", False),
        ("env.wrappers=[gymnasium.wrappers:RecordEpisodeStatistics]", "", False),
    ],
)
def test_a_source_must_have_had_the_wrappers_that_change_steps(
    theirs, ours, is_refused, tmp_path, capsys
):
    train("sac", tmp_path / "a", f"{PLAIN} {theirs}")
    settings = f"{PLAIN} data.source={tmp_path}/a {ours}"
    if is_refused:
        assert "different units" in refusal(capsys, arguments("sac", tmp_path / "b", settings))
    else:
        assert train("sac", tmp_path / "b", settings)["updates"] == 2


def test_going_online_by_resuming_compares_reward_wrappers(tmp_path, capsys):
    train("sac", tmp_path / "a", f"{PLAIN} {clipped_at(-1)}")
    train("sac", tmp_path / "b", f"{PLAIN} data.source={tmp_path}/a total_steps=0 data.updates=2")
    assert "different units" in refusal(capsys, ["resume", tmp_path / "b", "total_steps=40"])


class Negated(gym.ObservationWrapper):
    def observation(self, observation):
        return -observation


def test_a_run_without_an_environment_is_scored_through_its_sources_wrappers(tmp_path, capsys):
    kept, clip = (
        f"{__name__}:Negated,{__name__}:Cubed",
        "{gymnasium.wrappers.ClipReward:{min_reward:-1}}",
    )
    train(
        "sac",
        tmp_path / "a",
        f"env.wrappers=[{clip},{kept},gymnasium.wrappers:NormalizeObservation]",
    )
    offline = f"data.source={tmp_path}/a total_steps=0 data.updates=2"
    score = train("sac", tmp_path / "b", f"{offline} env.id=Pendulum-v1 env.wrappers=[{kept}]")
    train("sac", tmp_path / "c", offline)
    capsys.readouterr()
    cli.main(["eval", str(tmp_path / "c"), "--env", "Pendulum-v1"])
    assert f"Return {score['eval_return']:.2f}" in capsys.readouterr().out


def test_a_normaliser_that_a_hook_froze_stays_frozen_after_a_resume(tmp_path):
    @assembly.recipe(settings.SACSettings)
    def main(cfg):
        encoder = assembly.build_encoder(cfg, Gauge.observation_space)
        actor = modules.DeterministicActor(encoder, Gauge.action_space, hidden=[4])
        critics = modules.CriticEnsemble(encoder.sibling(), Gauge.action_space, hidden=[4])
        learner = assembly.build_learner(cfg, objectives.TD3Loss(actor, critics))
        collector = assembly.build_collector(cfg, actor)
        with assembly.open_run(cfg) as run:
            run.track(policy=actor, collector=collector, learner=learner)
            while run.active:
                collector.collect(run.frames_due)
                if run.steps == 20:
                    encoder.normalizer.frozen = True
                run.report()
            run.finish()
        counts.append(encoder.normalizer.moments[0].count)

    counts, given = [], f"env.id=tests.scaled_envs:Gauge normalize=true run_dir={tmp_path}"
    for steps in (30, 60):
        main.run(f"{given} eval.episodes=1 resume=true total_steps={steps}".split())
    assert counts == [20, 20]


class Far(gym.Env):
    """Its place varies by 1, where float32 has steps of 0.5."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(None)[0], {}

    def step(self, action):
        return 5.4e6 + self.np_random.random(1), 0.0, False, False, {}


def test_raw_observations_that_float32_would_blur_are_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    far = f"env.id={__name__}:Far env.kwargs.max_episode_steps=5"
    train("sac", tmp_path / "run", f"{far} env.wrappers=[gymnasium.wrappers:NormalizeObservation]")
    assert "small differences" in refusal(capsys, ["dataset", str(tmp_path / "run"), "far-v0"])
    with pytest.raises(InputError, match="small differences"):
        FixedScalings({"observation": [Scaling(mean=5.4e6, std=0.3)]})


def test_a_source_with_a_wrapper_on_the_other_side_of_the_normaliser_is_refused(tmp_path, capsys):
    clip = "{gymnasium.wrappers.ClipReward:{min_reward:-1}}"
    scale = "gymnasium.wrappers.NormalizeReward"
    train("sac", tmp_path / "a", f"{PLAIN} env.wrappers=[{clip},{scale}]")
    settings = f"{PLAIN} env.wrappers=[{scale},{clip}] data.source={tmp_path}/a"
    assert "different units" in refusal(capsys, arguments("sac", tmp_path / "b", settings))
