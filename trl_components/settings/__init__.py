"""Typed settings, and how they are read from files and command lines. None of it imports torch."""

from trl_components import exports

__getattr__, __dir__, __all__ = exports.from_stub(__name__, __file__)
