"""Learning curves in a CSV file of any origin."""

import re
import warnings
from collections.abc import Collection
from pathlib import Path

import numpy as np

from trl_components.errors import InputError
from trl_components.reports.foreign.logs import Log, series_of
from trl_components.reports.foreign.sheets import Sheet, column_name, read_sheet

_STEPS = (
    *("env_steps", "env_step", "environment_steps", "steps", "step", "global_step", "total_steps"),
    *("timesteps", "timestep", "total_timesteps", "time_total_timesteps"),
)
_SECONDS = ("wall_s", "seconds", "time_elapsed", "time_time_elapsed")
_RETURNS = ("return", "reward", "mean_return", "mean_reward", "episode_return", "episode_reward")
# Each name says whether it is of training or of evaluation. `return` and `reward` do not.
_SCORES = {
    "eval_return": [f"{kind}_{x}" for kind in ("eval", "evaluation") for x in _RETURNS],
    "train_return": [
        *(f"{kind}_{x}" for kind in ("train", "training") for x in _RETURNS),
        *("rollout_ep_rew_mean", "charts_episodic_return"),
    ],
    "eval_success": ["eval_success", "eval_success_rate"],
    "train_success": ["train_success", "rollout_success_rate"],
}
_RUN_COLUMNS = {
    "env": ("env", "env_id", "environment", "task"),
    "method": ("method", "algorithm", "algo"),
    "seed": ("seed",),
}

_NUMBER = re.compile(r"[-+\d.,e]+")

Run = tuple[tuple[str, str], ...]
Runs = dict[Run, np.ndarray]


def read_csv(path: Path, metric: str | None) -> list[Log]:
    """One log for each environment, method and seed in the file."""
    sheet = read_sheet(path, lambda names: len(names - {""}) > 1 and not names.isdisjoint(_STEPS))
    if sheet is None or not sheet.rows:
        cause = "no rows" if sheet else "no header with env_steps, steps or timesteps"
        warnings.warn(f"{path} has {cause}, and is left out.", stacklevel=1)
        return []
    wanted = _SCORES | ({metric: [column_name(metric)]} if metric and metric not in _SCORES else {})
    columns = {name: x for name, names in wanted.items() if (x := _column(sheet, names))}
    if not columns.keys() & {"eval_return", "train_return", metric}:
        raise InputError(
            f"{path} does not say which returns it holds. Its columns are "
            f"{', '.join(filter(None, sheet.header))}. Name one eval_return if it is of "
            "evaluations, or train_return if it is of training episodes."
        )
    if sheet.may_be_cut:
        message = f"The last line of {path} has no line end. It is read, so check that it is whole."
        warnings.warn(message, stacklevel=1)
    counts, clock = _column(sheet, _STEPS), _column(sheet, _SECONDS)
    numbers = sheet.numbers(counts, [*columns.values(), *filter(None, [clock])])
    lines, steps = np.array([*sheet.rows]), numbers[counts]
    if steps.mask.any():
        raise InputError(f"{path} has no {counts} in line {lines[steps.mask][0]}.")
    seconds = numbers[clock].filled(np.nan) if clock else np.full(len(lines), np.nan)
    logs, runs = [], _runs(sheet)
    further = _further_settings(sheet, runs, {counts, clock, *columns.values()})
    for key, rows in runs.items():
        series = {}
        peers = np.concatenate([x for other, x in runs.items() if _group(other) == _group(key)])
        for name, column in columns.items():
            if (measured := _measured(rows, peers, numbers[column], steps.data)).size:
                measured, values = _in_order(path, measured, steps.data, lines), numbers[column]
                series[name] = series_of(
                    steps[measured], seconds[measured], values[measured].filled(np.nan)
                )
        says, which = dict(key), ", ".join(" ".join(pair) for pair in key)
        settings = {"algorithm": says["method"]} if "method" in says else {}
        logs.append(
            Log(
                Path(f"{path} ({which})") if key else path,
                "CSV",
                series,
                env=says.get("env"),
                seed=says.get("seed"),
                settings=settings | {f"column.{x}": cells[key] for x, cells in further.items()},
                file=path,
            )
        )
    return logs


def _group(run: Run) -> Run:
    return tuple(pair for pair in run if pair[0] != "seed")


def _measured(
    rows: np.ndarray, peers: np.ndarray, values: np.ma.MaskedArray, steps: np.ndarray
) -> np.ndarray:
    """The `rows` that have a value. pandas writes NaN as an empty cell, so those count too which
    end an otherwise full column, at steps where another seed has a value.
    """
    has_value = ~np.ma.getmaskarray(values)
    filled, empty = rows[has_value[rows]], rows[~has_value[rows]]
    if not filled.size or (steps[empty] <= steps[filled].max()).any():
        return filled
    return np.union1d(filled, empty[np.isin(steps[empty], steps[peers[has_value[peers]]])])


def _column(sheet: Sheet, names: Collection[str]) -> str:
    """The one of `names` that the file has, or "". Only the first wins over another."""
    found = [name for name in names if name in sheet.header]
    if len(found) > 1 and found[0] != (ours := next(iter(names))):
        both = " and ".join(found)
        raise InputError(f"{sheet.path} has the columns {both}. Name the one to read {ours}.")
    return found[0] if found else ""


def _runs(sheet: Sheet) -> Runs:
    """The rows of each run, under the cells that tell it from the others."""
    columns = {name: x for name, names in _RUN_COLUMNS.items() if (x := _column(sheet, names))}
    texts = {name: cells for name, x in columns.items() if any(cells := sheet.texts(x))}
    runs: dict[Run, list[int]] = {}
    for row, line in enumerate(sheet.rows):
        key = tuple((name, cells[row]) for name, cells in texts.items())
        for name, cell in key:
            if not cell:
                raise InputError(f"{sheet.path} has no {columns[name]} in line {line}.")
            if "\N{REPLACEMENT CHARACTER}" in cell:
                raise InputError(f"Line {line} of {sheet.path} is not UTF-8. Save it as UTF-8.")
        runs.setdefault(key, []).append(row)
    return {key: np.array(rows) for key, rows in runs.items()}


def _further_settings(sheet: Sheet, runs: Runs, read: Collection[str]) -> dict[str, dict[Run, str]]:
    """Each run's cell in the other columns that are constant in a run, and differ among seeds.

    Where each run is one row, a number that is new in every row is taken for a measurement.
    """
    known = {"", *read, *(name for names in _RUN_COLUMNS.values() for name in names)}
    groups = [tuple(pair for pair in key if pair[0] != "seed") for key in runs]
    found = {}
    for name in (x for x in sheet.header if x not in known and sheet.header.count(x) == 1):
        cells = sheet.texts(name)
        held = [{cells[row] for row in rows} - {""} for rows in runs.values()]
        if any(len(values) > 1 for values in held):
            continue
        values = ["".join(x) for x in held]
        is_unique = len(set(values)) == len(values)
        if is_unique and len(cells) == len(runs) and all(map(_NUMBER.fullmatch, values)):
            continue
        if len(set(zip(groups, values, strict=True))) > len(set(groups)):
            found[name] = dict(zip(runs, values, strict=True))
    return found


def _in_order(path: Path, rows: np.ndarray, steps: np.ndarray, lines: np.ndarray) -> np.ndarray:
    """Sorting would weave two runs into one curve, so the steps must rise or fall throughout."""
    changes = np.diff(steps[rows])
    if (changes < 0).all():
        return rows[::-1]
    if (changes <= 0).any():
        row = rows[1:][changes <= 0][0]
        raise InputError(
            f"The steps of {path} repeat or go back in line {lines[row]}, to {steps[row]:.0f}. "
            "If it holds several runs, add a column seed, method or env. Otherwise give each "
            "step one row, in order."
        )
    return rows
