"""SFT on real rows with duplicates planted among them: held-out perplexity at equal steps, as layers are added."""

import argparse
import gzip
import json
import random
import re
import statistics
import tempfile
from pathlib import Path
from typing import Any

from d3_data import BATCH, SMALL_MODEL

from data_utils.dedup import DedupConfig, deduplicate
from data_utils.dedup.config import LAYERS
from data_utils.sources.base import file_hash
from training import SFTConfig, run_sft

Row = dict[str, str]
_REWORDINGS = {
    "the": "",
    "a": "",
    "is": "was",
    "are": "were",
    "of": "from",
    "can": "may",
    "with": "by",
    "that": "which",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dolly", help="Databricks dolly-15k, as gzipped JSON Lines")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--steps", type=int, default=150)
    arguments, rng = parser.parse_args(), random.Random(0)
    with gzip.open(arguments.dolly, "rt") as file:
        rows = [
            {"prompt": row["instruction"], "completion": row["response"]}
            for row in map(json.loads, file)
            if not row["context"]
        ]
    rows = rng.sample([row for row in rows if 55 <= len(row["completion"].split()) <= 90], 850)
    held_out, train = rows[:250], rows[250:]
    kinds = (copied, edited, shortened, reworded)
    planted = [kinds[number % 4](row, rng) for number, row in enumerate(train[:20]) for _ in range(60)]
    print("| Layers | Rows | Held-out perplexity | By seed |\n|---|---|---|---|")
    results: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        data, whole = Path(folder, "data"), Path(folder, "planted.jsonl")
        data.mkdir()
        write(data / "test.jsonl", held_out)
        for count in range(len(LAYERS) + 1):
            write(whole if count else data / "train.jsonl", train + planted)
            if count:
                layers = ",".join(LAYERS[:count])
                deduplicate(DedupConfig(inputs=[whole], output=data / "train.jsonl", layers=layers, overwrite=True))
            if (key := file_hash(data / "train.jsonl")) not in results:  # the same rows would give the same runs
                results[key] = [perplexity(data, seed, arguments.steps) for seed in arguments.seeds]
            label, kept = f"+ {LAYERS[count - 1]}" if count else "none", (data / "train.jsonl").read_text().count("\n")
            each = ", ".join(f"{value:.1f}" for value in results[key])
            print(f"| {label} | {kept:,} | {statistics.geometric_mean(results[key]):.1f} | {each} |", flush=True)


def write(path: Path, rows: list[Row]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def copied(row: Row, rng: random.Random) -> Row:
    return row | {"prompt": rng.choice([str, str.lower])(row["prompt"])}


def edited(row: Row, rng: random.Random) -> Row:
    words = row["completion"].split(" ")
    words.insert(rng.randrange(len(words)), rng.choice(["really", "quite", "usually", "indeed"]))
    return row | {"completion": " ".join(words)}


def shortened(row: Row, rng: random.Random) -> Row:
    words = row["completion"].split(" ")
    return row | {"completion": " ".join(words[: round(len(words) * rng.uniform(0.6, 0.8))])}


def reworded(row: Row, rng: random.Random) -> Row:
    def other(word: re.Match[str]) -> str:
        return _REWORDINGS.get(word[0], word[0]) if rng.random() < 0.5 else word[0]

    return row | {"completion": " ".join(re.sub(r"\b[a-z]+\b", other, row["completion"]).split())}


def perplexity(data: Path, seed: int, steps: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        settings: dict[str, Any] = {
            "model_name_or_path": SMALL_MODEL,
            "learning_rate": 4e-5,
            "max_steps": steps,
            **BATCH,
        }
        config = SFTConfig(data_path=[str(data)], data_split="1,0,0", seed=seed, output_dir=folder, **settings)
        return run_sft(config)["after"]["eval_perplexity"]


if __name__ == "__main__":
    main()
