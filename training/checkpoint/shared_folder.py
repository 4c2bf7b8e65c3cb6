"""Finds out whether all nodes see the same output folder."""

import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from training.engine.ranks import Ranks
from training.errors import UserError
from training.folders.layout import PROBE
from training.launcher import place

_SECONDS_FOR_A_FILE_TO_SHOW = 90  # NFS may answer from its cache for a minute


def check_shared(folder: Path, ranks: Ranks) -> None:
    """Refuses a `folder` of rank 0's that another node does not see."""
    if ranks.size == place().local_size:
        return

    def mark() -> str:
        marker = folder / f".{secrets.token_hex(8)}"
        try:
            marker.touch()
        except OSError as error:
            raise UserError(f"{folder} cannot be written ({error.strerror}). Check its free space.") from None
        return marker.name

    marker = folder / ranks.on_main(mark)
    try:
        wait_to_see(marker, ranks)
    finally:
        if ranks.is_main:
            with suppress(OSError):
                marker.unlink()


@contextmanager
def sharing_probe(folder: Path, ranks: Ranks) -> Iterator[Callable[[], bool]]:
    """Gives a collective that says whether `folder` is shared. Its marker is laid long before, so it never waits."""
    if ranks.size == place().local_size:
        yield lambda: True
        return

    def mark() -> str:
        name = secrets.token_hex(8)
        with suppress(OSError):
            (folder / PROBE / name).mkdir(parents=True)
        return name

    marker = folder / PROBE / ranks.on_main(mark)
    try:
        yield lambda: all(ranks.each(marker.exists))
    finally:
        if ranks.is_main:
            shutil.rmtree(folder / PROBE, ignore_errors=True)


def wait_to_see(path: Path, ranks: Ranks) -> None:
    """Every rank waits for a file of rank 0's to show."""

    def look() -> None:
        deadline = time.monotonic() + _SECONDS_FOR_A_FILE_TO_SHOW
        while not path.exists():
            if time.monotonic() > deadline:
                raise UserError(
                    f"Rank {ranks.rank} does not see rank 0's files in {path.parent}. "
                    "Checkpoints, and the stages of `train`, need an --output_dir that all nodes share."
                )
            time.sleep(0.2)

    ranks.each(look)
