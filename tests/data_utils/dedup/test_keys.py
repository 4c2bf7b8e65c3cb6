"""The pairs that the SimHash and paragraph indexes propose, against brute force."""

import random
from functools import partial
from itertools import combinations

import numpy as np
import pytest
from texts import edited, jaccard, words

from data_utils.dedup import pipeline, signature
from data_utils.dedup.config import PRESETS, Rules
from data_utils.dedup.kernels.codes import TEXT
from data_utils.dedup.kernels.row_tokens import body
from data_utils.dedup.kernels.signatures import sim_hash
from data_utils.dedup.match import lexical
from data_utils.dedup.match.buckets import Buckets, KeyTable
from data_utils.dedup.match.shuffle import collect, decode
from data_utils.dedup.rows import inputs
from data_utils.dedup.rows.fields import Fields
from data_utils.dedup.runners import Runner


@pytest.fixture
def proposed(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "BLOCK_BYTES", 30_000)

    def propose(rows, table, preset="general"):
        rules, runner, folder = Rules(PRESETS[preset], ("document",)), Runner(1), str(tmp_path)
        entries = (inputs.Entry(Fields(prompt=" ".join(row), kind=TEXT)) for row in rows)
        blocks = list(inputs.spooled(entries, "rows", folder))
        job = pipeline.make_job(rules, runner, folder, signature.make_shards(blocks, rules, runner, folder))
        everyone = np.ones(len(rows), bool)
        codes = collect([each.url for each in Buckets(job, table, everyone).pairs(everyone)], range(len(blocks)))
        return job, {(earlier, later) for later, earlier in decode(codes).tolist()}

    return propose


def variants(seed, length, most_edits):
    rng = random.Random(seed)
    return [edited(words(f"{seed}/{row % 100}", length), rng.randint(0, most_edits), rng) for row in range(400)]


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["technical", "general", "creative"])
@pytest.mark.parametrize("seed", range(3))
def test_simhash_proposes_exactly_the_pairs_within_its_distance(preset, seed, proposed):
    rows, limit = variants(seed, 200, 6), PRESETS[preset].hamming
    job, found = proposed(rows, lexical.simhash_table(limit), preset)
    tokens, weights = job.shards.gather(np.arange(len(rows))), job.statistics.weights()
    prints = [int(sim_hash(body(tokens, row), weights)) for row in range(len(rows))]
    distances = {(a, b): (prints[a] ^ prints[b]).bit_count() for a, b in combinations(range(len(rows)), 2)}
    assert {limit, limit + 1} <= set(distances.values())
    assert found == {pair for pair, distance in distances.items() if distance <= limit}


@pytest.mark.parametrize("seed", range(3))
def test_the_paragraph_index_proposes_similar_pieces_and_no_unrelated_ones(seed, proposed):
    rows = variants(seed, 38, 1)  # each is one piece
    _, found = proposed(rows, KeyTable("pieces", partial(lexical.piece_keys, True)))
    sets = [set(zip(row, row[1:], row[2:], strict=False)) for row in rows]
    similar = {(a, b) for a, b in combinations(range(len(rows)), 2) if jaccard(sets[a], sets[b]) >= 0.8}
    assert len(similar) > 300
    assert len(found & similar) >= 0.97 * len(similar)  # what 5 bands of 3 give at the very threshold
    assert all(sets[a] & sets[b] for a, b in found)
