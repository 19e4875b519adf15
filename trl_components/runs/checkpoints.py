"""Rotating checkpoints, one file for each process."""

import re
import warnings
from pathlib import Path
from typing import Any

from trl_components import distributed
from trl_components.errors import InputError
from trl_components.runs.files import DamagedFileError, load_tree, save_tree


class Checkpoints:
    """torchrl.checkpoint's files are not used: their layout is not ours to keep stable."""

    def __init__(self, directory: Path, keep: int) -> None:
        self._directory, self._keep, self._rank = directory, keep, distributed.rank()

    def _path(self, step: int) -> Path:
        shard = f"-rank{self._rank}" if self._rank else ""
        return self._directory / f"step-{step:012d}{shard}.safetensors"

    def _steps(self) -> list[int]:
        """This process's checkpoints, newest first."""
        found = (re.match(r"step-(\d+)", path.name) for path in self._directory.glob("step-*"))
        steps = {int(match[1]) for match in found if match}
        return sorted((step for step in steps if self._path(step).exists()), reverse=True)

    def save(self, step: int, state: dict[str, Any]) -> None:
        self._directory.mkdir(exist_ok=True)
        save_tree(self._path(step), state)
        distributed.gather(None)  # Nothing old goes until every process has its new file.
        for old in [other for other in self._steps() if other <= step][self._keep :]:
            self._path(old).unlink()

    def describe(self) -> str:
        if steps := self._steps():
            return f"The last good checkpoint is kept: {self._path(steps[0])}."
        return "No checkpoint had been saved yet."

    def remove_leftovers(self) -> None:
        """Delete what a kill during a save left half written."""
        for path in [*self._directory.glob(".*"), *self._directory.parent.glob(".partial-*")]:
            if path.name.startswith((".partial-", ".tmp")):
                path.unlink()

    def load_newest(self) -> dict[str, Any] | None:
        """The newest state that is intact on every process, or None if none was ever saved."""
        listed = distributed.gather(self._steps())
        common = sorted(set.intersection(*map(set, listed)), reverse=True)
        if not common and listed[0]:
            # Either a kill came during the first save, or the job now has more processes.
            _check_processes(distributed.on_first(lambda: self._processes(listed[0][0])))
        problems: dict[int, list[str]] = {}
        for step in common:
            state, problem = None, None
            try:
                state = load_tree(self._path(step))
            except DamagedFileError as error:
                problem = str(error)
            problems[step] = [text for text in distributed.gather(problem) if text]
            if state is not None and not problems[step]:
                _check_processes(state["processes"])
                self._set_aside(problems, step)
                return state
        if problems:
            details = " ".join(text for texts in problems.values() for text in texts)
            raise InputError(f"No checkpoint can be read. {details} Nothing was changed.")
        return None

    def _processes(self, step: int) -> int:
        return load_tree(self._path(step))["processes"]

    def _set_aside(self, problems: dict[int, list[str]], good: int) -> None:
        for step, texts in problems.items():
            if texts:
                warnings.warn(f"{texts[0]} Falling back to step {good:,}.", stacklevel=2)
                self._path(step).replace(self._path(step).with_suffix(".damaged"))


def _check_processes(stored: int) -> None:
    if stored != distributed.world_size():
        raise InputError(
            f"This run was made by {stored} processes, not {distributed.world_size()}. "
            "Resume it with the same number."
        )
