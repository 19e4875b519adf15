"""Running a costly encoder once on each observation, though several networks ask for it."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from trl_components.graphs.internals import has_buffers, writes_to
from trl_components.spaces import Observation

E = TypeVar("E", bound=nn.Module)


class _Pass(NamedTuple):
    tensors: list[Tensor]
    """The inputs and the weights, which are held so that no other tensor gets their ids."""
    features: Tensor
    writes: int


class _Passes:
    def __init__(self, encoders: Collection[nn.Module]) -> None:
        self.encoders = encoders
        self.made: dict[tuple[object, ...], _Pass] = {}
        self.stacks: list[tuple[TensorDictBase, Sequence[TensorDictBase]]] = []


_PASSES = contextvars.ContextVar[_Passes | None]("passes", default=None)


@contextlib.contextmanager
def reusing_features(encoders: Collection[nn.Module]) -> Iterator[None]:
    """Inside, a call of these encoders that needs no gradient is answered from an earlier one.

    That call must have had the same input tensors, weights and mode.
    """
    if not encoders or _PASSES.get() is not None or torch.is_inference_mode_enabled():
        yield
        return
    token = _PASSES.set(_Passes(encoders))
    try:
        yield
    finally:
        _PASSES.reset(token)


def detached(parameter: Tensor) -> Tensor:
    """`parameter` without its gradient, which still counts as the same weights."""
    twin = parameter.detach()
    if not torch.compiler.is_compiling():
        vars(twin)["stands_for"] = origin(parameter)
    return twin


def stacked(sides: Sequence[TensorDictBase]) -> TensorDictBase:
    """`torch.stack`. Where no gradient is needed, its features are those of its sides."""
    stack = torch.stack(list(sides))
    if not torch.compiler.is_compiling() and (passes := _PASSES.get()) is not None:
        passes.stacks.append((stack, sides))
    return stack


def reusable(encode: Callable[[E, Observation], Tensor]) -> Callable[[E, Observation], Tensor]:
    @functools.wraps(encode)
    def reusing(encoder: E, *given: Observation, **options: object) -> Tensor:
        passes = None if torch.compiler.is_compiling() else _PASSES.get()
        if passes is None or encoder not in passes.encoders or len(given) != 1 or options:
            return encode(encoder, *given, **options)
        (observation,) = given
        found = [observation.get(key, None) for key in encoder.in_keys]  # type: ignore[union-attr]
        inputs = [x for x in found if isinstance(x, Tensor) and not x.is_inference()]
        if len(inputs) < len(found):
            return encode(encoder, observation)
        read = [*inputs, *encoder.parameters()]
        needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in read)
        sides = [sides for stack, sides in passes.stacks if stack is observation]
        mixes_rows = any(x.training and has_buffers(x) for x in encoder.modules())
        if sides and not (needs_gradient or mixes_rows):
            return torch.stack([reusing(encoder, side) for side in sides[0]])
        tensors, modes = list(map(origin, read)), (x.training for x in encoder.modules())
        key = encode, encoder, *modes, *map(id, tensors), *map(writes_to, tensors)
        known = passes.made.get(key)
        if known is not None and not needs_gradient and writes_to(known.features) == known.writes:
            return known.features.detach().clone()
        features = encode(encoder, observation)
        passes.made[key] = _Pass(tensors, features, writes_to(features))
        return features

    return reusing


def origin(tensor: Tensor) -> Tensor:
    """The parameter that `detached` made it from, or itself."""
    return vars(tensor).get("stands_for", tensor)
