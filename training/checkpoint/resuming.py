"""Where a stage starts: at its beginning, at a checkpoint, or not at all because it has finished."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from training.checkpoint.identity import Identity, differences
from training.checkpoint.store import Checkpoint, CheckpointStore
from training.config.run import RunSettings
from training.engine.ranks import Ranks
from training.errors import ChangedRunError, UserError
from training.folders.layout import CHECKPOINTS, RUN_CONFIG
from training.folders.run_folder import RunFolder

logger = logging.getLogger(__name__)


class Start(NamedTuple):
    identity: Identity
    finished: dict[str, Any] | None = None  # the summary of a run that has nothing left to do
    checkpoint: Checkpoint | None = None
    damaged: Sequence[str] = ()  # the checkpoints after that one


def find_start(
    config: RunSettings, folder: RunFolder, ranks: Ranks, identify: Callable[[Identity | None], Identity]
) -> Start:
    """Also settles whether `folder` works aside. All ranks call it together.

    `identify` gives this run's identity, with the global batches of an earlier start if there is one.
    """
    folder.is_aside = ranks.on_main(lambda: folder.is_aside)  # another node's folder may be its own
    start = _resumed(config, folder, ranks, identify) if config.resume else Start(identify(None))
    _check_ranks_agree(start.identity, config, ranks)
    if not (start.finished or start.checkpoint):
        folder.is_aside = ranks.on_main(folder.holds_work)
    return start


def _resumed(
    config: RunSettings, folder: RunFolder, ranks: Ranks, identify: Callable[[Identity | None], Identity]
) -> Start:
    if finished := ranks.on_main(folder.finished_summary):
        earlier = ranks.on_main(folder.identity)
        start = Start(identify(earlier), finished)
    else:
        checkpoint, damaged = CheckpointStore(folder.path / CHECKPOINTS, ranks).newest()
        earlier = checkpoint.state["run"] if checkpoint else None
        if not (earlier or config.overwrite):  # it starts again, and other settings must not cost a model
            earlier = ranks.on_main(lambda: folder.identity() if folder.replaces_work() else None)
        start = Start(identify(earlier), None, checkpoint, damaged)
    if not (earlier and (changes := differences(earlier, start.identity, config))):
        return start
    if finished and config.overwrite:
        return Start(identify(None))
    raise ChangedRunError(
        f"The run in {folder.path} cannot be resumed: {'; '.join(changes)}. "
        f"Put that back, as --config {folder.path / RUN_CONFIG} does; "
        "or start again with --overwrite in place of --resume."
    )


def _check_ranks_agree(identity: Identity, config: RunSettings, ranks: Ranks) -> None:
    """With node-local files, a node may have an older copy of the data."""
    first, *others = ranks.each(lambda: identity)
    for rank, other in enumerate(others, start=1):
        if changes := differences(first, other, config):
            raise UserError(
                f"Rank {rank} has another run than rank 0: {'; '.join(changes)}. "
                "Give every node the same flags, and the same copy of the data and the models."
            )


def log_start(start: Start, config: RunSettings, folder: RunFolder, replicas: int) -> None:
    """Says whatever differs from a plain first start."""
    if start.finished:
        logger.info("  %s is finished already", folder.path)
        return
    if start.checkpoint:
        logger.info("  resuming from %s", start.checkpoint.folder)
    elif config.resume:
        logger.info("  %s has no checkpoint, so the run starts from its beginning", folder.path)
    if folder.is_aside:
        logger.info("  the old run stays in place until this one, in %s, has finished", folder.path)
    batches = start.identity["batches"]
    if batches["replicas"] != replicas:
        message = "  the global batch of %d rows is kept, and is now shared by %d in place of %d"
        logger.info(message, next(iter(batches["sizes"].values())), replicas, batches["replicas"])
