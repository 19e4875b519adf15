"""Playing environments: for training data, and for scores."""

from trl_components.collectors.episodes import Episode
from trl_components.collectors.evaluation import Evaluation, evaluate
from trl_components.collectors.gym_collector import GymCollector
from trl_components.collectors.model_collector import ModelCollector

__all__ = ["Episode", "Evaluation", "GymCollector", "ModelCollector", "evaluate"]
