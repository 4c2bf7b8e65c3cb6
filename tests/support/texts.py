"""Generated texts, a brute-force measure of their likeness, and a way to run deduplication on them."""

import json
import random
from pathlib import Path
from types import SimpleNamespace

from data_utils.dedup import DedupConfig, deduplicate

_SYLLABLES = [first + second for first in "bdfgklmprsvz" for second in "aeiou"]
WORDS = [one + two + three for one in _SYLLABLES[:30] for two in _SYLLABLES[:30] for three in ("l", "ra", "mo")]
HAN = [char for char in map(chr, range(0x6000, 0x6500)) if char not in "无"]


def words(seed, count, vocabulary=WORDS):
    return random.Random(str(seed)).choices(vocabulary, k=count)


def text(seed, count=60):
    return " ".join(words(seed, count))


def prose(seed, sentences):
    return " ".join(text(f"{seed}/{number}", 11).capitalize() + "." for number in range(sentences))


def edited(tokens, edits, rng, vocabulary=WORDS):
    tokens = list(tokens)
    for _ in range(edits):
        at = rng.randrange(len(tokens))
        tokens[at : at + rng.randrange(2)] = rng.choices(vocabulary, k=rng.randrange(2))
    return tokens


def families(seed, count=60, vocabulary=WORDS):
    """Token lists, many of them edits of edits of another, so that likeness is often near any threshold."""
    rng, found = random.Random(seed), []
    for number in range(count):
        family = [words(f"{seed}/{number}", rng.randrange(40, 300), vocabulary)]
        for _ in range(rng.randrange(6)):
            family.append(edited(rng.choice(family), rng.randrange(len(family[0]) // 25 + 2), rng, vocabulary))
        found += family
    rng.shuffle(found)
    return found


def shingles(tokens):
    return {tuple(tokens[at : at + 5]) for at in range(len(tokens) - 4)}


def jaccard(first, second):
    return len(first & second) / len(first | second)


def write(path, rows):
    rows = [{"text": row} if isinstance(row, str) else row for row in rows]
    Path(path).write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return str(path)


def read(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n")[:-1]]


def run(rows, name="in.jsonl", **settings):
    """In the working folder. `gone` maps each removed row to its kept one."""
    settings = {"inputs": [write(name, rows)] if rows is not None else [name], "output": "out.jsonl"} | settings
    Path("removed.jsonl").unlink(missing_ok=True)
    if "index" not in settings:
        settings.setdefault("overwrite", True)  # tests run many inputs into one output
    summary = deduplicate(DedupConfig(removed="removed.jsonl", **settings))
    kept, log = read(settings["output"]), read("removed.jsonl")
    gone = {line["row"]: line["kept_row"] for line in log if line["action"] == "removed"}
    assert len(kept) + len(gone) == summary["rows_read"]
    assert not gone.keys() & {line["kept_row"] for line in log}, "a removal names a row that is not kept"
    return SimpleNamespace(rows=kept, texts=[row.get("text") for row in kept], log=log, gone=gone, summary=summary)
