"""Opens a run's sources and a phase's cached rows for a stage."""

import logging
import os
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from data_utils.cache import cache_folder
from data_utils.chat_format import ChatFormat
from data_utils.columns import ColumnMapping
from data_utils.corpus import Corpus
from data_utils.phase_dataset import PhaseDataset
from data_utils.phases import PhaseRequest, open_phase
from data_utils.sources.base import SourceOptions
from data_utils.splits import Phase, parse_split
from data_utils.user_code import load_module
from training.config import trusted_code
from training.config.groups import DataSettings, LabelSettings, RunSettings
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
        """A cache is named for its sources' content and for how that is split and encoded."""
        return {"--data_path": self.train.report.folder.name}

    def counts(self) -> dict[str, Any]:
        return data_report.figures(self.train, self.held_out)

    def describe(self, settings: DataSettings, with_sources: bool = True) -> None:
        if with_sources:
            data_report.log_sources(self.train.report)
        data_report.log_phase(self.train, self.held_out, settings.data_split)

    def eval_rows(self, settings: RunSettings, default_limit: int) -> list[dict[str, Any]]:
        if not len(self.held_out):
            logger.warning("No rows are held out, so nothing is evaluated. Raise --eval_fraction or add data.")
        rows = sample_rows(self.held_out, settings, default_limit)
        if len(rows) < len(self.held_out):
            logger.info("  evaluation takes %d of the held-out rows (--max_eval_rows)", len(rows))
        return rows


def open_corpus(settings: DataSettings, first_phase: Phase) -> Corpus:
    """Finds the sources, so that a wrong name is refused before a tokenizer is fetched."""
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


def phase_request(settings: DataSettings, phase: Phase, max_length: int) -> PhaseRequest:
    request = PhaseRequest(phase, settings.data_split, settings.eval_fraction, max_length)
    if phase is Phase.SFT and isinstance(settings, LabelSettings):
        return replace(request, train_on=settings.train_on, keeps_duplicates=settings.dedup_schedule)
    return replace(request, keeps_turns=phase is Phase.PPO and getattr(settings, "scores_text", False))


def load_phase(
    settings: DataSettings, corpus: Corpus, phase: Phase, chat_format: ChatFormat, max_length: int
) -> PhaseData:
    data = PhaseData(*open_phase(corpus, phase_request(settings, phase, max_length), chat_format))
    data.describe(settings)
    return data


def sample_rows(dataset: PhaseDataset, settings: RunSettings, default_limit: int) -> list[dict[str, Any]]:
    """A sample that follows from the data seed, so that runs with different seeds are judged on the same rows."""
    order = np.random.default_rng(abs(settings.data_seed)).permutation(len(dataset))
    return [dataset[index] for index in sorted(order[: settings.max_eval_rows or default_limit].tolist())]
