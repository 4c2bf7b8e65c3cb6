from pathlib import Path

import pytest
import tiny
import torch

from data_utils.batching import shared_prefix_length
from training.stages.dpo import DPOObjective
from training.stages.language_loss import SFTObjective
from training.stages.reward import RewardObjective

IDS = tiny.random_ids(20, 0)
PAIR = {"chosen": IDS, "rejected": torch.cat([IDS[:12], tiny.random_ids(5, 1)]), "reference": torch.zeros(2)}


@pytest.mark.parametrize("layout", ["llama", "gpt2"])
@pytest.mark.parametrize("work", ["sft", "reward", "dpo"])
def test_the_flops_that_count_as_needed_are_no_more_than_those_that_run(layout, work, model_folder, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks/speed")
    from arithmetic import needed_flops

    folder, shared = model_folder(layout, classifier=work == "reward"), shared_prefix_length([IDS, PAIR["rejected"]])
    model = tiny.load_scalar_model(folder) if work == "reward" else tiny.load_language_model(folder)
    row = {"input_ids": IDS, "labels": IDS.where(torch.arange(20) > 11, -100)} if work == "sft" else PAIR
    given = row if work == "sft" else {f"{side}_ids": PAIR[side] for side in ("chosen", "rejected")}
    if work == "dpo":
        given = {name: ids[shared:] for name, ids in given.items()} | {"prompt_ids": IDS[:shared]}
    objective = {"sft": SFTObjective(), "reward": RewardObjective(), "dpo": DPOObjective(0.1, 99)}[work]
    with tiny.counting_flops() as counter, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        objective.sums(model, [row])["loss"].backward()
        if work == "dpo":
            objective.log_probs(model, [row])
    needed = needed_flops(folder, work, [{name: ids.tolist() for name, ids in given.items()}])
    # Attention computes the masked half too, and the last block has queries for every position.
    assert 0.7 < needed / counter.get_total_flops() < 1
