"""Networks, as TensorDictModules."""

from trl_components.modules.actors import DeterministicActor, SquashedGaussianActor
from trl_components.modules.base import Encoder
from trl_components.modules.critics import CriticEnsemble
from trl_components.modules.dynamics import DynamicsModel
from trl_components.modules.encoders import ObservationEncoder
from trl_components.modules.images import ImageEncoder
from trl_components.modules.kaixhin import import_kaixhin
from trl_components.modules.normalizer import ObservationNormalizer
from trl_components.modules.packnet import PackNet
from trl_components.modules.rainbow import RainbowNetwork

__all__ = [
    "CriticEnsemble",
    "DeterministicActor",
    "DynamicsModel",
    "Encoder",
    "ImageEncoder",
    "ObservationEncoder",
    "ObservationNormalizer",
    "PackNet",
    "RainbowNetwork",
    "SquashedGaussianActor",
    "import_kaixhin",
]
