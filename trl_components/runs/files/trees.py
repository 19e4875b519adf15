"""Nested tensors as files that open without unpickling."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from trl_components.data.storage.allocation import Allocator
from trl_components.errors import InputError
from trl_components.graphs.internals import tree_map_only
from trl_components.runs.files.formats import FORMAT_VERSION, atomic, check_version

_PIECE_BYTES = 16 << 20
_LARGE_BYTES = 16 << 10


class DamagedFileError(InputError):
    """A stored file is cut short, or its contents have changed."""


def save_tree(path: Path, tree: Any, main: str = "") -> None:
    """Store nested dicts, lists and tuples of tensors and plain values as one safetensors file.

    The nesting is JSON in the file's metadata. Contiguous CPU tensors are not copied. A tensor is
    named by its place, with dots, and those inside the place `main` by their place in there.
    A large tensor that equals an earlier one, as copies of a frozen network do, is stored once.
    """
    tensors: dict[str, Tensor] = {}
    layout = json.dumps(_Encoder(tensors, main).encode(_on_host(tree, path.parent), ""))
    metadata = {
        "format_version": FORMAT_VERSION,
        "tree": layout,
        "crc32": _checksum(layout, tensors),
    }
    with atomic(path) as partial:
        try:
            save_file(tensors, partial, {name: str(value) for name, value in metadata.items()})
        except SafetensorError as error:
            raise OSError(error) from error
        partial.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private.


def check_storable(name: str, tree: Any) -> None:
    try:
        _Encoder({}).encode(tree, "")
    except InputError as error:
        raise InputError(f"A checkpoint could not hold {name}. {error}") from None


def _on_host(tree: Any, directory: Path) -> Any:
    """Large tensors of a device go piece by piece to mapped files, and so take no host memory."""

    def staged(tensor: Tensor) -> Tensor:
        if tensor.is_cpu or tensor.nbytes <= _PIECE_BYTES:
            return tensor
        mapped = Allocator("cpu", directory).empty(tuple(tensor.shape), tensor.dtype)
        pieces = (
            x.reshape(-1).split(_PIECE_BYTES // x.itemsize) for x in (mapped, tensor.detach())
        )
        for target, source in zip(*pieces, strict=True):
            target.copy_(source)
        return mapped

    return tree_map_only(Tensor, staged, tree)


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
    return _decode(json.loads(metadata["tree"]), tensors, set())


def stored_version(path: Path) -> int:
    with safe_open(path, "pt") as file:
        return int(file.metadata()["format_version"])


def _checksum(layout: str, tensors: Mapping[str, Tensor]) -> int:
    value = zlib.crc32(layout.encode())
    for name, tensor in sorted(tensors.items()):
        value = zlib.crc32(f"{name}{tensor.dtype}{list(tensor.shape)}".encode(), value)
        if tensor.numel():
            value = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, value)
    return value


class _Encoder:
    """It gives JSON, and puts the tensors into `tensors`."""

    def __init__(self, tensors: dict[str, Tensor], main: str = "") -> None:
        self._tensors, self._main = tensors, main
        self._storages: set[int] = set()
        self._large: dict[tuple[torch.Size, torch.dtype], list[str]] = {}

    def encode(self, value: Any, place: str) -> Any:
        if isinstance(value, Tensor):
            return {"tensor": self._add(value, place)}
        if isinstance(value, Mapping):
            return {
                "dict": [
                    [self.encode(key, place), self.encode(x, f"{place}.{key}")]
                    for key, x in value.items()
                ]
            }
        if isinstance(value, list | tuple):
            items = [self.encode(x, f"{place}.{number}") for number, x in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise InputError(
            f"A state holds a {type(value).__name__}, which cannot be stored. Use tensors, "
            "numbers, strings, lists, tuples and dicts."
        )

    def _add(self, value: Tensor, place: str) -> str:
        tensor = value.detach().cpu().contiguous()
        alike = []
        if tensor.nbytes >= _LARGE_BYTES:
            alike = self._large.setdefault((tensor.shape, tensor.dtype), [])
        # In `main`, each name stays unless two layers share the very tensor.
        is_twin = Tensor.is_set_to if place.startswith(f".{self._main}.") else _same_bytes
        if twin := next((x for x in alike if is_twin(self._tensors[x], tensor)), None):
            return twin
        is_view = tensor.storage_offset() or 0 in tensor.stride()
        if tensor.untyped_storage().data_ptr() in self._storages or is_view:
            tensor = tensor.clone(memory_format=torch.contiguous_format)  # For safetensors.
        self._storages.add(tensor.untyped_storage().data_ptr())
        name = place.removeprefix(f".{self._main}.").removeprefix(".")
        name = name.encode(errors="backslashreplace").decode()
        while name in self._tensors or name == "__metadata__":
            name += "_"
        self._tensors[name] = tensor
        alike.append(name)
        return name


def _same_bytes(this: Tensor, that: Tensor) -> bool:
    these, those = (x.reshape(-1).view(torch.uint8).split(_LARGE_BYTES * 64) for x in (this, that))
    return all(map(torch.equal, these, those))


def _decode(value: Any, tensors: Mapping[str, Tensor], taken: set[str]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors, taken) for item in value]
    if not isinstance(value, dict):
        return value
    if (name := value.get("tensor")) is not None:
        if name in taken:  # Whoever loads it may change it in place.
            return tensors[name].clone()
        taken.add(name)
        return tensors[name]
    if "tuple" in value:
        return tuple(_decode(value["tuple"], tensors, taken))
    return dict(_decode(value["dict"], tensors, taken))
