"""A ring of transitions."""

import math
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import TensorStorage

from trl_components import functional
from trl_components.data.hindsight.base import Hindsight, Relabeled
from trl_components.data.step_info import read_step_info
from trl_components.data.storage.allocation import Allocator
from trl_components.data.storage.columns import DONE, REWARD, TERMINATED, Columns
from trl_components.data.storage.windows import as_windows, window_rows
from trl_components.errors import InputError
from trl_components.spaces import STEP_GAMMA, STEP_REWARDS, Key
from trl_components.tensordicts import Leaves, leaves, moved, nested

_OBSERVED_AT_ONCE = 4_096
_MANY_ENVS = 64


class ReplayStorage(TensorStorage):
    """A TorchRL storage of one-step transitions, from which samples are put together.

    Episodes may be interleaved in any way, as long as each one's steps come in order under their
    `("collector", "traj_ids")`. All the options combine.

    Args:
        max_size: the capacity, in steps.
        n_step: samples span up to this many steps, and fewer at an episode's end or at its newest
            step. `next` is the last step's, its reward is the discounted sum, and
            `steps_to_next_obs` is their number. `("collector", "step_info")` holds each step's
            entries of info, which `discounted_info` sums.
        gamma: the discount of that sum. Samples also hold it and the steps' rewards, under
            `collector`, so our losses use their own gamma throughout if it differs.
        recent: this share of the stored steps, the newest, count as recent. Samples of older ones
            span one step, since the policy would no longer take the actions that follow them.
        recent_draws: the share of uniform draws that are made among the recent steps alone.
        one_step: with n-step, also give the first step's `next` under `one_step`.
        hindsight: a `GoalHindsight` or an `InstructionHindsight`.
        frames: for each image entry whose frames are to be kept once, how many frames its first
            axis stacks, or 1 if it is a single image.
        padded: an entry of token ids whose readers ignore trailing zeros. Samples leave out the
            zeros that all stored rows have, which makes a compiled update much cheaper.
        window: samples are windows [batch, time] of this many steps, each inside one episode and
            around the step that was drawn. `("collector", "mask")` marks the steps to learn from.
        burn_in: windows have this many more steps at their start. They are masked, unless the
            window starts where its episode does.
        num_envs: how many episodes are written side by side. It affects only speed and memory.
        device: where the data lives.
        scratch_dir: keep the data in memory-mapped files in this folder.
    """

    initialized: bool
    _last_cursor: object

    def __init__(
        self,
        max_size: int,
        *,
        n_step: int = 1,
        gamma: float | None = None,
        recent: float = 1.0,
        recent_draws: float = 0.0,
        one_step: bool = False,
        hindsight: Hindsight | None = None,
        frames: Mapping[Key, int] | None = None,
        padded: str | None = None,
        window: int | None = None,
        burn_in: int = 0,
        num_envs: int = 1,
        device: torch.device | str = "cpu",
        scratch_dir: str | Path | None = None,
    ) -> None:
        if max_size < 1 or n_step < 1:
            raise InputError(
                f"max_size and n_step must be at least 1, not {max_size} and {n_step}."
            )
        if n_step > 1 and gamma is None:
            raise InputError("n-step returns need gamma, the same as the loss's.")
        if not (0 < recent <= 1 and 0 <= recent_draws <= 1):
            raise InputError(
                f"recent and recent_draws are shares, not {recent} and {recent_draws}."
            )
        if burn_in < 0 or (burn_in > 0 if window is None else window < 1):
            raise InputError(f"Windows cannot have {window} steps and a burn-in of {burn_in}.")
        if window is not None and hindsight is not None:
            raise InputError("Hindsight gives each step its own goal, so it takes no windows.")
        # `compilable` keeps counters as plain numbers, without locks between processes.
        super().__init__(None, int(max_size), device=device, compilable=True)
        self.n_step, self._gamma, self._one_step = n_step, gamma or 0.0, one_step
        self.hindsight = hindsight
        self.window, self._burn_in = window, burn_in
        allocator = Allocator(self.device, scratch_dir)
        self.device: torch.device = allocator.device
        # The index can also look back. On a CPU it draws faster, but writes each episode in turn.
        is_few = self.device.type == "cpu" and num_envs < _MANY_ENVS
        self.needs_host = hindsight is not None or window is not None or is_few
        self._by_episode = n_step > 1 or hindsight is not None or window is not None
        order: Any = ("index" if self.needs_host else "links") if self._by_episode else None
        self._columns = Columns(self.max_size, allocator, frames or {}, order, padded)
        self._recent, self._recent_draws = recent, recent_draws
        # On the device, so that a recorded graph sees them change.
        self._size, self._head, self._recent_size = torch.zeros(
            3, dtype=torch.long, device=self.device
        )

    @property
    def nbytes(self) -> int:
        """The size of the data when the ring is full."""
        return self._columns.nbytes

    @property
    def order_bytes(self) -> int:
        """For each step, about the bytes that it takes to find the other steps of its episode."""
        return (32 if self.needs_host else 4) * self._by_episode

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
        self._write(slots.reshape(-1), leaves(rows), set_cursor)
        self._last_cursor = cursor if set_cursor else self._last_cursor

    def append(self, entries: Leaves, count: int, adopt: bool = False) -> np.ndarray:
        """Store `count` rows after the newest. Returns their slots."""
        slots = np.arange(self.head, self.head + count) % self.max_size
        self._write(slots, entries, True, adopt)
        self._last_cursor = torch.from_numpy(slots)
        return slots

    def _write(
        self, slots: np.ndarray, entries: Leaves, is_newest: bool, adopt: bool = False
    ) -> None:
        entries.pop(("index",), None)
        if len(slots) > self.max_size:
            slots = slots[-self.max_size :]
            entries = {path: value[-self.max_size :] for path, value in entries.items()}
        if slots.min() > self._columns.size:
            raise InputError(
                f"Replay holds {len(self)} steps, so slot {slots.min()} would leave a gap."
            )
        self._columns.write(slots, entries, adopt)
        if is_newest:
            self._columns.head = (int(slots[-1]) + 1) % self.max_size
        self._publish()
        for start in range(0, len(slots), _OBSERVED_AT_ONCE):
            if self.hindsight is not None:
                self.hindsight.observe(self._columns, slots[start : start + _OBSERVED_AT_ONCE])

    def _publish(self) -> None:
        """Show the columns to TorchRL's samplers."""
        self._len = self._columns.size
        self._size.fill_(self._columns.size)
        if self._recent < 1:
            self._head.fill_(self.head)
            self._recent_size.fill_(math.ceil(self._recent * self._len))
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
        entries = self.gather(torch.from_numpy(slots.reshape(-1) % len(self)))
        batch = nested(entries, (slots.size, *self.sample_shape))
        return batch if slots.ndim == 1 else batch.reshape((*slots.shape, *self.sample_shape))

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """The batch dimensions of one sample."""
        return () if self.window is None else (self._burn_in + self.window,)

    def gather(self, slots: Tensor) -> Leaves:
        """The samples at `slots` [B], which must be filled ones. They may be on either side."""
        if not self._by_episode:
            return self._read(where := moved(slots, self.device), where)
        if self._columns.links is not None:
            return self._spanning(
                *self._columns.links.spans(moved(slots, self.device), self.n_step)
            )
        drawn = slots.cpu().numpy()
        if self.window is None:
            return self._indexed(drawn, self._columns.episodes.extent(drawn)[1])
        rows = window_rows(self._columns, drawn, self.window, self._burn_in, self._uniform)
        return as_windows(
            self._columns, rows, self._indexed(rows.slots.ravel(), rows.after.ravel())
        )

    def check_filled(self) -> None:
        if not len(self):
            raise InputError("The replay buffer is empty. Store transitions before sampling.")

    def _read(self, first: Tensor, last: Tensor) -> Leaves:
        read = self._columns.read
        return {p: read(p, last if p[0] == "next" else first) for p in self._columns.tensors}

    def _indexed(self, slots: np.ndarray, after: np.ndarray) -> Leaves:
        """Samples that may draw on the `after` steps that follow each in its episode."""
        stored, offsets = self._columns, np.arange(self.n_step)
        spans = stored.episodes.shift(slots[:, None], np.minimum(offsets, after[:, None]))
        last = offsets >= after[:, None]
        change = self.hindsight.relabel(stored, spans, self._uniform) if self.hindsight else None
        if change:
            last[change.rows] |= change.terminated.cpu().numpy() | change.last
        on_device = [stored.index(x).view(x.shape) for x in (spans, last)]
        return self._spanning(on_device[0], on_device[1], change)

    def _spanning(self, spans: Tensor, last: Tensor, change: Relabeled | None = None) -> Leaves:
        """`spans` [B, n] holds each sample's slots, and `last` where it may go no further."""
        stored, slots = self._columns, spans[:, 0]
        rewards, ended = (
            stored.read(path, spans.reshape(-1)).view(spans.shape) for path in (REWARD, TERMINATED)
        )
        if change:
            rows = stored.index(change.rows)
            for old, new in ((rewards, change.reward), (ended, change.terminated)):
                old.index_copy_(0, rows, moved(new, self.device).to(old.dtype))
        if self.n_step == 1:
            entries = self._read(slots, slots)
            _set_outcome(entries, "next", rewards, ended)
        else:
            last = last | ended.bool()  # A caller may have marked a termination, and not `done`.
            if self._recent < 1:
                last = last | ((self._head - 1 - slots) % self._size >= self._recent_size)[:, None]
            returns, steps = functional.n_step_return(rewards, last, self._gamma)
            entries = self._read(slots, spans.gather(1, steps[:, None] - 1).view(-1))
            entries["steps_to_next_obs",] = steps
            spanned = torch.arange(self.n_step, device=steps.device) < steps[:, None]
            entries[STEP_REWARDS] = rewards.masked_fill(~spanned, 0).float()
            entries |= read_step_info(stored, spans, spanned)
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

    def random_slots(self, count: int) -> Tensor:
        """Filled ones, drawn without a number from the host."""
        draws = torch.randint(2**62, (count,), device=self.device)
        if not self._favours_recent:
            return draws % self._size
        is_recent = torch.rand(count, device=self.device) < self._recent_draws
        return (self._head - 1 - draws % self._recent_size).where(is_recent, draws) % self._size

    @property
    def _favours_recent(self) -> bool:
        return self._recent < 1 and self._recent_draws > 0

    def place(self) -> Hashable | None:
        """It changes if `gather` comes to read other tensors. None if that needs the host."""
        return self._columns.place()

    def _rand_given_ndim(self, batch_size: int) -> Tensor:
        # On the host, where `get` needs them, so that sampling never waits for the device.
        slots = torch.randint(len(self), (batch_size,), generator=self._rng)
        if self._favours_recent:
            ages = torch.randint(
                math.ceil(self._recent * len(self)), slots.shape, generator=self._rng
            )
            is_recent = torch.rand(batch_size, generator=self._rng) < self._recent_draws
            slots = ((self.head - 1 - ages) % len(self)).where(is_recent, slots)
        if self.hindsight is None:
            return slots
        return torch.from_numpy(self.hindsight.redraw(self._columns, slots.numpy(), self._uniform))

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


def _set_outcome(entries: Leaves, side: str, reward: Tensor, terminated: Tensor) -> None:
    reward_path, terminated_path, done_path = ((side, p[1]) for p in (REWARD, TERMINATED, DONE))
    terminated = terminated.reshape(entries[terminated_path].shape)
    truncated = entries.get((side, "truncated"), entries[done_path] & ~entries[terminated_path])
    entries[reward_path] = reward.reshape(entries[reward_path].shape)
    entries[terminated_path], entries[done_path] = terminated, terminated | truncated
