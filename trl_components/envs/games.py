"""Atari and MinAtar, prepared as the benchmarks play them."""

from typing import Any

import gymnasium as gym
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from trl_components.errors import import_extra

LOST_LIFE = "lost_life"

ATARI_DEFAULTS = {"frameskip": 1, "repeat_action_probability": 0.0}


def prepare_atari(env: gym.Env) -> gym.Env:
    """Up to 30 no-ops, each action held 4 frames, and stacks of four 84 x 84 grey frames.

    Rewards are raw and episodes are whole games. `info["lost_life"]` marks each lost life.
    """
    import_extra("cv2", "Atari", "atari")
    return FrameStackObservation(_LifeInfo(AtariPreprocessing(env, noop_max=30, frame_skip=4)), 4)


class _LifeInfo(gym.Wrapper):
    def reset(self, **options: Any) -> tuple[Any, dict]:
        observation, info = self.env.reset(**options)
        self._lives = info["lives"]
        return observation, info

    def step(self, action: Any) -> Any:
        *outcome, info = self.env.step(action)
        # The last life is the game's own end, which some games reach only many frames later.
        info[LOST_LIFE], self._lives = 0 < info["lives"] < self._lives, info["lives"]
        return *outcome, info


class FreshMinAtar(gym.Wrapper):
    """MinAtar's sticky action outlives a reset, so a seed alone would not fix an episode."""

    def reset(self, **options: Any) -> tuple[Any, dict]:
        self.env.get_wrapper_attr("game").last_action = 0
        return self.env.reset(**options)
