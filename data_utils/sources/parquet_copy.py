"""The Hub's Parquet copy of a data set that has only a loading script, which is never run.

`datasets` cannot be left to find the script: once it has cached any config of the set, it takes the script for a Hub
that cannot be reached. The Hub's own client keeps files by revision, and serves them offline too.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import dataset_info, file_exists, hf_hub_download, snapshot_download, try_to_load_from_cache

from data_utils.errors import DataError, listed

_REVISION = "refs/convert/parquet"  # it has CONFIG/SPLIT/*.parquet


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


def parquet_folder(name: str, config: str | None) -> Path:
    """The local folder of a config's splits, which are fetched if need be."""
    files = []
    with suppress(Exception):  # offline, the cache's files must do
        files = [file.rfilename for file in dataset_info(name, revision=_REVISION).siblings or ()]
    chosen = _chosen(name, config, files) if files else config
    patterns = f"{chosen or '*'}/*.parquet"
    root = Path(snapshot_download(name, repo_type="dataset", revision=_REVISION, allow_patterns=patterns))
    return root / _chosen(name, chosen, (file.relative_to(root).as_posix() for file in root.rglob("*.parquet")))


def _chosen(name: str, config: str | None, files: Iterable[str]) -> str:
    """Configs often overlap, so they are never read together."""
    configs = sorted({file.partition("/")[0] for file in files if file.endswith(".parquet")})
    wanted = config or (configs[0] if len(configs) == 1 else "default")
    if wanted not in configs:
        problem = f"has no config named {config}, only" if config else "has the configs"
        raise DataError(f"{name} {problem} {listed(configs)}. Name one as OWNER/NAME:CONFIG.")
    return wanted
