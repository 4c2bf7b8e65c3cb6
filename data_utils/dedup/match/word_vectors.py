"""The document layer's keys from pretrained word vectors.

Shards hold no text, so the encoder's vocabulary is hashed as they are, and a word's vector is found by its hash.
"""

import hashlib
from functools import partial

import numpy as np

from data_utils.dedup import store
from data_utils.dedup.config import Rules
from data_utils.dedup.kernels import signatures
from data_utils.dedup.kernels.hashing import Array
from data_utils.dedup.kernels.statistics import TABLE_SIZE
from data_utils.dedup.kernels.tokens import tokenise, utf8_of
from data_utils.dedup.kernels.word_vectors import UNIT, hyperplanes, vector_hashes, word_table
from data_utils.dedup.match.buckets import KeyTable
from data_utils.dedup.signature import Job, Statistics, row_tokens
from data_utils.errors import DataError

_LEAST_COUNT = 0.1  # or the mean of a few rows would cancel their own words


def word_vector_table(job: Job) -> KeyTable:
    """Named by its vectors, so that an index's keys are never compared with those of other weights."""
    if job.rules.preset.by_character:
        raise DataError("--methods word_vectors has no effect with the records preset, which compares characters.")
    url = f"{job.folder}/word-vectors"
    task = url, job.rules.encoder, job.statistics
    [digest] = job.runner.map(_write_vectors, [task], "reading word vectors", alone=True)
    return KeyTable(f"words-{digest}", partial(_keys, url), signatures.simhash_shift(job.rules.preset.hamming))


def _write_vectors(url: str, encoder: str, statistics: Statistics) -> str:
    if not store.exists(url):
        from data_utils.dedup.match.encoder import load_encoder  # the tasks that only hash need no torch

        words, vectors = load_encoder(encoder).word_vectors()
        found = tokenise(*utf8_of(words))
        single = np.flatnonzero(np.diff(found.bounds) == 1)
        if not len(single):
            raise DataError(f"The encoder {encoder} has no whole words for --methods word_vectors. Name another.")
        vectors = vectors[single].astype(np.float64)
        tokens = found.tokens[found.bounds[single]]
        weights = statistics.weights()[(tokens >> 2) % TABLE_SIZE].astype(np.float64)
        counts = np.rint((1 + statistics.rows) * np.exp(1 - weights) - 1)
        # What the corpus's words have in common would give all its long texts much the same bits.
        vectors -= np.average(vectors, axis=0, weights=counts + _LEAST_COUNT)
        pulls = vectors @ hyperplanes(vectors.shape[1])
        pulls *= UNIT / np.maximum(np.sqrt(np.square(pulls).mean(axis=1, keepdims=True)), 1e-12)
        table, places = word_table(tokens)
        arrays = {"table": table, "places": places, "pulls": np.rint(pulls).astype(np.int32)}
        digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays.values()))
        store.write_arrays(url, arrays, digest.hexdigest()[:12])
    return str(store.ArrayFile(url).notes)


def _keys(url: str, file: store.ArrayFile, rows: Array, rules: Rules, statistics: Statistics) -> signatures.Keys:
    vectors = store.ArrayFile(url)
    fingerprints = partial(vector_hashes, *map(vectors.view, ("table", "places", "pulls")))
    return signatures.simhash_keys(row_tokens(file), rows, statistics.weights(), rules.preset.hamming, fingerprints)
