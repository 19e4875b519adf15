"""Running a network's large inner layers in bfloat16, and all else in float32.

bfloat16 keeps two or three digits. That is too few for a first layer, whose inputs may have large
offsets, and for a last one, whose outputs may. Weights and their gradients stay in float32.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, get_args

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.modules.module import register_module_forward_hook

from trl_components.errors import InputError, check_choice
from trl_components.graphs.python_values import PythonValues
from trl_components.graphs.rehearsal import rehearse

Precision = Literal["float32", "bfloat16", "auto"]

_NARROWEST: dict[Precision, int] = {"bfloat16": 96, "auto": 256}
_FEWEST_ROWS_FOR_AUTO = 256


def can_run(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def pays(device: torch.device) -> bool:
    """AMD's processors gain from Zen 4 on. A Xeon with the same flag loses, unless AMX is usable.

    The rule is about the hardware and never a timing, so that a command repeats bit for bit.
    """
    has = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return bool(has.get("avx512_bf16")) and "AMD" in has["cpu_name"] and can_run(device)


def settled(precision: Precision, device: torch.device) -> Precision:
    """What it comes to on `device`. "auto" then leaves only the sizes open."""
    check_choice("precision", precision, get_args(Precision))
    return "float32" if precision == "auto" and not pays(device) else checked(precision, device)


def checked(precision: Precision, device: torch.device) -> Precision:
    if precision != "float32" and not can_run(device):
        raise InputError(
            f"This run uses bfloat16, for which this {device.type} device has no instructions. "
            "Set precision=float32."
        )
    return precision


def half_layers(
    network: nn.Module,
    function: Callable[[list[Tensor]], object],
    inputs: list[Tensor],
    precision: Precision,
    rows: int,
) -> list[nn.Module]:
    """The layers of `network` to run in bfloat16. `function` is rehearsed to see their order."""
    if precision == "float32" or (precision == "auto" and rows < _FEWEST_ROWS_FOR_AUTO):
        return []
    order, values = _Order(), PythonValues(network)
    with contextlib.ExitStack() as exits:
        exits.callback(values.restore)
        exits.enter_context(values.undoing_draws())
        # On all layers, since TorchRL's losses keep theirs outside `network.modules()`.
        exits.enter_context(register_module_forward_hook(order.note))
        rehearse(lambda tensors: [function(tensors)][:0], inputs, as_traced=False)
    shapes = order.shapes.items()
    return [x for x, shape in shapes if order.is_inner(x) and _is_large(shape, precision)]


def _weight_of(layer: nn.Module) -> Tensor | None:
    """That of a product or a convolution. A stack of norms has only a row for each member."""
    own = () if any(True for _ in layer.children()) else layer.parameters()
    return next((x for x in own if x.ndim > 1 and (x.ndim != 3 or x.shape[1] > 1)), None)


def _is_large(shape: torch.Size, precision: Precision) -> bool:
    return precision == "bfloat16" if len(shape) > 3 else min(shape[-2:]) >= _NARROWEST[precision]


class _Order:
    """Which layers feed which, as autograd has recorded it."""

    def __init__(self) -> None:
        self.shapes: dict[nn.Module, torch.Size] = {}
        """Of the weights of the layers that were called."""
        self._makers: dict[Node, nn.Module] = {}
        self._feeders: dict[nn.Module, set[nn.Module]] = {}
        self._first: set[nn.Module] = set()

    def note(self, layer: nn.Module, inputs: tuple, output: object) -> None:
        weight = _weight_of(layer)
        if weight is None or not isinstance(output, Tensor) or output.grad_fn is None:
            return
        self.shapes[layer] = weight.shape
        feeders, is_raw = set[nn.Module](), False
        waiting = [x.grad_fn for x in inputs[:1] if isinstance(x, Tensor) and x.grad_fn]
        seen = set(waiting)
        while waiting:
            if (node := waiting.pop()) in self._makers:
                feeders.add(self._makers[node])
                continue
            before = [x for x, _ in node.next_functions]
            is_raw |= node.name().startswith("CatBackward") and None in before
            waiting += (new := {x for x in before if x is not None} - seen)
            seen |= new
        if is_raw or not feeders:
            self._first.add(layer)
        self._feeders.setdefault(layer, set()).update(feeders)
        self._makers[output.grad_fn] = layer

    def is_inner(self, layer: nn.Module) -> bool:
        """A layer that feeds only another network's first one is the last of its own."""
        fed = [other for other, feeders in self._feeders.items() if layer in feeders]
        return layer not in self._first and not self._first.issuperset(fed)


@contextlib.contextmanager
def in_bfloat16(layers: Sequence[nn.Module], device: torch.device) -> Iterator[None]:
    """Inside, these layers multiply in bfloat16, also for their gradients, and give float32."""
    casting = torch.autocast(device.type, torch.bfloat16, cache_enabled=False) if layers else None
    inside = contextlib.ExitStack()

    def begin(layer: nn.Module, inputs: tuple) -> None:
        inside.enter_context(casting)  # type: ignore[arg-type]

    def end(layer: nn.Module, inputs: tuple, output: Tensor) -> Tensor:
        inside.close()
        return output.float()

    with inside, contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(begin))
            hooks.enter_context(layer.register_forward_hook(end, prepend=True))
        yield
