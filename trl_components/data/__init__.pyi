from .buffer import ReplayBuffer
from .her import GoalHindsight
from .instructions import InstructionHindsight
from .logged import MixedBuffer
from .mixing import mixed_batches
from .priorities import PrioritySampler
from .reward_scaling import RewardScaler
from .step_info import discounted_info
from .storage import ReplayStorage

__all__ = [
    "GoalHindsight",
    "InstructionHindsight",
    "MixedBuffer",
    "PrioritySampler",
    "ReplayBuffer",
    "ReplayStorage",
    "RewardScaler",
    "discounted_info",
    "mixed_batches",
]
