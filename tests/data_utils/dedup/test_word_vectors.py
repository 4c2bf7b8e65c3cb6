"""SimHash over word vectors, with an encoder that is nothing but its input embeddings."""

import json
import random
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from texts import WORDS, run, words

from data_utils.dedup import pipeline, signature
from data_utils.dedup.config import PRESETS
from data_utils.dedup.kernels.codes import TEXT
from data_utils.dedup.match import lexical
from data_utils.dedup.match.encoder import load_encoder
from data_utils.dedup.match.word_vectors import word_vector_table
from data_utils.dedup.rows import inputs
from data_utils.dedup.rows.fields import Fields
from data_utils.dedup.runners import Runner
from data_utils.errors import DataError

COMMON, RARE, UNKNOWN = WORDS[:1000], WORDS[1000:2000], WORDS[2000:]
SYNONYMS = [f"{word}x" for word in COMMON]
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##ing", ","]


def save_encoder(folder, seed=0, whole=(*COMMON, *SYNONYMS, *RARE)):
    """As in real ones, a synonym is close to its word, and common words share a direction."""
    vocabulary = {word: at for at, word in enumerate([*SPECIAL, *whole])}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    config = transformers.BertConfig(vocab_size=len(vocabulary), hidden_size=96, num_hidden_layers=0)
    model = transformers.BertModel(config)
    common, nudges, rare = np.random.default_rng(seed).normal(size=(3, 1000, 96))
    vectors = np.concatenate([rare[: len(SPECIAL)], common + 1, common + 1 + 0.1 * nudges, rare])
    model.embeddings.word_embeddings.weight.data = torch.tensor(vectors[: len(vocabulary)], dtype=torch.float32)
    model.save_pretrained(folder)
    SentenceTransformer(modules=[Transformer(str(folder)), Pooling(96)]).save(str(folder), create_model_card=False)
    return str(folder)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("encoder"))


def job_of(rows, encoder, terms=()):
    rules = signature.Rules(PRESETS["general"], ("document",), terms, encoder, methods=("word_vectors",))
    runner, folder = Runner(1), str(Path.cwd())
    blocks = list(inputs.spooled((inputs.Entry(Fields(prompt=row, kind=TEXT)) for row in rows), "rows", folder))
    return pipeline.make_job(rules, runner, folder, signature.make_shards(blocks, rules, runner, folder))


def fingerprints(job, table):
    """Each row's first key, which has all the bits of its fingerprint."""
    [shard] = job.shards.shards
    found = table.keys(shard.open(), np.arange(shard.rows), job.rules, job.statistics)
    return found.keys[np.unique(found.rows, return_index=True)[1]]


def distances(keys):
    """Between the first half and the second."""
    return np.bitwise_count(np.bitwise_xor(*keys.reshape(2, -1)))


def replaced(row, share, new_word):
    rng = random.Random(row)
    return " ".join(new_word(word, rng) if rng.random() < share else word for word in row.split())


def synonym(word, _):
    return word[:-1] if word.endswith("x") else f"{word}x"


# A word and its synonym are equally common, and so weigh about the same.
ORIGINALS = [" ".join(words(row, 300, COMMON + SYNONYMS)) for row in range(100)]


def test_only_whole_words_have_a_vector(encoder):
    found, vectors = load_encoder(encoder).word_vectors()
    assert (found, vectors.shape) == ([*COMMON, *SYNONYMS, *RARE], (3000, 96))


@pytest.mark.parametrize("terms", [(), (*COMMON, *SYNONYMS)], ids=["plain", "listed terms"])
def test_synonyms_move_a_fingerprint_less_than_other_words_do(terms, encoder):
    job = job_of(ORIGINALS + [replaced(row, 0.3, synonym) for row in ORIGINALS], encoder, terms)
    assert np.median(distances(fingerprints(job, word_vector_table(job)))) <= 3
    assert np.median(distances(fingerprints(job, lexical.simhash_table(3)))) > 10
    job = job_of(ORIGINALS + [replaced(row, 0.3, lambda _, rng: rng.choice(COMMON)) for row in ORIGINALS], encoder)
    assert np.median(distances(fingerprints(job, word_vector_table(job)))) > 10


def test_unrelated_texts_share_no_more_bits_than_by_chance(encoder):
    job = job_of(ORIGINALS, encoder)
    keys = fingerprints(job, word_vector_table(job)).tolist()
    assert np.mean([(one ^ other).bit_count() for one, other in combinations(keys, 2)]) > 28


def test_unknown_words_keep_the_bits_of_their_hashes(encoder):
    job = job_of([" ".join(words(row, 50, UNKNOWN)) for row in range(50)], encoder)
    assert np.array_equal(fingerprints(job, word_vector_table(job)), fingerprints(job, lexical.simhash_table(3)))


def test_other_weights_make_another_table(encoder, tmp_path):
    encoders = encoder, save_encoder(tmp_path / "same"), save_encoder(tmp_path / "other", seed=1)
    names = [word_vector_table(job_of(ORIGINALS, each)).name for each in encoders]
    assert names[0] == names[1] != names[2]


def test_its_keys_find_a_near_copy_in_an_index(encoder, monkeypatch):
    """The other tables are left out, as they would find it too."""
    monkeypatch.setattr(lexical, "MINHASH", lexical.URLS)
    monkeypatch.setattr(lexical, "simhash_table", lambda hamming: lexical.URLS)
    settings = {"layers": "document", "methods": "word_vectors", "encoder": encoder, "index": "index"}
    run(ORIGINALS, output="first.jsonl", **settings)
    rows = [replaced(row, 0.01, synonym) + " more" for row in ORIGINALS]
    log = run(rows, **settings).log
    assert len(log) > 50
    assert all(line["row"] == line["index_row"] for line in log)
    assert not run(ORIGINALS + rows, layers="document", methods="none", output="plain.jsonl").gone
    first, second = json.loads(Path("index/manifest.json").read_text())["runs"]
    [name] = [name for name in first["shards"][0]["tables"] if name.startswith("words-")]
    assert name in second["shards"][0]["tables"]


def test_settings_that_leave_it_no_words_are_refused(encoder, tmp_path):
    with pytest.raises(DataError, match="records preset"):
        run(ORIGINALS, methods="word_vectors", encoder=encoder, preset="records")
    with pytest.raises(DataError, match="no whole words"):
        run(ORIGINALS, methods="word_vectors", encoder=save_encoder(tmp_path / "pieces", whole=()))
