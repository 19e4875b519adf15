from .actors import Actor, DeterministicActor, SquashedGaussianActor
from .backbones import Backbone, BatchNormBackbone, PlainBackbone, ResidualBackbone
from .choice_actor import ChoiceActor, stochastic_actor
from .critics import CriticEnsemble
from .dynamics import DynamicsModel
from .encoders.base import Encoder
from .encoders.images import ImageEncoder
from .encoders.memory import MemoryEncoder
from .encoders.normalizer import ObservationNormalizer
from .encoders.observation import ObservationEncoder
from .encoders.pretrained import PretrainedTrunk
from .encoders.sentences import SentenceModel, SentenceVocabulary
from .heads import CategoricalHead, QuantileHead, ScalarHead, ValueHead
from .iql import GaussianActor, ValueNetwork
from .kaixhin import import_kaixhin
from .packnet import PackNet
from .q_network import QActor, QNetwork
from .rainbow import RainbowNetwork
from .redrawing import draw_orthogonal
from .td7 import EmbeddingBackbone

__all__ = [
    "Actor",
    "Backbone",
    "BatchNormBackbone",
    "CategoricalHead",
    "ChoiceActor",
    "CriticEnsemble",
    "DeterministicActor",
    "DynamicsModel",
    "EmbeddingBackbone",
    "Encoder",
    "GaussianActor",
    "ImageEncoder",
    "MemoryEncoder",
    "ObservationEncoder",
    "ObservationNormalizer",
    "PackNet",
    "PlainBackbone",
    "PretrainedTrunk",
    "QActor",
    "QNetwork",
    "QuantileHead",
    "RainbowNetwork",
    "ResidualBackbone",
    "ScalarHead",
    "SentenceModel",
    "SentenceVocabulary",
    "SquashedGaussianActor",
    "ValueHead",
    "ValueNetwork",
    "draw_orthogonal",
    "import_kaixhin",
    "stochastic_actor",
]
