"""How a run ends: rank 0 writes its models, puts the run in its place and leaves a report."""

import logging
from collections.abc import Callable
from typing import Any

from safetensors import SafetensorError

from data_utils.common.allocator import release_freed_memory
from data_utils.tokenization.chat_format import ChatFormat
from training.engine.ranks import Ranks
from training.engine.trained_model import TrainedModel
from training.errors import SaveError, UserError, first_line, see
from training.folders.layout import ADAPTER
from training.folders.run_folder import RunFolder
from training.models.loading import ModelSource
from training.models.saving import save_adapter, save_model
from training.models.seen_prompts import SeenPrompts
from training.reporting.report import write_report

logger = logging.getLogger(__name__)


def on_main_saving(folder: RunFolder, ranks: Ranks, write: Callable[[], Any]) -> Any:
    """Call `write` on rank 0. Its failure is a SaveError on every rank."""

    def explained() -> Any:
        try:
            return write()
        except Exception as error:
            # The tokenizers library reports a full disk as a bare Exception.
            if not (isinstance(error, OSError | SafetensorError) or "(os error" in str(error)):
                raise
            raise UserError(f"Saving to {folder.path} failed ({first_line(error)}). Check its free space.") from None

    try:
        return ranks.on_main(explained)
    except UserError as error:
        raise SaveError(str(error)) from None


def save_trained(
    trained: TrainedModel[Any],
    source: ModelSource,
    chat_format: ChatFormat,
    seen: SeenPrompts,
    folder: RunFolder,
    subfolder: str,
    adapter_only: bool,
) -> None:
    """Writes the whole model, and its adapter if nothing else was trained. All ranks call it together."""
    release_freed_memory()  # a whole copy is about to be made
    model = trained.weights.on_host()
    target = folder.model_folder(subfolder)
    has_adapter = trained.role.lora is not None and trained.role.lora.alone

    def is_finite() -> bool:
        assert model is not None
        return all(parameter.isfinite().all() for parameter in model.parameters())

    def write() -> None:
        assert model is not None
        if has_adapter:
            save_adapter(model, chat_format, target / ADAPTER, folder.final_path(source.name_from_anywhere))
            seen.write(target / ADAPTER)
        if not (has_adapter and adapter_only):
            save_model(model, chat_format, target)
            seen.write(target)

    if not trained.ranks.on_main(is_finite):
        raise UserError(
            f"The {trained.name}'s weights diverged, so no model was saved. Lower its learning rate. "
            + see("unstable-training")
        )
    on_main_saving(folder, trained.ranks, write)


def take_place(folder: RunFolder, ranks: Ranks) -> None:
    """A finished run replaces the old one, if it has worked aside, and gets its report."""

    def leave_report() -> None:
        try:
            logger.info("  report: %s", write_report(folder.path))
        except UserError as error:  # the models are saved by now, so this is not the run's failure
            logger.warning("No report was written: %s", error)

    ranks.on_main(folder.take_place)
    folder.is_aside = False
    ranks.on_main(leave_report)
