"""A live run, and what it stores: metrics, checkpoints and policies."""

from trl_components import exports

__getattr__, __dir__, __all__ = exports.from_stub(__name__, __file__)
