"""From arrays as people save them to transitions, or to a message that names the fault."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium import Space
from tensordict import TensorDict

from trl_components.datasets import interleaving, mistakes
from trl_components.datasets.action_units import bounds_to_rescale_from
from trl_components.datasets.arrays import SIDES, Arrays, breaks, name_of, pieces
from trl_components.datasets.endings import Answer, Endings, read_endings, settle_time_limits
from trl_components.datasets.reader import Reader
from trl_components.errors import InputError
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
    # Masks of actions or of objects say nothing of ends.
    names = [name for name, x in arrays.items() if name != "masks" or x[:1].size == 1]
    endings = read_endings(reader, names, has_next)
    if origin.is_plain:
        mistakes.check_filled(arrays, endings)
    else:
        endings.doubted = None
    reader.split_actions(action_space if origin.logged_actions is None else origin.logged_actions)
    bounds = bounds_to_rescale_from(
        arrays, action_space, origin.logged_actions, origin.rescale_actions
    )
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
