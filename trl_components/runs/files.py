"""Files that are written whole or not at all, and that open without unpickling."""

import contextlib
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from trl_components.errors import InputError, RunError

FORMAT_VERSION = 1


class DamagedFileError(InputError):
    """A stored file is cut short, or its contents have changed."""


def check_version(version: Any, path: Path) -> None:
    if not isinstance(version, int):
        raise InputError(f"{path} has no format version, so trl-components did not write it.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade trl-components."
        )


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a path to write. If the block succeeds, that file takes the place of `path`."""
    partial = path.with_name(f".partial-{path.name}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write {path}: {error}. Earlier files are intact.") from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_bytes(text.encode())


def save_tree(path: Path, tree: Any) -> None:
    """Store nested dicts, lists and tuples of tensors and plain values as one safetensors file.

    The nesting is JSON in the file's metadata. Contiguous CPU tensors are not copied.
    """
    tensors: dict[str, Tensor] = {}
    layout = json.dumps(_encode(tree, tensors, set()))
    metadata = {
        "format_version": FORMAT_VERSION,
        "tree": layout,
        "crc32": _checksum(layout, tensors),
    }
    with atomic(path) as partial:
        save_file(tensors, partial, {name: str(value) for name, value in metadata.items()})
        partial.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private.


def load_tree(path: Path) -> Any:
    """What `save_tree` stored, with every tensor on the CPU and mapped from the file."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
            check_version(int(metadata["format_version"]), path)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        intact = int(metadata["crc32"]) == _checksum(metadata["tree"], tensors)
    except InputError:
        raise
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise DamagedFileError(f"{path} is damaged ({error}).") from error
    if not intact:
        raise DamagedFileError(f"{path} is damaged (its checksum does not match).")
    return _decode(json.loads(metadata["tree"]), tensors)


def _checksum(layout: str, tensors: Mapping[str, Tensor]) -> int:
    value = zlib.crc32(layout.encode())
    for name, tensor in sorted(tensors.items()):
        value = zlib.crc32(f"{name}{tensor.dtype}{list(tensor.shape)}".encode(), value)
        if tensor.numel():
            value = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, value)
    return value


def _encode(value: Any, tensors: dict[str, Tensor], storages: set[int]) -> Any:
    if isinstance(value, Tensor):
        tensor = value.detach().cpu().contiguous()
        if tensor.untyped_storage().data_ptr() in storages or tensor.storage_offset():
            tensor = tensor.clone()  # safetensors refuses tensors that share memory.
        storages.add(tensor.untyped_storage().data_ptr())
        name = str(len(tensors))
        tensors[name] = tensor
        return {"tensor": name}
    if isinstance(value, Mapping):
        return {"dict": [[_encode(x, tensors, storages) for x in item] for item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(item, tensors, storages) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise InputError(
        f"A state holds a {type(value).__name__}, which cannot be stored. Use tensors, numbers, "
        "strings, lists, tuples and dicts."
    )


def _decode(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return tensors[value["tensor"]]
    if "tuple" in value:
        return tuple(_decode(value["tuple"], tensors))
    return dict(_decode(value["dict"], tensors))
