"""The settings classes that `assembly` also gives."""

from trl_components.settings import (
    ContinualSettings,
    GoalSACSettings,
    LanguageSACSettings,
    RainbowSettings,
    SACSettings,
    TD3Settings,
    VAMLSettings,
)

__all__ = [
    "ContinualSettings",
    "GoalSACSettings",
    "LanguageSACSettings",
    "RainbowSettings",
    "SACSettings",
    "TD3Settings",
    "VAMLSettings",
]
