"""TorchRL LossModules. Summing a loss's `loss_*` outputs and calling `backward()` is right."""

from trl_components.objectives.auxiliary import AuxiliaryLoss, CombinedLoss
from trl_components.objectives.rainbow import RainbowLoss
from trl_components.objectives.sac import SACLoss
from trl_components.objectives.self_supervised import (
    AutoencoderLoss,
    BYOLLoss,
    FutureLoss,
    RewardLoss,
    RotationLoss,
)
from trl_components.objectives.td3 import TD3Loss

__all__ = [
    "AutoencoderLoss",
    "AuxiliaryLoss",
    "BYOLLoss",
    "CombinedLoss",
    "FutureLoss",
    "RainbowLoss",
    "RewardLoss",
    "RotationLoss",
    "SACLoss",
    "TD3Loss",
]
