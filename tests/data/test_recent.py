"""Replay that treats its newest steps apart, in a ring that has wrapped."""

import pytest
import torch

from tests.helpers import episode
from trl_components.data import ReplayBuffer, ReplayStorage


def filled(**options):
    """Steps 5 to 24 of one open episode, each of which pays 1."""
    replay = ReplayBuffer(ReplayStorage(20, recent=0.25, **options))
    for start in range(0, 25, 5):
        replay.extend(episode([1.0] * 5, end=None, start=start))
    return replay


@pytest.mark.parametrize("num_envs", [1, 1024], ids=["index", "links"])
def test_only_recent_steps_get_n_step_returns(num_envs):
    rows = filled(n_step=3, gamma=0.5, num_envs=num_envs)[:]
    rows = rows[rows["observation"][:, 0].argsort()]
    steps = [1] * 15 + [3, 3, 3, 2, 1]
    assert rows["steps_to_next_obs"].tolist() == steps
    assert (rows["next", "observation"] - rows["observation"])[:, 0].tolist() == steps
    assert rows["next", "reward"][:, 0].tolist() == [1] * 15 + [1.75, 1.75, 1.75, 1.5, 1]


@pytest.mark.parametrize("num_envs", [1, 1024], ids=["on the host", "as on a device"])
def test_a_share_of_the_draws_is_among_the_recent_steps(num_envs):
    times = filled(recent_draws=0.4, num_envs=num_envs).sample(40_000)["observation"][:, 0]
    shares = torch.bincount(times.long()) / len(times)
    assert shares.tolist() == pytest.approx([0] * 5 + [0.03] * 15 + [0.11] * 5, abs=0.005)
