"""Sending metrics to TensorBoard, W&B or MLflow, through TorchRL's loggers."""

import os
import uuid
from pathlib import Path
from typing import Any

from torchrl.record import loggers

from trl_components.errors import import_extra
from trl_components.runs.folder import flatten
from trl_components.runs.metrics import Row


def check_logger(name: str) -> None:
    import_extra(name, f"log.logger={name}", name)


class ExternalLogger:
    """`run_id` is the service's name for the run. Given again, it continues that run."""

    def __init__(
        self, name: str, project: str, folder: Path, config: dict[str, Any], run_id: str | None
    ) -> None:
        self._name, self.run_id = name, run_id or uuid.uuid4().hex[:12]
        if name == "tensorboard":
            self._logger = loggers.TensorboardLogger("tensorboard", log_dir=str(folder))
        elif name == "wandb":
            self._logger = loggers.WandbLogger(
                folder.resolve().name, save_dir=folder, id=self.run_id, project=project
            )
            self._logger.log_hparams(config)
        else:
            self._open_mlflow(project, folder, config, run_id)

    def _open_mlflow(self, project: str, folder: Path, config: dict, run_id: str | None) -> None:
        uri = os.environ.get("MLFLOW_TRACKING_URI")
        if uri is None:
            uri = (folder.resolve() / "mlruns").as_uri()
            os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        if run_id is not None:
            os.environ["MLFLOW_RUN_ID"] = run_id  # mlflow.start_run reads and removes it.
        self._logger = loggers.MLFlowLogger(project, uri)
        self.run_id = self._logger.experiment.info.run_id
        if run_id is None:  # MLflow refuses to change a parameter, such as total_steps.
            self._logger.log_hparams(flatten(config))

    def log(self, row: Row, step: int) -> None:
        values = {name: value for name, value in row.items() if name != "env_steps"}
        self._logger.log_metrics(values, step=step)

    def close(self) -> None:
        if self._name == "tensorboard":
            self._logger.experiment.close()
        elif self._name == "wandb":
            self._logger.experiment.finish()
        else:
            import mlflow

            mlflow.end_run()
