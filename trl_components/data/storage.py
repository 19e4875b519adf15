"""A ring of transitions."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import TensorStorage

from trl_components import functional
from trl_components.data.allocation import Allocator
from trl_components.data.columns import DONE, REWARD, TERMINATED, Columns
from trl_components.data.hindsight import Hindsight
from trl_components.errors import InputError
from trl_components.spaces import STEP_GAMMA, STEP_REWARDS

Entries = dict[tuple[str, ...], Tensor]


class ReplayStorage(TensorStorage):
    """A TorchRL storage of one-step transitions, from which samples are put together.

    Episodes may be interleaved in any way, as long as each one's steps come in order under their
    `("collector", "traj_ids")`. All the options combine.

    Args:
        max_size: the capacity, in steps.
        n_step: samples span up to this many steps, and fewer at an episode's end or at its newest
            step. `next` is the last step's, its reward is the discounted sum, and
            `steps_to_next_obs` is their number.
        gamma: the discount of that sum. Samples also hold it and the steps' rewards, under
            `collector`, so our losses use their own gamma throughout if it differs.
        one_step: with n-step, also give the first step's `next` under `one_step`.
        hindsight: a `GoalHindsight` or an `InstructionHindsight`.
        frames: for each image entry whose frames are to be kept once, how many frames its first
            axis stacks, or 1 if it is a single image.
        padded: an entry of token ids whose readers ignore trailing zeros. Samples leave out the
            zeros that all stored rows have, which makes a compiled update much cheaper.
        device: where the data lives.
        scratch_dir: keep the data in memory-mapped files in this folder.
    """

    initialized: bool

    def __init__(
        self,
        max_size: int,
        *,
        n_step: int = 1,
        gamma: float | None = None,
        one_step: bool = False,
        hindsight: Hindsight | None = None,
        frames: Mapping[str, int] | None = None,
        padded: str | None = None,
        device: torch.device | str = "cpu",
        scratch_dir: str | Path | None = None,
    ) -> None:
        if max_size < 1 or n_step < 1:
            raise InputError(
                f"max_size and n_step must be at least 1, not {max_size} and {n_step}."
            )
        if n_step > 1 and gamma is None:
            raise InputError("n-step returns need gamma, the same as the loss's.")
        # `compilable` keeps counters as plain numbers, without locks between processes.
        super().__init__(None, int(max_size), device=device, compilable=True)
        self.n_step, self._gamma, self._one_step = n_step, gamma or 0.0, one_step
        self.hindsight = hindsight
        self._by_episode = n_step > 1 or hindsight is not None
        allocator = Allocator(self.device, scratch_dir)
        self._columns = Columns(self.max_size, allocator, frames or {}, self._by_episode, padded)

    @property
    def nbytes(self) -> int:
        """The size of the data when the ring is full."""
        return self._columns.nbytes

    @property
    def head(self) -> int:
        """The slot after the newest step."""
        return self._columns.head

    def set(self, cursor: Any, data: TensorDictBase, *, set_cursor: bool = True) -> None:
        slots = self._slots(cursor)
        rows = data if slots.ndim else data.unsqueeze(0)
        if rows.ndim != 1:
            raise InputError("Flatten a workspace first: buffer.extend(workspace.reshape(-1)).")
        if self._by_episode and not set_cursor:
            raise InputError("With n-step or hindsight, stored steps cannot be replaced.")
        entries = {
            key if isinstance(key, tuple) else (key,): value
            for key, value in rows.items(True, True)
            if isinstance(value, Tensor) and key != "index"
        }
        slots = slots.reshape(-1)
        if len(slots) > self.max_size:
            slots = slots[-self.max_size :]
            entries = {path: value[-self.max_size :] for path, value in entries.items()}
        if slots.min() > len(self):
            raise InputError(
                f"Replay holds {len(self)} steps, so slot {slots.min()} would leave a gap."
            )
        self._columns.write(slots, entries)
        if set_cursor:
            self._columns.head, self._last_cursor = (int(slots[-1]) + 1) % self.max_size, cursor
        self._publish()
        if self.hindsight is not None:
            self.hindsight.observe(self._columns, slots)

    def _publish(self) -> None:
        """Show the columns to TorchRL's samplers."""
        self._len = self._columns.size
        if not self.initialized and self._columns.tensors:
            self._storage, self.initialized = (
                TensorDict(self._columns.tensors, [self.max_size]),
                True,
            )

    def get(self, index: Any) -> TensorDictBase:
        self.check_filled()
        slots = self._slots(index)
        if slots.size and not -len(self) <= slots.min() <= slots.max() < len(self):
            raise IndexError(f"Replay holds {len(self)} steps, and an index lies outside them.")
        flat = slots.reshape(-1) % len(self)
        entries = self._spanning(flat) if self._by_episode else self._read(flat, flat)
        batch = TensorDict(entries, [slots.size])
        return batch if slots.ndim == 1 else batch.reshape(slots.shape)

    def check_filled(self) -> None:
        if not len(self):
            raise InputError("The replay buffer is empty. Store transitions before sampling.")

    def _read(self, first: np.ndarray, last: np.ndarray) -> Entries:
        stored = self._columns
        root = stored.index(first)
        following = root if last is first else stored.index(last)
        return {p: stored.read(p, following if p[0] == "next" else root) for p in stored.tensors}

    def _spanning(self, slots: np.ndarray) -> Entries:
        """Transitions that draw on other steps of their episodes."""
        stored, offsets = self._columns, np.arange(self.n_step)
        after = stored.episodes.extent(slots)[1][:, None]
        windows = stored.episodes.shift(slots[:, None], np.minimum(offsets, after))
        rewards, ended = (
            stored.read(p, windows).reshape(windows.shape) for p in (REWARD, TERMINATED)
        )
        change = self.hindsight and self.hindsight.relabel(stored, windows, self._uniform)
        if change:
            rows = stored.index(change.rows)
            rewards[rows], ended[rows] = change.reward.to(rewards), change.terminated.to(ended)

        if self.n_step == 1:
            entries = self._read(slots, slots)
            _set_outcome(entries, "next", rewards, ended)
        else:
            last = offsets >= after
            if change:
                last[change.rows] |= change.terminated.cpu().numpy() | change.last
            ends = torch.from_numpy(last).to(self.device, non_blocking=True)
            returns, steps = functional.n_step_return(rewards, ends, self._gamma)
            entries = self._read(slots, windows[np.arange(len(slots)), _first_or_last(last)])
            entries["steps_to_next_obs",] = steps
            spanned = torch.arange(self.n_step, device=steps.device) < steps[:, None]
            entries[STEP_REWARDS] = torch.where(spanned, rewards, 0.0).float()
            entries[STEP_GAMMA] = torch.full(steps.shape, self._gamma, device=steps.device)
            _set_outcome(entries, "next", returns, ended.gather(1, steps[:, None] - 1))
            if self._one_step:
                following = [path for path in stored.tensors if path[0] == "next"]
                entries.update({("one_step", *p[1:]): stored.read(p, slots) for p in following})
                _set_outcome(entries, "one_step", rewards[:, 0], ended[:, 0])
        if change:
            for path in entries.keys() & {(*side, change.key) for side in _SIDES}:
                entries[path][rows] = change.value.to(entries[path])
        return entries

    def _uniform(self, count: int) -> np.ndarray:
        return torch.rand(count, dtype=torch.float64, generator=self._rng).numpy()

    def _slots(self, index: Any) -> np.ndarray:
        if isinstance(index, tuple):
            (index,) = index
        if isinstance(index, slice):
            return np.arange(*index.indices(len(self)))
        slots = index.cpu().numpy() if isinstance(index, Tensor) else np.asarray(index)
        return np.flatnonzero(slots) if slots.dtype == bool else slots.astype(np.int64)

    def _rand_given_ndim(self, batch_size: int) -> Tensor:
        # On the host, where `get` needs them, so that sampling never waits for the device.
        return torch.randint(len(self), (batch_size,), generator=self._rng)

    def _empty(self) -> None:
        self._columns.clear()
        self._columns.tensors, self._storage, self.initialized = {}, None, False  # Free the memory.
        self._publish()

    def state_dict(self) -> dict[str, Any]:
        hindsight = self.hindsight and self.hindsight.state_dict()
        return {**self._columns.state_dict(), "hindsight": hindsight}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._columns.load_state_dict(state)
        if self.hindsight is not None:
            self.hindsight.load_state_dict(state["hindsight"])
        self.initialized = False
        self._publish()

    # For TorchRL's `ReplayBuffer.dumps`. Its checkpointers would leave out frames and episodes.
    def dumps(self, path: str | Path) -> None:
        Path(path).mkdir(parents=True, exist_ok=True)
        torch.save(self.state_dict(), Path(path) / "storage.pt")

    def loads(self, path: str | Path) -> None:
        self.load_state_dict(torch.load(Path(path) / "storage.pt", "cpu", weights_only=True))


_SIDES = ((), ("next",), ("one_step",))


def _first_or_last(flags: np.ndarray) -> np.ndarray:
    return np.where(flags.any(1), flags.argmax(1), flags.shape[1] - 1)


def _set_outcome(entries: Entries, side: str, reward: Tensor, terminated: Tensor) -> None:
    reward_path, terminated_path, done_path = ((side, p[1]) for p in (REWARD, TERMINATED, DONE))
    terminated = terminated.reshape(entries[terminated_path].shape)
    truncated = entries.get((side, "truncated"), entries[done_path] & ~entries[terminated_path])
    entries[reward_path] = reward.reshape(entries[reward_path].shape)
    entries[terminated_path], entries[done_path] = terminated, terminated | truncated
