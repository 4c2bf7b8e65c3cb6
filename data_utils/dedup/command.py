"""One run from files to files."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from data_utils.corpus import check_encoding, refusal
from data_utils.dedup import store
from data_utils.dedup.config import PRESETS, DedupConfig, encoder_for, require_extra
from data_utils.dedup.diversity import Diversity
from data_utils.dedup.engine import make_job, make_shards, run_layers
from data_utils.dedup.finishing import Origins, finish_shards
from data_utils.dedup.index import Index
from data_utils.dedup.rows import outputs
from data_utils.dedup.rows.blocks import Problem
from data_utils.dedup.rows.fields import Layout
from data_utils.dedup.rows.inputs import KnownColumns, source_blocks
from data_utils.dedup.runners import Runner, open_runner
from data_utils.dedup.shards import Rules, Shard
from data_utils.dedup.summary import log_summary, summarise
from data_utils.errors import DataError, summary_of
from data_utils.readers.records import BadRow, ReadOptions
from data_utils.readers.text_files import PlainLines
from data_utils.sources.base import Source, SourceOptions, hash_of
from data_utils.sources.local import FileSource
from data_utils.sources.lookup import find_source
from data_utils.user_code import load_module

logger = logging.getLogger(__name__)

_SECONDS_WORTH_KEEPING = 60


def run_command(config: DedupConfig) -> dict[str, Any]:
    started, run = time.perf_counter(), _Run(config)
    with ExitStack() as stack:
        stack.enter_context(_locked(run.output, "--output"))
        index = None
        if config.index:
            if "://" not in (url := _url(config.index, "--index")):
                stack.enter_context(_locked(Path(url), "--index"))
            index = Index(url, config.preset, run.rules)
        stack.enter_context(_work_folder(run.folder))
        summary = run.on(stack.enter_context(open_runner(config.threads, config.workers, config.cluster)), index)
    summary["seconds"] = time.perf_counter() - started
    log_summary(summary, config)
    return summary


class _Run:
    """Constructing one makes every check that needs no pass over the rows."""

    def __init__(self, config: DedupConfig) -> None:
        self.config, self.rules = config, _rules(config)
        if config.workers or config.cluster:
            require_extra("cluster", "--workers" if config.workers else "--cluster")
        for name in config.dataset_module or ():
            load_module(name, "--dataset_module")
        if config.data_encoding:
            check_encoding(config.data_encoding)
        named = (tuple(names or ()) for names in (config.text_column, config.data_columns))
        self.layout = Layout((), *named, config.url_column, config.topic_column, self.rules.preset.by_character)  # type: ignore[call-arg, arg-type]
        options = SourceOptions(columns=KnownColumns(self.layout), encoding=config.data_encoding)
        self.inputs, self.evaluation = (
            [_source(name, options) for name in names or ()] for names in (config.inputs, config.against)
        )
        self.output, self.removed = _target(config.output), _target(config.removed) if config.removed else None
        outputs.check_format(self.output)
        self._refuse_to_overwrite()
        parent = _url(config.work_dir, "--work_dir") if config.work_dir else str(self.output.parent)
        self.folder = f"{parent}/.dedup-{hash_of(str(self.output))[:16]}"

    def _refuse_to_overwrite(self) -> None:
        sources = [source for source in (*self.inputs, *self.evaluation) if isinstance(source, FileSource)]
        read = [file.path for source in sources for file in source.files]
        read += [_target(name) for name in (self.config.domain_terms, *(self.config.dataset_module or ())) if name]
        for flag, path in (("--output", self.output), ("--removed", self.removed)):
            if path and path.exists() and not path.is_file():
                raise DataError(f"{flag} {path} is not a regular file. Name one.")
            if path and path.exists() and any(path.samefile(other) for other in read):
                raise DataError(f"{flag} {path} is also an input, and an input is never written. Name another file.")
        if self.output == self.removed:
            raise DataError("--output and --removed name the same file.")

    def on(self, runner: Runner, index: Index | None) -> dict[str, Any]:
        config = self.config
        if self.rules.encoder:
            from data_utils.dedup.layers.encoder import check_encoder  # needs the semantic extra

            list(runner.map(check_encoder, [(self.rules.encoder,)], "loading the encoder"))
        evaluation = [self._shards(runner, [source], True) for source in self.evaluation]
        inputs = self._shards(runner, self.inputs, False)
        problems = self._problems(inputs)
        for shards, source in zip(evaluation, self.evaluation, strict=True):
            if skipped := self._problems(shards):
                logger.warning(
                    "%d bad rows of %s are skipped; the first is %s",
                    len(skipped),
                    source.name,
                    next(iter(skipped.values())),
                )
            if sum(shard.rows for shard in shards) == len(skipped):
                raise DataError(f"--against {source.name} has no rows.")
        if index and index.begin(inputs, self.output):
            logger.info("The index has this run already, so only the runs before it are checked against.")

        job = make_job(
            self.rules, runner, self.folder, inputs, [shard for group in evaluation for shard in group], index
        )
        outcome = run_layers(job, index, config.topic_floor)
        if index:
            index.check_repeat(outcome.decisions.kept[job.first_input :])
        earlier = [
            ("against", source.name, sum(shard.rows for shard in group))
            for source, group in zip(self.evaluation, evaluation, strict=True)
        ]
        earlier += [("index", run["inputs"], run["rows"]) for run in (index.runs if index else ())]
        starts = [sum(rows for *_, rows in earlier[:number]) for number in range(len(earlier))]
        origins = Origins(job.first_input, starts, [(kind, name) for kind, name, _ in earlier])

        before, after, parts, logs = Diversity(), Diversity(), [], []
        numbered = {row + job.first_input: text for row, text in problems.items()}
        for finished in finish_shards(job, outcome, origins, numbered, self.removed is not None):
            before.add(finished.before)
            after.add(finished.after)
            parts.append(finished.part)
            logs.append(finished.log)
        outputs.write_output(self.output, parts, inputs[0].block.layout.names if inputs and inputs[0].block else ())
        if self.removed:
            with outputs.publishing(self.removed) as file:
                for log in logs:
                    file.write(store.read_bytes(log))
        if index:
            vectors = outcome.sentence.files_for_index(outcome.decisions.kept) if outcome.sentence else []
            index.add(job, outcome.decisions.kept, vectors, " ".join(config.inputs))
        return summarise(job, outcome, origins, list(problems.values()), before, after)

    def _shards(self, runner: Runner, sources: Sequence[Source], for_evaluation: bool) -> list[Shard]:
        blocks = [
            block for source in sources for block in source_blocks(source, self.layout, self.folder, for_evaluation)
        ]
        if self.config.cluster:
            runner.check_reach([self.folder, *{block.url for block in blocks if block.start is not None}])
        return make_shards(blocks, self.rules, runner, self.folder)

    def _problems(self, shards: Sequence[Shard]) -> dict[int, str]:
        """Each bad row's message. Only here are a block's lines numbered from the start of its file."""
        found, first_row, units = {}, 0, 0
        for shard in shards:
            notes, block = shard.open().notes, shard.block
            assert block is not None
            units = units if block.continues else 0
            for row, number, column, text in map(Problem._make, notes["problems"]):
                if number is not None:
                    place = f"{block.source}, {block.unit} {units + number}" + (f", column {column}" if column else "")
                    text = str(BadRow(place, text))
                if not self.config.skip_bad_rows:
                    raise refusal(text, about_columns=not first_row + row and "--text_column" in text)
                found[first_row + row] = text
            first_row, units = first_row + shard.rows, units + notes["units"]
        if found and len(found) == first_row:
            raise DataError(f"Every row is bad. The first is {found[0]}.")
        return found


def _rules(config: DedupConfig) -> Rules:
    layers, terms = tuple(config.layers.split(",")), set()
    encoder = encoder_for(layers, "multilingual" if config.multilingual else config.encoder)
    if config.domain_terms:
        for line in PlainLines(_target(config.domain_terms), ReadOptions(len, config.data_encoding)):
            if isinstance(line, BadRow):
                raise DataError(f"{line}.")
            terms.add(line["text"].strip())
        if not terms:
            raise DataError(f"--domain_terms {config.domain_terms} is empty. Give it one term a line.")
    return Rules(PRESETS[config.preset], layers, tuple(sorted(terms)), encoder, config.domain_cap)


def _source(name: str, options: SourceOptions) -> Source:
    try:
        return find_source(name, options)
    except DataError as error:
        raise DataError(str(error).replace("Check --data_path.", "Check its name.")) from None


def _target(name: str) -> Path:
    if "://" in name:
        raise DataError(f"{name} is a URL. Only --work_dir and --index may be one.")
    return Path(os.path.expanduser(name)).resolve()


def _url(name: str, flag: str) -> str:
    if "://" not in name:
        return str(_target(name))
    try:
        store.located(name)
    except (ImportError, ValueError) as error:
        raise DataError(f"{flag} {name} cannot be opened ({summary_of(error)}).") from None
    return name.rstrip("/")


@contextmanager
def _locked(path: Path, flag: str) -> Iterator[None]:
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise DataError(f"Another run is writing {flag} {path}. Wait for it, or name another.") from None
    except OSError as error:
        raise DataError(f"{flag} {path} cannot be written ({error.strerror or error}).") from None
    try:
        yield
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()


@contextmanager
def _work_folder(url: str) -> Iterator[None]:
    """It outlives a run that did not finish, once that has got as far as work worth resuming."""
    was_there = store.exists(url)
    store.write_bytes(f"{url}/README", b"Work files of an unfinished `d3rlhf dedup`. Run it again, or remove them.\n")
    started = time.monotonic()
    try:
        yield
    except BaseException as error:
        if isinstance(error, DataError) and not was_there and time.monotonic() - started < _SECONDS_WORTH_KEEPING:
            with suppress(OSError):
                store.remove_folder(url)
        else:
            logger.warning("The finished shards are in %s. The same command resumes from them.", url)
        raise
    store.remove_folder(url)
