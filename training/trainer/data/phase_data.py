"""Opens a run's sources and a phase's cached rows for a stage."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import numpy as np

from data_utils.common.key_sets import NO_KEYS, Keys
from data_utils.phases.building import PhaseRequest, fingerprint_of, open_phase
from data_utils.phases.corpus import Corpus
from data_utils.phases.phase_dataset import PhaseDataset
from data_utils.phases.splits import PIPELINE_SPLIT, Phase, SplitPlan
from data_utils.phases.target import TARGET_FLAG, Target
from data_utils.phases.target_rows import TargetRows, tokenize_target
from data_utils.tokenization.chat_format import ChatFormat
from training.config.commands import PrepareConfig, TrainConfig
from training.config.data import DataSettings, LabelSettings, PromptSettings
from training.config.run import RunSettings
from training.reporting import data_report
from training.trainer.data.lengths import answer_limit, divide
from training.trainer.data.sources import corpus_of, target_of

logger = logging.getLogger(__name__)

_DATE = "the chat template's date"
_RELEASE_YEAR = 2026  # of 0.1.0


class PhaseData(NamedTuple):
    """A stage's rows."""

    train: PhaseDataset
    held_out: PhaseDataset
    target: TargetRows | None = None

    @property
    def longest(self) -> int:
        return max(self.train.longest, self.held_out.longest, self.target.longest if self.target else 0)

    @property
    def fingerprints(self) -> dict[str, str]:
        """Of the sources' content, and of how that is split and tokenised."""
        report = self.train.report
        date = report.date if report.split.guards_held_out else None  # a run of 0.1.0 has it in the fingerprint
        target = {TARGET_FLAG: self.target.fingerprint} if self.target else {}
        return {"--data_path": report.fingerprint} | ({_DATE: date} if date else {}) | target

    def counts(self) -> dict[str, Any]:
        """The `data` of the run's summary."""
        return data_report.figures(self.train, self.held_out)

    def describe(self, with_sources: bool = True, command: str = "") -> None:
        """Logs what was read, dropped and cut, under the name of the command or else of the phase."""
        if with_sources:
            data_report.log_sources(self.train.report)
        data_report.log_phase(self.train, self.held_out, command or self.train.phase.label)
        if self.target:
            data_report.log_target(self.target)

    def describe_use(self, rows_taken: int) -> None:
        """Logs it if the run ends before it has seen every row."""
        if rows_taken < len(self.train):
            logger.info(f"  the step limit ends the run after {rows_taken:,} of its {len(self.train):,} training rows")

    def eval_rows(self, settings: RunSettings, default_limit: int) -> list[dict[str, Any]]:
        """The held-out rows that the stage evaluates on."""
        if not len(self.held_out):
            logger.warning("No rows are held out, so nothing is evaluated. Raise --eval_fraction or add data.")
        rows = sample_rows(self.held_out, settings.data_seed, settings.max_eval_rows or default_limit)
        if len(rows) < len(self.held_out):
            logger.info("  evaluation takes %d of the held-out rows (--max_eval_rows)", len(rows))
        return rows


def open_corpus(settings: DataSettings, first_phase: Phase, environment: str | None = None) -> Corpus:
    """Finds the sources, so that a wrong name is refused before a tokenizer is fetched."""
    corpus = corpus_of(settings, environment)
    logger.debug("Sources: %s", [member.source.name for member in corpus.members(first_phase)])
    return corpus


def phase_request(settings: DataSettings, phase: Phase, split: SplitPlan, max_length: int) -> PhaseRequest:
    """With those of the settings that bear on this phase."""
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
    target: Target | None = None,
) -> PhaseData:
    """`resumed` is the identity of the run that goes on. One that was split by whole prompts alone keeps its rows."""
    by_prompt = replace(request, split=replace(request.split, guards_held_out=False))
    contents = (resumed or {}).get("contents", {})
    if _DATE in contents:
        chat_format.fix_date(datetime.fromisoformat(contents[_DATE]))
    elif contents and _was_split(contents.get("--data_path"), corpus, by_prompt, chat_format):
        return _opened(corpus, by_prompt, chat_format, target)
    return _opened(corpus, request, chat_format, target, seen)


def _opened(
    corpus: Corpus,
    request: PhaseRequest,
    chat_format: ChatFormat,
    target: Target | None,
    seen: Keys = NO_KEYS,
    may_be_empty: bool = False,
) -> PhaseData:
    if target is None:
        return PhaseData(*open_phase(corpus, request, chat_format, may_be_empty, seen))
    train, held_out = open_phase(corpus, request, chat_format, may_be_empty, seen, target.sample.contents)
    if train.report.date:  # a resumed run renders the target on its cache's day, so this one must too
        chat_format.fix_date(datetime.fromisoformat(train.report.date))
    return PhaseData(train, held_out, tokenize_target(target, request, chat_format))


def _was_split(fingerprint: str | None, corpus: Corpus, request: PhaseRequest, chat_format: ChatFormat) -> bool:
    """Release 0.1.0 hashed the date that a template printed. That day is found by trying each, and then holds again."""
    if not chat_format.date:
        return fingerprint == fingerprint_of(corpus, request, chat_format)
    usual = chat_format.hashed_date
    day = datetime.now().replace(hour=0, minute=0, second=0, microsecond=0) + timedelta(days=2)  # of any time zone
    while day.year >= _RELEASE_YEAR:
        chat_format.hashed_date = day
        if fingerprint == fingerprint_of(corpus, request, chat_format):
            chat_format.fix_date(day)
            return True
        day -= timedelta(days=1)
    chat_format.hashed_date = usual
    return False


def prompts_and_answer_limit(
    settings: PromptSettings, window: int, taught: int, open_prompts: Callable[[int], PhaseData]
) -> tuple[PhaseData, int]:
    """PPO's rows and the limit of a sampled answer, which share `window` tokens. `open_prompts` takes a limit."""
    opened = functools.cache(open_prompts)

    def measure(limit: int) -> tuple[int, int]:
        return opened(limit).longest, answer_limit(taught, opened(limit).train.report.answer_tokens)

    may_grow = bool(getattr(settings, "environment", None))
    prompt, answer = divide(window, settings.max_prompt_seq_len, settings.max_answer_seq_len, measure, may_grow)
    return opened(prompt), answer


class AllPhaseData(NamedTuple):
    phases: dict[Phase, PhaseData]
    answer_limit: int


def open_all_phases(
    config: PrepareConfig | TrainConfig,
    corpus: Corpus,
    chat_format: ChatFormat,
    context: int,
    may_be_empty: bool = False,
) -> AllPhaseData:
    """The rows of all three phases as `train` gives them, before any stage has run."""
    split = SplitPlan(config.data_split or PIPELINE_SPLIT, by_use=not config.data_split)

    def rows(phase: Phase, limit: int) -> PhaseData:
        request = phase_request(config, phase, split, limit)
        target = None if phase is Phase.PPO else target_of(config, corpus, phase)
        if target and phase is Phase.REWARD and not target.serves():
            target = None
        return _opened(corpus, request, chat_format, target, may_be_empty=may_be_empty)

    phases = {phase: rows(phase, config.max_seq_len or context) for phase in (Phase.SFT, Phase.REWARD)}
    taught = phases[Phase.SFT].train.report.answer_tokens
    phases[Phase.PPO], answer = prompts_and_answer_limit(config, context, taught, lambda limit: rows(Phase.PPO, limit))
    return AllPhaseData(phases, answer)


def sample_rows(rows: PhaseDataset | Sequence[Any], data_seed: int, limit: int | None) -> list[Any]:
    """A sample that follows from the data seed, so that runs with different seeds are judged on the same rows."""
    order = np.random.default_rng(abs(data_seed)).permutation(len(rows))
    return [rows[index] for index in sorted(order[:limit].tolist())]
