"""One run from files to files."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from data_utils.common.output_files import locked, staging
from data_utils.common.permissions import make_private
from data_utils.common.user_code import load_module
from data_utils.dedup import store
from data_utils.dedup.cluster import NOBODY
from data_utils.dedup.config import PRESETS, DedupConfig, encoder_for, parse_methods, require_extra
from data_utils.dedup.filter import outputs
from data_utils.dedup.filter.diversity import Diversity
from data_utils.dedup.filter.finishing import Earlier, Origins, finish_shards
from data_utils.dedup.filter.targets import Reading, Target
from data_utils.dedup.index import Index, is_index_file
from data_utils.dedup.kernels.row_tokens import FIELDS, PROMPT, REJECTED
from data_utils.dedup.pipeline import make_job, run_layers
from data_utils.dedup.rows.blocks import Problem
from data_utils.dedup.rows.fields import Layout
from data_utils.dedup.rows.inputs import KnownColumns, source_blocks
from data_utils.dedup.runners import Runner, open_runner
from data_utils.dedup.signature import Rules, Shard, make_shards
from data_utils.dedup.summary import log_summary, summarise
from data_utils.errors import DataError, safe_line
from data_utils.readers.delimited import PlainReader
from data_utils.readers.files import Part
from data_utils.readers.records import BadRow, ReadOptions, refusal
from data_utils.readers.streams import check_encoding
from data_utils.sources.base import Source, SourceOptions, hash_of
from data_utils.sources.local import FileSource
from data_utils.sources.lookup import find_source, from_any_folder

logger = logging.getLogger(__name__)

_SECONDS_WORTH_KEEPING = 60


def run_command(config: DedupConfig) -> dict[str, Any]:
    """Holds the locks, the work folder and the workers for the length of a run."""
    started = time.perf_counter()
    run = _Run(config)
    with ExitStack() as stack:
        for target in run.targets:
            stack.enter_context(locked(target.path, target.flag))
        for target in run.targets:
            target.settle()
            target.check_at_start()
        index = None
        if run.index_url:
            if folder := store.local_path(run.index_url):
                stack.enter_context(locked(folder, "--index"))
            index = Index(run.index_url, config.preset, run.rules)
        stack.enter_context(_work_folder(run.folder))
        summary = run.on(stack.enter_context(open_runner(config.threads, config.workers, config.cluster)), index)
    summary["seconds"] = time.perf_counter() - started
    log_summary(summary, config)
    return summary


class _Run:
    """Constructing one makes every check that needs no pass over the rows."""

    def __init__(self, config: DedupConfig) -> None:
        self.config = config
        self.rules = _rules(config)
        if config.workers or config.cluster:
            require_extra("cluster", "--workers" if config.workers else "--cluster")
        for name in config.dataset_module or ():
            load_module(name, "--dataset_module")
        if config.data_encoding:
            check_encoding(config.data_encoding)
        self.layout = Layout(
            text_columns=tuple(config.text_column or ()),
            data_columns=tuple(config.data_columns or ()),
            url_column=config.url_column,
            topic_column=config.topic_column,
            joined=self.rules.preset.by_character,
        )
        paths = {"--output": _target(config.output)}
        if config.removed:
            paths["--removed"] = _target(config.removed)
        names = [*map(from_any_folder, config.inputs), str(paths["--output"])]
        self.targets = [Target(flag, path, names, config.overwrite) for flag, path in paths.items()]
        self.output = self.targets[0]
        self.removed = self.targets[1] if config.removed else None
        own = tuple(target.path for target in self.targets if target.is_from_this_command())
        options = SourceOptions(columns=KnownColumns(self.layout), encoding=config.data_encoding, outputs=own)
        self.inputs = [_source(name, options) for name in config.inputs]
        self.evaluation = [_source(name, options) for name in config.against or ()]
        outputs.check_format(self.output.path)
        self.index_url = _url(config.index, "--index") if config.index else None
        self._refuse_to_overwrite()
        self.folder = _work_folder_url(config.work_dir, self.output.path)

    def _refuse_to_overwrite(self) -> None:
        """What not even --overwrite allows."""
        read = _files_of([*self.inputs, *self.evaluation])
        read += [_target(name) for name in (self.config.domain_terms, *(self.config.dataset_module or ())) if name]
        index = store.local_path(self.index_url) if self.index_url else None
        for flag, path in ((target.flag, target.path) for target in self.targets):
            if path.exists() and any(other.exists() and path.samefile(other) for other in read):
                raise DataError(f"{flag} {path} is also an input, and an input is never written. Name another file.")
            if index and any(each.parent == index and is_index_file(each.name) for each in (path, *path.parents)):
                raise DataError(f"{flag} {path} is a file of the index. Name another.")
        if self.removed and self.output.path == self.removed.path:
            raise DataError("--output and --removed name the same file.")

    def on(self, runner: Runner, index: Index | None) -> dict[str, Any]:
        """Reads, decides and writes. Returns the summary."""
        config = self.config
        if self.rules.encoder:
            from data_utils.dedup.match.encoder import check_encoder  # needs the semantic extra

            task = self.rules.encoder, "attention" in self.rules.methods
            list(runner.map(check_encoder, [task], "loading the encoder"))
        evaluation = [self._shards(runner, [source], True) for source in self.evaluation]
        inputs = self._shards(runner, self.inputs, False)
        problems = self._problems(inputs)
        earlier = list(map(self._evaluation_set, self.evaluation, evaluation))
        is_repeat = index is not None and index.begin(inputs, self.output, config.output, config.overwrite)
        reading = Reading(hash_of([shard.name for shard in inputs]), index is not None, is_repeat)
        for target in self.targets:
            target.check_after_reading(reading)
        if is_repeat:
            logger.info("The index has this run already, so only the runs before it are checked against.")

        job = make_job(self.rules, runner, self.folder, inputs, list(chain.from_iterable(evaluation)), index)
        outcome = run_layers(job, index, config.topic_floor)
        if index:
            own = slice(job.first_input, None)
            index.check_repeat(outcome.decisions.kept[own], outcome.decisions.keepers[own] != NOBODY)
            job.notes += index.notes()
            earlier += [Earlier("index", run["inputs"], run["rows"]) for run in index.runs]
        origins = Origins(job.first_input, earlier)

        diversity = Diversity()
        parts = []
        logs = []
        numbered = {row + job.first_input: text for row, text in problems.items()}
        for finished in finish_shards(job, outcome, origins, numbered, self.removed is not None):
            diversity.add(finished.survey)
            parts.append(finished.part)
            logs.append(finished.log)
        with self._replacing(index, reading):
            self._stage(parts, logs, inputs[0].block.layout.names if inputs and inputs[0].block else ())
            for target in self.targets:
                target.check_staged(reading)
            if index:
                vectors = outcome.sentence.files_for_index(outcome.decisions.kept) if outcome.sentence else []
                index.stage(job, outcome.decisions.kept, vectors, " ".join(config.inputs), self.output)
        return summarise(job, outcome, origins, list(problems.values()), diversity)

    def _evaluation_set(self, source: Source, shards: Sequence[Shard]) -> Earlier:
        rows = sum(shard.rows for shard in shards)
        if skipped := list(self._problems(shards).values()):
            name = safe_line(source.name)
            logger.warning("%d bad rows of %s are skipped; the first is %s", len(skipped), name, skipped[0])
        if rows == len(skipped):
            raise DataError(f"--against {source.name} has no rows.")
        if not any(map(_has_questions, shards)):
            raise DataError(f"--against {source.name} has no questions: the prompt of every row is blank.")
        return Earlier("against", source.name, rows)

    def _stage(self, parts: Sequence[str], logs: Sequence[str], columns: Sequence[str]) -> None:
        read = _files_of(self.inputs)
        with staging(self.output.path, read) as file:
            outputs.write_output(file, self.output.path, parts, columns)
        if self.removed:
            with staging(self.removed.path, read) as file:
                for log in logs:
                    file.write(store.read_bytes(log))

    @contextmanager
    def _replacing(self, index: Index | None, reading: Reading) -> Iterator[None]:
        """The body stages the output, the log and the index. Only then is any of them replaced."""
        try:
            yield
            for target in self.targets:
                target.check_staged(reading)  # storing an index takes a while
            if self.removed:
                self.removed.announce(reading)
            self.output.announce(reading, self.removed)
            for target in self.targets:
                target.publish()
            if index:
                index.commit()
        finally:
            for target in self.targets:
                target.settle()
            if index:
                index.settle()

    def _shards(self, runner: Runner, sources: Sequence[Source], for_evaluation: bool) -> list[Shard]:
        blocks = [
            block for source in sources for block in source_blocks(source, self.layout, self.folder, for_evaluation)
        ]
        if self.config.cluster:
            runner.check_reach([self.folder, *{block.url for block in blocks if block.start is not None}])
        return make_shards(blocks, self.rules, runner, self.folder)

    def _problems(self, shards: Sequence[Shard]) -> dict[int, str]:
        """Each bad row's message. Only here are a block's lines numbered from the start of its file."""
        found = {}
        first_row = 0
        units = 0
        for shard in shards:
            notes = shard.open().notes
            block = shard.block
            assert block is not None
            units = units if block.continues else 0
            for row, number, column, text in map(Problem._make, notes["problems"]):
                if number is not None:
                    place = f"{block.source}, {block.unit} {units + number}" + (f", column {column}" if column else "")
                    text = str(BadRow(place, text))
                if not self.config.skip_bad_rows:
                    raise refusal(text, about_columns=not first_row + row and "--text_column" in text)
                found[first_row + row] = text
            first_row += shard.rows
            units += notes["units"]
        if found and len(found) == first_row:
            raise DataError(f"Every row is bad. The first is {found[0]}.")
        return found


def _has_questions(shard: Shard) -> bool:
    """A pair may have its prompt within its two sides."""
    file = shard.open()
    lengths = np.diff(file["bounds"]).reshape(-1, FIELDS)
    return bool(lengths[:, : PROMPT + 1].any() or lengths[:, REJECTED].any())


def _rules(config: DedupConfig) -> Rules:
    layers = tuple(config.layers.split(","))
    terms = set()
    methods = parse_methods(config.methods, layers)
    encoder = encoder_for(layers, "multilingual" if config.multilingual else config.encoder, methods)
    if config.domain_terms:
        options = ReadOptions(encoding=config.data_encoding)
        for line in Part(_target(config.domain_terms), options, reader=PlainReader()):
            if isinstance(line, BadRow):
                raise DataError(f"{line}.")
            terms.add(line["text"].strip())
        if not terms:
            raise DataError(f"--domain_terms {config.domain_terms} is empty. Give it one term a line.")
    return Rules(PRESETS[config.preset], layers, tuple(sorted(terms)), encoder, config.domain_cap, methods)


def _source(name: str, options: SourceOptions) -> Source:
    try:
        return find_source(name, options)
    except DataError as error:
        raise DataError(str(error).replace("Check --data_path.", "Check its name.")) from None


def _files_of(sources: Sequence[Source]) -> list[Path]:
    return [file.path for source in sources if isinstance(source, FileSource) for file in source.files]


def _target(name: str) -> Path:
    if "://" in name:
        raise DataError(f"{name} is a URL. Only --work_dir and --index may be one.")
    return Path(os.path.expanduser(name)).resolve()


def _url(name: str, flag: str) -> str:
    if "://" not in name:
        return str(_target(name))
    try:
        store.located(name)
    except DataError as error:
        raise DataError(f"{flag} {error}") from None
    return name.rstrip("/")


def _work_folder_url(work_dir: str | None, output: Path) -> str:
    """Named by the way from it to the output, so that a run resumes after both have moved."""
    parent = _url(work_dir, "--work_dir") if work_dir else str(output.parent)
    by_full_path = f"{parent}/.dedup-{hash_of(str(output))[:16]}"  # as the first release named them all
    if "://" in parent or store.exists(by_full_path):
        return by_full_path
    return f"{parent}/.dedup-{hash_of(os.path.relpath(output, parent))[:16]}"


@contextmanager
def _work_folder(url: str) -> Iterator[None]:
    """It outlives a run that did not finish, once that has got as far as work worth resuming."""
    was_there = store.exists(url)
    if folder := store.local_path(url):
        make_private(folder)
    store.write_bytes(f"{url}/README", b"Work files of an unfinished `d3rlhf dedup`. Run it again, or remove them.\n")
    started = time.monotonic()
    try:
        yield
    except BaseException as error:
        if isinstance(error, DataError) and not was_there and time.monotonic() - started < _SECONDS_WORTH_KEEPING:
            with suppress(DataError):
                store.remove(url)
        else:
            logger.warning("The finished shards are in %s. The same command resumes from them.", safe_line(url))
        raise
    store.remove(url)
