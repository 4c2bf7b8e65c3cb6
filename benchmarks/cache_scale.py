"""Builds the three phase caches at two sizes, beside the bare tokenizer on the same texts, in one run.

The rows are those of a file of preference pairs, repeated with a number in each prompt so that all are distinct.
Every measurement runs in a fresh process, and none includes imports.
"""

import argparse
import json
import multiprocessing
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from data_utils import get_raw_dataset
from data_utils.phases.selection import PhaseSelection
from data_utils.phases.splits import PIPELINE_SPLIT, Phase, SplitPlan
from data_utils.tokenization.answers import AnswerRenderer
from data_utils.tokenization.chat_format import ChatFormat
from data_utils.tokenization.prompts import PromptRenderer
from training.config.commands import PrepareConfig
from training.config.data import DEFAULT_MODEL
from training.models.loading import ModelSource
from training.trainer.data.phase_data import open_all_phases, open_corpus

PADDED_BYTES = 512 * 8
BATCH = 1000
BARE_ROWS = 100_000  # the rows repeat, so beyond these the bare tokenizer's time is scaled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_path")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    arguments = parser.parse_args()
    print(
        "| Rows | Source | Build | Per row | Bare tokenizer | Share of its speed | Peak private memory "
        "| Warm open | Hashing | Cache | Padded / cache |"
    )
    print("|---" * 11 + "|")
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            source, store = Path(folder, "rows.jsonl"), Path(folder, "cache")
            config = PrepareConfig(
                data_path=[str(source)], data_output_path=str(store), model_name_or_path=arguments.model
            )
            write_rows(arguments.data_path, source, sampled := min(rows, BARE_ROWS))
            bare = in_fresh_process(bare_tokenizer, config) * rows / sampled
            write_rows(arguments.data_path, source, rows)
            cold, warm = (in_fresh_process(open_all, config) for _ in range(2))
            assert (cold["hits"], warm["hits"]) == (0, len(Phase))
            size = sum(path.stat().st_size for path in store.rglob("*") if path.is_file())
            built = cold["hashing"] + cold["opening"]
            print(
                f"| {rows:,} | {source.stat().st_size / 1e6:,.0f} MB | {built:.1f} s | {1e6 * built / rows:.0f} µs "
                f"| {bare:.1f} s | {bare / built:.0%} | {cold['peak'] / 1e9:.2f} GB | {warm['opening']:.2f} s "
                f"| {warm['hashing']:.2f} s | {size / 1e6:,.0f} MB | {cold['sequences'] * PADDED_BYTES / size:.1f} |",
                flush=True,
            )


def write_rows(data_path: str, target: Path, rows: int) -> None:
    loader = get_raw_dataset(data_path)
    pairs = [
        (loader.get_prompt(row), loader.get_chosen(row), loader.get_rejected(row)) for row in loader.get_train_data()
    ]
    with target.open("w") as file:
        for number, (prompt, chosen, rejected) in enumerate(islice(cycle(pairs), rows)):
            numbered = prompt.replace("Human: ", f"Human: ({number}) ", 1)
            file.write(json.dumps({"prompt": numbered, "chosen": chosen, "rejected": rejected, "id": number}) + "\n")


def in_fresh_process(job: Callable[[PrepareConfig], Any], config: PrepareConfig) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(job, config).result()


def bare_tokenizer(config: PrepareConfig) -> float:
    """Seconds inside the tokenizer's batch calls alone, on each text that a phase needs, once."""
    tokenizer = AutoTokenizer.from_pretrained(config.model_name_or_path)
    prompts = PromptRenderer(ChatFormat(tokenizer))
    answers = AnswerRenderer(prompts)
    seconds = 0.0
    corpus = open_corpus(config, Phase.SFT)
    (member,) = corpus.members(Phase.SFT)
    for phase in Phase:
        selection = PhaseSelection(corpus, SplitPlan(PIPELINE_SPLIT, by_use=True), phase, config.eval_fraction)
        examples = (member.source.example(sample) for _, sample, *_ in selection.samples(member))
        texts = (
            prompt.text + (answers(prompt, answer) if answer else "")
            for example in examples
            for prompt in [prompts(example)]
            for answer in ([None] if phase is Phase.PPO else (example.chosen, example.rejected)[:phase])
        )
        while batch := list(islice(texts, BATCH)):
            started = time.perf_counter()
            tokenizer(batch, add_special_tokens=False, return_attention_mask=False, verbose=False)
            seconds += time.perf_counter() - started
    return seconds


def open_all(config: PrepareConfig) -> dict[str, float]:
    """What `d3rlhf prepare` does once it has the tokenizer, and a read of each phase's last row."""
    source = ModelSource(config.model_name_or_path, "--model_name_or_path")
    peak = [0]
    threading.Thread(target=watch_memory, args=[peak], daemon=True).start()
    started = time.perf_counter()
    corpus = open_corpus(config, Phase.SFT)
    assert corpus.members(Phase.SFT)[0].fingerprint
    hashed = time.perf_counter()
    hits = sequences = 0
    for train, held_out, _ in open_all_phases(config, corpus, source.chat_format(), source.context).phases.values():
        assert train[len(train) - 1]
        hits += train.report.was_cached
        sequences += len(train) + len(held_out)  # a pair counts as one padded row, though it would need two
    opening = time.perf_counter() - hashed
    return {"hashing": hashed - started, "opening": opening, "peak": peak[0], "hits": hits, "sequences": sequences}


def watch_memory(peak: list[int]) -> None:
    """Anonymous memory: mapped files are shared, and the kernel can take them back."""
    while True:
        line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("RssAnon"))
        peak[0] = max(peak[0], int(line.split()[1]) * 1024)
        time.sleep(0.05)


if __name__ == "__main__":
    main()
