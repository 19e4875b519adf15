"""The run folder: metrics, progress, checkpoints, saved policies and reports."""

from trl_components.runs.policy import Policy, load_policy, load_weights
from trl_components.runs.run import Run

__all__ = ["Policy", "Run", "load_policy", "load_weights"]
