"""The answers that a lasting figure came from, kept so that a mended reward function can score them again."""

import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from data_utils.common.permissions import create_result_file
from training.errors import UserError, other_format
from training.rewards.sample import Sample
from training.rewards.witnesses import agree
from training.rollout.episodes import Episode
from training.rollout.scoring import Scorer

FORMAT_VERSION = 1
Rows = Sequence[Mapping[str, Any]]


class KeptAnswer(NamedTuple):
    ids: list[int]
    stopped: bool
    parts: list[float]  # in the order of the mixture's weights
    score: float

    def sample(self, row: Mapping[str, Any], tokenizer: Any) -> Sample:
        return Sample.of(row, self.ids, tokenizer, self.ids[-1:] if self.stopped else ())


def kept(episodes: Sequence[Episode], stop_ids: Collection[int]) -> list[KeptAnswer]:
    return [
        KeptAnswer(each.answer.tolist(), int(each.answer[-1]) in stop_ids, each.parts.tolist(), float(each.score))
        for each in episodes
    ]


def write_answers(path: Path, answers: Sequence[KeptAnswer], quoted: Sequence[Path] = ()) -> None:
    """`path` is in a folder that is yet to be published. It is no more readable than the `quoted` files."""
    if answers:
        create_result_file(path, quoted)
        content = {"format_version": FORMAT_VERSION, "answers": [answer._asdict() for answer in answers]}
        path.write_text(json.dumps(content) + "\n")


def read_answers(path: Path) -> list[KeptAnswer]:
    """Empty if none were kept."""
    try:
        content = json.loads(path.read_bytes())
        version = content["format_version"]
        if version == FORMAT_VERSION:
            return [KeptAnswer(*(answer[name] for name in KeptAnswer._fields)) for answer in content["answers"]]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Restore it, or remove it.") from None
    raise other_format(path, version, FORMAT_VERSION)


def scored_again(answers: Sequence[KeptAnswer], rows: Rows, scorer: Scorer) -> list[KeptAnswer]:
    """The very same answers if the functions still agree with them. All ranks call it together."""
    if not answers:
        return []
    ranks, mixture = scorer.ranks, scorer.mixture
    size = len(answers) // len(rows)
    # The shares in which they were first scored, since a function may compare the answers of its batch.
    own = [place for place in range(len(answers)) if place // size % ranks.replicas == ranks.replica]
    samples = [answers[place].sample(rows[place // size], scorer.tokenizer) for place in own]
    earlier = {name: [answer.parts[at] for answer in answers] for at, name in enumerate(mixture.weights)}
    parts = {name: list(values) for name, values in earlier.items()}
    for places, share in ranks.each(lambda: (own, mixture.function_parts(samples))):
        for name, values in share.items():
            for place, value in zip(places, values, strict=True):
                parts[name][place] = value
    if all(agree(earlier[name], parts[name]) for name in mixture.functions):
        return list(answers)
    # Rounded as an episode holds them.
    by_answer = torch.tensor(list(parts.values())).T.tolist()
    scores = torch.tensor(mixture.totals(parts)).tolist()
    return [
        answer._replace(parts=own_parts, score=score)
        for answer, own_parts, score in zip(answers, by_answer, scores, strict=True)
    ]
