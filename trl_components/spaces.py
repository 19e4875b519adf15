"""How Gymnasium spaces map to TensorDict entries, for collectors and networks alike."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from torchrl import data as specs

from trl_components.errors import InputError

Key = str | tuple[str, ...]
Observation = Mapping[Any, torch.Tensor]
"""A TensorDict, or a plain dict with the same keys."""
Space: TypeAlias = spaces.Space | specs.TensorSpec

INSTRUCTION = "instruction"
_RESERVED = {"action", "next", "reward", "terminated", "truncated", "done", "collector", "info"}
_RESERVED |= {"index", "one_step", "priority_weight", "steps_to_next_obs", "td_error", "n_step"}


@dataclass(frozen=True)
class Entry:
    """One array of an observation."""

    key: Key
    path: tuple[str, ...]
    """Where the raw observation holds it."""
    kind: Literal["vector", "image", "category", "text", "tokens"]
    space: Any

    @functools.cached_property
    def dtype(self) -> type:
        return {"vector": np.float32, "image": np.uint8}.get(self.kind, np.int64)

    def read(self, observation: Any) -> Any:
        """This entry of a raw observation, as a new array (text stays a string)."""
        for name in self.path:
            observation = observation[name]
        return self.convert(observation)

    def convert(self, value: Any) -> Any:
        if self.kind == "text":
            return value
        # Always a copy: some environments write every observation into the same array.
        array: np.ndarray = np.array(value, dtype=self.dtype)
        if array.shape != self.space.shape:
            raise InputError(
                f"The observation entry {self.key!r} has shape {array.shape}, "
                f"but its space declares {self.space.shape}."
            )
        return array


def observation_entries(space: Space, text_key: str | None = None) -> list[Entry]:
    """The entries of an observation space.

    Text goes under `instruction`. So does the entry `text_key`, which may hold token ids.
    """
    entries = list(_entries(as_space(space), (), text_key))
    keys = [entry.key for entry in entries]
    if keys.count(INSTRUCTION) > 1:
        raise InputError("An observation may hold one instruction, but this one holds several.")
    if text_key is not None and not any(entry.path == (text_key,) for entry in entries):
        raise InputError(f"The observation has no entry {text_key!r}. Its entries are {keys}.")
    return entries


def _entries(space: Any, path: tuple[str, ...], text_key: str | None) -> Iterator[Entry]:
    if len(path) == 1 and path[0] in _RESERVED:
        raise InputError(
            f"The observation entry {path[0]!r} has a name that transitions use for something "
            "else. Rename it with gymnasium.wrappers.TransformObservation."
        )
    key: Key = path[0] if len(path) == 1 else path
    if isinstance(space, spaces.Dict):
        for name, inner in space.items():
            yield from _entries(inner, (*path, name), text_key)
    elif isinstance(space, spaces.Text) or (space.dtype is not None and space.dtype.kind == "U"):
        yield Entry(INSTRUCTION, path, "text", space)
    elif path == (text_key,):
        yield Entry(INSTRUCTION, path, "tokens", space)
    elif isinstance(space, spaces.Discrete):
        yield Entry(key or "observation", path, "category", space)
    elif isinstance(space, spaces.Box) and space.dtype in (np.uint8, bool) and len(space.shape) > 2:
        yield Entry(key or "pixels", path, "image", space)
    elif isinstance(space, spaces.Box | spaces.MultiBinary | spaces.MultiDiscrete):
        yield Entry(key or "observation", path, "vector", space)
    else:
        raise InputError(
            f"The observation space {space} is not supported. "
            "Wrap the environment in gymnasium.wrappers.FlattenObservation."
        )


def as_space(space: Space) -> spaces.Space:
    """A Gymnasium space as it is, or the one that says what a TorchRL spec says."""
    if isinstance(space, spaces.Space):
        return space
    spec = space
    if isinstance(spec, specs.Composite):
        while spec.ndim:  # The leading dimensions count environments.
            spec = spec[0]
        return spaces.Dict([(key, as_space(x)) for key, x in spec.items() if x is not None])
    if isinstance(spec, specs.OneHot | specs.Binary):
        return spaces.MultiBinary(list(spec.shape))
    if isinstance(spec, specs.MultiCategorical):
        return spaces.MultiDiscrete(spec.nvec.cpu().numpy())
    if isinstance(spec, specs.Categorical):
        return (
            spaces.MultiDiscrete(np.full(spec.shape, spec.n))
            if spec.ndim
            else spaces.Discrete(spec.n)
        )
    if not isinstance(spec, specs.Bounded | specs.Unbounded):
        raise InputError(f"A Gymnasium space or a TorchRL spec is needed here, not {spec!r}.")
    low, high = (bound.cpu().numpy() for bound in (spec.space.low, spec.space.high))
    if isinstance(spec, specs.Unbounded) and low.dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, tuple(spec.shape), low.dtype.type)
    return spaces.Box(low, high, tuple(spec.shape), low.dtype.type)


def as_action_space(space: Space) -> spaces.Space:
    """Like `as_space`, and of a composite spec it takes the one entry, or the one named action."""
    if not isinstance(space, specs.Composite):
        return as_space(space)
    while space.ndim:
        space = space[0]
    leaves = [spec for spec in space.values(True, True) if spec is not None]
    return as_space(leaves[0] if len(leaves) == 1 else space.get("action", None))


def action_bounds(space: Space) -> tuple[torch.Tensor, torch.Tensor]:
    """The finite float32 bounds of continuous actions."""
    box = as_action_space(space)
    if not isinstance(box, spaces.Box) or box.dtype.kind != "f":
        fits = " Use the rainbow recipe." if isinstance(box, spaces.Discrete) else ""
        raise InputError(f"This method needs continuous actions, and they are {box}.{fits}")
    low, high = (
        torch.as_tensor(x).to("cpu", torch.float32, copy=True) for x in (box.low, box.high)
    )
    if not torch.isfinite(high - low).all():
        raise InputError(
            f"Action bounds must be finite, but they are {low.tolist()} to {high.tolist()}. "
            "Give the environment's action space finite bounds."
        )
    if not (high > low).all():
        raise InputError(
            f"Each upper action bound must exceed its lower one: {low.tolist()} to {high.tolist()}."
        )
    return low, high


def space_to_json(space: Any) -> dict[str, Any]:
    """Describe a space as plain data, for saved policies."""
    if isinstance(space, spaces.Dict):
        return {"type": "dict", "items": [[k, space_to_json(v)] for k, v in space.items()]}
    if isinstance(space, spaces.Discrete):
        return {"type": "discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.Text) or space.dtype.kind == "U":
        return {"type": "text"}
    if isinstance(space, spaces.MultiDiscrete):
        space = spaces.Box(space.start, space.start + space.nvec - 1, dtype=np.int64)
    elif isinstance(space, spaces.MultiBinary):
        space = spaces.Box(0, 1, space.shape, np.int8)
    return {
        "type": "box",
        "shape": list(space.shape),
        "dtype": space.dtype.name,
        "low": _bound_to_json(space.low),
        "high": _bound_to_json(space.high),
    }


def _bound_to_json(bound: np.ndarray) -> Any:
    return bound.flat[0].item() if (bound == bound.flat[0]).all() else bound.tolist()


def space_from_json(data: dict[str, Any]) -> spaces.Space:
    if data["type"] == "dict":
        return spaces.Dict([(name, space_from_json(inner)) for name, inner in data["items"]])
    if data["type"] == "discrete":
        return spaces.Discrete(data["n"], start=data["start"])
    if data["type"] == "text":
        return spaces.Text(max_length=10_000)
    low, high = (np.full(data["shape"], data[side], data["dtype"]) for side in ("low", "high"))
    return spaces.Box(low, high, dtype=data["dtype"])
