"""The interfaces of batched simulators. Copy i counts to 3 + i % 3, and odd ones are truncated."""

import importlib

import gymnasium as gym
import pytest
import torch
from torchrl.envs import StepCounter, TransformedEnv

from tests import simulators, tensor_envs
from tests.helpers import start_process
from tests.toys import Counter
from trl_components.collectors import GymCollector, evaluate
from trl_components.envs.actions import with_actions
from trl_components.envs.make import make_native_vector
from trl_components.errors import InputError

TIMES = [[0, 1, 2, 0, 1, 2], [0, 1, 2, 3, 0, 1], [0, 1, 2, 3, 4, 0]]


def played(env, steps=6, repeat=1):
    """The times now and next, the workspace and the collector."""
    batch = with_actions(env, 1, repeat)
    collector = GymCollector(batch, frames_per_batch=3 * steps, seed=0)
    rows, key = collector.collect().cpu(), "policy"
    key = key if key in rows else "observation"
    return rows[key][..., 0].tolist(), rows["next", key][..., 0].tolist(), rows, collector


def made(name, **options):
    return make_native_vector(name if "/" in name else f"tests.simulators:{name}", 3, **options)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "name", ["IsaacLab", "tests/ManiSkill-v0", "Undeclared", "InForeignArrays", "OwnSpec"]
)
def test_each_step_ends_in_its_own_episode(name):
    now, following, rows, collector = played(made(name))
    assert now == TIMES and following == [[t + 1 for t in row] for row in TIMES]
    assert rows["next", "terminated"].nonzero()[:, :2].tolist() == [[0, 2], [0, 5], [2, 4]]
    assert rows["next", "truncated"].nonzero()[:, :2].tolist() == [[1, 3]]
    assert rows.get(("collector", "mask"), torch.ones(1)).all()
    assert [episode.length for episode in collector.pop_episodes()] == [3, 4, 5, 3]


def test_the_collector_takes_a_batch_that_is_a_plain_environment_or_rsl_rl_s():
    for env in (simulators.IsaacLab(3), simulators.RslRl(3)):
        env.single_action_space, env.clip_actions = gym.spaces.Box(-1, 1, (1,)), 1
        assert [x.length for x in evaluate(env, None, episodes=4).episodes] == [3, 4, 5, 3]


@pytest.mark.parametrize(
    "make",
    [
        lambda: made("IsaacLab", compute_final_obs=False),
        lambda: made("RslRl"),
        lambda: made("InForeignArrays", gives_last=False),
        lambda: simulators.IsaacLabInTorchRL(3),
    ],
)
def test_without_a_last_observation_no_step_leads_into_the_next_episode(make):
    with pytest.warns(match="gives no final_obs"):
        now, following, rows, _ = played(make())
    assert now == TIMES
    assert following == [[1, 2, 2, 1, 2, 2], [1, 2, 3, 3, 1, 2], [1, 2, 3, 4, 4, 1]]
    assert rows["next", "truncated"].nonzero()[:, :2].tolist() == [[1, 3]]


def test_an_undeclared_mode_that_pays_on_the_step_after_an_end_is_refused():
    env = simulators.Undeclared(3)
    env.step = lambda action: (*tensor_envs.Vector.step(env, action)[:4], {})
    with pytest.raises(InputError, match="Set the environment's metadata"):
        played(env)


def counted_playground(count):
    return TransformedEnv(simulators.Playground(count), StepCounter(9))


class Declared(simulators.Playground):
    resets_by_mask = False


@pytest.mark.parametrize(
    "kind", [simulators.Playground, counted_playground, Declared, simulators.IgnoresResetMask]
)
def test_copies_that_restart_with_another_are_cut_and_evaluation_lets_them_finish(kind):
    with pytest.warns(match="restarts every copy when one ends"):
        now, following, rows, collector = played(kind(3))
    assert now == [[0, 1, 2] * 2] * 3 and following == [[1, 2, 3] * 2] * 3
    assert rows["next", "terminated"][:, 2, 0].tolist() == [True, False, False]
    assert rows["next", "truncated"][:, 2, 0].tolist() == [False, True, True]
    assert len(rows["collector", "traj_ids"].unique()) == 6
    assert [episode.length for episode in collector.pop_episodes()] == [3, 3]
    assert [x.length for x in evaluate(kind(3), None, episodes=3).episodes] == [3, 4, 5]


@pytest.mark.parametrize("noise", [0.03, 0.3])
@pytest.mark.parametrize(("kind", "cuts"), [(simulators.Playground, 2), (tensor_envs.Native, 0)])
def test_sensor_noise_that_no_seed_repeats_does_not_mislead_the_trial(kind, cuts, noise):
    random = torch.Generator().manual_seed(0)

    class Noisy(kind):
        def _step(self, tensordict):
            step = super()._step(tensordict)
            return step.set(
                "observation", step["observation"] + noise * torch.randn(3, 2, generator=random)
            )

    assert played(Noisy(3), steps=3)[2]["next", "truncated"].sum() == cuts


def compare_host_and_device():
    importlib.import_module("tests.pretend")
    kinds = "Playground", "IgnoresResetMask", "Genesis", "IsaacLabInTorchRL"
    for kind in (getattr(simulators, name) for name in kinds):
        here, there = (played(kind(3, device))[2].to_dict() for device in ("cpu", "pretend"))
        torch.testing.assert_close(there, here)
        assert here["next"]["done"][0, :, 0].tolist() == [False, False, True] * 2


def test_on_a_device_they_give_the_steps_that_they_give_on_the_host():
    process = start_process(compare_host_and_device)
    process.join(300)
    process.kill()
    assert process.exitcode == 0, "See the captured stderr."


def test_gymnasium_s_copies_are_not_reset_with_an_empty_mask_under_tensors():
    class InTensors(gym.vector.VectorWrapper):
        def reset(self, **options):
            return torch.as_tensor(self.env.reset(**options)[0]), {}

        def step(self, actions):
            return *map(torch.as_tensor, self.env.step(actions.numpy())[:4]), {}

    makers = [lambda: Counter(2), lambda: Counter(3)]
    plain, tensors = (
        GymCollector(
            wrap(gym.vector.SyncVectorEnv(makers, autoreset_mode="Disabled")), frames_per_batch=12
        )
        .collect()
        .select("observation", ("next", "observation"), ("next", "done"))
        for wrap in (lambda env: env, InTensors)
    )
    assert plain["next", "done"].sum() == 5
    torch.testing.assert_close(tensors.to_dict(), plain.to_dict())


@pytest.mark.parametrize(
    "make",
    [
        lambda: tensor_envs.Vector(3),
        lambda: tensor_envs.Vector(3, mode="DISABLED"),
        lambda: tensor_envs.Native(3),
        lambda: made("InForeignArrays"),
    ],
)
def test_a_repeated_action_adds_up_the_rewards_of_one_episode(make):
    now, following, rows, _ = played(make(), steps=3, repeat=2)
    assert now == [[0, 2, 1], [0, 2, 0], [0, 2, 4]]
    assert following == [[2, 3, 3], [2, 4, 2], [2, 4, 5]]
    assert rows["next", "done"][..., 0].int().tolist() == [[0, 1, 1], [0, 1, 0], [0, 0, 1]]
    each = -(rows["action"][..., 0] - rows["observation"][..., 1]).abs()
    repeats = torch.tensor(following) - torch.tensor(now)
    torch.testing.assert_close(rows["next", "reward"][..., 0], repeats * each)


@pytest.mark.parametrize(
    "make",
    [
        lambda: tensor_envs.Vector(3, mode="NEXT_STEP"),
        lambda: made("InForeignArrays", mode="NEXT_STEP"),
    ],
)
def test_a_repeated_action_never_counts_a_step_that_was_spent_on_a_reset(make):
    rows = played(make(), repeat=2)[2]
    rows = rows[1][rows.get(("collector", "mask"), torch.ones(3, 6, dtype=torch.bool))[1]][:4]
    assert rows["observation"][:, 0].tolist() == [0, 2, 1, 3]
    assert rows["next", "observation"][:, 0].tolist() == [2, 4, 3, 4]


@pytest.mark.parametrize("mode", ["SAME_STEP", "NEXT_STEP"])
@pytest.mark.parametrize("kind", [tensor_envs.Vector, simulators.InForeignArrays])
def test_a_return_counts_the_repeats_that_were_left_over_from_the_episode_before(kind, mode):
    env = kind(3, mode=mode)
    step = env.simulator.step
    env.simulator.step = lambda action: (lambda x: (x[0], torch.ones(3), *x[2:]))(step(action))
    returns = [x.total_reward for x in played(env, steps=12, repeat=2)[3].pop_episodes()]
    assert set(returns) == {3, 4, 5} and returns.count(3) > returns.count(5) > 2
