"""Turning a loss into parameter updates."""

from trl_components.training.control import ControlRollouts
from trl_components.training.gradients import Group
from trl_components.training.instructions import InstructionLearner
from trl_components.training.learner import Learner
from trl_components.training.model_fitting import ModelFitter

__all__ = ["ControlRollouts", "Group", "InstructionLearner", "Learner", "ModelFitter"]
