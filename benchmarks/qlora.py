"""Peak memory of three stages with QLoRA, each from the adapter before it, beside full tuning's and TRL's QLoRA.

Every run is a process of its own, with the same rows. The peak counts libraries, loading and saving.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

RANK = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="rows of prompt, chosen and rejected")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--batch_size", type=int, default=4)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--only", nargs="+", default=["qlora", "full", "trl"], choices=["qlora", "full", "trl"])
    parser.add_argument("--dtype", default="fp32", help="ours")
    arguments = parser.parse_args()
    print("| Run | Peak, GB |\n|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = folder / "rows.jsonl"
        write_rows(arguments, rows)

        def report(title: str, *command: object) -> None:
            peak = folder / "peak"
            done = subprocess.run([sys.executable, __file__, "--peak", peak, *map(str, command)], capture_output=True)
            if done.returncode:
                raise SystemExit((done.stdout + done.stderr).decode())
            print(f"| {title} | {int(peak.read_text()) / 1e9:.2f} |", flush=True)

        def ours(title: str, stage: str, output: str, **flags: object) -> None:
            flags |= {"data_path": rows, "data_output_path": folder / "cache", "output_dir": folder / output}
            flags |= {"data_split": {"sft": "1,0,0", "reward": "0,1,0", "ppo": "0,0,1"}[stage], "eval_fraction": 0}
            flags["dtype"] = arguments.dtype
            words = [word for key, value in flags.items() for word in (f"--{key}", value) if word is not True]
            report(title, stage, *words)

        size = arguments.batch_size
        for kind, title in (("qlora", "QLoRA"), ("full", "full tuning")):
            if kind not in arguments.only:
                continue
            lora = {"load_in_4bit": True, "lora_dim": RANK} if kind == "qlora" else {}
            supervised = lora | {"per_device_train_batch_size": size}
            ours(f"SFT, {title}", "sft", f"{kind}-sft", model_name_or_path=arguments.model, **supervised)
            sft = folder / f"{kind}-sft"
            ours(f"Reward, {title}", "reward", f"{kind}-reward", model_name_or_path=sft, **supervised)
            ppo = {"actor_model_name_or_path": sft, "critic_model_name_or_path": folder / f"{kind}-reward"}
            ppo |= {"per_device_generation_batch_size": size, "per_device_training_batch_size": size}
            ppo |= {"load_in_4bit": True, "actor_lora_dim": RANK, "critic_lora_dim": RANK} if lora else {}
            ours(f"PPO, {title}", "ppo", f"{kind}-ppo", max_answer_seq_len=16, **ppo)
        for dtype in ("bf16", "fp32") if "trl" in arguments.only else ():
            report(f"SFT, TRL's QLoRA in {dtype}", "trl", arguments.model, rows, size, dtype, folder / "trl")


def write_rows(arguments: argparse.Namespace, path: Path) -> None:
    """The first rows that need no cut, as many as the steps take."""
    import datasets
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    rows = datasets.load_dataset("json", data_files=arguments.data, split="train", streaming=True)

    def fits(row: dict[str, str]) -> bool:
        texts = [row["prompt"] + row[side] for side in ("chosen", "rejected")]
        return max(map(len, tokenizer(texts)["input_ids"])) < arguments.length

    taken = rows.filter(fits).take(arguments.batch_size * arguments.steps)
    path.write_text("".join(json.dumps(row) + "\n" for row in taken))


def run_trl(model: str, rows: str, batch_size: str, dtype: str, output: str) -> None:
    """With its defaults, of which one is gradient checkpointing, and bf16 another."""
    import torch

    from training.models.libraries import load_peft

    peft = load_peft()
    import datasets
    import transformers
    import trl

    pairs = [json.loads(line) for line in Path(rows).read_text().splitlines()]
    data = datasets.Dataset.from_list([{"prompt": row["prompt"], "completion": row["chosen"]} for row in pairs])
    precision = torch.bfloat16 if dtype == "bf16" else torch.float32
    config = trl.SFTConfig(
        output,
        per_device_train_batch_size=int(batch_size),
        num_train_epochs=1,
        bf16=dtype == "bf16",
        use_cpu=not torch.cuda.is_available(),
        model_init_kwargs={"dtype": precision},
        report_to="none",
    )
    trl.SFTTrainer(
        model,
        args=config,
        train_dataset=data,
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        quantization_config=transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=precision
        ),
    ).train()


def measure(peak: str, *command: str) -> None:
    if command[0] == "trl":
        run_trl(*command[1:])
    else:
        from training.cli import main as d3rlhf

        sys.argv[1:] = command
        if status := d3rlhf():
            sys.exit(status)
    import torch

    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    Path(peak).write_text(str(torch.cuda.max_memory_reserved() if torch.cuda.is_initialized() else on_host))


if __name__ == "__main__":
    measure(*sys.argv[2:]) if sys.argv[1:2] == ["--peak"] else main()
