"""One run from files to files."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np

from data_utils.common.output_files import staging
from data_utils.dedup import store
from data_utils.dedup.cluster import NOBODY
from data_utils.dedup.filter import outputs
from data_utils.dedup.filter.diversity import Diversity
from data_utils.dedup.filter.finishing import Earlier, Origins, finish_shards
from data_utils.dedup.filter.targets import Reading
from data_utils.dedup.index import Index
from data_utils.dedup.kernels.row_tokens import FIELDS, PROMPT, REJECTED
from data_utils.dedup.pipeline import make_job, run_layers
from data_utils.dedup.rows.blocks import Problem
from data_utils.dedup.rows.inputs import source_blocks
from data_utils.dedup.rows.layouts import all_bad, row_refusal
from data_utils.dedup.runners import Runner, open_runner
from data_utils.dedup.setup import Setup, files_of
from data_utils.dedup.signature import Shard, make_shards
from data_utils.dedup.summary import log_summary, summarise
from data_utils.errors import DataError, safe_line
from data_utils.readers.records import BadRow
from data_utils.sources.base import Source, hash_of

logger = logging.getLogger(__name__)


def run_command(setup: Setup) -> dict[str, Any]:
    """Within `setup.holding()`. Holds the workers for the length of a run."""
    config = setup.config
    index = Index(setup.index_url, config.preset, setup.rules) if setup.index_url else None
    with open_runner(config.threads, config.workers, config.cluster) as runner:
        summary = _Run(setup).on(runner, index)
    summary["seconds"] = time.perf_counter() - setup.started
    log_summary(summary, config)
    return summary


class _Run:
    def __init__(self, setup: Setup) -> None:
        self.config = setup.config
        self.setup = setup

    def on(self, runner: Runner, index: Index | None) -> dict[str, Any]:
        """Reads, decides and writes. Returns the summary."""
        config = self.config
        setup = self.setup
        if setup.rules.encoder:
            from data_utils.dedup.match.encoder import check_encoder  # needs the semantic extra

            task = setup.rules.encoder, "attention" in setup.rules.methods
            list(runner.map(check_encoder, [task], "loading the encoder"))
        evaluation = [self._shards(runner, [source], True) for source in setup.evaluation]
        inputs = self._shards(runner, setup.inputs, False)
        problems = self._problems(inputs)
        earlier = list(map(self._evaluation_set, setup.evaluation, evaluation))
        is_repeat = index is not None and index.begin(inputs, setup.output, config.output, config.overwrite)
        reading = Reading(hash_of([shard.name for shard in inputs]), index is not None, is_repeat)
        for target in setup.targets:
            target.check_after_reading(reading)
        if is_repeat:
            logger.info("The index has this run already, so only the runs before it are checked against.")

        job = make_job(setup.rules, runner, setup.folder, inputs, list(chain.from_iterable(evaluation)), index)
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
        for finished in finish_shards(job, outcome, origins, numbered, setup.removed is not None):
            diversity.add(finished.survey)
            parts.append(finished.part)
            logs.append(finished.log)
        with self._replacing(index, reading):
            self._stage(parts, logs, inputs[0].block.layout.names if inputs and inputs[0].block else ())
            for target in setup.targets:
                target.check_staged(reading)
            if index:
                vectors = outcome.sentence.files_for_index(outcome.decisions.kept) if outcome.sentence else []
                index.stage(job, outcome.decisions.kept, vectors, " ".join(config.inputs), setup.output)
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
        setup = self.setup
        read = files_of(setup.inputs)
        with staging(setup.output.path, read) as file:
            outputs.write_output(file, setup.output.path, parts, columns)
        if setup.removed:
            with staging(setup.removed.path, read) as file:
                for log in logs:
                    file.write(store.read_bytes(log))

    @contextmanager
    def _replacing(self, index: Index | None, reading: Reading) -> Iterator[None]:
        """The body stages the output, the log and the index. Only then is any of them replaced."""
        setup = self.setup
        try:
            yield
            for target in setup.targets:
                target.check_staged(reading)  # storing an index takes a while
            if setup.removed:
                setup.removed.announce(reading)
            setup.output.announce(reading, setup.removed)
            for target in setup.targets:
                target.publish()
            if index:
                index.commit()
        finally:
            for target in setup.targets:
                target.settle()
            if index:
                index.settle()

    def _shards(self, runner: Runner, sources: Sequence[Source], for_evaluation: bool) -> list[Shard]:
        blocks = [
            block
            for source in sources
            for block in source_blocks(source, self.setup.layout, self.setup.folder, for_evaluation)
        ]
        if self.config.cluster:
            runner.check_reach([self.setup.folder, *{block.url for block in blocks if block.start is not None}])
        return make_shards(blocks, self.setup.rules, runner, self.setup.folder)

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
                    raise row_refusal(text, is_first=not first_row + row)
                found[first_row + row] = text
            first_row += shard.rows
            units += notes["units"]
        if found and len(found) == first_row:
            raise all_bad(found[0])
        return found


def _has_questions(shard: Shard) -> bool:
    """A pair may have its prompt within its two sides."""
    file = shard.open()
    lengths = np.diff(file["bounds"]).reshape(-1, FIELDS)
    return bool(lengths[:, : PROMPT + 1].any() or lengths[:, REJECTED].any())
