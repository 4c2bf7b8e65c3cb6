"""How far SFT's gradient in bf16 is from that in float64, on our packed path and in plain Transformers."""

import argparse
from collections.abc import Sequence

import datasets
import torch
import transformers
from torch.nn.functional import cosine_similarity, cross_entropy

from data_utils.batching import TokenRow, pack
from training.models.loading import ModelSource

MODELS = [f"EleutherAI/pythia-{size}" for size in ("14m", "70m", "160m")]
MODELS += ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"]
ROWS, TOKENS = 4, 96

Gradient = Sequence[torch.Tensor]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="JSON Lines with the column text")
    parser.add_argument("--models", nargs="+", default=MODELS)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rows = datasets.load_dataset("json", data_files=arguments.text, split="train", streaming=True)
    texts = [row["text"] for row in rows.take(10 * ROWS)]
    print("| Model | Side | Norm over float64's | Cosine | Of the median tensor |\n|---|---|---|---|---|")
    for name in arguments.models:
        source = ModelSource(name, "--models")
        ids = torch.tensor([ids[:TOKENS] for ids in source.tokenizer(texts)["input_ids"] if len(ids) >= TOKENS][:ROWS])
        exact = plain_gradient(name, ids, torch.float64)
        sides = {"ours": our_gradient(source, ids), "Transformers": plain_gradient(name, ids, torch.bfloat16)}
        for side, found in sides.items():
            print(f"| {name} | {side} | {' | '.join(f'{each:.2f}' for each in compared(found, exact))} |", flush=True)


def our_gradient(source: ModelSource, ids: torch.Tensor) -> Gradient:
    model = source.language_model(torch.bfloat16, torch.device("cpu"), TOKENS).requires_grad_()
    batch = pack([[TokenRow(row, torch.arange(TOKENS - 1))] for row in ids])
    (-model(batch, ids[:, 1:].flatten()).log_probs.mean()).backward()
    return [weight.grad for weight in model.parameters()]


def plain_gradient(name: str, ids: torch.Tensor, dtype: torch.dtype) -> Gradient:
    """With logits in float64. Ours are in fp32, and the comparison is not about those."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    hidden = model.base_model(ids).last_hidden_state[:, :-1]
    logits = hidden.double() @ model.get_output_embeddings().weight.double().T
    cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()).backward()
    return [weight.grad for weight in model.parameters()]


def compared(found: Gradient, exact: Gradient) -> list[torch.Tensor]:
    pairs = [(one.flatten().double(), other.flatten()) for one, other in zip(found, exact, strict=True)]
    whole, whole_exact = map(torch.cat, zip(*pairs, strict=True))
    by_tensor = torch.stack([cosine_similarity(*pair, dim=0) for pair in pairs])
    return [whole.norm() / whole_exact.norm(), cosine_similarity(whole, whole_exact, dim=0), by_tensor.median()]


if __name__ == "__main__":
    main()
