"""How Gymnasium spaces map to TensorDict entries, for collectors and networks alike."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces

from trl_components.errors import InputError

Key = str | tuple[str, ...]

INSTRUCTION = "instruction"
_RESERVED = {"action", "next", "reward", "terminated", "truncated", "done", "collector", "info"}
_RESERVED |= {"index", "one_step", "priority_weight", "steps_to_next_obs", "td_error"}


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
        if self.kind == "text":
            return observation
        # Always a copy: some environments write every observation into the same array.
        array: np.ndarray = np.array(observation, dtype=self.dtype)
        if array.shape != self.space.shape:
            raise InputError(
                f"The observation entry {self.key!r} has shape {array.shape}, "
                f"but its space declares {self.space.shape}."
            )
        return array


def observation_entries(space: spaces.Space, text_key: str | None = None) -> list[Entry]:
    """The entries of an observation space.

    Text goes under `instruction`. So does the entry `text_key`, which may hold token ids.
    """
    entries = list(_entries(space, (), text_key))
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


def action_bounds(space: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The finite float32 bounds of a Gymnasium `Box` or a TorchRL `Bounded` spec."""
    box = getattr(space, "space", space)
    if not hasattr(box, "low"):
        raise InputError(f"Continuous actions with bounds are needed here, not {space}.")
    if isinstance(space, spaces.Box) and not np.issubdtype(space.dtype, np.floating):
        raise InputError(f"Continuous actions are needed here, but {space} holds integers.")
    low, high = (
        torch.as_tensor(x).to("cpu", torch.float32, copy=True) for x in (box.low, box.high)
    )
    # TorchRL writes "unbounded" as the largest float, whose range overflows.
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
