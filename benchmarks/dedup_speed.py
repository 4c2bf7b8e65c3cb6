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
            scale(Path(folder), sample, arguments.megabytes, arguments.repeats)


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


def whole_command(path: Path, flags: str) -> tuple[float, float, int, str]:
    """Seconds, start-up included; the largest process's peak in GB, mapped files included; rows kept; their hash."""
    output = path.with_name("out.jsonl")
    output.unlink(missing_ok=True)
    os.sync()
    command = [sys.executable, "-m", "training", "dedup", str(path), "--output", str(output), "--json"]
    started = time.perf_counter()
    with subprocess.Popen([*command, *flags.split()], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        summary, usage = json.load(process.stdout), os.wait4(process.pid, 0)[2]
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9, summary["rows_kept"], file_hash(output)[:8]


def scale(folder: Path, sample: list[str], megabytes: list[int], repeats: int) -> None:
    print("\n| Input | Flags | Seconds (range) | Peak memory | Rows kept | Outputs' SHA-256 |\n" + "|---" * 6 + "|")

    def measure(label: str, path: Path, settings: list[str]) -> None:
        rounds = [[whole_command(path, flags) for flags in settings] for _ in range(repeats)]
        for flags, runs in zip(settings, zip(*rounds, strict=True), strict=True):
            seconds, peaks, kept, hashes = zip(*runs, strict=True)
            took = f"{statistics.median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})"
            cells = label, f"`{flags}`", took, f"{max(peaks):.2f} GB", f"{kept[0]:,}", ", ".join(set(hashes))
            print("|", " | ".join(cells), "|", flush=True)

    path, (small, large) = folder / "corpus.jsonl", megabytes
    measure(f"{small:,} MB", write_corpus(path, sample, small), ["--threads 1"])
    parallel = ["--threads 1", "--threads 2", "--workers 1", "--workers 2"]
    measure(f"{large:,} MB", write_corpus(path, sample, large), parallel)
    text = min(sample, key=lambda each: abs(len(each) - 1000))
    for count in (10_000, 100_000, 300_000):
        measure(f"{count:,} copies", write_texts(path, [text] * count), ["--threads 1"])


if __name__ == "__main__":
    main()
