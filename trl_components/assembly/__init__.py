"""Thin builders that turn settings into parts. Recipes are made of these."""

from trl_components import exports

__getattr__, __dir__, __all__ = exports.from_stub(__name__, __file__)
