"""In half precision only the body rounds: logits, log-probs, scores and the sums of gradients are fp32."""

import pytest
import tiny
import torch
import transformers
from torch.testing import assert_close

from data_utils.batching import pack, predicting
from data_utils.examples.conversation import Turn
from training.models import heads
from training.models.fast.in_place import accumulate_in_place
from training.models.kernels import products
from training.models.loading import ModelSource
from training.rewards.classifier import TextRewardModel
from training.rewards.sample import Sample
from training.rollout.decoder import Decoder
from training.rollout.protocol import Request, Sampling

ROWS = [tiny.random_ids(length, length) for length in (9, 30, 17)]
BATCH = pack([[predicting(ids, torch.arange(1, len(ids)))] for ids in ROWS])
TARGETS = torch.cat([ids[1:] for ids in ROWS])


@pytest.fixture
def large_logits(model_folder):
    """All are near -100, as GPT-2's are."""
    model = tiny.load_language_model(model_folder("gpt2"), torch.bfloat16)
    model.body.ln_f.weight.data[0] = 0
    model.body.ln_f.bias.data[0] = -100
    model.head.weight.data[:, 0] = 1
    return model


def outputs_of(module):
    seen = []
    module.register_forward_hook(lambda _, __, output: seen.append(output))
    return seen


def exact_log_probs(model, hidden, targets):
    return (hidden.double() @ model.head.weight.double().T).log_softmax(1).gather(1, targets[:, None])[:, 0].float()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("has_amx", [False, True])
@pytest.mark.parametrize("rows", [1, 40])
def test_a_product_is_not_rounded(dtype, has_amx, rows, monkeypatch):
    monkeypatch.setattr(products, "_BLOCK", 1)
    monkeypatch.setattr(products, "_has_amx", lambda: has_amx)
    torch.manual_seed(0)
    left, right = torch.randn(rows, 64).to(dtype), torch.randn(600, 64).to(dtype).T
    assert_close(products.fp32_product(left, right), left.float() @ right.float(), rtol=2**-15, atol=1e-5)


@pytest.mark.parametrize("path", ["packed", "padded", "the model's own head"])
def test_log_probs_are_those_of_an_fp32_head(path, large_logits):
    model, seen = large_logits, outputs_of(large_logits.body.ln_f)
    model.packed = path == "packed"
    model.has_usual_head = path != "the model's own head"
    if not model.packed:
        model.set_attention("sdpa")
    hidden = model.wanted_hidden(BATCH)
    found, expected = model(BATCH, TARGETS).log_probs, exact_log_probs(model, hidden, TARGETS)
    assert torch.equal(*seen)
    assert_close(found, expected, rtol=0, atol=1e-3)
    gradients = [torch.autograd.grad(each.sum(), model.head.weight)[0].float() for each in (found, expected)]
    assert (gradients[0] - gradients[1]).norm() < 0.01 * gradients[1].norm()


@pytest.mark.parametrize("packed", [True, False])
def test_sampled_tokens_have_the_log_probs_of_an_fp32_head(packed, large_logits):
    model, seen = large_logits, outputs_of(large_logits.body.ln_f)
    model.packed = packed
    (completion,) = Decoder(model).generate([Request(ROWS[0], (0, 0))], Sampling(6, []), 1)
    hidden = torch.stack([each[0, -1] for each in seen[-6:]])
    assert_close(completion.log_probs, exact_log_probs(model, hidden, completion.tokens), rtol=0, atol=1e-3)


@pytest.mark.parametrize("layout", ["llama", "gpt2", "bloom"])
@pytest.mark.parametrize("chunk", [7, 30, 99], ids=["computed again", "kept", "one chunk"])
def test_log_probs_are_the_same_to_the_bit_with_and_without_gradients(layout, chunk, model_folder, monkeypatch):
    monkeypatch.setattr(heads, "rows_per_chunk", lambda _: chunk)
    model = tiny.load_language_model(model_folder(layout), torch.bfloat16)
    with torch.no_grad():
        expected = model(BATCH, TARGETS, 0.7).log_probs
    accumulate_in_place(model)
    lengths = [len(ids) - 1 for ids in ROWS]
    for loss in (None, heads.SequenceLoss(torch.sum, lengths), heads.SequenceLoss(torch.sum, lengths, per_token=True)):
        assert torch.equal(model(BATCH, TARGETS, 0.7, loss is not None, loss).log_probs, expected)


@pytest.mark.parametrize("layout", ["qwen2", "gpt2"])
@pytest.mark.parametrize("chunk", [7, 99], ids=["loss fused", "logits kept"])
def test_gradients_are_summed_in_fp32(layout, chunk, model_folder, monkeypatch):
    monkeypatch.setattr(heads, "rows_per_chunk", lambda _: chunk)
    models = [tiny.load_language_model(model_folder(layout), dtype) for dtype in (torch.bfloat16, torch.float32)]
    for model in models:
        accumulate_in_place(model)
    for parameter in models[0].parameters():
        parameter.grad += 1024  # here bf16 has steps of 8
    accumulate_in_place(models[0])
    for model in models:
        model(BATCH, TARGETS, loss=heads.SequenceLoss(torch.sum, [len(TARGETS)], per_token=True)).loss.backward()
    found, expected = (torch.cat([each.grad.flatten() for each in model.parameters()]) for model in models)
    assert (found - 1024 - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("layout", ["gpt2", "roberta"])
def test_a_foreign_reward_model_scores_in_fp32(layout, model_folder, tmp_path):
    folder = model_folder(layout, classifier=True)
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.bfloat16)
    head = plain.score if layout == "gpt2" else plain.classifier
    list(head.modules())[-1].weight.data *= 200
    plain.save_pretrained(tmp_path / "scorer")
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path / "scorer")
    scorer = TextRewardModel(ModelSource(str(tmp_path / "scorer"), "--reward_model"))
    scorer.load(torch.bfloat16, torch.device("cpu"), 1)
    seen = outputs_of(scorer._model.base_model)
    (score,) = scorer([Sample((Turn("user", "red cat"),), "good dog")])
    assert seen[0][0].dtype == torch.bfloat16
    assert score == pytest.approx(head.float()(seen[0][0].float()).flatten()[-1].item(), abs=1e-4)
