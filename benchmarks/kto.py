"""KTO on answers that are truly unpaired, judged by its preference accuracy on held-out pairs.

Each training prompt keeps one of its two answers, by a coin toss. The held-out pairs share no opening question with
them, and are scored by plain Transformers in fp32.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import datasets
import torch
import transformers

from training.reporting.intervals import margin_of_mean

Pair = dict[str, str]
SIDES = ("chosen", "rejected")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="rows of prompt, chosen and rejected, with Human: and Assistant: markers")
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--max_characters", type=int, default=1200, help="of a prompt with its longer answer")
    parser.add_argument("--held_out", type=int, default=1000, help="pairs")
    parser.add_argument("--learning_rate", type=float, default=1e-6)
    parser.add_argument("--dtype", default="fp32")
    parser.add_argument("--batch_size", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0, help="of the split and the coin")
    arguments = parser.parse_args()
    answers, held_out = split(arguments)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        output = folder / "kto"
        (folder / "answers.jsonl").write_text("".join(json.dumps(row) + "\n" for row in answers))
        flags = {"model_name_or_path": arguments.model, "prompt_format": "human_assistant", "eval_fraction": 0}
        flags |= {"data_path": folder / "answers.jsonl", "data_output_path": folder / "cache", "output_dir": output}
        flags |= {"learning_rate": arguments.learning_rate, "per_device_train_batch_size": arguments.batch_size}
        flags["dtype"] = arguments.dtype
        words = [str(word) for key, value in flags.items() for word in (f"--{key}", value)]
        subprocess.run([sys.executable, "-m", "training", "kto", *words], stdout=sys.stderr, check=True)
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        summary = json.loads((output / "summary.json").read_text())
        print(
            f"{summary['desirable_rows']:,} good and {summary['undesirable_rows']:,} bad answers, "
            f"{summary['steps']} steps, {usage.ru_utime + usage.ru_stime:.0f} s of CPU time"
        )
        before, lengths = scored(arguments.model, held_out)
        after, _ = scored(str(output), held_out)
    print_table(before, after, lengths)


def split(arguments: argparse.Namespace) -> tuple[list[dict[str, object]], list[Pair]]:
    """Labelled answers to train on, and the held-out pairs. Of rows with the same opening, only one is used."""
    by_opening: dict[str, Pair] = {}
    for row in datasets.load_dataset("json", data_files=arguments.data, split="train", streaming=True):
        chosen, rejected = (row[side].strip() for side in SIDES)
        length = len(row["prompt"]) + max(len(chosen), len(rejected))
        if chosen and rejected and chosen != rejected and length <= arguments.max_characters:
            by_opening.setdefault("".join(row["prompt"].partition("Assistant:")[0].casefold().split()), row)
    generator = random.Random(arguments.seed)
    pairs = generator.sample(list(by_opening.values()), len(by_opening))
    answers: list[dict[str, object]] = []
    for pair in pairs[arguments.held_out :]:
        side = generator.choice(SIDES)
        answers.append({"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"})
    return answers, pairs[: arguments.held_out]


@torch.no_grad()
def scored(name: str, pairs: list[Pair]) -> tuple[torch.Tensor, torch.Tensor]:
    """Each answer's log-prob and tokens, with its stop token. Both are [pairs, 2]."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    found = []
    for pair in pairs:
        prompt = tokenizer(pair["prompt"]).input_ids
        for side in SIDES:
            answer = [*tokenizer(pair[side], add_special_tokens=False).input_ids, tokenizer.eos_token_id]
            logits = model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
            loss = torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum")
            found.append([-float(loss), len(answer)])
    log_probs, lengths = torch.tensor(found).view(-1, 2, 2).unbind(dim=2)
    return log_probs, lengths


def print_table(before: torch.Tensor, after: torch.Tensor, lengths: torch.Tensor) -> None:
    """A rule that sees only length scores 50% in the last column, where longer and shorter winners count equally."""

    def wins(scores: torch.Tensor) -> torch.Tensor:
        return ((scores[:, 0] - scores[:, 1]).sign() + 1) / 2

    def shown(*groups: torch.Tensor) -> str:
        """The mean of the groups' means, with its 95% margin."""
        margin = sum(margin_of_mean(group.tolist()) ** 2 for group in groups) ** 0.5 / len(groups)
        return f"{100 * fmean(float(group.mean()) for group in groups):.1f} ± {100 * margin:.1f}"

    rules = {
        "implicit reward": (before - before, after - before),
        "log-prob": (before, after),
        "log-prob per token": (before / lengths, after / lengths),
        "being longer": (lengths, lengths),
        "being shorter": (-lengths, -lengths),
    }
    longer = wins(lengths)
    print(f"{len(lengths):,} held-out pairs; a tie counts half\n")
    print(
        "| Picking by | Before, % | After, % | Change, points | After, balanced for length, % |\n|---|---|---|---|---|"
    )
    for name, scores in rules.items():
        first, last = map(wins, scores)
        balanced = shown(last[longer == 1], last[longer == 0])
        print(f"| {name} | {shown(first)} | {shown(last)} | {shown(last - first)} | {balanced} |")


if __name__ == "__main__":
    main()
