from ..methods.model_based.imagination import ModelCollector
from .episodes import Episode
from .evaluation import Evaluation, evaluate
from .gym_collector import GymCollector

__all__ = ["Episode", "Evaluation", "GymCollector", "ModelCollector", "evaluate"]
