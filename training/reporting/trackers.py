"""Where the metrics go besides `metrics.jsonl`: TensorBoard, Weights & Biases and MLflow.

Each library is an optional extra, and so is imported only when it is asked for.
"""

import logging
import math
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from training.config.run import TRACKERS, RunSettings
from training.errors import UserError, first_line
from training.folders.layout import TENSORBOARD, TRACKER_IDS, with_final_paths

logger = logging.getLogger(__name__)

_PROJECT = "d3-rlhf"
_LONGEST_MLFLOW_NAME = 200
_LONGEST_MLFLOW_PARAMETER = 500

LogMetrics = Callable[[dict[str, float]], None]


class Tracker(NamedTuple):
    write: Callable[[int, dict[str, float]], object]  # takes a step and its values
    close: Callable[[bool], object]  # takes whether the stage has completed


@contextmanager
def open_trackers(settings: RunSettings, stage: str, first_step: int) -> Iterator[list[LogMetrics]]:
    """Those that `settings` enable. `first_step` is the first that will be logged: 0, unless the run resumes."""
    starts = {"tensorboard": _start_tensorboard, "wandb": _start_wandb, "mlflow": _start_mlflow}
    with ExitStack() as stack:
        yield [
            stack.enter_context(_guarded(title, starts[package](settings, stage, first_step)))
            for package, title in TRACKERS.items()
            if getattr(settings, f"enable_{package}")
        ]


@contextmanager
def _guarded(title: str, tracker: Tracker) -> Iterator[LogMetrics]:
    """A tracker that has failed gets nothing more: a client that retries would hold up every step."""
    has_failed = completed = False

    def log(line: dict[str, float]) -> None:
        nonlocal has_failed
        if has_failed:
            return
        values = {_tag(name): value for name, value in line.items() if name != "step" and math.isfinite(value)}
        try:
            tracker.write(int(line["step"]), values)
        except Exception as error:
            has_failed = True
            message = "%s failed at step %d (%s). Training goes on without it; metrics.jsonl has every step."
            logger.warning(message, title, line["step"], first_line(error))

    try:
        yield log
        completed = True
    finally:
        try:
            tracker.close(completed)
        except Exception as error:
            if not has_failed:
                logger.warning("%s could not be closed (%s). It may lack the last steps.", title, first_line(error))


def _tag(name: str) -> str:
    return f"eval/{name.removeprefix('eval_')}" if name.startswith("eval_") else f"train/{name}"


def _start_tensorboard(settings: RunSettings, stage: str, first_step: int) -> Tracker:
    """What an earlier start wrote from `first_step` on is hidden."""
    from torch.utils.tensorboard import SummaryWriter

    given = settings.tensorboard_path
    folder = os.path.expanduser(Path(given, stage) if given else Path(settings.output_dir, TENSORBOARD))
    try:
        writer = SummaryWriter(folder, purge_step=first_step, flush_secs=10)
    except OSError as error:
        raise UserError(f"{folder} cannot be written ({error.strerror}). Choose a --tensorboard_path.") from None

    def write(step: int, values: dict[str, float]) -> None:
        for tag, value in values.items():
            writer.add_scalar(tag, value, step)

    return Tracker(write, close=lambda _: writer.close())


def _start_wandb(settings: RunSettings, stage: str, first_step: int) -> Tracker:
    import wandb

    id_file = _folder(settings) / TRACKER_IDS["enable_wandb"]
    earlier = _earlier_id(id_file, first_step, "Weights & Biases")
    excepthook = sys.excepthook
    try:
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", _run_name(settings, stage)),
            dir=os.environ.get("WANDB_DIR", _folder(with_final_paths(settings))),
            job_type=stage,
            config=_parameters(settings),
            id=earlier or None,
            resume="allow" if earlier else None,
            reinit="create_new",
            settings=wandb.Settings(console="off"),  # capturing it would break the progress bar
        )
        # W&B's own step may never go back, and ours does when a run resumes from an earlier checkpoint.
        run.define_metric("*", step_metric="step")
        id_file.write_text(run.id)
    except Exception as error:
        raise UserError(
            f"Weights & Biases could not start a run ({first_line(error)}). "
            "Check `wandb login` and the WANDB_ variables, or set WANDB_MODE=offline."
        ) from None
    finally:
        sys.excepthook = excepthook  # W&B installs one of its own, which would print passwords unmasked
    return Tracker(
        write=lambda step, values: run.log({"step": step, **values}),
        close=lambda completed: run.finish(exit_code=0 if completed else 1),
    )


def _start_mlflow(settings: RunSettings, stage: str, first_step: int) -> Tracker:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param
    from mlflow.exceptions import MlflowException

    id_file = _folder(settings) / TRACKER_IDS["enable_mlflow"]
    run_id = _earlier_id(id_file, first_step, "MLflow")
    try:
        client = MlflowClient()
        if run_id:
            try:
                client.update_run(run_id, status="RUNNING")
            except MlflowException as error:
                message = "MLflow cannot go on with run %s (%s), so it starts a new one."
                logger.warning(message, run_id, first_line(error))
                run_id = ""
        if not run_id:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
            if not (experiment := os.environ.get("MLFLOW_EXPERIMENT_ID")):
                found = client.get_experiment_by_name(name)
                experiment = found.experiment_id if found else client.create_experiment(name)
            run = client.create_run(experiment, tags={"stage": stage}, run_name=_run_name(settings, stage))
            run_id = run.info.run_id
            given = [Param(key, str(value)[:_LONGEST_MLFLOW_PARAMETER]) for key, value in _parameters(settings).items()]
            client.log_batch(run_id, params=given, synchronous=True)
        id_file.write_text(run_id)
    except Exception as error:
        raise UserError(f"MLflow could not start a run ({first_line(error)}). Check MLFLOW_TRACKING_URI.") from None

    def write(step: int, values: dict[str, float]) -> None:
        now = int(time.time() * 1000)
        client.log_batch(run_id, [Metric(_mlflow_name(tag), value, now, step) for tag, value in values.items()])

    return Tracker(write, close=lambda completed: client.set_terminated(run_id, "FINISHED" if completed else "KILLED"))


def _mlflow_name(tag: str) -> str:
    """MLflow takes few characters, and its file store cannot hold both `train/reward` and `train/reward/NAME`."""
    group, *parts = tag.split("/", 2)
    return f"{group}/{'.'.join(re.sub(r'[^A-Za-z0-9_ -]', '_', part) for part in parts)}"[:_LONGEST_MLFLOW_NAME]


def _folder(settings: RunSettings) -> Path:
    return Path(os.path.expanduser(settings.output_dir)).absolute()


def _run_name(settings: RunSettings, stage: str) -> str:
    folder = _folder(with_final_paths(settings))
    return f"{folder.parent.name if folder.name == stage else folder.name}-{stage}"


def _earlier_id(path: Path, first_step: int, title: str) -> str:
    """Empty if there is no run to go on with."""
    earlier = path.read_text("ascii", "ignore").strip() if first_step and path.is_file() else ""
    if first_step and not earlier:
        logger.info("  %s has no earlier run to go on with, so its run begins at step %d", title, first_step)
    return earlier


def _parameters(settings: RunSettings) -> dict[str, object]:
    return {name: value for name, value in vars(with_final_paths(settings)).items() if value is not None}
