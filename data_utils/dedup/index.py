"""A stored index: the hashes and keys of earlier runs, and a manifest that is replaced in one step."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from data_utils.dedup import store
from data_utils.dedup.job import Job, Statistics
from data_utils.dedup.kernels.hashing import Array
from data_utils.dedup.key_tables import key_file
from data_utils.dedup.shards import Rules, Shard
from data_utils.errors import DataError, summary_of
from data_utils.sources.base import hash_of

_MANIFEST = "manifest.json"
_FLAGS = {"preset": "--preset", "terms": "--domain_terms", "encoder": "encoder for the sentence layer"}
VectorFile = tuple[int, str]  # the number of a shard, and a file of some of its rows


class Index:
    def __init__(self, url: str, preset: str, rules: Rules) -> None:
        self._url = url
        self._settings = {
            "preset": preset,
            "terms": (rules.terms and hash_of(rules.terms)) or None,
            "encoder": rules.encoder,
        }
        self._manifest = self._read_manifest()
        self.runs: list[dict[str, Any]] = self._manifest["runs"]
        self._rewound: list[dict[str, Any]] = []
        self._own: dict[str, str] = {}

    def _read_manifest(self) -> dict[str, Any]:
        system, path = store.located(self._url)
        if not store.exists(f"{self._url}/{_MANIFEST}"):
            names = (
                [name.rstrip("/").rpartition("/")[2] for name in system.ls(path, detail=False)]
                if system.exists(path)
                else []
            )
            if any(not name.startswith((".", "run-")) for name in names):
                raise DataError(f"--index {self._url} holds other files and no index. Name a new or empty folder.")
            return {"format_version": store.FORMAT_VERSION, "settings": self._settings, "runs": []}
        try:
            manifest = json.loads(store.read_bytes(f"{self._url}/{_MANIFEST}"))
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
            for run in manifest["runs"]:
                for name, size in run["files"].items():
                    if system.size(f"{path}/{run['folder']}/{name}") != size:
                        raise ValueError(f"{run['folder']}/{name} has another size than was written")
        except DataError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DataError(
                f"The index {self._url} is damaged ({summary_of(error)}). Restore it, or make it anew."
            ) from None
        return manifest

    def begin(self, inputs: Sequence[Shard], output: Path) -> bool:
        """If this very run is in the index, leaves it and the later ones out: it would be a duplicate of itself."""
        self._own = {
            "identity": hash_of([[shard.name for shard in inputs], str(output)]),
            "output": hash_of(str(output)),
        }
        writers = [run for run in self.runs if run["output"] == self._own["output"]]
        if writers and writers[-1]["identity"] != self._own["identity"] and output.exists():
            raise DataError(
                f"--output {output} holds the rows of an earlier run, on {writers[-1]['inputs']}. The index would keep "
                "them out of this one, so replacing the file would lose them. Name another --output, or move that file."
            )
        number = next((at for at, run in enumerate(self.runs) if run["identity"] == self._own["identity"]), None)
        if number is not None:
            self.runs, self._rewound = self.runs[:number], self.runs[number:]
        return number is not None

    def check_repeat(self, kept: Array) -> None:
        if self._rewound[1:] and not self._has(kept):
            raise DataError(
                f"The index {self._url} has this run with other rows kept, and later runs were checked against those. "
                "Give the flags that it had then, or make the index anew."
            )

    def _has(self, kept: Array) -> bool:
        return bool(self._rewound) and np.array_equal(self._kept_in(self._rewound[0]), kept)

    def _kept_in(self, run: dict[str, Any]) -> Array:
        return store.ArrayFile(self._file(run, "kept"))["kept"].astype(bool)

    def _file(self, run: dict[str, Any], name: object) -> str:
        return f"{self._url}/{run['folder']}/{name}"

    def shards(self) -> list[Shard]:
        return [
            Shard(self._file(run, number), entry["rows"], None, tuple(entry["tables"]))
            for run in self.runs
            for number, entry in enumerate(run["shards"])
        ]

    def kept(self) -> Array:
        return np.concatenate([np.empty(0, bool), *map(self._kept_in, self.runs)])

    def statistics(self) -> Statistics | None:
        return Statistics(self._file(self.runs[0], "statistics"), self.runs[0]["rows"]) if self.runs else None

    def vector_files(self) -> list[VectorFile]:
        """Shards are counted from the index's first."""
        entries = [(run, entry) for run in self.runs for entry in run["shards"]]
        return [
            (number, self._file(run, name)) for number, (run, entry) in enumerate(entries) for name in entry["vectors"]
        ]

    def add(self, job: Job, kept: Array, vectors: Sequence[VectorFile], name: str) -> None:
        """A repeat that keeps other rows takes the place of the run that it repeats."""
        kept = kept[job.first_input :]
        if self._has(kept) or not len(kept):
            return
        digest = hashlib.sha256(self._own["identity"].encode() + kept.tobytes()).hexdigest()
        run: dict[str, Any] = {"folder": f"run-{len(self.runs)}-{digest[:12]}", "inputs": name, **self._own}
        run |= {"rows": job.shards.rows - job.first_input, "shards": []}
        copies = {} if self.runs else {"statistics": job.statistics.url}
        for number, (shard, rows) in enumerate(job.shards):
            if rows.start >= job.first_input and shard.block:
                own = len(run["shards"])
                tables = [
                    table
                    for table in job.key_tables
                    if table != "quotes" and store.exists(key_file(job, number, table))
                ]
                files = {f"{own}.{url.rpartition('/')[2]}": url for of, url in vectors if of == number}
                copies |= {
                    str(own): shard.url,
                    **files,
                    **{f"{own}.{table}": key_file(job, number, table) for table in tables},
                }
                run["shards"].append({"rows": shard.rows, "tables": tables, "vectors": list(files)})
        tasks = [(source, self._file(run, target)) for target, source in copies.items()]
        run["files"] = dict(zip(copies, job.runner.map(_copy, tasks, "storing the index"), strict=True))
        store.write_arrays(self._file(run, "kept"), {"kept": kept.astype(np.uint8)})
        if self._read_manifest()["runs"] != self._manifest["runs"]:
            raise DataError(
                f"Another run added to the index {self._url} meanwhile. Run again, to check against it too."
            )
        store.write_bytes(f"{self._url}/{_MANIFEST}", json.dumps(self._manifest | {"runs": [*self.runs, run]}).encode())
        for replaced in self._rewound:
            store.remove_folder(f"{self._url}/{replaced['folder']}")


def _copy(source: str, target: str) -> int:
    system, path = store.located(source)
    with system.open(path, "rb") as original, store.writing(target) as copy:
        shutil.copyfileobj(original, copy, 2**22)
        return int(original.tell())
