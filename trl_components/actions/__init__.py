"""Action spaces: their stored form, their masks, and what networks read and write of them."""

from trl_components import exports

__getattr__, __dir__, __all__ = exports.from_stub(__name__, __file__)
