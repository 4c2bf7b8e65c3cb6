"""From loaders to one phase's cached train and eval sets."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from data_utils import cache
from data_utils.chat_format import ChatFormat
from data_utils.conversation import Example
from data_utils.encoding import PhaseEncoder
from data_utils.errors import DataError
from data_utils.phase_dataset import PhaseDataset, PhaseReport, write_rows
from data_utils.raw_datasets import PromptRawDataset
from data_utils.selection import PhaseSelection
from data_utils.sources import get_raw_dataset
from data_utils.splits import Phase, parse_split

Source = str | os.PathLike[str] | PromptRawDataset

_ROWS_PER_BATCH = 1000
# Raise this when the same input would give other rows, so that no older cache is taken for a hit.
_ENCODING_REVISION = 1


def create_prompt_dataset(
    local_rank: int,
    data_path: Source | Sequence[Source],
    data_split: str,
    output_path: str | os.PathLike[str] | None,
    train_phase: int,
    seed: int,
    tokenizer: Any,
    max_seq_len: int,
    end_of_conversation_token: str | None = None,
    sft_only_data_path: Source | Sequence[Source] = (),
    reload: bool = False,
    *,
    eval_fraction: float = 0.1,
    prompt_format: str = "auto",
    train_on: str = "assistant",
) -> tuple[PhaseDataset, PhaseDataset]:
    """The train and eval sets of phase 1 (SFT), 2 (reward) or 3 (PPO), from the cache or built into it.

    The phases are disjoint by prompt when they are given the same sources, `data_split` and `seed`.
    """
    if train_phase not in list(Phase):
        raise DataError(f"train_phase is 1, 2 or 3, not {train_phase!r}.")
    if not 0 <= eval_fraction < 1:
        raise DataError(f"--eval_fraction must be at least 0 and below 1, not {eval_fraction}.")
    phase, shares = Phase(train_phase), parse_split(data_split)
    root = Path(os.path.expanduser(output_path)) if output_path else cache.default_cache_folder()
    sources = _loaders(data_path, root, seed, local_rank)
    sft_only = _loaders(sft_only_data_path, root, seed, local_rank) if phase is Phase.SFT else []
    chat_format = ChatFormat(tokenizer, prompt_format, end_of_conversation_token)
    encoder = PhaseEncoder(chat_format, phase, max_seq_len, train_on)

    def fingerprints() -> list[list[str]]:
        return [[source._fingerprint() for source in group] for group in (sources, sft_only)]

    identity = {
        "revision": [cache.FORMAT_VERSION, _ENCODING_REVISION],
        "sources": fingerprints(),
        "split": [phase.label, shares, float(eval_fraction), seed],
        "encoding": [chat_format.fingerprint(), max_seq_len, train_on if phase is Phase.SFT else None],
    }

    def build(folder: Path) -> cache.Manifest:
        selection = PhaseSelection(sources, sft_only, shares, phase, eval_fraction, seed)
        sizes = {
            side: write_rows(cache.arrow_file(folder, side), phase, map(encoder.encode, _batched(examples)))
            for side, examples in zip(cache.SIDES, map(selection.examples, cache.SIDES), strict=True)
        }
        if fingerprints() != identity["sources"]:
            raise DataError("The data changed while it was being read. Run again once it stays the same.")
        dropped, cut = dict(selection.dropped + encoder.dropped), dict(encoder.cut)
        return {"identity": identity, "rows_read": selection.rows_read, "dropped": dropped, "cut": cut, **sizes}

    folder = root / f"{phase.label}-{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24]}"
    manifest, built = cache.open_or_build(folder, build, reload)
    report = PhaseReport(manifest["rows_read"], manifest["dropped"], manifest["cut"], was_cached=not built)
    if not manifest["train"]["rows"]:
        raise DataError(f"The {phase.label} phase has no training rows: {_why_empty(report, phase, data_split)}")
    pad_token_id = chat_format.stop_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    train, held_out = (
        PhaseDataset(cache.arrow_file(folder, side), phase, manifest[side], pad_token_id, report)
        for side in cache.SIDES
    )
    return train, held_out


def _loaders(given: Source | Sequence[Source], root: Path, seed: int, local_rank: int) -> list[PromptRawDataset]:
    sources = [given] if isinstance(given, str | os.PathLike | PromptRawDataset) else given
    return [
        source if isinstance(source, PromptRawDataset) else get_raw_dataset(source, str(root), seed, local_rank)
        for source in sources
    ]


def _batched(examples: Iterable[Example]) -> Iterator[list[Example]]:
    remaining = iter(examples)
    while batch := list(islice(remaining, _ROWS_PER_BATCH)):
        yield batch


def _why_empty(report: PhaseReport, phase: Phase, data_split: str) -> str:
    if not report.rows_read:
        return "the data is empty. Check --data_path."
    if parse_split(data_split)[phase - 1] == 0:
        return f"--data_split {data_split} gives it no share. Make share {phase.value} larger than 0."
    if report.dropped:
        reasons = "; ".join(f"{count}: {reason}" for reason, count in report.dropped.items())
        return f"its rows were dropped ({reasons}). Fix the rows, or raise the limit that is named."
    return f"{report.rows_read} rows hold too few distinct prompts for --data_split {data_split}. Add more data."
