"""Keeping batches open for the length of a run, since a simulator is slow to build."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from torchrl.envs import EnvBase

from trl_components.envs.batched.interfaces import Batch


@dataclass
class Loan:
    kind: Hashable
    env: Batch
    is_shared: bool
    """Whether everyone gets this one instance, and takes turns with it."""
    is_out: bool = True
    player: object = None
    """Whoever reset it last."""


class Lender:
    def __init__(self) -> None:
        self._loans: list[Loan] = []

    def borrow(self, kind: Hashable, make: Callable[[], Any], is_shared: bool = False) -> Any:
        """A batch of this `kind` that is not in use, or else what `make` gives."""
        for loan in self._loans:
            if loan.kind == kind and (loan.is_shared or not loan.is_out):
                loan.is_out = True
                return loan.env
        env = make()
        if isinstance(env, Batch) and (is_shared or getattr(env, "batch_size", True)):
            self._loans.append(Loan(kind, env, is_shared))
        return env

    def look_at(self, kind: Hashable) -> Batch | None:
        """A batch of this `kind`, which may be in use."""
        return next((loan.env for loan in self._loans if loan.kind == kind), None)

    def loan_of(self, env: object) -> Loan | None:
        return next((loan for loan in self._loans if loan.env is env), None)

    def give_back(self, env: Any) -> None:
        """An environment that was not borrowed is closed."""
        if (loan := self.loan_of(env)) is None:
            close(env)
        else:
            loan.is_out = False

    def close(self) -> None:
        while self._loans:
            close(self._loans.pop().env)


def close(env: Any) -> None:
    """One of TorchRL's batches counts as closed until it is used."""
    env.close(**{"raise_if_closed": False} if isinstance(env, EnvBase) else {})


BATCHES = Lender()
"""A process has one, since many simulators are global to it."""


class Turns:
    """A player's share in a batch, which may be the single instance that evaluation plays too."""

    def __init__(self, env: Batch) -> None:
        loan = BATCHES.loan_of(env)
        self._shared = loan if loan is not None and loan.is_shared else None
        self._offer: Callable[[], None] | None = None

    def offer_to(self, other: Callable[[], None]) -> bool:
        """Returns whether the batch is shared. Only then is `other` ever called."""
        self._offer = other if self._shared else None
        return self._shared is not None

    def claim(self) -> None:
        """Call it at each reset."""
        if self._shared is not None:
            self._shared.player = self

    def is_lost(self, all_have_ended: Callable[[], bool]) -> bool:
        """Whether someone else has reset the batch, so that its episodes have to start anew.

        The other's turn comes once every copy has ended an episode. With turns in between, training
        would never see an episode's later steps.
        """
        if self._offer is not None and all_have_ended():
            self._offer()
        return self._shared is not None and self._shared.player is not self
