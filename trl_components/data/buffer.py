"""The replay buffer."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import RandomSampler, RoundRobinWriter, TensorDictReplayBuffer

from trl_components.data.storage import ReplayStorage
from trl_components.errors import InputError

_MASK = ("collector", "mask")
_BYTES_PER_GATHER = 2 << 20


class ReplayBuffer(TensorDictReplayBuffer):
    """TorchRL's buffer, taking workspaces of any shape and drawing several batches at once.

    Args:
        storage: a `ReplayStorage`, or the capacity of a plain one.
        batch_size: the default size of a sample.
        sampler: by default, uniform.
    """

    def __init__(
        self, storage: ReplayStorage | int, *, batch_size: int | None = None, sampler: Any = None
    ) -> None:
        super().__init__(
            storage=storage if isinstance(storage, ReplayStorage) else ReplayStorage(storage),
            sampler=RandomSampler() if sampler is None else sampler,
            writer=RoundRobinWriter(compilable=True),
            batch_size=batch_size,
        )
        self._uniform = type(self.sampler) is RandomSampler

    def extend(self, tensordicts: TensorDictBase, *, update_priority: bool | None = None) -> Tensor:
        """Store transitions whose last batch dimension is time. Returns their slots.

        If they have a `("collector", "mask")`, only the steps that it marks are stored.
        """
        rows = tensordicts.reshape(-1)
        if _MASK in rows.keys(True):
            rows = rows.exclude(_MASK)[rows[_MASK]]
        if not len(rows):
            return torch.zeros(0, dtype=torch.long)
        position = self.writer.state_dict()
        try:
            return super().extend(rows, update_priority=update_priority)
        except InputError:
            self.writer.load_state_dict(position)  # Or the slots that were refused would be a gap.
            raise

    def sample(self, batch_size: int | None = None, *arguments: Any, **options: Any) -> Any:
        if batch_size is not None and not arguments and not options:
            return self._draw(batch_size)
        self.storage.check_filled()
        return super().sample(batch_size, *arguments, **options)

    def batches(self, count: int) -> Iterator[TensorDictBase]:
        """`count` batches. Uniform ones are gathered together, which is much cheaper.

        With any other sampler, each is drawn when it is needed and sees the latest priorities.
        """
        if self.batch_size is None:
            raise InputError("batches() needs a buffer that was built with a batch_size.")
        while count > 0:
            together = 1
            if self._uniform:
                row_bytes = self.storage.nbytes // self.storage.max_size
                fitting = _BYTES_PER_GATHER // max(1, row_bytes * self.batch_size)
                together = min(count, max(1, fitting))
            gathered = self._draw(together * self.batch_size)
            yield from gathered.split(self.batch_size) if together > 1 else [gathered]
            count -= together

    def _draw(self, size: int) -> TensorDictBase:
        # TorchRL's sample() would warn that the size is not the buffer's own.
        self.storage.check_filled()
        batch, info = self._sample(size)
        return batch.update(info)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Take `td_error` from a sampled batch. TorchRL's own ignores samplers it does not know."""
        self.update_priority(data["index"], data[self.priority_key])

    def update_priority(self, index: Tensor, priority: Tensor) -> None:
        """Set priorities from TD errors. With uniform sampling it quietly does nothing."""
        if not self._uniform:
            super().update_priority(index, priority)

    def add(self, data: TensorDictBase) -> int:
        return int(self.extend(data.unsqueeze(0))[0])

    def state_dict(self) -> dict[str, Any]:
        # Our own layout, so that stored runs do not depend on TorchRL's.
        return {"storage": self.storage.state_dict(), "sampler": self.sampler.state_dict()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.storage.load_state_dict(state_dict["storage"])
        self.sampler.load_state_dict(state_dict["sampler"])
        self.writer.load_state_dict({"_cursor": state_dict["storage"]["head"]})
