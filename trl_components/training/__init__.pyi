from .acting import CompiledActing
from .control import ControlRollouts
from .groups import Group
from .instructions import InstructionLearner
from .learner import Learner
from .model_fitting import ModelFitter
from .rates import rate_schedule
from .schedule import Schedule

__all__ = [
    "CompiledActing",
    "ControlRollouts",
    "Group",
    "InstructionLearner",
    "Learner",
    "ModelFitter",
    "Schedule",
    "rate_schedule",
]
