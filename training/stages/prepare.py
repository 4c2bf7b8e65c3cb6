"""Builds the caches of all phases and shows them, with no launcher and no model weights. Also lists and clears them."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

from tqdm import tqdm

from data_utils.errors import listed
from data_utils.phases.building import why_empty
from data_utils.phases.cache import cache_folder, list_caches, remove_cache
from data_utils.phases.corpus import EmptyPhaseError
from data_utils.phases.selection import BAD_ROW
from data_utils.phases.splits import Phase
from training.config.commands import PrepareConfig
from training.models.loading import ModelSource
from training.reporting import data_report
from training.trainer.data.phase_data import open_all_phases, open_corpus

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1  # of what --json prints


def run_prepare(config: PrepareConfig, colour: bool = False) -> dict[str, Any]:
    """Returns what `prepare --json` prints. Data that serves only some phases is no mistake here."""
    corpus = open_corpus(config, Phase.SFT)
    source = ModelSource(config.model_name_or_path, "--model_name_or_path")
    chat_format = source.chat_format(config)
    loaded, _ = open_all_phases(config, corpus, chat_format, source.context, may_be_empty=True)
    problems = []
    for phase, data in loaded.items():
        if phase is Phase.SFT:
            data_report.log_sources(data.train.report)
            if config.show_rows:
                logger.info("%s", data_report.legend(colour))
        if len(data.train):
            logger.info("")
            data.describe(with_sources=False)
            data_report.log_details(data.train, data.held_out)
            data_report.log_rows(data.train, chat_format.tokenizer, config.show_rows, colour)
        elif data.train.report.split.shares[phase - 1]:
            problems.append(EmptyPhaseError(phase, why_empty(corpus, data.train.report, phase)))
    if not any(len(data.train) for data in loaded.values()):
        raise problems[0]
    for problem in problems:
        logger.warning("%s", problem)

    report = loaded[Phase.SFT].train.report  # the one phase that reads every source
    dropped = sum((Counter(data.train.report.dropped) for data in loaded.values()), Counter[str]())
    if BAD_ROW in dropped:
        dropped[BAD_ROW] = report.dropped[BAD_ROW]  # such a row is in no phase, so each has counted it
    return {
        "rows_read": report.rows_read,
        "dropped": dict(dropped),
        "bad_rows": list(report.bad_rows()),
        "phases": {phase.label: data.counts() for phase, data in loaded.items()},
    }


def manage_caches(config: PrepareConfig) -> dict[str, Any]:
    """`--list_caches` and `--clear_caches`. Returns what `--json` prints."""
    root = cache_folder(config.data_output_path)
    caches = list_caches(root)
    if config.clear_caches:
        found = caches
        caches = []
        for entry in found:
            if remove_cache(Path(entry["path"])):
                caches.append(entry)
            else:
                logger.warning("%s is being built, and stays.", entry["path"])
    for entry in caches:
        contents = "not whole" if entry["rows"] is None else f"{entry['rows']:,} rows of {listed(entry['sources'], 3)}"
        size = tqdm.format_sizeof(entry["bytes"], "B")
        logger.info("%-31s  %s  %7s  %s", Path(entry["path"]).name, entry["built"], size, contents)
    total = tqdm.format_sizeof(sum(entry["bytes"] for entry in caches), "B")
    logger.info("%s %d caches (%s) in %s", "Removed" if config.clear_caches else "Found", len(caches), total, root)
    return {"removed" if config.clear_caches else "caches": caches}
