"""Hindsight instructions, from settings."""

import dataclasses
from typing import Any

import numpy as np

from trl_components.assembly.envs import env_spaces
from trl_components.assembly.networks import build_vocabulary, text_key
from trl_components.errors import InputError
from trl_components.methods.language.hindsight import InstructionHindsight
from trl_components.methods.language.settings import LanguageSACSettings
from trl_components.methods.language.writer import InstructionLearner
from trl_components.modules import Encoder
from trl_components.modules.encoders.observation import token_count
from trl_components.spaces import INSTRUCTION, observation_entries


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
