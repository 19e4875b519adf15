from ..commands.recipe import Recipe, recipe
from ..commands.recipe_run import open_run
from ..methods.continual.sequence import TaskSequence
from ..methods.language.builders import build_instruction_hindsight
from ..methods.model_based.builders import build_fitters, build_imagination
from .envs import env_spaces
from .hindsight import build_her
from .learners import build_learner
from .networks import (
    build_backbone,
    build_critic_encoder,
    build_encoder,
    build_head,
    build_rainbow_network,
)
from .playing import build_collector, build_control, build_q_probe
from .replay import build_replay

__all__ = [
    "Recipe",
    "TaskSequence",
    "build_backbone",
    "build_collector",
    "build_control",
    "build_critic_encoder",
    "build_encoder",
    "build_fitters",
    "build_head",
    "build_her",
    "build_imagination",
    "build_instruction_hindsight",
    "build_learner",
    "build_q_probe",
    "build_rainbow_network",
    "build_replay",
    "env_spaces",
    "open_run",
    "recipe",
]
