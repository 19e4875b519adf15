from ..methods.continual.changes import change_env
from ..methods.model_based.distractors import Distractors
from ..methods.model_based.termination import termination_rule
from ..text import Vocabulary
from .make import make_env

__all__ = ["Distractors", "Vocabulary", "change_env", "make_env", "termination_rule"]
