"""Rotating checkpoints, one file for each process."""

import re
import warnings
from pathlib import Path
from typing import Any

from trl_components.errors import InputError
from trl_components.process import distributed
from trl_components.runs.files.migrations import load_checkpoint
from trl_components.runs.files.trees import DamagedFileError, load_tree, save_tree

Moment = tuple[int, int]
"""Steps and updates. Fine-tuning after a prune moves only the second."""


class Checkpoints:
    """torchrl.checkpoint's files are not used: their layout is not ours to keep stable."""

    def __init__(self, directory: Path, keep: int) -> None:
        self._directory, self._keep, self._rank = directory, keep, distributed.rank()

    def _path(self, moment: Moment) -> Path:
        shard = f"-rank{self._rank}" if self._rank else ""
        return self._directory / f"step-{moment[0]:010d}-update-{moment[1]:010d}{shard}.safetensors"

    def _moments(self) -> list[Moment]:
        """This process's checkpoints, newest first."""
        found = (
            re.match(r"step-(\d+)-update-(\d+)", path.name)
            for path in self._directory.glob("step-*")
        )
        moments = {(int(match[1]), int(match[2])) for match in found if match}
        return sorted((moment for moment in moments if self._path(moment).exists()), reverse=True)

    def save(self, moment: Moment, state: dict[str, Any]) -> None:
        self._directory.mkdir(exist_ok=True)
        save_tree(self._path(moment), state)
        distributed.gather(None)  # Nothing old goes until every process has its new file.
        for old in [other for other in self._moments() if other <= moment][self._keep :]:
            self._path(old).unlink()

    def describe(self) -> str:
        if moments := self._moments():
            return f"The last good checkpoint is kept: {self._path(moments[0])}."
        return "No checkpoint had been saved yet."

    def remove_leftovers(self) -> None:
        """Delete what a kill during a save left half written."""
        for path in [*self._directory.glob(".*"), *self._directory.parent.glob(".partial-*")]:
            if path.name.startswith((".partial-", ".tmp")):
                path.unlink()

    def load_newest(self) -> dict[str, Any] | None:
        """The newest state that is intact on every process, or None if none was ever saved."""
        listed = distributed.gather(self._moments())
        common = sorted(set.intersection(*map(set, listed)), reverse=True)
        if not common and listed[0]:
            # Either a kill came during the first save, or the job now has more processes.
            _check_processes(distributed.on_first(lambda: self._processes(listed[0][0])))
        problems: dict[Moment, list[str]] = {}
        for moment in common:
            state, problem = None, None
            try:
                state = load_checkpoint(self._path(moment))
            except DamagedFileError as error:
                problem = str(error)
            problems[moment] = [text for text in distributed.gather(problem) if text]
            if state is not None and not problems[moment]:
                _check_processes(state["processes"])
                self._set_aside(problems, moment)
                return state
        if problems:
            details = " ".join(text for texts in problems.values() for text in texts)
            raise InputError(f"No checkpoint can be read. {details} Nothing was changed.")
        return None

    def _processes(self, moment: Moment) -> int:
        return load_tree(self._path(moment))["processes"]

    def _set_aside(self, problems: dict[Moment, list[str]], good: Moment) -> None:
        for moment, texts in problems.items():
            if texts:
                warnings.warn(f"{texts[0]} Falling back to step {good[0]:,}.", stacklevel=2)
                self._path(moment).replace(self._path(moment).with_suffix(".damaged"))


def _check_processes(stored: int) -> None:
    if stored != distributed.world_size():
        raise InputError(
            f"This run was made by {stored} processes, not {distributed.world_size()}. "
            "Resume it with the same number."
        )
