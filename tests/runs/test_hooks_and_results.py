"""A hook's change to the weights is for the training that follows, and never a run's result."""

import pytest
import torch

from tests.helpers import assert_same, assert_same_run, metrics, newest_checkpoint
from tests.recipes.test_own_method import ROOT, script, tiny
from trl_components import cli, load_policy

SAC, CONTINUAL = ((ROOT / f"recipes/{name}.py").read_text() for name in ("sac", "continual"))
OPEN, SHORT = "        run.track(", "env.kwargs.max_episode_steps=8 normalize=true"
RESET = """        fresh = {name: x.clone() for name, x in actor.state_dict().items()}
        run.every(100, lambda run: actor.load_state_dict(fresh) and {"resets": run.steps / 100})
        run.every(100, lambda run: critics.net[0].weight.data.mul_(0.5))
"""


@pytest.fixture
def play(tmp_path):
    """Runs SAC, with or without hooks that reset it every 100 steps."""

    def play(name, settings, hooks=RESET, *edits):
        main = script(tmp_path, SAC, (OPEN, hooks + OPEN), *edits)["main"]
        return main.run(tiny(tmp_path / name, f"{SHORT} lr=0.01 {settings}"))

    return play


def outputs(folder, **options):
    policy = load_policy(folder, **options)
    return [*policy.act([1, 0, 0]), *policy.q_values([1, 0, 0])]


@pytest.mark.parametrize(
    "settings",
    [
        "eval.every=100 checkpoint.every=100",
        "eval.every=0",
        "total_steps=105",
        "total_steps=300 eval.every=100 eval.stop_return=-1e6",
        "control.every=50 control.episodes=1",
        "env.single_instance=true eval.every=100 total_steps=104",
    ],
)
def test_the_result_is_that_of_a_run_without_the_hook(settings, play, tmp_path, capsys):
    expected = play("plain", f"{settings} total_steps=100", "")["eval_return"]
    folder = tmp_path / "run"
    for again in ("", "resume=true"):
        assert play("run", f"{settings} {again}")["eval_return"] == expected
        assert metrics(folder)[-1]["eval_return"] == expected
        assert [row["resets"] for row in metrics(folder) if "resets" in row] == [1]
        assert outputs(folder) == outputs(tmp_path / "plain")
    weights = (newest_checkpoint(x)["parts"]["learner"] for x in (folder, tmp_path / "plain"))
    assert_same(*(each["loss"] for each in weights))
    cli.main(["eval", str(folder)])
    assert f"Return {expected:.2f} (" in capsys.readouterr().out


def test_so_is_a_snapshot_and_the_result_of_a_loop_that_breaks(play, tmp_path):
    expected = play("plain", "", "")["eval_return"]
    leave = "run.report()\n", "run.report()\n            if run.steps == 100: break\n"
    result = play("run", "total_steps=200 checkpoint.policy_every=100", RESET, leave)
    assert result["eval_return"] == expected
    assert outputs(tmp_path / "run", step=100) == outputs(tmp_path / "plain")


@pytest.mark.parametrize("first", [100, 105])
def test_an_extended_run_goes_on_from_the_reset(first, play, tmp_path):
    in_loop = (
        "run.report()\n",
        """run.report()
            if run.steps == 100:
                actor.load_state_dict(fresh)
                critics.net[0].weight.data.mul_(0.5)
""",
    )
    play("by hand", "total_steps=130", RESET.splitlines(keepends=True)[0], in_loop)
    play("whole", "total_steps=130 checkpoint.every=100")
    play("parts", f"total_steps={first}")
    play("parts", "total_steps=130 resume=true")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert outputs(tmp_path / "parts") == outputs(tmp_path / "by hand")


def test_a_run_that_failed_between_two_hooks_still_ends_as_trained(play, tmp_path):
    play("plain", "", "")
    with pytest.raises(ZeroDivisionError):
        play("run", "", RESET + "        run.every(100, lambda run: 1 / 0)\n")
    play(
        "run",
        "resume=true",
        RESET + "        run.every(100, lambda run: actor.net[2].reset_parameters())\n",
    )
    assert outputs(tmp_path / "run") == outputs(tmp_path / "plain")


def test_a_task_is_scored_as_trained_and_the_next_starts_from_the_reset(tmp_path):
    loop, start = "        for task in range", "            collector, replay, learner ="
    hook = "        run.every(100, lambda run: run.policy.net[2].bias.data.fill_(9))\n"
    seen = "            SEEN.append(run.policy.net[2].bias.clone())\n"
    settings = f"{SHORT} method=finetune tasks=[{{name:a}},{{name:b}}] control.every=0"
    plain = script(tmp_path, CONTINUAL)["main"].run(tiny(tmp_path / "plain", settings))
    main = script(tmp_path, CONTINUAL, (loop, hook + loop), (start, seen + start))["main"]
    biases = main.function.__globals__["SEEN"] = []
    result = main.run(tiny(tmp_path / "run", settings))
    assert result["returns"][0] == plain["returns"][0]
    assert torch.equal(biases[1], torch.full((2,), 9.0))


def test_a_layer_of_another_shape_stays_and_is_scored_as_it_is_saved(play, tmp_path):
    hook = """        from torch import nn
        def widen(run):
            actor.net[0], actor.net[2] = nn.Linear(3, 5), nn.Linear(5, 2)
        run.every(100, widen)
"""
    due = play("plain", "eval.every=100", "")["eval_return"]
    assert play("run", "eval.every=100", hook)["eval_return"] != due
