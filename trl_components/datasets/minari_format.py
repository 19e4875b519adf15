"""Reading and writing Minari's datasets."""

import functools
import shutil
import string
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from tensordict import TensorDictBase

from trl_components.actions.space import ActionSpace
from trl_components.datasets.arrays import (
    SIDES,
    Arrays,
    Logged,
    breaks,
    check_room,
    from_transitions,
    is_wanted_info,
)
from trl_components.errors import InputError, import_extra
from trl_components.text import Vocabulary

_REPEAT, _CLIPPED = "action_repeat", "clipped_rewards"


def _minari() -> Any:
    import_extra("h5py", "A Minari dataset", "minari")
    return import_extra("minari", "A Minari dataset", "minari")


def read_minari(source: str | Path, info_keys: list[str]) -> Logged:
    """Given an id or the metadata's folder. It downloads nothing."""
    minari = _minari()
    folder = (
        source if isinstance(source, Path) else minari.storage.get_dataset_path(source) / "data"
    )
    if not folder.is_dir():
        raise InputError(
            f"There is no file, folder or local Minari dataset {source}. To fetch a published one, "
            f"run: minari download {source}"
        )
    try:
        described = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(folder)
        if not {"observation_space", "action_space"} <= set(described):
            raise ValueError(
                "its metadata.json lacks the spaces, and Minari would run whatever code the file "
                "names to find them"
            )
        dataset = minari.MinariDataset(folder)
        sides = dataset.observation_space, dataset.action_space
        arrays, is_clipped = _read_episodes(dataset, info_keys), bool(described.get(_CLIPPED))
        return Logged(arrays, *sides, described.get(_REPEAT), has_clipped_rewards=is_clipped)
    # Minari checks its files with assertions, and imports each storage format when it is needed.
    except (OSError, ValueError, KeyError, TypeError, AssertionError, ImportError) as error:
        reason = str(error) or "its files are damaged"
        raise InputError(f"Cannot read the Minari dataset {source}: {reason}") from error


def _read_episodes(dataset: Any, info_keys: list[str]) -> Arrays:
    arrays, filled, total = Arrays(), 0, dataset.total_steps
    for episode in dataset.iterate_episodes():
        place = slice(filled, filled := filled + len(episode))
        if len(episode) and filled <= total:
            rows = _rows_of(episode, info_keys)
            if not arrays:
                check_room(sum(x.nbytes // len(x) for x in rows.values()) * total, "it")
            _store(rows, arrays, place, total)
    if filled != total or not total:
        raise ValueError(f"its episodes have {filled:,} steps, and its metadata counts {total:,}")
    return {name: x.astype(str) if x.dtype == object else x for name, x in arrays.items()}


def _rows_of(episode: Any, info_keys: list[str]) -> Arrays:
    steps = len(episode)

    def checked(name: str, value: Any, *lengths: int) -> Iterator[tuple[str, np.ndarray]]:
        for inner, values in _flat(name, value):
            if (length := len(values) if values.ndim else 0) not in lengths:
                raise ValueError(
                    f"episode {episode.id} has {steps} steps, so {inner} needs {lengths[0]} rows, "
                    f"and it has {length}"
                )
            yield inner, values

    rows = dict(checked("actions", episode.actions, steps))
    for name, values in (
        ("rewards", episode.rewards),
        ("terminals", episode.terminations),
        ("timeouts", episode.truncations),
    ):
        rows |= dict(checked(name, values, steps))
    rows["timeouts"][-1] = rows["terminals"][-1] == 0
    for name, values in checked("observations", episode.observations, steps + 1):
        rows |= {name: values[:-1], f"next_{name}": values[1:]}
    wanted = {
        k: x for k, x in (episode.infos or {}).items() if is_wanted_info(f"infos/{k}", info_keys)
    }
    # Minari also keeps the info of the reset.
    return rows | {name: x[-steps:] for name, x in checked("infos", wanted, steps + 1, steps)}


def _store(rows: Arrays, arrays: Arrays, place: slice, total: int) -> None:
    for name, values in rows.items():
        dtype = {"f": np.float32, "U": object}.get(values.dtype.kind, values.dtype)
        if name not in arrays:
            arrays[name] = np.zeros((total, *values.shape[1:]), dtype)
        elif not np.can_cast(dtype, arrays[name].dtype):  # An earlier episode had whole numbers.
            arrays[name] = arrays[name].astype(np.result_type(dtype, arrays[name].dtype))
        with np.errstate(over="ignore"):
            arrays[name][place] = values


def _flat(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, dict | tuple):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flat(f"{name}/{key}", inner)
    else:
        yield name, np.asarray(value)


def write_minari(
    dataset_id: str,
    transitions: TensorDictBase,
    observation_space: Space,
    action_space: Space,
    *,
    text_key: str | None = None,
    vocabulary: Vocabulary | None = None,
) -> Path:
    """Write a collector's or a buffer's one-step transitions as a new local dataset.

    Each episode's steps must be in the order of time. Images are stored without loss. Returns the
    dataset's folder, which is under MINARI_DATASETS_PATH.
    """
    arrays = from_transitions(transitions, observation_space, text_key, vocabulary)
    return write_arrays(dataset_id, arrays, observation_space, action_space)


def new_dataset_folder(dataset_id: str) -> Path:
    minari = _minari()
    try:
        minari.dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (ValueError, TypeError):
        raise InputError(
            f"A dataset's id looks like hopper/mine-v0, not {dataset_id!r}. The part before the "
            "last slash needs two characters or more."
        ) from None
    if (folder := Path(minari.storage.get_dataset_path(dataset_id))).exists():
        raise InputError(f"The dataset {dataset_id} exists, in {folder}. Choose another id.")
    return folder


def write_arrays(
    dataset_id: str,
    arrays: Arrays,
    observation_space: Space,
    action_space: Space,
    action_repeat: int = 1,
    has_clipped_rewards: bool = False,
) -> Path:
    minari, folder = _minari(), new_dataset_folder(dataset_id)
    space, action_space = _storable(observation_space), _storable(action_space)
    # Minari keeps each observation once, so an episode cannot have a gap.
    observed = [name for name in arrays if name.split("/")[0] == "observations"]
    is_break = breaks((arrays[name], arrays[f"next_{name}"]) for name in observed)
    arrays["timeouts"] |= is_break & ~arrays["terminals"]
    ends = np.flatnonzero(arrays["terminals"] | arrays["timeouts"]) + 1
    episodes = (
        _episode(minari, {name: x[start:end] for name, x in arrays.items()}, space, action_space)
        for start, end in zip([0, *ends[:-1]], ends, strict=True)
    )
    sides = {"observation_space": space, "action_space": action_space}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # It asks for an author, a link and so on.
            made = minari.create_dataset_from_buffers(
                dataset_id, episodes, jpeg_encoding=False, **sides
            )
        made.storage.update_metadata({_REPEAT: action_repeat, _CLIPPED: has_clipped_rewards})
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return folder


def _storable(space: Space) -> Space:
    """Minari's keys are text."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(str(name), _storable(inner)) for name, inner in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(_storable, space))
    is_text = isinstance(space, spaces.Text) or np.dtype(space.dtype).kind == "U"
    return spaces.Text(10_000, min_length=0, charset=string.printable) if is_text else space


def _episode(minari: Any, rows: Arrays, space: Space, action_space: Space) -> object:
    def observed(inner: Space, *path: object) -> object:
        if isinstance(inner, spaces.Dict):
            return {name: observed(each, *path, name) for name, each in inner.items()}
        if isinstance(inner, spaces.Tuple):
            return tuple(observed(each, *path, place) for place, each in enumerate(inner))
        names = ["/".join(map(str, (side, *path))) for side in SIDES]
        if names[0] not in rows:  # An entry of size 0.
            return np.zeros((len(rows["rewards"]) + 1, *(inner.shape or ())), inner.dtype)
        values = np.concatenate([rows[names[0]][:1], rows[names[1]]])
        return values.tolist() if isinstance(inner, spaces.Text) else values.astype(inner.dtype)

    actions = ActionSpace(action_space)
    infos: dict[str, Any] = {}
    for name in (name for name in rows if name.startswith("infos/")):
        *groups, last = name.split("/")[1:]
        place = functools.reduce(lambda inside, key: inside.setdefault(key, {}), groups, infos)
        place[last] = np.concatenate([np.zeros_like(rows[name][:1]), rows[name]])
    return minari.data_collector.EpisodeBuffer(
        observations=observed(space),
        actions=actions.to_env(rows["actions"].astype(actions.dtype)),
        rewards=rows["rewards"],
        terminations=rows["terminals"],
        truncations=rows["timeouts"],
        infos=infos,
    )
