"""An engine's weights and optimizer state on disk, in DeepSpeed's own format."""

import argparse
import contextlib
import io
import logging
import pickle
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from training.engine.migration import Migration
from training.engine.ranks import Ranks
from training.engine.runtime import load_deepspeed, without_prints
from training.errors import UserError, first_line
from training.models.overriding import overriding

logger = logging.getLogger(__name__)


def save(engine: Any, folder: Path) -> None:
    """All ranks call it together. Frozen weights are left out: they are in the starting model."""
    failures: list[Exception] = []

    def write(state_dict: dict[str, Any], path: str) -> None:
        # Raised only at the end: the other ranks wait for this one in DeepSpeed's barriers.
        try:
            with Path(path).open("wb") as file:
                torch.save(_without_frozen_aliases(state_dict, engine.module), file)
        except (OSError, RuntimeError) as error:
            failures.append(error.__context__ if isinstance(error.__context__, OSError) else error)

    with (
        overriding(engine.checkpoint_engine, "save", write),
        overriding(engine, "_copy_recovery_script", lambda _: None),
        without_prints(),
    ):
        engine.save_checkpoint(str(folder.parent), folder.name, save_latest=False, exclude_frozen_parameters=True)
    if failures:
        raise OSError(getattr(failures[0], "errno", None), getattr(failures[0], "strerror", first_line(failures[0])))


def load(engine: Any, folder: Path, ranks: Ranks, reshards: bool) -> None:
    """With `reshards`, the state was cut for another number of ranks and goes through a universal checkpoint."""
    scratch = folder.parent.with_name(".universal")
    with _only_tensors_and_plain_values(folder), without_prints():
        migration = Migration(engine.module, folder)
        if migration and not migration.has_updates:
            return
        reshards = reshards or bool(migration and engine.zero_optimization())
        if reshards:
            logger.info("  cutting the state in %s anew for %d ranks", folder, ranks.size)
            ranks.on_main(lambda: _make_universal(folder, scratch / folder.name))
            ranks.on_main(lambda: migration.of_universal(scratch / folder.name))
        read = torch.load
        with (
            overriding(engine._config, "load_universal_checkpoint", reshards),
            overriding(torch, "load", lambda *file, **options: migration.of_file(read(*file, **options))),
        ):
            root = scratch if reshards else folder.parent
            engine.load_checkpoint(str(root), folder.name, load_module_strict=False)
    if reshards:
        ranks.wait_for_all()
        ranks.on_main(lambda: shutil.rmtree(scratch, ignore_errors=True))


def _without_frozen_aliases(state: dict[str, Any], model: torch.nn.Module) -> dict[str, Any]:
    """DeepSpeed leaves out a tied matrix only under its first name."""
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if not parameter.requires_grad:
            state.get("module", {}).pop(name, None)
    return state


def _make_universal(source: Path, target: Path) -> None:
    from deepspeed.checkpoint import ds_to_universal

    shutil.rmtree(target.parent, ignore_errors=True)
    options = {"keep_temp_folder": False, "strict": True, "inject_missing_state": True}
    workers = {"num_extract_workers": 1, "num_merge_workers": 1}  # more would fork a process that holds a device
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # its progress bars
            ds_to_universal.main(
                argparse.Namespace(input_folder=str(source), output_folder=str(target), **options, **workers)
            )
    except (OSError, RuntimeError) as error:
        shutil.rmtree(target.parent, ignore_errors=True)
        raise UserError(
            f"{source} could not be cut for another number of ranks ({first_line(error)}). "
            "That needs free space for about twice the checkpoint."
        ) from None


@contextlib.contextmanager
def _only_tensors_and_plain_values(folder: Path) -> Iterator[None]:
    """DeepSpeed reads its files as any pickle, which could run code. PyTorch's restricted reader is enough."""
    runtime = load_deepspeed().runtime
    from deepspeed.utils.tensor_fragment import fragment_address

    scalers = runtime.fp16.loss_scaler
    plain_load = torch.load
    harmless = [scalers.LossScaler, scalers.DynamicLossScaler, runtime.zero.config.ZeroStageEnum, fragment_address]

    def restricted_load(*arguments: Any, **options: Any) -> Any:
        options["weights_only"] = True
        try:
            return plain_load(*arguments, **options)
        except pickle.UnpicklingError as error:
            logger.debug("Reading a checkpoint failed", exc_info=True)
            found = str(error).partition("Unsupported global: GLOBAL ")[2].partition(" ")[0] or "other data"
            raise UserError(f"{folder} holds {found}, which no checkpoint of ours does. It was not run.") from None

    with torch.serialization.safe_globals(harmless), overriding(torch, "load", restricted_load):
        yield
