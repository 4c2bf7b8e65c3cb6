"""Where the metrics go besides `metrics.jsonl`: TensorBoard, Weights & Biases and MLflow."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, Protocol

from training.config.run import RunSettings
from training.errors import first_line
from training.reporting.tensorboard import TensorBoard
from training.reporting.trackers import MLflow, WeightsAndBiases

logger = logging.getLogger(__name__)


class Sink(Protocol):
    def write(self, step: int, values: dict[str, float]) -> None: ...

    def close(self, completed: bool) -> None: ...


class _Kind(NamedTuple):
    title: str
    module: str  # also its package, and in the name of its flag
    open: Callable[[RunSettings, str, int], Sink]


_KINDS = (
    _Kind("TensorBoard", "tensorboard", TensorBoard),
    _Kind("Weights & Biases", "wandb", WeightsAndBiases),
    _Kind("MLflow", "mlflow", MLflow),
)


def _enabled(settings: RunSettings) -> list[_Kind]:
    return [kind for kind in _KINDS if getattr(settings, f"enable_{kind.module}")]


@contextmanager
def open_sinks(
    settings: RunSettings, stage: str, first_step: int
) -> Iterator[list[Callable[[dict[str, float]], None]]]:
    """`first_step` is the first that will be logged: 0, unless the run resumes."""
    with ExitStack() as stack:
        yield [
            stack.enter_context(_guarded(kind.title, kind.open(settings, stage, first_step)))
            for kind in _enabled(settings)
        ]


@contextmanager
def _guarded(title: str, sink: Sink) -> Iterator[Callable[[dict[str, float]], None]]:
    """A sink that has failed gets nothing more: a client that retries would hold up every step."""
    has_failed = completed = False

    def log(line: dict[str, float]) -> None:
        nonlocal has_failed
        if has_failed:
            return
        values = {_tag(name): value for name, value in line.items() if name != "step" and math.isfinite(value)}
        try:
            sink.write(int(line["step"]), values)
        except Exception as error:
            has_failed = True
            logger.warning(
                "%s failed at step %d (%s). Training goes on without it; metrics.jsonl has every step.",
                *(title, line["step"], first_line(error)),
            )

    try:
        yield log
        completed = True
    finally:
        try:
            sink.close(completed)
        except Exception as error:
            if not has_failed:
                logger.warning("%s could not be closed (%s). It may lack the last steps.", title, first_line(error))


def _tag(name: str) -> str:
    return f"eval/{name.removeprefix('eval_')}" if name.startswith("eval_") else f"train/{name}"
