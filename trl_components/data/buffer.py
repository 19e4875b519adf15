"""The replay buffer."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import RandomSampler, RoundRobinWriter, TensorDictReplayBuffer
from torchrl.data.replay_buffers import Sampler

from trl_components.data.reward_scaling import RewardScaler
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
        reward_scaler: it sees all that is stored, and scales the rewards of samples.
    """

    def __init__(
        self,
        storage: ReplayStorage | int,
        *,
        batch_size: int | None = None,
        sampler: Sampler | None = None,
        reward_scaler: RewardScaler | None = None,
    ) -> None:
        super().__init__(
            storage=storage if isinstance(storage, ReplayStorage) else ReplayStorage(storage),
            sampler=RandomSampler() if sampler is None else sampler,
            writer=RoundRobinWriter(compilable=True),
            batch_size=batch_size,
        )
        self.is_uniform = type(self.sampler) is RandomSampler
        self.reward_scaler = reward_scaler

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
            slots = super().extend(rows, update_priority=update_priority)
        except InputError:
            self.writer.load_state_dict(position)  # Or the slots that were refused would be a gap.
            raise
        if self.reward_scaler is not None:
            self.reward_scaler.observe(rows if _MASK in tensordicts.keys(True) else tensordicts)
        return slots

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
            if self.is_uniform:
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

    def _sample(self, batch_size: int) -> tuple[TensorDictBase, dict[str, Tensor]]:
        batch, info = super()._sample(batch_size)
        return (self.reward_scaler.scale(batch) if self.reward_scaler else batch), info

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Take `td_error` from a sampled batch. TorchRL's own ignores samplers it does not know."""
        self.update_priority(data["index"], data[self.priority_key])

    def update_priority(self, index: Tensor, priority: Tensor) -> None:
        """Set priorities from TD errors. With uniform sampling it quietly does nothing.

        Rows whose index is -1, as `mixed_batches` marks those of the other buffer, are left out.
        """
        if self.is_uniform:
            return
        index, priority = torch.as_tensor(index).cpu(), torch.as_tensor(priority)
        if (index < 0).any():
            index, priority = index[index >= 0], priority.cpu().reshape(index.shape)[index >= 0]
        if index.numel():
            super().update_priority(index, priority)

    def add(self, data: TensorDictBase) -> int:
        return int(self.extend(data.unsqueeze(0))[0])

    def state_dict(self) -> dict[str, Any]:
        # Our own layout, so that stored runs do not depend on TorchRL's.
        state = {"storage": self.storage.state_dict(), "sampler": self.sampler.state_dict()}
        return state | ({"rewards": self.reward_scaler.state_dict()} if self.reward_scaler else {})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.storage.load_state_dict(state_dict["storage"])
        self.sampler.load_state_dict(state_dict["sampler"])
        self.writer.load_state_dict({"_cursor": state_dict["storage"]["head"]})
        if self.reward_scaler is not None:
            self.reward_scaler.load_state_dict(state_dict["rewards"])
