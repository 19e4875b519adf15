"""Layers that keep running statistics, and holding them still."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn
from torchrl.modules import BatchRenorm1d

from trl_components.graphs.internals import NormBase, has_buffers, on_copied_buffers, writes_to
from trl_components.modules.layers import BatchNorm

KNOWN_NORMS = (NormBase, BatchRenorm1d, BatchNorm)


@contextlib.contextmanager
def in_eval_mode(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Inside, these layers are in evaluation mode, and their children are as they were."""
    held = [layer for layer in layers if layer.training]
    try:
        for layer in held:
            layer.training = False
        yield
    finally:
        for layer in held:
            layer.training = True


def find_statistics(network: nn.Module, call: Callable[[], object]) -> list[nn.Module]:
    """The layers that write to their buffers in training mode, without drawing random numbers.

    Those that draw are noisy layers, which a policy needs in training mode to explore. `call` runs
    the network deterministically. Neither the network nor the random state is changed.
    """
    layers = list(network.modules())
    return [
        layer
        for layer in filter(has_buffers, layers)
        if isinstance(layer, KNOWN_NORMS) or _accumulates(layer, layers, call)
    ]


def _accumulates(layer: nn.Module, layers: list[nn.Module], call: Callable[[], object]) -> bool:
    devices = list({x.device for x in layer.buffers() if x.is_cuda})

    def random_state() -> torch.Tensor:
        return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, devices)])

    others = (other for other in layers if other is not layer)
    with (
        torch.inference_mode(False),  # Its tensors do not count their versions.
        torch.no_grad(),
        torch.random.fork_rng(devices),
        in_eval_mode(others),
        on_copied_buffers(layers),
    ):
        start, before = random_state(), [(x, writes_to(x)) for x in layer.buffers(recurse=False)]
        call()
        pairs = zip(before, layer.buffers(recurse=False), strict=False)
        written = any(now is not old or writes_to(now) != version for (old, version), now in pairs)
        return written and torch.equal(start, random_state())
