from .export import export_policy
from .policy import Policy, load_policy, load_weights
from .run import Run

__all__ = ["Policy", "Run", "export_policy", "load_policy", "load_weights"]
