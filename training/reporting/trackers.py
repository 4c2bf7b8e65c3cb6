"""The metrics again, for Weights & Biases and MLflow. Their own environment variables say where they go."""

import logging
import os
import re
import time
from dataclasses import fields
from pathlib import Path
from typing import Any

from training.config.run import RunSettings
from training.errors import UserError, first_line
from training.folders.layout import PATHS_OF_STAGES, TRACKER_IDS, final_path

logger = logging.getLogger(__name__)

_PROJECT = "d3-rlhf"
_LONGEST_MLFLOW_NAME, _LONGEST_MLFLOW_PARAMETER = 200, 500


class WeightsAndBiases:
    def __init__(self, settings: RunSettings, stage: str, first_step: int) -> None:
        import wandb

        id_file = _folder(settings) / TRACKER_IDS["enable_wandb"]
        earlier = _earlier_id(id_file, first_step, "Weights & Biases")
        try:
            self._run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", _PROJECT),
                name=os.environ.get("WANDB_NAME", _run_name(settings, stage)),
                dir=os.environ.get("WANDB_DIR", _final_folder(settings)),
                job_type=stage,
                config=_parameters(settings),
                id=earlier,
                resume="allow" if earlier else None,
                reinit="create_new",
                settings=wandb.Settings(console="off"),  # capturing it would break the progress bar
            )
            # W&B's own step may never go back, and ours does when a run resumes from an earlier checkpoint.
            self._run.define_metric("*", step_metric="step")
            id_file.write_text(self._run.id)
        except Exception as error:
            raise UserError(
                f"Weights & Biases could not start a run ({first_line(error)}). "
                "Check `wandb login` and the WANDB_ variables, or set WANDB_MODE=offline."
            ) from None

    def write(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step, **values})

    def close(self, completed: bool) -> None:
        self._run.finish(exit_code=0 if completed else 1)


class MLflow:
    def __init__(self, settings: RunSettings, stage: str, first_step: int) -> None:
        from mlflow import MlflowClient

        id_file = _folder(settings) / TRACKER_IDS["enable_mlflow"]
        earlier = _earlier_id(id_file, first_step, "MLflow")
        try:
            self._client = MlflowClient()
            self._id = earlier if earlier and self._reopen(earlier) else self._create(settings, stage)
            id_file.write_text(self._id)
        except Exception as error:
            raise UserError(f"MLflow could not start a run ({first_line(error)}). Check MLFLOW_TRACKING_URI.") from None

    def _reopen(self, run_id: str) -> bool:
        from mlflow.exceptions import MlflowException

        try:
            self._client.update_run(run_id, status="RUNNING")
        except MlflowException as error:
            logger.warning("MLflow cannot go on with run %s (%s), so it starts a new one.", run_id, first_line(error))
            return False
        return True

    def _create(self, settings: RunSettings, stage: str) -> str:
        from mlflow.entities import Param

        client, name = self._client, os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        if not (experiment := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            found = client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else client.create_experiment(name)
        run = client.create_run(experiment, tags={"stage": stage}, run_name=_run_name(settings, stage))
        parameters = [
            Param(key, str(value)[:_LONGEST_MLFLOW_PARAMETER]) for key, value in _parameters(settings).items()
        ]
        client.log_batch(run.info.run_id, params=parameters, synchronous=True)
        return run.info.run_id

    def write(self, step: int, values: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        self._client.log_batch(self._id, [Metric(_mlflow_name(tag), value, now, step) for tag, value in values.items()])

    def close(self, completed: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if completed else "KILLED")


def _mlflow_name(tag: str) -> str:
    """MLflow takes few characters, and its file store cannot hold both `train/reward` and `train/reward/NAME`."""
    group, *parts = tag.split("/", 2)
    return f"{group}/{'.'.join(re.sub(r'[^A-Za-z0-9_ -]', '_', part) for part in parts)}"[:_LONGEST_MLFLOW_NAME]


def _folder(settings: RunSettings) -> Path:
    return Path(os.path.expanduser(settings.output_dir)).absolute()


def _final_folder(settings: RunSettings) -> Path:
    return Path(final_path(str(_folder(settings)), settings.output_dir))


def _run_name(settings: RunSettings, stage: str) -> str:
    folder = _final_folder(settings)
    return f"{folder.parent.name if folder.name == stage else folder.name}-{stage}"


def _earlier_id(path: Path, first_step: int, title: str) -> str | None:
    if not first_step:
        return None
    earlier = path.read_text("ascii", "ignore").strip() if path.is_file() else None
    if not earlier:
        logger.info("  %s has no earlier run to go on with, so its run begins at step %d", title, first_step)
    return earlier or None


def _parameters(settings: RunSettings) -> dict[str, Any]:
    """Only plain values: a source that was given from Python may be a whole data set."""

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [plain(each) for each in value]
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return value if isinstance(value, str | int | float) else type(value).__name__

    values = {field.name: getattr(settings, field.name) for field in fields(settings)}
    for name, value in values.items():
        if value and name.endswith(PATHS_OF_STAGES):
            values[name] = final_path(value, settings.output_dir)
    return {name: plain(value) for name, value in values.items() if value is not None}
