"""Running a network with weights other than its own: target weights, or detached ones.

The losses hold their networks as ordinary children, so `eval()`, `to()` and `deepcopy` reach them.
A target is a copy of the parameters alone. It shares the online network's buffers, so running
statistics are always current, which `SoftUpdate` and `HardUpdate` would not see to.
"""

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator

from tensordict import TensorDict, TensorDictParams
from torch import Tensor, nn

from trl_components.errors import InputError
from trl_components.graphs.internals import has_buffers, on_copied_buffers, replaced_parameters
from trl_components.modules import norms
from trl_components.modules.encoders.base import encoders_in, is_frozen
from trl_components.modules.encoders.reuse import detached
from trl_components.modules.redrawing import redraw_layer


def parameters_of(network: nn.Module) -> TensorDictParams:
    """The network's own parameters, nested by module, as TorchRL's target updaters read them."""
    return _nested(dict(network.named_parameters()))


def target_copy(network: nn.Module) -> TensorDictParams:
    return _nested({name: p.detach().clone() for name, p in network.named_parameters()})


def _nested(tensors: dict[str, Tensor]) -> TensorDictParams:
    tree = TensorDict({tuple(name.split(".")): tensor for name, tensor in tensors.items()})
    return TensorDictParams(tree, no_convert=True)


def names_of(network: nn.Module, parameters: Iterable[Tensor]) -> set[str]:
    wanted = set(parameters)
    return {name for name, parameter in network.named_parameters() if parameter in wanted}


def in_frozen_encoders(network: nn.Module) -> set[str]:
    encoders = (x for x in encoders_in(network) if is_frozen(x))
    return names_of(network, (p for encoder in encoders for p in encoder.parameters()))


def check_initialized(*networks: nn.Module) -> None:
    if any(nn.parameter.is_lazy(p) for network in networks for p in network.parameters()):
        raise InputError("A network has lazy layers. Call it once on a batch, then build the loss.")


def redraw(network: nn.Module) -> None:
    """Call `reset_parameters` on each layer that has it, and has weights that are not frozen."""
    for layer in reversed(list(network.modules())):  # A layer has the last word on those inside it.
        if any(p.requires_grad for p in layer.parameters()):
            redraw_layer(layer)


def with_target(
    network: nn.Module,
    target: TensorDictParams,
    *,
    batch_statistics: bool = False,
    current: Container[str] = (),
) -> contextlib.AbstractContextManager:
    """Inside, `network` computes with the `target` parameters and its statistics stand still.

    The parameters that `current` names keep their own values.
    """
    by_id = {
        id(p): detached(p) if name in current else target.get(tuple(name.split(".")))
        for name, p in network.named_parameters()
    }
    return _held(network, lambda parameter: by_id[id(parameter)], batch_statistics)


def frozen(network: nn.Module) -> contextlib.AbstractContextManager:
    """Inside, gradient reaches the inputs of `network` but not its parameters.

    Its norms use their running statistics, and do not move them.
    """
    return _held(network, detached)


def holding_statistics(network: nn.Module) -> contextlib.AbstractContextManager:
    return _held(network, lambda parameter: parameter)


def partly_frozen(network: nn.Module, ids: Container[int]) -> contextlib.AbstractContextManager:
    """Inside, gradient does not reach the parameters whose `id` is listed."""
    return replaced_parameters(network, lambda p: detached(p) if id(p) in ids else p)


@contextlib.contextmanager
def _held(
    network: nn.Module, replace: Callable[[Tensor], Tensor], batch_statistics: bool = False
) -> Iterator[None]:
    layers = [x for x in network.modules() if x.training and has_buffers(x)]
    known = [x for x in layers if isinstance(x, norms.KNOWN_NORMS) and not batch_statistics]
    with (
        replaced_parameters(network, replace),
        norms.in_eval_mode(known),
        on_copied_buffers(layer for layer in layers if layer not in known),
    ):
        yield
