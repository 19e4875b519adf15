"""Target networks, and moving them."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import HardUpdate, SoftUpdate, TargetNetUpdater

from trl_components import protocols
from trl_components.errors import InputError
from trl_components.graphs.internals import copy_each, lerp_each
from trl_components.tensordicts import path_of
from trl_components.training import convention


class Target(NamedTuple):
    """`copy` follows `network`. Its weights move by a share tau, and its buffers are copied.

    With a `tau` of its own, it moves at every update. Otherwise the settings say how and when.
    A `network` of None says that what it follows is not known.
    """

    network: nn.Module | None
    copy: nn.Module
    tau: float | None = None


def pairs_of(targets: Iterable[Target]) -> list[tuple[Tensor, Tensor]]:
    """Each tensor of the copies, with the one that it follows."""
    pairs = {}
    for target in (x for x in targets if x.network is not None):
        sources = _tensors(target.network)  # type: ignore[arg-type]
        for name, tensor in _tensors(target.copy).items():
            if name not in sources or sources[name].shape != tensor.shape:
                raise InputError(f"A target's {name} has no match in the network that it follows.")
            pairs[tensor] = sources[name]
    return [(tensor.detach(), source) for tensor, source in pairs.items() if tensor is not source]


def _tensors(network: nn.Module) -> dict[str, Tensor]:
    if isinstance(network, TensorDictBase):
        return {".".join(path_of(key)): x for key, x in network.items(True, True)}
    weights = nn.Module.named_parameters(network, remove_duplicate=False)
    return {**dict(weights), **dict(network.named_buffers(remove_duplicate=False))}


def copy_to(targets: Iterable[Target]) -> None:
    for tensor, source in pairs_of(targets):
        tensor.copy_(source.detach())


class Following:
    """Moves targets by a share `tau`. `targets` is asked again if a layer is replaced."""

    def __init__(self, targets: Callable[[], Iterable[Target]], tau: float) -> None:
        self._targets, self.tau, self.is_traceable = targets, tau, tau < 1
        self.find_tensors()

    def find_tensors(self) -> None:
        # Each is a pair of lists: the targets, and their sources.
        self._weights: tuple[list[Tensor], list[Tensor]] = ([], [])
        self._others: tuple[list[Tensor], list[Tensor]] = ([], [])
        for tensor, source in pairs_of(self._targets()):
            is_weight = source.requires_grad or isinstance(source, nn.Parameter)
            lists = self._weights if is_weight else self._others
            lists[0].append(tensor)
            lists[1].append(source.detach())
        self._held, self._tau = self.tau, self._weights[0][0].new_tensor(self.tau)

    def refresh(self) -> None:
        """Hand any change of tau to the graph."""
        if self.tau != self._held:
            self._held = self.tau
            self._tau.fill_(self.tau)

    def traceable_step(self) -> None:
        """`step`, in operations that compile into the update's graph."""
        for target, source in zip(*self._weights, strict=True):
            target.copy_(target + self._tau * (source - target))
        for target, source in zip(*self._others, strict=True):
            target.copy_(source)

    def step(self) -> None:
        lerp_each(*self._weights, self.tau)
        self._copy_buffers()

    def _copy_buffers(self) -> None:
        if self._others[0]:
            copy_each(*self._others)


class _OfTorchRL(Following):
    """Its updaters skip buffers, and weights that were frozen when they were built."""

    def __init__(self, updater: TargetNetUpdater) -> None:
        self._updater, loss = updater, updater.loss_module
        super().__init__(lambda: (Target(*pair) for pair in convention.targets_of(loss)), 1.0)
        self.is_traceable = type(updater) is SoftUpdate

    def refresh(self) -> None:
        self.tau = 1 - self._updater.eps
        super().refresh()

    def step(self) -> None:
        updater = self._updater
        if self.is_traceable:  # Its own step() walks TensorDicts, which costs more than the sums.
            self.refresh()
            return super().step()
        if type(updater) is HardUpdate and not updater._copy_due:
            updater.counter += 1
            return
        moved = {x.data_ptr() for x in updater._targets.values(True, True)}
        for target, source in zip(*self._weights, strict=True):
            if target.data_ptr() not in moved:
                updater._step(source, target)
        updater.step()
        self._copy_buffers()


def completed(updater: protocols.Updater) -> protocols.Updater:
    return _OfTorchRL(updater) if isinstance(updater, TargetNetUpdater) else updater


def rates_of(updater: protocols.Updater) -> dict[str, float]:
    """The attributes that say how far or how often it moves targets."""
    held = getattr(updater, "__dict__", {})
    names = "tau", "eps", "value_network_update_interval"
    return {name: held[name] for name in names if isinstance(held.get(name), int | float)}
