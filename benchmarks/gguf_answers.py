"""Tunes a model with `d3rlhf sft`, exports it to GGUF, and compares llama.cpp's greedy answers with Transformers'.

llama.cpp gets only the messages, so the template, the tokenizer and the stop token are the file's. It needs
`llama-server` on PATH. No prompt is among the training rows.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from llama_server import serving
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = [
    "What is the capital of Portugal?",
    "What is 17 plus 26?",
    "What is the opposite of brave?",
    "Why is the sky blue?",
    "Name three fruits.",
    "Who wrote Pride and Prejudice?",
    "How do I boil an egg?",
    "Translate 'good morning' into French.",
    "What does len([1, 2, 3]) return in Python?",
    "Describe a café in São Paulo in one sentence.",
]
LIMIT = 96  # tokens of an answer
CAPITALS = {"France": "Paris", "Peru": "Lima", "Japan": "Tokyo", "Kenya": "Nairobi", "Norway": "Oslo", "Egypt": "Cairo"}
OPPOSITES = {"hot": "cold", "early": "late", "wide": "narrow", "heavy": "light", "empty": "full", "loud": "quiet"}
REASONS = {
    "ice float": "Ice is less dense than water, so the water holds it up.",
    "iron rust": "Iron reacts with oxygen and water. The red layer is iron oxide.",
    "bread rise": "Yeast makes gas, and the dough traps it in small bubbles.",
    "the moon shine": "The moon has no light of its own. It reflects the light of the sun.",
}


def training_rows() -> list[dict[str, str]]:
    pairs = [
        (f"What is the capital of {land}?", f"The capital of {land} is {city}.") for land, city in CAPITALS.items()
    ]
    pairs += [
        (f"What is the opposite of {word}?", f"The opposite of {word} is {other}.") for word, other in OPPOSITES.items()
    ]
    pairs += [(f"What is {n} plus {3 * n + 1}?", f"{n} plus {3 * n + 1} is {4 * n + 1}.") for n in range(2, 10)]
    pairs += [(f"Why does {event}?", reason) for event, reason in REASONS.items()]
    return [{"prompt": prompt, "chosen": answer} for prompt, answer in pairs]


def d3rlhf(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "training", *map(str, arguments), "--overwrite"], check=True)


def transformers_answers(folder: Path) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    answers = []
    for prompt in PROMPTS:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(**inputs, do_sample=False, max_new_tokens=LIMIT)
        answers.append(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--output_dir", type=Path, default=Path("output/gguf_answers"))
    parser.add_argument("--dtypes", nargs="+", default=["auto", "fp16", "bf16"])
    arguments = parser.parse_args()

    arguments.output_dir.mkdir(parents=True, exist_ok=True)
    rows = arguments.output_dir / "rows.jsonl"
    rows.write_text("".join(json.dumps(row) + "\n" for row in training_rows()))
    tuned = arguments.output_dir / "sft"
    settings = "--max_steps 18 --per_device_train_batch_size 4 --learning_rate 1e-4 --eval_fraction 0".split()  # noqa: SIM905
    settings += ["--dtype", "fp32"]
    d3rlhf("sft", "--model_name_or_path", arguments.model, "--data_path", rows, "--output_dir", tuned, *settings)
    expected = transformers_answers(tuned)

    for dtype in arguments.dtypes:
        file = arguments.output_dir / f"{dtype}.gguf"
        d3rlhf("export", tuned, "--format", "gguf", "--dtype", dtype, "--output", file)
        same = 0
        stopped = 0
        with serving(file, "--ctx-size", "512") as ask:
            for prompt, theirs in zip(PROMPTS, expected, strict=True):
                messages = [{"role": "user", "content": prompt}]
                choice = ask("v1/chat/completions", messages=messages, temperature=0, max_tokens=LIMIT)["choices"][0]
                ours = choice["message"]["content"]
                is_same = ours.strip() == theirs.strip()
                same += is_same
                stopped += choice["finish_reason"] == "stop"
                print(f"  {prompt} {ours!r}" + ("" if is_same else f"\n    Transformers: {theirs!r}"))
        size = file.stat().st_size / 1e6
        print(f"--dtype {dtype}: {size:.0f} MB; of {len(PROMPTS)} answers, {same} are the same and {stopped} stop")


if __name__ == "__main__":
    main()
