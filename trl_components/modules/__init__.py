"""Networks, as TensorDictModules: an encoder, a backbone and a head."""

from trl_components import exports

__getattr__, __dir__, __all__ = exports.from_stub(__name__, __file__)
