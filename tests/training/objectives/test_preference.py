import math

import pytest
import tiny
import torch
import transformers

from training.models.heads import HeadOutput
from training.objectives.preference import DPOObjective


def pair(chosen, rejected):
    return {"chosen": torch.tensor(chosen), "rejected": torch.tensor(rejected)}


def test_the_loss_has_its_worked_value():
    # Chosen gains 1 over the reference and rejected loses 3, so the margin is 0.5 x 4.
    row = pair([1, 2, 3, 9], [1, 2, 4, 5, 9]) | {"reference": torch.tensor([-4.0, -3.0])}
    per_token = torch.tensor([-1.0, -2.0, -1.0, -2.0, -3.0])
    sums = DPOObjective(0.5, 99).sums(lambda *_: HeadOutput.of(per_token, per_token, None), [row])
    expected = {"loss": math.log1p(math.exp(-2)), "margin": 2, "chosen_reward": 0.5, "rejected_reward": -1.5}
    assert {name: float(value) for name, value in sums.items()} == pytest.approx(expected | {"accuracy": 1})


@pytest.mark.parametrize("layout", ["llama", "bloom"])
def test_log_probs_are_the_plain_models_and_a_cut_answers_stop_is_not_learnt(layout, model_folder):
    plain = transformers.AutoModelForCausalLM.from_pretrained(model_folder(layout))
    rows = [pair([7, 8, 9, 10, 2], [7, 8, 11, 12, 13, 2]), pair([7, 9, 2], [7, 9, 9, 2])]

    def log_prob(ids, start, end):
        return plain(ids[None]).logits[0].log_softmax(-1)[torch.arange(start, end) - 1, ids[start:end]].sum().item()

    found = DPOObjective(0.1, max_length=6).log_probs(tiny.load_language_model(model_folder(layout)), rows)
    spans = zip([ids for row in rows for ids in row.values()], (5, 5, 3, 4), strict=True)
    assert found.flatten().tolist() == pytest.approx([log_prob(ids, 2, end) for ids, end in spans], abs=1e-4)
