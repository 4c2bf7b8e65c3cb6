"""Opens a run's sources and a phase's cached rows for a stage."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from data_utils.common.key_sets import NO_KEYS, Keys
from data_utils.common.user_code import load_module
from data_utils.examples.columns import ColumnMapping
from data_utils.phases.cache import cache_folder
from data_utils.phases.corpus import Corpus
from data_utils.phases.loading import PhaseRequest, fingerprint_of, open_phase
from data_utils.phases.phase_dataset import TRAINED_PROMPTS, PhaseDataset
from data_utils.phases.splits import Phase, SplitPlan, parse_split
from data_utils.sources.base import SourceOptions
from data_utils.tokenization.chat_format import ChatFormat
from training.config import trusted_code
from training.config.data import DataSettings, LabelSettings
from training.config.run import RunSettings
from training.models.seen_prompts import SeenPrompts
from training.reporting import data_report

logger = logging.getLogger(__name__)


class PhaseData(NamedTuple):
    train: PhaseDataset
    held_out: PhaseDataset

    @property
    def longest(self) -> int:
        return max(self.train.longest, self.held_out.longest)

    @property
    def fingerprints(self) -> dict[str, str]:
        """Of the sources' content, and of how that is split and encoded."""
        return {"--data_path": self.train.report.fingerprint}

    def seen_after(self, before: SeenPrompts, corpus: Corpus) -> SeenPrompts:
        """The record of a model that is trained on these rows."""
        report, phase = self.train.report, self.train.phase
        split = report.split
        if split.by_use and not report.elsewhere:
            split = replace(split, data_split=phase.sole_split)
        sources = tuple(member.fingerprint for member in corpus.members(phase))
        taught = 0 if phase is Phase.PPO else report.answer_tokens
        return SeenPrompts.merged([SeenPrompts(report.hashes(TRAINED_PROMPTS), sources, split, taught), before])

    def counts(self) -> dict[str, Any]:
        return data_report.figures(self.train, self.held_out)

    def describe(self, with_sources: bool = True) -> None:
        if with_sources:
            data_report.log_sources(self.train.report)
        data_report.log_phase(self.train, self.held_out)

    def describe_use(self, rows_taken: int) -> None:
        if rows_taken < len(self.train):
            logger.info(f"  --max_steps ends the run after {rows_taken:,} of its {len(self.train):,} training rows")

    def eval_rows(self, settings: RunSettings, default_limit: int) -> list[dict[str, Any]]:
        if not len(self.held_out):
            logger.warning("No rows are held out, so nothing is evaluated. Raise --eval_fraction or add data.")
        rows = sample_rows(self.held_out, settings, default_limit)
        if len(rows) < len(self.held_out):
            logger.info("  evaluation takes %d of the held-out rows (--max_eval_rows)", len(rows))
        return rows


def open_corpus(settings: DataSettings, first_phase: Phase) -> Corpus:
    """Finds the sources, so that a wrong name is refused before a tokenizer is fetched."""
    if settings.data_split:
        parse_split(settings.data_split)
    for name in settings.dataset_module or ():
        load_module(name, "--dataset_module")
        trusted_code.remember(name)
    options = SourceOptions(
        str(cache_folder(settings.data_output_path)),
        settings.data_seed,
        int(os.environ.get("LOCAL_RANK", -1)),
        ColumnMapping(settings.data_columns or ()),
        settings.data_encoding,
    )
    corpus = Corpus(
        settings.data_path,
        settings.sft_only_data_path,
        options,
        settings.data_weights,
        settings.skip_bad_rows,
        settings.dedup_request(),
    )
    logger.debug("Sources: %s", [member.source.name for member in corpus.members(first_phase)])
    return corpus


def phase_request(settings: DataSettings, phase: Phase, split: SplitPlan, max_length: int) -> PhaseRequest:
    request = PhaseRequest(phase, split, settings.eval_fraction, max_length)
    if phase is Phase.SFT and isinstance(settings, LabelSettings):
        return replace(request, train_on=settings.train_on, keeps_duplicates=settings.dedup_schedule)
    return replace(request, keeps_turns=phase is Phase.PPO and getattr(settings, "scores_text", False))


def load_phase(
    corpus: Corpus,
    request: PhaseRequest,
    chat_format: ChatFormat,
    seen: Keys = NO_KEYS,
    resumed: Mapping[str, Any] | None = None,
) -> PhaseData:
    """`resumed` is the identity of the run that goes on. One that was split by whole prompts alone keeps its rows."""
    by_prompt = replace(request, split=replace(request.split, guards_held_out=False))
    if resumed and resumed.get("contents", {}).get("--data_path") == fingerprint_of(corpus, by_prompt, chat_format):
        return PhaseData(*open_phase(corpus, by_prompt, chat_format))
    return PhaseData(*open_phase(corpus, request, chat_format, seen=seen))


def sample_rows(dataset: PhaseDataset, settings: RunSettings, default_limit: int) -> list[dict[str, Any]]:
    """A sample that follows from the data seed, so that runs with different seeds are judged on the same rows."""
    order = np.random.default_rng(abs(settings.data_seed)).permutation(len(dataset))
    return [dataset[index] for index in sorted(order[: settings.max_eval_rows or default_limit].tolist())]
