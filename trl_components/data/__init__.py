"""Replay. The storage and the sampler also plug into TorchRL's own buffers."""

from trl_components.data.buffer import ReplayBuffer
from trl_components.data.her import GoalHindsight
from trl_components.data.instructions import InstructionHindsight
from trl_components.data.mixing import mixed_batches
from trl_components.data.priorities import PrioritySampler
from trl_components.data.storage import ReplayStorage

__all__ = [
    "GoalHindsight",
    "InstructionHindsight",
    "PrioritySampler",
    "ReplayBuffer",
    "ReplayStorage",
    "mixed_batches",
]
