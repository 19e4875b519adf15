"""Running a network with weights other than its own: target weights, or detached ones.

The losses hold their networks as ordinary children, so `eval()`, `to()` and `deepcopy` reach them.
A target is a copy of the parameters alone. It shares the online network's buffers, so running
statistics are always current, which `SoftUpdate` and `HardUpdate` would not see to.
"""

import contextlib
from collections.abc import Callable, Container, Iterator

from tensordict import TensorDict, TensorDictParams
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from trl_components.errors import InputError


def parameters_of(network: nn.Module) -> TensorDictParams:
    """The network's own parameters, nested by module, as TorchRL's target updaters read them."""
    return _nested(dict(network.named_parameters()))


def target_copy(network: nn.Module) -> TensorDictParams:
    return _nested({name: p.detach().clone() for name, p in network.named_parameters()})


def _nested(tensors: dict[str, Tensor]) -> TensorDictParams:
    tree = TensorDict({tuple(name.split(".")): tensor for name, tensor in tensors.items()})
    return TensorDictParams(tree, no_convert=True)


def check_initialized(*networks: nn.Module) -> None:
    if any(nn.parameter.is_lazy(p) for network in networks for p in network.parameters()):
        raise InputError("A network has lazy layers. Call it once on a batch, then build the loss.")


def with_target(network: nn.Module, target: TensorDictParams) -> contextlib.AbstractContextManager:
    """Inside, `network` computes with the `target` parameters and its statistics stand still."""
    by_id = {id(p): target.get(tuple(name.split("."))) for name, p in network.named_parameters()}
    return _replaced(network, lambda parameter: by_id[id(parameter)], hold_statistics=True)


def frozen(network: nn.Module) -> contextlib.AbstractContextManager:
    """Inside, gradient reaches the inputs of `network` but not its parameters."""
    return _replaced(network, Tensor.detach, hold_statistics=True)


def holding_statistics(network: nn.Module) -> contextlib.AbstractContextManager:
    return _replaced(network, lambda parameter: parameter, hold_statistics=True)


def partly_frozen(network: nn.Module, ids: Container[int]) -> contextlib.AbstractContextManager:
    """Inside, gradient does not reach the parameters whose `id` is listed."""
    return _replaced(network, lambda p: p.detach() if id(p) in ids else p, hold_statistics=False)


@contextlib.contextmanager
def _replaced(
    network: nn.Module, replace: Callable[[Tensor], Tensor], *, hold_statistics: bool
) -> Iterator[None]:
    # torch.func.functional_call does this for forward() alone, and losses call other methods.
    layers = list(network.modules())
    slots = [
        (layer._parameters, name, parameter)
        for layer in layers
        for name, parameter in layer._parameters.items()
        if parameter is not None
    ]
    norms = [x for x in layers if hold_statistics and isinstance(x, _NormBase) and x.training]
    try:
        for store, name, parameter in slots:
            store[name] = replace(parameter)  # type: ignore[assignment]
        for norm in norms:
            norm.training = False
        yield
    finally:
        for store, name, parameter in slots:
            store[name] = parameter
        for norm in norms:
            norm.training = True
