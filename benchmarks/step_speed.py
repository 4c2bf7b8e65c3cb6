"""Times SFT and reward steps against TRL's, on the same rows with the same flags, in one run.

Each side runs in a process of its own, one after the other. Both start from the same weights, and the run fails
unless their first losses agree.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, logging

from data_utils import create_prompt_dataset
from data_utils.splits import Phase
from training.config.groups import DEFAULT_MODEL, SplitSettings
from training.loop import StepPlan

HERE = Path(__file__).parent
SEED, MAX_SEQ_LEN, LEARNING_RATE, LOSS_TOLERANCE = 1234, 512, 1e-5, 1e-3
BATCH_SIZES = {Phase.SFT: 8, Phase.REWARD: 4}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_path")
    parser.add_argument("--peer_python", required=True, help="the Python of an environment that has TRL")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--steps", type=int, default=4, help="timed steps, after one to warm up")
    arguments = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    print("| Step | Batch | TRL | d3-rlhf | Ratio | Lowest and highest step | First loss, TRL and ours |")
    print("|---|---|---|---|---|---|---|")
    for phase in BATCH_SIZES:
        with tempfile.TemporaryDirectory() as folder:
            compare(phase, arguments, Path(folder))


def compare(phase: Phase, arguments: argparse.Namespace, folder: Path) -> None:
    model = arguments.model if phase is Phase.SFT else with_score_head(arguments.model, folder / "start")
    flags = {
        "model_name_or_path": model,
        "per_device_train_batch_size": BATCH_SIZES[phase],
        "learning_rate": LEARNING_RATE,
        "max_steps": arguments.steps + 1,
    }
    ours = run_ours(phase, flags, arguments.data_path, folder)
    job = {"phase": phase.label, "rows": rows_in_order(phase, flags, arguments.data_path), **flags}
    (folder / "job.json").write_text(json.dumps(job))
    run([arguments.peer_python, str(HERE / "trl_steps.py"), str(folder)])
    peer = json.loads((folder / "trl.json").read_text())

    losses = f"{peer[0]['loss']:.4f}, {ours[0]['loss']:.4f}"
    if abs(peer[0]["loss"] - ours[0]["loss"]) > LOSS_TOLERANCE:
        sys.exit(f"The first {phase.label} losses differ ({losses}), so the two sides do not do the same work.")
    theirs, mine = ([step["seconds"] for step in steps[1:]] for steps in (peer, ours))
    ratios = [slow / fast for slow, fast in zip(theirs, mine, strict=True)]
    print(
        f"| {phase.label} | {BATCH_SIZES[phase]} | {statistics.fmean(theirs):.1f} s | {statistics.fmean(mine):.1f} s "
        f"| {sum(theirs) / sum(mine):.2f} | {min(ratios):.2f}, {max(ratios):.2f} | {losses} |",
        flush=True,
    )


def with_score_head(name: str, folder: Path) -> str:
    """A start with a random head. With the zero head that stage 2 would add, any two losses would agree."""
    torch.manual_seed(SEED)
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=1, dtype=torch.float32)
    # TRL reads the last token that is not the pad token, which must therefore differ from the stop token.
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(1 if tokenizer.eos_token_id == 0 else 0)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def run_ours(phase: Phase, flags: dict, data_path: str, folder: Path) -> list[dict]:
    settings = flags | {"data_path": data_path, "output_dir": folder / "ours", "eval_fraction": 0, "dtype": "fp32"}
    settings |= {"seed": SEED, "max_seq_len": MAX_SEQ_LEN, "max_eval_rows": 1}  # centring the scores is not timed
    words = [str(part) for name, value in settings.items() for part in (f"--{name}", value)]
    run([sys.executable, "-m", "training", phase.label, *words])
    return [json.loads(line) for line in (folder / "ours/metrics.jsonl").read_text().splitlines()]


def rows_in_order(phase: Phase, flags: dict, data_path: str) -> list[dict[str, list[int]]]:
    """The rows of our steps, as token ids under TRL's column names."""
    split, tokenizer = SplitSettings(), AutoTokenizer.from_pretrained(flags["model_name_or_path"])
    train, _ = create_prompt_dataset(
        -1, data_path, split.data_split, None, phase, split.data_seed, tokenizer, MAX_SEQ_LEN, eval_fraction=0
    )
    columns = {"input_ids": "input_ids", "labels": "labels"}
    if phase is Phase.REWARD:
        columns = {"chosen_ids": "chosen", "rejected_ids": "rejected"}
    plan = StepPlan(len(train), BATCH_SIZES[phase], SEED, flags["max_steps"])
    return [{theirs: train[row][ours].tolist() for theirs, ours in columns.items()} for step in plan for row in step]


def run(command: list[str]) -> None:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stdout + result.stderr)


if __name__ == "__main__":
    main()
