"""Deduplication's speed beside its peers on one core, and how it scales with workers and with the data."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from dedup_corpus import read_texts, write_corpus

from data_utils.sources.base import file_hash

# Ours, and the peers that it is set against.
RACES = {
    "signatures": {"our_signatures": ["daft_signatures", "rensa_signatures"]},
    "decisions": {"our_decisions": ["rensa_decisions", "datasketch_decisions"], "our_four_layers": ["rensa_decisions"]},
    "sentences": {"our_sentences": ["semhash_sentences"]},
}
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"], "1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", help="JSON Lines of English text, whose words the corpora are made of")
    parser.add_argument("--peer_python", required=True)
    parser.add_argument("--parts", nargs="+", choices=[*RACES, "scale"], default=[*RACES, "scale"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--megabytes", type=int, nargs=2, default=[100, 1000], help="of the two corpora for scale")
    arguments = parser.parse_args()
    sample = read_texts(arguments.sample)
    with tempfile.TemporaryDirectory() as folder:
        corpus = write_corpus(Path(folder, "corpus.jsonl"), sample, 30)
        sentences = [each for text in sample for each in re.split(r"(?<=[.!?])\s+", text) if len(each) > 20]
        files = {"sentences": write_texts(Path(folder, "sentences.jsonl"), sentences[:3000])}
        print("| Ours | Peer | Ours, s | Peer, s | Ratio | Rows removed |\n" + "|---" * 6 + "|")
        for part in arguments.parts:
            if part in RACES:
                race(RACES[part], files.get(part, corpus), arguments)
        if "scale" in arguments.parts:
            scale(Path(folder), sample, arguments.megabytes)


def write_texts(path: Path, texts: list[str]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
    return path


def race(pairings: dict[str, list[str]], path: Path, arguments: argparse.Namespace) -> None:
    runs: dict[str, list[dict]] = {name: [] for ours, peers in pairings.items() for name in (ours, *peers)}
    for _ in range(arguments.repeats):
        for name, results in runs.items():
            python = sys.executable if name in pairings else arguments.peer_python
            command = ["taskset", "-c", str(min(os.sched_getaffinity(0))), python]
            command += [str(Path(__file__).with_name("dedup_contestants.py")), name, str(path)]
            done = subprocess.run(command, env=os.environ | ONE_THREAD, stdout=subprocess.PIPE, check=True)
            results.append(json.loads(done.stdout.splitlines()[-1]))
    for ours, peers in pairings.items():
        for peer in peers:
            own, other = (statistics.median(run["seconds"] for run in runs[name]) for name in (ours, peer))
            removed = ", ".join(str(runs[name][0]["removed"] or "-") for name in (ours, peer))
            print(f"| {ours} | {peer} | {own:.2f} | {other:.2f} | {other / own:.2f} | {removed} |", flush=True)


def scale(folder: Path, sample: list[str], megabytes: list[int]) -> None:
    """Whole commands, start-up included. Memory is the largest process's peak, mapped files included."""
    print("\n| Input | Flags | Seconds | Peak memory | Rows kept | Output's SHA-256 |\n" + "|---" * 6 + "|")

    def measure(label: str, path: Path, flags: str) -> None:
        output = folder / "out.jsonl"
        output.unlink(missing_ok=True)
        os.sync()
        command = [sys.executable, "-m", "training", "dedup", str(path), "--output", str(output), "--json"]
        started = time.perf_counter()
        with subprocess.Popen([*command, *flags.split()], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            summary, usage = json.load(process.stdout), os.wait4(process.pid, 0)[2]
        cells = label, f"`{flags}`", f"{time.perf_counter() - started:.1f}", f"{usage.ru_maxrss * 1024 / 1e9:.2f} GB"
        print("|", " | ".join(cells), f"| {summary['rows_kept']:,} | {file_hash(output)[:8]} |", flush=True)

    for size in megabytes:
        path = write_corpus(folder / "corpus.jsonl", sample, size)
        for flags in ["--threads 1", "--threads 2", "--workers 1", "--workers 2"][: 4 if size == megabytes[-1] else 1]:
            measure(f"{size:,} MB", path, flags)
    text = min(sample, key=lambda each: abs(len(each) - 1000))
    for count in (10_000, 100_000, 300_000):
        measure(f"{count:,} copies", write_texts(folder / "corpus.jsonl", [text] * count), "--threads 1")


if __name__ == "__main__":
    main()
