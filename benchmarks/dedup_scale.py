"""How the lexical layers' time and the starting process's memory grow, and their speed beside an earlier release."""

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

import numpy as np
from dedup_corpus import read_texts, write_corpus

_ROWS_PER_PASSAGE = 10
# In the command's own process, whose children would otherwise count too.
_COMMAND = """
import re, sys
from training.cli import main
if __name__ == "__main__":
    status = main(sys.argv[1:])
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    sys.exit(status)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", help="JSON Lines of English text, whose words the corpora are made of")
    parser.add_argument("--release", type=Path, help="a checkout to compare the speed with")
    parser.add_argument("--parts", nargs="+", choices=["growth", "speed"], default=["growth", "speed"])
    parser.add_argument("--rows", type=int, nargs=2, default=[100_000, 1_000_000])
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    sample = read_texts(arguments.sample)
    trees = [Path(__file__).parents[1], *filter(None, [arguments.release])]
    with tempfile.TemporaryDirectory() as folder:
        for tree in trees:  # so that no run compiles
            measure(tree, write_corpus(Path(folder, "warm.jsonl"), sample, 5), "--threads 1")
        if "growth" in arguments.parts:
            growth(trees[0], [write_shared(Path(folder, f"{rows}.jsonl"), sample, rows) for rows in arguments.rows])
        if "speed" in arguments.parts:
            speed(trees, write_corpus(Path(folder, "corpus.jsonl"), sample, arguments.megabytes), arguments.repeats)


def write_shared(path: Path, sample: list[str], rows: int) -> Path:
    """Rows of ten sentences. In every second one, five are a passage that about ten rows share."""
    rng = np.random.default_rng(0)
    words = np.array([word for text in sample for word in re.findall(r"\b[a-z]+\b", text)], object)

    def paragraph() -> str:
        return " ".join(" ".join(each).capitalize() + "." for each in words[rng.integers(len(words), size=(5, 12))])

    passages = [paragraph() for _ in range(rows // 2 // _ROWS_PER_PASSAGE)]
    with path.open("w") as file:
        for row in range(rows):
            second = passages[rng.integers(len(passages))] if row % 2 else paragraph()
            file.write(json.dumps({"id": row, "text": f"{paragraph()}\n{second}"}) + "\n")
    return path


def measure(tree: Path, path: Path, flags: str) -> tuple[float, int, dict]:
    """Seconds with the start-up, the starting process's peak in bytes, and the summary."""
    output = path.with_name("out.jsonl")
    output.unlink(missing_ok=True)
    script = path.with_name("command.py")
    script.write_text(_COMMAND)
    command = [sys.executable, str(script), "dedup", str(path), "--output", str(output), "--json", *flags.split()]
    os.sync()
    started = time.perf_counter()
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tree)}, capture_output=True, check=True)
    seconds = time.perf_counter() - started
    summary, _, peak = done.stdout.strip().rpartition(b"\n")
    return seconds, int(peak) * 1024, json.loads(summary)


def growth(tree: Path, paths: list[Path]) -> None:
    for flags in ("--threads 2", "--workers 2"):
        (seconds, peak, small), (more_seconds, higher_peak, large) = (measure(tree, path, flags) for path in paths)
        cuts = sum(layer["cut_passages"] for layer in large["layers"].values())
        print(
            f"{flags}: {seconds:.1f} to {more_seconds:.1f} s ({more_seconds / seconds:.1f} times), "
            f"{peak / 1e6:.0f} to {higher_peak / 1e6:.0f} MB "
            f"({(higher_peak - peak) / (large['rows_read'] - small['rows_read']):.0f} bytes a row), {cuts:,} cuts",
            flush=True,
        )


def speed(trees: list[Path], path: Path, repeats: int) -> None:
    for flags in ("--threads 1", "--threads 2"):
        rounds = [[measure(tree, path, flags) for tree in trees] for _ in range(repeats)]
        for tree, runs in zip(trees, zip(*rounds, strict=True), strict=True):
            seconds, peaks, summaries = zip(*runs, strict=True)
            took = f"{statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"
            print(f"{flags}, {tree}: {took}, {max(peaks) / 1e9:.2f} GB, {summaries[0]['rows_kept']:,} kept", flush=True)


if __name__ == "__main__":
    main()
