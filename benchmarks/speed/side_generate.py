"""Transformers' `generate` and DeepSpeed's continuous rollout. They run in the peers' environment."""

import json
import sys
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import torch
from meter import DEVICE, DTYPES, Meter, time_generation
from search import run_at_its_best
from transformers import AutoModelForCausalLM, AutoTokenizer

Rows = list[list[int]]


def side(meter: Meter) -> None:
    job = meter.job
    tuning = dict(job["tuning"])
    batch_size = tuning.pop("batch_size", None)
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=DTYPES[tuning.pop("weights")]).to(DEVICE)
    tokenizer = AutoTokenizer.from_pretrained(job["model"], padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token

    def padded(prompts: Rows) -> tuple[torch.Tensor, torch.Tensor]:
        batch = tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(DEVICE)
        return batch["input_ids"], batch["attention_mask"]

    def with_generate(prompts: Rows, new_tokens: int, greedy: bool) -> Rows:
        options = {"do_sample": False} if greedy else {"do_sample": True, "top_k": 0}
        order = sorted(range(len(prompts)), key=lambda row: len(prompts[row]))
        answers = {}
        for start in range(0, len(order), batch_size):
            rows = order[start : start + batch_size]
            ids, mask = padded([prompts[row] for row in rows])
            output = model.generate(
                ids, attention_mask=mask, max_new_tokens=new_tokens, pad_token_id=tokenizer.pad_token_id, **options
            )
            answers |= dict(zip(rows, output[:, ids.shape[1] :].tolist(), strict=True))
        return [answers[row] for row in range(len(prompts))]

    def with_deepspeed(prompts: Rows, new_tokens: int, greedy: bool) -> Rows:
        ids, mask = padded(prompts)
        sampling = library.SamplingConfig(new_tokens, temperature=0 if greedy else 1, continuous_batch_size=batch_size)
        return rollout.generate(library.RolloutRequest(ids, mask), sampling).input_ids[:, ids.shape[1] :].tolist()

    if job["side"] == "DeepSpeed":
        from deepspeed.runtime.rollout import hybrid_engine_rollout as library

        engine = SimpleNamespace(module=model, autotp_size=lambda: 1)
        rollout = library.HybridEngineRollout(engine, tokenizer, library.HybridEngineRolloutConfig(**tuning))
    time_generation(meter, with_deepspeed if job["side"] == "DeepSpeed" else with_generate, tokenizer.eos_token_id)


if __name__ == "__main__":
    is_deepspeed = json.loads(Path(sys.argv[1], "job.json").read_text())["side"] == "DeepSpeed"
    if is_deepspeed:
        import deepspeed  # noqa: F401  once, for all tunings
    run_at_its_best(side, version("deepspeed" if is_deepspeed else "transformers"))
