"""The Gymnasium side."""

from trl_components.envs.make import make_env

__all__ = ["make_env"]
