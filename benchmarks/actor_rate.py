"""How far one update at the actor's default rate moves each model, as the KL per token on answers that it did not see.

Adam's first update is the gradient's sign times the rate, whatever the reward. So the advantages here are made up.
"""

import argparse

import datasets
import torch
import transformers

from training import PPOConfig
from training.models.loading import ModelSource
from training.trainer.default_rates import with_default_rate

MODELS = [f"EleutherAI/pythia-{size}" for size in ("14m", "70m", "160m")]
MODELS += ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"]
ROWS, PROMPT_TOKENS, ANSWER_TOKENS = 16, 16, 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="JSON Lines with the column prompt")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--rate", type=float, help="in place of each model's default")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rows = datasets.load_dataset("json", data_files=arguments.data, split="train", streaming=True)
    prompts = list(dict.fromkeys(row["prompt"] for row in rows.take(10 * ROWS)))
    print("| Model | Width | Rate | KL per token |\n|---|---|---|---|")
    for name in arguments.models:
        source = ModelSource(name, "--models")
        config = PPOConfig(actor_learning_rate=arguments.rate)
        rate = with_default_rate(config, "actor_learning_rate", source).actor_learning_rate
        ends = [ids[-PROMPT_TOKENS:] for ids in source.tokenizer(prompts)["input_ids"] if len(ids) >= PROMPT_TOKENS]
        kl = kl_after_one_update(name, torch.tensor(ends[:ROWS]), rate)
        print(f"| {name} | {source.width} | {rate:.0e} | {kl:.4f} |", flush=True)


def kl_after_one_update(name: str, prompts: torch.Tensor, rate: float) -> float:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    lengths = {"min_new_tokens": ANSWER_TOKENS, "max_new_tokens": ANSWER_TOKENS}
    sampled = model.generate(prompts, attention_mask=torch.ones_like(prompts), do_sample=True, top_k=0, **lengths)
    trained, unseen = sampled.chunk(2)

    def log_probs(ids: torch.Tensor) -> torch.Tensor:
        return model(ids).logits[:, PROMPT_TOKENS - 1 : -1].log_softmax(-1)

    before = log_probs(unseen).detach()
    advantages = (-1.0) ** torch.arange(len(trained))[:, None, None]
    (advantages * log_probs(trained).gather(2, trained[:, PROMPT_TOKENS:, None])).mean().backward()
    torch.optim.Adam(model.parameters(), rate).step()
    after = log_probs(unseen).detach()
    return float((after.exp() * (after - before)).sum(-1).mean())


if __name__ == "__main__":
    main()
