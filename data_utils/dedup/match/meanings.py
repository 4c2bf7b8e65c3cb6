"""The sentence layer's files, and its verdict on a pair of rows.

Every surviving row gets an overview: one vector of its start, and its words. Only a row that is then in a likely pair
gets details, a vector for each sentence of each field, so that a shared opening makes no duplicate.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from data_utils.dedup import store
from data_utils.dedup.config import Rules
from data_utils.dedup.kernels.characters import SCRIPTS
from data_utils.dedup.kernels.codes import TEXT
from data_utils.dedup.kernels.hashing import Array, bounds_of
from data_utils.dedup.kernels.row_tokens import CHOSEN, FIELDS, PROMPT, REJECTED, SYSTEM
from data_utils.dedup.match import wording
from data_utils.dedup.match.wording import is_statement, words_of
from data_utils.dedup.signature import Shard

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
# Shares of the distance that the threshold allows. See `_allowance`.
_SYNONYM = 6
_REWORDING = 2
_STATEMENT = 0.15
_STATEMENT_IN_THE_SAME_WORDS = 0.5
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
    is_task: bool  # so each of its words may be the one that decides it


class Sentences(NamedTuple):
    """The details of one field."""

    vectors: Array
    sizes: Array  # in words


def write_meanings(
    kind: str, url: str, shard: Shard, rows: Array, rules: Rules, threads: int | None
) -> tuple[Array, int]:
    """Returns the rows that the file has, and how many others are in a script that the encoder cannot read."""
    if not store.exists(url):
        from data_utils.dedup.match.encoder import load_encoder  # the tasks that only compare need no torch

        assert shard.block is not None
        assert rules.encoder is not None
        encoder = load_encoder(rules.encoder, "attention" in rules.methods)
        texts = list(map(shard.block.parse(shard.content(rules)).texts, rows.tolist()))
        if kind == DETAILS:
            sentences = [_sentences(text) if slot != SYSTEM else [] for row in texts for slot, text in enumerate(row)]
            in_order = list(chain.from_iterable(sentences))
            arrays = {
                "rows": rows,
                "bounds": bounds_of(list(map(len, sentences))),
                "vectors": encoder.embed(in_order, threads),
                "sizes": np.array([len(words_of(sentence)) for sentence in in_order], np.int32),
            }
            store.write_arrays(url, arrays, 0)
        else:
            scripts = shard.open().view("scripts")[rows]
            is_plain = shard.open().view("kinds")[rows] == TEXT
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
                "tasks": np.array([not (is_plain[at] and is_statement(texts[at][PROMPT])) for at in judged], np.uint8),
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


def _unit(vectors: Array) -> Array:
    """FP16 rounds a length by more than one word moves a long sentence."""
    vectors = vectors.astype(np.float32)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-6)


def read_overviews(located: Located) -> dict[int, Overview]:
    found = {}
    for url, own, rows in located:
        file = store.ArrayFile(url)
        places = file.view("rows").searchsorted(own)
        vectors, scripts, simple = (file.take(name, places, places + 1) for name in ("vectors", "scripts", "simple"))
        vectors = _unit(vectors)
        # An index of release 0.1.0 does not say, and leaves it to the other row of the pair.
        tasks = file.take("tasks", places, places + 1) if "tasks" in file else np.zeros(len(own))
        for at, (row, words) in enumerate(zip(rows.tolist(), _fields(file, "words", places), strict=True)):
            fields = [each.tolist() for each in words]
            found[row] = Overview(vectors[at], fields, scripts[at], bool(simple[at]), bool(tasks[at]))
    return found


def read_details(located: Located) -> dict[int, list[Sentences]]:
    found = {}
    for url, own, rows in located:
        file = store.ArrayFile(url)
        places = file.view("rows").searchsorted(own)
        vectors = list(_fields(file, "vectors", places))
        if "sizes" in file:
            sizes = list(_fields(file, "sizes", places))
        else:  # of release 0.1.0, whose sentences are taken to be of one length
            sizes = [[np.ones(len(field)) for field in fields] for fields in vectors]
        for at, row in enumerate(rows.tolist()):
            found[row] = list(map(Sentences, map(_unit, vectors[at]), sizes[at]))
    return found


def _threshold(first: Overview, second: Overview, cosine: float) -> float:
    if min(sum(map(len, each.words[PROMPT:])) for each in (first, second)) < _SHORT:
        cosine += (1 - cosine) / 3  # one word is much of a short text's meaning
    return cosine - (ACROSS_SCRIPTS if first.script != second.script else 0)


def _allowance(words: Sequence[int], is_unpaired: Sequence[bool]) -> float:
    """How far a text's vector may be from the other's, as a share of what the threshold allows.

    A vector is a mean over words, so one of n moves it by about 1/n, and its cosine by the square of that. Synonyms
    move it a little each, and their squares add up. Only a text that is reworded throughout may use all the distance:
    where few words differ, all of it is theirs, and they are no synonyms.
    """
    changed = sum(is_unpaired)
    synonyms = changed + 1  # the function words count as one more
    return max(_SYNONYM * synonyms, _REWORDING * changed**2) / max(len(wording.key_stems(words)), 1) ** 2


def _fields_to_judge(first: Overview, second: Overview, in_context: bool) -> list[int]:
    """Those that differ, but for a short answer that is the same one when read with its prompt."""

    def is_same_answer(own: list[int], other: list[int]) -> bool:
        prompt = first.words[PROMPT] + second.words[PROMPT]
        return min(len(own), len(other)) < _SHORT and wording.gives_the_same_answer(own, other, prompt)

    return [
        slot
        for slot, (own, other) in enumerate(zip(first.words, second.words, strict=True))
        if own != other and not (in_context and slot >= CHOSEN and is_same_answer(own, other))
    ]


def _prefers_a_form(row: Overview) -> bool:
    """Whether a pair's sides say the same, so that what is preferred is nothing that this layer sees."""
    return bool(row.words[REJECTED]) and wording.key_stems(row.words[CHOSEN]) == wording.key_stems(row.words[REJECTED])


def overview_score(first: Overview, second: Overview, cosine: float, in_context: bool) -> float:
    """The rows' cosine, or 0 if their vectors or their words show that they differ."""
    score = min(float(first.vector @ second.vector), 1.0)
    if score < (threshold := _threshold(first, second, cosine)) or first.words[SYSTEM] != second.words[SYSTEM]:
        return 0.0
    if any(map(_prefers_a_form, (first, second))):
        return 0.0
    same_script = first.script == second.script
    is_task = first.is_task or second.is_task
    for slot in _fields_to_judge(first, second, in_context):
        own = first.words[slot]
        other = second.words[slot]
        is_label = min(len(own), len(other)) < (_FEWEST_WORDS if same_script else 1)
        if is_label or not wording.may_mean_the_same(own, other, same_script):
            return 0.0
        if is_task and same_script and wording.asks_otherwise(own, other):
            return 0.0
    if is_task and not (first.is_one_sentence and second.is_one_sentence):
        return score  # its details hold each sentence to its allowance
    words = first.words[PROMPT], second.words[PROMPT]
    unpaired = wording.unpaired(*words)
    allowance = min(map(_allowance, words, unpaired))
    if not is_task:
        allowance = max(allowance, _STATEMENT if any(map(any, unpaired)) else _STATEMENT_IN_THE_SAME_WORDS)
    return score if 1 - score <= (1 - threshold) * allowance else 0.0


def details_agree(
    first: Overview, second: Overview, details: Sequence[list[Sentences]], cosine: float, in_context: bool
) -> bool:
    """Whether each sentence of either row has its like in the same field of the other."""
    threshold = _threshold(first, second, cosine)

    def best(own_slot: int, other_slot: int) -> Array:
        """For the sentences of the first row, then those of the second."""
        scores = details[0][own_slot].vectors @ details[1][other_slot].vectors.T
        return np.concatenate([scores.max(axis=1), scores.max(axis=0)]) if scores.size else np.zeros(1)

    for slot in _fields_to_judge(first, second, in_context):
        scores = best(slot, slot)
        least_mean = threshold - _MEAN_ALLOWANCE * (len(scores) > 2)
        if scores.min() < threshold - _WORST_ALLOWANCE or scores.mean() < least_mean:
            return False
        if first.is_task or second.is_task:
            words = first.words[slot], second.words[slot]
            sizes = [each[slot].sizes for each in details]
            allowances = chain.from_iterable(map(_sentence_allowances, words, wording.unpaired(*words), sizes))
            if (1 - scores > (1 - threshold) * np.fromiter(allowances, float)).any():
                return False
    if not first.words[REJECTED]:
        return True
    straight = best(CHOSEN, CHOSEN).mean() + best(REJECTED, REJECTED).mean()
    return bool(straight >= best(CHOSEN, REJECTED).mean() + best(REJECTED, CHOSEN).mean())


def _sentence_allowances(words: list[int], is_unpaired: list[bool], sizes: Array) -> Iterator[float]:
    # Scaled, since a long sentence may have been divided inside a word.
    ends = np.rint(np.cumsum(sizes) * len(words) / max(sizes.sum(), 1)).astype(int).tolist()
    return (_allowance(words[start:end], is_unpaired[start:end]) for start, end in pairwise([0, *ends]))
