"""One contestant on one file, in a process of its own: NAME FILE prints the seconds of its work as JSON.

Each gets a small warm-up, so that imports and loading are left out for all. The peers use their fastest bulk calls.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

PERMUTATIONS, WIDTH, THRESHOLD = 128, 5, 0.8
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
Work = Callable[[], Any]


def texts_of(path: str) -> list[str]:
    with Path(path).open() as file:
        return [json.loads(line)["text"] for line in file]


def shingles(text: str) -> list[str]:
    words = text.lower().split()
    return list(map(" ".join, zip(*(words[at:] for at in range(WIDTH)), strict=False))) or [text]


def our_signatures(path: str) -> Work:
    import numpy as np
    import pyarrow as pa

    from data_utils.dedup.kernels import row_tokens, signatures, tokens

    column = pa.array(texts_of(path), pa.large_string())

    def work() -> None:
        for start in range(0, len(column), 4000):
            data, bounds = tokens.utf8_of(column[start : start + 4000])
            found = tokens.tokenise(data, tokens.spread_bounds(bounds, row_tokens.PROMPT, row_tokens.FIELDS))
            blank = np.zeros(len(bounds) - 1, np.uint64)
            rows = row_tokens.RowTokens(
                found.tokens, found.bounds, blank.astype(np.uint8), found.forms, found.traits, blank
            )
            signatures.document_keys(rows, np.arange(len(bounds) - 1), 21)

    return work


def daft_signatures(path: str) -> Work:
    os.environ["DO_NOT_TRACK"] = "1"
    import daft

    series = daft.Series.from_pylist(texts_of(path))

    def work() -> None:
        series.minhash(PERMUTATIONS, WIDTH, hash_function="xxhash")

    return work


def _rensa_matrices(texts: list[str]) -> Any:
    from rensa import RMinHash

    for start in range(0, len(texts), 100):
        yield (
            start,
            RMinHash.digest_matrix_from_token_sets(list(map(shingles, texts[start : start + 100])), PERMUTATIONS, 1),
        )


def rensa_signatures(path: str) -> Work:
    texts = texts_of(path)
    return lambda: list(_rensa_matrices(texts)) and None


def rensa_decisions(path: str) -> Work:
    from rensa import RMinHashLSH

    def work() -> int:
        index = RMinHashLSH(THRESHOLD, PERMUTATIONS, 16)
        matrices = _rensa_matrices(texts_of(path))
        return sum(sum(index.insert_matrix_and_query_duplicate_flags(matrix, start)) for start, matrix in matrices)

    return work


def datasketch_decisions(path: str) -> Work:
    from datasketch import MinHash, MinHashLSH

    def work() -> int:
        index, removed = MinHashLSH(THRESHOLD, PERMUTATIONS), 0
        sets = (list(map(str.encode, shingles(text))) for text in texts_of(path))
        for row, signature in enumerate(MinHash.generator(sets, num_perm=PERMUTATIONS)):
            if index.query(signature):
                removed += 1
            else:
                index.insert(row, signature)
        return removed

    return work


def _ours(path: str, layers: str) -> Work:
    from data_utils.common.allocator import tune_for_deduplication
    from data_utils.dedup import DedupConfig, deduplicate

    tune_for_deduplication()  # as the command does

    def work() -> int:
        with tempfile.TemporaryDirectory() as folder:
            summary = deduplicate(DedupConfig(inputs=[path], output=f"{folder}/out.jsonl", layers=layers, threads=1))
        return summary["rows_read"] - summary["rows_kept"]

    return work


def our_decisions(path: str) -> Work:
    """The document layer, SimHash and verification included, short of writing the output."""
    from data_utils.dedup import config, pipeline, runners, signature
    from data_utils.dedup.rows import fields, inputs
    from data_utils.sources import base, lookup

    def work() -> int:
        rules, runner = signature.Rules(config.PRESETS["general"], ("document",)), runners.Runner(1)
        with tempfile.TemporaryDirectory() as folder:
            blocks = inputs.source_blocks(
                lookup.find_source(path, base.SourceOptions()), fields.Layout(), folder, False
            )
            job = pipeline.make_job(rules, runner, folder, signature.make_shards(list(blocks), rules, runner, folder))
            return int((~pipeline.run_layers(job).decisions.kept).sum())

    return work


def our_four_layers(path: str) -> Work:
    return _ours(path, "url,document,paragraph,span")


def our_sentences(path: str) -> Work:
    return _ours(path, "sentence")


def semhash_sentences(path: str) -> Work:
    from semhash import SemHash
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(ENCODER)
    return lambda: len(SemHash.from_records(texts_of(path), model=model).self_deduplicate(0.85).filtered)


def main() -> None:
    contestant, path = globals()[sys.argv[1]], sys.argv[2]
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as small, Path(path).open() as file:
        small.writelines(islice(file, 100))
        small.flush()
        contestant(small.name)()
    work, started = contestant(path), time.perf_counter()
    removed = work()
    print(json.dumps({"seconds": time.perf_counter() - started, "removed": removed}))


if __name__ == "__main__":
    main()
