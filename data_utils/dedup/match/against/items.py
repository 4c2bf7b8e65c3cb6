"""The evaluation items as words, with what each shares with others, and the n-grams that propose it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from data_utils.dedup import store
from data_utils.dedup.kernels.containment import GramTable, gram_table, grams_of, spread_over_words, text_hashes
from data_utils.dedup.kernels.hashing import GOLDEN, Array, bounds_of, joined
from data_utils.dedup.kernels.plain_words import without_markup
from data_utils.dedup.kernels.row_tokens import BAD, CHOSEN, PROMPT
from data_utils.dedup.match.against.texts import CHOICES, Words, read_rows, words_in
from data_utils.dedup.signature import Rules, Shard

GRAM = 4
TEMPLATE = 3  # words that this many items share are a template or a stock phrase
QUOTABLE = 13  # tokens of a prompt that is evidence by itself
_MOST_PARTS = 16  # that one n-gram proposes
_NEEDED_SHARE = 0.15
_NEEDED_SHARE_IF_SHORT = 0.7
_NEEDED_AT_LEAST = 3


class Items(NamedTuple):
    """Each item is a run of parts, in the order of a row's texts."""

    rows: Array  # of each item, in the job
    kinds: Array
    first_parts: Array
    words: Array
    marks: Array
    holders: Array  # of each word: how many items have it in the same phrase, up to TEMPLATE
    bounds: Array  # of each part
    token_counts: Array
    needed: Array  # of each part, the n-grams that propose it
    prompt_hashes: Array  # sorted, of what stored tokens give
    keys: Array  # sorted, as `prompt_keys` gives them
    key_items: Array


def load_items(url: str) -> tuple[Items, list[GramTable]]:
    file = store.ArrayFile(url)
    names = GramTable._fields[1:]
    tables = [GramTable(width, *(file.view(f"{name}{width}") for name in names)) for width in file.notes]
    return Items(*map(file.view, Items._fields)), tables


def prompt_keys(found: Words, first_parts: Array) -> Array:
    """Of each row's prompt with its choices in any order, with its answer, and alone: [rows, 3]."""
    prompt, answer = (
        text_hashes(found.words, found.bounds[first_parts + slot], found.bounds[first_parts + slot + 1])
        for slot in (PROMPT, CHOSEN)
    )
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(found.words, dtype=np.uint64)])
    choices = sums[found.bounds[first_parts + CHOICES + 1]] - sums[found.bounds[first_parts + CHOICES]]
    return np.stack([prompt * GOLDEN + choices, prompt * GOLDEN + answer, prompt], axis=1)


def write_items(shards: Sequence[Shard], rules: Rules, url: str) -> None:
    """A task. An item that repeats an earlier one is left out."""
    rows, kinds, first_parts, found = _read(shards, rules)
    keys = prompt_keys(found, first_parts[:-1])
    part_items = np.repeat(np.arange(len(rows)), np.diff(first_parts))
    slots = np.arange(len(part_items)) - first_parts[part_items]
    words, bounds, taken = without_markup(found.words, found.marks, found.bounds)
    # Items with the same prompt and choices count as one holder, and their equal parts as one part.
    _, part_tasks = np.unique(keys[part_items, 0], return_inverse=True)
    identities = text_hashes(found.words, found.bounds[:-1], found.bounds[1:]) * GOLDEN + keys[part_items, 0]
    is_first = np.zeros(len(slots), bool)
    is_first[np.unique(identities + (slots == PROMPT), return_index=True)[1]] = True
    holders, needed, tables = _index(words, bounds, part_tasks, slots, is_first)

    prompts = first_parts[:-1] + PROMPT
    has_prompt = np.flatnonzero(found.bounds[prompts + 1] > found.bounds[prompts])
    order = keys[has_prompt].ravel().argsort(kind="stable")
    items = Items(
        rows,
        kinds,
        first_parts,
        found.words,
        found.marks,
        _with_left_out(holders, taken, found.bounds),
        found.bounds,
        found.token_counts,
        needed,
        np.unique(text_hashes(words, bounds[prompts], bounds[prompts + 1])[has_prompt]),
        keys[has_prompt].ravel()[order],
        has_prompt[order // 3],
    )
    arrays = items._asdict()
    for table in tables:
        arrays |= {f"{name}{table.width}": getattr(table, name) for name in GramTable._fields[1:]}
    store.write_arrays(url, arrays, [table.width for table in tables])


def _read(shards: Sequence[Shard], rules: Rules) -> tuple[Array, Array, Array, Words]:
    rows = []
    kinds = []
    counts = []
    pieces = []
    first_row = 0
    for shard in shards:
        own = np.flatnonzero(shard.open()["kinds"] != BAD)
        if len(own):
            read = list(read_rows(shard, rules, own))
            rows.append(first_row + own)
            kinds += [row.kind for row in read]
            counts += [len(row.texts) for row in read]
            pieces.append(words_in([text for row in read for text in row.texts])._replace(byte_ranges=np.empty(0)))
        first_row += shard.rows
    found = Words(
        joined((piece.words for piece in pieces), np.uint32),
        joined((piece.marks for piece in pieces), np.int64),
        bounds_of(joined((np.diff(piece.bounds) for piece in pieces), np.int64)),
        np.empty(0),
        joined((piece.token_counts for piece in pieces), np.int64),
    )
    return joined(rows, np.int64), np.array(kinds, np.uint8), bounds_of(counts), found


class _Grams(NamedTuple):
    """Sorted, and then by their parts."""

    grams: Array
    parts: Array
    places: Array

    @classmethod
    def of(cls, words: Array, bounds: Array, parts: Array, width: int) -> "_Grams":
        columns = grams_of(words, bounds, parts, width)
        order = columns[0].argsort(kind="stable")
        return cls(*(column[order] for column in columns))

    def where(self, wanted: Array) -> "_Grams":
        return _Grams(*(column[wanted] for column in self))

    def total(self, values: Array) -> Array:
        """For each entry, the sum over those of its n-gram."""
        starts = np.flatnonzero(_changes(self.grams))
        sums = np.add.reduceat(values, starts, dtype=np.int32) if len(starts) else np.empty(0, np.int32)
        return np.repeat(sums, np.diff(starts, append=len(values)))

    def is_new(self, labels: Array) -> Array:
        """Whether an entry is its n-gram's first with that label."""
        return _changes(self.grams) | _changes(labels)


def _changes(values: Array) -> Array:
    return np.concatenate([[True], values[1:] != values[:-1]])[: len(values)]


def _index(
    words: Array, bounds: Array, tasks: Array, slots: Array, is_first: Array
) -> tuple[Array, Array, list[GramTable]]:
    """Each word's holders, the n-grams that each part needs, and the tables."""
    is_answer = (slots > PROMPT) & (slots != CHOICES)
    # In this order a task's parts are together, and its answers come last.
    found = _Grams.of(words, bounds, np.lexsort((is_answer, tasks)), GRAM)
    opens_task = found.is_new(tasks[found.parts])
    # An answer's words are stock wherever else they stand, but a prompt's only among prompts.
    of_prompt = ~is_answer[found.parts]
    counts = np.where(of_prompt, found.total(opens_task & of_prompt), found.total(opens_task))
    # What an answer quotes from its prompt tells no more of it than the prompt does.
    counts[~of_prompt & of_prompt[opens_task][np.cumsum(opens_task) - 1]] = TEMPLATE
    counts = np.minimum(counts, TEMPLATE).astype(np.uint8)
    starts = bounds[found.parts] + found.places
    holders = spread_over_words(counts, starts, GRAM, len(words))

    own_before = bounds_of(holders < TEMPLATE)
    is_listed = found.is_new(found.parts) & is_first[found.parts]
    is_key = is_listed & (counts < TEMPLATE)
    is_key &= found.total(is_key) <= _MOST_PARTS
    is_inside = is_key & (own_before[starts + GRAM] - own_before[starts] == GRAM)
    inside = np.bincount(found.parts[is_inside], minlength=len(slots))
    is_short = np.diff(own_before[bounds]) < QUOTABLE
    needed = np.maximum(_NEEDED_SHARE * inside, np.minimum(inside, _NEEDED_AT_LEAST))
    needed = np.maximum(np.where(is_short & (slots != CHOICES), _NEEDED_SHARE_IF_SHORT * inside, needed), 1)
    # A short answer is no evidence without its prompt.
    is_key &= ~(is_answer & (np.diff(bounds) < 2 * GRAM))[found.parts]
    tables = [gram_table(GRAM, *found.where(is_key))]

    # A prompt that is all stock phrases is proposed by longer n-grams, the shortest that few such prompts share.
    has_key = np.bincount(found.parts[is_key], minlength=len(slots)) > 0
    waiting = np.flatnonzero(is_first & (slots == PROMPT) & ~has_key)
    width = GRAM
    while len(waiting := waiting[np.diff(bounds)[waiting] >= (width := width + width // 2)]):
        found = _Grams.of(words, bounds, waiting, width)
        found = found.where(found.is_new(found.parts))
        found = found.where(found.total(np.ones(len(found.grams), bool)) <= _MOST_PARTS)
        if len(found.grams):
            tables.append(gram_table(width, *found))
            parts, keys = np.unique(found.parts, return_counts=True)
            needed[parts] = np.maximum(_NEEDED_SHARE_IF_SHORT * keys, 1)
            waiting = np.setdiff1d(waiting, parts)
    return holders, needed.astype(np.int64), tables


def _with_left_out(holders: Array, taken: Array, bounds: Array) -> Array:
    """A word that the n-grams leave out is shared as much as the less shared of its neighbours in its text."""
    padded = np.concatenate([[TEMPLATE], holders, [TEMPLATE]]).astype(np.uint8)
    before = bounds_of(taken)
    left_out = np.flatnonzero(~taken)
    texts = bounds.searchsorted(left_out, "right") - 1
    ranks = before[left_out]
    earlier = np.where(ranks > before[bounds[texts]], padded[ranks], TEMPLATE)
    later = np.where(ranks < before[bounds[texts + 1]], padded[ranks + 1], TEMPLATE)
    found = np.empty(len(taken), np.uint8)
    found[taken] = holders
    found[left_out] = np.minimum(earlier, later)
    return found
