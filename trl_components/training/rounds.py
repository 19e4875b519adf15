"""Several updates as one CUDA graph, with their draws from replay where that is possible."""

from collections.abc import Hashable, Iterable, Mapping, Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_components import protocols
from trl_components.graphs.recording import Recorded
from trl_components.tensordicts import leaves, moved
from trl_components.training.gradients import Metrics
from trl_components.training.groups import Group
from trl_components.training.steps import CompiledStep

MOST_UPDATES = 64
"""A longer round is several graphs, since each holds all its updates' kernels."""


class RecordedRound:
    """Makes the updates `steps`, each of which could be recorded by itself.

    With a `replay`, the graph draws their batches and sets their priorities. Without one, each
    call is given the batches. `written` are the replay's tensors that change.
    """

    def __init__(
        self,
        steps: Sequence[CompiledStep],
        replay: protocols.Replay | None = None,
        written: Sequence[Tensor] = (),
    ) -> None:
        self._steps, self._replay = steps, replay
        self._adams = {name: adam for step in steps for name, adam in step.adams.items()}
        self._updates: list[Recorded] = [step.update for step in steps]  # type: ignore[misc]
        state = [*written, *(x for update in dict.fromkeys(self._updates) for x in update.state)]
        self._recorded = Recorded(self._play, state, copies=False)

    def __call__(self, groups: Mapping[str, Group], batches: Sequence[TensorDictBase]) -> Metrics:
        """The latest value of each metric. The schedulers step first, to give every rate."""
        for step in dict.fromkeys(self._steps):
            step.refresh()
        options: dict[str, list[list[tuple]]] = {name: [] for name in self._adams}
        for step in self._steps:
            for name, adam in step.adams.items():
                options[name].append(adam.options())
                if (scheduler := groups[name].scheduler) is not None:
                    scheduler.step()
        tables = [self._adams[name].table_of(rows) for name, rows in options.items()]
        columns = zip(*(leaves(batch).values() for batch in batches), strict=True)
        return self._recorded(
            [*tables, *(moved(torch.stack(x), tables[0].device) for x in columns)]
        )

    def _play(self, inputs: list[Tensor]) -> Metrics:
        rows = {name: iter(table) for name, table in zip(self._adams, inputs, strict=False)}
        given = zip(*inputs[len(rows) :], strict=True)
        drawn = iter(() if self._replay is None else self._replay.batches(len(self._steps)))
        latest: Metrics = {}
        for step, update in zip(self._steps, self._updates, strict=True):
            for name, adam in step.adams.items():
                adam.use(next(rows[name]))
            batch = next(drawn, None)
            tensors: Iterable[Tensor] = next(given) if batch is None else leaves(batch).values()
            metrics = update.function([x.contiguous() for x in tensors]).metrics
            if self._replay is not None and batch is not None and "td_error" in metrics:
                self._replay.update_priority(batch["index"], metrics["td_error"])
            latest |= metrics
        return latest


def layout_of(batch: TensorDictBase) -> Hashable:
    return batch.batch_size, *((path, x.shape, x.dtype) for path, x in leaves(batch).items())
