"""Stops `train` before PPO if its reward model is no better than chance or length."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from data_utils.phases.splits import Phase
from data_utils.tokenization.chat_format import ChatFormat
from training.config.commands import RewardConfig
from training.engine.placement import Placement
from training.engine.ranks import Ranks
from training.errors import UserError, see
from training.evaluation.beyond_length import RankedPair, beats_length
from training.evaluation.verdict import WEAK, audit_of, doubt, is_convincing, weakness
from training.folders.layout import WARNINGS
from training.folders.run_folder import RunFolder
from training.models.fast.backends import without_kernels_per_shape
from training.models.loading import ModelSource
from training.reporting.intervals import share_above_zero, wilson_interval
from training.stages.supervised import DEFAULT_EVAL_ROWS, Row
from training.trainer.data.history import History
from training.trainer.data.phase_data import load_phase, open_corpus, phase_request, sample_rows
from training.trainer.data.sources import target_of
from training.trainer.reward_scores import group_scores
from training.trainer.stage_run import leave_report
from training.trainer.trainee import Trainee

logger = logging.getLogger(__name__)

_FEWEST_PAIRS = 64
_STEPS_OF_A_TRIAL = 3
_PAIRS_OF_A_TRIAL = 256


@dataclass
class RewardGate:
    """All ranks call `check` together."""

    pipeline: RunFolder
    ranks: Ranks
    dtype: torch.dtype
    batch_size: int  # the reward stage's, over all ranks
    goes_on_anyway: bool

    def check(self, config: RewardConfig, summary: dict[str, Any]) -> None:
        """`config` and `summary` are those of the finished reward stage."""
        audit = self.ranks.on_main(lambda: audit_of(config.output_dir))
        if not audit:
            logger.warning("The reward model has no held-out figures, so PPO goes on without a check of it.")
            return
        if is_convincing(audit):
            return
        data = summary["data"]
        is_trial = self._is_trial(config, summary)
        may_have_enough = data["eval"] + data.get("left_to_other_stages", _FEWEST_PAIRS) >= _FEWEST_PAIRS
        folder = RunFolder(config.changed(resume=True, overwrite=False))
        pairs = self._ranked(config, folder, data.get("max_length")) if may_have_enough and not is_trial else []
        if len(pairs) < _FEWEST_PAIRS:
            if message := doubt(audit):
                lacking = "training" if is_trial else "data"
                logger.warning("%s That is too little %s to tell, so PPO goes on. %s", message, lacking, see(WEAK))
            return
        accuracy = share_above_zero(pair.margin for pair in pairs)
        if beats_length(pairs):
            logger.info(
                f"  the reward model beats chance and length, with {accuracy:.1%} of {len(pairs):,} unseen pairs"
            )
            return
        longer = share_above_zero(pair.lengths[0] for pair in pairs)
        interval = wilson_interval(accuracy, len(pairs))
        message = f"{weakness(len(pairs), accuracy, interval, longer)} {_advice(interval[1], longer)}"
        self.ranks.on_main(lambda: self._keep_for_report(folder, message, summary["steps"]))
        if self.goes_on_anyway:
            logger.warning("%s PPO goes on, as --allow_weak_reward_model asks.", message)
            return
        self.ranks.on_main(lambda: leave_report(self.pipeline.home))
        old_run = f", and the old run in {self.pipeline.home} is unchanged" * self.pipeline.is_aside
        raise UserError(
            f"{message} PPO was not started. The SFT and reward models are "
            f"kept in {self.pipeline.path}{old_run}. After that change, start again with --overwrite; or add "
            f"--resume --allow_weak_reward_model to go on with them. {see(WEAK)}"
        )

    def _is_trial(self, config: RewardConfig, summary: dict[str, Any]) -> bool:
        """Whether a step limit has kept the model from learning what its pairs could teach."""
        steps = summary["steps"]
        saw_few = steps * self.batch_size < min(summary["data"]["train"] / 2, _PAIRS_OF_A_TRIAL)
        return bool(steps == config.max_steps and (steps <= _STEPS_OF_A_TRIAL or saw_few))

    def _ranked(self, config: RewardConfig, folder: RunFolder, max_length: int | None) -> list[RankedPair]:
        start = ModelSource.of(config, "model_name_or_path")
        chat_format = start.chat_format(config)
        identity = folder.identity() or {}
        max_length = max_length or identity["settings"]["max_seq_len"]  # a summary of release 0.1.0 has none
        rows = _unseen_pairs(config, start.name, chat_format, identity, max_length)
        if len(rows) < _FEWEST_PAIRS:
            return []
        logger.info(f"  checking the reward model on {len(rows):,} pairs that it was not trained on")
        groups = [[row["chosen"], row["rejected"]] for row in rows]
        source = ModelSource.of(config, "output_dir")
        longest = max(len(ids) for group in groups for ids in group)
        placement = Placement(self.ranks, self.dtype, longest, config.seed, gathers_whole=False)
        with without_kernels_per_shape(self.ranks.device, self.dtype):
            model = placement.frozen(
                lambda: source.load_scalar_model(self.dtype, trained=True), source.name, Trainee(config).engine, False
            )
            scores = group_scores(model, self.ranks, config.per_device_eval_batch_size, groups)
        return [
            RankedPair(chosen - rejected, _length_gaps(row, chat_format))
            for row, (chosen, rejected) in zip(rows, scores, strict=True)
        ]

    def _keep_for_report(self, folder: RunFolder, message: str, step: int) -> None:
        """Once, and not in a stage that still belongs to the run which this one would replace."""
        path = folder.path / WARNINGS
        if path.is_relative_to(self.pipeline.path) and not (path.exists() and f'"{WEAK}"' in path.read_text()):
            folder.add_line(WARNINGS, {"step": step, "kind": WEAK, "message": f"{message} {see(WEAK)}"})


def _unseen_pairs(
    config: RewardConfig, start: str, chat_format: ChatFormat, identity: dict[str, Any], max_length: int
) -> list[Row]:
    """One for each prompt: the held-out ones, and then those of PPO's share, of which no stage learns the answers."""
    corpus = open_corpus(config, Phase.REWARD)
    history = History([start], config, corpus)
    own = history.rows_for(Phase.REWARD.label, Phase.REWARD, chat_format, identity)(max_length)
    found = {_prompt(row): row for row in sample_rows(own.held_out, config.data_seed, DEFAULT_EVAL_ROWS)}
    if len(own.held_out) >= DEFAULT_EVAL_ROWS:
        return list(found.values())
    split = own.train.report.split
    sft, reward, ppo = split.shares
    request = phase_request(config, Phase.REWARD, replace(split, data_split=f"{sft},{reward + ppo},0"), max_length)
    trained = {_prompt(own.train[at]) for at in range(len(own.train))}
    wider = load_phase(corpus, request, chat_format, target=target_of(config, corpus, Phase.REWARD))
    for side in (wider.train, wider.held_out):
        for row in sample_rows(side, config.data_seed, 4 * DEFAULT_EVAL_ROWS):
            if len(found) < DEFAULT_EVAL_ROWS and _prompt(row) not in trained:
                found.setdefault(_prompt(row), row)
    return list(found.values())


def _prompt(row: Row) -> int:
    return hash(tuple(row["chosen"][: row["prompt_length"]].tolist()))


def _length_gaps(row: Row, chat_format: ChatFormat) -> Sequence[int]:
    """In tokens, characters and words."""
    answers = [row[side][row["prompt_length"] : -1].tolist() for side in ("chosen", "rejected")]
    chosen, rejected = (chat_format.decode(ids).strip() for ids in answers)
    return len(answers[0]) - len(answers[1]), len(chosen) - len(rejected), len(chosen.split()) - len(rejected.split())


def _advice(highest_accuracy: float, longer: float) -> str:
    if not 0.2 < longer < 0.8:
        return f"Add pairs in which the {'shorter' if longer > 0.5 else 'longer'} answer is the better one."
    if highest_accuracy < 0.5:
        return "Look for pairs whose chosen and rejected are swapped."
    return "Check the labels, or give it more pairs, more steps or a larger model."
