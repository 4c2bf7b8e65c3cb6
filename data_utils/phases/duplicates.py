"""What deduplication found in a training run's sources, as the split and the phase caches need it."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from data_utils.common.key_sets import Keys
from data_utils.dedup.config import DedupRequest
from data_utils.phases import cache
from data_utils.sources.base import hash_of

if TYPE_CHECKING:
    from data_utils.phases.corpus import Member

logger = logging.getLogger(__name__)

# Raise this when the same rows would get other verdicts, so that no older cache is taken for a hit.
REVISION = 2
_FIGURES = ("rows", "layers", "clusters", "cluster_sizes", "largest_clusters", "diversity")


class Verdicts(NamedTuple):
    """On the samples of one split, in order."""

    keys: Keys  # that place them: near-copies of a prompt have the same
    layers: NDArray[np.uint8]
    clusters: NDArray[np.int64]  # the number of the row that stays, among all the run's
    scores: NDArray[np.float32]
    qualities: NDArray[np.int32]
    cuts: dict[int, list[tuple[int, int]]]  # in characters


Split = tuple["Member", bool]


def in_order(members: Sequence["Member"]) -> list[Split]:
    """An earlier row is the one that stays: evaluation before training, and SFT-only sources last."""
    return [
        (member, held_out)
        for sft_only in (False, True)
        for held_out in (True, False)
        for member in members
        if member.sft_only == sft_only
    ]


def find_duplicates(
    members: Sequence["Member"], request: DedupRequest, root: str, reload: bool
) -> dict[Split, Verdicts]:
    """SFT-only sources get a pass of their own: stages 2 and 3 must reach the same verdicts without them."""
    found: dict[Split, Verdicts] = {}
    keys = np.concatenate([member.scan.split(held_out).keys for member, held_out in in_order(members)])
    shared = [member for member in members if not member.sft_only]
    for group in filter(None, [shared] if len(shared) == len(members) else [shared, members]):
        rows, cuts = _open(group, request, root, reload)
        start = 0
        for split in in_order(group):
            own = slice(start, start := start + len(split[0].scan.split(split[1]).keys))
            if split not in found:
                keys[own] = keys[rows["group"][own]]
                keepers = np.where(rows["keeper"][own] < 0, np.arange(own.start, own.stop), rows["keeper"][own])
                ranges: dict[int, list[tuple[int, int]]] = {}
                for row, low, high in zip(*(cuts[name].tolist() for name in ("row", "start", "end")), strict=True):
                    if own.start <= row < own.stop:
                        ranges.setdefault(row - own.start, []).append((low, high))
                found[split] = Verdicts(
                    keys[own], rows["layer"][own], keepers, rows["score"][own], rows["quality"][own], ranges
                )
    return found


def _open(members: Sequence["Member"], request: DedupRequest, root: str, reload: bool) -> list[dict[str, Any]]:
    def build(folder: Path) -> cache.Manifest:
        from data_utils.dedup.for_training import judge_splits  # numba takes a while to import

        splits = [(member.source, held_out) for member, held_out in in_order(members)]
        judgement = judge_splits(splits, request, f"{folder}/work")
        write_columns(cache.arrow_file(folder, "rows"), judgement.rows)
        write_columns(cache.arrow_file(folder, "cuts"), judgement.cuts)
        for member in members:
            member.check_unchanged()
        return {"sources": [{"name": member.source.name} for member in members], **judgement.figures}

    folder = _folder(Path(root), request, [[member.fingerprint, member.sft_only] for member in members])
    manifest, _ = cache.open_or_build(folder, build, reload)
    counts = ", ".join(f"{layer} {figures['removed']:,}" for layer, figures in manifest["layers"].items())
    logger.info("Duplicates among %s rows, by layer: %s", f"{manifest['rows']:,}", counts)
    for note in manifest["notes"]:
        logger.info("  %s", note)
    if manifest["conflicts"]:
        logger.warning("%s pairs come again with their sides flipped. d3rlhf dedup lists them.", manifest["conflicts"])
    return [read_columns(cache.arrow_file(folder, name)) for name in ("rows", "cuts")]


def _folder(root: Path, request: Sequence[Any], sources: list[list[Any]]) -> Path:
    return root / f"dedup-{hash_of([cache.FORMAT_VERSION, REVISION, request, sources])[:24]}"


def duplicate_figures(phase_cache: Path) -> dict[str, Any] | None:
    """On all the sources of a phase. None without deduplication, or once its cache has been removed."""
    try:
        identity = json.loads((phase_cache / "manifest.json").read_bytes())["identity"]
        folder = _folder(phase_cache.parent, identity["dedup"][1], identity["sources"])
        manifest = json.loads((folder / "manifest.json").read_bytes())
        figures = {name: manifest[name] for name in _FIGURES}
    except (OSError, ValueError, KeyError):
        return None
    for layer in figures["layers"].values():
        del layer["seconds"]  # they are those of whichever run built the cache
    return figures


def write_columns(path: Path, columns: Mapping[str, Any]) -> None:
    table = pa.table(columns)
    with pa.ipc.new_file(str(path), table.schema) as writer:
        writer.write_table(table)


def read_columns(path: Path) -> dict[str, Any]:
    table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
    return {name: table[name].to_numpy() for name in table.column_names}
