"""The Gymnasium side. Importing this registers our own environments, under trl/."""

from trl_components import exports
from trl_components.envs import make as make

__getattr__, __dir__, __all__ = exports.from_stub(__name__, __file__)
