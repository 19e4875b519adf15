"""Thin builders that turn settings into parts. Recipes are made of these."""

import lazy_loader

# The names are in __init__.pyi. Each is imported at first use, so that --help needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
