"""From a corpus to one phase's train and eval sets: opens their cache, and builds it if it is missing.

A build streams the phase's rows through the tokenizer into two Arrow files, so it holds only a few batches.
"""

import hashlib
import json
from array import array
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from data_utils.common.key_sets import NO_KEYS, Keys, among
from data_utils.common.progress import with_progress
from data_utils.dedup.config import without
from data_utils.errors import DataError
from data_utils.examples.conversation import EMPTY_PROMPT, Example
from data_utils.examples.labels import unpaired
from data_utils.phases import cache, duplicates
from data_utils.phases.corpus import Corpus, EmptyPhaseError
from data_utils.phases.origins import OriginWriter, Table, content_hash, read_origins
from data_utils.phases.phase_dataset import (
    HELD_OUT_OPENINGS,
    STANDINGS,
    TOKEN_COLUMNS,
    TRAINED_PROMPTS,
    PhaseDataset,
    PhaseReport,
    SourceFigures,
    blended_counts,
    blended_order,
    row_schema,
)
from data_utils.phases.scan import CHANGED_WHILE_READ, Member
from data_utils.phases.selection import BAD_ROW, IN_EVAL_SPLIT, PhaseSelection
from data_utils.phases.splits import Phase, SplitPlan
from data_utils.phases.target import MOST_TARGET_ROWS, TARGET_FLAG
from data_utils.readers.records import BadRow
from data_utils.sources.base import columns_as_json, hash_of
from data_utils.tokenization.chat_format import ChatFormat
from data_utils.tokenization.language_modeling import TRAIN_ON, LanguageModelingTokenizer
from data_utils.tokenization.truncation import (
    PreferenceTokenizer,
    PromptTokenizer,
    RowTokenizer,
    TokenizedRows,
    UnpairedTokenizer,
)

# Checkpoints hold this, and refuse to resume if it is raised. The cache has a revision of its own for mended rows.
_TOKENS_REVISION = 3
_ROWS_PER_BATCH = 500
_CHARACTERS_PER_BATCH = 1_000_000
# The tokenizer uses every core and releases the GIL, so Python's share of one batch overlaps its share of another.
_THREADS = 3
_ANSWERS_MEASURED = 4000
_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}
IN_TARGET = f"the row is also in {TARGET_FLAG}"
_FIGURES = ("cut", "cut_rows", "lengths", "uncut_lengths", "overlap", "answer_tokens", "elsewhere", "date")


@dataclass(frozen=True)
class PhaseRequest:
    """Which rows are wanted, and how they are tokenised."""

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


def open_phase(
    corpus: Corpus,
    request: PhaseRequest,
    chat_format: ChatFormat,
    may_be_empty: bool = False,
    seen: Keys = NO_KEYS,
    target: Keys = NO_KEYS,
) -> tuple[PhaseDataset, PhaseDataset]:
    """A phase's train and eval sets, less the rows whose `content_hash` is in `target`.

    No held-out row has a prompt in `seen`. If none would anyway, the cache is the one that all models share.
    """
    train, held_out = _open(corpus, request, chat_format, NO_KEYS, target)
    if among(train.report.hashes(HELD_OUT_OPENINGS), seen).any():
        train, held_out = _open(corpus, request, chat_format, seen, target)
    if not len(train) and not may_be_empty:
        raise EmptyPhaseError(request.phase, why_empty(corpus, train.report, request.phase))
    return train, held_out


def fingerprint_of(corpus: Corpus, request: PhaseRequest, chat_format: ChatFormat, seen: Keys = NO_KEYS) -> str:
    """What checkpoints hold of their data. It changes whenever the phase's rows may."""
    return f"{request.phase.label}-{hash_of(_identity(corpus, request, chat_format, seen))[:24]}"


def _identity(corpus: Corpus, request: PhaseRequest, chat_format: ChatFormat, seen: Keys) -> dict[str, object]:
    phase = request.phase
    members = corpus.members(phase)
    identity: dict[str, object] = {
        "revision": [cache.FORMAT_VERSION, _TOKENS_REVISION],
        "sources": [[member.fingerprint, member.sft_only] for member in members],
        # The list of bad rows names their files, so it must not outlive a renaming.
        "skip_bad_rows": corpus.skip_bad_rows and [member.source.name for member in members],
        "columns": str(corpus.options.columns),
        "split": [phase.label, request.split.shares, float(request.eval_fraction), corpus.options.seed],
        "encoding": [chat_format.fingerprint, request.max_length, request.train_on if phase is Phase.SFT else None],
    }
    if corpus.dedup:
        identity["dedup"] = [duplicates.REVISION, corpus.dedup, request.keeps_duplicates]
    if corpus.unpaired:
        identity["unpaired"] = True
    if request.keeps_turns:
        identity["turns"] = True
    if request.split.guards_held_out:
        identity["by_use"] = request.split.by_use
        identity["held_out"] = [hashlib.sha256(seen.tobytes()).hexdigest(), *(each.named_split for each in members)]
    return identity


def _open(
    corpus: Corpus, request: PhaseRequest, chat_format: ChatFormat, seen: Keys, target: Keys
) -> tuple[PhaseDataset, PhaseDataset]:
    phase = request.phase
    members = corpus.members(phase)
    identity = _identity(corpus, request, chat_format, seen)

    def build(folder: Path) -> cache.Manifest:
        corpus.check_columns()
        selection = PhaseSelection(corpus, request.split, phase, request.eval_fraction, request.keeps_duplicates, seen)
        figures = _Builder(folder, request, selection, chat_format, corpus).build(members)
        return {"identity": identity, "date": chat_format.date, **figures}

    # Rows of any day will do, unless a run goes on that had those of another.
    for date in (None, chat_format.date):
        folder = cache.folder_for(corpus.options.output_path, phase.label, [identity, chat_format.cache_key, date])
        manifest, was_built = cache.open_or_build(folder, build, corpus.reload)
        if not chat_format.is_date_fixed or manifest["date"] == chat_format.date:
            break
    # A cache follows the content, so its sources may have had other names when it was built.
    sources = [each | {"name": member.source.name} for each, member in zip(manifest["sources"], members, strict=True)]
    order, eval_order = (_without_target(folder, side, target, sources) for side in cache.SIDES)
    in_target = sum(manifest[side]["rows"] - sum(source[side] for source in sources) for side in cache.SIDES)
    dropped = manifest["dropped"] | ({IN_TARGET: in_target} if in_target else {})
    rows = [source["train"] for source in sources]
    if corpus.weights is not None and any(rows):
        counts = blended_counts(rows, corpus.weights[: len(rows)])
        blended = blended_order(rows, counts, corpus.options.seed)
        order = blended if order is None else order[blended]
        sources = [source | {"blended": count} for source, count in zip(sources, counts, strict=True)]
    fingerprint = fingerprint_of(corpus, request, chat_format, seen)
    opened = [member.source for member in members]
    tables = [Table(*table).named(opened) for table in manifest["tables"]]
    figures = (dropped, *(manifest[name] for name in _FIGURES))
    was_cached = not was_built
    report = PhaseReport(folder, fingerprint, was_cached, request.split, request.max_length, sources, tables, *figures)
    return (
        PhaseDataset("train", phase, manifest["train"], pad_id(chat_format), report, order),
        PhaseDataset("eval", phase, manifest["eval"], pad_id(chat_format), report, eval_order),
    )


def _without_target(folder: Path, side: str, target: Keys, sources: list[dict[str, Any]]) -> NDArray[np.int64] | None:
    """The stored rows that stay, or None for all. Those that go are taken off the counts of the `sources`.

    The cache and the split stay those of a run with no target.
    """
    if not len(target) or (stays := ~among(read_origins(folder, side)["content"], target)).all():
        return None
    for source, own in zip(sources, np.split(stays, np.cumsum([each[side] for each in sources])), strict=False):
        if side == "train" and len(own) and not own.any() and (len(own) > MOST_TARGET_ROWS or not stays.any()):
            raise DataError(
                f"Every training row of {source['name']} is in {TARGET_FLAG}, whose rows are never trained on. "
                "Copy a few of them into a file of their own, and give that."
            )
        source[side] = int(own.sum())
    return np.flatnonzero(stays)


def pad_id(chat_format: ChatFormat) -> int:
    """The tokenizer's, or else the stop token."""
    own: int | None = chat_format.tokenizer.pad_token_id
    return chat_format.stop_id if own is None else own


def why_empty(corpus: Corpus, report: PhaseReport, phase: Phase) -> str:
    """For a phase that has got no training rows."""
    data_split = report.split.data_split
    if reason := corpus.why_unusable(phase):
        return reason
    if report.split.shares[phase - 1] == 0:
        return f"--data_split {data_split} gives it no share. Make share {phase.value} larger than 0."
    if report.dropped:
        reasons = "; ".join(f"{count}: {reason}" for reason, count in report.dropped.items())
        if any("--max_" in reason for reason in report.dropped):
            return f"its rows were dropped ({reasons}). Fix the rows, or raise the limit that is named."
        return f"its rows were dropped ({reasons}). Add data that has what it needs, or see --data_columns."
    return f"{report.rows_read} rows hold too few distinct prompts for --data_split {data_split}. Add more data."


class _Picked(NamedTuple):
    """A row on its way to the tokenizer."""

    side: str
    example: Example
    beside: dict[str, str]  # the JSON that travels with a PPO prompt
    standing: tuple[int, int, float] | None  # its cluster, quality and score, for a schedule
    place: str  # for a message
    origin: tuple[int, ...]
    content: int


class _Builder:
    """Writes the files of one phase's cache, and keeps its figures."""

    def __init__(
        self, folder: Path, request: PhaseRequest, selection: PhaseSelection, chat_format: ChatFormat, corpus: Corpus
    ) -> None:
        self._folder = folder
        self._request = request
        self._selection = selection
        self._unpairs = corpus.unpaired
        self._has_tasks = corpus.has_tasks
        self._origins = OriginWriter([member.source for member in corpus.members(request.phase)])
        self._tokenize = row_tokenizer(request, chat_format, corpus.unpaired)
        schema = row_schema(request.phase, chat_format.id_limit)
        self._sides = {name: _Side(cache.arrow_file(folder, name), schema, request.phase) for name in cache.SIDES}
        self._examples = 0
        self._cut_examples = 0
        self._dropped = Counter[str]()
        self._cut = Counter[str]()
        self._uncut_lengths = Counter[int]()
        self._answer_lengths = Counter[int]()
        self._standings: dict[str, array[Any]] = {name: array("q") for name in ("sample", "cluster", "quality")}
        self._standings["score"] = array("f")

    def build(self, members: Sequence[Member]) -> cache.Manifest:
        train, held_out = self._sides.values()
        with closing(train), closing(held_out):
            sources = [self._add(number, member) for number, member in enumerate(members)]
        for member in members:
            member.check_unchanged()
        bad_rows = [row for member in members for row in member.scan.bad_rows]
        selection = self._selection
        if self._request.keeps_duplicates:
            standings = {name: np.array(column) for name, column in self._standings.items()}
            cache.write_columns(self._folder, STANDINGS, standings)
        cache.write_columns(self._folder, TRAINED_PROMPTS, {"hash": selection.trained_prompts()})
        cache.write_columns(self._folder, HELD_OUT_OPENINGS, {"hash": selection.held_out_openings()})
        cache.write_bad_rows(self._folder, bad_rows)
        self._origins.write(self._folder)
        return {
            "sources": sources,
            "tables": list(self._origins.tables),
            "dropped": dict(selection.dropped + self._dropped + Counter({BAD_ROW: len(bad_rows)})),
            "cut": dict(self._cut),
            "cut_rows": self._cut_examples,
            "lengths": _percentiles(train.lengths + held_out.lengths),
            "uncut_lengths": _percentiles(self._uncut_lengths),
            "answer_tokens": _percentiles(self._answer_lengths).get("p99", 0),
            "elsewhere": selection.elsewhere,
            "overlap": {
                "same_tokens": int(np.isin(held_out.token_hashes, train.token_hashes).sum()),
                "same_opening": int(np.isin(held_out.opening_hashes, train.opening_hashes).sum()),
                "removed_from_train": selection.dropped[IN_EVAL_SPLIT],
            },
            **{name: side.sizes() for name, side in self._sides.items()},
        }

    def _add(self, source: int, member: Member) -> SourceFigures:
        before = {name: side.rows for name, side in self._sides.items()}
        picked = with_progress(self._picked(source, member), f"tokenising for {self._request.phase.label}")
        for batch, tokenized in _tokenized(_batches(picked), self._tokenize):
            if tokenized.without_place and not member.skip_bad_rows:
                index = min(tokenized.without_place)
                problem = tokenized.without_place[index]
                raise DataError(f"{batch[index].place}: {problem}. --skip_bad_rows leaves such rows out.")
            self._write(batch, tokenized)
        train, held_out = (side.rows - before[name] for name, side in self._sides.items())
        scan = member.scan
        self._dropped += scan.dropped(self._request.phase)
        return SourceFigures(name=member.source.name, rows_read=scan.rows, train=train, eval=held_out, notes=scan.notes)

    def _picked(self, source: int, member: Member) -> Iterator[_Picked]:
        request = self._request
        for side, sample, verdicts, number, held_out in self._selection.samples(member):
            if isinstance(sample, BadRow):
                raise DataError(CHANGED_WHILE_READ)
            example = member.source.example(sample)
            beside = {"columns": columns_as_json(example.columns)} if request.phase is Phase.PPO else {}
            if request.keeps_turns:
                turns = [turn.stored() for turn in example.prompt or EMPTY_PROMPT]
                beside["dialogue"] = json.dumps(
                    [turns, example.as_messages, example.tools, example.closed], ensure_ascii=False
                )
            if example.columns:  # they may be large, and a batch's size does not count them
                example = example._replace(columns={})
            examples = unpaired(example) if self._unpairs else [example]
            contents = [content_hash(each, request.phase) for each in examples]  # before a cut, as a target has it
            if verdicts and request.phase is Phase.SFT and example.text and number in verdicts.cuts:
                examples = [example._replace(text=without(example.text, verdicts.cuts[number]))]
                self._cut["repeated passages removed (--dedup)"] += 1
            standing = None
            if verdicts and request.keeps_duplicates and side == "train":
                standing = verdicts.clusters[number], verdicts.qualities[number], verdicts.scores[number]
            place = member.source.place(sample, number + 1, held_out)
            origin = self._origins.locate(source, sample, number, held_out)
            for each, content in zip(examples, contents, strict=True):
                yield _Picked(side, each, beside, standing, place, origin, content)

    def _write(self, batch: Sequence[_Picked], tokenized: TokenizedRows) -> None:
        for name, side in self._sides.items():
            own = [(batch[index], row) for index, row in tokenized.rows if batch[index].side == name]
            rows = [{**row, **picked.beside} for picked, row in own]
            side.write(rows, [picked.example for picked, _ in own], self._has_tasks)
        for index, _ in tokenized.rows:
            self._origins.add(batch[index].side, batch[index].origin, batch[index].content)
            if standing := batch[index].standing:
                for column, value in zip(self._standings.values(), (self._examples + index, *standing), strict=True):
                    column.append(value)
        stride = 1 + self._selection.rows // _ANSWERS_MEASURED
        measured = batch[-self._examples % stride :: stride]
        self._answer_lengths.update(self._tokenize.answer_lengths([picked.example for picked in measured]))
        self._examples += len(batch)
        self._cut_examples += tokenized.cut_examples
        self._dropped.update(tokenized.dropped)
        self._cut.update(tokenized.cut)
        self._uncut_lengths.update(tokenized.uncut_lengths)


class _Side:
    """One Arrow file, with hashes of its rows by which to measure its overlap with the other."""

    def __init__(self, path: Path, schema: pa.Schema, phase: Phase) -> None:
        self._file = pa.OSFile(str(path), "wb")
        self._writer = pa.ipc.new_file(self._file, schema)
        self._schema = schema
        self._token_columns = TOKEN_COLUMNS[phase]
        self.rows = 0
        self.tokens = 0
        self.lengths = Counter[int]()
        self.token_hashes = array("q")
        self.opening_hashes = array("q")

    def write(self, rows: Sequence[dict[str, Any]], examples: Sequence[Example], has_tasks: bool) -> None:
        if not rows:
            return
        batch = pa.RecordBatch.from_pylist(rows, self._schema)
        self._writer.write_batch(batch)
        first, *tails = (batch[name].value_lengths().to_numpy() for name in self._token_columns)
        self.rows += len(rows)
        self.tokens += int(first.sum() + np.sum(tails))
        self.lengths.update((first + np.max(tails, axis=0) if tails else first).tolist())
        pieces = [_bytes_of_rows(batch[name]) for name in self._token_columns]
        tasks = [row.get("columns") if has_tasks else None for row in rows]
        self.token_hashes.extend(map(hash, zip(*pieces, tasks, strict=True)))
        self.opening_hashes.extend(map(hash, zip(map(_opening, examples), tasks, strict=True)))

    def sizes(self) -> dict[str, int]:
        return {"rows": self.rows, "tokens": self.tokens, "longest": max(self.lengths, default=0)}

    def close(self) -> None:
        with self._file:
            self._writer.close()


def row_tokenizer(request: PhaseRequest, chat_format: ChatFormat, unpairs: bool) -> RowTokenizer:
    """What makes the phase's rows."""
    if request.phase is Phase.SFT:
        return LanguageModelingTokenizer(chat_format, request.max_length, request.train_on)
    if request.phase is Phase.REWARD:
        return (UnpairedTokenizer if unpairs else PreferenceTokenizer)(chat_format, request.max_length)
    return PromptTokenizer(chat_format, request.max_length)


def _batches(rows: Iterable[_Picked]) -> Iterator[list[_Picked]]:
    batch = []
    size = 0
    for row in rows:
        batch.append(row)
        size += row.example.size + sum(map(len, row.beside.values()))
        if len(batch) == _ROWS_PER_BATCH or size > _CHARACTERS_PER_BATCH:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _tokenized(
    batches: Iterable[list[_Picked]], tokenize: RowTokenizer
) -> Iterator[tuple[list[_Picked], TokenizedRows]]:
    """In order, and never more than a few batches ahead."""
    waiting: deque[tuple[list[_Picked], Future[TokenizedRows]]] = deque()
    with ThreadPoolExecutor(_THREADS) as pool:
        for batch in batches:
            waiting.append((batch, pool.submit(tokenize, [row.example for row in batch])))
            # A huge row takes the tokenizer a gigabyte, so it gets no company.
            while len(waiting) > (_THREADS if batch[-1].example.size < _CHARACTERS_PER_BATCH else 0):
                oldest, result = waiting.popleft()
                yield oldest, result.result()
        yield from ((batch, result.result()) for batch, result in waiting)


def _bytes_of_rows(column: pa.ListArray) -> list[bytes]:
    values = column.values.to_numpy()
    data = values.tobytes()
    bounds = (column.offsets.to_numpy() * values.itemsize).tolist()
    return [data[start:end] for start, end in pairwise(bounds)]


def _opening(example: Example) -> str:
    """The first thing that the user says, or a text's start, whatever its case and spacing."""
    first = next((turn.content for turn in example.subject if turn.role != "system"), "")
    return "".join((first if example.text is None else first[:1000]).casefold().split())


def _percentiles(lengths: Counter[int]) -> dict[str, int]:
    values = sorted(lengths)
    reached = np.cumsum([lengths[value] for value in values])
    return {name: values[reached.searchsorted(share * reached[-1])] for name, share in _PERCENTILES.items() if values}
