"""Sending metrics to TensorBoard, W&B or MLflow."""

import os
import re
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from trl_components.errors import import_extra
from trl_components.process import working_folder
from trl_components.runs.files.folder import flatten
from trl_components.runs.files.metrics import Row


def check_logger(name: str) -> None:
    import_extra(name, f"log.logger={name}", name)


@dataclass(frozen=True)
class Opening:
    """What a logger needs to know of the run."""

    project: str
    folder: Path
    config: dict[str, Any]
    run_id: str | None
    """The service's name for the run, if it has had this run before."""
    step: int
    """Where the run goes on. Whatever was logged after that is not in metrics.csv."""
    row: Row
    """What metrics.csv has at that step, without `env_steps`."""


class _Service(Protocol):
    run_id: str

    def send(self, values: Row, step: int) -> None: ...

    def close(self) -> None: ...


class ExternalLogger:
    """A step's row may come in parts, as the last one does. Each value is sent once."""

    def __init__(self, name: str, opening: Opening) -> None:
        self._service = _SERVICES[name](opening)
        self.run_id, self._step = self._service.run_id, opening.step
        self._sent = dict(opening.row)

    def log(self, row: Row, step: int) -> None:
        if step != self._step:
            self._step, self._sent = step, {}
        values = {x: row[x] for x in row if x != "env_steps" and not _holds(self._sent, x, row[x])}
        self._sent |= values
        if values:
            self._service.send(values, step)

    def close(self) -> None:
        self._service.close()


def _holds(sent: Row, name: str, value: float) -> bool:
    """The time differs whenever a step is logged again, and says nothing new."""
    return name in sent and (name == "wall_s" or repr(float(sent[name])) == repr(float(value)))


class _TensorBoard:
    def __init__(self, opening: Opening) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.run_id = "tensorboard"
        # Also in a new run, since TensorBoard does not take the first purge for a restart.
        self._writer = SummaryWriter(opening.folder / "tensorboard", purge_step=opening.step)
        self.send(opening.row, opening.step)  # The purge includes that step.

    def send(self, values: Row, step: int) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()  # Or a kill could lose rows that a checkpoint has.

    def close(self) -> None:
        self._writer.close()


class _WandB:
    def __init__(self, opening: Opening) -> None:
        from torchrl.record.loggers import WandbLogger

        self.run_id, folder = opening.run_id or uuid.uuid4().hex[:12], opening.folder
        self._logger = WandbLogger(
            folder.resolve().name, save_dir=folder, id=self.run_id, project=opening.project
        )
        self._logger.log_hparams(opening.config)

    def send(self, values: Row, step: int) -> None:
        self._logger.log_metrics(values, step=step)

    def close(self) -> None:
        self._logger.experiment.finish()


class _MLflow:
    """`mlflow.set_tracking_uri` would set the variable that the next run reads. So, a client."""

    def __init__(self, opening: Opening) -> None:
        from mlflow import MlflowClient
        from mlflow.utils.uri import resolve_uri_if_local

        if not (uri := os.environ.get("MLFLOW_TRACKING_URI")):
            uri = (opening.folder.resolve() / "mlruns").as_uri()
            os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        with working_folder.visiting(working_folder.start()):
            self._client = MlflowClient(resolve_uri_if_local(uri))
        self.run_id = opening.run_id or self._create(opening)
        self._client.update_run(self.run_id, status="RUNNING")
        # MLflow cannot take rows back, so those that a resumed run repeats are not sent again.
        self._held: dict[int, Row] = {}
        for name in self._client.get_run(self.run_id).data.metrics:
            for point in self._client.get_metric_history(self.run_id, name):
                if point.step >= opening.step:
                    self._held.setdefault(point.step, {})[name] = point.value

    def _create(self, opening: Opening) -> str:
        from mlflow.entities import Param

        client, project = self._client, opening.project
        known = client.get_experiment_by_name(project)
        experiment = known.experiment_id if known else client.create_experiment(project)
        run_id = client.create_run(experiment, run_name=opening.folder.resolve().name).info.run_id
        # Only now, as MLflow refuses to change a parameter, such as total_steps.
        settings = _with_allowed_names(flatten(opening.config))
        client.log_batch(run_id, params=[Param(name, str(x)) for name, x in settings.items()])
        return run_id

    def send(self, values: Row, step: int) -> None:
        from mlflow.entities import Metric

        held, now = self._held.get(step, {}), int(1000 * time.time())
        points = [
            Metric(name, value, now, step)
            for name, value in _with_allowed_names(values).items()
            if not _holds(held, name, value)
        ]
        self._client.log_batch(self.run_id, points)

    def close(self) -> None:
        self._client.set_terminated(self.run_id)


def _with_allowed_names(values: Mapping[str, Any]) -> dict[str, Any]:
    """For one name with another character, MLflow would refuse them all."""
    return {re.sub(r"[^\w./ -]", "_", name): value for name, value in values.items()}


_SERVICES: dict[str, Callable[[Opening], _Service]] = {
    "tensorboard": _TensorBoard,
    "wandb": _WandB,
    "mlflow": _MLflow,
}
