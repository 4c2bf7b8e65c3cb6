"""Opens a phase's cached rows for a stage, and says what it got."""

import logging
from typing import Any, NamedTuple

import numpy as np

from data_utils import create_prompt_dataset, get_raw_dataset
from data_utils.phase_dataset import PhaseDataset
from data_utils.splits import Phase, parse_split
from training.config.groups import DataSettings, LabelSettings, RunSettings

logger = logging.getLogger(__name__)


class PhaseData(NamedTuple):
    train: PhaseDataset
    held_out: PhaseDataset

    @property
    def longest(self) -> int:
        return max(self.train.longest, self.held_out.longest)

    def counts(self) -> dict[str, Any]:
        report = self.train.report
        return {
            "train": len(self.train),
            "eval": len(self.held_out),
            "tokens": self.train.tokens,
            "cache": "hit" if report.was_cached else "built",
            "dropped": report.dropped,
            "cut": report.cut,
        }

    def describe(self) -> None:
        counts = self.counts()
        logger.info(
            "%s: %s training rows (%s tokens) and %s held out, of %s read; cache %s",
            self.train.phase.label,
            *(f"{number:,}" for number in (counts["train"], counts["tokens"], counts["eval"])),
            f"{self.train.report.rows_read:,}",
            counts["cache"],
        )
        for action in ("dropped", "cut"):
            for reason, count in counts[action].items():
                logger.info("  %s %s: %s", action, f"{count:,}", reason)

    def eval_rows(self, settings: RunSettings, default_limit: int) -> list[dict[str, Any]]:
        if not len(self.held_out):
            logger.warning("No rows are held out, so nothing is evaluated. Raise --eval_fraction or add data.")
        rows = sample_rows(self.held_out, settings, default_limit)
        if len(rows) < len(self.held_out):
            logger.info("  evaluation takes %d of the held-out rows (--max_eval_rows)", len(rows))
        return rows


def check_data_settings(settings: DataSettings) -> None:
    """What can be refused before a tokenizer is fetched."""
    parse_split(settings.data_split)
    for name in settings.data_path:
        get_raw_dataset(name)


def load_phase(settings: DataSettings, phase: Phase, tokenizer: Any, max_length: int) -> PhaseData:
    train, held_out = create_prompt_dataset(
        -1,
        settings.data_path,
        settings.data_split,
        settings.data_output_path,
        phase,
        settings.data_seed,
        tokenizer,
        max_length,
        eval_fraction=settings.eval_fraction,
        prompt_format=settings.prompt_format,
        train_on=settings.train_on if isinstance(settings, LabelSettings) else "assistant",
    )
    return PhaseData(train, held_out)


def sample_rows(dataset: PhaseDataset, settings: RunSettings, default_limit: int) -> list[dict[str, Any]]:
    """A sample that follows from the data seed, so that runs with different seeds are judged on the same rows."""
    order = np.random.default_rng(abs(settings.data_seed)).permutation(len(dataset))
    return [dataset[index] for index in sorted(order[: settings.max_eval_rows or default_limit].tolist())]
