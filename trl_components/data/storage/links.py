"""Finding a stored step's successors with tensor operations alone, so that a device never waits."""

import torch
from torch import Tensor

_TRAJECTORIES = 1_000_003
"""A prime, so that ids with a round offset do not share places. That would only shorten spans."""


class Links:
    """For each slot, that of the episode's next step, or its own if there is none yet.

    The oldest steps must be the first to be overwritten.
    """

    def __init__(self, capacity: int, device: torch.device) -> None:
        # Each has a spare last place, which takes the writes that are not wanted.
        dtype = torch.int32 if capacity < 2**31 - 1 else torch.long
        self._next = torch.arange(capacity + 1, dtype=dtype, device=device)
        self._newest = torch.zeros(_TRAJECTORIES + 1, dtype=torch.long, device=device)

    def newest(self, traj_ids: Tensor) -> Tensor:
        """The slot that was last written under each id. It may hold another step by now."""
        return self._newest.index_select(0, traj_ids % _TRAJECTORIES)

    def add(self, slots: Tensor, traj_ids: Tensor, done: Tensor, continues: Tensor) -> None:
        """Record new steps. `continues` says which of them follow the step at `newest`."""
        order = traj_ids.argsort(stable=True)
        slots, ids, done, continues = (x[order] for x in (slots, traj_ids, done, continues))
        is_last = torch.cat([ids[1:] != ids[:-1], torch.ones_like(done[:1])])
        before = self.newest(ids).masked_fill(~(continues & is_last.roll(1)), len(self._next) - 1)
        following = torch.where(is_last | done, slots, slots.roll(-1))
        self._next.index_copy_(0, before, slots.to(self._next))
        self._next.index_copy_(0, slots, following.to(self._next))
        self._newest.index_copy_(
            0, (ids % _TRAJECTORIES).masked_fill(~is_last, _TRAJECTORIES), slots
        )

    def spans(self, slots: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """The slots [B, length] from each onwards, the last repeated, and where none follows."""
        steps = [slots]
        for _ in range(length):
            steps.append(self._next.index_select(0, steps[-1]).long())
        chain = torch.stack(steps, 1)
        return chain[:, :-1], chain[:, :-1] == chain[:, 1:]
