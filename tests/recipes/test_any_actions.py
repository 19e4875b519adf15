"""Runs on actions of every kind: what they learn, and what their policies give."""

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv
from safetensors.torch import load_file

from tests.chooser import SPACES, Chooser, distance, obeys
from tests.helpers import metrics, train
from trl_components import cli, load_policy

ENV = "env.id=tests.chooser:Chooser"
LEARN = f"{ENV} hidden=[32,32] batch_size=64 lr=0.005 gamma=0.5 replay.capacity=2000 log.every=100"
LEARN += " total_steps=700 warmup_steps=200 eval.episodes=10"
FIRST = np.array([-1, 0], np.float32)


@pytest.mark.parametrize("name", SPACES)
def test_sac_learns_the_best_action_of_any_space(name, tmp_path):
    summary = train(
        "sac", tmp_path, f"{LEARN} env.kwargs.space={name} optim.alpha.lr=0.03 tau=0.05"
    )
    assert summary["eval_return"] > {"boxes": -0.6, "mixed": -0.3}.get(name, -1e-9)
    env, action = Chooser(name), (policy := load_policy(tmp_path)).act(FIRST)
    assert env.action_space.contains(action)
    assert distance(env.action_space, action, env.goals[0]) < 0.25
    values = policy.q_values([-1, 2 / 3], env.goals[0])  # On the last step, that costs nothing.
    assert values == pytest.approx(np.zeros_like(values), abs=0.3)


def test_discrete_sac_becomes_nearly_greedy_under_its_defaults(tmp_path):
    train("sac", tmp_path, f"{LEARN} env.kwargs.space=discrete optim.alpha.lr=0.05 tau=0.05")
    assert metrics(tmp_path)[-1]["entropy"] == pytest.approx(0.2 * np.log(4), abs=0.1)
    drawn = load_policy(tmp_path).act([FIRST] * 500, deterministic=False)
    assert (drawn == Chooser("discrete").goals[0]).mean() > 0.88


@pytest.mark.parametrize("settings", ["", "dueling=true replay.prioritized=true double=false"])
def test_dqn_learns_the_true_values(settings, tmp_path):
    settings += " env.kwargs.space=discrete updates_per_step=1 target_period=20"
    assert train("dqn", tmp_path, f"{LEARN} {settings}")["eval_return"] == 0
    truth = -1.0 * (np.arange(-2, 2) != Chooser("discrete").goals[0])
    assert load_policy(tmp_path).q_values(FIRST) == pytest.approx(truth, abs=0.1)


def test_dqn_explores_less_as_its_schedule_says(tmp_path):
    settings = "env.kwargs.space=discrete epsilon.end=0 epsilon.steps=600 target_period=20"
    train("dqn", tmp_path, f"{LEARN} {settings} total_steps=800")
    returns = {row["env_steps"]: row["train_return"] for row in metrics(tmp_path)}
    assert returns[400] == pytest.approx(-3 * 0.75 * (1 - 350 / 600), abs=0.35)
    assert returns[800] == 0


def test_a_saved_policy_and_its_exports_give_nested_actions_under_a_mask(tmp_path):
    train("sac", tmp_path, f"{ENV} env.kwargs.masked=true")
    policy, space = load_policy(tmp_path), SPACES["mixed"]
    mask = {"gear": [0, 0, 1], "rest": (None, np.array([0, 1]))}
    action = policy.act(FIRST, action_mask=mask)
    assert space.contains(action) and obeys(space, action, mask)
    assert policy.act([FIRST] * 3, action_mask=[mask] * 3)["gear"].tolist() == [3] * 3
    batched = {"gear": np.array([[1, 0, 0], [0, 1, 0]]), "_gear": np.ones(2, bool)}
    assert policy.act([FIRST] * 2, action_mask=batched)["gear"].tolist() == [1, 2]
    assert policy.q_values(FIRST, action_mask=mask) == pytest.approx(policy.q_values(FIRST, action))

    inputs = {"observation": FIRST[None], "action_mask": np.float32([[0, 0, 1, 1, 0, 0, 1]])}
    for name in ("policy.pt2", "policy.onnx"):
        cli.main(["export", str(tmp_path), "--out", str(tmp_path / "out" / name)])
    program = torch.export.load(tmp_path / "out/policy.pt2").module()
    exported = program(*map(torch.tensor, inputs.values()))
    session = onnxruntime.InferenceSession(tmp_path / "out/policy.onnx")
    gear, *rest = session.run(["action.gear", "action.rest.0", "action.rest.1"], inputs)
    for found in (exported, {"gear": gear, "rest": rest}):
        row = {"gear": int(found["gear"][0]), "rest": [np.asarray(x[0]) for x in found["rest"]]}
        assert spaces.flatten(space, row) == pytest.approx(spaces.flatten(space, action), abs=1e-5)


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("sac", "env.kwargs.masked=true memory={cell:gru,size:4,window:2,burn_in:1}"),
        (
            "sac",
            "critic.members=3 subset_size=2 env.action_repeat=2 env.num_envs=2",
        ),
        ("td3", "env.kwargs.space=boxes"),
        ("td7", "env.kwargs.space=boxes control.episodes=1"),
        (
            "dqn",
            "env.kwargs={space:discrete,masked:true} memory={cell:gru,size:4,window:2,burn_in:1}",
        ),
        ("continual", "method=ewc fisher_states=2 tasks=[{},{}]"),
    ],
)
def test_other_parts_take_such_actions(recipe, settings, tmp_path):
    assert train(recipe, tmp_path, f"{ENV} {settings}")["updates"] > 0
    cli.main(["export", str(tmp_path)])


def test_an_exported_dqn_takes_the_best_legal_action(tmp_path):
    train("dqn", tmp_path, "env.id=tests.recipes.test_any_actions:MaskedCartPole dueling=true")
    cli.main(["export", str(tmp_path)])
    seen = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
    masks = torch.tensor([[1.0, 1], [1, 0], [0, 1]]).repeat(2, 1)
    values = load_policy(tmp_path).q_values(seen.numpy(), action_mask=np.ones((6, 2)))
    best = torch.tensor(values).masked_fill(masks == 0, -torch.inf).argmax(1)
    assert torch.equal(torch.export.load(tmp_path / "policy.pt2").module()(seen, masks), best)


class MaskedCartPole(CartPoleEnv):
    def reset(self, **options):
        return super().reset(**options)[0], {"action_mask": [1, 1]}

    def step(self, action):
        return *super().step(action)[:4], {"action_mask": [1, 1]}


def test_safetensors_alone_reads_the_actor_under_its_own_names(tmp_path):
    train("dqn", tmp_path)
    weights = load_policy(tmp_path).actor.state_dict()
    torch.testing.assert_close(load_file(tmp_path / "policy.safetensors"), dict(weights))
