"""The rows of all three phases as `train` gives them, before any stage has run."""

from typing import NamedTuple

from data_utils.phases.corpus import Corpus
from data_utils.phases.loading import open_phase
from data_utils.phases.splits import PIPELINE_SPLIT, Phase, SplitPlan
from data_utils.tokenization.chat_format import ChatFormat
from training.config.commands import PrepareConfig, TrainConfig
from training.trainer.data.lengths import prompts_and_answer_limit
from training.trainer.data.phase_data import PhaseData, phase_request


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
    split = SplitPlan(config.data_split or PIPELINE_SPLIT, by_use=not config.data_split)

    def rows(phase: Phase, limit: int) -> PhaseData:
        request = phase_request(config, phase, split, limit)
        return PhaseData(*open_phase(corpus, request, chat_format, may_be_empty=may_be_empty))

    phases = {phase: rows(phase, config.max_seq_len or context) for phase in (Phase.SFT, Phase.REWARD)}
    taught = phases[Phase.SFT].train.report.answer_tokens
    phases[Phase.PPO], answer = prompts_and_answer_limit(config, context, taught, lambda limit: rows(Phase.PPO, limit))
    return AllPhaseData(phases, answer)
