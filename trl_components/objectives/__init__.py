"""TorchRL LossModules. Summing a loss's `loss_*` outputs and calling `backward()` is right."""

from trl_components.objectives.auxiliary import AuxiliaryLoss, CombinedLoss
from trl_components.objectives.finetune import FinetuneLoss
from trl_components.objectives.model import LikelihoodLoss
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
from trl_components.objectives.vaml import CriticValues, VAMLLoss

__all__ = [
    "AutoencoderLoss",
    "AuxiliaryLoss",
    "BYOLLoss",
    "CombinedLoss",
    "CriticValues",
    "FinetuneLoss",
    "FutureLoss",
    "LikelihoodLoss",
    "RainbowLoss",
    "RewardLoss",
    "RotationLoss",
    "SACLoss",
    "TD3Loss",
    "VAMLLoss",
]
