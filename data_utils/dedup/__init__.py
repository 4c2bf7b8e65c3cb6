"""Five-layer deduplication; `pipeline` has its steps. Only the names in `__all__` are public."""

from typing import Any

from data_utils.dedup.config import DedupConfig

__all__ = ["DedupConfig", "deduplicate"]


def deduplicate(config: DedupConfig) -> dict[str, Any]:
    """Write the rows of `config.inputs`, less their duplicates, to `config.output`. Returns the summary."""
    from data_utils.dedup.setup import Setup  # the readers are slow to import, and --help does not need them

    setup = Setup(config)
    with setup.holding():
        from data_utils.dedup.command import run_command  # so is numba, and a mistyped name should not wait for it

        return run_command(setup)
