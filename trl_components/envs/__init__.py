"""The Gymnasium side. Importing this registers trl/LanguageReach-v0 and trl/Catch-v0."""

from trl_components.envs.make import make_env
from trl_components.text import Vocabulary

__all__ = ["Vocabulary", "make_env"]
