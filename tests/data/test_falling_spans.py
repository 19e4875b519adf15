"""n-step returns whose n falls during a run."""

import pytest
import torch

from tests.helpers import arguments, episode, newest_checkpoint, refusal, train
from trl_components import cli
from trl_components.data import MixedBuffer, ReplayBuffer, ReplayStorage


def storage(size=20, steps=12):
    return ReplayStorage(size, n_step=3, falling=(1, steps), gamma=0.5)


def first_sample(replay):
    sample = replay.storage[0]
    return sample["steps_to_next_obs"].item(), sample["next", "reward"].item()


def test_each_length_has_an_equal_share_of_the_steps():
    replay, steps, found = ReplayBuffer(storage()), episode([8, 4, 2, *[0] * 13]), {}
    replay.extend(steps[:2])
    for stored in range(3, 17):
        replay.extend(steps[stored - 1 : stored])
        found[stored] = first_sample(replay)
    assert [found[x] for x in (3, 4, 7, 8, 16)] == [(3, 10.5), (2, 10), (2, 10), (1, 8), (1, 8)]


def test_a_restored_buffer_keeps_the_plan_that_it_began_with():
    replay, longer = ReplayBuffer(storage()), ReplayBuffer(storage(steps=1_000))
    replay.extend(episode([8, 4, 2, 0, 0]))
    longer.load_state_dict(replay.state_dict())
    assert first_sample(longer) == (2, 10)
    longer.extend(episode([0] * 3, traj=1))
    assert first_sample(longer) == (1, 8)


def test_logged_steps_follow_the_collected_ones():
    second = ReplayStorage(30, n_step=3, gamma=0.5)
    replay = MixedBuffer(storage(), episode([8] * 30), batch_size=4, logged_storage=second)
    assert first_sample(replay.logged) == (3, 14)
    replay.extend(episode([0] * 8))
    assert torch.equal(replay.sample(50)["steps_to_next_obs"], torch.ones(50, dtype=torch.long))


@pytest.mark.parametrize("recipe", ["sac", "goal_sac"])
def test_a_run_plans_by_its_first_budget(recipe, tmp_path, capsys):
    train(recipe, tmp_path / "run", "replay.n_step=3 replay.final_n_step=1 total_steps=60")
    cli.main(["resume", str(tmp_path / "run"), "total_steps=70"])
    stored = newest_checkpoint(tmp_path / "run")["parts"]["replay"]["storage"]["limit"]
    assert stored == {"steps": 60, "stored": 70}
    assert "cannot be above" in refusal(
        capsys, arguments(recipe, tmp_path, "replay.final_n_step=2")
    )
