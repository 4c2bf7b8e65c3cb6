"""The files that --output and --removed name: which may be replaced, and how they and the index change together.

Beside each lies a hidden record of what was written there, and by which command. The output's rename is the one step
that decides between the old result and the new. All else is made ready before it, so that after a kill the next run
can complete what follows it.
"""

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from data_utils.common.output_files import beside, publish, staged, staging
from data_utils.errors import DataError, safe_line
from data_utils.readers.artifacts import REMOVAL_LOG, starts_like
from data_utils.readers.streams import COMPRESSION_SUFFIXES, file_stamp, format_suffix
from data_utils.sources.base import file_hash, hash_of

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_TEXT_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
TABLE_FORMATS = (".parquet", ".pq", ".arrow")


def check_format(path: Path) -> None:
    """Refuses a name that asks for no format that can be written."""
    is_compressed = path.suffix.lower() in COMPRESSION_SUFFIXES
    known = _TEXT_FORMATS if is_compressed else _TEXT_FORMATS + TABLE_FORMATS
    if format_suffix(path) not in known or (is_compressed and path.suffix.lower() not in (".gz", ".zst")):
        raise DataError(
            f"--output {path} must end in .jsonl, .json, .csv, .tsv or .txt, which .gz or .zst may follow, "
            "or in .parquet or .arrow."
        )


class Written(NamedTuple):
    """What a record says of a file."""

    sha256: str
    command: list[str]  # hashes of the inputs' and the output's names: as seen from the file, and in full
    content: str  # a hash of the inputs' rows
    indexed: bool


class Reading(NamedTuple):
    """What is known of a run once its inputs have been read."""

    content: str
    indexed: bool
    is_repeat: bool


class Target:
    """`names` are those of the command's inputs and output, with paths in full."""

    def __init__(self, flag: str, path: Path, names: Sequence[str], overwrite: bool) -> None:
        if path.exists() and not path.is_file():
            raise DataError(f"{flag} {path} is not a regular file. Name one.")
        self.flag = flag
        self.path = path
        self._overwrite = overwrite
        relative = [os.path.relpath(name, path.parent) if Path(name).is_absolute() else name for name in names]
        self._command = [hash_of(relative), hash_of(list(names))]
        self._hashes: dict[tuple[int, ...] | None, str] = {}

    def sha256(self) -> str | None:
        """None where there is nothing to lose: no file, or an empty one."""
        return self._hash(self.path) if self.path.is_file() and self.path.stat().st_size else None

    def staged_sha256(self) -> str:
        return self._hash(staged(self.path))

    def _hash(self, path: Path) -> str:
        if (version := file_stamp(path)) not in self._hashes:
            self._hashes[version] = file_hash(path)
        return self._hashes[version]

    def _written(self) -> Written | None:
        """None unless the file is as a run left it."""
        versions = _versions(self.path)
        now = self._hash(self.path) if versions and self.path.is_file() else None
        return next((written for written in versions if written.sha256 == now), None)

    def is_from_this_command(self) -> bool:
        written = self._written()
        return written is not None and any(name in written.command for name in self._command)

    def _may_replace(self, reading: Reading) -> bool:
        if self._overwrite or self.sha256() is None:
            return True
        if not (self.is_from_this_command() and (written := self._written())):
            return False
        # An index keeps the old rows out of any later output, so they may be nowhere else.
        return not written.indexed or reading.is_repeat or written.content == reading.content

    def check_at_start(self) -> None:
        if self._overwrite or self.sha256() is None or self._written():
            return
        if _versions(self.path):
            raise self._refusal("has changed since it was written")
        if self.flag == "--removed" and not starts_like(self.path, REMOVAL_LOG):
            raise self._refusal()
        logger.info(
            "%s exists. Unless the result has the very same bytes, that needs --overwrite.", safe_line(str(self.path))
        )

    def check_after_reading(self, reading: Reading) -> None:
        if not self._may_replace(reading) and (written := self._written()) and written.content != reading.content:
            raise self._refusal("holds the result of other inputs")

    def check_staged(self, reading: Reading) -> None:
        """A file may have appeared or changed meanwhile. One with the same bytes loses nothing."""
        if not self._may_replace(reading) and self.sha256() != self.staged_sha256():
            raise self._refusal()

    def _refusal(self, why: str = "exists, and is not known as this command's earlier result") -> DataError:
        return DataError(f"{self.flag} {self.path} {why}. Name another file, or pass --overwrite to replace it.")

    def announce(self, reading: Reading, log: "Target | None" = None) -> None:
        """Records the staged file beside the present one: after a kill, either may be found."""
        new = Written(self.staged_sha256(), self._command, reading.content, reading.indexed)
        record: dict[str, Any] = {"versions": [each._asdict() for each in (self._written(), new) if each]}
        if log:
            place = os.path.relpath(log.path, self.path.parent)
            record["log"] = {"path": place, "old": log.sha256(), "new": log.staged_sha256()}
        _write_record(self.path, record, like=staged(self.path))

    def publish(self) -> None:
        """The rename changes the file's stamp, but not its hash."""
        known = self.staged_sha256()
        publish(self.path)
        self._hashes[file_stamp(self.path)] = known

    def settle(self) -> None:
        """Completes or undoes a change that `announce` began. The output is settled before its log."""
        record = _record(self.path)
        versions = _versions(self.path)
        if versions and self.path.is_file() and self._hash(self.path) == versions[-1].sha256:
            if "log" in record:
                _complete_log(self.path.parent, record["log"])
            if "log" in record or len(versions) > 1:
                _write_record(self.path, {"versions": [versions[-1]._asdict()]}, like=self.path)
        staged(self.path).unlink(missing_ok=True)


def _complete_log(folder: Path, change: dict[str, Any]) -> None:
    path = folder / change["path"]
    if staged(path).is_file() and file_hash(staged(path)) == change["new"]:
        present = file_hash(path) if path.is_file() and path.stat().st_size else None
        if present in (None, change["old"]):
            publish(path)


def _record(path: Path) -> dict[str, Any]:
    """One that cannot be read vouches for nothing."""
    try:
        record = json.loads(beside(path, "dedup.json").read_bytes())
        return record if record["format_version"] == FORMAT_VERSION else {}
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return {}


def _versions(path: Path) -> list[Written]:
    try:
        return [Written(*(each[name] for name in Written._fields)) for each in _record(path)["versions"]]
    except (KeyError, TypeError):
        return []


def _write_record(path: Path, record: dict[str, Any], like: Path) -> None:
    target = beside(path, "dedup.json")
    with staging(target, [like]) as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION, **record}).encode())
    publish(target)
