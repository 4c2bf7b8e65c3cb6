"""The metrics again, for TensorBoard."""

import math
import os
from importlib.util import find_spec
from pathlib import Path

from training.config.groups import RunSettings
from training.errors import UserError


def check_tensorboard(settings: RunSettings) -> None:
    if settings.enable_tensorboard and find_spec("tensorboard") is None:
        raise UserError("--enable_tensorboard needs TensorBoard: pip install tensorboard")


class TensorBoard:
    def __init__(self, settings: RunSettings, stage: str, first_step: int) -> None:
        """What an earlier start wrote from `first_step` on is hidden."""
        from torch.utils.tensorboard import SummaryWriter

        given = settings.tensorboard_path
        folder = os.path.expanduser(Path(given, stage) if given else Path(settings.output_dir, "tensorboard"))
        try:
            self._writer = SummaryWriter(folder, purge_step=first_step, flush_secs=10)
        except OSError as error:
            raise UserError(f"{folder} cannot be written ({error.strerror}). Choose a --tensorboard_path.") from None

    def log(self, line: dict[str, float]) -> None:
        for name, value in line.items():
            if name != "step" and math.isfinite(value):
                tag = name.replace("eval_", "eval/") if name.startswith("eval_") else f"train/{name}"
                self._writer.add_scalar(tag, value, int(line["step"]))

    def write(self, step: int, values: dict[str, float]) -> None:
        for tag, value in values.items():
            self._writer.add_scalar(tag, value, step)

    def close(self, completed: bool = True) -> None:
        self._writer.close()
