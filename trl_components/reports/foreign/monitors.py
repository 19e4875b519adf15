"""The files of Stable-Baselines3's Monitor and VecMonitor."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trl_components.errors import InputError
from trl_components.reports.foreign.logs import series_of
from trl_components.reports.foreign.sheets import read_sheet
from trl_components.reports.records import Series

_SUCCESS = {"true": 1, "1": 1, "1.0": 1, "false": 0, "0": 0, "0.0": 0}


@dataclass(frozen=True)
class Monitor:
    """Each array has an entry for each episode."""

    path: Path
    env: str | None
    start: float
    """Unix time."""
    seconds: np.ndarray
    """From `start` to the episode's end."""
    lengths: np.ndarray
    returns: np.ndarray
    successes: np.ndarray
    """NaN where none was logged."""


def read_monitor(path: Path) -> Monitor:
    sheet = read_sheet(path, lambda names: names >= {"r", "l", "t"})
    # The first line is JSON, until a spreadsheet has split it into cells and quoted them.
    start = sheet and re.search(r"t_start\W+(\d+(\.\d+)?)", sheet.title)
    if not sheet or not start:
        raise InputError(f"{path} lacks a Monitor's first lines: t_start, and the header r,l,t.")
    if sheet.may_be_cut and _ends_early(sheet.texts("t")):
        sheet = dataclasses.replace(sheet, rows=dict([*sheet.rows.items()][:-1]))
    lines, numbers = np.array([*sheet.rows]), sheet.numbers("l", ("r", "t"))
    for name, values in numbers.items():
        if values.mask.any():
            raise InputError(f"{path} has no {name} in line {lines[values.mask][0]}.")
    lengths, returns, seconds = (numbers[name].data for name in "lrt")
    if (back := lines[1:][np.diff(seconds) < 0]).size:
        raise InputError(
            f"The time in {path} goes back in line {back[0]}, so its steps cannot be added up. "
            "Was it sorted, or did a second run write to it?"
        )
    flags = sheet.texts("is_success") if "is_success" in sheet.header else [""] * len(lines)
    successes = np.array([_SUCCESS.get(x.lower(), np.nan) for x in flags], float)
    named = re.search(r'env_id"*: *"+([^"]+)"', sheet.title)
    env = named[1] if named and named[1] != "None" else None
    return Monitor(path, env, float(start[1]), seconds, lengths, returns, successes)


def _ends_early(times: list[str]) -> bool:
    """Whether the last line was cut inside its time."""
    try:
        last_two = [float(x.replace(",", ".")) for x in times[-2:]]
    except ValueError:
        return not times[-1]
    return last_two[-1] < last_two[0]


def training_series(copies: list[Monitor]) -> dict[str, Series]:
    """The episodes of a vectorised environment's copies. Their steps add up in order of time."""
    seconds = _seconds(copies)
    order = np.argsort(seconds, kind="stable")
    columns = np.hstack([[x.returns, x.lengths, x.successes] for x in copies])[:, order]
    named = dict(zip(("train_return", "train_length", "train_success"), columns, strict=True))
    if np.isnan(named["train_success"]).any():
        del named["train_success"]
    steps = named["train_length"].cumsum()
    return {name: series_of(steps, seconds[order], x) for name, x in named.items() if len(steps)}


def seconds_at(steps: np.ndarray, copies: list[Monitor]) -> np.ndarray | None:
    """When training reached `steps`, or None if the episodes do not account for that many."""
    if not (lengths := np.concatenate([[], *(x.lengths for x in copies)])).size:
        return None
    # The copies step together, so the steps of one say how many all have taken.
    marks = len(copies) * np.concatenate([x.lengths.cumsum() for x in copies])
    marks, seconds = (np.append(0, np.sort(x)) for x in (marks, _seconds(copies)))
    # The episodes that were in progress at the end are in no file.
    if steps[-1] > marks[-1] + max(len(copies) * lengths.max(), 0.05 * marks[-1]):
        return None
    beyond = np.maximum(steps - marks[-1], 0)
    return np.interp(steps, marks, seconds) + beyond * seconds[-1] / marks[-1]


def _seconds(copies: list[Monitor]) -> np.ndarray:
    first = min(x.start for x in copies)
    return np.concatenate([x.seconds + (x.start - first) for x in copies])
