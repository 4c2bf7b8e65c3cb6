from pathlib import Path

import pytest
import tiny
import torch

from data_utils.batching import shared_prefix_length
from training.objectives.language import SFTObjective
from training.objectives.preference import DPOObjective, RewardObjective

IDS = tiny.random_ids(20, 0)
PAIR = {"chosen": IDS, "rejected": torch.cat([IDS[:12], tiny.random_ids(5, 1)]), "reference": torch.zeros(2)}


@pytest.fixture(autouse=True)
def benchmark_modules(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks/speed")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["llama", "gpt2"])
@pytest.mark.parametrize("work", ["sft", "reward", "dpo"])
def test_the_flops_that_count_as_needed_are_no_more_than_those_that_run(layout, work, model_folder):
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


def steps(*values):
    return {"steps": [{"check": {"loss": value}, "answers": [[value]]} for value in values]}


@pytest.mark.parametrize(
    ("job", "agreeing", "differing"),
    [
        ({"work": "sft", "flops": []}, (2.0005, 3), (2, 3.1)),
        ({"work": "grpo"}, (2, 9), (2.1, 3)),  # after the first step, each side samples its own answers
        ({"work": "generation"}, (2, 9), (4, 3)),
    ],
)
def test_sides_that_compute_different_things_get_no_ratio(job, agreeing, differing):
    from compare import _check

    _check(job | {"dtype": "fp32"}, steps(2, 3), steps(*agreeing))
    with pytest.raises(SystemExit, match=r"the peer's|not do the same work"):
        _check(job | {"dtype": "fp32"}, steps(2, 3), steps(*differing))
