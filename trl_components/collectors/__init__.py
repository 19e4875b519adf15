"""Playing environments: for training data, and for scores."""

from trl_components import exports

__getattr__, __dir__, __all__ = exports.from_stub(__name__, __file__)
