"""Replay. The storage and the sampler also plug into TorchRL's own buffers."""

from trl_components.data.buffer import ReplayBuffer
from trl_components.data.storage import ReplayStorage

__all__ = ["ReplayBuffer", "ReplayStorage"]
