"""Replay that also draws on logged data."""

import hashlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data.replay_buffers import Sampler

from trl_components.data.buffer import ReplayBuffer
from trl_components.data.hindsight.her import GoalHindsight
from trl_components.data.mixing import gathers, side_by_side
from trl_components.data.reward_scaling import RewardScaler
from trl_components.data.storage.columns import TERMINATED, observed_paths
from trl_components.data.storage.ring import ReplayStorage
from trl_components.errors import InputError
from trl_components.spaces import IS_LOGGED
from trl_components.tensordicts import Leaves, leaves

ROWS_AT_ONCE = 4_096
"""Statistics see the data in pieces of this size, so that they take little memory."""


class MixedBuffer(ReplayBuffer):
    """A `ReplayBuffer` whose samples take a share of their rows from logged transitions.

    While nothing has been collected, they take all. `("collector", "is_logged")` marks those rows.
    The state holds a digest of the data in place of the data, and loads only beside the same.

    Args:
        logged: transitions [N], as `datasets.load_dataset` gives them. Their tensors are used in
            place where that is possible, so do not change them afterwards.
        logged_storage: an empty storage of N steps with the options of `storage`, such as n-step.
    """

    def __init__(
        self,
        storage: ReplayStorage | int,
        logged: TensorDictBase,
        *,
        batch_size: int,
        share: float = 0.5,
        logged_storage: ReplayStorage | None = None,
        sampler: Sampler | None = None,
        reward_scaler: RewardScaler | None = None,
    ) -> None:
        super().__init__(
            storage, batch_size=batch_size, sampler=sampler, reward_scaler=reward_scaler
        )
        if not 0 <= share <= 1 or logged.ndim != 1 or not len(logged):
            raise InputError("share must lie in [0, 1], and the logged data be rows [N].")
        if logged_storage is None:
            if _follows_episodes(self.storage):
                raise InputError("The storage has options, so pass a logged_storage with the same.")
            logged_storage = ReplayStorage(len(logged), device=self.storage.device)
        if logged_storage.max_size < len(logged):
            raise InputError(f"logged_storage needs room for {len(logged):,} steps.")
        _check_episodes(logged, logged_storage)
        self._share, self.digest = share, _digest(logged)
        self.logged = ReplayBuffer(logged_storage, batch_size=batch_size)
        logged_storage.append(leaves(logged), len(logged), adopt=True)
        if reward_scaler is not None:
            for rows in logged.split(ROWS_AT_ONCE):
                reward_scaler.observe(rows)

    def sample(self, batch_size: int | None = None, *arguments: Any, **options: Any) -> Any:
        if any(arguments) or any(options.values()):
            raise InputError("A MixedBuffer's sample() takes only a batch_size.")
        return self._mixed(batch_size or self.batch_size, 1)[0]

    def batches(self, count: int) -> Iterator[TensorDictBase]:
        for together in gathers(count, self, self.logged):
            yield from self._mixed(self.batch_size, together)

    def _mixed(self, size: int, count: int) -> Sequence[TensorDictBase]:
        if not len(self):
            return [self._only_logged(batch) for batch in self.logged._draw(size, count)]
        rows = max(1, round(self._share * size)) if self._share else 0
        own = super().sample(count * (size - rows)) if rows < size else None
        logged = self._scaled(self.logged.sample(count * rows)) if rows else None
        both = side_by_side(own, logged, count)
        # Masked steps have neither index.
        return both.set(IS_LOGGED, both.pop("imagined_index") >= 0).unbind(0)

    def _only_logged(self, batch: TensorDictBase) -> TensorDictBase:
        slots = self._scaled(batch)["index"]
        return batch.set(IS_LOGGED, slots >= 0).set("index", torch.full_like(slots, -1))

    def _scaled(self, batch: TensorDictBase) -> TensorDictBase:
        return self.reward_scaler.scale(batch) if self.reward_scaler else batch

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "logged": self.digest}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if state_dict.get("logged") != self.digest:
            raise InputError(
                "The logged data has changed since the checkpoint, or is now read differently. Put "
                "it back to resume, or start a new run with init_from."
            )
        super().load_state_dict(state_dict)


def _follows_episodes(storage: ReplayStorage) -> bool:
    return storage.n_step > 1 or storage.window is not None or storage.hindsight is not None


def _check_episodes(logged: TensorDictBase, storage: ReplayStorage) -> None:
    cut = logged.get(("next", "truncated"), None)
    if _follows_episodes(storage) and cut is not None and cut.sum() > max(1, len(cut) / 2):
        message = (
            "Most rows of the logged data do not go on from the row before, so each counts as an "
            "episode of its own. Hindsight, n-step returns and memory need the steps of each "
            "episode together, in the order of time."
        )
        if storage.window is not None:  # Each step would be learnt with an empty memory.
            raise InputError(message)
        warnings.warn(message, stacklevel=3)
    if isinstance(storage.hindsight, GoalHindsight) and _lacks_last_observations(leaves(logged)):
        raise InputError(
            "No terminal step of the logged data changes the observation, as happens without "
            "next_observations. Hindsight needs the goal that such a step achieved. Save "
            "next_observations, or set her.strategy=none."
        )


def _lacks_last_observations(rows: Leaves) -> bool:
    if TERMINATED not in rows or not (ended := rows[TERMINATED].reshape(-1).bool()).any():
        return False
    return all(torch.equal(rows[p][ended], rows["next", *p][ended]) for p in observed_paths(rows))


def _digest(transitions: TensorDictBase) -> str:
    digest = hashlib.sha256()
    for path, value in sorted(leaves(transitions).items()):
        digest.update(f"{path}{value.dtype}{tuple(value.shape)}".encode())
        digest.update(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
