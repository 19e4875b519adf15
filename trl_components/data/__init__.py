"""Replay. The storage and the sampler also plug into TorchRL's own buffers."""

from trl_components import exports

__getattr__, __dir__, __all__ = exports.from_stub(__name__, __file__)
