"""Hindsight instructions (Röder, Eppe and Wermter 2022, arXiv:2204.04308)."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_components.data.hindsight.base import Hindsight, Relabeled
from trl_components.data.storage.columns import DONE, REWARD, TERMINATED, Columns, Draw
from trl_components.errors import InputError
from trl_components.spaces import INSTRUCTION

_PATIENCE = 200
_EXPERT = ("next", "info", "hindsight_instruction")
_SUCCESS = [("next", "info", "is_success"), ("next", "info", "success")]


class InstructionHindsight(Hindsight):
    """Replays the steps that led to a wrong outcome under the instruction that would have fitted.

    The last of them counts as a success. The collector must store `is_success` or `success`
    from info, and `hindsight_instruction` for HEIR.

    Args:
        writer: None takes the instruction from the environment (HEIR). An `InstructionLearner`
            writes it, for each episode that terminates without success (HIPSS).
        share: at most this much of a batch is relabelled.
        horizon: how many steps before the event are relabelled, itself included.
        success_reward: None takes the reward of the latest real success, and so relabels nothing
            before the first.
    """

    def __init__(
        self,
        writer: Any = None,
        *,
        share: float = 0.25,
        horizon: int = 50,
        success_reward: float | None = None,
    ) -> None:
        if not 0 < share <= 1 or horizon < 1:
            raise InputError("share must lie in (0, 1], and horizon must be at least 1.")
        self.writer, self._share, self._horizon = writer, share, horizon
        self._fixed_reward = self._success_reward = success_reward
        self._success_ends: bool | None = None
        # For each slot, the slot of the event that it leads to, or -1; and each event's words.
        self._event = np.zeros(0, np.int64)
        self._words: dict[int, Tensor] = {}
        self._episodes = 0

    @property
    def events(self) -> int:
        """How many stored steps have a hindsight instruction."""
        return len(self._words)

    def observe(self, stored: Columns, slots: np.ndarray) -> None:
        if self.writer is None and _EXPERT not in stored.tensors:
            raise InputError("HEIR needs the collector's info_keys to hold hindsight_instruction.")
        if not len(self._event):
            self._event = np.full(stored.capacity, -1)
        self._event[slots] = -1
        for slot in self._words.keys() & set(slots.tolist()):
            del self._words[slot]
        success, ended = _succeeded(stored, slots), _flags(stored, TERMINATED, slots)
        if success.any():
            self._success_ends = bool(ended[success][-1])
            if self._fixed_reward is None:
                self._success_reward = stored.read(REWARD, slots[success][-1:]).item()
        if self.writer is None:
            events = slots[~success & _flags(stored, _EXPERT, slots)]
            written: Any = stored.tensors[_EXPERT][stored.index(events)]
        else:
            if success.any():
                instructions = stored.tensors[INSTRUCTION,][stored.index(slots[success])]
                self.writer.add(self._states(stored, slots[success]), instructions)
            events = slots[~success & ended & self.writer.is_trusted]
            written = self.writer.write(self._states(stored, events)) if len(events) else []
        for event, words in zip(events.tolist(), written, strict=True):
            self._label(stored, event, words.cpu().clone())
        self._warn_if_idle(stored, slots)

    def _warn_if_idle(self, stored: Columns, slots: np.ndarray) -> None:
        before = self._episodes
        self._episodes += int(_flags(stored, DONE, slots).sum())
        if not before < _PATIENCE <= self._episodes:
            return
        if self._success_reward is None:
            cause = "none has had is_success or success in its info; success_reward says what pays"
        elif not self._words and self.writer is None:
            cause = "none has had a hindsight_instruction in its info"
        elif (
            self.writer is not None and not _flags(stored, TERMINATED, np.arange(stored.size)).any()
        ):
            cause = "none has terminated, which is how HIPSS knows of a wrong object"
        else:
            return
        warnings.warn(f"Hindsight is idle after {_PATIENCE} episodes: {cause}.", stacklevel=1)

    def _states(self, stored: Columns, ends: np.ndarray) -> dict[Any, Tensor]:
        """The observations up to each of `ends`. A short episode repeats its first."""
        before = stored.episodes.extent(ends)[0][:, None]
        offsets = np.maximum(np.arange(1 - self.writer.steps, 1), -before)
        slots = stored.episodes.shift(ends[:, None], offsets)
        paths = {key: (key,) if isinstance(key, str) else key for key in self.writer.in_keys}
        return {key: stored.read(("next", *path), slots) for key, path in paths.items()}

    def _label(self, stored: Columns, event: int, words: Tensor) -> None:
        count = min(self._horizon, stored.episodes.extent(np.array(event))[0] + 1)
        slots = stored.episodes.shift(np.array(event), -np.arange(count))
        # Going back, stop at an earlier success or event: its reward was for another instruction.
        blocked = np.append(_succeeded(stored, slots) | (self._event[slots] >= 0), True)
        self._event[slots[: blocked.argmax()]], self._words[event] = event, words
        stored.note_instructions(words[None])

    def relabel(self, stored: Columns, windows: np.ndarray, draw: Draw) -> Relabeled | None:
        if self._success_reward is None:
            return None
        # Half stay as they were, or the agent would never see these mistakes as mistakes.
        wanted = np.flatnonzero((self._event[windows[:, 0]] >= 0) & (draw(len(windows)) < 0.5))
        # One row from each run of 1 / share rows, so that any slice of a gather keeps the cap.
        runs, first = np.unique((wanted * self._share).astype(np.int64), return_index=True)
        rows = wanted[first[runs < int(len(windows) * self._share)]]
        if not len(rows):
            return None
        windows = windows[rows]
        events = self._event[windows[:, 0]]
        length = stored.read((INSTRUCTION,), events[:1]).shape[-1]
        words = torch.stack([self._words[event] for event in events.tolist()])[:, :length]
        reward, ended = (
            stored.read(p, windows).reshape(windows.shape) for p in (REWARD, TERMINATED)
        )
        at_event = torch.from_numpy(windows == events[:, None]).to(reward.device)
        if self._success_ends is not None:
            ended = torch.where(at_event, self._success_ends, ended)
        reward = torch.where(at_event, self._success_reward, reward)
        return Relabeled(rows, INSTRUCTION, words, reward, ended, last=at_event.cpu().numpy())

    def state_dict(self) -> dict[str, Any]:
        return {
            "event": torch.from_numpy(self._event),
            "slots": torch.tensor(list(self._words), dtype=torch.long),
            "words": torch.stack(list(self._words.values())) if self._words else torch.zeros(0),
            "success": [self._success_reward, self._success_ends],
            "writer": self.writer and self.writer.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._event = state["event"].numpy().copy()
        self._words = dict(zip(state["slots"].tolist(), state["words"].clone(), strict=True))
        self._success_reward, self._success_ends = state["success"]
        if self.writer is not None:
            self.writer.load_state_dict(state["writer"])


def _flags(stored: Columns, path: tuple[str, ...], slots: np.ndarray) -> np.ndarray:
    return stored.read(path, slots).reshape(len(slots), -1).bool().any(1).cpu().numpy()


def _succeeded(stored: Columns, slots: np.ndarray) -> np.ndarray:
    paths = [path for path in _SUCCESS if path in stored.tensors]
    if not paths:
        raise InputError("Hindsight needs the collector's info_keys to hold is_success or success.")
    return np.sum([_flags(stored, path, slots) for path in paths], axis=0) > 0
