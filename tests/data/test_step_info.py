"""Entries of info are discounted over a sample's steps as its rewards are."""

import numpy as np
import pytest
import torch

from tests.data.test_hindsight import SPARSE, walk
from tests.helpers import box, episode
from tests.odd_envs import Scripted
from trl_components import data
from trl_components.collectors import GymCollector
from trl_components.data import ReplayBuffer, ReplayStorage, discounted_info
from trl_components.datasets import load_dataset
from trl_components.errors import InputError

STEP_COST = "collector", "step_info", "cost"


def costly(rewards, **options):
    """Its cost is its reward, and it has a pair under a nested key that is once and twice that."""
    steps = episode(rewards, **options)
    cost = steps["next", "reward"][:, 0]
    return steps.set(
        ("next", "info"), {"cost": cost, "arm": {"pair": cost[:, None] * torch.tensor([1, 2])}}
    )


def filled(steps, batch_size=64, **options):
    replay = ReplayBuffer(ReplayStorage(20, gamma=0.5, **options), batch_size=batch_size)
    replay.extend(steps)
    return replay


def assert_costs_are_the_rewards(batch):
    reward = batch["next", "reward"]
    assert torch.equal(discounted_info(batch, "cost", 0.5), reward[..., 0])
    assert torch.equal(discounted_info(batch, ("arm", "pair"), 0.5), reward * torch.tensor([1, 2]))


def test_a_collected_cost_by_hand():
    env = Scripted(tell=lambda t: {"cost": float(t), "hit": t == 2, "word": "ok"}, length=4)
    steps = GymCollector(env, frames_per_batch=6, info_keys=["cost", "hit", "word?"]).collect()
    batch = filled(steps, n_step=3)[:]
    assert batch[STEP_COST].tolist() == [
        [1, 2, 3],
        [2, 3, 4],
        [3, 4, 0],
        [4, 0, 0],
        [1, 2, 0],
        [2, 0, 0],
    ]
    assert batch["next", "info", "cost"].tolist() == [3, 4, 4, 4, 2, 2]
    assert batch[STEP_COST].dtype == batch["next", "info", "cost"].dtype == torch.float32
    assert discounted_info(batch, "cost", 0.5).tolist() == [2.75, 4.5, 5, 4, 2, 2]
    assert discounted_info(batch, "hit", torch.tensor(0.25)).tolist() == [0.25, 1, 0, 0, 0.25, 1]
    for key in ("word.utf8", "price"):
        with pytest.raises(InputError, match=f"no numbers under info.'{key}'"):
            discounted_info(batch, key, 0.5)


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("options", [{}, {"window": 3, "burn_in": 1}, {"one_step": True}])
def test_in_any_kind_of_sample(n_step, options):
    steps = torch.cat(
        [costly([1, 2, 4, 8, 16], end="terminated"), costly([3, 5], traj=1, end=None)]
    )
    for batch in filled(steps, n_step=n_step, **options).batches(2):
        assert_costs_are_the_rewards(batch)


def test_costs_stop_where_a_new_goal_ends_the_episode():
    steps = walk(4).set(("next", "info", "cost"), torch.tensor([1.0, 2, 4, 8]))
    hindsight = data.GoalHindsight(SPARSE, probability=1, ends_on_success=True)
    batch = filled(steps, n_step=3, hindsight=hindsight).storage[[0] * 100]
    found = zip(batch["desired_goal"][:, 0], discounted_info(batch, "cost", 1.0), strict=True)
    assert {(int(goal), int(cost)) for goal, cost in found} == {(1, 1), (2, 3), (3, 7), (4, 7)}


@pytest.mark.parametrize("spans", [(1, 3), (3, 1), (2, 3), (1, 1)])
@pytest.mark.parametrize("options", [{}, {"window": 2}])
def test_in_batches_from_two_buffers(spans, options):
    real, other = (filled(costly([n, 8, 4, 2]), n_step=n, **options) for n in spans)
    assert_costs_are_the_rewards(next(data.mixed_batches(real, other, 2, real_share=0.5)))


def test_in_logged_data(tmp_path):
    rewards, zeros = np.array([1.0, 2, 4]), np.zeros(3)
    infos = {"infos/cost": rewards, "infos/arm/pair": rewards[:, None] * [1, 2]}
    seen = {"observations": [0, 1, 2], "next_observations": [1, 2, 3]}
    np.savez(tmp_path / "x.npz", **seen, **infos, actions=zeros, rewards=rewards, terminals=zeros)
    logged = load_dataset(tmp_path / "x.npz", box(1), box(1), info_keys=["cost", "arm"])
    own, other = (ReplayStorage(9, n_step=3, gamma=0.5) for _ in range(2))
    replay = data.MixedBuffer(own, logged, batch_size=32, logged_storage=other)
    assert_costs_are_the_rewards(replay.sample())
    replay.extend(costly([8, 16]))
    assert_costs_are_the_rewards(replay.sample())


def test_replay_that_was_stored_with_float64_goes_on():
    old = costly([1, 2], end=None)
    old["next", "info", "cost"] = old["next", "info", "cost"].double()
    replay = ReplayBuffer(ReplayStorage(20, n_step=3, gamma=0.5))
    replay.load_state_dict(filled(old, n_step=3).state_dict())
    replay.extend(costly([4], start=2))
    assert (
        replay[0][STEP_COST].tolist() == [1, 2, 4] and replay[0][STEP_COST].dtype == torch.float32
    )
