"""How often each estimate of S has the sign of the exact look-ahead, weighted by the size of the exact S.

The oracle runs in float64 through the model's plain forward pass. The estimates run as the stages run them.
"""

import argparse
import statistics
import tempfile
import time
from itertools import islice
from typing import Any

import numpy as np
import torch
import transformers
from d3_data import BATCH, SMALL_MODEL, add_data_flags, blend
from torch.nn.functional import cross_entropy

from d3 import D3Config, D3Scheduler
from data_utils.batching import epoch_batches
from data_utils.phases.phase_dataset import IGNORED_LABEL
from data_utils.phases.splits import Phase, SplitPlan
from training import SFTConfig, run_sft
from training.models.loading import ModelSource
from training.objectives.language import SFTObjective
from training.trainer.data.phase_data import load_phase, open_corpus, phase_request
from training.trainer.ordering.batches import last_blocks

WARM_UP_STEPS, LEARNING_RATE = 30, 4e-5
# By name: the settings, and whether only the last blocks are probed.
ESTIMATES: dict[str, tuple[dict[str, Any], bool]] = {
    "hutchinson (d3_paper)": ({"estimator": "hutchinson"}, False),
    "fisher": ({"estimator": "fisher"}, False),
    "layer_fisher": ({"estimator": "layer_fisher"}, False),
    "layer_fisher, last blocks (balanced)": ({"estimator": "layer_fisher"}, True),
    "directional": ({"estimator": "directional"}, False),
    "first_order": ({"estimator": "first_order"}, False),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_flags(parser)
    parser.add_argument("--windows", type=int, default=6)
    parser.add_argument("--window", type=int, default=8)
    parser.add_argument("--gamma", type=float, default=1e-7)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        own = {"model_name_or_path": SMALL_MODEL, "output_dir": folder, "seed": arguments.seed, "max_eval_rows": 1}
        schedule = {"max_steps": WARM_UP_STEPS, "learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant"}
        config = SFTConfig(**blend(arguments) | own | schedule)
        run_sft(config)
        source = ModelSource(folder, "--output_dir")
        model = source.language_model(torch.float32, torch.device("cpu"), config.max_seq_len)
        exact = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
    corpus = open_corpus(config, Phase.SFT)
    request = phase_request(config, Phase.SFT, SplitPlan(config.data_split), config.max_seq_len)
    rows = load_phase(corpus, request, source.chat_format()).train
    unseen = epoch_batches(len(rows), BATCH["per_device_train_batch_size"], arguments.seed, 0)[WARM_UP_STEPS:]
    batches = ([rows[index] for index in batch] for batch in unseen)

    agreements: dict[str, list[float]] = {name: [] for name in ["oracle", *ESTIMATES]}
    seconds, gradient_seconds = dict.fromkeys(agreements, 0.0), 0.0
    scaling: list[float] = []
    for number in range(arguments.windows):
        window = list(islice(batches, arguments.window))
        solved = {"oracle": oracle(exact, window, arguments.gamma)}
        truth = solved["oracle"].advantage
        scaling.append(np.abs(oracle(exact, window, 2 * arguments.gamma).advantage).sum() / np.abs(truth).sum())
        if not 3.6 < scaling[-1] < 4.4:
            raise SystemExit(f"At twice the step, S is {scaling[-1]:.2f} times as large, not 4. Change --gamma.")
        for name, (settings, partial) in ESTIMATES.items():
            solved[name] = estimate(model, window, D3Config(**settings, seed=number), partial)
        for name, result in solved.items():
            credit = (np.sign(result.advantage) * np.sign(truth) + 1) / 2  # no opinion counts half
            agreements[name].append(float(np.average(credit, weights=np.abs(truth))))
            seconds[name] += result.seconds
        gradient_seconds += plain_gradients(model, window)
    print(f"At twice the step, the oracle's S is {min(scaling):.2f} to {max(scaling):.2f} times as large.")
    print("| Estimate | Sign agreement | Standard error | Cost, in gradients a batch |\n|---|---|---|---|")
    for name, values in agreements.items():
        error = statistics.stdev(values) / len(values) ** 0.5
        print(f"| {name} | {statistics.fmean(values):.2f} | {error:.2f} | {seconds[name] / gradient_seconds:.1f} |")


def oracle(model: Any, window: list[Any], gamma: float) -> Any:
    def loss(rows: list[Any]) -> Any:
        hidden = torch.cat([model.base_model(row["input_ids"][None]).last_hidden_state[0, :-1] for row in rows])
        targets = torch.cat([row["labels"][1:] for row in rows])
        wanted = targets != IGNORED_LABEL
        return cross_entropy(model.get_output_embeddings()(hidden[wanted]), targets[wanted])

    return D3Scheduler(model, loss, D3Config(estimator="oracle", gamma=gamma)).solve(window)


def estimate(model: Any, window: list[Any], config: D3Config, partial: bool) -> Any:
    def loss(rows: list[Any]) -> Any:
        for part in [[row] for row in rows] if config.estimator == "fisher" else [rows]:
            yield objective.sums(model, part)["loss"], sum(map(objective.count, part))

    objective = SFTObjective()
    model.requires_grad_(not partial)
    for parameter in last_blocks(model):
        parameter.requires_grad_(True)
    return D3Scheduler(model, loss, config).solve(window)


def plain_gradients(model: Any, window: list[Any]) -> float:
    started = time.perf_counter()
    for rows in window:
        torch.autograd.grad(SFTObjective().sums(model.requires_grad_(True), rows)["loss"], list(model.parameters()))
    return time.perf_counter() - started


if __name__ == "__main__":
    main()
