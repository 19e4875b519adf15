"""From arrays as people save them to transitions, or to a message that names the fault."""

import warnings
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np
import torch
from gymnasium import Space, spaces
from tensordict import TensorDict

from trl_components.datasets import interleaving, mistakes
from trl_components.datasets.arrays import SIDES, Arrays, breaks, name_of, pieces
from trl_components.datasets.endings import Answer, Endings, read_endings, settle_time_limits
from trl_components.datasets.reader import Reader
from trl_components.errors import InputError, brief
from trl_components.spaces import ACTION_MASK, Entry
from trl_components.tensordicts import Path, nested, path_of
from trl_components.text import Vocabulary

Columns = dict[Path, np.ndarray]


@dataclass(frozen=True)
class Origin:
    """What is known of the data beside its arrays. The names are those of `load_dataset`."""

    logged_actions: Space | None
    time_limit: int | None = None
    limit_is_terminal: Answer = "auto"
    rescale_actions: Answer = "auto"

    @property
    def is_plain(self) -> bool:
        """Whether someone saved the arrays by hand. Minari and runs keep episodes in order."""
        return self.logged_actions is None


def as_transitions(
    arrays: Arrays,
    entries: list[Entry],
    action_space: Space,
    vocabulary: Vocabulary | None,
    origin: Origin | None = None,
) -> TensorDict:
    """It empties `arrays`, so that no array is held in two forms.

    Without an `origin`, they are a collector's steps in `action_space`.
    """
    reader, origin = Reader(arrays), origin or Origin(action_space)
    has_next = any(name.split("/")[0] == "next_observations" for name in arrays)
    if not has_next:
        _check_next_is_not_misnamed(arrays)
    bounds = _bounds_to_rescale_from(arrays, action_space, origin)
    # Masks of actions or of objects say nothing of ends.
    names = [name for name, x in arrays.items() if name != "masks" or x[:1].size == 1]
    endings = read_endings(reader, names, has_next)
    if origin.is_plain:
        mistakes.check_filled(arrays, endings)
    else:
        endings.doubted = None
    reader.split_actions(action_space if origin.logged_actions is None else origin.logged_actions)
    columns: Columns = {("action",): reader.actions(action_space, bounds)}
    columns["next", "reward"] = reader.numbers("rewards", (1,), np.float32)
    for entry in entries:
        for side, prefix in list(SIDES.items())[: 1 + has_next]:
            columns[*prefix, *path_of(entry.key)] = reader.entry(side, entry, vocabulary)
    for name in [name for name in arrays if name.startswith("infos/")]:
        stored_as, values = reader.info(name)
        columns["next", "info", *stored_as.split("/")[1:]] = values
    if origin.is_plain and has_next:
        endings = _by_environment(columns, entries, endings)
    ended, cut = _link(columns, entries, endings, origin)
    if arrays:
        warnings.warn(f"These arrays of the data are not used: {', '.join(arrays)}.", stacklevel=1)
    done = ended | cut
    flags = {"terminated": ended, "truncated": cut & ~ended, "done": done}
    columns |= {("next", name): flag[:, None] for name, flag in flags.items()}
    ids = columns["collector", "traj_ids"] = np.append(0, done[:-1])
    np.cumsum(ids, out=ids)
    if (mask := columns.pop(("next", "info", ACTION_MASK), None)) is not None:
        columns["next", ACTION_MASK] = mask.astype(np.float32)
    return nested({path: torch.from_numpy(x) for path, x in columns.items()}, [len(done)])


def _check_next_is_not_misnamed(arrays: Arrays) -> None:
    for name in arrays:
        if name.lower().replace("_", "").startswith(("nextobs", "nextstate")):
            raise InputError(f"There is an array {name!r}. Name it 'next_observations'.")


def _bounds_to_rescale_from(arrays: Arrays, space: Space, origin: Origin) -> spaces.Box | None:
    logged = origin.logged_actions
    if origin.rescale_actions is True:
        logged = logged or _unit(space)
        if not (_is_bounded(space) and isinstance(logged, spaces.Box) and logged.is_bounded()):
            raise InputError(f"Actions cannot be rescaled from {brief(logged)} to {brief(space)}.")
        return logged if logged.shape == space.shape else None
    if origin.rescale_actions is False:
        return None
    if logged is None and _looks_scaled(arrays, space):
        found = "Its actions fill [-1, 1], as if scaled by a wrapper or by Stable-Baselines3"
    elif logged is not None and _have_other_bounds(logged, space):
        found = f"It was logged with actions in {brief(logged)}"
    else:
        return None
    message = (
        f"{found}, and here they are in {brief(space)}. Set data.rescale_actions=true to map the "
        "one range onto the other, or to false if the actions mean the same as they stand."
    )
    if not isinstance(logged, spaces.Box) or not _have_other_bounds(logged, _unit(logged)):
        raise InputError(message)
    # Bounds other than [-1, 1] are a task's own units, as when a motor is replaced by a stronger.
    warnings.warn(f"The data's actions are used as they stand. {message}", stacklevel=1)
    return None


def _unit(space: Space) -> spaces.Box:
    return spaces.Box(-1, 1, space.shape)


def _is_bounded(space: Space) -> TypeGuard[spaces.Box]:
    return isinstance(space, spaces.Box) and space.dtype.kind == "f" and space.is_bounded()


def _have_other_bounds(first: Space, second: Space) -> bool:
    """Spaces of another kind or shape are refused by their rows."""
    if isinstance(first, spaces.Box) and isinstance(second, spaces.Box):
        theirs, ours = (np.append(space.low, space.high) for space in (first, second))
        is_like = theirs.shape == ours.shape and first.is_bounded() and second.is_bounded()
        return is_like and not np.allclose(theirs, ours)
    return type(first) is type(second) and first != second


def _looks_scaled(arrays: Arrays, space: Space) -> bool:
    """Whether all actions lie in [-1, 1], and fill that where the bounds are others."""
    actions = arrays.get("actions", np.zeros(0))
    if not (_is_bounded(space) and actions.size and actions.dtype.kind == "f"):
        return False
    if actions.size != len(actions) * space.low.size:
        return False  # They are refused by their shape.
    rows = actions.reshape(len(actions), -1)
    least, most = rows.min(0), rows.max(0)
    is_unit = np.isclose(space.low, -1) & np.isclose(space.high, 1)
    fills = (least < -0.9) & (most > 0.9) & ~is_unit.ravel()
    return bool(fills.any() and least.min() >= -1 and most.max() <= 1)


def _by_environment(columns: Columns, entries: list[Entry], endings: Endings) -> Endings:
    paths = [path_of(entry.key) for entry in entries]
    observed = [(columns[path], columns["next", *path]) for path in paths]
    if (order := interleaving.order_by_environment(observed, endings.last)) is None:
        return endings
    del observed
    for path in columns:
        columns[path] = columns[path][order]
    return endings.of(order)


def _link(
    columns: Columns, entries: list[Entry], endings: Endings, origin: Origin
) -> tuple[np.ndarray, np.ndarray]:
    """Leave only rows with a true next observation. Returns which terminate, and which are cut."""
    paths = {name_of("observations", entry): path_of(entry.key) for entry in entries}
    limit, answer = origin.time_limit, origin.limit_is_terminal
    if ("next", *path_of(entries[0].key)) not in columns:
        if origin.is_plain:
            now = [columns[path_of(x.key)] for x in entries if x.kind not in ("text", "tokens")]
            interleaving.check_not_interleaved(now)
            rewards = columns["next", "reward"][:, 0]
            mistakes.check_not_shifted(columns["action",], rewards, endings.last)
            pairs, no_breaks = [(x[:-1], x[1:]) for x in now], np.zeros_like(endings.last)
            mistakes.check_not_late(pairs, no_breaks, endings.last)
            if mistakes.keeps_last_observations(now, rewards, endings):
                return _link_by_idle_steps(columns, entries, endings, origin)
        settle_time_limits(endings, endings.last, limit, answer)
        endings.last[-1] = True
        is_lost = endings.last & ~endings.terminated
        _add_next(columns, list(paths.values()), endings.last)
    else:
        observed = {name: (columns[path], columns["next", *path]) for name, path in paths.items()}
        is_break = breaks(observed.values())
        is_lost = np.zeros_like(is_break)
        if origin.is_plain:
            mistakes.check_order(observed, is_break, endings.last)
            mistakes.check_not_late([*observed.values()], is_break, endings.last)
            rewards = columns["next", "reward"][:, 0]
            is_lost = mistakes.find_idle_steps([*observed.values()], rewards, is_break, endings)
        if is_lost.any():
            _keep(columns, np.flatnonzero(~is_lost))
            return _link(columns, entries, endings.of(~is_lost), origin)
        settle_time_limits(endings, endings.last | is_break, limit, answer)
        if origin.is_plain:
            is_lost = mistakes.find_resets(list(observed.values()), is_break, endings, limit)
        endings.last |= is_break
    if is_lost.all():
        raise InputError("Without next_observations, no row has a next state.")
    cut = endings.last | np.append(is_lost[1:], False)
    if is_lost.any():
        _keep(columns, np.flatnonzero(~is_lost))
    return endings.terminated[~is_lost], cut[~is_lost]


def _link_by_idle_steps(
    columns: Columns, entries: list[Entry], endings: Endings, origin: Origin
) -> tuple[np.ndarray, np.ndarray]:
    """As `_link`, where the row after each end only holds that episode's last observation."""
    is_real = ~np.append(False, (endings.last | endings.terminated)[:-1])
    is_final = np.arange(len(is_real)) == len(is_real) - 1
    _add_next(columns, [path_of(entry.key) for entry in entries], is_final)
    is_real[-1] &= endings.terminated[-1]
    _keep(columns, np.flatnonzero(is_real))
    return _link(columns, entries, endings.of(is_real), origin)


def _add_next(columns: Columns, observed: list[Path], last: np.ndarray) -> None:
    """A recording's last row gets its own observation, which no value is taken from."""
    for path in observed:
        now = columns[path]
        columns["next", *path] = after = np.empty_like(now)
        for rows in pieces(len(now)):
            after[rows] = now[np.arange(rows.start, rows.stop) + ~last[rows]]


def _keep(columns: Columns, kept: np.ndarray) -> None:
    """In place and in pieces, as a third copy of the observations would be the peak of memory."""
    for path, column in columns.items():
        for place in pieces(len(kept)):
            column[place] = column[kept[place]]
        columns[path] = column[: len(kept)]
