"""Batches from two buffers: collected steps beside logged ones, or beside imagined ones."""

import hashlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.functional import pad
from torchrl.data.replay_buffers import Sampler

from trl_components.data.buffer import ReplayBuffer
from trl_components.data.hindsight.her import GoalHindsight
from trl_components.data.reward_scaling import RewardScaler
from trl_components.data.storage.columns import TERMINATED, observed_paths
from trl_components.data.storage.ring import ReplayStorage
from trl_components.errors import InputError
from trl_components.spaces import INFO, IS_LOGGED, STEP_GAMMA, STEP_INFO, STEP_REWARDS
from trl_components.tensordicts import Leaves, leaves, moved

_BATCHES_PER_GATHER, _BYTES_PER_GATHER = 20, 32 << 20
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
        digest: in place of one that is worked out from `logged`.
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
        clip_rewards: bool = False,
        digest: str | None = None,
    ) -> None:
        super().__init__(
            storage,
            batch_size=batch_size,
            sampler=sampler,
            reward_scaler=reward_scaler,
            clip_rewards=clip_rewards,
        )
        logged = self._clipped(logged)
        if not 0 <= share <= 1 or logged.ndim != 1 or not len(logged):
            raise InputError("share must lie in [0, 1], and the logged data be rows [N].")
        if logged_storage is None:
            if _follows_episodes(self.storage):
                raise InputError("The storage has options, so pass a logged_storage with the same.")
            logged_storage = ReplayStorage(len(logged), device=self.storage.device)
        if logged_storage.max_size < len(logged):
            raise InputError(f"logged_storage needs room for {len(logged):,} steps.")
        _check_episodes(logged, logged_storage)
        self._share, self.digest = share, digest or digest_of(logged)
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
        for together in _gathers(count, self, self.logged):
            yield from self._mixed(self.batch_size, together)

    def _mixed(self, size: int, count: int) -> Sequence[TensorDictBase]:
        if not len(self):
            return [self._only_logged(batch) for batch in self.logged._draw(size, count)]
        rows = max(1, round(self._share * size)) if self._share else 0
        own = super().sample(count * (size - rows)) if rows < size else None
        logged = self._scaled(self.logged.sample(count * rows)) if rows else None
        both = _side_by_side(own, logged, count)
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


def digest_of(transitions: TensorDictBase) -> str:
    digest = hashlib.sha256()
    for path, value in sorted(leaves(transitions).items()):
        digest.update(f"{path}{value.dtype}{tuple(value.shape)}".encode())
        digest.update(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


@dataclass
class Mixture:
    """Two buffers as one replay for `Learner.train`, with the batches of `mixed_batches`.

    Only `real` may have priorities.
    """

    real: ReplayBuffer
    imagined: ReplayBuffer
    real_share: float
    newest: int | None = None

    def batches(self, count: int) -> Iterator[TensorDictBase]:
        if not self.imagined.is_uniform:
            raise InputError("A Mixture sets only the real buffer's priorities. Use mixed_batches.")
        return mixed_batches(
            self.real, self.imagined, count, real_share=self.real_share, newest=self.newest
        )

    def update_priority(self, index: Tensor, priority: Tensor) -> None:
        self.real.update_priority(index, priority)


def mixed_batches(
    real: ReplayBuffer,
    imagined: ReplayBuffer,
    count: int,
    *,
    real_share: float,
    newest: int | None = None,
) -> Iterator[TensorDictBase]:
    """`count` batches of `real`'s batch size, all real while `imagined` is empty.

    Each row comes from its own buffer's sampler, with its own n-step span and importance weight.
    The weights of each buffer's rows have a mean of 1. Of the other entries, a batch has those that
    both buffers have. `index` is for `real.update_priority` and `imagined_index` for `imagined`'s:
    each is -1 in the other's rows.

    Args:
        newest: draw imagined rows, uniformly, from this many of the latest.
    """
    size = real.batch_size
    if size is None or not 0 <= real_share <= 1:
        raise InputError(
            "mixed_batches needs a real buffer with a batch_size, and a share in [0, 1]."
        )
    if newest is not None and not imagined.is_uniform:
        raise InputError(
            "newest draws uniformly, so it would bypass the imagined buffer's sampler."
        )
    if imagined.reward_scaler is not None:
        raise InputError("The real buffer's reward_scaler scales all rows. The other needs none.")
    real_rows = round(size * real_share) if len(imagined) else size
    for together in _gathers(count, real, imagined):
        own = drawn = None
        if real_rows:
            own = real.sample(together * real_rows)
        if rows := together * (size - real_rows):
            drawn = imagined.sample(rows) if newest is None else _recent(imagined, rows, newest)
            drawn = real.reward_scaler.scale(drawn) if real.reward_scaler else drawn
        yield from _side_by_side(own, drawn, together).unbind(0)


def _gathers(count: int, first: ReplayBuffer, second: ReplayBuffer) -> Iterator[int]:
    """How many of `count` batches to draw together at each turn."""
    row_bytes = max(
        x.nbytes // x.max_size * math.prod(x.sample_shape) for x in (first.storage, second.storage)
    )
    most = min(_BATCHES_PER_GATHER, _BYTES_PER_GATHER // max(1, row_bytes * first.batch_size) or 1)
    if not (first.is_uniform and second.is_uniform):
        most = 1  # A sampler with priorities must see those of the batch before.
    return (min(most, count - done) for done in range(0, count, most))


def _side_by_side(
    real: TensorDictBase | None, imagined: TensorDictBase | None, count: int
) -> TensorDictBase:
    """`count` batches [count, rows], each with an equal part of both samples."""
    samples = {"index": real, "imagined_index": imagined}
    parts = _alike([_indexed(rows, name) for name, rows in samples.items() if rows is not None])
    return torch.cat([part.unflatten(0, (count, len(part) // count)) for part in parts], 1)


def _recent(buffer: ReplayBuffer, rows: int, newest: int) -> TensorDictBase:
    ages = torch.randint(min(newest or len(buffer), len(buffer)), (rows,))
    slots = (buffer.storage.head - 1 - ages) % buffer.storage.max_size
    return buffer[slots].set("index", moved(slots, buffer.storage.device))


def _indexed(rows: TensorDictBase, name: str) -> TensorDictBase:
    slots = rows["index"].reshape(rows.shape)
    none = torch.full_like(slots, -1)
    return rows.update({"index": none, "imagined_index": none, name: slots})


def _even_out_weights(parts: list[TensorDictBase]) -> None:
    """A sampler may scale its weights by their largest, which would shrink that buffer's share."""
    for part in parts if len(parts) > 1 else ():
        if (weights := part.get("priority_weight", None)) is not None:
            part.set("priority_weight", weights / weights.mean())


def _alike(parts: list[TensorDictBase]) -> list[TensorDictBase]:
    """The parts with one layout. What a plain one-step sample leaves unsaid is filled in."""
    present = {key for part in parts for key in part.keys(True)}
    span = max((p[STEP_REWARDS].shape[-1] for p in parts if STEP_REWARDS in p), default=0)
    _even_out_weights(parts)
    for part in parts:
        reward = part["next", "reward"].reshape(*part.shape, -1).float()
        usual = {
            "steps_to_next_obs": torch.ones_like(reward[..., 0], dtype=torch.long),
            "priority_weight": torch.ones_like(reward[..., 0]),
            "one_step": part["next"].copy(),
            STEP_REWARDS: reward,
            STEP_GAMMA: torch.ones_like(reward[..., 0]),
        }
        if "steps_to_next_obs" in part:
            del usual["one_step"]  # Its `next` is further away.
        elif STEP_INFO in present and INFO in part:
            usual[STEP_INFO] = part[INFO].apply(lambda x, at=part.ndim: x.float().unsqueeze(at))
        part.update({key: x for key, x in usual.items() if key in present and key not in part})
        for path, steps in leaves(part).items() if span else ():
            if path[:2] in (STEP_REWARDS, STEP_INFO):
                inner = (0, 0) * (steps.ndim - part.ndim - 1)
                part[path] = pad(steps, (*inner, 0, span - steps.shape[part.ndim]))
    keys = sorted(set.intersection(*(set(part.keys(True, True)) for part in parts)), key=str)
    return [part.select(*keys) for part in parts]
