from .augmented import AugmentedLoss
from .auxiliary import AuxiliaryLoss, CombinedLoss
from .base import BootstrapLoss
from .dqn import DQNLoss
from .drqv2 import DrQV2Loss
from .finetune import FinetuneLoss
from .imitation import ImitationLoss
from .iql import IQLLoss
from .model import LikelihoodLoss
from .rainbow import RainbowLoss
from .sac import SACLoss
from .self_supervised import AutoencoderLoss, BYOLLoss, FutureLoss, RewardLoss, RotationLoss
from .td3 import TD3Loss
from .td7 import TD7Loss
from .vaml import CriticValues, VAMLLoss
from .weights import frozen

__all__ = [
    "AugmentedLoss",
    "AutoencoderLoss",
    "AuxiliaryLoss",
    "BYOLLoss",
    "BootstrapLoss",
    "CombinedLoss",
    "CriticValues",
    "DQNLoss",
    "DrQV2Loss",
    "FinetuneLoss",
    "FutureLoss",
    "IQLLoss",
    "ImitationLoss",
    "LikelihoodLoss",
    "RainbowLoss",
    "RewardLoss",
    "RotationLoss",
    "SACLoss",
    "TD3Loss",
    "TD7Loss",
    "VAMLLoss",
    "frozen",
]
