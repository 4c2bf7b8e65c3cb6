"""Builds one phase's cache: streams its rows through the tokenizer into Arrow files, and keeps the figures."""

import gc
import json
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from data_utils.common.progress import with_progress
from data_utils.dedup.config import without
from data_utils.examples.conversation import Example
from data_utils.phases import cache
from data_utils.phases.corpus import Member, changed_while_read
from data_utils.phases.duplicates import write_columns
from data_utils.phases.phase_dataset import HELD_OUT_OPENINGS, TRAINED_PROMPTS, row_schema, token_columns
from data_utils.phases.selection import BAD_ROW, IN_EVAL_SPLIT, PhaseSelection
from data_utils.phases.splits import Phase
from data_utils.readers.records import BadRow
from data_utils.sources.base import columns_as_json
from data_utils.tokenization.truncation import RowTokenizer, TokenizedRows

_ROWS_PER_BATCH, _CHARACTERS_PER_BATCH = 500, 1_000_000
# The tokenizer uses every core and releases the GIL, so Python's share of one batch overlaps its share of another.
_THREADS = 3
_ANSWERS_MEASURED = 4000
_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}


class _Picked(NamedTuple):
    side: str
    example: Example
    beside: dict[str, str]  # the JSON that travels with a PPO prompt
    standing: tuple[int, int, float] | None  # its cluster, quality and score, for a schedule


class _Side:
    """One Arrow file, with hashes of its rows by which to measure its overlap with the other."""

    def __init__(self, writer: pa.ipc.RecordBatchFileWriter, schema: pa.Schema, phase: Phase) -> None:
        self._writer, self._schema = writer, schema
        self._token_columns = token_columns(phase)
        self.rows = self.tokens = 0
        self.lengths: Counter[int] = Counter()
        self.token_hashes, self.opening_hashes = array("q"), array("q")

    def write(self, rows: Sequence[tuple[Example, dict[str, Any]]]) -> None:
        if not rows:
            return
        batch = pa.RecordBatch.from_pylist([row for _, row in rows], self._schema)
        self._writer.write_batch(batch)
        first, *tails = (batch[name].value_lengths().to_numpy() for name in self._token_columns)
        self.rows += len(rows)
        self.tokens += int(first.sum() + np.sum(tails))
        self.lengths.update((first + np.max(tails, axis=0) if tails else first).tolist())
        pieces = [_bytes_of_rows(batch[name]) for name in self._token_columns]
        self.token_hashes.extend(map(hash, zip(*pieces, strict=True)))
        self.opening_hashes.extend(hash(_opening(example)) for example, _ in rows)

    def sizes(self) -> dict[str, int]:
        return {"rows": self.rows, "tokens": self.tokens, "longest": max(self.lengths, default=0)}


def build_phase(
    folder: Path,
    members: Sequence[Member],
    selection: PhaseSelection,
    encoder: RowTokenizer,
    phase: Phase,
    id_limit: int,
    keeps_turns: bool,
) -> cache.Manifest:
    schema = row_schema(phase, id_limit)
    dropped, cut, uncut_lengths = Counter[str](), Counter[str](), Counter[int]()
    sources, cut_examples, samples = [], 0, 0
    answer_lengths = Counter[int]()
    stride = 1 + selection.rows // _ANSWERS_MEASURED
    standings: dict[str, array[Any]] = {
        "sample": array("q"),
        "cluster": array("q"),
        "quality": array("q"),
        "score": array("f"),
    }
    with ExitStack() as stack:
        # Batches keep many small objects alive, and Python's default would search them for cycles all the time.
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(100_000)
        sides = {}
        for name in cache.SIDES:
            file = stack.enter_context(pa.OSFile(str(cache.arrow_file(folder, name)), "wb"))
            sides[name] = _Side(stack.enter_context(pa.ipc.new_file(file, schema)), schema, phase)
        for member in members:
            before = {name: side.rows for name, side in sides.items()}
            picked = with_progress(_picked(member, selection, phase, cut, keeps_turns), f"tokenising for {phase.label}")
            for batch, encoded in _encoded(_batches(picked), encoder):
                for name, side in sides.items():
                    rows = [(batch[index], row) for index, row in encoded.rows if batch[index].side == name]
                    side.write([(each.example, {**row, **each.beside}) for each, row in rows])
                for index, _ in encoded.rows:
                    if standing := batch[index].standing:
                        for column, value in zip(standings.values(), (samples + index, *standing), strict=True):
                            column.append(value)
                answer_lengths.update(
                    encoder.answer_lengths([each.example for each in batch[-samples % stride :: stride]])
                )
                samples += len(batch)
                dropped.update(encoded.dropped)
                cut.update(encoded.cut)
                uncut_lengths.update(encoded.uncut_lengths)
                cut_examples += encoded.cut_examples
            counts = {name: side.rows - before[name] for name, side in sides.items()}
            read = len(member.scan.train.keys) + len(member.scan.held_out.keys)
            sources.append({"name": member.source.name, "rows_read": read, **counts, "notes": member.source.notes()})
    if selection.keeps_duplicates:
        write_columns(
            cache.arrow_file(folder, cache.STANDINGS), {name: np.array(each) for name, each in standings.items()}
        )
    write_columns(cache.arrow_file(folder, TRAINED_PROMPTS), {"hash": selection.trained_prompts()})
    write_columns(cache.arrow_file(folder, HELD_OUT_OPENINGS), {"hash": selection.held_out_openings()})
    bad_rows = [row for member in members for row in member.scan.bad_rows]
    (folder / cache.BAD_ROWS).write_text("".join(json.dumps(row) + "\n" for row in bad_rows))
    train, held_out = sides.values()
    return {
        "sources": sources,
        "dropped": dict(selection.dropped + dropped + Counter({BAD_ROW: len(bad_rows)})),
        "cut": dict(cut),
        "cut_rows": cut_examples,
        "lengths": _percentiles(train.lengths + held_out.lengths),
        "uncut_lengths": _percentiles(uncut_lengths),
        "answer_tokens": _percentiles(answer_lengths).get("p99", 0),
        "elsewhere": selection.elsewhere,
        "overlap": {
            "same_tokens": int(np.isin(held_out.token_hashes, train.token_hashes).sum()),
            "same_opening": int(np.isin(held_out.opening_hashes, train.opening_hashes).sum()),
            "removed_from_train": selection.dropped[IN_EVAL_SPLIT],
        },
        **{name: side.sizes() for name, side in sides.items()},
    }


def _picked(
    member: Member, selection: PhaseSelection, phase: Phase, cut: Counter[str], keeps_turns: bool
) -> Iterator[_Picked]:
    source = member.source
    for side, sample, verdicts, number in selection.samples(member):
        if isinstance(sample, BadRow):
            raise changed_while_read()
        example, standing = source.example(sample), None
        beside = {"columns": columns_as_json(example.columns)} if phase is Phase.PPO else {}
        example = example._replace(columns={})
        if keeps_turns:
            beside["dialogue"] = json.dumps(
                [[turn.stored() for turn in example.prompt], example.as_messages], ensure_ascii=False
            )
        if verdicts and phase is Phase.SFT and example.text and number in verdicts.cuts:
            example = example._replace(text=without(example.text, verdicts.cuts[number]))
            cut["repeated passages removed (--dedup)"] += 1
        if verdicts and selection.keeps_duplicates and side == "train":
            standing = verdicts.clusters[number], verdicts.qualities[number], verdicts.scores[number]
        yield _Picked(side, example, beside, standing)


def _batches(rows: Iterable[_Picked]) -> Iterator[list[_Picked]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += row.example.size + sum(map(len, row.beside.values()))
        if len(batch) == _ROWS_PER_BATCH or size > _CHARACTERS_PER_BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encoded(
    batches: Iterable[list[_Picked]], encode: Callable[[list[Example]], TokenizedRows]
) -> Iterator[tuple[list[_Picked], TokenizedRows]]:
    """In order, and never more than a few batches ahead."""
    waiting: deque[tuple[list[_Picked], Future[TokenizedRows]]] = deque()
    with ThreadPoolExecutor(_THREADS) as pool:
        for batch in batches:
            waiting.append((batch, pool.submit(encode, [row.example for row in batch])))
            # A huge row takes the tokenizer a gigabyte, so it gets no company.
            while len(waiting) > (_THREADS if batch[-1].example.size < _CHARACTERS_PER_BATCH else 0):
                oldest, result = waiting.popleft()
                yield oldest, result.result()
        yield from ((batch, result.result()) for batch, result in waiting)


def _bytes_of_rows(column: pa.ListArray) -> list[bytes]:
    values = column.values.to_numpy()
    data, bounds = values.tobytes(), (column.offsets.to_numpy() * values.itemsize).tolist()
    return [data[start:end] for start, end in pairwise(bounds)]


def _opening(example: Example) -> str:
    """The first thing that the user says, or a text's start, whatever its case and spacing."""
    first = next((turn.content for turn in example.subject if turn.role != "system"), "")
    return "".join((first if example.text is None else first[:1000]).casefold().split())


def _percentiles(lengths: Counter[int]) -> dict[str, int]:
    values = sorted(lengths)
    reached = np.cumsum([lengths[value] for value in values])
    return {name: values[reached.searchsorted(share * reached[-1])] for name, share in _PERCENTILES.items() if values}
