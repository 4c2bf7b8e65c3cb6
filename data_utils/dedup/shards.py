"""A shard is a block as hashes. After it is made, only the encoder and the writer go back to the text."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from data_utils.dedup import store
from data_utils.dedup.config import Preset
from data_utils.dedup.kernels.hashing import GOLDEN, Array, bounds_of
from data_utils.dedup.kernels.row_tokens import CHOSEN, FIELDS, PAIR, PROMPT, REJECTED, SYSTEM, RowTokens
from data_utils.dedup.kernels.statistics import count_rows
from data_utils.dedup.kernels.tokens import tokenise
from data_utils.dedup.rows.blocks import Block
from data_utils.dedup.urls import canonical_url
from data_utils.errors import DataError


class Rules(NamedTuple):
    """All that decides what is a duplicate."""

    preset: Preset
    layers: tuple[str, ...]
    terms: tuple[str, ...] = ()
    encoder: str | None = None
    domain_cap: float | None = None


@dataclass(frozen=True)
class Shard:
    url: str
    rows: int
    block: Block | None = None  # an index has no text
    stored_tables: tuple[str, ...] = ()  # the key files that lie beside it

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def open(self) -> store.ArrayFile:
        return store.ArrayFile(self.url)

    def content(self, rules: Rules) -> bytes:
        assert self.block is not None
        content = self.block.read()
        if _digest(self.block, content, rules) != self.name:
            raise DataError(f"{self.block.source} changed while it was being read. Run again once it stays the same.")
        return content


def row_tokens(file: store.ArrayFile) -> RowTokens:
    return RowTokens(file["tokens"], file["bounds"], file["kinds"])


def hash_block(block: Block, rules: Rules, folder: str) -> tuple[Shard, bool]:
    """Also whether an earlier run had made it. A shard is named by its content, so a stale one is never taken."""
    content = block.read()
    url = f"{folder}/shards/{_digest(block, content, rules)}"
    if store.exists(url):
        return Shard(url, store.ArrayFile(url).length("kinds"), block), True
    parsed = block.parse(content)
    found = tokenise(parsed.data, parsed.bounds, rules.preset.by_character, rules.terms)
    rows, count = RowTokens(found.tokens, found.bounds, parsed.kinds_with_transcripts()), len(parsed.kinds)
    contents = found.contents.reshape(count, FIELDS).T
    # Where case or spacing is all that is preferred, it counts.
    for row in np.flatnonzero((parsed.kinds == PAIR) & (contents[CHOSEN] == contents[REJECTED])).tolist():
        contents[CHOSEN:, row] = _hashes(parsed.texts(row)[CHOSEN:], 2)
    opening = (contents[SYSTEM] * GOLDEN + contents[PROMPT]) * GOLDEN
    is_blank, urls = ~contents[PROMPT:].any(axis=0), [canonical_url(url) if url else ("", "") for url in parsed.urls]
    row_counts = count_rows(rows, rules.preset.by_character)
    arrays = {
        **rows._asdict(),
        "lengths": rows.lengths().astype(np.int32),
        "contents": ((opening + contents[CHOSEN]) * GOLDEN + contents[REJECTED]) * GOLDEN * ~is_blank,
        "unlabelled": (opening + contents[CHOSEN] + contents[REJECTED]) * GOLDEN * (parsed.kinds == PAIR),
        "scripts": found.scripts[PROMPT::FIELDS],
        "pieces": found.pieces,
        "urls": _hashes([url for url, _ in urls], count),
        "domains": _hashes([domain for _, domain in urls], count),
        "topics": _hashes([topic and topic.strip().casefold() for topic in parsed.topics], count),
        "counted": np.flatnonzero(row_counts).astype(np.int32),
        "counts": row_counts[row_counts > 0],
        "spans": parsed.spans,
    }
    store.write_arrays(url, arrays, {"problems": parsed.problems, "units": parsed.units})
    return Shard(url, count, block), False


def _digest(block: Block, content: bytes, rules: Rules) -> str:
    reading = store.FORMAT_VERSION, type(block).__name__, block.layout, rules.preset.by_character, rules.terms
    digest = hashlib.sha256(ascii(reading).encode())
    digest.update(content)
    return digest.hexdigest()[:32]


def _hashes(texts: Sequence[str | None], count: int) -> Array:
    """0 for none."""
    if not any(texts):
        return np.zeros(count, np.uint64)
    digests = {text: hashlib.blake2b(text.encode(), digest_size=8).digest() for text in set(texts) if text}
    return np.frombuffer(b"".join([digests.get(text or "", bytes(8)) for text in texts]), "<u8")


class ShardSet:
    """The shards of a run, with their rows numbered through."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards, self.bounds = list(shards), bounds_of([shard.rows for shard in shards])
        self.rows = int(self.bounds[-1])

    def __iter__(self) -> Iterator[tuple[Shard, slice]]:
        return zip(self.shards, map(slice, self.bounds[:-1].tolist(), self.bounds[1:].tolist()), strict=True)

    def __reduce__(self) -> tuple[type, tuple[list[Shard]]]:
        """A task that gathers rows needs no more than this."""
        return ShardSet, ([Shard(shard.url, shard.rows) for shard in self.shards],)

    def column(self, name: str, kind: type) -> Array:
        return np.concatenate([np.empty(0, kind), *(shard.open()[name] for shard in self.shards)])

    @cached_property
    def lengths(self) -> Array:
        return self.column("lengths", np.int32)

    def by_shard(self, rows: Array) -> Iterator[tuple[int, Array]]:
        """Sorted rows as each shard's number, with their numbers within it."""
        edges = rows.searchsorted(self.bounds)
        for number in np.flatnonzero(np.diff(edges)).tolist():
            yield number, rows[edges[number] : edges[number + 1]] - self.bounds[number]

    def gather(self, rows: Array) -> RowTokens:
        """`rows` are sorted and distinct."""
        tokens, lengths, kinds = [], [], []
        for number, own in self.by_shard(rows):
            file = self.shards[number].open()
            bounds = file.take("bounds", own * FIELDS, (own + 1) * FIELDS + 1).reshape(-1, FIELDS + 1)
            tokens.append(file.take("tokens", bounds[:, 0], bounds[:, -1]))
            lengths.append(np.diff(bounds))
            kinds.append(file.take("kinds", own, own + 1))
        return RowTokens(np.concatenate(tokens), bounds_of(np.concatenate(lengths)), np.concatenate(kinds))
