"""`d3rlhf eval`: a model answers some prompts, alone or beside a baseline, and a reward judges the answers."""

import functools
import json
import logging
import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from data_utils.errors import printable
from data_utils.phases.corpus import Corpus
from data_utils.phases.selection import BAD_ROW
from data_utils.phases.splits import Phase, SplitPlan
from data_utils.phases.tasks import task_of
from data_utils.tokenization.truncation import PromptTokenizer, TokenizedRows
from training.config.evaluation import DEFAULT_EVAL_PROMPTS, EvalConfig
from training.config.files import full_path
from training.errors import UserError
from training.evaluation.comparison import SIDES, log_answers, log_summary, notes_on_verdicts, summarise
from training.evaluation.defaults import Provenance
from training.evaluation.independence import Independence, independence
from training.evaluation.judge import Judge, Judged
from training.evaluation.output_file import FORMAT_VERSION, check_output, writing
from training.evaluation.policy import Drawn, Policy
from training.evaluation.rows import Row, all_rows, files_of, held_out_rows
from training.evaluation.run_record import RunRecord
from training.evaluation.second_opinion import SecondOpinion
from training.models.loading import ModelSource
from training.rewards.mixture import mean_of
from training.rewards.sample import Sample
from training.trainer.data.history import History
from training.trainer.data.lengths import answer_limit, divide
from training.trainer.data.phase_data import open_corpus, sample_rows

logger = logging.getLogger(__name__)

_EPISODES_AT_A_TIME = 256
_EXAMPLES = 4


def run_eval(config: EvalConfig, provenance: Provenance) -> dict[str, Any]:
    """Returns the summary; the file also has every answer."""
    judge = Judge(config)
    environment = judge.mixture.environment
    model = Policy(config.model_name_or_path, "--model_name_or_path", config, environment)
    # Or the model's start would answer without the system prompt or the tools that the model is given.
    template = model.chat_format.template.saved if provenance.chose_template and not provenance.names_baseline else None
    start = config.baseline_model_name_or_path
    baseline = Policy(start, "--baseline_model_name_or_path", config, environment, template) if start else None
    policies = [model, baseline] if baseline else [model]
    opinion = SecondOpinion(config, judge) if config.judge else None
    record = RunRecord(config)
    replaced = _replaced_models(provenance, baseline, judge)
    corpus = open_corpus(config.data_settings(), Phase.PPO, config.environment)
    check_output(config, files_of(corpus))
    names = [each.source.name for each in (model, baseline, judge.model, opinion) if each]
    history = History(names, config.data_settings(), corpus)
    labeller = opinion or judge.model
    picker = judge.model.source if judge.model and config.best_of > 1 else None
    standing = independence(labeller.source, model.source, picker, history) if labeller and baseline else None
    config = replace(config, all_rows=True) if _is_all_new(config, provenance, corpus, history) else config
    prompts = _Prompts(config, corpus, history)
    config = prompts.give_to(policies, provenance.answer_limit)
    rows = prompts.rows
    judge.mixture.check_columns(lambda: (row.example.columns for row in rows))
    without_kl = _why_no_kl(model.source, baseline.source, config) if baseline else None
    log_ratios: list[float] = []
    if environment:
        sides = [_judged_episodes(policy, rows, judge, config) for policy in policies]
    else:
        sides, log_ratios = _judged_answers(model, baseline, rows, judge, config, bool(baseline) and not without_kl)
    if judge.has_reward and all(answer.reward is None for side in sides for answer in side):
        raise UserError(f"The reward applies to no answer: every function returned None, as for {sides[0][0].sample}.")
    answers = _entries(sides, len(rows), log_ratios, opinion(*sides) if opinion else ())

    figures = summarise(answers, config.samples_per_prompt, judge.verdicts, config.pass_threshold)
    summary = {"format_version": FORMAT_VERSION, **figures}
    for side, policy in zip(SIDES, policies, strict=False):
        summary[side] = {"name": policy.source.name, **summary[side]}
    summary["overlap"] = sum(_was_trained_on(row, history, config) for row in rows)
    notes = [*provenance.notes, *replaced, *_notes_on_overlap(summary["overlap"], history, config)]
    notes += [f"There is no KL: {without_kl}."] if without_kl else []
    if baseline and not without_kl and model.chat_format.template.source != baseline.chat_format.template.source:
        notes.append("The models have different prompt formats, and the KL includes that difference.")
    if config.samples_per_prompt > 1 and judge.has_reward and "pass@1" not in summary["model"]:
        notes.append("There is no pass@k: the reward is no verdict of 0 or 1. --pass_threshold says what passes.")
    summary |= _judges(summary, answers, judge, opinion, provenance, standing)
    notes += [*(standing.notes if standing else ()), *notes_on_verdicts(summary)]
    summary |= {"best_of": config.best_of, "dropped": dict(+prompts.dropped), "cut": dict(prompts.cut), "notes": notes}
    summary["examples"] = sorted(random.Random(config.seed).sample(range(len(answers)), min(_EXAMPLES, len(answers))))
    log_answers(answers, config.show_rows)
    log_summary(summary, str(judge))
    if config.output:
        with writing(config, files_of(corpus)) as file:
            text = json.dumps(summary | {"settings": asdict(config), "answers": answers}, indent=2, ensure_ascii=False)
            file.write(f"{text}\n".encode(errors="backslashreplace"))
        logger.info("Wrote the figures and all the answers to %s", config.output)
    record.keep(summary, answers, config.judge or str(judge), files_of(corpus))
    return summary


def _judges(
    summary: dict[str, Any],
    answers: Sequence[dict[str, Any]],
    reward: Judge,
    opinion: SecondOpinion | None,
    provenance: Provenance,
    standing: Independence | None,
) -> dict[str, Any]:
    """Who gave the win rate. If that is --judge, the reward has one of its own."""
    described = reward.description() | {"trained_on": provenance.trained_on_judge}
    judge = opinion.description() | {"trained_on": False} if opinion else described
    if "baseline" not in summary:
        return {"judge": judge}
    judge["model_labelled"] = judge["model"] is not None
    judge["independent"] = not judge["trained_on"] and (standing is None or standing.independent)
    if standing:
        judge["trained_on"] |= standing.trained_on
        judge["shared_prompts"] = standing.shared_prompts
    if not opinion:
        return {"judge": judge}
    judge["order_agreement"] = mean_of(entry["judge"].get("orders_agree") for entry in answers)
    return {"judge": judge, "own_reward": described | summary["own_reward"] if reward.has_reward else None}


def _is_all_new(config: EvalConfig, provenance: Provenance, corpus: Corpus, history: History) -> bool:
    """A model alone answers all of a file that it has never seen, unless the data or a flag sets rows aside."""
    if config.baseline_model_name_or_path or config.all_rows or provenance.names_split:
        return False
    if any(member.named_split or len(member.scan.held_out.keys) for member in corpus.members(Phase.PPO)):
        return False
    return not any(map(history.split_of, range(len(history.records))))


def _judged_answers(
    model: Policy, baseline: Policy | None, rows: Sequence[Row], judge: Judge, config: EvalConfig, with_kl: bool
) -> tuple[list[list[Judged]], list[float]]:
    """Each side's, and the log-ratios. The reward comes last, so that its model need not share the device."""
    count = config.best_of
    draws = list(range(1, count + 1)) if count > 1 else [0]
    is_same = bool(baseline and baseline.answers_like(model))
    log_ratios: list[float] = []
    theirs: list[Drawn] = []
    if is_same and count > 1:  # then one pass over each prompt serves both sides
        with model.loaded():
            ours = model.answer(rows, draws=[0, *draws])
        theirs = ours[:: count + 1]
        del ours[:: count + 1]
    else:
        with model.loaded():
            ours = model.answer(rows, draws=draws)
    if baseline and not theirs:
        with baseline.loaded():
            theirs = baseline.answer(rows)
            if with_kl:
                under_baseline = [each.log_prob for each in theirs] if is_same else baseline.log_probs(_samples(ours))
                log_ratios = [each.log_prob - other for each, other in zip(ours, under_baseline, strict=True)]
    judged = judge(_samples(ours + theirs))
    picked = [max(judged[start : start + count], key=_reward_or_least) for start in range(0, len(ours), count)]
    return [picked, judged[len(ours) :]] if baseline else [picked], log_ratios


def _samples(drawn: Sequence[Drawn]) -> list[Sample]:
    return [each.sample for each in drawn]


def _reward_or_least(answer: Judged) -> float:
    return -math.inf if answer.reward is None else answer.reward


def _judged_episodes(policy: Policy, rows: Sequence[Row], judge: Judge, config: EvalConfig) -> list[Judged]:
    """Some at a time, since an environment's instance and its thread live until the episode has been judged."""
    size = max(1, max(_EPISODES_AT_A_TIME, config.per_device_eval_batch_size) // config.samples_per_prompt)
    with policy.loaded():
        drawn = (policy.answer(rows, slice(start, start + size)) for start in range(0, len(rows), size))
        parts = map(judge, map(_samples, drawn))
        return [each._replace(sample=each.sample._replace(instance=None)) for part in parts for each in part]


def _entries(
    sides: Sequence[Sequence[Judged]], prompts: int, log_ratios: Sequence[float], verdicts: Sequence[dict[str, Any]]
) -> list[dict[str, Any]]:
    """One for each sample of each prompt, with the answer of each side and the verdict of --judge."""
    entries = []
    for at, answers in enumerate(zip(*sides, strict=True)):
        entry: dict[str, Any] = {"row": at * prompts // len(sides[0]), "prompt": answers[0].sample.observed.prompt}
        entry |= zip(SIDES, map(_described, answers), strict=False)
        entry |= {"judge": verdicts[at]} if verdicts else {}
        entries.append(entry | ({"log_ratio": log_ratios[at] if log_ratios else None} if len(sides) > 1 else {}))
    return entries


def _replaced_models(provenance: Provenance, baseline: Policy | None, judge: Judge) -> list[str]:
    """Notes on the run's own models whose folders now hold others. A baseline that was not named is refused."""

    def is_replaced(source: ModelSource) -> bool:
        then = provenance.fingerprints.get(full_path(source.name))
        return then is not None and then != source.fingerprint()

    notes = []
    if baseline and is_replaced(baseline.source):
        notes.append(f"The baseline {baseline.source.name} has been replaced since the model's run started from it.")
        if not provenance.names_baseline:
            raise UserError(
                f"{notes[0]} Give --baseline_model_name_or_path a copy of the earlier one, or this one to compare "
                "with it all the same; or pass --alone."
            )
    if judge.model and is_replaced(judge.model.source):
        notes.append(f"The reward model {judge.model.source.name} has been replaced since the model's run used it.")
    return notes


def _was_trained_on(row: Row, history: History, config: EvalConfig) -> bool:
    """A held-out task is new even if its stock prompt is not."""
    if config.environment and history.seen.has(task_of(row.example)):
        return True
    return (config.all_rows or not config.environment) and history.seen.has(row.example.subject)


def _notes_on_overlap(overlap: int, history: History, config: EvalConfig) -> list[str]:
    if overlap:
        return [f"--all_rows includes prompts that it was trained on, or the baseline or the judge was: {overlap:,}."]
    if history.records[0] is None and not config.all_rows:
        return [f"Nothing says what {config.model_name_or_path} was trained on, so these prompts may not be new to it."]
    if not config.all_rows and history.has_data_changed():
        return ["The data has changed since the model was trained. A training prompt that was reworded passes as new."]
    return []


class _Prompts:
    """A sample of the held-out rows, or with --all_rows of all. It follows from the data seed."""

    def __init__(self, config: EvalConfig, corpus: Corpus, history: History) -> None:
        self._config = config
        self._taught = history.answer_tokens
        self.dropped = Counter[str]()
        if config.all_rows:
            read = list(all_rows(corpus))
            rows = [row for row in read if not row.problem]
            limit = config.max_eval_rows
            self.dropped[BAD_ROW] += len(read) - len(rows)
            if not read:
                raise UserError("The data is empty. Check --data_path.")
            if known := config.judge and history.record(config.judge):
                new = [row for row in rows if not known.has(row.example.subject)]
                if rows and not new:
                    raise UserError(f"{config.judge} was trained on all these prompts. Give --data_path others.")
                self.dropped["the judge was trained on it"] += len(rows) - len(new)
                rows = new
            logger.info("%d rows, all of which may be judged", len(rows))
        else:
            split = history.split_of(0) or SplitPlan(Phase.PPO.sole_split, by_use=True)
            if config.data_split not in (None, split.data_split):
                split = SplitPlan(config.data_split)
            phase, rows = held_out_rows(corpus, split, config.eval_fraction, history.seen.hashes, self.dropped)
            limit = config.max_eval_rows or DEFAULT_EVAL_PROMPTS
            if not rows:
                raise UserError(
                    f"No prompts of the {phase.label} phase are held out from the model, the baseline and the judge. "
                    "Give --data_path a file of other prompts, with --all_rows."
                )
            logger.info("%d held-out prompts of the %s phase (--all_rows takes a whole file)", len(rows), phase.label)
        if limit and limit < len(rows):
            logger.info("  evaluation takes %d of them (--max_eval_rows)", limit)
        self.rows = sample_rows(rows, config.data_seed, limit)

    def give_to(self, policies: list[Policy], run_answer_limit: int | None) -> EvalConfig:
        """Keeps the rows that every model can take, cut as in PPO. Returns the settings with the limits in effect."""
        config = self._config
        examples = [row.example for row in self.rows]

        @functools.cache
        def tokenize(limit: int) -> list[TokenizedRows]:
            return [PromptTokenizer(policy.chat_format, limit)(examples) for policy in policies]

        def measure(limit: int) -> tuple[int, int]:
            longest = max((len(row["prompt"]) for each in tokenize(limit) for _, row in each.rows), default=0)
            if run_answer_limit:  # it yields to longer prompts than the run had
                return longest, run_answer_limit
            in_data = PromptTokenizer(policies[0].chat_format, limit).answer_lengths(examples)
            return longest, answer_limit(self._taught, max(in_data, default=0))

        window = min(policy.source.context for policy in policies)
        for_prompts, for_answers = divide(
            window, config.max_prompt_seq_len, config.max_answer_seq_len, measure, bool(config.environment)
        )
        tokenized = tokenize(for_prompts)
        for policy, rows in zip(policies, tokenized, strict=True):
            if rows.without_place and not config.skip_bad_rows:
                raise UserError(f"For {policy.source.name}, {next(iter(rows.without_place.values()))}.")
        by_index = [dict(each.rows) for each in tokenized]
        shared = sorted(by_index[0].keys() & by_index[-1].keys())
        self.rows = [self.rows[index] for index in shared]
        self.dropped.update(tokenized[0].dropped | tokenized[-1].dropped)
        self.cut = tokenized[0].cut | tokenized[-1].cut
        if not shared:
            reasons = "; ".join(f"{count}: {reason}" for reason, count in (+self.dropped).items())
            raise UserError(f"No prompt is left to judge on ({reasons}). Mend the data, or see --data_columns.")
        for policy, own in zip(policies, by_index, strict=True):
            policy.take([own[index]["prompt"] for index in shared], for_prompts, for_answers)
        for action, counts in (("dropped", +self.dropped), ("cut", self.cut)):
            for reason, count in counts.items():
                logger.info("  %s %d: %s", action, count, printable(reason))
        return replace(config, max_prompt_seq_len=for_prompts, max_answer_seq_len=for_answers)


def _why_no_kl(model: ModelSource, baseline: ModelSource, config: EvalConfig) -> str | None:
    sizes = {each.config.get_text_config().vocab_size for each in (model, baseline)}
    if len(sizes) > 1 or model.tokenizer.get_vocab() != baseline.tokenizer.get_vocab():
        return "the models have different vocabularies"
    if config.environment:
        return "it is not taken of episodes with tools"
    if config.best_of > 1:
        return "the best of several answers is no sample of a model's distribution"
    if config.top_p < 1:
        return "answers under --top_p are no sample of a model's whole distribution"
    return None if config.temperature else "greedy answers are no sample of a model's distribution"


def _described(answer: Judged) -> dict[str, Any]:
    sample, reward, parts = answer
    scores: dict[str, Any] = {"reward": reward, "reward_parts": parts}
    if transcript := sample.transcript:
        turns = [turn.message() for turn in transcript.turns]
        scores |= {"turns": turns, "tool_calls": transcript.calls, "tool_failures": transcript.failures}
    return {"text": sample.completion, **scores, "length": sample.length, "stopped": sample.stopped}
