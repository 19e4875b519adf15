"""Logged actions of any space, and steps that were logged in another rhythm."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from tests.chooser import SPACES, Chooser
from tests.helpers import arguments, refusal, train
from trl_components import assembly, cli, load_policy, modules, settings
from trl_components.collectors import GymCollector
from trl_components.datasets import load_dataset
from trl_components.errors import InputError
from trl_components.settings.loading import load_settings
from trl_components.spaces import same_spaces

ENV = "env.id=tests.chooser:Chooser"


def saved(tmp_path, **arrays):
    observations = np.linspace(-1, 1, 6).reshape(3, 2)
    steps = {"observations": observations[:-1], "next_observations": observations[1:]}
    steps |= {"rewards": [0, 0], "terminals": [False, False]}
    np.savez(tmp_path / "data.npz", **steps | arrays)
    return tmp_path / "data.npz"


@pytest.mark.parametrize(
    "arrays",
    [
        {"actions": [[3, 0.5, 1, 0], [1, 2, 0, 0]]},
        {"actions/gear": [3, 1], "actions/rest/0": [0.5, 2], "actions/rest/1": [[1, 0], [0, 0]]},
    ],
)
def test_nested_actions_are_read_by_their_parts_or_in_the_stored_form(arrays, tmp_path):
    logged = load_dataset(saved(tmp_path, **arrays), Chooser.observation_space, SPACES["mixed"])
    assert logged["action"].tolist() == [[3, 0.5, 1, 0], [1, 2, 0, 0]]


@pytest.mark.parametrize(
    ("space", "actions", "said"),
    [
        ("mixed", [[3, 0.5, 1, 0], [0, 2, 0, 0]], "Row 1 of actions/gear holds 0"),
        ("mixed", [[1.5, 0.5, 1, 0], [1, 2, 0, 0]], "not a whole number"),
        ("multi_discrete", [[5, -1], [2, 0]], "Row 1 of actions holds 2"),
    ],
)
def test_a_logged_choice_that_is_no_option_is_refused(space, actions, said, tmp_path):
    with pytest.raises(InputError, match=said):
        load_dataset(saved(tmp_path, actions=actions), Chooser.observation_space, SPACES[space])


def as_dataset(tmp_path, monkeypatch, settings):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    train("sac", tmp_path / "run", f"{ENV} {settings}")
    cli.main(["dataset", str(tmp_path / "run"), "mixed-v0"])
    return "data.source=mixed-v0 total_steps=0 data.updates=5"


def test_a_dataset_keeps_nested_actions_and_their_masks(tmp_path, monkeypatch):
    offline = as_dataset(tmp_path, monkeypatch, "env.kwargs.masked=true")
    sides = Chooser.observation_space, SPACES["mixed"]
    ours, theirs = (load_dataset(x, *sides)["action"] for x in (tmp_path / "run", "mixed-v0"))
    assert torch.equal(ours, theirs) and ours.shape == (100, 4)
    train("sac", tmp_path / "offline", offline)
    action = load_policy(tmp_path / "offline").act([0, 0], action_mask=[0, 1, 0, 1, 1, 1, 1])
    assert action["gear"] == 2


def test_a_runs_actions_are_found_by_name_in_a_dict_of_another_order(tmp_path):
    train("sac", tmp_path, ENV)
    reordered, observed = spaces.Dict([*SPACES["mixed"].items()][::-1]), Chooser.observation_space
    usual, other = (
        load_dataset(tmp_path, observed, x)["action"] for x in (SPACES["mixed"], reordered)
    )
    assert torch.equal(other, usual.roll(-1, 1))
    assert not same_spaces((observed, reordered), (observed, SPACES["mixed"]))


def test_a_dataset_keeps_its_repeat(tmp_path, monkeypatch, capsys):
    offline = as_dataset(tmp_path, monkeypatch, "env.action_repeat=2")
    assert "has env.action_repeat=2" in refusal(capsys, arguments("sac", tmp_path / "a", offline))
    assert train("sac", tmp_path / "b", f"{offline} env.action_repeat=2")["updates"] == 5


def test_repeats_are_refused_beside_masks(tmp_path, capsys):
    argv = arguments("sac", tmp_path, f"{ENV} env.kwargs.masked=true env.action_repeat=2")
    assert "does not combine with action masks" in refusal(capsys, argv)


def test_a_cost_that_repeated_actions_would_lose_is_refused():
    cfg = load_settings(settings.SACSettings, {"env.action_repeat": 2})
    with pytest.raises(InputError, match=r"only the last step's info\['cost'\]"):
        assembly.build_collector(cfg, None, info_keys=["cost"])


@pytest.mark.parametrize("answer", ["auto", False])
def test_terminal_rows_in_disorder_need_their_timeouts(answer, tmp_path):
    observations = np.random.default_rng(0).uniform(-1, 1, (2, 40, 2))
    steps = dict(zip(("observations", "next_observations"), observations, strict=True))
    steps |= {"actions": np.zeros(40), "rewards": np.ones(40), "terminals": np.arange(40) % 10 == 0}
    sides = Chooser.observation_space, SPACES["discrete"]
    with pytest.raises(InputError, match="not in the order of their episodes"):
        load_dataset(saved(tmp_path, **steps), *sides, limit_is_terminal=answer)
    marked = saved(tmp_path, **steps, timeouts=np.arange(40) % 20 == 0)
    assert load_dataset(marked, *sides, limit_is_terminal=False)["next", "terminated"].sum() == 2


def test_a_runs_steps_keep_the_masks_that_they_were_chosen_under(tmp_path):
    train("sac", tmp_path, f"{ENV} env.kwargs={{space:discrete,masked:true,length:1}}")
    given = {"env.id": "tests.chooser:Chooser", "data.source": str(tmp_path)}
    given |= {"env.kwargs": {"space": "discrete", "masked": True}, "replay.capacity": 100}
    cfg = load_settings(settings.SACSettings, given)
    actor = modules.ChoiceActor(*assembly.env_spaces(cfg))
    steps = assembly.build_replay(cfg, assembly.build_collector(cfg, actor)).logged[:]
    assert steps["action_mask"].gather(1, steps["action"][:, None] + 2).all()
    assert steps["action_mask"].mean() < 0.8


def test_without_an_environment_a_mask_in_the_observation_counts_the_actions(tmp_path):
    steps = {"observations/action_mask": np.eye(4)[[0, 1, 2, 0]], "actions": [0, 1, 2, 0]}
    np.savez(tmp_path / "log.npz", **steps, rewards=np.ones(4), terminals=[0] * 4, timeouts=[0] * 4)
    train("dqn", tmp_path / "run", f"data.source={tmp_path}/log.npz total_steps=0 data.updates=1")
    policy = load_policy(tmp_path / "run")
    assert policy.act({"action_mask": np.eye(4)}).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("name", "sign", "cause"),
    [
        ("infos/action_mask", 1, "makes 3 moves illegal"),
        ("infos/action_mask_before", 1, "has no infos/action_mask"),
        ("observations/action_mask", -1, "negative number"),
    ],
)
def test_logged_masks_that_would_be_misread_are_refused(name, sign, cause, tmp_path, capsys):
    actions = [0, 1, 2, 0]
    steps = {"observations/x": np.arange(4.0), name: sign * np.eye(3)[actions], "actions": actions}
    steps |= {"rewards": np.ones(4), "terminated": [0, 0, 0, 1], "truncated": np.zeros(4)}
    np.savez(tmp_path / "logs.npz", **steps)
    offline = f"data.source={tmp_path}/logs.npz total_steps=0 data.updates=5"
    assert cause in refusal(capsys, arguments("dqn", tmp_path / "run", offline))


def test_a_mask_in_the_observation_that_is_added_to_logits_is_refused():
    space = spaces.Dict(action_mask=spaces.Box(-1e9, 0, (2,)))
    shown = {"action_mask": np.float32([0, -1e9])}
    env = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda _: shown, space)
    with pytest.raises(InputError, match="negative number"):
        GymCollector(env, frames_per_batch=1).collect()
