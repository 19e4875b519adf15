"""How Gymnasium spaces map to TensorDict entries, for collectors and networks alike."""

import functools
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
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

INSTRUCTION, ACTION_MASK = "instruction", "action_mask"
IS_INIT, PREVIOUS_ACTION = "is_init", "previous_action"
RECURRENT_STATE, HISTORY, IS_LOGGED = "recurrent_state", "history", ("collector", "is_logged")
MASK, NOISE = ("collector", "mask"), ("collector", "noise")
STEP_REWARDS, STEP_GAMMA = ("collector", "step_rewards"), ("collector", "gamma")
INFO, STEP_INFO = ("next", "info"), ("collector", "step_info")
EXACT_IN_FLOAT32 = 2**24
_RESERVED = {"action", "next", "reward", "terminated", "truncated", "done", "collector", "info"}
_RESERVED |= {"index", "one_step", "priority_weight", "steps_to_next_obs", "td_error", IS_INIT}

Path = tuple[Hashable, ...]


class OneHotSpace(spaces.MultiBinary):
    """TorchRL's one-hot specs. Of each run of `sizes` flags, exactly one is set."""

    def __init__(self, shape: Sequence[int], sizes: Sequence[int]) -> None:
        super().__init__(list(shape))
        self.sizes = tuple(sizes)


@dataclass(frozen=True)
class Entry:
    """One array of an observation."""

    key: Key
    path: Path
    """Where the raw observation holds it."""
    kind: Literal["vector", "image", "category", "text", "tokens", "info_mask"]
    space: Any

    @functools.cached_property
    def dtype(self) -> type:
        floats = {"vector": np.float32, "info_mask": np.float32}
        return {**floats, "image": np.uint8}.get(self.kind, np.int64)

    @property
    def name(self) -> str:
        """As the user knows it."""
        return ".".join(map(str, self.path)) if self.path else str(self.key)


def observation_entries(space: Space, text_key: str | None = None) -> list[Entry]:
    """The entries of an observation space. One of size 0 holds nothing, and is left out.

    An entry's key is its path, with numbers as text. A name that transitions use for something
    else gets `observed_` before it. The entry `text_key`, which may hold token ids, goes under
    `instruction`, and so by default does the first text.
    """
    leaves = list(leaf_spaces(as_space(space)))
    if not leaves:
        raise InputError(f"The observation space {space} holds nothing.")
    texts = [path for path, leaf in leaves if _is_text(leaf)]
    named = [path for path, _ in leaves if text_key is not None and path == (text_key,)]
    if text_key is not None and not named:
        names = [".".join(map(str, path)) for path, _ in leaves]
        raise InputError(f"The observation has no entry {text_key!r}. Its entries are {names}.")
    instruction = next(iter(named + [p for p in texts if p == (INSTRUCTION,)] + texts), None)
    taken = _RESERVED | (set() if instruction is None else {INSTRUCTION})
    keys = _keys([path for path, _ in leaves if path != instruction], taken)
    entries = []
    for path, leaf in leaves:
        kind = _kind(leaf, is_instruction=path == instruction)
        key = keys.get(path) or ("pixels" if kind == "image" else "observation")
        entries.append(Entry(INSTRUCTION if path == instruction else key, path, kind, leaf))
    return entries


def part_of(space: spaces.Space, keys: Collection[Key], text_key: str | None = None) -> Any:
    """`space` with only the entries that have these keys. A tuple becomes a dict of numbers."""
    entries = observation_entries(space, text_key)
    kept = [entry for entry in entries if entry.key in keys]
    if len(kept) in (0, len(entries)):
        return space

    def pruned(inner: Any, paths: list[Path]) -> spaces.Space:
        if paths == [()]:
            return inner
        names = dict.fromkeys(path[0] for path in paths)
        rests = {name: [path[1:] for path in paths if path[0] == name] for name in names}
        return spaces.Dict([(name, pruned(inner[name], x)) for name, x in rests.items()])  # type: ignore[misc]

    part = pruned(space, [entry.path for entry in kept])
    has_text = any(entry.path == (text_key,) for entry in kept)
    for old, new in zip(
        kept, observation_entries(part, text_key if has_text else None), strict=True
    ):
        if old.key != new.key:
            raise InputError(
                f"The entry {old.name!r} cannot be read without the others. Rename it."
            )
    return part


def leaf_spaces(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, spaces.Space]]:
    """The arrays inside `Dict` and `Tuple`, but for those of size 0."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for name, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaf_spaces(inner, (*path, name))
    elif space.shape is None or 0 not in space.shape:
        yield path, space


def _is_text(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Text) or (space.dtype is not None and space.dtype.kind == "U")


def _kind(
    space: spaces.Space, is_instruction: bool
) -> Literal["vector", "image", "category", "text", "tokens"]:
    if _is_text(space):
        return "text"
    if is_instruction:
        return "tokens"
    if isinstance(space, spaces.Discrete):
        return "category"
    if isinstance(space, spaces.Box) and space.dtype in (np.uint8, bool) and len(space.shape) > 2:
        return "image"
    if isinstance(space, spaces.Box | spaces.MultiBinary | spaces.MultiDiscrete):
        return "vector"
    raise InputError(
        f"The observation space {space} is not supported: entries need a fixed size. Wrap the "
        "environment in gymnasium.wrappers.TransformObservation to give them one."
    )


def _keys(paths: list[Path], taken: set[str]) -> dict[Path, Key]:
    """A TensorDict key for each path that is not empty. No two are the same."""
    names: dict[Hashable, list[Path]] = {}
    for path in filter(None, paths):
        names.setdefault(path[0], []).append(path[1:])
    kept = {name for name in names if isinstance(name, str) and name and name not in taken}
    used, keys = taken | kept, dict[Path, Key]()
    for name, rests in names.items():
        text = str(name)
        while name not in kept and (text in used or not text):
            text = f"observed_{text}"
        used.add(text)
        inner = _keys(rests, set())
        for rest, key in inner.items():
            keys[name, *rest] = (text, *((key,) if isinstance(key, str) else key))
        keys |= {} if inner else {(name,): text}
    return keys


def as_space(space: Space) -> spaces.Space:
    """A Gymnasium space as it is, or the one that says what a TorchRL spec says."""
    if isinstance(space, spaces.Space):
        return space
    spec = space
    if isinstance(spec, specs.Composite):
        while spec.ndim:  # The leading dimensions count environments.
            spec = spec[0]
        # A collector provides `is_init` itself.
        shown = [(key, x) for key, x in spec.items() if x is not None and key != IS_INIT]
        return spaces.Dict([(key, as_space(x)) for key, x in shown])
    if isinstance(spec, specs.OneHot):
        sizes = spec.nvec if isinstance(spec, specs.MultiOneHot) else [spec.shape[-1]]
        return OneHotSpace(spec.shape, [*map(int, sizes)] * spec.shape[:-1].numel())
    if isinstance(spec, specs.Binary):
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
    """Like `as_space`, but a composite spec stands for its one entry, or the one named action."""
    if not isinstance(space, specs.Composite):
        return as_space(space)
    while space.ndim:
        space = space[0]
    leaves = [spec for spec in space.values(True, True) if spec is not None]
    return as_space(leaves[0] if len(leaves) == 1 else space.get("action", space))


def space_to_json(space: Any) -> dict[str, Any]:
    """Describe a space as plain data, for saved policies."""
    if isinstance(space, spaces.Dict):
        items = [[plain_key(key), space_to_json(inner)] for key, inner in space.items()]
        return {"type": "dict", "items": items}
    if isinstance(space, spaces.Tuple):
        return {"type": "tuple", "items": [space_to_json(inner) for inner in space]}
    if isinstance(space, spaces.Discrete):
        return {"type": "discrete", "n": int(space.n), "start": int(space.start)}
    if _is_text(space):
        return {"type": "text"}
    if isinstance(space, spaces.MultiDiscrete):
        ranges = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "multi_discrete", "dtype": space.dtype.name, **ranges}
    if isinstance(space, OneHotSpace):
        return {"type": "one_hot", "shape": list(space.shape), "sizes": list(space.sizes)}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "multi_binary", "n": np.asarray(space.n).tolist()}
    return {
        "type": "box",
        "shape": list(space.shape),
        "dtype": space.dtype.name,
        "low": _bound_to_json(space.low),
        "high": _bound_to_json(space.high),
    }


def plain_key(key: Hashable) -> Hashable:
    """A key as it can be stored. One that is no number, text or tuple of those becomes text."""
    if isinstance(key, tuple):
        return tuple(map(plain_key, key))
    return key if key is None or isinstance(key, str | int | float | np.generic) else str(key)


def _bound_to_json(bound: np.ndarray) -> Any:
    if not bound.size:
        return 0
    return bound.flat[0].item() if (bound == bound.flat[0]).all() else bound.tolist()


def space_from_json(data: dict[str, Any]) -> spaces.Space:
    if data["type"] == "dict":
        return spaces.Dict([(name, space_from_json(inner)) for name, inner in data["items"]])
    if data["type"] == "tuple":
        return spaces.Tuple([space_from_json(inner) for inner in data["items"]])
    if data["type"] == "discrete":
        return spaces.Discrete(data["n"], start=data["start"])
    if data["type"] == "multi_discrete":
        return spaces.MultiDiscrete(data["nvec"], data["dtype"], start=data["start"])
    if data["type"] == "one_hot":
        return OneHotSpace(data["shape"], data["sizes"])
    if data["type"] == "multi_binary":
        return spaces.MultiBinary(data["n"])
    if data["type"] == "text":
        return spaces.Text(max_length=10_000)
    low, high = (np.full(data["shape"], data[side], data["dtype"]) for side in ("low", "high"))
    return spaces.Box(low, high, dtype=data["dtype"])


def same_actions(first: spaces.Space, second: spaces.Space) -> bool:
    """Equal `Dict` spaces may differ in their order, which is that of a stored action."""
    return first == second and [*leaf_spaces(first)] == [*leaf_spaces(second)]


def same_spaces(
    first: tuple[spaces.Space, spaces.Space], second: tuple[spaces.Space, spaces.Space]
) -> bool:
    """Whether one network serves both (observation, action) pairs. Observed bounds may differ."""

    def layout(space: Space) -> list[tuple]:
        entries = observation_entries(space)
        return [(entry.key, entry.kind == "text" or entry.space.shape) for entry in entries]

    return layout(first[0]) == layout(second[0]) and same_actions(first[1], second[1])
