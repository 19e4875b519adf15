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
from trl_components.assembly.continual import TaskSequence
from trl_components.assembly.hindsight import (
    GoalSACSettings,
    LanguageSACSettings,
    build_her,
    build_instruction_hindsight,
)
from trl_components.assembly.parts import build_collector, env_spaces, open_run
from trl_components.assembly.rainbow import (
    RainbowSettings,
    build_q_probe,
    build_rainbow,
    build_rainbow_network,
)
from trl_components.assembly.replay import build_replay
from trl_components.assembly.scenarios import ContinualSettings
from trl_components.assembly.vaml import VAMLSettings, build_fitters, build_imagination

__all__ = [
    "ContinualSettings",
    "GoalSACSettings",
    "LanguageSACSettings",
    "RainbowSettings",
    "SACSettings",
    "TD3Settings",
    "TaskSequence",
    "VAMLSettings",
    "build_collector",
    "build_control",
    "build_fitters",
    "build_her",
    "build_imagination",
    "build_instruction_hindsight",
    "build_networks",
    "build_q_probe",
    "build_rainbow",
    "build_rainbow_network",
    "build_replay",
    "build_sac",
    "build_td3",
    "env_spaces",
    "open_run",
    "recipe",
]
