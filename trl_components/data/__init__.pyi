from ..methods.language.hindsight import InstructionHindsight
from .buffer import ReplayBuffer
from .hindsight.her import GoalHindsight
from .mixing import MixedBuffer, Mixture, mixed_batches
from .reward_scaling import RewardScaler
from .samplers import PrioritySampler
from .step_info import discounted_info
from .storage.ring import ReplayStorage

__all__ = [
    "GoalHindsight",
    "InstructionHindsight",
    "MixedBuffer",
    "Mixture",
    "PrioritySampler",
    "ReplayBuffer",
    "ReplayStorage",
    "RewardScaler",
    "discounted_info",
    "mixed_batches",
]
