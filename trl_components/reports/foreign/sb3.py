"""Stable-Baselines3's runs: which files belong together, and which are of evaluation."""

import re
import warnings
import zipfile
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trl_components.errors import InputError
from trl_components.reports.foreign.logs import SEED, Log, series_of
from trl_components.reports.foreign.monitors import (
    Monitor,
    read_monitor,
    seconds_at,
    training_series,
)
from trl_components.reports.foreign.zoo import with_zoo_settings

_EVALUATIONS, _MONITOR = "evaluations.npz", "monitor.csv"
_TRAINING = {"train", "training"}
_EVALUATION = {"eval", "evals", "evaluation", "evaluations", "test", "val", "valid", "validation"}
# These words name a part of a run. The other words in a file's path name the run.
_PARTS = {
    *(*_TRAINING, *_EVALUATION, "monitor", "monitors", "log", "logs", "results", "env"),
    *("best", "model", "callback"),
}


def is_sb3_file(path: Path) -> bool:
    return path.name == _EVALUATIONS or path.name.lower().endswith(_MONITOR)


def read_sb3(root: Path, files: list[Path]) -> list[Log]:
    """The runs that `files` make up, which all lie in or under the folder `root`."""
    runs: dict[tuple[str, ...], list[Path]] = {}
    for file in files:
        words = _run_words(str(file.parent.relative_to(root)))
        runs.setdefault((*words, _seed_of(file)), []).append(file)
    return [log for each in runs.values() if (log := _read_run(root, each))]


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|[\W_]*\d+", text)


def _run_words(text: str) -> list[str]:
    return [word for word in _words(text) if word.lower() not in _PARTS]


def _seed_of(file: Path) -> str:
    """seed0.monitor.csv is a run of its own, unless it shares its folder with evaluations."""
    seed = SEED.search(file.name)
    return seed[0] if seed and not file.with_name(_EVALUATIONS).exists() else ""


def _is_of_evaluation(root: Path, file: Path) -> bool:
    """The innermost word that says so decides. Of the name of `root`, only the last counts."""
    words = [*_words(root.name.lower())[-1:], *_words(str(file.relative_to(root)).lower())]
    return next((x in _EVALUATION for x in words[::-1] if x in _TRAINING | _EVALUATION), False)


def _read_run(root: Path, files: list[Path]) -> Log | None:
    path = files[0] if _seed_of(files[0]) else min((x.parent for x in files), key=str)
    while path != root and not _run_words(path.name):
        path = path.parent
    archives = [file for file in files if file.name == _EVALUATIONS]
    if len(archives) > 1:
        raise InputError(f"{archives[0]} and {archives[1]} seem to be of one run. Name one folder.")
    monitors = [read_monitor(file) for file in files if file not in archives]
    if len(envs := sorted({x.env for x in monitors if x.env})) > 1:
        raise InputError(
            f"The Monitor files of {path} are of {' and '.join(envs)}. Give each its own folder."
        )
    copies, series = [x for x in monitors if not _is_of_evaluation(root, x.path)], {}
    if archives:
        steps, scores = _read_evaluations(archives[0])
        copies = _without_evaluations(copies, scores["eval_return"])
    elif judge := next((x for x in monitors if _is_of_evaluation(root, x.path)), None):
        _warn(
            f"{judge.path} is named as an evaluation's, and is left out: it does not say at which "
            f"steps it was played. EvalCallback(log_path=...) writes {_EVALUATIONS}, which does."
        )
        if not copies:
            return None
    if copies:
        _check_copies(copies)
        if doubt := _doubt_of_steps(copies, steps if archives else None):
            if not archives:
                raise InputError(doubt)
            _warn(f"{doubt} Its training returns and its seconds are left out.")
            copies = []
        series = training_series(copies) if copies else {}
    if archives:
        if (seconds := seconds_at(steps, copies)) is None:
            seconds = np.full(len(steps), np.nan)
        series |= {name: series_of(steps, seconds, x.mean(1)) for name, x in scores.items()}
    env = envs[0] if envs else None
    return with_zoo_settings(Log(path, "Stable-Baselines3", series, env, episodes_of=len(copies)))


def _doubt_of_steps(copies: list[Monitor], evaluated: np.ndarray | None) -> str | None:
    """A Monitor inside a wrapper that skips frames counts those, and not the agent's steps."""
    total, first = sum(x.lengths.sum() for x in copies), copies[0]
    if evaluated is None:
        from trl_components.envs.make import is_atari  # Its package imports torch.

        cause = "is of an Atari game" if is_atari(first.env or "") else None
    elif total > evaluated[-1] + np.diff(evaluated, prepend=0).max():
        cause = f"adds up to {total:,.0f} steps, and the evaluations end at {evaluated[-1]:,.0f}"
    else:
        cause = None
    return cause and (
        f"{first.path} {cause}, so it may count frames and not actions. For a comparison, put a "
        "Monitor outside the wrapper that skips frames, or give the curve as CSV."
    )


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _read_evaluations(path: Path) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The steps [evaluations], and the scores [evaluations, episodes] under our names."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            steps = archive["timesteps"].astype(float)
            scores = {"eval_return": archive["results"].astype(float)}
            if "successes" in archive and len(archive["successes"]) == len(steps):
                scores["eval_success"] = archive["successes"].astype(float)
    except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} does not hold EvalCallback's timesteps and results as numbers. Is it cut "
            "short? Pickled arrays are not loaded."
        ) from error
    if any(x.ndim != 2 or x.shape[:1] != steps.shape or not x.size for x in scores.values()):
        raise InputError(f"{path} does not have a row of results for each of its timesteps.")
    if (np.diff(steps) <= 0).any():
        raise InputError(
            f"The timesteps of {path} repeat or go back. Was learn() called again without "
            "reset_num_timesteps=False, or did two runs share the callback?"
        )
    return steps, scores


def _pattern(file: Path) -> Path:
    """The same for the copies of one vectorised environment."""
    return file.with_name(re.sub(r"\d+", "*", file.name))


def _without_evaluations(monitors: list[Monitor], results: np.ndarray) -> list[Monitor]:
    """A name does not show it if one environment both trained and evaluated, or only evaluated."""
    kept = []
    for pattern in dict.fromkeys(_pattern(x.path) for x in monitors):
        copies = [x for x in monitors if _pattern(x.path) == pattern]
        if _holds(np.concatenate([x.returns for x in copies]), results):
            _warn(f"{pattern} holds the episodes of {_EVALUATIONS}, so it is no log of training.")
        else:
            kept += copies
    return kept


def _holds(returns: np.ndarray, results: np.ndarray) -> bool:
    """Whether `results` [evaluations, episodes] are among `returns`, and not by chance."""
    distinct = len(np.unique(results))
    if distinct < 3 or len(returns) < results.size:
        return False
    if distinct == results.size and (results % 1).any():
        results = results.reshape(-1, 1)  # Each stands out, also if they were played in parallel.
    elif results.shape[1] == 1:
        results = results.T
    windows = sliding_window_view(returns, results.shape[1])
    return all(np.isclose(windows, row, rtol=1e-6, atol=1e-6).all(1).any() for row in results)


def _check_copies(copies: list[Monitor]) -> None:
    """Steps may be added up only over all the numbered files of one vectorised environment."""
    files = [x.path for x in copies]
    names = ["".join(_run_words(x.name.lower().removesuffix(_MONITOR))) for x in files]
    ranks = sorted(int(x[1]) for name in names if (x := re.fullmatch(r"[\W_]*(\d+)", name)))
    others = [x for x in files[0].parent.iterdir() if _pattern(x) == _pattern(files[0])]
    first_end = min((x.start + x.seconds[0] for x in copies if len(x.seconds)), default=np.inf)
    if len(files) > 1 and (len(ranks) < len(files) or len(set(map(_pattern, files))) > 1):
        cause = "they are not named 0.monitor.csv, 1.monitor.csv and so on"
    elif ranks and (len(others) > len(files) or ranks[-1] - ranks[0] >= len(ranks)):
        cause = "a numbered file is missing, or was not named"
    elif max(x.start for x in copies) > first_end:
        cause = "they did not start together"
    else:
        return
    raise InputError(
        f"Cannot read {', '.join(map(str, files))} as the copies of one vectorised environment: "
        f"{cause}. Name a folder for each run, and put eval in the name of an evaluation's file."
    )
