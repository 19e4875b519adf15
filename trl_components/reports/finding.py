"""Finding our run folders, and other libraries' logs."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from trl_components.errors import InputError
from trl_components.reports.foreign.cleanrl import is_cleanrl_file
from trl_components.reports.foreign.sb3 import is_sb3_file
from trl_components.runs.files.folder import RunFolder

Kind = Literal["ours", "sb3", "cleanrl", "csv"]
_REPORTS = ("report.csv", "aggregates.csv", "improvements.csv")


@dataclass(frozen=True)
class Source:
    """One kind of run, under one of the paths that the user named."""

    root: Path
    """That folder, or the folder of that file."""
    label: str | None
    kind: Kind


def find(paths: Iterable[str | Path], labels: Mapping[str, str | Path]) -> dict[Path, Source]:
    """Each of our run folders and each file of another library, once."""
    found: dict[Path, tuple[Path, Source]] = {}
    passed_over: list[Path] = []
    for label, given in [*((None, path) for path in paths), *labels.items()]:
        path = Path(os.path.normpath(Path(given).expanduser().absolute()))
        if not (kinds := dict(_walk(path, set(), is_inside_run=False))):
            raise InputError(
                f"There is no run folder in or under {given}, and no Monitor file, "
                "evaluations.npz, TensorBoard log of CleanRL or CSV file."
            )
        root = path if path.is_dir() else path.parent
        # Beside other runs, a CSV file is as likely to be an export of them as a run.
        has_runs = set(kinds.values()) != {"csv"}
        for each, kind in kinds.items():
            if kind == "csv" and has_runs:
                passed_over.append(each)
                continue
            _, earlier = found.get(each.resolve(), (None, None))
            if earlier and earlier.label is not None:
                raise InputError(f"{each} has two labels, {earlier.label!r} and {label!r}.")
            found[each.resolve()] = each, Source(root, label, kind)
    if unread := [str(path) for path in passed_over if path.resolve() not in found]:
        warnings.warn(
            f"CSV files beside other runs are not read: {', '.join(unread[:3])}"
            f"{' and more' * (len(unread) > 3)}. To read one, name it or its own folder.",
            stacklevel=1,
        )
    return dict(found.values())


def _walk(path: Path, seen: set[Path], is_inside_run: bool) -> Iterator[tuple[Path, Kind]]:
    """It follows links, each once. The files in one of our runs are no further runs."""
    if not path.is_dir():
        if not is_inside_run and (kind := _kind(path)):
            yield path, kind
        return
    if path.resolve() in seen:
        return
    seen.add(path.resolve())
    folder, inner = RunFolder(path), sorted(path.iterdir()) if os.access(path, os.R_OK) else []
    if is_ours := _is_ours(folder):
        yield path, "ours"
    elif (folder.summary.exists() or folder.policy.exists()) and not any(
        _kind(each) for each in inner if each != folder.metrics
    ):
        warnings.warn(f"{path} has no config.yaml, and is left out.", stacklevel=1)
        inner = [each for each in inner if each != folder.metrics]
    for each in inner:
        yield from _walk(each, seen, is_inside_run or is_ours)


def _is_ours(folder: RunFolder) -> bool:
    marks = (folder.metrics, folder.summary, folder.checkpoints, folder.path / ".lock")
    if not (folder.config.exists() and any(mark.exists() for mark in marks)):
        return False
    # Other people's scripts also write config.yaml and checkpoints/.
    return b"format_version" in folder.config.read_bytes() or not any(
        _kind(each) in ("sb3", "cleanrl") for each in folder.path.rglob("*")
    )


def _kind(path: Path) -> Kind | None:
    if path.name.startswith(".") or not path.is_file():
        return None
    if is_sb3_file(path):
        return "sb3"
    if is_cleanrl_file(path):
        return "cleanrl"
    is_report = path.name in _REPORTS and path.with_name("report.md").exists()
    return "csv" if path.suffix.lower() in (".csv", ".tsv") and not is_report else None
