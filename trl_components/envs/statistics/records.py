"""What an environment's normalisers have learnt, as plain data that goes with a policy."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
from torch import Tensor, nn, tensor

from trl_components.errors import InputError
from trl_components.graphs.internals import tree_map_only
from trl_components.protocols import Learnt, Scaling
from trl_components.spaces import Entry, Key
from trl_components.tensordicts import path_of

Path = tuple[str, ...]
Scalings = dict[Path, Scaling]

LONE = ("observation",)
"""The path of an observation that is one array."""


class Layer(TypedDict):
    """A wrapper or a transform that keeps statistics, or changes what such a one has scaled."""

    name: str
    learns_from: list[Learnt]
    is_fixed: bool
    """Whether its statistics stand still in training too."""
    values: dict[str, Any] | None
    """None if it keeps no statistics."""
    scalings: dict[Path, tuple] | None
    """What it does to observations, as the fields of `Scaling`. None if that is not known."""


Statistics = list[Layer]
"""The outermost layer comes first."""

UNRECORDED: Layer = {
    "name": "unrecorded",
    "learns_from": [],
    "is_fixed": True,
    "values": None,
    "scalings": {},
}
"""It stands for any normalisers that an earlier format kept no record of."""


class Carried:
    """The statistics that a policy's observations are scaled by. Its collector keeps them current.

    Those of a policy that was loaded are final, and a collector freezes its environments at them.
    """

    def __init__(self, now: Statistics, is_final: bool = False) -> None:
        self.now, self.is_final = now, is_final

    @property
    def now(self) -> Statistics:
        return _NOW[self]

    @now.setter
    def now(self, statistics: Statistics) -> None:
        _NOW[self] = statistics

    def __reduce__(self) -> tuple:
        return Carried, (self.now, self.is_final)


# Not an attribute, since a compiled update is traced again whenever one inside its loss changes.
_NOW: weakref.WeakKeyDictionary[Carried, Statistics] = weakref.WeakKeyDictionary()


def carried_by(policy: nn.Module | None) -> Carried | None:
    """None if nothing is known of the environment that trained this policy."""
    layers = () if policy is None else policy.modules()
    return next(filter(None, (vars(layer).get("env_statistics") for layer in layers)), None)


def carry(policy: nn.Module, carried: Carried) -> None:
    """An actor inside `policy`, as under a module that adds noise, may be played on its own."""
    for layer in policy.modules():
        if layer is policy or "action" in (getattr(layer, "out_keys", None) or ()):
            own = vars(layer).get("env_statistics")
            if layer is policy or own is None or not own.is_final:
                layer.env_statistics = carried  # type: ignore[assignment]


def as_tensors(statistics: Any) -> Any:
    """For a file."""
    return tree_map_only(np.ndarray, tensor, statistics)


def as_arrays(statistics: Any) -> Any:
    """From a file, which may be mapped and later removed."""
    return tree_map_only(Tensor, lambda x: x.cpu().numpy().copy(), statistics)


def layers_of(statistics: Statistics, kind: Learnt) -> Statistics:
    return [layer for layer in statistics if kind in layer["learns_from"]]


def names_of(statistics: Statistics, kind: Learnt) -> list[str]:
    return [layer["name"] for layer in layers_of(statistics, kind)]


def scaled_kinds(statistics: Statistics) -> list[Learnt]:
    """What steps hold in other units than a dataset does. Fixed scalings of observations stay."""
    drift = not all(layer["is_fixed"] for layer in layers_of(statistics, "observations"))
    found: dict[Learnt, object] = {
        "observations": drift,
        "rewards": layers_of(statistics, "rewards"),
    }
    return [kind for kind, is_scaled in found.items() if is_scaled]


def in_words(names: Sequence[str]) -> str:
    return " and ".join(names) or "no normaliser"


def is_partial(statistics: Statistics) -> bool:
    return any(layer["name"] == UNRECORDED["name"] for layer in statistics)


def scale_alike(trained: Statistics, found: Statistics) -> bool:
    """Whether an environment with `found` can show a policy what it saw under `trained`."""
    theirs, ours = (layers_of(x, "observations") for x in (trained, found))
    if not theirs and is_partial(trained):
        return all(layer["is_fixed"] for layer in ours)
    return [x["name"] for x in theirs] == [x["name"] for x in ours]


def check_alike(trained: Statistics, found: Statistics, policy: str, env: str) -> None:
    if not scale_alike(trained, found):
        theirs, ours = (in_words(names_of(x, "observations")) for x in (trained, found))
        raise InputError(
            f"{policy} has the observation statistics of {theirs}, and {env} has {ours}, so the "
            "policy would see other numbers than it was trained on. Use the same normalisers."
        )


def path_in_observation(path: Sequence[object]) -> Path:
    return tuple(map(str, path)) or LONE


def by_path(scalings: Mapping[Key, Scaling]) -> Scalings:
    return {path_in_observation(path_of(key)): x for key, x in scalings.items()}


def scalings_of(statistics: Statistics, entries: Sequence[Entry]) -> dict[Key, list[Scaling]]:
    """What takes each scaled entry from the innermost normaliser to the policy, in that order."""
    vectors = {path_in_observation(x.path): x for x in entries if x.kind == "vector"}
    found: dict[Key, list[Scaling]] = {}
    for layer in reversed(statistics):
        if layer["scalings"] is None:
            raise InputError(
                f"The policy's file does not say what {layer['name']} makes of the observations. "
                "A wrapper of your own that only shifts, scales or clips them, or leaves them "
                "alone, can declare that with observation_scaling(). If release 0.2.0 stored the "
                "run, resume it once. A snapshot from then can be exported only --as-wrapped."
            )
        for path, fields in layer["scalings"].items():
            if path not in vectors:
                raise InputError(
                    f"{layer['name']} scales the entry {'.'.join(path)!r}, which does not reach "
                    "the policy under that name."
                )
            found.setdefault(vectors[path].key, []).append(Scaling(*fields))
    return found
