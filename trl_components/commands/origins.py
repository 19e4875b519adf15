"""What a run started from that its settings only name, or no longer show after an extension."""

import hashlib
import sysconfig
import warnings
from collections.abc import Iterable
from pathlib import Path

from trl_components.process import importing
from trl_components.runs.files.folder import RunFolder, flatten
from trl_components.settings import Settings
from trl_components.settings.usage import unnoted, values_of


def origins_of(cfg: Settings) -> dict[str, str | int]:
    """Each entry is named after a setting, with one more word."""
    origins: dict[str, str | int] = {
        f"{name}.code": _digest(files) for name, files in _own_modules(cfg).items()
    }
    values = flatten(values_of(cfg))
    for name in cfg.input_paths:
        # The summary has a digest of the data itself.
        if name != "data.source" and isinstance(path := values.get(name), str):
            folder = RunFolder(path)
            held = (folder.path, folder.policy, folder.newest_checkpoint())
            origins[f"{name}.digest"] = _digest([x for x in held if x and x.is_file()][:1])
    if values["lr_schedule.kind"] != "constant" and not values["lr_schedule.updates"]:
        origins["total_steps.at_start"] = values["total_steps"]
    return origins


def warn_of_edited_code(cfg: Settings, folder: RunFolder) -> None:
    before = folder.read_origins()
    for name, files in _own_modules(cfg).items():
        if before.get(f"{name}.code") not in (None, _digest(files)):
            warnings.warn(
                f"The code of {name} has changed since {folder.path} started: "
                f"{', '.join(map(str, files))}.",
                stacklevel=1,
            )


def _own_modules(cfg: Settings) -> dict[str, list[Path]]:
    """For each setting, the files of the modules that it names, unless they are installed."""
    installed = [Path(sysconfig.get_path(x)) for x in ("stdlib", "purelib", "platlib")]
    libraries = [Path(__file__).parents[1], *installed]
    files: dict[str, list[Path]] = {}
    for setting, name in unnoted(cfg).imports():
        file = importing.file_of(name)
        if file is not None and not any(file.is_relative_to(x) for x in libraries):
            files.setdefault(setting, []).append(file)
    return files


def _digest(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        digest.update(file.read_bytes())
    return digest.hexdigest()[:8]
