"""Step 1, signature: each block of rows becomes a shard of hashes, and the shards of a run become a job.

After this step, only the encoder and the writer go back to the text.
"""

import hashlib
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np

from data_utils.dedup import store
from data_utils.dedup.config import Rules
from data_utils.dedup.kernels.codes import PAIR
from data_utils.dedup.kernels.hashing import GOLDEN, Array, bounds_of, joined
from data_utils.dedup.kernels.row_tokens import CHOSEN, FIELDS, PROMPT, REJECTED, SYSTEM, RowTokens, hash_forms
from data_utils.dedup.kernels.statistics import TABLE_SIZE, count_rows, inverse_frequencies
from data_utils.dedup.kernels.tokens import tokenise
from data_utils.dedup.rows.blocks import Block
from data_utils.dedup.rows.records import record_forms
from data_utils.dedup.runners import Runner
from data_utils.errors import DataError

logger = logging.getLogger(__name__)

VectorFile = tuple[int, str]  # the number of a shard, and a file of some of its rows' vectors
_TOKENS_PER_TASK = 2**22
_DEFAULT_PORTS = {"http": 80, "https": 443}
_TRACKING = re.compile(
    r"(utm_\w+|fbclid|gclid|dclid|msclkid|yclid|igshid|mc_cid|mc_eid|_ga|_hsenc|_hsmi|spm)(=|$)", re.I
)
_ESCAPE = re.compile(r"%([0-9a-fA-F]{2})")
_UNRESERVED = re.compile(r"[A-Za-z0-9._~-]")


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
        """Its block's bytes, which must still be those that were hashed."""
        assert self.block is not None
        content = self.block.read()
        if _digest(self.block, content, rules) != self.name:
            raise DataError(f"{self.block.source} changed while it was being read. Run again once it stays the same.")
        return content


def row_tokens(file: store.ArrayFile) -> RowTokens:
    """All the rows of a shard, without their forms and traits."""
    nothing = np.empty(0, np.uint32)
    return RowTokens(file.view("tokens"), file["bounds"], file["kinds"], nothing, nothing, tasks_in(file))


def tasks_in(file: store.ArrayFile) -> Array:
    return file["tasks"] if "tasks" in file else np.zeros(file.length("kinds"), np.uint64)


def hash_block(block: Block, rules: Rules, folder: str) -> tuple[Shard, bool]:
    """Also whether an earlier run had made it. A shard is named by its content, so a stale one is never taken."""
    content = block.read()
    url = f"{folder}/signatures/{_digest(block, content, rules)}"
    if store.exists(url):
        return Shard(url, store.ArrayFile(url).length("kinds"), block), True
    parsed = block.parse(content)
    found = tokenise(parsed.data, parsed.bounds, rules.preset.by_character, rules.terms)
    count = len(parsed.kinds)
    forms = record_forms(parsed, found) if rules.preset.by_character else found.forms
    kinds = parsed.kinds_with_transcripts()
    rows = RowTokens(found.tokens, found.bounds, kinds, forms, found.traits, _hashes(parsed.tasks, count))
    contents = found.contents.reshape(count, FIELDS).T
    # Where case or spacing is all that is preferred, it counts.
    for row in np.flatnonzero((parsed.kinds == PAIR) & (contents[CHOSEN] == contents[REJECTED])).tolist():
        contents[CHOSEN:, row] = _hashes(parsed.texts(row)[CHOSEN:], 2)
    opening = (contents[SYSTEM] * GOLDEN + contents[PROMPT]) * GOLDEN
    whole = ((opening + contents[CHOSEN]) * GOLDEN + contents[REJECTED]) * GOLDEN
    is_blank = ~contents[PROMPT:].any(axis=0)
    urls = [canonical_url(url) if url else ("", "") for url in parsed.urls]
    row_counts = count_rows(rows, rules.preset.by_character)
    arrays = {
        **rows._asdict(),
        "lengths": rows.lengths().astype(np.int32),
        "contents": whole * ~is_blank,
        "writings": (whole + hash_forms(rows)) * ~is_blank,  # equal for exact copies alone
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
        self.shards = list(shards)
        self.bounds = bounds_of([shard.rows for shard in shards])
        self.rows = int(self.bounds[-1])

    def __iter__(self) -> Iterator[tuple[Shard, slice]]:
        return zip(self.shards, map(slice, self.bounds[:-1].tolist(), self.bounds[1:].tolist()), strict=True)

    def __reduce__(self) -> tuple[type, tuple[list[Shard]]]:
        """A task that gathers rows needs no more than this."""
        return ShardSet, ([Shard(shard.url, shard.rows) for shard in self.shards],)

    def column(self, name: str, kind: type) -> Array:
        """One value for each row."""
        return joined((shard.open()[name] for shard in self.shards), kind)

    @cached_property
    def lengths(self) -> Array:
        return self.column("lengths", np.int32)

    def by_shard(self, rows: Array) -> Iterator[tuple[int, Array]]:
        """Sorted rows as each shard's number, with their numbers within it."""
        edges = rows.searchsorted(self.bounds)
        for number in np.flatnonzero(np.diff(edges)).tolist():
            yield number, rows[edges[number] : edges[number + 1]] - self.bounds[number]

    def batches(self, lines: Array, columns: tuple[int, ...] = (0, 1)) -> Iterator[Array]:
        """Lines sorted by their first column, in runs whose rows a task can hold. A row's lines stay together."""
        rows = lines[:, columns]
        is_new = np.concatenate([[True], (rows[1:] != rows[:-1]).any(axis=1)])[: len(rows)]
        work = np.cumsum((self.lengths[rows].sum(axis=1) + 50) * is_new) // _TOKENS_PER_TASK
        edges = np.unique(rows[:, 0].searchsorted(rows[np.flatnonzero(np.diff(work)) + 1, 0]))
        return filter(len, np.split(lines, edges))

    def gather(self, rows: Array) -> RowTokens:
        """`rows` are sorted and distinct."""
        tokens = []
        lengths = []
        kinds = []
        forms = []
        traits = []
        tasks = []
        for number, own in self.by_shard(rows):
            file = self.shards[number].open()
            bounds = file.take("bounds", own * FIELDS, (own + 1) * FIELDS + 1).reshape(-1, FIELDS + 1)
            tokens.append(file.take("tokens", bounds[:, 0], bounds[:, -1]))
            lengths.append(np.diff(bounds))
            kinds.append(file.take("kinds", own, own + 1))
            if "forms" in file:
                forms.append(file.take("forms", bounds[:, 0], bounds[:, -1]))
                traits.append(file.take("traits", own * FIELDS, (own + 1) * FIELDS))
                tasks.append(file.take("tasks", own, own + 1))
            else:
                forms.append(np.zeros_like(tokens[-1]))
                traits.append(np.zeros(len(own) * FIELDS, np.uint32))
                tasks.append(np.zeros(len(own), np.uint64))
        bounds = bounds_of(np.concatenate(lengths))
        return RowTokens(np.concatenate(tokens), bounds, *map(np.concatenate, (kinds, forms, traits, tasks)))


class Statistics(NamedTuple):
    """In how many rows each token stands. An index freezes them, since its keys depend on them."""

    url: str
    rows: int

    def weights(self) -> Array:
        """The inverse document frequency of each slot: [TABLE_SIZE]."""
        return store.ArrayFile(self.url)["weights"]

    def weight_of(self, count: float) -> float:
        return float(inverse_frequencies(np.array(count), self.rows))

    @classmethod
    def of(cls, shards: ShardSet, url: str) -> "Statistics":
        counts = np.zeros(TABLE_SIZE, np.int64)
        for file in (shard.open() for shard in shards.shards):
            counts[file.view("counted")] += file.view("counts")
        store.write_arrays(url, {"weights": inverse_frequencies(counts, shards.rows)})
        return cls(url, shards.rows)


@dataclass
class Job:
    """Rows are numbered through the evaluation sets, then the index, then the inputs. Only the last can be removed."""

    rules: Rules
    runner: Runner
    folder: str  # named by the shards and the rules, so whatever it holds may be reused
    shards: ShardSet
    statistics: Statistics
    first_indexed: int = 0
    first_input: int = 0
    keeps_keys: bool = False  # for an index
    notes: list[str] = field(default_factory=list)
    key_tables: list[str] = field(default_factory=list)  # those that have been written
    # By shard, JSON files that map a removed row, counted within the shard, to further keys of its line in the log.
    remarks: dict[int, list[str]] = field(default_factory=dict)


def canonical_url(url: str) -> tuple[str, str]:
    """The address without its scheme, and its domain. Both are empty for what is no address."""
    url = url.strip()
    try:
        parts = urlsplit(url if "//" in url[:16] else f"//{url}")
        host = parts.hostname or ""
        port = parts.port
    except ValueError:
        return "", ""
    if "." not in host and ":" not in host:
        return "", ""
    domain = host.removeprefix("www.").rstrip(".")
    place = domain if port in (None, _DEFAULT_PORTS.get(parts.scheme or "http")) else f"{domain}:{port}"
    query = "&".join(sorted(item for item in parts.query.split("&") if item and not _TRACKING.match(item)))
    return _ESCAPE.sub(_plainest, place + parts.path.rstrip("/") + (f"?{query}" if query else "")), domain


def _plainest(escape: re.Match[str]) -> str:
    char = chr(int(escape[1], 16))
    return char if _UNRESERVED.match(char) else escape[0].upper()


def make_shards(blocks: Sequence[Block], rules: Rules, runner: Runner, folder: str) -> list[Shard]:
    """A shard for each block. Those of an interrupted run are reused."""
    results = list(runner.map(hash_block, [(block, rules, folder) for block in blocks], "reading"))
    if reused := sum(was_there for _, was_there in results):
        logger.info("Resuming: %d of %d shards were finished already.", reused, len(blocks))
    return [shard for shard, _ in results]
