from .live.run import Run
from .policies.export import export_policy
from .policies.policy import Policy, load_policy

__all__ = ["Policy", "Run", "export_policy", "load_policy"]
