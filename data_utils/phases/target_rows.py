"""Tokenises a target's sample as its phase's rows are. It is too small to be worth a cache."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from data_utils.errors import DataError
from data_utils.phases.building import PhaseRequest, pad_id, row_tokenizer
from data_utils.phases.phase_dataset import TOKEN_COLUMNS, row_schema, stored_row
from data_utils.phases.selection import BAD_ROW
from data_utils.phases.target import MOST_TARGET_ROWS, TARGET_FLAG, Target
from data_utils.tokenization.chat_format import ChatFormat


class TargetRows(NamedTuple):
    name: str
    fingerprint: str  # of the source's content
    rows: list[dict[str, Any]]  # as a `PhaseDataset` gives them
    row_tokens: NDArray[np.int64]  # [rows]; what a pair shares counts once
    longest: int  # of their sequences
    available: int  # the rows that they are a sample of
    dropped: dict[str, int]
    cut: dict[str, int]


def tokenize_target(target: Target, request: PhaseRequest, chat_format: ChatFormat) -> TargetRows:
    """At least two rows, and at most `MOST_TARGET_ROWS`."""
    candidates, _, usable = target.sample
    member = target.member
    name = member.source.name
    tokenized = row_tokenizer(request, chat_format, target.corpus.unpaired)([each.example for each in candidates])
    if tokenized.without_place and not member.skip_bad_rows:
        index, problem = min(tokenized.without_place.items())
        raise DataError(f"{TARGET_FLAG}: {candidates[index].place}: {problem}. --skip_bad_rows leaves such rows out.")
    if not tokenized.rows:
        reasons = "; ".join(f"{count}: {reason}" for reason, count in tokenized.dropped.items())
        raise DataError(f"{TARGET_FLAG}: the rows of {name} were dropped ({reasons}). Give others, or see the limit.")
    if len(tokenized.rows) == 1:  # its noise could not be told
        raise DataError(f"{TARGET_FLAG}: {name} has one row for this stage. Two are needed, and 16 are good.")

    order = np.random.default_rng(abs(target.corpus.options.seed)).permutation(len(tokenized.rows))
    rows = [tokenized.rows[index][1] for index in sorted(order[:MOST_TARGET_ROWS])]
    table = pa.Table.from_pylist(rows, row_schema(request.phase, chat_format.id_limit))
    lengths = np.array([[len(row[column]) for column in TOKEN_COLUMNS[request.phase]] for row in rows], np.int64)
    scan = member.scan
    splits = (scan.train, scan.held_out)
    idle = sum(int((each.readable & ~each.serves(request.phase, target.corpus.unpaired)).sum()) for each in splits)
    unused = Counter({BAD_ROW: len(scan.bad_rows), "it lacks what this stage trains on": idle})
    return TargetRows(
        name,
        member.fingerprint,
        [stored_row(table, index, request.phase, pad_id(chat_format)) for index in range(len(rows))],
        lengths.sum(axis=1),
        int((lengths[:, 0] + lengths[:, 1:].max(axis=1, initial=0)).max()),
        usable - len(candidates) + len(tokenized.rows),
        dict(unused + tokenized.dropped),
        dict(tokenized.cut),
    )
