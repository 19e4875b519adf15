"""What a run was made from that its settings only name, or no longer show after an extension."""

import functools
import hashlib
import site
import sys
import sysconfig
import warnings
from collections.abc import Iterator, Mapping
from importlib import resources
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from trl_components.commands.scripts import SCRIPT_MODULE, Script
from trl_components.process import importing
from trl_components.runs.files.folder import RunFolder, flatten
from trl_components.settings import Settings
from trl_components.settings.usage import values_of

_CODE, _THEN, _LIBRARY = "code.", " then ", "trl_components"
_SCORING = ("eval.env.id", "eval.env.kwargs", "eval.env.wrappers", "eval.max_steps")
_SEEN: dict[Path, tuple[ModuleSpec, str]] = {}


def record_origins(cfg: Settings, script: Script | None, folder: RunFolder, is_new: bool) -> None:
    """A resumed run adds what has changed. Call this before its new settings are written."""
    now = {_CODE + name: digest for name, digest in _own_modules()}
    now |= _plan(flatten(values_of(cfg)))
    if script is not None:
        now |= {"script_hash": _digest(script.code), "script_function": script.function}
    if is_new:
        origins = dict(_inputs(cfg))
    else:
        warn_of_edited_code(folder)
        origins = _plan(flatten(folder.read_config())) | folder.read_origins()
    for name, origin in now.items():
        if (before := origins.setdefault(name, origin)).split(_THEN)[-1] != origin:
            origins[name] = before + _THEN + origin
    folder.write_origins(origins)


def record_late_imports(folder: RunFolder) -> None:
    """Some modules are imported only once an environment steps."""
    if not folder.is_lost:
        late = {_CODE + name: digest for name, digest in _own_modules()}
        folder.write_origins(late | folder.read_origins())


def warn_of_edited_code(folder: RunFolder) -> None:
    """Nothing is imported."""
    edited = [
        str(file.parent if name == _CODE + _LIBRARY else file)
        for name, origin in folder.read_origins().items()
        if name.startswith(_CODE)
        and (file := importing.file_of(f"{name.removeprefix(_CODE)}:")) is not None
        and _digest_of_code(name.removeprefix(_CODE), file) != origin.split(_THEN)[-1]
    ]
    if edited:
        warnings.warn(f"Changed since {folder.path} trained: {', '.join(edited)}.", stacklevel=1)


def _plan(values: Mapping[str, object]) -> dict[str, str]:
    """Settings that may change on resuming, though the earlier rows of metrics depend on them."""
    played = [(k, x) for k, x in values.items() if k.startswith(_SCORING) and x is not None]
    found = {
        "eval.env.played": _digest(repr(sorted(played)).encode()),
        "precision.requested": str(values.get("precision", "float32")),
    }
    if values.get("lr_schedule.kind", "constant") == "constant" or values["lr_schedule.updates"]:
        return found
    return found | {f"{x}.planned": str(values[x]) for x in ("total_steps", "data.updates")}


def _inputs(cfg: Settings) -> Iterator[tuple[str, str]]:
    values = flatten(values_of(cfg))
    for name in cfg.input_paths:
        # The summary has a digest of the data itself.
        if name != "data.source" and isinstance(path := values.get(name), str):
            folder = RunFolder(path)
            held = (folder.path, folder.policy, folder.newest_checkpoint())
            if (file := next((x for x in held if x and x.is_file()), None)) is not None:
                yield f"{name}.digest", _digest(file.read_bytes())


def _own_modules() -> Iterator[tuple[str, str]]:
    """Those that are imported and not installed, with their digests."""
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    files = {
        name: Path(file)
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType) and (file := vars(module).get("__file__"))
    }
    outside = {name for name, x in files.items() if "." not in name and _is_in(x, installed)}
    outside |= {"__main__", "__mp_main__", _LIBRARY, SCRIPT_MODULE}
    if not _is_in(files[_LIBRARY], installed):
        yield _LIBRARY, _library_digest()
    for name, file in sorted(files.items()):
        if name.partition(".")[0] not in outside and not _is_in(file, installed):
            spec = vars(sys.modules[name]).get("__spec__")
            if spec is not None and spec.loader is not None and file.is_file():
                yield name, _digest_as_imported(file, spec)


@functools.cache
def _library_digest() -> str:
    """Of all in a checkout that can bear on training."""
    root, recipes = (Path(str(resources.files(x))) for x in (_LIBRARY, f"{_LIBRARY}.recipes"))
    idle = [root / name for name in ("cli.py", "commands", "reports", "recipes")]
    files = [x for x in sorted(root.rglob("*.py")) if not any(map(x.is_relative_to, idle))]
    return _digest(b"".join(x.read_bytes() for x in (*files, *sorted(recipes.glob("*.py")))))


def _digest_of_code(module: str, file: Path) -> str:
    return _library_digest() if module == _LIBRARY else _digest(file.read_bytes())


def _digest_as_imported(file: Path, spec: ModuleSpec) -> str:
    """A file that is edited between two runs of one process is not what the second one runs."""
    if file not in _SEEN or _SEEN[file][0] is not spec:
        _SEEN[file] = spec, _digest(file.read_bytes())
    return _SEEN[file][1]


def _is_in(file: Path, folders: list[str]) -> bool:
    return any(file.is_relative_to(folder) for folder in folders)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]
