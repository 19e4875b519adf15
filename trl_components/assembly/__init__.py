"""Typed settings, and the builders that turn them into parts. Recipes are made of these."""

from trl_components.assembly.actor_critic import (
    SACSettings,
    TD3Settings,
    build_control,
    build_networks,
    build_sac,
    build_td3,
)
from trl_components.assembly.command import recipe
from trl_components.assembly.parts import build_collector, build_replay, env_spaces, open_run

__all__ = [
    "SACSettings",
    "TD3Settings",
    "build_collector",
    "build_control",
    "build_networks",
    "build_replay",
    "build_sac",
    "build_td3",
    "env_spaces",
    "open_run",
    "recipe",
]
