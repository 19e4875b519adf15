"""Agents with memory."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from torch.testing import assert_close
from torchrl import envs

from tests import tensor_envs
from tests.helpers import arguments, assert_same_run, box, refusal, train
from tests.toys import Counter
from trl_components import cli, load_policy, modules, objectives
from trl_components.collectors import GymCollector
from trl_components.data import ReplayBuffer, ReplayStorage
from trl_components.errors import InputError
from trl_components.modules.encoders import gru

MEMORY = "memory.cell=gru memory.size=16 memory.window=9 memory.burn_in=2"
CUE = "env.id=tests.toys:Cue batch_size=144 hidden=[32] lr=0.005 warmup_steps=180 total_steps=900"
CUE += " updates_per_step=0.4 eval.episodes=40 replay.capacity=999"


def test_the_unrolled_cell_and_its_gradients_are_torchs():
    cell, x = torch.nn.GRU(3, 4).double(), torch.randn(6, 2, 3).double().requires_grad_()
    gates = torch.nn.functional.linear(x, cell.weight_ih_l0, cell.bias_ih_l0)
    results, weights = (
        [gru.unroll(gates, cell.weight_hh_l0, cell.bias_hh_l0), cell(x)[0]],
        torch.randn(6, 2, 4),
    )
    assert_close(*results)
    assert_close(
        *(torch.autograd.grad((y * weights).sum(), [x, *cell.parameters()]) for y in results)
    )


@pytest.mark.parametrize("n_step", [1, 2])
def test_a_window_gives_the_states_that_the_policy_had_while_acting(n_step):
    """Also after a reset, and with noise, so that the action taken is not the policy's own."""
    env = Counter(4)
    encoder = modules.MemoryEncoder(env.observation_space, env.action_space, size=3)
    actor = modules.DeterministicActor(encoder, env.action_space, hidden=[4])
    keys = ["recurrent_state", ("next", "recurrent_state")]
    collector = GymCollector(env, actor, frames_per_batch=8, exploration_noise=1, policy_keys=keys)
    steps = collector.collect()[0]
    states = steps["next", "recurrent_state"].view(2, 4, 3)
    replay = ReplayBuffer(ReplayStorage(9, window=6, n_step=n_step, gamma=1))
    replay.extend(steps.exclude(*keys))
    batch = replay[torch.tensor([0, 7])]
    assert_close(encoder.encode(batch)[:, :4, 1:], states)
    assert_close(encoder.encode(batch["next"])[:, : 4 - n_step, 1:], states[:, n_step:])
    assert_close(encoder.encode(batch["next"])[..., :1], batch["next", "observation"])


def test_torchrls_rollout_carries_our_state_with_the_encoders_primer():
    encoder = modules.MemoryEncoder(box(2), box(1), size=3)
    actor = modules.DeterministicActor(encoder, box(1), hidden=[4])
    transforms = envs.Compose(envs.InitTracker(), encoder.make_tensordict_primer())
    env = envs.TransformedEnv(tensor_envs.Native(2), transforms)
    theirs = env.rollout(7, actor, break_when_any_done=False)
    ours = GymCollector(tensor_envs.Vector(2), actor, frames_per_batch=14).collect()
    assert_close(ours["action"], theirs["action"])


def test_a_workspace_with_stored_states_is_not_taken_for_windows():
    encoder = modules.MemoryEncoder(box(1), box(1), size=3)
    actor, keys = modules.DeterministicActor(encoder, box(1), hidden=[4]), encoder.carried
    steps = GymCollector(Counter, actor, frames_per_batch=4, policy_keys=keys).collect()
    for batch in (steps, steps[0]):
        with pytest.raises(InputError, match="Give the ReplayStorage a window"):
            encoder.sibling().encode(batch)


@pytest.mark.parametrize("kind", [objectives.TD3Loss, objectives.RainbowLoss])
def test_padding_changes_no_loss_and_no_metric(kind):
    actions = box(1) if kind is objectives.TD3Loss else gym.spaces.Discrete(2)
    encoder = modules.MemoryEncoder(box(1), actions, size=3)
    if kind is objectives.TD3Loss:
        networks = (
            x(encoder.sibling(), actions, hidden=[4])
            for x in (modules.DeterministicActor, modules.CriticEnsemble)
        )
        loss = kind(*networks, policy_noise=0)
    else:
        loss = kind(modules.RainbowNetwork(encoder, actions, hidden=[4], v_min=-9, v_max=9)).eval()
    steps, outputs = (
        GymCollector(Counter(3, action_space=actions), frames_per_batch=6).collect(),
        [],
    )
    for window in (3, 7):
        replay = ReplayBuffer(ReplayStorage(9, window=window))
        replay.extend(steps)
        outputs.append(loss(replay[torch.tensor([0, 3])]).to_dict())
    assert_close(*outputs)
    with pytest.raises(InputError, match="Give the ReplayStorage a window"):
        loss(steps[0])


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("sac", "alpha.init=0.02"),
        ("td3", "exploration_noise=0.5"),
        ("rainbow", "env.kwargs.discrete=true v_min=-1 v_max=1 atoms=11 target_period=20"),
    ],
)
def test_only_an_agent_with_memory_acts_on_a_cue_from_eight_steps_before(
    recipe, settings, tmp_path
):
    assert train(recipe, tmp_path / "with", f"{CUE} {settings} {MEMORY}")["eval_return"] > 0.8
    if recipe == "sac":
        assert train(recipe, tmp_path / "without", f"{CUE} {settings}")["eval_return"] < 0.4


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [("td3", ""), ("rainbow", ""), pytest.param("sac", "compile=true", marks=pytest.mark.slow)],
)
def test_it_resumes_inside_an_episode(recipe, settings, tmp_path):
    settings += f" {MEMORY} env.kwargs.max_episode_steps=33"
    train(recipe, tmp_path / "whole", f"{settings} eval.every=30")
    train(recipe, tmp_path / "parts", f"{settings} eval.every=30 total_steps=70")
    cli.main(["resume", str(tmp_path / "parts"), "total_steps=100"])
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_a_loaded_policy_remembers_until_reset_and_an_exported_one_passes_its_state(
    tmp_path, capsys
):
    result = train("sac", tmp_path, MEMORY)
    cli.main(["eval", str(tmp_path)])
    assert f"Return {result['eval_return']:.2f} (" in capsys.readouterr().out
    policy, seen = load_policy(tmp_path), np.float32([[1, 0, 2], [0, 1, -3]])
    actions = [policy.act(seen) for _ in range(3)]
    assert not np.allclose(actions[0], actions[1])
    with pytest.raises(InputError, match=r"Call reset\(\) first"):
        policy.act(seen[0])
    policy.reset(np.array([False, True]))
    assert (policy.act(seen) == actions[0]).flatten().tolist() == [False, True]
    policy.reset()
    assert policy.act(seen[0]) == pytest.approx(actions[0][0], abs=1e-6)

    for name in ("policy.pt2", "policy.onnx"):
        cli.main(["export", str(tmp_path), "--out", str(tmp_path / name)])
    program = torch.export.load(tmp_path / "policy.pt2").module()
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    state = [torch.zeros(2, 16), torch.zeros(2, 1)]
    for expected in actions:
        names = ("observation", "recurrent_state", "previous_action")
        other = session.run(
            None, dict(zip(names, [seen, *(x.numpy() for x in state)], strict=True))
        )
        action, *state = program(torch.from_numpy(seen), *state)
        assert_close([action.numpy(), state[0].numpy()], [expected, other[1]])


@pytest.mark.parametrize(
    ("recipe", "settings", "reason"),
    [
        ("goal_sac", "", "each step its own goal"),
        ("language_sac", "", "each step its own instruction"),
        ("sac", "preset=fast", "would count padding"),
        ("rainbow", "auxiliary.reward=1", "auxiliary losses"),
        ("td7", "", "single states"),
        ("vaml", "", "single states"),
        ("continual", "", "single states"),
    ],
)
def test_what_cannot_work_with_memory_is_refused(recipe, settings, reason, tmp_path, capsys):
    assert reason in refusal(capsys, arguments(recipe, tmp_path, f"{settings} memory.cell=gru"))
