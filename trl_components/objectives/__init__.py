"""TorchRL LossModules. Summing a loss's `loss_*` outputs and calling `backward()` is right."""

from trl_components import exports

__getattr__, __dir__, __all__ = exports.from_stub(__name__, __file__)
