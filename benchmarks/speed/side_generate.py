"""Transformers' `generate` and DeepSpeed's continuous rollout. They run in the peers' environment."""

from types import SimpleNamespace

import torch
from meter import DEVICE, DTYPES, Meter
from transformers import AutoModelForCausalLM, AutoTokenizer

meter = Meter()
job = meter.job
tuning = dict(job["tuning"])
batch_size = tuning.pop("batch_size", len(job["steps"][-1]))
model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=DTYPES[job["dtype"]]).to(DEVICE)
tokenizer = AutoTokenizer.from_pretrained(job["model"], padding_side="left")
tokenizer.pad_token = tokenizer.eos_token


def padded(prompts: list[list[int]]) -> tuple[torch.Tensor, torch.Tensor]:
    batch = tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(DEVICE)
    return batch["input_ids"], batch["attention_mask"]


def with_generate(prompts: list[list[int]], new_tokens: int, greedy: bool) -> list[list[int]]:
    options = {"do_sample": False} if greedy else {"do_sample": True, "top_k": 0}
    order, answers = sorted(range(len(prompts)), key=lambda row: len(prompts[row])), {}
    for start in range(0, len(order), batch_size):
        rows = order[start : start + batch_size]
        ids, mask = padded([prompts[row] for row in rows])
        output = model.generate(
            ids, attention_mask=mask, max_new_tokens=new_tokens, pad_token_id=tokenizer.pad_token_id, **options
        )
        answers |= dict(zip(rows, output[:, ids.shape[1] :].tolist(), strict=True))
    return [answers[row] for row in range(len(prompts))]


def with_deepspeed(prompts: list[list[int]], new_tokens: int, greedy: bool) -> list[list[int]]:
    ids, mask = padded(prompts)
    sampling = library.SamplingConfig(new_tokens, temperature=0 if greedy else 1, continuous_batch_size=batch_size)
    return rollout.generate(library.RolloutRequest(ids, mask), sampling).input_ids[:, ids.shape[1] :].tolist()


if job["peer"] == "DeepSpeed":
    from deepspeed.runtime.rollout import hybrid_engine_rollout as library

    engine = SimpleNamespace(module=model, autotp_size=lambda: 1)
    rollout = library.HybridEngineRollout(engine, tokenizer, library.HybridEngineRolloutConfig(**tuning))

generate, stop = with_deepspeed if job["peer"] == "DeepSpeed" else with_generate, tokenizer.eos_token_id
for index, step in enumerate(job["steps"]):
    torch.manual_seed(index)
    meter.start()
    outputs = generate([row["prompt"] for row in step], job["new_tokens"] if index else job["greedy_tokens"], not index)
    meter.stop(answers=[row[: row.index(stop) + 1] if stop in row else row for row in outputs])
    meter.finish_if_done()
