"""The end of a stage: its models and its summary go to the output folder."""

import logging
from typing import Any

from safetensors import SafetensorError

from data_utils.chat_format import ChatFormat
from training.engine.trained_model import TrainedModel
from training.errors import UserError, first_line
from training.models.saving import save_model
from training.reporting.run_folder import RunFolder

logger = logging.getLogger(__name__)


def save_and_finish(
    folder: RunFolder, models: dict[str, tuple[TrainedModel[Any], ChatFormat]], summary: dict[str, Any]
) -> None:
    """`models` is keyed by subfolder. Returns on every rank only once the folder is complete."""
    try:
        for subfolder, (trained, chat_format) in models.items():
            with trained.whole() as model:
                if trained.ranks.is_main:
                    if not all(parameter.isfinite().all() for parameter in model.parameters()):
                        raise UserError(
                            f"The {trained.name}'s weights diverged, so nothing was saved. Lower its learning rate."
                        )
                    save_model(model, chat_format, folder.model_folder(subfolder))
        folder.finish(summary)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Saving to {folder.path} failed ({first_line(error)}). Check its free space.") from None
    trained.ranks.wait_for_all()
    logger.info("  saved to %s", folder.path)
