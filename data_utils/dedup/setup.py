"""A run's rules, inputs and outputs. They are checked and locked before numba takes its second to import."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from data_utils.common.hub_names import check_encoder_folder
from data_utils.common.output_files import locked
from data_utils.common.permissions import make_private
from data_utils.common.user_code import load_module
from data_utils.dedup import store
from data_utils.dedup.config import PRESETS, DedupConfig, Rules, encoder_for, parse_methods, require_extra
from data_utils.dedup.filter.targets import Target, check_format
from data_utils.dedup.rows.fields import Layout
from data_utils.dedup.rows.layouts import KnownColumns, all_bad, column_problem
from data_utils.errors import DataError, safe_line
from data_utils.readers.delimited import PlainReader
from data_utils.readers.files import Part
from data_utils.readers.records import BadRow, BeyondHeadError, ReadOptions
from data_utils.readers.streams import check_encoding
from data_utils.sources.base import Source, SourceOptions, hash_of
from data_utils.sources.local import FileSource
from data_utils.sources.lookup import find_source, from_any_folder

logger = logging.getLogger(__name__)

_SECONDS_WORTH_KEEPING = 60


class Setup:
    """Constructing one makes every check that needs no pass over the rows."""

    def __init__(self, config: DedupConfig) -> None:
        self.started = time.perf_counter()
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
        check_format(self.output.path)
        self.index_url = _url(config.index, "--index") if config.index else None
        self._refuse_to_overwrite()
        self.folder = _work_folder_url(config.work_dir, self.output.path)
        self._check_columns(options)
        if not config.cluster:  # whose workers may have a folder that this machine lacks
            check_encoder_folder(self.rules.encoder, "--encoder")

    @contextmanager
    def holding(self) -> Iterator[None]:
        """The locks and the work folder, for the length of a run."""
        with ExitStack() as stack:
            for target in self.targets:
                stack.enter_context(locked(target.path, target.flag))
            for target in self.targets:
                target.settle()
                target.check_at_start()
            if self.index_url and (folder := store.local_path(self.index_url)):
                stack.enter_context(locked(folder, "--index"))
            stack.enter_context(_work_folder(self.folder))
            yield

    def _check_columns(self, options: SourceOptions) -> None:
        problems = [self._column_problem(source, options) for source in self.inputs]
        if all(problems):
            raise all_bad(str(problems[0]))

    def _column_problem(self, source: Source, options: SourceOptions) -> str | None:
        """By the files' heads if they tell, so that a large file is refused as soon as a small one."""
        if not isinstance(source, FileSource):
            return None
        with suppress(BeyondHeadError):
            head = FileSource(source.name, source.files, (), replace(options, head_only=True))
            return column_problem(head, self.layout, self.config.skip_bad_rows)
        return column_problem(source, self.layout, self.config.skip_bad_rows)

    def _refuse_to_overwrite(self) -> None:
        """What not even --overwrite allows."""
        read = files_of([*self.inputs, *self.evaluation])
        read += [_target(name) for name in (self.config.domain_terms, *(self.config.dataset_module or ())) if name]
        index = store.local_path(self.index_url) if self.index_url else None
        for flag, path in ((target.flag, target.path) for target in self.targets):
            if path.exists() and any(other.exists() and path.samefile(other) for other in read):
                raise DataError(f"{flag} {path} is also an input, and an input is never written. Name another file.")
            if index and any(each.parent == index and store.is_index_file(each.name) for each in (path, *path.parents)):
                raise DataError(f"{flag} {path} is a file of the index. Name another.")
        if self.removed and self.output.path == self.removed.path:
            raise DataError("--output and --removed name the same file.")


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


def files_of(sources: Sequence[Source]) -> list[Path]:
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
