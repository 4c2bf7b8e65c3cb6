"""The metrics again, for TensorBoard."""

import os
from pathlib import Path

from training.config.run import RunSettings
from training.errors import UserError
from training.folders.layout import TENSORBOARD


class TensorBoard:
    def __init__(self, settings: RunSettings, stage: str, first_step: int) -> None:
        """What an earlier start wrote from `first_step` on is hidden."""
        from torch.utils.tensorboard import SummaryWriter

        given = settings.tensorboard_path
        folder = os.path.expanduser(Path(given, stage) if given else Path(settings.output_dir, TENSORBOARD))
        try:
            self._writer = SummaryWriter(folder, purge_step=first_step, flush_secs=10)
        except OSError as error:
            raise UserError(f"{folder} cannot be written ({error.strerror}). Choose a --tensorboard_path.") from None

    def write(self, step: int, values: dict[str, float]) -> None:
        for tag, value in values.items():
            self._writer.add_scalar(tag, value, step)

    def close(self, completed: bool) -> None:
        self._writer.close()
