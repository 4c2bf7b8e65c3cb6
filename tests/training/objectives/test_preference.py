import math

import pytest
import tiny
import torch
import transformers
from plain_preferences import kto_loss, pair_loss, token_log_probs

from training.algorithms.preferences import KTOWeights, PreferenceInputs, orpo_loss
from training.algorithms.tables import PREFERENCE_LOSSES
from training.models import heads
from training.models.heads import HeadOutput
from training.objectives.preference import DPOObjective, KTOObjective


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


@pytest.fixture
def models(model_folder):
    """Ours and a plain one with the same weights, and a plain reference with others."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    reference = load(model_folder("llama"))
    reference.lm_head.weight.data *= 2
    return tiny.load_language_model(model_folder("llama")), load(model_folder("llama")), reference


def assert_same_loss_and_gradient(objective, rows, size, models, expected):
    ours, plain, _ = models
    parts = [objective.sums(ours, rows[at : at + size])["loss"] for at in range(0, len(rows), size)]
    found = sum(parts) / len(rows)
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    gradients = [
        torch.autograd.grad(loss, list(each.parameters())) for loss, each in ((found, ours), (expected, plain))
    ]
    flat, wanted = (torch.cat([each.flatten() for each in parts]) for parts in gradients)
    assert (flat - wanted).norm() < 1e-4 * wanted.norm()


@pytest.mark.parametrize(("logits_per_chunk", "size"), [(2**24, 3), (1, 3), (1000, 2), (2000, 1)])
@pytest.mark.parametrize("name", PREFERENCE_LOSSES)
def test_a_loss_and_its_gradient_are_its_papers(name, logits_per_chunk, size, models, monkeypatch):
    monkeypatch.setattr(heads, "LOGITS_PER_CHUNK", logits_per_chunk)
    _, plain, reference = models
    objective = DPOObjective(0.3, 99, name, gamma=0.7)
    rows = []
    expected = 0
    # The answers start alike, and in the last pair one is the other's start.
    for seed, (common, *own) in enumerate([(0, 3, 8), (4, 6, 1), (2, 0, 5)]):
        prompt = tiny.random_ids(3 + seed, seed)
        start = tiny.random_ids(common, 10 + seed)
        answers = [torch.cat([start, tiny.random_ids(length, 20 + length), torch.tensor([2])]) for length in own]
        row = pair(*(prompt.tolist() + answer.tolist() for answer in answers)) | {"prompt_length": len(prompt)}
        before = [token_log_probs(reference, ids[:at], ids[at:]).sum().item() for ids, at, _ in objective.scored(row)]
        rows.append(row | {"reference": torch.tensor(before)})
        expected += pair_loss(name, plain, reference, prompt, answers, 0.3, 0.7) / 3
    assert_same_loss_and_gradient(objective, rows, size, models, expected)


@pytest.mark.parametrize(("logits_per_chunk", "size"), [(2**24, 4), (1, 3), (1000, 1)])
def test_ktos_loss_and_gradient_are_its_papers(logits_per_chunk, size, models, monkeypatch):
    monkeypatch.setattr(heads, "LOGITS_PER_CHUNK", logits_per_chunk)
    _, plain, reference = models
    rows = []
    for seed, label in enumerate([True, False, False, True]):
        row = {"prompt": tiny.random_ids(6 - seed, seed), "answer": tiny.random_ids(1 + 3 * seed, 10 + seed)}
        rows.append(row | {"label": label, "reference": torch.tensor([token_log_probs(reference, **row).sum().item()])})
    expected, z0 = kto_loss(plain, reference, rows, 0.3, (1.5, 0.8))
    assert z0 > 1
    assert_same_loss_and_gradient(KTOObjective(0.3, KTOWeights(1.5, 0.8), z0), rows, size, models, expected)


def test_orpo_stays_finite_on_answers_that_are_certain():
    log_probs = torch.tensor([[0.0, -3.0], [-3.0, 0.0], [0.0, 0.0], [-900.0, -1e-30]], requires_grad=True)
    loss = orpo_loss(PreferenceInputs(log_probs, None, torch.ones(4, 2), 0.1)).sum()
    assert loss.isfinite()
    assert torch.autograd.grad(loss, log_probs)[0].isfinite().all()
