"""Writes the training rows that most conflict with the rest, for the user to look at again."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data_utils.errors import by_its_ends, harmless
from data_utils.phases.phase_dataset import IGNORED_LABEL, PhaseDataset
from data_utils.tokenization.answer_finder import AnswerFinder
from data_utils.tokenization.chat_format import ChatFormat
from training.folders.layout import SUSPECTS, final_path
from training.folders.run_folder import RunFolder

logger = logging.getLogger(__name__)

_MOST_LINES = 100_000
_MOST_EXCERPTS = 1000
_SHOWN_AT_EACH_END = 150
_SHOWN_OF_A_PROMPT = 300


def write_suspects(
    folder: RunFolder,
    train: PhaseDataset,
    chat_format: ChatFormat,
    conflict: NDArray[np.float32],
    deferred: NDArray[np.bool_],
) -> None:
    """`conflict` is [rows], and NaN for a row that was never scored. `deferred` is [rows].

    A record that gave several rows, or that a blend repeats, stands once, as its most suspect row.
    """
    records = train.records()
    scored = np.flatnonzero(np.isfinite(conflict))
    ranked = scored[np.argsort(-conflict[scored], kind="stable")]
    firsts = np.unique(records[ranked], return_index=True)[1]
    listed = ranked[np.sort(firsts)[:_MOST_LINES]]
    was_deferred = np.isin(records[listed], records[deferred])
    finder = AnswerFinder(chat_format)

    def lines() -> Iterator[dict[str, Any]]:
        for rank, (index, origin) in enumerate(zip(listed.tolist(), train.origins(listed), strict=True)):
            line = {"source": origin.source, "row": origin.row, "score": float(f"{conflict[index]:.6g}")}
            line["deferred"] = bool(was_deferred[rank])
            line |= {name: value for name, value in origin._asdict().items() if value is not None}
            if rank < _MOST_EXCERPTS:
                # Under a key of its own, so that the file is never read as rows to train on.
                texts = _excerpts(train[index], finder, chat_format)
                line["excerpts"] = {name: harmless(text) for name, text in texts.items()}
            yield line

    folder.record_lines(SUSPECTS, lines())
    path = final_path(str(folder.path / SUSPECTS), str(folder.path))
    logger.info("  %s ranks %s rows, the most suspect first", path, f"{len(listed):,}")


def _excerpts(row: dict[str, Any], finder: AnswerFinder, chat_format: ChatFormat) -> dict[str, str]:
    """From the row's tokens, so that they show what was trained on and no source is read again."""
    if "label" in row:
        prompt = row["prompt"]
        answers = {"desirable" if row["label"] else "undesirable": row["answer"]}
    elif "chosen" in row:
        prompt = row["chosen"][: row["prompt_length"]]
        answers = {side: row[side][len(prompt) :] for side in ("chosen", "rejected")}
    else:
        ids = row["input_ids"]
        is_trained = (row["labels"] != IGNORED_LABEL).numpy()
        start = np.flatnonzero(is_trained[1:] & ~is_trained[:-1]).max(initial=0) + 1  # of the last answer
        if start == 1:  # plain text, or --train_on all
            return {"text": by_its_ends(chat_format.decode(ids.tolist()).strip(), _SHOWN_AT_EACH_END)}
        prompt = ids[:start]
        answers = {"answer": ids[start:]}
    asked = finder.prompt(prompt.tolist())
    shown = {name: by_its_ends(finder.answer(ids.tolist()), _SHOWN_AT_EACH_END) for name, ids in answers.items()}
    return {"prompt": "..." * (len(asked) > _SHOWN_OF_A_PROMPT) + asked[-_SHOWN_OF_A_PROMPT:], **shown}
