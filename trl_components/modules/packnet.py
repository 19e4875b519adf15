"""PackNet (Mallya and Lazebnik 2018, arXiv:1711.05769): many tasks in one network."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from trl_components.errors import InputError

_FREE = 255

TaskWeights = Mapping[str, Any]
"""What `PackNet.packed` gives, and `count`, the number of tasks."""


class _Owned(nn.Module):
    """Stands between a layer and its weight, and passes only the trainable entries through.

    So it does not matter what an optimiser's momentum or weight decay does to the others.
    """

    owner: Tensor
    fixed: Tensor
    trainable: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("owner", torch.full_like(weight, _FREE, dtype=torch.uint8))
        self.register_buffer("fixed", torch.zeros_like(weight))
        self.register_buffer("trainable", torch.ones_like(weight, dtype=torch.bool))

    def forward(self, weight: Tensor) -> Tensor:
        return torch.where(self.trainable, weight, self.fixed)


class PackNet:
    """Shares out the weights of a network's linear and convolutional layers among tasks.

    Task k computes with the weights that tasks up to k own. Everything else is its own: biases,
    norms, buffers, and the last layer. For each task: `start_task()`, train, `prune()`, train
    some more, `finish_task()`. The network is changed in place, so wrap it before building a loss.

    Args:
        tasks: how many there will be. Each takes 1 / (tasks left) of the free weights.
        share: or, if their number is unknown, the share of the free weights that each takes.
    """

    def __init__(
        self, network: nn.Module, *, tasks: int | None = None, share: float | None = None
    ) -> None:
        if (tasks is None) == (share is None):
            raise InputError("Give PackNet either the number of tasks or each one's share.")
        if (tasks is not None and not 0 < tasks < _FREE) or (
            share is not None and not 0 < share <= 1
        ):
            raise InputError(f"PackNet takes 1 to {_FREE - 1} tasks, or a share in (0, 1].")
        self.network, self._tasks, self._share = network, tasks, share
        self._plain = copy.deepcopy(network)
        kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
        layers = [
            (name, layer) for name, layer in network.named_modules() if isinstance(layer, kinds)
        ]
        if len(layers) < 2:
            raise InputError("PackNet needs a linear or convolutional layer before the head.")
        self._layers: dict[str, Any] = {f"{name}.weight": layer for name, layer in layers[:-1]}
        for layer in self._layers.values():
            parametrize.register_parametrization(layer, "weight", _Owned(layer.weight.detach()))
        self._own: list[dict[str, Tensor]] = []
        self._phase = "between tasks"

    @property
    def finished_tasks(self) -> int:
        return len(self._own)

    def _masks(self) -> list[tuple[Any, Any]]:
        """A frozen layer is not shared out. Every task has all of it."""
        chains = [(layer, layer.parametrizations.weight) for layer in self._layers.values()]
        return [(layer, chain[0]) for layer, chain in chains if chain.original.requires_grad]

    def _advance(self, expected: str, following: str) -> None:
        if self._phase != expected:
            raise InputError(
                f"PackNet is {self._phase}. The order is start_task, prune, finish_task."
            )
        self._phase = following

    def start_task(self) -> None:
        """Make the free weights trainable."""
        if len(self._own) == _FREE or not all((m.owner == _FREE).any() for _, m in self._masks()):
            raise InputError(
                f"The network is full after {len(self._own)} tasks: a layer has no free weight. "
                "Plan for more tasks, or use a wider network."
            )
        self._advance("between tasks", "training")
        for _, mask in self._masks():
            mask.trainable.copy_(mask.owner == _FREE)

    @torch.no_grad()
    def prune(self) -> None:
        """Give the task the largest free weights of each layer. The others become zero."""
        self._advance("training", "fine-tuning")
        task = len(self._own)
        share = self._share or 1 / ((self._tasks or 0) - task)
        for layer, mask in self._masks():
            sizes = torch.where(mask.trainable, layer.weight.abs(), -1.0).flatten()
            count = max(1, round(share * int(mask.trainable.sum())))
            mask.owner.view(-1)[sizes.argsort(descending=True, stable=True)[:count]] = task
            mask.trainable.copy_(mask.owner == task)

    @torch.no_grad()
    def finish_task(self) -> None:
        """Fix the task's weights for good."""
        self._advance("fine-tuning", "between tasks")
        self._own.append(self._unshared())
        for layer, mask in self._masks():
            mask.fixed.copy_(layer.weight)
            mask.trainable.fill_(False)
            layer.parametrizations.weight.original.copy_(mask.fixed)  # Free weights restart at 0.

    def _unshared(self) -> dict[str, Tensor]:
        state = self.network.state_dict()
        names = [name for name in self._plain.state_dict() if name not in self._layers]
        return {name: copy.deepcopy(state[name]) for name in names}

    @torch.no_grad()
    def packed(self) -> dict[str, Any]:
        """All that the tasks need, an unfinished one included. `unpack` reads it."""
        shared_out = {
            x: torch.where(m.trainable, len(self._own), m.owner) for x, m in self._masks()
        }
        owners = [
            shared_out.get(x, torch.zeros_like(x.weight, dtype=torch.uint8))
            for x in self._layers.values()
        ]
        return {
            "shared": {name: layer.weight for name, layer in self._layers.items()},
            "owners": dict(zip(self._layers, owners, strict=True)),
            "own": self._own + ([] if self._phase == "between tasks" else [self._unshared()]),
        }

    def policy(self, task: int) -> nn.Module:
        """A plain, separate network that computes what the network did for `task`, from 0."""
        plain = copy.deepcopy(self._plain)
        plain.load_state_dict(unpack(self.packed(), task))
        return plain

    def state_dict(self) -> dict[str, Any]:
        return {"network": self.network.state_dict(), "own": list(self._own), "phase": self._phase}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self._own, self._phase = copy.deepcopy(state["own"]), state["phase"]


def unpack(packed: Mapping[str, Any], task: int) -> dict[str, Tensor]:
    """The state dict of a plain network for `task`."""
    if task not in range(len(packed["own"])):
        raise InputError(
            f"There is no task {task}. The tasks so far are {list(range(len(packed['own'])))}."
        )
    shared = {
        n: torch.where(packed["owners"][n] <= task, w, 0.0) for n, w in packed["shared"].items()
    }
    return {**packed["own"][task], **shared}


def weights_of(stored: TaskWeights, task: int | None) -> dict[str, Tensor]:
    """The state dict for one of `count` tasks, by default the last. One policy may serve all."""
    task = stored["count"] - 1 if task is None else task
    if task not in range(stored["count"]):
        raise InputError(f"There is no task {task}. This run's are {list(range(stored['count']))}.")
    return unpack(stored, min(task, len(stored["own"]) - 1))
