from ..commands.recipe import Recipe, recipe
from ..commands.recipe_run import open_run
from ..methods.continual.sequence import TaskSequence
from ..methods.model_based.builders import build_fitters, build_imagination
from .envs import env_spaces
from .hindsight import build_her, build_instruction_hindsight
from .learners import build_learner, build_rainbow, build_sac, build_td3
from .networks import (
    build_backbone,
    build_encoder,
    build_head,
    build_networks,
    build_rainbow_network,
)
from .playing import build_collector, build_control, build_q_probe
from .replay import build_replay
from .settings import (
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
    "Recipe",
    "SACSettings",
    "TD3Settings",
    "TaskSequence",
    "VAMLSettings",
    "build_backbone",
    "build_collector",
    "build_control",
    "build_encoder",
    "build_fitters",
    "build_head",
    "build_her",
    "build_imagination",
    "build_instruction_hindsight",
    "build_learner",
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
