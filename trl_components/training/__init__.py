"""Turning a loss into parameter updates."""

from trl_components.training.control import ControlRollouts
from trl_components.training.gradients import Group
from trl_components.training.instructions import InstructionLearner
from trl_components.training.learner import Learner

__all__ = ["ControlRollouts", "Group", "InstructionLearner", "Learner"]
