"""ALE's own vector environment follows the protocol of a single game."""

import gymnasium as gym
import numpy as np
import pytest

from trl_components.collectors import GymCollector
from trl_components.envs.games import ATARI_DEFAULTS
from trl_components.envs.make import make_native_vector
from trl_components.errors import InputError


@pytest.mark.parametrize(("game", "lives", "least"), [("Alien", 3, 10), ("Breakout", 5, 0)])
def test_two_games_match_gymnasiums_preprocessing_step_for_step(game, lives, least):
    vector = make_native_vector(f"ALE/{game}-v5", 1, noop_max=0)
    plain = gym.wrappers.AtariPreprocessing(gym.make(f"ALE/{game}-v5", **ATARI_DEFAULTS), 0)
    single, random = gym.wrappers.FrameStackObservation(plain, 4), np.random.default_rng(0)
    stacks, _ = vector.reset(seed=0)
    for _ in range(2):
        np.testing.assert_array_equal(stacks[0], single.reset(seed=0)[0])
        is_over, lost, largest = False, 0, 0
        while not is_over:
            action = random.integers(single.action_space.n, size=1)
            stacks, rewards, terminated, _, info = vector.step(action)
            stack, reward, is_over, _, _ = single.step(action[0])
            assert (rewards[0], terminated[0]) == (reward, is_over)
            assert is_over or np.array_equal(stacks[0], stack)
            lost, largest = lost + info["lost_life"][0], max(largest, rewards[0])
        assert lost == lives - 1 and largest >= least
        stacks, *_, info = vector.step(action)
        assert not info["lost_life"][0]


def test_each_lost_life_is_stored_as_terminal_while_the_game_goes_on():
    env = make_native_vector("ALE/Breakout-v5", 2)
    collector = GymCollector(
        env, frames_per_batch=200, seed=0, terminal_info_key="lost_life", info_keys=["lives"]
    )
    following = collector.collect()["next"]
    lives, terminated = following["info", "lives"].flatten(1), following["terminated"].flatten(1)
    fell = lives[:, 1:] < lives[:, :-1]
    assert fell.any() and lives.min() > 0 and (terminated[:, 1:] == fell).all()


def test_a_mode_that_would_lose_track_of_lives_is_refused():
    with pytest.raises(InputError, match="autoreset_mode"):
        make_native_vector("ALE/Breakout-v5", 2, autoreset_mode="SameStep")
