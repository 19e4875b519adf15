"""HDF5 files: finding their arrays, and reading those of D4RL's layout."""

import contextlib
import math
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from trl_components.datasets.arrays import FLAGS, Arrays, check_room, idle_arrays, wanted_names
from trl_components.datasets.endings import steps_so_far
from trl_components.errors import InputError, import_extra

if TYPE_CHECKING:
    import h5py

Stored = Mapping[str, "h5py.Dataset"]
"""A file's arrays under their paths, none of which has been read."""

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_NO_STEPS = ("metadata", "virtual")
"""D4RL's groups for the policy that played, and for the pieces that its arrays are made of."""
_DEEPEST, _MOST_LISTED = 16, 12


def is_hdf5(path: Path) -> bool:
    if path.suffix.lower() in (".hdf5", ".h5"):
        return True
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE
    return False


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Stored]:
    """Whatever goes wrong inside is told with the file's name."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    h5py = import_extra("h5py", "An HDF5 file", "hdf5")
    try:
        with h5py.File(path, "r") as file:
            yield dict(_arrays_in(file, ()))
    except InputError as error:
        raise InputError(f"Cannot read {path}. {error}") from None
    # h5py has no error of its own, and picks one of these by where the damage is.
    except (OSError, KeyError, ValueError, TypeError, RuntimeError, MemoryError) as error:
        raise InputError(
            f"Cannot read {path}. It is damaged, still being written, or no HDF5 file: {error}"
        ) from error


def _arrays_in(group: "h5py.Group", above: tuple[str, ...]) -> Iterator[tuple[str, "h5py.Dataset"]]:
    import h5py

    if len(above) > _DEEPEST:
        raise InputError(f"Its groups under {above[0]} link to each other in a circle.")
    for name in (name for name in group if above or name not in _NO_STEPS):
        path = "/".join([*above, name])
        if isinstance(link := group.get(name, getlink=True), h5py.ExternalLink):
            raise _elsewhere(path, link.filename)
        if (item := group[name]).file != group.file:  # A soft link may lead through such a one.
            raise _elsewhere(path, item.file.filename)
        if isinstance(item, h5py.Group):
            yield from _arrays_in(item, (*above, name))
        elif isinstance(item, h5py.Dataset):
            _check_is_inside(path, item)
            yield path, item


def _check_is_inside(path: str, array: "h5py.Dataset") -> None:
    """Where the source of a virtual array is missing, HDF5 gives zeros in silence."""
    if array.external:
        raise _elsewhere(path, array.external[0][0])
    for source in array.virtual_sources() if array.is_virtual else ():
        if source.file_name != ".":
            raise _elsewhere(path, source.file_name)
        if (piece := array.file[source.dset_name]).file != array.file:
            raise _elsewhere(path, piece.file.filename)
        _check_is_inside(path, piece)


def _elsewhere(path: str, file: str) -> InputError:
    return InputError(f"{path} points to another file, {file}. Copy its data into this one.")


def listed(names: Collection[str]) -> str:
    shown, rest = ", ".join(list(names)[:_MOST_LISTED]), len(names) - _MOST_LISTED
    return f"{shown} and {rest:,} more" if rest > 0 else shown or "no arrays"


def size_of(array: "h5py.Dataset") -> int:
    """In bytes, once it is read. On disk it may be compressed, or never have been written."""
    return math.prod(array.shape or ()) * array.dtype.itemsize


def values_in(array: "h5py.Dataset") -> np.ndarray:
    import h5py

    if array.dtype.kind == "O" and h5py.check_string_dtype(array.dtype):
        return np.array(array.asstr("utf-8", "replace")[()], str)
    return np.asarray(array[()])


def is_d4rl(stored: Stored) -> bool:
    return {"observations", "actions"} <= {name.split("/")[0] for name in stored}


def read_d4rl(stored: Stored, info_keys: list[str], time_limit: int | None) -> Arrays:
    names = wanted_names(stored, info_keys)
    check_room(sum(size_of(stored[name]) for name in names), "It")
    arrays = {name: values_in(stored[name]) for name in names}
    has_next = any(name.startswith("next_") for name in stored)
    if time_limit is not None and not has_next and arrays.keys() & FLAGS == {"terminals"}:
        arrays |= _counted_timeouts(arrays["terminals"], time_limit)
    return arrays | idle_arrays(stored, names)


def _counted_timeouts(terminals: np.ndarray, limit: int) -> Arrays:
    """D4RL's first files do not mark time limits, and its own loader counts steps too."""
    if terminals.dtype.kind not in "biuf" or terminals.shape[:1] != (terminals.size,):
        return {}  # Reading it says what is wrong.
    warnings.warn(
        f"The data has neither timeouts nor next_observations, so its episodes are taken to be cut "
        f"after {limit:,} steps, as the environment's are.",
        stacklevel=1,
    )
    return {"timeouts": steps_so_far(terminals.ravel() != 0) % limit == 0}
