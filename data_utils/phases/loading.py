"""From a corpus to one phase's train and eval sets, by way of the cache."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from data_utils.common.key_sets import NO_KEYS, Keys, among
from data_utils.errors import DataError
from data_utils.phases import cache, duplicates
from data_utils.phases.blending import blended_counts, blended_order
from data_utils.phases.building import build_phase
from data_utils.phases.corpus import Corpus
from data_utils.phases.phase_dataset import HELD_OUT_OPENINGS, PhaseDataset, PhaseReport
from data_utils.phases.selection import BAD_ROW, PhaseSelection
from data_utils.phases.splits import Phase, SplitPlan
from data_utils.sources.base import hash_of
from data_utils.tokenization.chat_format import ChatFormat
from data_utils.tokenization.truncation import (
    TRAIN_ON,
    LanguageModelingTokenizer,
    PreferenceTokenizer,
    PromptTokenizer,
    RowTokenizer,
)

# Raise this when the same input would give other rows, so that no older cache is taken for a hit.
_ENCODING_REVISION = 3
# Raise this when a cache gains a file or a figure. It is no part of the fingerprint that checkpoints hold.
_LAYOUT_REVISION = 2
_FIGURES = ("dropped", "cut", "cut_rows", "lengths", "uncut_lengths", "overlap", "answer_tokens", "elsewhere")


@dataclass(frozen=True)
class PhaseRequest:
    phase: Phase
    split: SplitPlan
    eval_fraction: float
    max_length: int
    train_on: str = "assistant"
    keeps_duplicates: bool = False  # for a schedule
    keeps_turns: bool = False  # PPO's prompts as text too, for rewards that read it

    def __post_init__(self) -> None:
        if not 0 <= self.eval_fraction < 1:
            raise DataError(f"--eval_fraction must be at least 0 and below 1, not {self.eval_fraction}.")
        if self.train_on not in TRAIN_ON:
            raise DataError(f"--train_on is one of {', '.join(TRAIN_ON)}, not {self.train_on}.")
        if self.max_length < (least := 1 if self.phase is Phase.PPO else 2):
            raise DataError(f"max_seq_len must be at least {least}, not {self.max_length}.")


class EmptyPhaseError(DataError):
    def __init__(self, report: PhaseReport, phase: Phase) -> None:
        super().__init__(f"The {phase.label} phase has no training rows: {_why_empty(report, phase)}")


def open_phase(
    corpus: Corpus,
    request: PhaseRequest,
    chat_format: ChatFormat,
    reload: bool = False,
    may_be_empty: bool = False,
    seen: Keys = NO_KEYS,
) -> tuple[PhaseDataset, PhaseDataset]:
    """No held-out row has a prompt in `seen`. If none would anyway, the cache is the one that all models share."""
    train, held_out = _open(corpus, request, chat_format, reload, NO_KEYS)
    if among(train.report.hashes(HELD_OUT_OPENINGS), seen).any():
        train, held_out = _open(corpus, request, chat_format, reload, seen)
    if not len(train) and not may_be_empty:
        raise EmptyPhaseError(train.report, request.phase)
    return train, held_out


def fingerprint_of(corpus: Corpus, request: PhaseRequest, chat_format: ChatFormat, seen: Keys = NO_KEYS) -> str:
    """It changes whenever the phase's rows may."""
    return f"{request.phase.label}-{hash_of(_identity(corpus, request, chat_format, seen))[:24]}"


def _identity(corpus: Corpus, request: PhaseRequest, chat_format: ChatFormat, seen: Keys) -> dict[str, object]:
    phase, members = request.phase, corpus.members(request.phase)
    identity: dict[str, object] = {
        "revision": [cache.FORMAT_VERSION, _ENCODING_REVISION],
        "sources": [[member.fingerprint, member.sft_only] for member in members],
        # The list of bad rows names their files, so it must not outlive a renaming.
        "skip_bad_rows": corpus.skip_bad_rows and [member.source.name for member in members],
        "columns": str(corpus.options.columns),
        "split": [phase.label, request.split.shares, float(request.eval_fraction), corpus.options.seed],
        "encoding": [chat_format.fingerprint, request.max_length, request.train_on if phase is Phase.SFT else None],
    }
    if corpus.dedup:
        identity["dedup"] = [duplicates.REVISION, corpus.dedup, request.keeps_duplicates]
    if request.keeps_turns:
        identity["turns"] = True
    if request.split.guards_held_out:
        identity["by_use"] = request.split.by_use
        identity["held_out"] = [hashlib.sha256(seen.tobytes()).hexdigest(), *(each.named_split for each in members)]
    return identity


def _open(
    corpus: Corpus, request: PhaseRequest, chat_format: ChatFormat, reload: bool, seen: Keys
) -> tuple[PhaseDataset, PhaseDataset]:
    phase, members = request.phase, corpus.members(request.phase)
    identity = _identity(corpus, request, chat_format, seen)

    def build(folder: Path) -> cache.Manifest:
        corpus.check_columns()
        selection = PhaseSelection(
            corpus.scans(phase, reload), request.split, phase, request.eval_fraction, request.keeps_duplicates, seen
        )
        encoder = _tokenizer(request, chat_format)
        built = build_phase(folder, members, selection, encoder, phase, chat_format.id_limit, request.keeps_turns)
        for member in members:
            member.check_unchanged()
        return {"identity": identity, **built}

    folder = Path(corpus.options.output_path, f"{phase.label}-{hash_of([identity, _LAYOUT_REVISION])[:24]}")
    manifest, was_built = cache.open_or_build(folder, build, reload)
    # A cache follows the content, so its sources may have had other names when it was built.
    sources = [each | {"name": member.source.name} for each, member in zip(manifest["sources"], members, strict=True)]
    order, rows = None, [source["train"] for source in sources]
    if corpus.weights is not None and any(rows):
        counts = blended_counts(rows, corpus.weights[: len(rows)])
        order = blended_order(rows, counts, corpus.options.seed)
        sources = [source | {"blended": count} for source, count in zip(sources, counts, strict=True)]
    fingerprint = fingerprint_of(corpus, request, chat_format, seen)
    figures = (manifest[name] for name in _FIGURES)
    report = PhaseReport(folder, fingerprint, not was_built, request.split, request.max_length, sources, *figures)
    pad = chat_format.stop_id if chat_format.tokenizer.pad_token_id is None else chat_format.tokenizer.pad_token_id
    return (
        PhaseDataset(cache.arrow_file(folder, "train"), phase, manifest["train"], pad, report, order),
        PhaseDataset(cache.arrow_file(folder, "eval"), phase, manifest["eval"], pad, report),
    )


def _tokenizer(request: PhaseRequest, chat_format: ChatFormat) -> RowTokenizer:
    if request.phase is Phase.SFT:
        return LanguageModelingTokenizer(chat_format, request.max_length, request.train_on)
    if request.phase is Phase.REWARD:
        return PreferenceTokenizer(chat_format, request.max_length)
    return PromptTokenizer(chat_format, request.max_length)


def _why_empty(report: PhaseReport, phase: Phase) -> str:
    data_split = report.split.data_split
    if not report.rows_read:
        return "the data is empty. Check --data_path."
    if report.dropped.get(BAD_ROW) == report.rows_read:
        return f"every row is bad. The first is {next(report.bad_rows())}."
    if report.split.shares[phase - 1] == 0:
        return f"--data_split {data_split} gives it no share. Make share {phase.value} larger than 0."
    if report.dropped:
        reasons = "; ".join(f"{count}: {reason}" for reason, count in report.dropped.items())
        if any("--max_" in reason for reason in report.dropped):
            return f"its rows were dropped ({reasons}). Fix the rows, or raise the limit that is named."
        return f"its rows were dropped ({reasons}). Add data that has what it needs, or see --data_columns."
    return f"{report.rows_read} rows hold too few distinct prompts for --data_split {data_split}. Add more data."
