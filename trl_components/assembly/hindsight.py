"""Hindsight for goals and for language, from settings."""

import dataclasses
from typing import Any

import numpy as np

from trl_components.assembly.envs import env_maker, env_spaces
from trl_components.assembly.networks import build_vocabulary, text_key
from trl_components.data import GoalHindsight, InstructionHindsight
from trl_components.data.goal_rules import GOAL_KEYS, info_keys_read
from trl_components.errors import InputError, brief
from trl_components.modules import Encoder
from trl_components.modules.encoders import token_count
from trl_components.settings import (
    GoalSACSettings,
    LanguageSACSettings,
    RainbowSettings,
    TD3Settings,
)
from trl_components.spaces import INSTRUCTION, observation_entries
from trl_components.training import InstructionLearner


def build_her(
    cfg: GoalSACSettings | TD3Settings | RainbowSettings,
) -> tuple[GoalHindsight | None, list[str]]:
    """The relabeller, or None if HER is off, and the info keys that the collector must store."""
    her = dataclasses.replace(cfg.her)
    if her.strategy == "none":
        return None, []
    if cfg.env.native_vector:
        raise InputError("HER asks a single environment for rewards, so it takes no native_vector.")
    env = env_maker(cfg)()
    entries = getattr(env.observation_space, "spaces", ())
    if not all(key in entries for key in GOAL_KEYS):
        raise InputError(
            f"HER needs achieved_goal and desired_goal in the observation, and {cfg.env.id} has "
            f"{env.observation_space}. Use the sac recipe, or language_sac for instructions."
        )
    if any(entries[key].shape is None for key in GOAL_KEYS):  # type: ignore[call-overload]
        raise InputError(
            f"HER needs each goal to be one array, and the goals of {cfg.env.id} have parts: "
            f"{brief(entries['desired_goal'])}. Set her.strategy=none to train without it."  # type: ignore[call-overload]
        )
    hindsight = GoalHindsight(
        env,
        strategy=her.strategy,
        probability=her.probability,
        ends_on_success=her.ends_on_success,
        keep_reward_difference=her.keep_reward_difference,
    )
    return hindsight, [f"{key}?" for key in sorted({*her.info_keys, *info_keys_read(env)})]


def build_instruction_hindsight(
    cfg: LanguageSACSettings, encoder: Encoder
) -> tuple[InstructionHindsight | None, dict[str, Any]]:
    """The relabeller, or None, and the info keys that the collector must store."""
    space = getattr(encoder, "observation_space", None)
    space = env_spaces(cfg)[0] if space is None else space
    key = encoder.text_key or text_key(cfg, space)
    entry = next(
        (entry for entry in observation_entries(space, key) if entry.key == INSTRUCTION), None
    )
    if entry is None:
        raise InputError(
            f"{cfg.env.id} has no instruction: its observation holds {encoder.in_keys}. Name the "
            "entry with text.key, or use the sac or goal_sac recipe."
        )
    settings, is_text = dataclasses.replace(cfg.hindsight), entry.kind == "text"
    if settings.method == "none":
        return None, {}
    info_keys: dict[str, Any] = {"is_success": False, "success": False}
    writer = None
    if settings.method == "heir":
        info_keys["hindsight_instruction"] = (
            "" if is_text else np.zeros(entry.space.shape, np.int64)
        )
    else:
        writer = InstructionLearner(
            space,
            (encoder.vocabulary or build_vocabulary(cfg)).size if is_text else token_count(entry),
            text_key=key,
            threshold=settings.threshold,
        )
    hindsight = InstructionHindsight(
        writer,
        share=settings.share,
        horizon=settings.horizon,
        success_reward=settings.success_reward,
    )
    return hindsight, info_keys
