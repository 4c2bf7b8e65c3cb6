"""The evaluation items as words, with what each shares with others, and the n-grams that propose it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from data_utils.dedup import store
from data_utils.dedup.config import Rules
from data_utils.dedup.kernels.codes import BAD
from data_utils.dedup.kernels.containment import GramTable, gram_table, grams_of, spread_over_words, text_hashes
from data_utils.dedup.kernels.hashing import GOLDEN, Array, bounds_of
from data_utils.dedup.kernels.plain_words import ENDS_SENTENCE
from data_utils.dedup.kernels.row_tokens import CHOSEN, PROMPT
from data_utils.dedup.match.against.texts import CHOICES, Outline, Words, escapes_can_hide, read_rows, words_in
from data_utils.dedup.match.against.wrappers import wrapper_words
from data_utils.dedup.signature import Shard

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
    cores: Array  # the start and end of each prompt's words without the sentences of a template around them
    words: Array
    marks: Array
    holders: Array  # of each word: how many items have it in the same phrase, up to TEMPLATE
    bounds: Array  # of each part
    token_counts: Array
    needed: Array  # of each part, the n-grams that propose it
    prompt_hashes: Array  # sorted, of their outlines
    keys: Array  # sorted, as `prompt_keys` gives them
    key_items: Array
    escapable: Array  # of each item, as `escapes_can_hide` says


def load_items(url: str) -> tuple[Items, list[GramTable]]:
    file = store.ArrayFile(url)
    names = GramTable._fields[1:]
    tables = [GramTable(width, *(file.view(f"{name}{width}") for name in names)) for width in file.notes]
    return Items(*map(file.view, Items._fields)), tables


def prompt_hashes(outline: Outline, first_parts: Array) -> Array:
    return text_hashes(outline.words, outline.bounds[first_parts + PROMPT], outline.bounds[first_parts + PROMPT + 1])


def prompt_keys(found: Words, first_parts: Array) -> Array:
    """Of each row's prompt with its choices in any order, with its answer, and alone: [rows, 3]."""
    prompt, answer = (
        text_hashes(found.words, found.bounds[first_parts + slot], found.bounds[first_parts + slot + 1])
        for slot in (PROMPT, CHOSEN)
    )
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(found.words, dtype=np.uint64)])
    choices = sums[found.bounds[first_parts + CHOICES + 1]] - sums[found.bounds[first_parts + CHOICES]]
    return np.stack([prompt * GOLDEN + choices, prompt * GOLDEN + answer, prompt], axis=1)


def write_piece(shard: Shard, first_row: int, rules: Rules, url: str) -> str:
    """A task, which reads the words of one shard's items. Returns `url`."""
    own = np.flatnonzero(shard.open()["kinds"] != BAD)
    rows = read_rows(shard, rules, own)
    texts = [text for row in rows for text in row.texts]
    found = words_in(texts)
    outline = Outline.of_unescaped(texts)
    arrays: dict[str, Array] = {
        "rows": first_row + own,
        "kinds": np.array([row.kind for row in rows], np.uint8),
        "part_counts": np.array([len(row.texts) for row in rows], np.int64),
        "escapable": np.array([any(map(escapes_can_hide, row.texts)) for row in rows], np.uint8),
        "words": found.words,
        "marks": found.marks,
        "lengths": np.diff(found.bounds),
        "token_counts": found.token_counts,
        "outline": outline.words,
        "outline_lengths": np.diff(outline.bounds),
    }
    store.write_arrays(url, arrays)
    return url


def write_items(pieces: Sequence[str], url: str) -> None:
    """A task, which holds all the items. `pieces` are the files of `write_piece`."""
    rows, kinds, first_parts, found, outline = _joined_pieces(pieces)
    keys = prompt_keys(found, first_parts[:-1])
    part_items = np.repeat(np.arange(len(rows)), np.diff(first_parts))
    slots = np.arange(len(part_items)) - first_parts[part_items]
    # Items with the same prompt and choices count as one holder, and only the first of their equal parts is proposed.
    tasks = np.unique(keys[:, 0], return_inverse=True)[1].astype(np.int32)[part_items]
    identities = text_hashes(found.words, found.bounds[:-1], found.bounds[1:]) * GOLDEN + keys[part_items, 0]
    is_first = np.zeros(len(slots), bool)
    is_first[np.unique(identities + (slots == PROMPT), return_index=True)[1]] = True
    parts = _Parts(slots, tasks, (slots > PROMPT) & (slots != CHOICES), is_first)
    holders = _count_holders(found.words, found.bounds, parts)[2]
    _mark_labels(found, holders, np.flatnonzero(is_first & (slots == PROMPT)))
    prompts = first_parts[:-1] + PROMPT
    wrappers = wrapper_words(found, prompts)
    wrappers = wrappers[holders[wrappers] < TEMPLATE]
    holders[wrappers] = TEMPLATE
    needed, tables = _tables(outline, parts, np.diff(wrappers.searchsorted(found.bounds)))

    has_prompt = np.flatnonzero(found.bounds[prompts + 1] > found.bounds[prompts])
    order = keys[has_prompt].ravel().argsort(kind="stable")
    arrays = Items(
        rows=rows,
        kinds=kinds,
        first_parts=first_parts,
        cores=_cores(found, holders, prompts),
        words=found.words,
        marks=found.marks,
        holders=holders,
        bounds=found.bounds,
        token_counts=found.token_counts,
        needed=needed,
        prompt_hashes=np.unique(prompt_hashes(outline, first_parts[has_prompt])),
        keys=keys[has_prompt].ravel()[order],
        key_items=has_prompt[order // keys.shape[1]],
        escapable=np.concatenate([store.ArrayFile(piece).view("escapable") for piece in pieces]),
    )._asdict()
    for table in tables:
        arrays |= {f"{name}{table.width}": getattr(table, name) for name in GramTable._fields[1:]}
    store.write_arrays(url, arrays, [table.width for table in tables])


def _joined_pieces(urls: Sequence[str]) -> tuple[Array, Array, Array, Words, Outline]:
    """The items' rows, kinds and first parts, and the parts' words and outlines."""

    def column(name: str) -> Array:
        return np.concatenate([store.ArrayFile(url).view(name) for url in urls])

    found = Words(column("words"), column("marks"), bounds_of(column("lengths")), np.empty(0), column("token_counts"))
    outline = Outline(column("outline"), bounds_of(column("outline_lengths")))
    return column("rows"), column("kinds"), bounds_of(column("part_counts")), found, outline


class _Parts(NamedTuple):
    slots: Array  # within their items
    tasks: Array
    is_answer: Array
    is_first: Array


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


def _count_holders(words: Array, bounds: Array, parts: _Parts) -> tuple[_Grams, Array, Array]:
    """The n-grams, how many items hold each, and the same for each word: the most of any n-gram that it is in."""
    # In this order a task's parts are together, and its answers come last.
    found = _Grams.of(words, bounds, np.lexsort((parts.is_answer, parts.tasks)), GRAM)
    opens_task = found.is_new(parts.tasks[found.parts])
    # An answer's words are stock wherever else they stand, but a prompt's only among prompts.
    of_prompt = ~parts.is_answer[found.parts]
    counts = np.where(of_prompt, found.total(opens_task & of_prompt), found.total(opens_task))
    # What an answer quotes from its prompt tells no more of it than the prompt does.
    counts[~of_prompt & of_prompt[opens_task][np.cumsum(opens_task) - 1]] = TEMPLATE
    counts = np.minimum(counts, TEMPLATE).astype(np.uint8)
    return found, counts, spread_over_words(counts, bounds[found.parts] + found.places, GRAM, len(words))


def _mark_labels(found: Words, holders: Array, prompts: Array) -> None:
    """A shared first or last sentence, such as "Answer:", is a template too, though it is shorter than an n-gram."""
    prompts = prompts[np.diff(found.bounds)[prompts] > GRAM]
    for length in range(1, GRAM):
        for starts, last in ((found.bounds[prompts], length - 1), (found.bounds[prompts + 1] - length, -1)):
            starts = starts[found.marks[starts + last] & ENDS_SENTENCE != 0]
            hashes = text_hashes(found.words, starts, starts + length)
            _, labels, counts = np.unique(hashes, return_inverse=True, return_counts=True)
            holders[starts[counts[labels] >= TEMPLATE, None] + np.arange(length)] = TEMPLATE


def _cores(found: Words, holders: Array, prompts: Array) -> Array:
    """From the first sentence with a word of its own to the last; all of a prompt that has none: [prompts, 2]."""
    starts = found.bounds[prompts]
    ends = found.bounds[prompts + 1]
    cores = np.stack([starts, ends], axis=1)
    own = np.flatnonzero(holders < TEMPLATE)
    first = own.searchsorted(starts)
    last = own.searchsorted(ends) - 1
    has_own = first <= last
    edges = np.concatenate([[0], np.flatnonzero(found.marks & ENDS_SENTENCE) + 1])  # every text ends a sentence
    cores[has_own, 0] = edges[edges.searchsorted(own[first[has_own]], "right") - 1]
    cores[has_own, 1] = edges[edges.searchsorted(own[last[has_own]], "right")]
    return cores - starts[:, None]


def _tables(outline: Outline, parts: _Parts, optional: Array) -> tuple[Array, list[GramTable]]:
    """How many of its n-grams propose each part, and the tables of them. A copy may lack `optional` words of each."""
    words, bounds = outline
    slots, _, is_answer, is_first = parts
    found, counts, holders = _count_holders(words, bounds, parts)
    starts = bounds[found.parts] + found.places
    own_before = bounds_of(holders < TEMPLATE)
    is_listed = found.is_new(found.parts) & is_first[found.parts]
    is_key = is_listed & (counts < TEMPLATE)
    is_key &= found.total(is_key) <= _MOST_PARTS
    is_inside = is_key & (own_before[starts + GRAM] - own_before[starts] == GRAM)
    inside = np.bincount(found.parts[is_inside], minlength=len(slots)) - optional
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
            proposed, keys = np.unique(found.parts, return_counts=True)
            needed[proposed] = np.maximum(_NEEDED_SHARE_IF_SHORT * keys, 1)
            waiting = np.setdiff1d(waiting, proposed)
    return needed.astype(np.int64), tables
