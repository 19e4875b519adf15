"""CleanRL's TensorBoard logs."""

import re
import warnings
from pathlib import Path

import numpy as np

from trl_components.errors import InputError, import_extra
from trl_components.reports.foreign.logs import Log, series_of
from trl_components.reports.records import Series

_TRAINING, _EVALUATION = "charts/episodic_return", "eval/episodic_return"
_NAMES = {_TRAINING: "train_return", "charts/episodic_length": "train_length"}
_RUN_NAME = re.compile(r"(?P<env_id>.+?)__(?P<exp_name>.+)__(?P<seed>\d+)__\d+")
# These are no hyperparameters: they name the run, or say where and how it was made.
_INCIDENTAL = {
    *("env_id", "gym_id", "exp_name", "seed", "cuda", "torch_deterministic", "capture_video"),
    *("track", "wandb_project_name", "wandb_entity", "save_model", "upload_model", "hf_entity"),
}


def is_cleanrl_file(path: Path) -> bool:
    """It looks for the tag as bytes, so that other programs' events need no TensorBoard."""
    return "tfevents" in path.name and _TRAINING.encode() in path.read_bytes()


def read_cleanrl(files: list[Path]) -> list[Log]:
    folders: dict[Path, Path] = {}
    for file in files:
        if folders.setdefault(file.parent, file) != file:
            raise InputError(
                f"{file.parent} has several event files with episodes, which may be several runs "
                "or one that was restarted. Give each run its own folder."
            )
    return [_read_run(file) for file in files]


def _read_run(file: Path) -> Log:
    scalars, table = _read_events(file)
    named = _RUN_NAME.fullmatch(file.parent.name)
    args = (named.groupdict() if named else {}) | dict(re.findall(r"(?m)^\|(\w+)\|(.*)\|$", table))
    args.pop("param", None)
    played = scalars.pop(_EVALUATION, None)
    if _TRAINING not in scalars:
        raise InputError(f"{file} has no readable {_TRAINING}. Is it damaged?")
    if (np.diff(scalars[_TRAINING][0]) < 0).any():
        raise InputError(f"The steps of {file} go back. Did several runs write to it?")
    copies, total = (args.get(name, "") for name in ("num_envs", "total_timesteps"))
    count, factor = int(copies) if copies.isdecimal() else 1, 1
    # The off-policy scripts add 1 to global_step for a step of all copies. PPO adds num_envs.
    if "learning_starts" in args and (scalars[_TRAINING][0] % count).any():
        factor = count
    series = {
        _NAMES.get(tag, tag): series_of(factor * steps, seconds, values)
        for tag, (steps, seconds, values) in scalars.items()
        if (np.diff(steps) >= 0).all()
    }
    planned = factor * float(total) if total.isdecimal() else None
    if planned and "num_steps" in args and args.get("batch_size", "").isdecimal():
        planned -= planned % int(args["batch_size"])  # PPO collects only whole batches.
    if played is not None:
        end = planned or max(each.steps[-1] for each in series.values())
        series |= _evaluation(file, played, series["train_return"], end)
    seed = args.get("seed", "")
    return Log(
        file.parent,
        "CleanRL",
        series,
        env=args.get("env_id") or args.get("gym_id"),
        seed=int(seed) if seed.isdecimal() else None,
        algorithm=args.get("exp_name"),
        settings={f"args.{name}": x for name, x in args.items() if name not in _INCIDENTAL},
        planned_steps=planned,
        episodes_of=count,
    )


def _evaluation(file: Path, played: np.ndarray, training: Series, end: float) -> dict[str, Series]:
    """With --save-model, the last policy plays episodes. Their "step" is their number."""
    numbers, seconds, returns = played
    if np.array_equal(numbers, np.arange(len(numbers))) and seconds[0] >= training.seconds[-1]:
        return {
            "eval_return": series_of(np.array([end]), seconds[-1:], returns.mean(keepdims=True))
        }
    warnings.warn(
        f"{_EVALUATION} in {file} is not CleanRL's one evaluation after training. What its steps "
        "count is unknown, so it is left out. A CSV file can give it as eval_return.",
        stacklevel=1,
    )
    return {}


def _read_events(file: Path) -> tuple[dict[str, np.ndarray], str]:
    """Steps, seconds and values [3, events] for each tag, and the table of hyperparameters."""
    module = "tensorboard.backend.event_processing.event_file_loader"
    loader = import_extra(module, f"Reading {file}", "tensorboard").LegacyEventFileLoader
    scalars: dict[str, list[tuple[int, float, float]]] = {}
    table, start = "", None
    for event in loader(str(file)).Load():
        start = event.wall_time if start is None else start
        for value in event.summary.value:
            if value.HasField("simple_value"):
                point = event.step, event.wall_time - start, value.simple_value
                scalars.setdefault(value.tag, []).append(point)
            elif value.tag.startswith("hyperparameters"):
                table = b"".join(value.tensor.string_val).decode(errors="replace")
    return {tag: np.array(points).T for tag, points in scalars.items()}, table
