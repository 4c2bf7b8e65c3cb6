"""The Hub's Parquet copy of a data set that has only a loading script, which is never run.

`datasets` cannot be left to find the script: once it has cached any config of the set, it takes the script for a Hub
that cannot be reached. The Hub's own client keeps files by revision, and serves them offline too.
"""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import dataset_info, file_exists, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError

from data_utils.errors import DataError, listed

logger = logging.getLogger(__name__)

_REVISION = "refs/convert/parquet"  # it has CONFIG/SPLIT/*.parquet
_ADVICE = "Name one as OWNER/NAME:CONFIG."


def has_script(name: str) -> bool:
    """Offline, whether one was found before."""
    script = f"{name.rpartition('/')[2]}.py"
    with suppress(Exception):  # loading the set will say what is wrong
        return file_exists(name, script, repo_type="dataset") and bool(
            hf_hub_download(name, script, repo_type="dataset")
        )
    with suppress(ValueError):  # no repository can have such a name
        return isinstance(try_to_load_from_cache(name, script, repo_type="dataset"), str)
    return False


def load_parquet_copy(name: str, config: str | None) -> Any:
    """The splits of a config. With none named, those of `default`, or else of all configs together."""
    import datasets  # slow to import, and files do not need it

    try:
        configs = _configs(name, config)
        chosen = config or ("default" if "default" in configs else None)
        root = _snapshot(name, f"{chosen or '*'}/*.parquet")
    except LocalEntryNotFoundError:
        if config is None:
            with suppress(Exception):  # offline, release 0.1.0 has left its rows only in the cache of `datasets`
                return datasets.load_dataset(name)
        raise
    if chosen or len(configs) == 1:
        return datasets.load_dataset("parquet", data_dir=str(root / (chosen or configs[0])))
    try:
        splits = datasets.load_dataset("parquet", data_dir=str(root))
    except datasets.exceptions.DatasetGenerationError:
        raise DataError(f"The configs of {name}, {listed(configs)}, cannot be read together. {_ADVICE}") from None
    logger.warning("The configs of %s, %s, are read together, and may overlap. %s", name, listed(configs), _ADVICE)
    return splits


def _configs(name: str, wanted: str | None) -> list[str]:
    """Offline, those that are cached. `wanted` must be among them."""
    try:
        files = [Path(file.rfilename) for file in dataset_info(name, revision=_REVISION).siblings or ()]
        problem = "has no config"
    except Exception:  # if the cache cannot serve either, its error says why
        root = _snapshot(name, patterns=[])
        files = [file.relative_to(root) for file in root.rglob("*")]
        problem = "cannot be reached on the Hub, and the cache has no config"
    configs = sorted({file.parts[0] for file in files if file.suffix == ".parquet"})
    if wanted and wanted not in configs:
        raise DataError(f"{name} {problem} named {wanted}, only {listed(configs)}. {_ADVICE}")
    return configs


def _snapshot(name: str, patterns: str | list[str]) -> Path:
    """The copy's local folder. The files that match are fetched if need be."""
    return Path(snapshot_download(name, repo_type="dataset", revision=_REVISION, allow_patterns=patterns))
