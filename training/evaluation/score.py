"""`d3rlhf score`: every row of a file, in its order, with the reward of each of its answers."""

import logging
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, redirect_stdout
from itertools import islice
from typing import Any

from data_utils.errors import CONTROLS, DataError, printable, quoted
from data_utils.examples.conversation import with_markers
from data_utils.phases.splits import Phase
from data_utils.readers.json_blocks import json_line
from data_utils.readers.records import BadRow
from training.config.evaluation import ScoreConfig
from training.errors import UserError, see
from training.evaluation.audit import Audit, ScoredAnswer, ScoredPair, audit, log_audit
from training.evaluation.judge import Judge, Judged
from training.evaluation.output_file import FORMAT_VERSION, check_output, writing
from training.evaluation.probes import Texts, probe_answers
from training.evaluation.rows import Row, all_rows, files_of, refuse_taken, score_names, without_answers
from training.models.loading import ModelSource
from training.models.seen_prompts import SeenPrompts
from training.rewards.sample import Sample
from training.trainer.data.history import History
from training.trainer.data.phase_data import open_corpus

logger = logging.getLogger(__name__)

_ROWS_AT_A_TIME = 256
_MISTAKES_SHOWN = 3


class _Scorer:
    def __init__(self, config: ScoreConfig) -> None:
        self.judge = Judge(config)
        source = self.judge.model.source if self.judge.model else None
        if config.tokenizer_name_or_path:
            source = ModelSource(config.tokenizer_name_or_path, "--tokenizer_name_or_path")
        takers = [each.name for each in self.judge.mixture.functions.values() if "completion_ids" in each.parameters]
        if source is None and (takers or config.length_penalty):
            cause = f"The reward function {takers[0]} takes completion_ids, so it" if takers else "--length_penalty"
            raise UserError(f"{cause} needs tokens. Name a model with --tokenizer_name_or_path.")
        self._tokenizer = source.tokenizer if source else None
        self.length_unit = "tokens" if source else "characters"

    def __call__(self, groups: Sequence[Sequence[Sample]]) -> list[list[Judged]]:
        samples = [sample for group in groups for sample in group]
        if self._tokenizer is not None and samples:
            stop = self._tokenizer.eos_token_id  # PPO counts it too
            ids = self._tokenizer([each.completion for each in samples], add_special_tokens=False, verbose=False)
            samples = [
                sample._replace(completion_ids=own if stop is None else [*own, stop])
                for sample, own in zip(samples, ids["input_ids"], strict=True)
            ]
        judged = iter(self.judge(samples))
        return [list(islice(judged, len(group))) for group in groups]


def run_score(config: ScoreConfig) -> dict[str, Any]:
    """Writes the scored rows, audits the reward if asked to, and returns the summary."""
    counts = Counter[str]()
    total = 0.0
    pairs = list[tuple[Sample, ScoredPair]]()
    stdout = None if config.audit else sys.stdout.buffer
    with redirect_stdout(sys.stderr):  # what a reward function prints must not land among the rows
        corpus = open_corpus(config.data_settings(), Phase.PPO)
        scorer = _Scorer(config)
        check_output(config, files_of(corpus))
        # It ends before the audit, so the scores are kept even if there is nothing to audit.
        with writing(config, files_of(corpus)) if config.output else nullcontext(stdout) as file:
            for row, scored in _scored_rows(all_rows(corpus), scorer):
                counts.update(rows=1, answers=len(scored), bad_rows=bool(row.problem))
                counts.update(rows_without_answer=not (scored or row.problem))
                rewards = [each.reward for each in scored if each.reward is not None]
                counts.update(unscored=len(scored) - len(rewards))
                total += sum(rewards)
                if file:
                    file.write(_line(row, scored, config.score_column).encode())
                if config.audit and _is_a_preference(row) and len(rewards) == 2:
                    better, worse = (
                        ScoredAnswer(each.sample.completion, each.sample.length, reward)
                        for each, reward in zip(scored, rewards, strict=True)
                    )
                    pairs.append((row.sample(), ScoredPair(scored[0].sample.prompt, better, worse)))
            if not counts["answers"]:
                raise without_answers(counts["rows"] > 0)
            summary: dict[str, Any] = {"format_version": FORMAT_VERSION, **counts}
            scored_answers = counts["answers"] - counts["unscored"]
            summary.update(
                mean_reward=total / scored_answers if scored_answers else None, judge=scorer.judge.description()
            )
            _log_counts(summary, str(scorer.judge))
        if config.audit:
            models = [config.reward_model_name_or_path] if config.reward_model_name_or_path else []
            summary |= _audit(pairs, scorer, counts["rows"], History(models, config.data_settings(), corpus).seen)
    if config.output:
        logger.info("Wrote %s", config.output)
    return summary


def _scored_rows(rows: Iterator[Row], scorer: _Scorer) -> Iterator[tuple[Row, list[Judged]]]:
    while batch := list(islice(rows, _ROWS_AT_A_TIME)):
        groups = [[row.sample(answer) for answer in row.answers()] for row in batch]
        yield from zip(batch, scorer(groups), strict=True)


def _line(row: Row, scored: Sequence[Judged], column: str) -> str:
    names = score_names(column, len(scored))
    added: dict[str, Any] = dict.fromkeys(names)
    for name, (_, reward, parts) in zip(names, scored, strict=False):
        added |= {name: reward} | ({f"{name}_parts": parts} if len(parts) > 1 else {})
    if row.problem:
        added[f"{column}_error"] = str(row.problem)
    own: Mapping[str, Any] = {} if isinstance(row.raw, BadRow) else row.raw
    if not isinstance(own, Mapping):  # a loader's rows may be any objects
        example = row.example
        prompt = with_markers(example.prompt, example.closed)
        own = {"prompt": prompt, "chosen": example.chosen_text, "rejected": example.rejected_text}
    refuse_taken(added, own)
    try:
        # JSON lets some control characters stand.
        return CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", json_line({**own, **added})) + "\n"
    except DataError as error:
        place = getattr(row.raw, "place", quoted(row.source.name))
        raise UserError(f"{place}: {error}. Mend that cell.") from None


def _is_a_preference(row: Row) -> bool:
    """As the reward stage decides it."""
    return len({answer.text for answer in row.answers() if answer.text.strip()}) == 2 and not row.example.tied


def _audit(found: Sequence[tuple[Sample, ScoredPair]], scorer: _Scorer, rows: int, seen: SeenPrompts) -> Audit:
    if not found:
        raise UserError(
            "--audit needs pairs of a better and a worse answer, and the data has none. "
            "Name them with --data_columns chosen=COLUMN rejected=COLUMN."
        )
    if len(found) < rows:
        logger.info(
            "  the audit leaves out %d rows that hold no preference between two scored answers", rows - len(found)
        )
    new = [(sample, pair) for sample, pair in found if not seen.has(sample.turns)]
    if not new:
        raise UserError("The reward model was trained on all these prompts, so they cannot test it. Audit other pairs.")
    if len(new) < len(found):
        logger.info("  the audit leaves out %d pairs whose prompts the model was trained on", len(found) - len(new))
    pairs = [pair for _, pair in new]
    probes = probe_answers([Texts(_question(sample), pair.chosen.text, pair.rejected.text) for sample, pair in new])
    groups = [[new[at][0]._replace(completion=text) for text in texts.values()] for at, texts in probes.items()]
    for (at, texts), scored in zip(probes.items(), scorer(groups), strict=True):
        rewards = {name: each.reward for name, each in zip(texts, scored, strict=True) if each.reward is not None}
        pairs[at] = pairs[at]._replace(probes=rewards)
    model = scorer.judge.model
    result = audit(pairs, scorer.length_unit, model.source.logit_scale if model else 1.0)
    log_audit(result, mistakes=_MISTAKES_SHOWN)
    for warning in result["warnings"]:
        logger.warning("%s %s", warning["message"], see(warning["kind"]))
    return result


def _question(sample: Sample) -> str:
    return sample.turns[-1].content if sample.turns else sample.prompt


def _log_counts(summary: dict[str, Any], judge: str) -> None:
    scored = f"{summary['answers']:,} answers in {summary['rows']:,} rows"
    mean = "none" if summary["mean_reward"] is None else f"{summary['mean_reward']:.3f}"
    logger.info("Scored %s with %s: mean reward %s", scored, printable(judge), mean)
    if summary["unscored"]:
        logger.warning("No reward function applies to %d answers, so their score is null.", summary["unscored"])
    for name, what in (("bad_rows", "cannot be read"), ("rows_without_answer", "end with no answer")):
        if summary[name]:
            logger.warning("%d rows %s, so their score is null.", summary[name], what)
