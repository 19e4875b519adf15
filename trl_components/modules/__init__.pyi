from .actors import Actor, DeterministicActor, SquashedGaussianActor
from .backbones import Backbone, BatchNormBackbone, PlainBackbone, ResidualBackbone
from .base import Encoder
from .critics import CriticEnsemble
from .dynamics import DynamicsModel
from .encoders import ObservationEncoder
from .heads import CategoricalHead, QuantileHead, ScalarHead, ValueHead
from .images import ImageEncoder
from .kaixhin import import_kaixhin
from .memory import MemoryEncoder
from .normalizer import ObservationNormalizer
from .packnet import PackNet
from .rainbow import RainbowNetwork
from .td7 import EmbeddingBackbone

__all__ = [
    "Actor",
    "Backbone",
    "BatchNormBackbone",
    "CategoricalHead",
    "CriticEnsemble",
    "DeterministicActor",
    "DynamicsModel",
    "EmbeddingBackbone",
    "Encoder",
    "ImageEncoder",
    "MemoryEncoder",
    "ObservationEncoder",
    "ObservationNormalizer",
    "PackNet",
    "PlainBackbone",
    "QuantileHead",
    "RainbowNetwork",
    "ResidualBackbone",
    "ScalarHead",
    "SquashedGaussianActor",
    "ValueHead",
    "import_kaixhin",
]
