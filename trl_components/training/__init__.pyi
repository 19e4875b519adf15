from ..collectors.acting.compiled import CompiledActing
from ..methods.language.writer import InstructionLearner
from ..methods.model_based.fitting import ModelFitter
from ..runs.live.control import ControlRollouts
from .groups import Group
from .learner import Learner
from .rates import rate_schedule
from .roles import Part, Roles, roles_of
from .schedule import Schedule
from .targets import Target

__all__ = [
    "CompiledActing",
    "ControlRollouts",
    "Group",
    "InstructionLearner",
    "Learner",
    "ModelFitter",
    "Part",
    "Roles",
    "Schedule",
    "Target",
    "rate_schedule",
    "roles_of",
]
