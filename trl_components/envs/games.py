"""Atari and MinAtar, prepared as the benchmarks play them."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from trl_components.errors import InputError, import_extra

LOST_LIFE = "lost_life"

ATARI_DEFAULTS = {"frameskip": 1, "repeat_action_probability": 0.0}
ATARI_VECTOR_DEFAULTS = {
    "repeat_action_probability": 0.0,
    "reward_clipping": False,
    "use_fire_reset": False,
}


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


class AtariVector(VectorWrapper):
    """ALE's vector environment prepares its own frames. This adds the rest of `prepare_atari`.

    That is `info["lost_life"]`, and copies of an episode's first frame where ALE stacks black ones.
    """

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        is_whole = env.observation_space.shape[0] == env.num_envs  # type: ignore[index]
        if env.metadata["autoreset_mode"] != AutoresetMode.NEXT_STEP or not is_whole:
            env.close()
            raise InputError("An Atari game takes neither autoreset_mode nor batch_size.")
        self._ages = np.zeros(env.num_envs, int)
        self._ended = np.zeros(env.num_envs, bool)

    def reset(self, *, seed: Any = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        stacks, info = self.env.reset(seed=seed, options=options)
        chosen = (options or {}).get("reset_mask", slice(None))
        self._ages[chosen], self._ended[chosen], self._lives = 0, False, info["lives"].copy()
        return self._filled(stacks), info

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, dict]:
        stacks, rewards, terminated, truncated, info = self.env.step(actions)
        lives = info["lives"].copy()
        info[LOST_LIFE] = (lives > 0) & (lives < self._lives) & ~self._ended
        self._ages = np.where(self._ended, 0, self._ages + 1)
        self._lives, self._ended = lives, terminated | truncated
        return self._filled(stacks), rewards, terminated, truncated, info

    def _filled(self, stacks: np.ndarray) -> np.ndarray:
        missing = stacks.shape[1] - 1 - self._ages
        for row in np.flatnonzero(missing > 0):
            stacks[row, : missing[row]] = stacks[row, missing[row]]
        return stacks


class FreshMinAtar(gym.Wrapper):
    """MinAtar's sticky action outlives a reset, so a seed alone would not fix an episode."""

    def reset(self, **options: Any) -> tuple[Any, dict]:
        self.env.get_wrapper_attr("game").last_action = 0
        return self.env.reset(**options)
