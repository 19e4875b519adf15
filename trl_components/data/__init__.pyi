from .buffer import ReplayBuffer
from .her import GoalHindsight
from .instructions import InstructionHindsight
from .mixing import mixed_batches
from .priorities import PrioritySampler
from .reward_scaling import RewardScaler
from .storage import ReplayStorage

__all__ = [
    "GoalHindsight",
    "InstructionHindsight",
    "PrioritySampler",
    "ReplayBuffer",
    "ReplayStorage",
    "RewardScaler",
    "mixed_batches",
]
