"""The running statistics in an environment's wrappers and transforms, which are state of a run."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from trl_components.envs.statistics.keepers import Keeper, Values, keeper_at, starts_anew
from trl_components.envs.statistics.layers import Place, chains, effect_of, learns_in_workers
from trl_components.envs.statistics.records import (
    Carried,
    Layer,
    Path,
    Scalings,
    Statistics,
    check_alike,
    path_in_observation,
)
from trl_components.envs.statistics.taps import Notes, tap_inside
from trl_components.errors import InputError
from trl_components.protocols import Learnt
from trl_components.spaces import Entry
from trl_components.tensordicts import path_of

UNSCALED = "unscaled"
"""The group in a step's info that holds its reward and observations from before any normaliser."""
RAW_REWARD = (UNSCALED, "reward")
RAW_SIDES = {"observations": (UNSCALED, "now"), "next_observations": (UNSCALED, "next")}

_STOPPED = "(stopped)"
"""It marks the state of a normaliser that the user's code has frozen during the run."""

State = list[tuple[str, Values]]
"""Each keeper's name and state."""


class Normalizing(Protocol):
    """The normalisers of one or more environments."""

    def statistics(self, values: Statistics | None = None) -> Statistics:
        """Those of the first environment, or what they would be with these `values`."""

    def load(self, statistics: Statistics) -> None:
        """Every environment goes on from these."""

    def hold(self, statistics: Statistics) -> None:
        """Load these, and freeze them."""

    def release(self) -> None:
        """Go back to how things were before `hold`."""

    def check_reach(self) -> None:
        """Refuse statistics that cannot be read or set."""


class Normalizers:
    """Those around one environment, and around each copy if it is a batch."""

    def __init__(self, env: object) -> None:
        self._before: list[tuple[Keeper, Values, bool]] = []
        self._find(env)

    def move_to(self, env: object) -> None:
        """Go on with the same statistics in an environment that may have been made anew."""
        state, earlier = self.state(), self._all
        self._find(env)
        self.restore(state)
        for old, new in zip(earlier, self._all, strict=True):
            new.is_fixed = old.is_fixed
            new.freeze(old.frozen)

    def _find(self, env: object) -> None:
        found = chains(env)
        places = {id(place.layer): place for chain in found for place in chain}
        keepers = {number: x for number, place in places.items() if (x := keeper_at(place))}
        self._all, self._innermost = list(keepers.values()), found[0][-1].layer
        self._chains = [
            [keepers[id(x.layer)] for x in chain if id(x.layer) in keepers] for chain in found
        ]
        if len({tuple(x.name for x in chain) for chain in self._chains}) > 1:
            raise InputError(
                "The copies of a batch of environments must have the same normalisers."
            )
        self._route = _route(found[0], keepers)
        learning = [x for x in self._chains[0] if x.place.env is not None and not x.is_fixed]
        self._scaled = {p for x in learning if "observations" in x.learns_from for p in x.paths()}
        self._of_rewards = self._tap("rewards")
        self._of_observations = self._tap("observations")
        for notes in self._of_observations:
            notes.keeps_observations = True
        self.taps = list(dict.fromkeys(self._of_rewards + self._of_observations))

    def _tap(self, kind: Learnt) -> list[Notes]:
        """Those inside the innermost keepers of a kind: one for each copy, or one for all."""
        found = []
        for chain in self._chains:
            keepers = [x for x in chain if kind in x.learns_from]
            if not keepers or (kind == "observations" and all(x.is_fixed for x in keepers)):
                return []
            inner = keepers[-1]
            mode = isinstance(inner.layer, VectorEnv) and inner.layer.metadata.get("autoreset_mode")
            if kind == "observations" and mode == AutoresetMode.SAME_STEP:
                return []  # An episode's last observation does not pass there.
            keys = [key for x in chain if x.place.env is not None for key in x.layer.in_keys]
            found.append(tap_inside(inner.place, keys))
        return [notes for notes in dict.fromkeys(found) if notes is not None]

    @property
    def learns(self) -> bool:
        return not all(keeper.is_fixed for keeper in self._all)

    def check_reach(self) -> None:
        if learns_in_workers(self._innermost):
            raise InputError(
                f"The workers of this {type(self._innermost).__name__} have normalisers, whose "
                "statistics can be neither saved nor frozen from here. Put the normaliser around "
                "the batch, or use a SerialEnv, a SyncVectorEnv or env.subprocesses=true."
            )

    def statistics(self, values: Statistics | None = None) -> Statistics:
        if values is not None:
            with self.held(values):
                return self.statistics()
        return [_described(*step) for step in self._route]

    def load(self, statistics: Statistics) -> None:
        for keeper, values in self._matched(statistics):
            keeper.load(values)

    def _matched(self, statistics: Statistics) -> Iterator[tuple[Keeper, Values]]:
        given = [(x["name"], x["values"]) for x in statistics if x["values"] is not None]
        return iter({k: x for chain in self._chains for k, x in _paired(chain, given)}.items())

    def hold(self, statistics: Statistics) -> None:
        self._before = [(x, x.state(), x.frozen) for x in self._all]
        for keeper, values in self._matched(statistics):
            keeper.load(values)
            keeper.freeze(True)

    def release(self) -> None:
        for keeper, state, frozen in self._before:
            keeper.load(state)
            keeper.freeze(frozen)
        self._before = []

    @contextlib.contextmanager
    def held(self, statistics: Statistics) -> Iterator[None]:
        """Inside, these statistics are frozen, and nothing that other normalisers learn stays."""
        outer = self._before
        try:
            self.hold(statistics)
            yield
        finally:
            self.release()
            self._before = outer

    def state(self) -> State:
        stopped = [x for x in self._all if x.frozen and not x.is_fixed and not self._before]
        return [(x.name, x.state() | ({_STOPPED: True} if x in stopped else {})) for x in self._all]

    def restore(self, state: State) -> None:
        for keeper, values in _paired(self._all, state):
            keeper.load({name: x for name, x in values.items() if name != _STOPPED})
            if _STOPPED in values:
                keeper.freeze(True)

    def begin_step(self) -> None:
        for notes in self.taps:
            notes.begin()

    def unscaled(self, entries: Sequence[Entry]) -> dict[Path, Any]:
        """For info: the latest step as it was before the normalisers, with a row for each copy.

        Observations are left out if a normaliser or a later layer gives them another shape or name.
        """
        found: dict[Path, Any] = {}
        if not self.taps:
            return found
        if self._of_rewards:
            found[RAW_REWARD] = _stacked([x.reward for x in self._of_rewards]).reshape(-1)
        taps, known = self._of_observations, {path_in_observation(x.path): x for x in entries}
        if not taps or not all(_fits(x, known.get(path)) for path, x in taps[0].after.items()):
            return found
        if self._scaled & known.keys() - taps[0].after.keys():
            return found
        for path in (path for path in taps[0].after if known[path].kind == "vector"):
            sides = ([x.before[path] for x in taps], [x.after[path] for x in taps])
            for group, values in zip(RAW_SIDES.values(), sides, strict=True):
                shape = (-1, *known[path].space.shape)
                found[*group, *path_of(known[path].key)] = _stacked(values).reshape(shape)
        return found


@contextlib.contextmanager
def holding(normalizers: Normalizing, carried: Carried | None) -> Iterator[None]:
    """Inside, a policy sees what it saw in training, and nothing that is learnt stays."""
    try:
        hold_for(normalizers, carried)
        yield
    finally:
        normalizers.release()


def hold_for(normalizers: Normalizing, carried: Carried | None) -> None:
    if carried is not None:
        check_alike(carried.now, normalizers.statistics(), "The policy", "this environment")
    normalizers.hold([] if carried is None else carried.now)


def flag_of(path: Path) -> Path:
    """The entry that says which steps have `path`. Those of an earlier release have none."""
    return (*path[:-1], f"_{path[-1]}")


def _fits(value: Any, entry: Entry | None) -> bool:
    if entry is None or entry.kind != "vector":
        return entry is not None
    return tuple(value.shape)[value.ndim - len(entry.space.shape) :] == entry.space.shape


def _stacked(values: list[Any]) -> Any:
    return torch.stack(values) if isinstance(values[0], Tensor) else np.stack(values)


def _paired(keepers: Sequence[Keeper], given: State) -> Iterator[tuple[Keeper, Values]]:
    """Each keeper with the next of the values that have its name."""
    left: dict[str, list[Values]] = {}
    for name, values in reversed(given):
        left.setdefault(name, []).append(values)
    return ((x, left[x.name].pop()) for x in keepers if left.get(x.name))


def _route(chain: list[Place], keepers: Mapping[int, Keeper]) -> list[tuple[Any, Scalings | None]]:
    """The keepers, and the layers that change what those have scaled, the outermost first."""
    route: list[tuple[Any, Scalings | None]] = []
    scaled: set[Path] = set()
    for layer, _ in reversed(chain):
        if (keeper := keepers.get(id(layer))) is not None:
            route.append((keeper, None))
            if "observations" in keeper.learns_from:
                scaled |= keeper.paths()
        elif starts_anew(layer):
            route.append((layer, None))
        elif scaled and (effect := effect_of(layer, scaled)) != {}:
            route.append((layer, effect))
    return route[::-1]


def _described(source: Any, effect: Scalings | None) -> Layer:
    keeper = source if isinstance(source, Keeper) else None
    scalings = keeper.scalings() if keeper else effect
    return {
        "name": keeper.name if keeper else type(source).__name__,
        "learns_from": keeper.learns_from if keeper else [],
        "is_fixed": keeper is None or keeper.is_fixed,
        "values": keeper.statistics() if keeper else None,
        "scalings": None if scalings is None else {k: tuple(x) for k, x in scalings.items()},
    }
