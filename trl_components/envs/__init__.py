"""The Gymnasium side. Importing this registers our own environments, under trl/."""

from trl_components.envs.changes import change_env
from trl_components.envs.distractors import Distractors
from trl_components.envs.make import make_env
from trl_components.envs.termination import termination_rule
from trl_components.text import Vocabulary

__all__ = ["Distractors", "Vocabulary", "change_env", "make_env", "termination_rule"]
