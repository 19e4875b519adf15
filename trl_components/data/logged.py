"""Replay that also draws on logged data."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data.replay_buffers import Sampler

from trl_components.data.buffer import ReplayBuffer
from trl_components.data.mixing import mixed_batches
from trl_components.data.reward_scaling import RewardScaler
from trl_components.data.storage import ReplayStorage
from trl_components.errors import InputError
from trl_components.spaces import IS_LOGGED
from trl_components.tensordicts import leaves


class MixedBuffer(ReplayBuffer):
    """A `ReplayBuffer` whose `batches` take a share of their rows from logged transitions.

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
            if self.storage.n_step > 1 or self.storage.window or self.storage.hindsight:
                raise InputError("The storage has options, so pass a logged_storage with the same.")
            logged_storage = ReplayStorage(len(logged), device=self.storage.device)
        if logged_storage.max_size < len(logged):
            raise InputError(f"logged_storage needs room for {len(logged):,} steps.")
        rows = max(1, round(share * batch_size)) if share else 0
        self._own_share, self.digest = 1 - rows / batch_size, _digest(logged)
        self.logged = ReplayBuffer(logged_storage, batch_size=batch_size)
        logged_storage.append(leaves(logged), len(logged), adopt=True)
        if reward_scaler is not None:
            reward_scaler.observe(logged)

    def batches(self, count: int) -> Iterator[TensorDictBase]:
        if len(self):
            for batch in mixed_batches(self, self.logged, count, real_share=self._own_share):
                # Masked steps have neither index.
                yield batch.set(IS_LOGGED, batch.pop("imagined_index") >= 0)
            return
        for batch in self.logged.batches(count):
            batch = self.reward_scaler.scale(batch) if self.reward_scaler else batch
            slots = batch["index"]
            yield batch.set(IS_LOGGED, slots >= 0).set("index", torch.full_like(slots, -1))

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "logged": self.digest}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if state_dict.get("logged") != self.digest:
            raise InputError(
                "The logged data has changed since the checkpoint. Put it back to resume, or start "
                "a new run with init_from."
            )
        super().load_state_dict(state_dict)


def _digest(transitions: TensorDictBase) -> str:
    digest = hashlib.sha256()
    for path, value in sorted(leaves(transitions).items()):
        digest.update(f"{path}{value.dtype}{tuple(value.shape)}".encode())
        digest.update(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
