"""Times the caching of chat data, in alternating fresh processes. No time includes imports.

Plain pairs are cached by this checkout and by another, such as a release's. Multi-turn tool dialogues are cached
beside the bare template and tokenizer: `apply_chat_template` once for each dialogue, and once for each answer's prompt.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from tool_data import dialogue, trl_template, write
from transformers import AutoTokenizer

from data_utils import create_prompt_dataset

BASE = "HuggingFaceTB/SmolLM2-135M"
INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
HERE = Path(__file__).resolve().parents[1]
EXCHANGES = 3
BATCH = 500
LIMIT = 8192


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("other_checkout", type=Path)
    parser.add_argument("--dialogues", type=int, default=3000)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()

    def medians(*jobs: tuple[Path, str, str, str, str]) -> list[float]:
        runs = [[in_fresh_process(*job) for job in jobs] for _ in range(arguments.repeats)]
        return [median(seconds) for seconds in zip(*runs, strict=True)]

    print("| Plain pairs, all three phases | Other checkout | This one | Ratio |\n|---|---|---|---|")
    for label, model, template in (("markers", BASE, ""), ("SmolLM2's", INSTRUCT, ""), ("Qwen3's", INSTRUCT, "qwen3")):
        job = ("phases", model, template, str(arguments.pairs.resolve()))
        other, own = medians((arguments.other_checkout.resolve(), *job), (HERE, *job))
        print(f"| {label} | {other:.2f} s | {own:.2f} s | {own / other:.2f} |", flush=True)

    print("\n| Tool dialogues a second | SFT cache | Bare, each dialogue | Bare, each answer |\n|---|---|---|---|")
    for template, reasons in (("qwen2_5", False), ("qwen3", True)):
        with tempfile.TemporaryDirectory() as folder:
            generator = random.Random(0)
            rows = [dialogue(generator, EXCHANGES, reasons=reasons) for _ in range(arguments.dialogues)]
            data = write(Path(folder, "rows.jsonl"), rows)
            times = medians(*((HERE, job, INSTRUCT, template, data) for job in ("sft", "dialogues", "answers")))
        print(f"| {template} | {' | '.join(f'{len(rows) / seconds:,.0f}' for seconds in times)} |", flush=True)


def in_fresh_process(checkout: Path, *job: str) -> float:
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    command = [sys.executable, __file__, "--job", *job]
    return float(subprocess.run(command, env=environment, check=True, capture_output=True).stdout.splitlines()[-1])


def timed(job: str, model: str, template: str, data: str) -> float:
    tokenizer = AutoTokenizer.from_pretrained(model)
    if template:
        tokenizer.chat_template = trl_template(template).read_text()
    with tempfile.TemporaryDirectory() as cache:
        started = time.perf_counter()
        if job == "phases":
            for phase in (1, 2, 3):
                create_prompt_dataset(-1, [data], "2,4,4", cache, phase, 0, tokenizer, LIMIT)
        elif job == "sft":
            create_prompt_dataset(-1, [data], "1,0,0", cache, 1, 0, tokenizer, LIMIT)
        else:
            texts = []
            for row in map(json.loads, Path(data).read_text().splitlines()):
                messages = row["messages"]
                ends = [at for at, each in enumerate(messages) if each["role"] == "assistant" and job == "answers"]
                for end in (*ends, len(messages)):
                    options = {"add_generation_prompt": end < len(messages), "tokenize": False}
                    texts.append(tokenizer.apply_chat_template(messages[:end], row["tools"], **options))
            for start in range(0, len(texts), BATCH):
                tokenizer(texts[start : start + BATCH], add_special_tokens=False, return_attention_mask=False)
        return time.perf_counter() - started


if __name__ == "__main__":
    print(timed(*sys.argv[2:])) if sys.argv[1:2] == ["--job"] else main()
