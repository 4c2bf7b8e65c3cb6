"""Says what a phase will train on."""

import logging
from itertools import groupby, islice
from typing import Any

import numpy as np

from data_utils.batching import shared_prefix_length
from data_utils.errors import by_its_ends, listed, printable
from data_utils.phases.cache import BAD_ROWS
from data_utils.phases.duplicates import duplicate_figures
from data_utils.phases.phase_dataset import IGNORED_LABEL, PhaseDataset, PhaseReport
from data_utils.phases.selection import BAD_ROW
from data_utils.phases.splits import Phase
from data_utils.phases.target_rows import TargetRows

logger = logging.getLogger(__name__)

_LISTED_BAD_ROWS = 10
_SHOWN_AT_EACH_END = 150
_TOKENS_AT_EACH_END = 24
_BOUNDARY = "\u2502"
_BRACKETS = ("\u27e6", "\u27e7")
_COLOUR = ("\x1b[1;32m", "\x1b[0m")


def figures(train: PhaseDataset, held_out: PhaseDataset) -> dict[str, Any]:
    """A phase's `data` in a summary, and in what `prepare --json` prints."""
    report = train.report
    kept = sum(source["train"] + source["eval"] for source in report.sources)
    duplicates = duplicate_figures(report.folder)
    return {
        "train": len(train),
        "eval": len(held_out),
        "tokens": train.tokens,
        "data_split": report.split.data_split if report.elsewhere else train.phase.sole_split,
        "left_to_other_stages": report.elsewhere,
        "cache": "hit" if report.was_cached else "built",
        "dropped": report.dropped,
        "cut": report.cut,
        "max_length": report.max_length,
        "truncated_share": report.cut_rows / max(kept, 1),
        "lengths": report.lengths,
        "uncut_lengths": report.uncut_lengths,
        "overlap": report.overlap,
        "sources": report.sources,
        **({"dedup": duplicates} if duplicates else {}),
    }


def log_sources(report: PhaseReport) -> None:
    """How each source was read, and the first bad rows."""
    for source in report.sources:
        if source["notes"] or len(report.sources) > 1:
            notes = [f"{source['rows_read']:,} rows", *source["notes"]]
            logger.info("%s: %s", printable(source["name"]), "; ".join(notes))
    if count := report.dropped.get(BAD_ROW):
        logger.warning("%s bad rows are skipped. %s lists them all.", f"{count:,}", report.folder / BAD_ROWS)
        for row in islice(report.bad_rows(), _LISTED_BAD_ROWS):
            logger.info("  %s", printable(row))


def log_phase(train: PhaseDataset, held_out: PhaseDataset, command: str) -> None:
    """The phase's rows, and what was left to others, dropped or truncated."""
    report = train.report
    phase = train.phase
    logger.info(
        f"{command}: {len(train):,} training rows ({train.tokens:,} tokens) and {len(held_out):,} held out, "
        f"of {report.rows_read:,} read; cache {'hit' if report.was_cached else 'built'}"
    )
    if report.elsewhere:
        logger.info(
            f"  {report.elsewhere:,} rows are left to other stages by the split {report.split.data_split}; "
            f"--data_split {phase.sole_split} gives this one all"
        )
    for source in report.sources if len(report.sources) > 1 and len(train) else ():
        rows = source.get("blended", source["train"])
        repeats = f" ({source['train']:,} rows, {rows / source['train']:.2f} times)" if rows > source["train"] else ""
        logger.info("  %s", f"{rows / len(train):.1%} from {printable(source['name'])}{repeats}")
    _log_losses("  ", report.dropped, report.cut)
    if report.cut_rows:
        logger.info(f"  {report.cut_rows:,} rows lost tokens to the limit of {report.max_length:,}")


def log_target(target: TargetRows) -> None:
    """The rows that steer the order."""
    count = len(target.rows)
    rows = f"{count:,} rows" if count == target.available else f"a sample of {count:,} of the {target.available:,} rows"
    logger.info("  target: %s of %s", rows, printable(target.name))
    _log_losses("    ", target.dropped, target.cut)


def _log_losses(indent: str, dropped: dict[str, int], cut: dict[str, int]) -> None:
    for action, reasons in (("dropped", dropped), ("cut", cut)):
        for reason, count in reasons.items():
            logger.info("%s%s %s: %s", indent, action, f"{count:,}", printable(reason))


def log_details(train: PhaseDataset, held_out: PhaseDataset) -> None:
    """The rows' lengths, and the overlap of the two sides."""
    counts = figures(train, held_out)
    overlap = train.report.overlap
    lengths, uncut = (
        ", ".join(f"{name} {value:,}" for name, value in counts[key].items()) for key in ("lengths", "uncut_lengths")
    )
    logger.info("  tokens per row: %s%s", lengths, "" if lengths == uncut else f" (before cutting: {uncut})")
    logger.info("  truncated: %.1f%% of the rows", 100 * counts["truncated_share"])
    logger.info(
        f"  overlap with training rows: of {len(held_out):,} held out, {overlap['same_tokens']:,} have the same tokens "
        f"and {overlap['same_opening']:,} the same opening question"
    )


def log_rows(train: PhaseDataset, tokenizer: Any, count: int, colour: bool) -> None:
    """Rows from evenly spread places, so that a blend shows more than its first source."""
    marks = _COLOUR if colour else _BRACKETS

    def show(label: str, ids: list[int], trained: list[bool]) -> None:
        text = ""
        start = 0
        for is_trained, run in groupby(trained):
            end = start + len(list(run))
            # Decoded with what comes before it, since a tokenizer may drop the space that starts a text.
            before, through = (tokenizer.decode(ids[:stop]) for stop in (start, end))
            piece = through[len(before) :] if through.startswith(before) else tokenizer.decode(ids[start:end])
            piece = printable(by_its_ends(piece, _SHOWN_AT_EACH_END))
            text += piece.join(marks) if is_trained else piece
            start = end
        logger.info("  %s: %s", label, text)
        logger.info("    %s", _token_by_token(ids, tokenizer))

    for index in np.linspace(0, len(train) - 1, min(count, len(train)), dtype=int).tolist():
        row = train[index]
        if train.phase is Phase.SFT:
            sequences = [*reversed(row.get("branches", ())), row]
            for number, each in enumerate(sequences, start=1):
                label = f"row {index + 1}" + (f", sequence {number} of {len(sequences)}" if sequences[1:] else "")
                show(label, each["input_ids"].tolist(), (each["labels"] != IGNORED_LABEL).tolist())
        elif train.phase is Phase.REWARD:
            shared = shared_prefix_length([row["chosen"], row["rejected"]])
            for side in ("chosen", "rejected"):
                show(f"row {index + 1} {side}", row[side].tolist(), [at >= shared for at in range(len(row[side]))])
        else:
            show(f"row {index + 1}", row["prompt"].tolist(), [False] * len(row["prompt"]))
            if row["columns"]:
                logger.info("    with the columns %s", listed(row["columns"]))


def _token_by_token(ids: list[int], tokenizer: Any) -> str:
    """Decoded as a whole, a special token and its spelled-out name look the same."""
    added = tokenizer.added_tokens_decoder
    shown = _TOKENS_AT_EACH_END
    runs = [ids] if len(ids) <= 3 * shown else [ids[:shown], ids[-shown:]]
    texts = (_BOUNDARY.join(printable(tokenizer.decode([token])) for token in run) for run in runs)
    special = sum(token in added and bool(added[token].content.strip()) for token in ids)
    return f"{len(ids):,} tokens, {special:,} of them special: {' ... '.join(texts)}"


def legend(colour: bool) -> str:
    """What the marks of `log_rows` mean."""
    marked = "Marked".join(_COLOUR if colour else _BRACKETS)
    return f"{marked} below: the tokens in the SFT loss, and where a pair's answers differ. PPO samples its own."
