"""Networks, as TensorDictModules."""

from trl_components.modules.actors import DeterministicActor, SquashedGaussianActor
from trl_components.modules.critics import CriticEnsemble
from trl_components.modules.encoders import Encoder, ObservationEncoder

__all__ = [
    "CriticEnsemble",
    "DeterministicActor",
    "Encoder",
    "ObservationEncoder",
    "SquashedGaussianActor",
]
