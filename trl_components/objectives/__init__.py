"""TorchRL LossModules. Summing a loss's `loss_*` outputs and calling `backward()` is right."""

from trl_components.objectives.sac import SACLoss
from trl_components.objectives.td3 import TD3Loss

__all__ = ["SACLoss", "TD3Loss"]
