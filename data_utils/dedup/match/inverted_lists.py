"""An IVF index of 8-bit codes, in shards that tasks build and search with FAISS.

The lists keep their size and grow in number, an HNSW graph of their centroids routes a query to the nearest, and it
scans a fixed count of their rows. So a query costs much the same at any count of rows. Codes and centroids are whole
numbers, so distances are exact, and the result does not depend on how the work is divided.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import faiss
import numpy as np

from data_utils.dedup import store
from data_utils.dedup.kernels.hashing import GOLDEN, U64, Array, bounds_of
from data_utils.dedup.kernels.nearest import NONE, keep_lowest
from data_utils.dedup.match.shuffle import encode
from data_utils.dedup.runners import Runner

NEIGHBOURS = 16
_ROWS_PER_LIST = 256
_ROWS_SCANNED = 8192  # not a count of lists: those that are probed the most are the longest
_MOST_PROBES = 48
_LONGEST_LIST = 4096  # only next to equal vectors fill one, and the earliest stand for the rest
_LISTS_PER_SHARD = 128
_ROWS_PER_BLOCK = 2**15
_PROBES_AT_ONCE = 512
_TRAINING_STEP = 4  # k-means sees one row in so many
_KMEANS_ROUNDS = 2
_GRAPH_LINKS = 16
_BEAM = 64  # of a search in the graph
_TRAINING_BEAM = 16
_SCALE = 127
_ZERO = 128
_FINER = 8  # centroids are so much finer than codes, to tell apart the lists of a tight cluster
_QUANTISING_ERROR = 0.01  # five standard deviations of a close pair's cosine

Reader = Callable[[], Array]  # gives a task the unit vectors of some rows


class Block(NamedTuple):
    """Some rows' codes."""

    url: str
    start: int  # how many rows the blocks before it have


def write_codes(runner: Runner, folder: str, rows: Array, reader_of: Callable[[Array], Reader]) -> list[Block]:
    blocks = [Block(f"{folder}/codes-{start}", start) for start in range(0, len(rows), _ROWS_PER_BLOCK)]
    parts = [rows[block.start : block.start + _ROWS_PER_BLOCK] for block in blocks]
    tasks = [(block.url, part, reader_of(part)) for block, part in zip(blocks, parts, strict=True)]
    list(runner.map(_write_codes, tasks, "quantising"))
    return blocks


class InvertedLists:
    """The index of the rows in `blocks`. Only rows from `first_query` on are ever queries."""

    def __init__(self, runner: Runner, folder: str, blocks: Sequence[Block], first_query: int) -> None:
        self._runner = runner
        self._first_query = first_query
        self._blocks = blocks
        self._graph = f"{folder}/graph"
        [lists] = runner.map(_write_graph, [(self._graph, _seeds, [(block,) for block in blocks])], "clustering")
        for step in range(_KMEANS_ROUNDS if lists * _ROWS_PER_LIST > _ROWS_SCANNED else 0):
            routes = self._route(f"{folder}/sample-{step}", blocks, None)
            tasks = [(f"{folder}/means-{step}-{shard}", shard, blocks, routes) for shard in _shards(lists)]
            list(runner.map(_write_means, tasks, "clustering"))
            self._graph = f"{folder}/graph-{step}"
            [lists] = runner.map(_write_graph, [(self._graph, _means, [task[:1] for task in tasks])], "clustering")
        self._routes = self._route(f"{folder}/routes", blocks, first_query)
        self._shards = [f"{folder}/lists-{shard}" for shard in _shards(lists)]
        tasks = [(url, shard, blocks, self._routes) for shard, url in enumerate(self._shards)]
        list(runner.map(_write_lists, tasks, "indexing"))

    def _route(self, prefix: str, blocks: Sequence[Block], first_query: int | None) -> list[str]:
        tasks = [(f"{prefix}-{block.start}", block, self._graph, first_query) for block in blocks]
        list(self._runner.map(_write_routes, tasks, "routing"))
        return [task[0] for task in tasks]

    def search(self, folder: str, blocks: Sequence[Block], among: Array, lowest: float) -> list[str]:
        """Files of the queries' neighbours that are flagged in `among`, with a cosine of about `lowest` or more."""
        is_own = blocks == self._blocks
        routes = self._routes if is_own else self._route(f"{folder}/routes", blocks, self._first_query)
        common = blocks, routes, self._first_query, np.packbits(among), lowest
        tasks = [(f"{folder}/found-{shard}", shard, url, *common) for shard, url in enumerate(self._shards)]
        counts = self._runner.map(_write_found, tasks, "searching")
        return [task[0] for task, count in zip(tasks, counts, strict=True) if count]


def nearest_in(found: Sequence[str], number: int, block: Block) -> tuple[Array, Array]:
    """The rows of one block of queries, and each one's distance << 32 | neighbour, or NONE: [rows, NEIGHBOURS]."""
    rows = store.ArrayFile(block.url)["rows"]
    nearest = np.full((len(rows), NEIGHBOURS), NONE)
    for url in found:
        keep_lowest(nearest, *_part(url, number, "places", "neighbours"))
    return rows, nearest


def flagged(flags: Array, rows: Array) -> Array:
    """Looks the rows up in what `np.packbits` gives."""
    return (flags[rows >> 3] >> (7 - (rows & 7)) & 1).astype(bool)


@contextmanager
def _one_thread() -> Iterator[None]:
    """Tasks run side by side already, and threads would build another graph each time."""
    before = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    try:
        yield
    finally:
        faiss.omp_set_num_threads(before)  # PyTorch shares the setting, and its rounding depends on it


def _shards(lists: int) -> range:
    return range(-(-lists // _LISTS_PER_SHARD))


def _part(url: str, number: int, *names: str) -> list[Array]:
    file = store.ArrayFile(url)
    start, end = file.view("bounds", number, number + 2).tolist()
    return [np.array(file.view(name, start, end)) for name in names]


def _sample(block: Block, file: store.ArrayFile, step: int) -> Array:
    """The places of one row in `step`, from the very first. A plain stride could match a period of the data."""
    positions = np.arange(block.start, block.start + file.length("rows"), dtype=np.uint64)
    return np.flatnonzero(positions * GOLDEN <= U64((2**64 - 1) // step))


def _centred(codes: Array) -> Array:
    return (codes.astype(np.float32) - _ZERO) * _FINER


def _write_codes(url: str, rows: Array, reader: Reader) -> None:
    codes = np.rint(np.nan_to_num(reader().astype(np.float32), copy=False) * _SCALE) + _ZERO
    store.write_arrays(url, {"rows": rows, "codes": codes.astype(np.uint8)})


def _seeds(block: Block) -> tuple[Array, Array]:
    file = store.ArrayFile(block.url)
    places = _sample(block, file, _ROWS_PER_LIST)
    return _centred(_take(file, "codes", places)), np.zeros(len(places), np.int64)


def _means(url: str) -> tuple[Array, Array]:
    file = store.ArrayFile(url)
    return file["means"], file["sizes"]


def _write_graph(url: str, read: Callable[..., tuple[Array, Array]], sources: Sequence[tuple[object]]) -> int:
    """`read` gives centroids, and about how long their lists are. Returns the count of lists."""
    centroids, sizes = map(np.concatenate, zip(*(read(*source) for source in sources), strict=True))
    firsts = np.sort(np.unique(centroids.view(f"V{centroids[0].nbytes}"), return_index=True)[1])
    graph: Any = faiss.index_factory(centroids.shape[1], f"HNSW{_GRAPH_LINKS},SQfp16")
    graph.hnsw.efConstruction = 2 * _BEAM
    with _one_thread():
        graph.train(centroids)
        graph.add(centroids[firsts])
    store.write_arrays(url, {"graph": faiss.serialize_index(graph), "sizes": sizes[firsts]})
    return len(firsts)


def _write_routes(url: str, block: Block, graph_url: str, first_query: int | None) -> None:
    """Each row's own list, and the others that it probes if it is a query. With no `first_query`, of a sample."""
    graph_file = store.ArrayFile(graph_url)
    graph: Any = faiss.deserialize_index(graph_file["graph"])
    step, graph.hnsw.efSearch, probes = (
        (_TRAINING_STEP, _TRAINING_BEAM, 1) if first_query is None else (1, _BEAM, _MOST_PROBES)
    )
    file = store.ArrayFile(block.url)
    places = _sample(block, file, step)
    parts = np.array_split(places, len(places) // _PROBES_AT_ONCE + 1)
    with _one_thread():
        lists = np.concatenate([graph.search(_centred(_take(file, "codes", part)), probes)[1] for part in parts])
    lists[:, 1:][graph_file["sizes"][lists[:, :-1]].cumsum(axis=1) >= _ROWS_SCANNED] = -1
    lists[file.view("rows")[places] < (first_query or 0), 1:] = -1
    at, ranks = np.nonzero(lists >= 0)
    lists = lists[at, ranks]
    order = np.sort(encode(lists, np.arange(len(lists)))).astype(np.uint32)
    arrays: dict[str, Array] = {
        "lists": (lists[order] % _LISTS_PER_SHARD).astype(np.int32),
        "places": places[at[order]].astype(np.int32),
        "ranks": ranks[order].astype(np.uint8),
        "bounds": bounds_of(np.bincount(lists // _LISTS_PER_SHARD, minlength=len(_shards(graph.ntotal)))),
    }
    store.write_arrays(url, arrays)


def _members(shard: int, blocks: Sequence[Block], routes: Sequence[str]) -> dict[str, Array]:
    """The rows and codes of a shard's lists, one list after another."""
    sizes = np.zeros(_LISTS_PER_SHARD, np.int64)
    pieces = []
    for block, route in zip(blocks, routes, strict=True):
        lists, places, ranks = _part(route, shard, "lists", "places", "ranks")
        lists = lists[ranks == 0]
        fits = sizes[lists] + np.arange(len(lists)) - lists.searchsorted(lists) < _LONGEST_LIST
        sizes += np.bincount(lists[fits], minlength=_LISTS_PER_SHARD)
        places = places[ranks == 0][fits].astype(np.int64)
        order = places.argsort()
        file = store.ArrayFile(block.url)
        pieces.append([lists[fits][order], *(_take(file, name, places[order]) for name in ("rows", "codes"))])
    lists, rows, codes = map(np.concatenate, zip(*pieces, strict=True))
    order = lists.argsort(kind="stable")
    return {"bounds": bounds_of(sizes), "rows": rows[order], "codes": codes[order]}


def _take(file: store.ArrayFile, name: str, places: Array) -> Array:
    return file.take(name, places, places + 1) if len(places) else file.view(name, 0, 0)


def _write_means(url: str, shard: int, blocks: Sequence[Block], routes: Sequence[str]) -> None:
    members = _members(shard, blocks, routes)
    bounds = np.unique(members["bounds"])  # without the empty lists
    sums = np.add.reduceat(members["codes"].astype(np.int32) - _ZERO, bounds[:-1])
    lengths = np.sqrt(np.square(sums, dtype=np.int64).sum(axis=1, keepdims=True))
    means = np.rint(sums * (_SCALE * _FINER / np.maximum(lengths, 1))).astype(np.float32)
    sizes = np.minimum(np.diff(bounds) * _TRAINING_STEP, _LONGEST_LIST)
    store.write_arrays(url, {"means": means, "sizes": sizes})


def _write_lists(url: str, shard: int, blocks: Sequence[Block], routes: Sequence[str]) -> None:
    store.write_arrays(url, _members(shard, blocks, routes))


class _Shard:
    """Reads a list when it is first probed, so that a few queries cost little."""

    def __init__(self, url: str, among: Array) -> None:
        self._file = store.ArrayFile(url)
        self._among = among
        self._bounds = self._file["bounds"]
        self._is_read = np.zeros(_LISTS_PER_SHARD, bool)
        width = self._file.view("codes", 0, 0).shape[1]
        kind = faiss.ScalarQuantizer.QT_8bit_direct
        # The stubs have only the C++ form of its search.
        self._index: Any = faiss.IndexIVFScalarQuantizer(
            faiss.IndexFlatL2(width), width, _LISTS_PER_SHARD, kind, faiss.METRIC_L2, False
        )
        self._index.is_trained = True

    def _read(self, lists: Array) -> None:
        for number in np.unique(lists[~self._is_read[lists]]).tolist():
            rows, codes = (self._file.view(name, *self._bounds[number : number + 2]) for name in ("rows", "codes"))
            wanted = flagged(self._among, rows)
            rows = rows[wanted]
            codes = codes[wanted]
            if len(rows):
                self._index.invlists.add_entries(number, len(rows), faiss.swig_ptr(rows), faiss.swig_ptr(codes))
            self._is_read[number] = True

    def within(self, codes: Array, lists: Array, lowest: float) -> tuple[Array, Array, Array]:
        """Each match of a code in its list: the code's number, their squared distance, and the row."""
        self._read(lists)
        # Rounding both vectors adds a sixth to the square in each dimension.
        radius = 2 * (1 - lowest + _QUANTISING_ERROR) * _SCALE**2 + codes.shape[1] / 6
        lists = lists.astype(np.int64)[:, None]
        with _one_thread():
            bounds, distances, rows = self._index.range_search_preassigned(
                codes.astype(np.float32), radius, lists, np.zeros(lists.shape, np.float32)
            )
        return np.arange(len(codes)).repeat(np.diff(bounds.astype(np.int64))), distances, rows


def _write_found(
    url: str,
    shard: int,
    lists_url: str,
    blocks: Sequence[Block],
    routes: Sequence[str],
    first_query: int,
    among: Array,
    lowest: float,
) -> int:
    """Returns how many neighbours it found."""
    index = _Shard(lists_url, among)
    places = []
    neighbours = []
    for block, route in zip(blocks, routes, strict=True):
        lists, probing = _part(route, shard, "lists", "places")
        own, queries = np.unique(probing.astype(np.int64), return_inverse=True)
        file = store.ArrayFile(block.url)
        rows = _take(file, "rows", own)
        codes = _take(file, "codes", own)
        nearest = np.full((len(own), NEIGHBOURS), NONE)
        probes = np.flatnonzero(rows[queries] >= first_query)
        for start in range(0, len(probes), _PROBES_AT_ONCE):
            some = probes[start : start + _PROBES_AT_ONCE]
            at, distances, found = index.within(codes[queries[some]], lists[some], lowest)
            at = queries[some][at]
            keep_lowest(nearest, at, np.where(found == rows[at], NONE, encode(distances, found)))
        places.append(own[np.nonzero(nearest != NONE)[0]])
        neighbours.append(nearest[nearest != NONE])
    bounds = bounds_of(list(map(len, places)))
    store.write_arrays(
        url, {"bounds": bounds, "places": np.concatenate(places), "neighbours": np.concatenate(neighbours)}
    )
    return int(bounds[-1])
