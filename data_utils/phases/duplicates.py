"""The dedup pass: has a run's sources judged before their split, and caches the verdicts beside the phases."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from data_utils.common.hub_names import check_encoder_folder
from data_utils.common.key_sets import Keys
from data_utils.dedup.config import DedupRequest
from data_utils.phases import cache
from data_utils.phases.scan import Member

logger = logging.getLogger(__name__)

# Checkpoints hold this. When the same rows would get other verdicts, raise the revision in `cache` instead.
REVISION = 2
_FIGURES = ("rows", "layers", "clusters", "cluster_sizes", "largest_clusters", "diversity")


class Verdicts(NamedTuple):
    """On the rows of one split, in order."""

    keys: Keys  # that place them: near-copies of a prompt have the same
    layers: NDArray[np.uint8]  # which one removed it; 0 for a row that stays
    clusters: NDArray[np.int64]  # the number of the row that stays, among all the run's
    scores: NDArray[np.float32]
    qualities: NDArray[np.int32]
    cuts: dict[int, list[tuple[int, int]]]  # by row, in characters


class Split(NamedTuple):
    member: Member
    held_out: bool


def find_duplicates(members: Sequence[Member], request: DedupRequest, root: str, reload: bool) -> dict[Split, Verdicts]:
    """SFT-only sources get a pass of their own: stages 2 and 3 must reach the same verdicts without them."""
    found: dict[Split, Verdicts] = {}
    keys = np.concatenate([member.scan.split(held_out).keys for member, held_out in _in_order(members)])
    shared = [member for member in members if not member.sft_only]
    for group in filter(None, [shared] if len(shared) == len(members) else [shared, members]):
        folder = _judged(group, request, root, reload)
        rows = cache.read_columns(folder, "rows")
        cuts = cache.read_columns(folder, "cuts")
        own = slice(0, 0)
        for split in _in_order(group):
            own = slice(own.stop, own.stop + len(split.member.scan.split(split.held_out).keys))
            if split in found:
                continue
            keys[own] = keys[rows["group"][own]]
            keepers = np.where(rows["keeper"][own] < 0, np.arange(own.start, own.stop), rows["keeper"][own])
            ranges: dict[int, list[tuple[int, int]]] = {}
            for row, start, end in zip(*(cuts[name].tolist() for name in ("row", "start", "end")), strict=True):
                if own.start <= row < own.stop:
                    ranges.setdefault(row - own.start, []).append((start, end))
            layers, scores, qualities = (rows[name][own] for name in ("layer", "score", "quality"))
            found[split] = Verdicts(keys[own], layers, keepers, scores, qualities, ranges)
    return found


def duplicate_figures(phase_cache: Path) -> dict[str, Any] | None:
    """On all the sources of a phase. None without deduplication, or once its cache has been removed."""
    try:
        identity = json.loads((phase_cache / "manifest.json").read_bytes())["identity"]
        folder = cache.folder_for(phase_cache.parent, "dedup", [REVISION, identity["dedup"][1], identity["sources"]])
        manifest = json.loads((folder / "manifest.json").read_bytes())
        figures = {name: manifest[name] for name in _FIGURES}
    except (OSError, ValueError, KeyError):
        return None
    for layer in figures["layers"].values():
        del layer["seconds"]  # they are those of whichever run built the cache
    return figures


def _in_order(members: Sequence[Member]) -> list[Split]:
    """An earlier row is the one that stays: evaluation before training, and SFT-only sources last."""
    return [
        Split(member, held_out)
        for sft_only in (False, True)
        for held_out in (True, False)
        for member in members
        if member.sft_only == sft_only
    ]


def _judged(members: Sequence[Member], request: DedupRequest, root: str, reload: bool) -> Path:
    """The cache that holds the verdicts on these sources."""

    def build(folder: Path) -> cache.Manifest:
        check_encoder_folder(request.encoder, "--dedup_encoder")
        from data_utils.dedup.for_training import judge_splits  # numba takes a while to import

        splits = [(member.source, held_out) for member, held_out in _in_order(members)]
        judgement = judge_splits(splits, request, f"{folder}/work")
        cache.write_columns(folder, "rows", judgement.rows)
        cache.write_columns(folder, "cuts", judgement.cuts)
        for member in members:
            member.check_unchanged()
        return {"sources": [{"name": member.source.name} for member in members], **judgement.figures}

    sources = [[member.fingerprint, member.sft_only] for member in members]
    folder = cache.folder_for(root, "dedup", [REVISION, request, sources])
    manifest, _ = cache.open_or_build(folder, build, reload)
    counts = ", ".join(f"{layer} {figures['removed']:,}" for layer, figures in manifest["layers"].items())
    logger.info("Duplicates among %s rows, by layer: %s", f"{manifest['rows']:,}", counts)
    for note in manifest["notes"]:
        logger.info("  %s", note)
    if manifest["conflicts"]:
        logger.warning("%s pairs come again with their sides flipped. d3rlhf dedup lists them.", manifest["conflicts"])
    return folder
