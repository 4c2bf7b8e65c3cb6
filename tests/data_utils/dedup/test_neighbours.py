"""The sentence layer's search, against brute force."""

import tracemalloc
from functools import partial

import numpy as np
import pytest

from data_utils.dedup.kernels.buckets import keep_first
from data_utils.dedup.kernels.hashing import joined
from data_utils.dedup.match import inverted_lists
from data_utils.dedup.match.neighbours import Neighbours
from data_utils.dedup.match.shuffle import decode, distinct
from data_utils.dedup.runners import Runner, open_runner

COSINE = 0.85


@pytest.fixture
def small_lists(monkeypatch):
    """A few thousand rows then make many shards and blocks, and a query sees few of the lists."""
    sizes = {"_ROWS_PER_LIST": 16, "_ROWS_SCANNED": 384, "_LONGEST_LIST": 256}
    sizes |= {"_LISTS_PER_SHARD": 32, "_ROWS_PER_BLOCK": 1000}
    for name, size in sizes.items():
        monkeypatch.setattr(inverted_lists, name, size)


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float16)


def topical(count, width=64):
    """Rows on 50 topics. The last tenth are close to the first tenth, on either side of the threshold."""
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(50, width))[rng.integers(50, size=count)] + rng.normal(size=(count, width))
    twins = count // 10
    vectors[-twins:] = vectors[:twins] + rng.uniform(0.3, 1.1, (twins, 1)) * rng.normal(size=(twins, width))
    return unit(vectors)


class Search:
    def __init__(self, vectors, folder, first_query=0, runner=None):
        self.read = []
        self.kept = np.ones(len(vectors), bool)

        def reader_of(rows):
            self.read += rows.tolist()
            return partial(np.array, vectors[rows])

        self._neighbours = Neighbours(runner or Runner(1), str(folder), len(vectors), first_query, reader_of)

    def round(self):
        self.read.clear()
        return decode(distinct(joined(self._neighbours.pairs(self.kept, COSINE), np.uint64)))

    def settle(self, labels):
        """Rows of one label are duplicates. Returns the count of rounds."""
        rounds = 0
        while len(pairs := self.round()):
            keep_first(pairs[labels[pairs[:, 0]] == labels[pairs[:, 1]]], self.kept)
            rounds += 1
        return rounds


def as_set(pairs):
    return set(map(tuple, pairs.tolist()))


def brute_force(vectors, cosine=COSINE):
    vectors = vectors.astype(np.float32)
    return as_set(np.argwhere(np.tril(vectors @ vectors.T >= cosine, -1)))


@pytest.mark.parametrize("width", [7, 64, 1024])
def test_a_small_input_has_all_its_close_pairs_and_no_far_one(width, tmp_path):
    vectors = topical(100, width)
    assert set() < brute_force(vectors) <= as_set(Search(vectors, tmp_path).round()) <= brute_force(vectors, 0.82)


@pytest.mark.parametrize("first_query", [0, 2000], ids=["within the inputs", "against an index"])
def test_many_shards_find_what_brute_force_does(first_query, small_lists, tmp_path):
    vectors = topical(4000)
    found = as_set(Search(vectors, tmp_path, first_query).round())
    expected = {pair for pair in brute_force(vectors) if pair[0] >= first_query}
    assert len(expected) > 250
    assert len(found & expected) >= 0.98 * len(expected)
    assert all(later >= first_query and later > earlier for later, earlier in found)


def with_ties():
    vectors = topical(3000)
    vectors[::10] = vectors[5]
    vectors[1::10] = unit(vectors[6] + 0.01 * np.random.default_rng(1).normal(size=(300, 64)))
    return vectors


def test_threads_blocks_shards_and_the_file_system_change_nothing(small_lists, monkeypatch, tmp_path):
    expected = Search(with_ties(), tmp_path / "one").round()
    for name, size in (("_LISTS_PER_SHARD", 50), ("_ROWS_PER_BLOCK", 701), ("_PROBES_AT_ONCE", 19)):
        monkeypatch.setattr(inverted_lists, name, size)
    assert np.array_equal(Search(with_ties(), f"memory://{tmp_path}", runner=Runner(3)).round(), expected)


@pytest.mark.slow
def test_workers_find_what_threads_do(tmp_path):
    vectors = topical(40_000, 32)
    with open_runner(None, 2, None) as runner:
        found = Search(vectors, tmp_path / "workers", runner=runner).round()
    assert len(found) > 2000
    assert np.array_equal(found, Search(vectors, tmp_path / "threads").round())


@pytest.mark.parametrize("spread", [0, 0.003, 0.03], ids=["equal", "tight", "loose"])
def test_a_cluster_over_many_lists_comes_down_to_one_row(spread, small_lists, tmp_path):
    vectors = topical(4000)
    vectors[::2] = unit(vectors[0] + spread * np.random.default_rng(1).normal(size=(2000, 64)))
    labels = np.arange(4000) * (np.arange(4000) % 2)
    search = Search(vectors, tmp_path)
    assert search.settle(labels) <= 6
    assert np.flatnonzero(search.kept).tolist() == [0, *range(1, 4000, 2)]


def test_twins_are_found_within_a_template(small_lists, tmp_path):
    vectors = unit(np.ones(64) / 8 + 0.3 * topical(3000))
    labels = np.arange(3000) % 2700
    search = Search(vectors, tmp_path)
    assert len(search.round()) <= inverted_lists.NEIGHBOURS * 3000 < len(brute_force(vectors[:500]))
    search = Search(vectors, tmp_path)
    search.settle(labels)
    assert (~search.kept).sum() >= 0.98 * 300


def test_a_later_round_reads_only_the_rows_that_came_back(small_lists, tmp_path):
    vectors = topical(3000)
    close = sorted(brute_force(vectors, 0.95))
    (first, first_twin), (second, second_twin), (third, third_twin) = close[:3]
    search = Search(vectors, tmp_path)
    search.kept[[first, second, second_twin, third]] = False
    search.round()
    assert (len(search.round()), search.read) == (0, [])
    search.kept[[first, second, third, third_twin]] = True, True, True, False
    assert (as_set(search.round()), search.read) == ({(first, first_twin)}, [first, second, third])
    search.kept[[second_twin, third_twin]] = True
    assert as_set(search.round()) == {(second, second_twin), (third, third_twin)}


def test_no_task_holds_all_the_vectors(small_lists, tmp_path):
    vectors = topical(12_000, 512)
    Search(vectors[:1000], tmp_path / "compiling").round()
    neighbours = Neighbours(Runner(1), str(tmp_path), len(vectors), 0, lambda rows: partial(vectors.take, rows, 0))
    tracemalloc.start()
    neighbours.pairs(np.ones(len(vectors), bool), COSINE)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < vectors.nbytes * 0.75


def test_one_row_or_none_and_vectors_without_a_direction(tmp_path):
    vectors = topical(20)
    vectors[3], vectors[4] = 0, np.nan
    search = Search(vectors, tmp_path)
    for count in (0, 1):
        search.kept[:] = np.arange(20) < count
        assert not len(search.round())
    search.kept[:] = True
    assert as_set(search.round()) - {(4, 3)} == brute_force(vectors)
