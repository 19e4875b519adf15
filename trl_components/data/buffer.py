"""The replay buffer."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from tensordict.utils import IndexType
from torch import Tensor
from torchrl.data import RandomSampler, RoundRobinWriter, TensorDictReplayBuffer
from torchrl.data.replay_buffers import Sampler

from trl_components.data.reward_scaling import RewardScaler
from trl_components.data.samplers import PrioritySampler
from trl_components.data.storage.columns import REWARD
from trl_components.data.storage.ring import ReplayStorage
from trl_components.errors import InputError
from trl_components.protocols import Place
from trl_components.spaces import MASK
from trl_components.tensordicts import Leaves, batches, leaves, moved, nested

_BYTES_PER_GATHER = 2 << 20
_SCALER_FILE = "reward_scaler.pt"


class ReplayBuffer(TensorDictReplayBuffer):
    """TorchRL's buffer, taking workspaces of any shape and drawing several batches at once.

    With our samplers and no transforms it goes round TorchRL's own writing and sampling, which
    move indices to the device and back.

    Args:
        storage: a `ReplayStorage`, or the capacity of a plain one.
        batch_size: the default size of a sample.
        sampler: by default, uniform.
        reward_scaler: it sees all that is stored, and scales the rewards of samples.
        clip_rewards: store them clipped to [-1, 1]. A collector's returns stay raw.
    """

    def __init__(
        self,
        storage: ReplayStorage | int,
        *,
        batch_size: int | None = None,
        sampler: Sampler | None = None,
        reward_scaler: RewardScaler | None = None,
        clip_rewards: bool = False,
    ) -> None:
        super().__init__(
            storage=storage if isinstance(storage, ReplayStorage) else ReplayStorage(storage),
            sampler=RandomSampler() if sampler is None else sampler,
            writer=RoundRobinWriter(compilable=True),
            batch_size=batch_size,
        )
        self.is_uniform = type(self.sampler) is RandomSampler
        hindsight = self.storage.hindsight
        if hindsight and hindsight.redraws and not isinstance(self.sampler, RandomSampler):
            name = type(self.sampler).__name__
            raise InputError(f"moving_share needs the uniform sampler, and {name} would ignore it.")
        self.reward_scaler, self._clips_rewards = reward_scaler, clip_rewards
        if isinstance(self.sampler, PrioritySampler) and not self.storage.needs_host:
            self.sampler.to(self.storage.device)

    @property
    def _is_direct(self) -> bool:
        return type(self._sampler) in (RandomSampler, PrioritySampler) and not self._transform

    @property
    def _draws_on_device(self) -> bool:
        return self._is_direct and not self._storage.needs_host and self._rng is None

    def in_place(self) -> Place | None:
        """See `protocols.InPlaceReplay`."""
        sampler, scaler = self._sampler, self.reward_scaler
        is_usual = type(self).batches is ReplayBuffer.batches and self._draws_on_device
        if not is_usual or (stored := self._storage.place()) is None:
            return None
        written = sampler.tensors() if isinstance(sampler, PrioritySampler) else []
        held = [*written, *([] if scaler is None else [scaler.tensor])]
        numbers = self.batch_size, getattr(sampler, "alpha", None)
        return Place((id(self), stored, numbers, *map(Tensor.data_ptr, held)), written)

    def extend(self, tensordicts: TensorDictBase, *, update_priority: bool | None = None) -> Tensor:
        """Store transitions whose last batch dimension is time. Returns their slots.

        If they have a `("collector", "mask")`, only the steps that it marks are stored.
        """
        tensordicts = self._clipped(tensordicts)
        rows, count, axes = leaves(tensordicts), math.prod(tensordicts.shape), tensordicts.ndim
        if not count:
            return torch.zeros(0, dtype=torch.long)
        rows = {path: x.flatten(0, axes - 1) if axes else x[None] for path, x in rows.items()}
        if (mask := rows.pop(MASK, None)) is not None:
            kept = mask.view(-1).nonzero().view(-1)
            rows, count = {path: x[moved(kept, x.device)] for path, x in rows.items()}, len(kept)
        if not count:
            slots = torch.zeros(0, dtype=torch.long)
        elif self._is_direct and (self.priority_key,) not in rows:
            with self._replay_lock, self._write_lock:
                slots = torch.from_numpy(self._storage.append(dict(rows), count))
                self._writer._cursor = self._storage.head
                self._writer._write_count += count
                self._sampler.extend(slots)
        else:
            slots = self._extend_as_torchrl(nested(rows, [count]), update_priority)
        if self.reward_scaler is not None:  # Also with no step to store: other processes wait.
            self.reward_scaler.observe(tensordicts if axes else tensordicts[None])
        return slots

    def _clipped(self, steps: TensorDictBase) -> TensorDictBase:
        return (
            steps.copy().set(REWARD, steps[REWARD].clamp(-1, 1)) if self._clips_rewards else steps
        )

    def _extend_as_torchrl(self, rows: TensorDictBase, update_priority: bool | None) -> Tensor:
        position = self.writer.state_dict()
        try:
            return super().extend(rows, update_priority=update_priority)
        except InputError:
            self.writer.load_state_dict(position)  # Or the slots that were refused would be a gap.
            raise

    def sample(self, batch_size: int | None = None, *arguments: Any, **options: Any) -> Any:
        size = self.batch_size if batch_size is None and self._is_direct else batch_size
        if size is not None and not arguments and not options:
            return self._draw(size, 1)[0]
        self.storage.check_filled()
        return super().sample(batch_size, *arguments, **options)

    def batches(self, count: int) -> Iterator[TensorDictBase]:
        """`count` batches. Uniform ones are gathered together, which is much cheaper.

        With any other sampler, each is drawn when it is needed and sees the latest priorities.
        """
        size, storage = self.batch_size, self._storage
        if size is None:
            raise InputError("batches() needs a buffer that was built with a batch_size.")
        while count > 0:
            together = 1
            if self.is_uniform:
                row_bytes = storage.nbytes // storage.max_size * math.prod(storage.sample_shape)
                together = min(count, max(1, _BYTES_PER_GATHER // max(1, row_bytes * size)))
            yield from self._draw(size, together)
            count -= together

    def _draw(self, size: int, count: int) -> list[TensorDictBase]:
        storage = self._storage
        storage.check_filled()
        if not self._is_direct:  # TorchRL's sample() would warn that the size is not the buffer's.
            batch, info = self._sample(size * count)
            own = {key: x for key, x in info.items() if key not in batch}
            batch.update({key: self._per_step(x) for key, x in own.items()})
            return list(batch.split(size)) if count > 1 else [batch]
        with self._replay_lock, self._write_lock:
            if self.is_uniform and self._draws_on_device:
                slots, info = storage.random_slots(size * count), {}
            else:
                slots, info = self._sampler.sample(storage, size * count)
            entries: Leaves = storage.gather(slots)
        for name, value in {**info, "index": slots}.items():
            entries.setdefault((name,), self._per_step(moved(value, storage.device)))
        if self.reward_scaler is not None:
            entries = leaves(self.reward_scaler.scale(nested(entries, [size * count])))
        shape = (size, *storage.sample_shape)
        return [nested(entries, shape)] if count == 1 else list(batches(entries, shape))

    def _per_step(self, value: Tensor) -> Tensor:
        """What a sampler says of a window holds for each of its steps."""
        shape = self._storage.sample_shape
        return value.view(-1, 1).expand(-1, *shape) if shape else value

    def _sample(self, batch_size: int) -> tuple[TensorDictBase, dict[str, Tensor]]:
        batch, info = super()._sample(batch_size)
        return (self.reward_scaler.scale(batch) if self.reward_scaler else batch), info

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Take `td_error` from a sampled batch. TorchRL's own ignores samplers it does not know."""
        self.update_priority(data["index"], data[self.priority_key])

    def update_priority(self, index: Tensor, priority: Tensor) -> None:
        """Set priorities from TD errors. With uniform sampling it quietly does nothing.

        Rows whose index is -1, as are masked steps and those of another buffer, are left out.
        """
        if self.is_uniform:
            return
        if isinstance(self._sampler, PrioritySampler):
            with self._replay_lock, self._write_lock:
                return self._sampler.update_priority(index, priority, storage=self._storage)
        index, priority = torch.as_tensor(index).cpu(), torch.as_tensor(priority)
        if (index < 0).any():
            index, priority = index[index >= 0], priority.cpu().reshape(index.shape)[index >= 0]
        if index.numel():
            super().update_priority(index, priority)

    def add(self, data: TensorDictBase) -> int:
        return int(self.extend(data.unsqueeze(0))[0])

    # TorchRL's own write into `storage[:]`, which here is a copy.
    def set_(self, key: NestedKey, value: Tensor) -> Self:
        return self._replace(self._storage[:].set_(key, value))

    def set_at_(self, key: NestedKey, value: Tensor, index: IndexType) -> Self:
        return self._replace(self._storage[:].set_at_(key, value, index))

    def update_(
        self,
        input_dict_or_td: TensorDictBase,
        clone: bool = False,
        *,
        keys_to_update: Sequence[NestedKey] | None = None,
    ) -> Self:
        rows = self._storage[:]
        return self._replace(rows.update_(input_dict_or_td, clone, keys_to_update=keys_to_update))

    def __setitem__(self, index: NestedKey | IndexType, value: Tensor | TensorDictBase) -> None:
        if isinstance(index, str) or (isinstance(index, tuple) and unravel_key(index)):
            self.set_(index, value)
        else:
            super().__setitem__(index, value)

    def _replace(self, rows: TensorDictBase) -> Self:
        with self._replay_lock, self._write_lock:
            self._storage.set(slice(None), rows, set_cursor=False)
        return self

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

    def dumps(self, path: str | Path) -> None:
        super().dumps(path)
        if self.reward_scaler is not None:
            torch.save(self.reward_scaler.state_dict(), Path(path) / _SCALER_FILE)

    def loads(self, path: str | Path) -> None:
        file = Path(path) / _SCALER_FILE
        if self.reward_scaler is not None and not file.exists():
            raise InputError(
                f"{path} holds no reward scale. Load it into a buffer without a scaler, and give "
                "its steps to this one with extend."
            )
        super().loads(path)
        if self.reward_scaler is not None:
            self.reward_scaler.load_state_dict(torch.load(file, "cpu", weights_only=True))
