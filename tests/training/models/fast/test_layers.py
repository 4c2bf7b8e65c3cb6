"""The faster layers, and gradients that are added in place."""

import logging

import pytest
import tiny
import torch
import transformers
from torch.testing import assert_close

from data_utils.batching import last_token, pack, predicting
from training.models.blocks import blocks_of, recompute_in_backward
from training.models.fast import layers
from training.models.fast.in_place import accumulate_in_place

LAYOUTS = [*tiny.PACKED_LAYOUTS, "qwen3", "mistral", "llama_gelu", "neox"]
ROWS = [tiny.random_ids(length, length) for length in (9, 30, 17)]


def loss_on_last_three(model):
    batch = pack([[predicting(ids, torch.arange(len(ids) - 3, len(ids)))] for ids in ROWS])
    return -model(batch, torch.cat([ids[-3:] for ids in ROWS]))[0].mean()


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_two_passes_give_twice_the_plain_gradient_without_a_new_tensor(layout, checkpointed, model_folder):
    model = tiny.load_language_model(model_folder(layout))
    plain = transformers.AutoModelForCausalLM.from_pretrained(model_folder(layout))
    for each in (model.transformer, plain):  # fresh norms and biases are all 1 or 0, which would hide them
        generator = torch.Generator().manual_seed(0)
        for vector in (parameter for parameter in each.parameters() if parameter.dim() == 1):
            vector.data += 0.2 * torch.randn(len(vector), generator=generator)
        each.get_input_embeddings().padding_idx = int(ROWS[0][0])
    assert model.has_fast_layers
    if checkpointed:
        recompute_in_backward(model.transformer)
    accumulate_in_place(model)
    loss_on_last_three(model).backward()
    handed_over = []
    for matrix in (
        *(each for each in blocks_of(model.transformer)[0].parameters() if each.dim() == 2),
        model.head.weight,
    ):
        matrix.register_hook(handed_over.append)
    loss = loss_on_last_three(model)
    loss.backward()
    assert set(handed_over) == {None}

    logits = torch.cat([plain(ids[None]).logits[0, -4:-1] for ids in ROWS])
    expected = torch.nn.functional.cross_entropy(logits, torch.cat([ids[-3:] for ids in ROWS]))
    (2 * expected).backward()
    assert_close(loss, expected, atol=1e-5, rtol=0)
    assert_close(gradients(model.transformer), gradients(plain), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("layout", "widest"), [("llama", "up_proj"), ("gpt2", "c_fc")])
def test_the_last_block_computes_only_the_wanted_positions(layout, widest, model_folder):
    model, seen = tiny.load_scalar_model(model_folder(layout, classifier=True)), []
    for block in blocks_of(model.transformer):
        getattr(block.mlp, widest).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    model(pack([[last_token(ids)] for ids in ROWS]))
    assert seen == [sum(map(len, ROWS)), len(ROWS)]


@pytest.mark.parametrize(
    ("wrong", "reason"), [(lambda gate, up: gate * up, "their outputs differ"), (None, "they fail")]
)
def test_a_model_that_the_fast_layers_do_not_fit_keeps_its_own_layers(wrong, reason, model_folder, monkeypatch, caplog):
    expected = loss_on_last_three(tiny.load_language_model(model_folder("llama")))
    monkeypatch.setattr(layers, "gated", wrong)
    with caplog.at_level(logging.INFO, "training"):
        model = tiny.load_language_model(model_folder("llama"))
    assert (model.packed, model.has_fast_layers) == (True, False)
    assert f"runs without our faster layers: {reason}" in caplog.text
    assert_close(loss_on_last_three(model), expected)


def test_no_kernels_of_the_hub_take_their_place_in_training_mode(model_folder):
    model = tiny.load_language_model(model_folder("llama")).train().eval()
    assert not model.transformer.use_kernels
    assert model.transformer.model.norm.forward.func is layers._norm
