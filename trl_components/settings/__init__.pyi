from ..methods.continual.settings import ContinualSettings
from ..methods.language.settings import LanguageSACSettings
from ..methods.model_based.settings import VAMLSettings
from .actor_critic import (
    ActorCriticSettings,
    DrQV2Settings,
    GoalSACSettings,
    SACSettings,
    TD3Settings,
    TD7Settings,
)
from .base import Settings
from .iql import IQLSettings
from .q_learning import DQNSettings, RainbowSettings

__all__ = [
    "ActorCriticSettings",
    "ContinualSettings",
    "DQNSettings",
    "DrQV2Settings",
    "GoalSACSettings",
    "IQLSettings",
    "LanguageSACSettings",
    "RainbowSettings",
    "SACSettings",
    "Settings",
    "TD3Settings",
    "TD7Settings",
    "VAMLSettings",
]
