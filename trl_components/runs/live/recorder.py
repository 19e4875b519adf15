"""What a person sees of a run: the progress bar, metrics.csv, the curve and external loggers."""

import contextlib
import gc
import sys
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from tqdm import tqdm

from trl_components.runs.files.folder import RunFolder, flatten
from trl_components.runs.files.loggers import ExternalLogger, Opening, check_logger
from trl_components.runs.files.metrics import MetricsTable, Row
from trl_components.runs.files.plots import draw_curve, save_figure
from trl_components.runs.live.counter import Counter

# Drawing takes a quarter of a second, so a new row waits for this long after the last picture.
_EVALUATED_S, _LOGGED_S = 3.0, 30.0


class Recorder:
    """It does nothing until it is opened, which only the first process of a job does."""

    def __init__(self, folder: RunFolder, length: int, *, logger: str | None, project: str) -> None:
        self._folder, self._length, self._service, self._project = folder, length, logger, project
        if logger is not None:
            check_logger(logger)
        self._logger: ExternalLogger | None = None
        self.is_open, self._drawn = False, time.monotonic()

    def open(self, config: dict[str, Any], state: dict[str, Any] | None, counter: Counter) -> None:
        """`state` is an earlier `state_dict()`. Rows written after it was taken are dropped."""
        named, progress = flatten(config), counter.progress
        self._title = " on ".join(str(named[x]) for x in ("recipe", "env.id") if named.get(x))
        self._run_ids: dict[str, str] = {} if state is None else state["logger_ids"]
        if state is None and (kept := self._folder.set_metrics_aside()):
            message = f"{self._folder.path} has no checkpoint, so the run starts again from step 0."
            warnings.warn(f"{message} Its earlier metrics are in {kept.name}.", stacklevel=1)
        text = "" if state is None else state["metrics"].numpy().tobytes().decode()
        self._table = MetricsTable(self._folder.metrics, text)
        if (service := self._service) is not None:
            known, row = self._run_ids.get(service), self._table.row_at(*counter.moment)
            row.pop("env_steps", None)
            opening = Opening(self._project, self._folder.path, config, known, progress, row)
            with self._logger_may_fail():
                logger = ExternalLogger(service, opening)
                self._logger, self._run_ids[service] = logger, logger.run_id
        # In a log file, a bar that is redrawn ten times a second would drown everything else.
        interval = 0.2 if sys.stderr.isatty() else 30.0
        self._bar = tqdm(
            desc=self._title,
            initial=progress,
            total=self._length,
            unit="step",
            mininterval=interval,
            maxinterval=60,
            dynamic_ncols=True,
        )
        self.is_open = True

    def advance(self, progress: int) -> None:
        if self.is_open:
            self._bar.update(progress - self._bar.n)

    def add(self, row: Row, progress: int) -> None:
        if not self.is_open:
            return
        self._table.add(row)
        if self._logger is not None:
            with self._logger_may_fail():
                self._logger.log(row, progress)
        if "eval_return" in row:
            self._bar.set_postfix_str(f"eval_return={row['eval_return']:.1f}", refresh=False)
        if time.monotonic() - self._drawn > (_EVALUATED_S if "eval_return" in row else _LOGGED_S):
            self.draw()

    def draw(self) -> None:
        self._drawn = time.monotonic()
        save_figure(lambda: draw_curve(self._table.rows, self._title), self._folder.curve)
        gc.collect()  # A figure is a megabyte in reference cycles, and full collections are rare.

    def state_dict(self) -> dict[str, Any] | None:
        if not self.is_open:
            return None
        # As bytes in a tensor, because a file's metadata is limited in size.
        text = torch.frombuffer(bytearray(self._table.text().encode()), dtype=torch.uint8)
        return {"metrics": text, "logger_ids": self._run_ids}

    def finish(self, summary: dict[str, Any]) -> None:
        if not self.is_open:
            return
        self._folder.write_summary(summary)
        self.close()
        score, success, steps = (summary[x] for x in ("eval_return", "eval_success", "env_steps"))
        result = "Finished" if score is None else f"Return {score:.1f}"
        rate = "" if success is None else f", success {success:.0%}"
        length = f"{steps:,} steps" if steps else f"{summary['updates']:,} updates"
        reason = f" Stopped by {summary['stopped_by']}." if summary["stopped_by"] else ""
        print(f"{result}{rate} after {length}.{reason}\nRun folder: {self._folder.path}")

    def close(self) -> None:
        if self.is_open:
            self._bar.close()
        if self._logger is not None:
            with self._logger_may_fail():
                self._logger.close()
            self._logger = None

    @contextlib.contextmanager
    def _logger_may_fail(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            message = f"{self._service} failed with {type(error).__name__}: {error}"
            warnings.warn(f"{message}. The run goes on, and metrics.csv is whole.", stacklevel=1)
