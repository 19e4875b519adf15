"""Hindsight for goals, from settings."""

import dataclasses
from typing import Any

import gymnasium as gym
from gymnasium import spaces

from trl_components.assembly.envs import env_maker
from trl_components.collectors import GymCollector
from trl_components.data import GoalHindsight
from trl_components.data.hindsight.goal_rules import GOAL_KEYS, info_keys_read
from trl_components.envs.make import own_copy
from trl_components.envs.played import checked_spaces
from trl_components.errors import InputError, brief
from trl_components.settings.base import HERSettings, Settings
from trl_components.settings.section import group_of
from trl_components.text import Vocabulary


def build_her(cfg: Settings) -> tuple[GoalHindsight | None, list[str]]:
    """The relabeller, or None if HER is off, and the info keys that the collector must store."""
    her = group_of(cfg, HERSettings)
    if her is None or (her := dataclasses.replace(her)).strategy == "none":
        return None, []
    if cfg.env.is_batch:
        raise InputError("HER asks a single environment for rewards, so it takes no native_vector.")
    env = env_maker(cfg)()
    space = checked_spaces(env)[0]
    if not (isinstance(space, spaces.Dict) and set(GOAL_KEYS) <= space.keys()):
        raise InputError(
            f"HER needs achieved_goal and desired_goal in the observation, and {cfg.env.id} has "
            f"{space}. Use the sac recipe, or language_sac for instructions."
        )
    achieved, desired = (space[key] for key in GOAL_KEYS)
    if achieved.shape is None or desired.shape is None:
        raise InputError(
            f"HER needs each goal to be one array, and the goals of {cfg.env.id} have parts: "
            f"{brief(desired)}. Set her.strategy=none to train without it."
        )
    if achieved.shape != desired.shape:
        raise InputError(
            f"HER makes an achieved goal the desired one, and their shapes differ: "
            f"{achieved.shape} and {desired.shape}."
        )
    hindsight = GoalHindsight(
        env,
        strategy=her.strategy,
        probability=her.probability,
        ends_on_success=her.ends_on_success,
        keep_reward_difference=her.keep_reward_difference,
        moving_share=her.moving_share,
    )
    read = info_keys_read(env, *_first_step(env))
    return hindsight, [f"{key}?" for key in sorted({*her.info_keys, *read})]


class _Recording(gym.Wrapper):
    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.latest = own_copy(result)
        return result


def _first_step(env: gym.Env) -> tuple[Any, dict[str, Any]]:
    """The raw observation and info. A collector plays it, so it is checked and its move legal."""
    recording, words = _Recording(env), Vocabulary().scratch()
    GymCollector(recording, frames_per_batch=1, seed=0, vocabulary=words).collect()
    return recording.latest[0], recording.latest[-1]
