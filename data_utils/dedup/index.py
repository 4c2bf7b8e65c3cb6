"""A stored index: the hashes and keys of earlier runs, and a manifest that is replaced in one step."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

from data_utils.common.permissions import make_private
from data_utils.dedup import store
from data_utils.dedup.config import Rules
from data_utils.dedup.filter.targets import Target
from data_utils.dedup.kernels.codes import BAD
from data_utils.dedup.kernels.hashing import Array, joined
from data_utils.dedup.match.buckets import key_file
from data_utils.dedup.signature import Job, Shard, ShardSet, Statistics, VectorFile
from data_utils.errors import DataError, listed, safe_line, summary_of
from data_utils.sources.base import file_hash, hash_of

logger = logging.getLogger(__name__)

_NEXT_MANIFEST = ".manifest.next"  # it takes over once the output that it stands for is in place
_FLAGS = {"preset": "--preset", "terms": "--domain_terms", "encoder": "encoder for the sentence layer"}
_STORED_METHODS = ("attention",)  # they change the vectors that an index holds


class _Likeness(IntEnum):
    """What an earlier run's output has in common with this run's."""

    NONE = 0
    NAME = 1  # as the user gave it
    PLACE = 2
    BYTES = 3


class Index:
    def __init__(self, url: str, preset: str, rules: Rules) -> None:
        self._url = url
        self._settings: dict[str, Any] = {
            "preset": preset,
            "terms": (rules.terms and hash_of(rules.terms)) or None,
            "encoder": rules.encoder if "sentence" in rules.layers else None,
            "methods": {method: rules.encoder for method in _STORED_METHODS if method in rules.methods},
        }
        self._folder = store.local_path(url)
        self.settle()
        self._manifest = self._read_manifest()
        if self._folder:
            for name in filter(store.is_index_file, store.names_in(url)):
                make_private(self._folder / name)  # earlier releases left them as the umask had them
        self.runs: list[dict[str, Any]] = self._manifest["runs"]
        self._rewound: list[dict[str, Any]] = []
        self._own: dict[str, Any] = {}
        self._next: list[dict[str, Any]] | None = None  # the runs of the staged manifest

    def _read_manifest(self) -> dict[str, Any]:
        if not store.exists(f"{self._url}/{store.MANIFEST}"):
            if any(not name.startswith((".", "run-")) for name in store.names_in(self._url)):
                raise DataError(f"--index {self._url} holds other files and no index. Name a new or empty folder.")
            return {"format_version": store.FORMAT_VERSION, "settings": self._settings, "runs": []}
        try:
            manifest = json.loads(store.read_bytes(f"{self._url}/{store.MANIFEST}"))
            if manifest["format_version"] != store.FORMAT_VERSION:
                raise DataError(
                    f"The index {self._url} has format {manifest['format_version']}, and this release reads "
                    f"{store.FORMAT_VERSION}. Upgrade d3-rlhf."
                )
            for name, flag in _FLAGS.items():
                if (theirs := manifest["settings"][name]) != self._settings[name]:
                    was = "" if name == "terms" and theirs else f" ({theirs or 'none'})"
                    raise DataError(
                        f"The index {self._url} was made with another {flag}{was}. Use that, or a new index."
                    )
            self._check_methods(dict(manifest["settings"].get("methods", {})))
            for run in manifest["runs"]:
                for name, size in run["files"].items():
                    if store.size_of(self._file(run, name)) != size:
                        raise ValueError(f"{run['folder']}/{name} is missing, or has another size than was written")
        except DataError:
            raise
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise DataError(
                f"The index {self._url} is damaged ({summary_of(error)}). Restore it, or make it anew."
            ) from None
        return manifest

    def _check_methods(self, theirs: dict[str, str]) -> None:
        """Each method is recorded with the encoder that it drew on."""
        for method in _STORED_METHODS:
            if theirs.get(method) != self._settings["methods"].get(method):
                was = f"with --methods {method}, from {theirs[method]}" if method in theirs else f"without {method}"
                raise DataError(f"The index {self._url} was made {was}. Do the same, or use a new index.")

    def begin(self, inputs: Sequence[Shard], output: Target, given: str, overwrite: bool) -> bool:
        """If this very run is in the index, leaves it and the later ones out: it would be a duplicate of itself.

        `given` is the output's name as the user wrote it.
        """
        names = [shard.name for shard in inputs]
        self._own = {
            "identity": hash_of([names, str(output.path)]),
            "output": hash_of(str(output.path)),
            "content": hash_of(names),
            "output_names": [hash_of(self._seen_from_here(output.path)), hash_of(os.path.normpath(given))],
        }
        likeness = [self._likeness_of_output(run, output) for run in self.runs]
        repeats = [at for at, run in enumerate(self.runs) if likeness[at] and self._has_inputs(run, inputs)]
        number = max(repeats, key=likeness.__getitem__, default=None)
        holder = max(reversed(range(len(self.runs))), key=likeness.__getitem__, default=None)
        is_own = number is not None and (number == holder or likeness[number] is _Likeness.BYTES)
        if holder is not None and likeness[holder] >= _Likeness.PLACE and output.sha256() and not is_own:
            self._object_to_replacing(self.runs[holder], output.path, overwrite)
        if number is not None:
            self._rewound = self.runs[number:]
            self.runs = self.runs[:number]
        return number is not None

    def _seen_from_here(self, path: Path) -> str:
        """A name that stays the same when a project's folder moves, with the index in it."""
        return os.path.relpath(path, self._folder) if self._folder else str(path)

    def _likeness_of_output(self, run: dict[str, Any], output: Target) -> _Likeness:
        place, name = run.get("output_names", (None, None))
        own_place, own_name = self._own["output_names"]
        if output.sha256() and run.get("output_sha256") == output.sha256():
            return _Likeness.BYTES
        if run["output"] == self._own["output"] or place == own_place:
            return _Likeness.PLACE
        # The first release kept only a hash of the full path. After a move, any name may be that run's.
        return _Likeness.NAME if name in (own_name, None) else _Likeness.NONE

    def _has_inputs(self, run: dict[str, Any], inputs: Sequence[Shard]) -> bool:
        if run["identity"] == self._own["identity"] or run.get("content") == self._own["content"]:
            return True
        ours = ShardSet(inputs)
        # A shard's name is of no use if the run did not keep it, or if a bad row's message has put a path into it.
        if run["rows"] != ours.rows or ("content" in run and BAD not in ours.column("kinds", np.uint8)):
            return False
        theirs = ShardSet(self._shards_of(run))
        return np.array_equal(ours.column("contents", np.uint64), theirs.column("contents", np.uint64))

    def _object_to_replacing(self, run: dict[str, Any], output: Path, overwrite: bool) -> None:
        holds = safe_line(f"--output {output} holds the rows of an earlier run, on {run['inputs']}.")
        if not overwrite:
            raise DataError(
                f"{holds} The index would keep them out of this one, so replacing the file would lose them. "
                "Name another --output, or move that file."
            )
        logger.warning("%s --overwrite replaces it, and the index keeps those rows out of the new one.", holds)

    def check_repeat(self, kept: Array, are_duplicates: Array) -> None:
        """Later runs rely on the rows that this one kept. One without forms may now judge its duplicates otherwise."""
        if not self._rewound[1:]:
            return
        changed = self._kept_in(self._rewound[0]) != kept
        if (changed if self._has_forms(self._rewound[0]) else changed & ~kept & ~are_duplicates).any():
            raise DataError(
                f"The index {self._url} has this run with other rows kept, and later runs were checked against those. "
                "Give the flags that it had then, or make the index anew."
            )

    def _has(self, kept: Array) -> bool:
        return any(self._has_forms(run) and np.array_equal(self._kept_in(run), kept) for run in self._rewound[:1])

    def _has_forms(self, run: dict[str, Any]) -> bool:
        return "forms" in self._shards_of(run)[0].open()

    def notes(self) -> list[str]:
        """On the runs that are checked against."""
        if not (older := [run["inputs"] for run in self.runs if not self._has_forms(run)]):
            return []
        return [
            f"the index has no case, indentation or other columns for {listed(older, 3)}, so no row that depends on "
            "them goes for those. Repeating such a run adds them"
        ]

    def _kept_in(self, run: dict[str, Any]) -> Array:
        return store.ArrayFile(self._file(run, "kept"))["kept"].astype(bool)

    def _file(self, run: dict[str, Any], name: object) -> str:
        return f"{self._url}/{run['folder']}/{name}"

    def shards(self) -> list[Shard]:
        return [shard for run in self.runs for shard in self._shards_of(run)]

    def _shards_of(self, run: dict[str, Any]) -> list[Shard]:
        return [
            Shard(self._file(run, number), entry["rows"], None, tuple(entry["tables"]))
            for number, entry in enumerate(run["shards"])
        ]

    def kept(self) -> Array:
        return joined(map(self._kept_in, self.runs), bool)

    def statistics(self) -> Statistics | None:
        return Statistics(self._file(self.runs[0], "statistics"), self.runs[0]["rows"]) if self.runs else None

    def vector_files(self) -> list[VectorFile]:
        """Shards are counted from the index's first."""
        entries = [(run, entry) for run in self.runs for entry in run["shards"]]
        return [
            (number, self._file(run, name)) for number, (run, entry) in enumerate(entries) for name in entry["vectors"]
        ]

    def stage(self, job: Job, kept: Array, vectors: Sequence[VectorFile], name: str, output: Target) -> None:
        """Stores all but the manifest's last step. A repeat that keeps other rows takes its run's place."""
        kept = kept[job.first_input :]
        if not len(kept):
            return
        self._own["output_sha256"] = output.staged_sha256()
        if self._has(kept):
            runs = [*self.runs, self._rewound[0] | self._own, *self._rewound[1:]]
        else:
            runs = [*self.runs, self._store_run(job, kept, vectors, name), *self._rewound[1:]]
        if runs == self._manifest["runs"]:
            return
        if self._read_manifest()["runs"] != self._manifest["runs"]:
            raise DataError(
                f"Another run added to the index {self._url} meanwhile. Run again, to check against it too."
            )
        change = {
            "follows": hash_of(self._manifest["runs"]),
            "output": self._seen_from_here(output.path),
            "sha256": output.staged_sha256(),
        }
        manifest = self._manifest | {"runs": runs, "last_change": change}
        store.write_bytes(f"{self._url}/{_NEXT_MANIFEST}", json.dumps(manifest).encode())
        self._next = runs

    def _store_run(self, job: Job, kept: Array, vectors: Sequence[VectorFile], name: str) -> dict[str, Any]:
        digest = hashlib.sha256(self._own["identity"].encode() + kept.tobytes() + b"forms").hexdigest()
        run: dict[str, Any] = {"folder": f"run-{len(self.runs)}-{digest[:12]}", "inputs": name, **self._own}
        run |= {"rows": job.shards.rows - job.first_input, "shards": []}
        copies = {} if self.runs else {"statistics": job.statistics.url}
        for number, (shard, rows) in enumerate(job.shards):
            if rows.start >= job.first_input and shard.block:
                own = len(run["shards"])
                keys = {table: key_file(job, number, table) for table in job.key_tables}
                tables = [table for table, url in keys.items() if store.exists(url)]
                files = {f"{own}.{url.rpartition('/')[2]}": url for of, url in vectors if of == number}
                copies |= {str(own): shard.url} | files | {f"{own}.{table}": keys[table] for table in tables}
                run["shards"].append({"rows": shard.rows, "tables": tables, "vectors": list(files)})
        store.remove(f"{self._url}/{run['folder']}")  # what a killed run has left of it
        tasks = [(source, self._file(run, target)) for target, source in copies.items()]
        run["files"] = dict(zip(copies, job.runner.map(store.copy, tasks, "storing the index"), strict=True))
        store.write_arrays(self._file(run, "kept"), {"kept": kept.astype(np.uint8)})
        return run

    def commit(self) -> None:
        """Follows the output's rename at once."""
        if self._next is not None:
            self._take_over(self._manifest["runs"], self._next)

    def settle(self) -> None:
        """After a run that was cut off: its manifest takes over if its output is in place, and goes if not."""
        waiting = f"{self._url}/{_NEXT_MANIFEST}"
        if not store.exists(waiting):
            return
        runs = self._read_manifest()["runs"]
        content = store.read_bytes(waiting)
        try:
            manifest = json.loads(content)
            change = manifest["last_change"]
            output = Path(os.path.normpath((self._folder or Path()) / change["output"]))
            is_due = change["follows"] == hash_of(runs) and output.is_file() and file_hash(output) == change["sha256"]
        except (ValueError, KeyError, TypeError):  # a remote file may be cut short
            is_due = False
        if is_due:
            self._take_over(runs, manifest["runs"])
        else:
            store.remove(waiting)

    def _take_over(self, old: list[dict[str, Any]], new: list[dict[str, Any]]) -> None:
        store.move(f"{self._url}/{_NEXT_MANIFEST}", f"{self._url}/{store.MANIFEST}")
        for replaced in {run["folder"] for run in old} - {run["folder"] for run in new}:
            store.remove(f"{self._url}/{replaced}")
