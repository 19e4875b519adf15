"""Off-policy reinforcement learning from TorchRL components."""

from typing import Any

__all__ = ["load_policy"]

# A compiled update therefore needs to watch no global here, and to make no periodic check.
__reads_only_attributes__ = True


def __getattr__(name: str) -> Any:
    # Lazy, so that importing one subpackage does not load the others.
    if name == "load_policy":
        from trl_components.runs import load_policy

        return load_policy
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
