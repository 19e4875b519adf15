"""Typed settings, and how they are read from files and command lines. None of it imports torch."""

from trl_components.settings.actor_critic import (
    ActorCriticSettings,
    GoalSACSettings,
    LanguageSACSettings,
    SACSettings,
    TD3Settings,
    TD7Settings,
)
from trl_components.settings.base import Settings
from trl_components.settings.rainbow import RainbowSettings
from trl_components.settings.scenarios import ContinualSettings
from trl_components.settings.vaml import VAMLSettings

__all__ = [
    "ActorCriticSettings",
    "ContinualSettings",
    "GoalSACSettings",
    "LanguageSACSettings",
    "RainbowSettings",
    "SACSettings",
    "Settings",
    "TD3Settings",
    "TD7Settings",
    "VAMLSettings",
]
