"""Our side: the stages as `d3rlhf` runs them, with a meter around each step."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from arithmetic import matmul_rate, needed_tokens
from meter import DEVICE, DTYPES, Meter, now, time_generation

from data_utils.phases.splits import PIPELINE_SPLIT
from training.cli import main as d3rlhf
from training.cli.process import set_up_training
from training.models.loading import ModelSource
from training.rollout.decoder import Decoder
from training.rollout.experience import ExperienceMaker
from training.rollout.protocol import Completion, Request, Sampling
from training.trainer import reference_cache
from training.trainer.loop import Loop

folder = Path(sys.argv[1])
job = json.loads((folder / "job.json").read_text())
meter = Meter(folder, job)
found: dict[str, Any] = {}


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    plain = getattr(owner, name)
    return lambda wrapper: setattr(owner, name, lambda *inputs, **options: wrapper(plain, *inputs, **options))


@wrap(reference_cache, "_computed")
def _(plain: Any, *inputs: Any) -> Any:
    """DPO's reference pass comes before the steps, and each is charged its share."""
    started, values = now(), plain(*inputs)
    found["reference_seconds"] = now() - started
    return values


@wrap(ExperienceMaker, "collect")
def _(plain: Any, maker: ExperienceMaker, *inputs: Any, **options: Any) -> Any:
    """The warm-up learns from the peer's answers, so that the two sides' figures can be compared."""
    generate = maker.rollout.generate

    def replayed(*request: Any) -> list[Completion]:
        generate(*request)
        return [Completion(torch.tensor(answer), None) for answer in job["first_answers"]]

    maker.rollout.generate = replayed if job["first_answers"] and not meter.steps else generate
    found["episodes"] = plain(maker, *inputs, **options)
    del maker.rollout.generate
    return found["episodes"]


@wrap(Loop, "run")
def _(plain: Any, loop: Loop, total: int, upcoming: Any, train: Any, *rest: Any) -> Any:
    def metered(step: int, rows: list[int]) -> Any:
        meter.start()
        metrics = train(step, rows)
        meter.stop(check=metrics, answers=[episode.answer.tolist() for episode in found.get("episodes", ())])
        last = meter.steps[-1]
        if "episodes" in found:
            log_prob = fmean(float(each.reference_log_probs.sum()) for each in found["episodes"])
            last["check"] = metrics | {"log_prob": log_prob}
        if "flops" in job:
            last["seconds"] += found.get("reference_seconds", 0) * job["flops"][step - 1] / sum(job["flops"])
            last["peers_tokens"] = needed_tokens(job["work"], job["steps"][step - 1])
            last["flops"] = job["flops"][step - 1]
            last["matmul_rate"] = matmul_rate(job["model"], DTYPES[job["dtype"]])  # now, as a machine's speed drifts
        meter.finish_if_done()
        return metrics

    return plain(loop, total, upcoming, metered, *rest)


def generate() -> None:
    set_up_training(zero_stage=0)  # as in PPO
    source = ModelSource(job["model"], "--model")
    model = source.language_model(DTYPES[job["dtype"]], DEVICE, job["prompt_tokens"] + job["new_tokens"])
    stops = [source.tokenizer.eos_token_id]
    decoder = Decoder(model)

    def decode(prompts: list[list[int]], new_tokens: int, greedy: bool) -> list[list[int]]:
        requests = [Request(torch.tensor(ids), (len(meter.steps), place)) for place, ids in enumerate(prompts)]
        decoder.set_weights(model)
        completions = decoder.generate(requests, Sampling(new_tokens, stops, 0 if greedy else 1), len(requests))
        return [completion.tokens.tolist() for completion in completions]

    time_generation(meter, decode, stops[0])


def train() -> None:
    work, size = job["work"], len(job["steps"][0])
    flags = {name: job[name] for name in ("data_path", "dtype", "seed")}
    flags |= {"max_steps": len(job["steps"]), "lr_scheduler_type": "constant", "eval_fraction": 0}
    flags |= {"output_dir": meter.folder / "ours", "data_split": PIPELINE_SPLIT}  # the peers' rows are from this split
    if work in ("ppo", "grpo"):
        flags |= {"actor_model_name_or_path": job["model"], "actor_learning_rate": job["learning_rate"]}
        flags |= {"per_device_generation_batch_size": size, "per_device_training_batch_size": size}
        flags |= {"max_prompt_seq_len": job["prompt_tokens"], "max_answer_seq_len": job["new_tokens"]}
        flags |= {"kl_coef": job["kl_coef"]}
    else:
        flags |= {"model_name_or_path": job["model"], "learning_rate": job["learning_rate"]}
        flags |= {"per_device_train_batch_size": size, "max_seq_len": job["row_tokens"]}
    if work == "reward":
        flags |= {"reward_loss": "pairwise"}  # the peer's
    if work == "dpo":
        flags |= {"data_output_path": meter.folder / "cache"}  # or the reference pass would be a cache hit
    if work == "ppo":
        flags |= {"critic_model_name_or_path": job["reward_model"], "critic_learning_rate": job["learning_rate"]}
    if work == "grpo":
        function = f"{Path(__file__).with_name('reward_function.py')}:distinct_words"
        flags |= {"advantage": "grpo", "samples_per_prompt": job["samples"], "reward_function": function}
    words = [str(part) for name, value in flags.items() for part in (f"--{name}", value)]
    sys.exit(d3rlhf(["ppo" if work == "grpo" else work, *words]))


generate() if job["work"] == "generation" else train()
