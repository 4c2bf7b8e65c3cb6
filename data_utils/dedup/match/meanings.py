"""The sentence layer's files, and its verdict on a pair of rows.

Every surviving row gets an overview: one vector of its start, and its words. Only a row that is then in a likely pair
gets details, a vector for each sentence of each field, so that a shared opening makes no duplicate.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from data_utils.dedup import store
from data_utils.dedup.kernels.characters import SCRIPTS
from data_utils.dedup.kernels.hashing import Array, bounds_of
from data_utils.dedup.kernels.row_tokens import CHOSEN, FIELDS, PROMPT, REJECTED, SYSTEM
from data_utils.dedup.match.wording import may_mean_the_same, reworded_share, words_of
from data_utils.dedup.signature import Rules, Shard

OVERVIEW = "overview"
DETAILS = "details"
ACROSS_SCRIPTS = 0.05  # a translation scores lower than a paraphrase
_FEWEST_WORDS = 3
_SHORT = 8
_SHORTEST_SENTENCE = 20
_OVERVIEW_CHARACTERS = 2000
_SENTENCE_CHARACTERS = 500
# A paraphrase may divide its sentences elsewhere.
_MEAN_ALLOWANCE = 0.05
_WORST_ALLOWANCE = 0.15
_UNREWORDED_ALLOWANCE = 0.5
_SENTENCE_END = re.compile(r"(?<=[^\W\d_]{3}[.!?])\s+|(?<=[\u3002\uff01\uff1f\n])")


class FileRows(NamedTuple):
    url: str
    own: Array  # the rows' numbers in their shard
    rows: Array  # and in the job


Located = list[FileRows]


class Overview(NamedTuple):
    vector: Array
    words: list[list[int]]  # of each field
    script: int
    is_one_sentence: bool


def write_meanings(
    kind: str, url: str, shard: Shard, rows: Array, rules: Rules, threads: int | None
) -> tuple[Array, int]:
    """Returns the rows that the file has, and how many others are in a script that the encoder cannot read."""
    if not store.exists(url):
        from data_utils.dedup.match.encoder import load_encoder  # the tasks that only compare need no torch

        assert shard.block is not None
        encoder = load_encoder(rules.encoder)
        texts = list(map(shard.block.parse(shard.content(rules)).texts, rows.tolist()))
        if kind == DETAILS:
            sentences = [_sentences(text) if slot != SYSTEM else [] for row in texts for slot, text in enumerate(row)]
            vectors = encoder.embed(list(chain.from_iterable(sentences)), threads)
            bounds = bounds_of(list(map(len, sentences)))
            store.write_arrays(url, {"rows": rows, "bounds": bounds, "vectors": vectors}, 0)
        else:
            scripts = shard.open().view("scripts")[rows]
            words = [list(map(words_of, row)) for row in texts]
            readable = (scripts <= SCRIPTS.index("LATIN")) | encoder.reads_every_script
            long_enough = np.array([sum(map(len, row[PROMPT:])) >= _FEWEST_WORDS for row in words])
            judged = np.flatnonzero(readable & long_enough).tolist()
            fields = [field for at in judged for field in words[at]]
            starts = ["\n".join(filter(None, texts[at][PROMPT:REJECTED]))[:_OVERVIEW_CHARACTERS] for at in judged]
            arrays = {
                "rows": rows[judged],
                "vectors": encoder.embed(starts, threads),
                "bounds": bounds_of(list(map(len, fields))),
                "words": np.fromiter(chain.from_iterable(fields), np.uint32),
                "scripts": scripts[judged],
                "simple": np.array([_is_one_sentence(texts[at]) for at in judged], np.uint8),
            }
            store.write_arrays(url, arrays, int((~readable).sum()))
    file = store.ArrayFile(url)
    return file["rows"], file.notes


def _is_one_sentence(fields: Sequence[str]) -> bool:
    return not any(fields[CHOSEN:]) and len(_sentences(fields[PROMPT])) == 1


def _sentences(text: str) -> list[str]:
    """A short one is judged with the one before it."""
    found: list[str] = []
    for sentence in filter(None, map(str.strip, _SENTENCE_END.split(text))):
        if found and min(len(sentence.encode()), len(found[-1].encode())) < _SHORTEST_SENTENCE:
            sentence = f"{found.pop()} {sentence}"
        parts = -(-len(sentence) // _SENTENCE_CHARACTERS)
        found += [sentence[len(sentence) * at // parts : len(sentence) * (at + 1) // parts] for at in range(parts)]
    return found


def _fields(file: store.ArrayFile, name: str, places: Array) -> Iterator[list[Array]]:
    bounds = file.take("bounds", places * FIELDS, (places + 1) * FIELDS + 1).reshape(-1, FIELDS + 1)
    pieces = np.split(file.take(name, bounds[:, 0], bounds[:, -1]), np.cumsum(np.diff(bounds))[:-1])
    return (pieces[at : at + FIELDS] for at in range(0, len(pieces), FIELDS))


def read_overviews(located: Located) -> dict[int, Overview]:
    found = {}
    for url, own, rows in located:
        file = store.ArrayFile(url)
        places = file.view("rows").searchsorted(own)
        vectors, scripts, simple = (file.take(name, places, places + 1) for name in ("vectors", "scripts", "simple"))
        for at, (row, words) in enumerate(zip(rows.tolist(), _fields(file, "words", places), strict=True)):
            found[row] = Overview(
                vectors[at].astype(np.float32), [each.tolist() for each in words], scripts[at], simple[at]
            )
    return found


def read_details(located: Located) -> dict[int, list[Array]]:
    found: dict[int, list[Array]] = {}
    for url, own, rows in located:
        file = store.ArrayFile(url)
        found |= zip(rows.tolist(), _fields(file, "vectors", file.view("rows").searchsorted(own)), strict=True)
    return found


def _threshold(first: Overview, second: Overview, cosine: float) -> float:
    if min(sum(map(len, each.words[PROMPT:])) for each in (first, second)) < _SHORT:
        cosine += (1 - cosine) / 3  # one word is much of a short text's meaning
    return cosine - (ACROSS_SCRIPTS if first.script != second.script else 0)


def overview_score(first: Overview, second: Overview, cosine: float) -> float:
    """The rows' cosine, or 0 if their vectors or their words show that they differ."""
    score = min(float(first.vector @ second.vector), 1.0)
    if score < (threshold := _threshold(first, second, cosine)) or first.words[SYSTEM] != second.words[SYSTEM]:
        return 0.0
    # Where few words differ, the whole distance is theirs, and a synonym would not have moved the vector so far.
    reworded = reworded_share(*(each.words[PROMPT] + each.words[CHOSEN] for each in (first, second)))
    if 1 - score > (1 - threshold) * (_UNREWORDED_ALLOWANCE + reworded):
        return 0.0
    if first.words[REJECTED] and first.words[CHOSEN] == first.words[REJECTED]:
        return 0.0  # which side is which cannot be told from its words
    same_script = first.script == second.script
    for own, other in zip(first.words, second.words, strict=True):
        is_label = min(len(own), len(other)) < (_FEWEST_WORDS if same_script else 1)
        if own != other and (is_label or not may_mean_the_same(own, other, same_script)):
            return 0.0
    return score


def details_agree(first: Overview, second: Overview, vectors: Sequence[list[Array]], cosine: float) -> bool:
    """Whether each sentence of either row has its like in the same field of the other."""
    threshold = _threshold(first, second, cosine)

    def best(own_slot: int, other_slot: int) -> Array:
        scores = vectors[0][own_slot].astype(np.float32) @ vectors[1][other_slot].astype(np.float32).T
        return np.concatenate([scores.max(axis=0), scores.max(axis=1)]) if scores.size else np.zeros(1)

    for slot in range(PROMPT, FIELDS):
        if first.words[slot] != second.words[slot]:
            scores = best(slot, slot)
            least_mean = threshold - _MEAN_ALLOWANCE * (len(scores) > 2)
            if scores.min() < threshold - _WORST_ALLOWANCE or scores.mean() < least_mean:
                return False
    if not first.words[REJECTED]:
        return True
    straight = best(CHOSEN, CHOSEN).mean() + best(REJECTED, REJECTED).mean()
    return bool(straight >= best(CHOSEN, REJECTED).mean() + best(REJECTED, CHOSEN).mean())
