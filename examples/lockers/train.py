"""Teaches a small instruct model to look a value up and then use it: python examples/lockers/train.py

Other flags go to `d3rlhf grpo`, such as --seed 1.
"""

import argparse
import json
import random
import sys
from pathlib import Path

from training.cli import main

FIRST_NAMES = """Aisha Anna Boris Carlos Chen Clara David Elena Emil Fatima Felix Grace Hans Helen Ingrid Ivan James
Julia Kenji Kofi Laura Leo Linda Marco Nadia Nina Omar Oscar Paula Peter Priya Rosa Sam Sofia Thomas Vera Yuki Zoe"""
LAST_NAMES = """Adams Ali Baker Berg Brown Clark Cohen Costa Diaz Evans Fischer Garcia Green Hall Ito Jones Khan Kim Lee
Lopez Martin Meyer Moore Novak Park Patel Rossi Ruiz Sato Scott Silva Singh Smith Stone Tanaka Wang White Wood Young"""
SETTINGS = {
    "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "environment": f"{Path(__file__).with_name('lockers.py')}:Lockers",
    "max_tool_calling_iterations": 2,
    "max_completion_length": 128,
    "num_generations": 16,
    "per_device_generation_batch_size": 2,
    "per_device_training_batch_size": 2,
    "learning_rate": 1e-5,
    "max_steps": 8,
    "eval_fraction": 0.1,
    "max_eval_rows": 100,
    "eval_interval": 8,
}


def call(name: str, **arguments: object) -> dict[str, object]:
    function = {"name": name, "arguments": arguments}
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}


def rows() -> list[dict[str, object]]:
    """No two have the same owner or code, so the held-out ones are new. Each prompt starts with one worked example."""
    generator = random.Random(0)
    owners = [f"{first} {last}" for first in FIRST_NAMES.split() for last in LAST_NAMES.split()]
    codes = generator.sample([code for code in range(1000, 10_000) if code != 4821], len(owners))
    example = [
        {"role": "user", "content": "Open Maria Weber's locker."},
        call("find_code", owner="Maria Weber"),
        {"role": "tool", "content": "4821"},
        call("unlock", code=4821),
        {"role": "tool", "content": "open"},
        {"role": "assistant", "content": "Done."},
    ]
    return [
        {"prompt": [*example, {"role": "user", "content": f"Open {owner}'s locker."}], "owner": owner, "code": code}
        for owner, code in zip(owners, codes, strict=True)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", default="output/lockers")
    known, others = parser.parse_known_args()
    data = Path(f"{known.output_dir.rstrip('/')}.jsonl")
    data.parent.mkdir(parents=True, exist_ok=True)
    data.write_text("".join(json.dumps(row) + "\n" for row in rows()))
    settings = SETTINGS | {"data_path": data, "output_dir": known.output_dir}
    sys.exit(main(["grpo", *(f"--{name}={value}" for name, value in settings.items()), *others]))
