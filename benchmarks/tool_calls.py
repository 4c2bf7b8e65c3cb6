"""Tunes a model on synthetic tool calls with `d3rlhf sft`, and judges its calls under plain Transformers.

The held-out prompts have wordings and argument values that no training row has. Decoding is greedy.
"""

import argparse
import json
import random
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from tool_data import Row, dialogue, trl_template, write
from transformers import AutoModelForCausalLM, AutoTokenizer

SYSTEM_PROMPT = "You are a helpful assistant."
BATCH = 10
CALL = re.compile(r"<tool_call>\n(.*)\n</tool_call>")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output_dir", type=Path, default=Path("output/tool_calls"))
    parser.add_argument("--rows", type=int, default=320)
    parser.add_argument("--prompts", type=int, default=100)
    arguments = parser.parse_args()
    generator = random.Random(0)
    arguments.output_dir.mkdir(parents=True, exist_ok=True)
    data = write(arguments.output_dir / "calls.jsonl", [dialogue(generator) for _ in range(arguments.rows)])
    held_out = [dialogue(generator, held_out=True) for _ in range(arguments.prompts)]
    tuned = str(arguments.output_dir / "sft")
    flags = ["--model_name_or_path", arguments.model, "--data_path", data, "--output_dir", tuned, "--resume"]
    flags += ["--chat_template", str(trl_template("qwen2_5")), "--system_prompt", SYSTEM_PROMPT]
    flags += ["--per_device_train_batch_size", "8", "--eval_fraction", "0", "--dtype", "fp32"]
    subprocess.run([sys.executable, "-m", "training", "sft", *flags], check=True)

    print("| Model | Stops | Well-formed call, and stops | The right call |\n|---|---|---|---|")
    tokenizer = AutoTokenizer.from_pretrained(tuned, padding_side="left")  # with the template that was saved
    for label, name in (("before", arguments.model), ("after", tuned)):
        counts = judged(AutoModelForCausalLM.from_pretrained(name, dtype="float32"), tokenizer, held_out)
        shares = (f"{counts[key] / len(held_out):.0%}" for key in ("stops", "well_formed", "right"))
        print(f"| {label} | {' | '.join(shares)} |", flush=True)


def judged(model: Any, tokenizer: Any, rows: list[Row]) -> Counter[str]:
    counts = Counter[str]()
    for start in range(0, len(rows), BATCH):
        batch = rows[start : start + BATCH]
        texts = [
            tokenizer.apply_chat_template(row["messages"][:1], row["tools"], add_generation_prompt=True, tokenize=False)
            for row in batch
        ]
        inputs = tokenizer(texts, padding=True, add_special_tokens=False, return_tensors="pt")
        answers = model.generate(**inputs, max_new_tokens=64, do_sample=False)[:, inputs["input_ids"].shape[1] :]
        for row, ids in zip(batch, answers, strict=True):
            text, stop, _ = tokenizer.decode(ids).partition(tokenizer.eos_token)
            call = well_formed(text, row["tools"]) if stop else None
            is_right = call == row["messages"][1]["tool_calls"][0]["function"]
            counts.update(stops=bool(stop), well_formed=call is not None, right=is_right)
    return counts


def well_formed(text: str, tools: list[Row]) -> Row | None:
    """The call, if the text is one alone: of a tool that was offered, with all its arguments in their types."""
    found = CALL.fullmatch(text)
    try:
        call = json.loads(found[1]) if found else {}
        types = {name: {str: "string", int: "integer"}.get(type(value)) for name, value in call["arguments"].items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
    for function in (tool["function"] for tool in tools):
        wanted = {name: each["type"] for name, each in function["parameters"]["properties"].items()}
        if call.keys() == {"name", "arguments"} and call["name"] == function["name"] and types == wanted:
            return dict(call)
    return None


if __name__ == "__main__":
    main()
