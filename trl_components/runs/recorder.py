"""What a person sees of a run: the progress bar, metrics.csv, the curve and external loggers."""

import gc
import sys
from typing import Any

import torch
from tqdm import tqdm

from trl_components.runs.folder import RunFolder
from trl_components.runs.loggers import ExternalLogger
from trl_components.runs.metrics import MetricsTable, Row
from trl_components.runs.plots import draw_curve


class Recorder:
    """`state` is an earlier `state_dict()`. Rows written after it was taken are dropped."""

    def __init__(
        self,
        folder: RunFolder,
        config: dict[str, Any],
        state: dict[str, Any] | None,
        *,
        title: str,
        steps: tuple[int, int],
        logger: str | None,
        project: str,
    ) -> None:
        self._folder, self._title = folder, title
        self._run_ids: dict[str, str] = {} if state is None else state["logger_ids"]
        text = "" if state is None else state["metrics"].numpy().tobytes().decode()
        self._table = MetricsTable(folder.metrics, text)
        self._logger = None
        if logger is not None:
            known = self._run_ids.get(logger)
            self._logger = ExternalLogger(logger, project, folder.path, config, known)
            self._run_ids[logger] = self._logger.run_id
        # In a log file, a bar that is redrawn ten times a second would drown everything else.
        interval = 0.2 if sys.stderr.isatty() else 30.0
        self._bar = tqdm(
            desc=title,
            initial=steps[0],
            total=steps[1],
            unit="step",
            mininterval=interval,
            maxinterval=60,
            dynamic_ncols=True,
        )

    def advance(self, steps: int) -> None:
        self._bar.update(steps - self._bar.n)

    def add(self, row: Row) -> None:
        self._table.add(row)
        if self._logger is not None:
            self._logger.log(row)
        if "eval_return" in row:
            self._bar.set_postfix_str(f"eval_return={row['eval_return']:.1f}", refresh=False)

    def draw(self) -> None:
        draw_curve(self._table.rows, self._title, self._folder.curve)
        gc.collect()  # A figure is a megabyte in reference cycles, and full collections are rare.

    def state_dict(self) -> dict[str, Any]:
        # As bytes in a tensor, because a file's metadata is limited in size.
        text = torch.frombuffer(bytearray(self._table.text().encode()), dtype=torch.uint8)
        return {"metrics": text, "logger_ids": self._run_ids}

    def close(self) -> None:
        self._bar.close()
        if self._logger is not None:
            self._logger.close()
            self._logger = None
