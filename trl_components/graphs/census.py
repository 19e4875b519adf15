"""Noticing that a tensor which a graph holds has been replaced."""

import itertools
import operator
from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer


class TensorCensus:
    """Tells when a module or its optimisers hold other tensors than a graph was made with."""

    def __init__(self, module: nn.Module, optimizers: Iterable[Optimizer], buffers: bool) -> None:
        kinds = ["_modules", "_parameters", *(["_buffers"] if buffers else [])]
        stores = [vars(layer).get(kind) for layer in module.modules() for kind in kinds]
        self._views = [store.values() for store in stores if store]
        self._optimizers = list(optimizers)
        self._members = self._listed()
        self._tensors = list({id(x): x for x in self._members if isinstance(x, Tensor)}.values())
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    def _listed(self) -> list[object]:
        groups = [group["params"] for each in self._optimizers for group in each.param_groups]
        return list(itertools.chain(*self._views, *groups))

    @property
    def has_changed(self) -> bool:
        now = self._listed()
        is_same = len(now) == len(self._members) and all(map(operator.is_, now, self._members))
        return not is_same or list(map(Tensor.data_ptr, self._tensors)) != self._addresses
