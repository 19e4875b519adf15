"""The Python values of a loss. A compiled update goes on with those that it was traced with."""

import pickle
import random

import numpy as np
from torch import Tensor, nn

_LIBRARIES = ("torch", "torchrl", "tensordict", "trl_components")
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


class PythonValues:
    """Tells which plain attribute of a module, or of a layer in it, has been given another value.

    Of the libraries' classes only the floats count, such as dropout's rate. Their other attributes
    are sizes and bookkeeping.
    """

    def __init__(self, module: nn.Module) -> None:
        self._held = [
            (vars(layer), name, value, f"{type(layer).__name__}.{name}")
            for layer in module.modules()
            for name, value in vars(layer).items()
            if name != "training" and isinstance(value, _watched_types(layer))
        ]

    def changed(self) -> str | None:
        for store, name, value, label in self._held:
            if (now := store.get(name)) is not value and not _is_equal(now, value):
                return label
        return None

    def restore(self) -> None:
        for store, name, value, _ in self._held:
            store[name] = value


def _watched_types(layer: nn.Module) -> tuple[type, ...]:
    if type(layer).__module__.partition(".")[0] in _LIBRARIES:
        return (float,)
    return float, int, str, np.number, Tensor


def _is_equal(now: object, value: object) -> bool:
    return not isinstance(now, Tensor) and not isinstance(value, Tensor) and now == value


def host_draws(module: nn.Module) -> bytes:
    """The states of Python's and NumPy's generators, and of those that the layers hold."""
    own = [x for layer in module.modules() for x in vars(layer).values()]
    states = [random.getstate(), np.random.get_state()]
    return pickle.dumps([*states, *(x for x in own if isinstance(x, _GENERATORS))])
