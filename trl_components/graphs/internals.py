"""What the rest of the library needs of torch's private names, under names that will stay."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["tree_leaves", "tree_map", "tree_map_only"]

NormBase = _NormBase
copy_each, lerp_each = torch._foreach_copy_, torch._foreach_lerp_


def has_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks)


def has_buffers(layer: nn.Module) -> bool:
    return bool(layer._buffers)


def writes_to(tensor: Tensor) -> int:
    """It rises with each change in place."""
    return tensor._version


@contextlib.contextmanager
def on_copied_buffers(
    layers: Iterable[nn.Module], copy: Callable[[Tensor], Tensor] = Tensor.clone
) -> Iterator[None]:
    """Inside, these layers work on copies of their buffers, so what they write there is lost."""
    kept = [(layer, dict(layer._buffers)) for layer in layers if layer._buffers]
    try:
        for layer, buffers in kept:
            layer._buffers.update({name: copy(x) for name, x in buffers.items() if x is not None})
        yield
    finally:
        for layer, buffers in kept:
            layer._buffers.update(buffers)


@contextlib.contextmanager
def replaced_parameters(network: nn.Module, replace: Callable[[Tensor], Tensor]) -> Iterator[None]:
    # torch.func.functional_call does this for forward() alone, and losses call other methods.
    slots = [
        (layer._parameters, name, parameter)
        for layer in network.modules()
        for name, parameter in layer._parameters.items()
        if parameter is not None
    ]
    try:
        for store, name, parameter in slots:
            store[name] = replace(parameter)  # type: ignore[assignment]
        yield
    finally:
        for store, name, parameter in slots:
            store[name] = parameter
