import pytest
import tiny
import torch
from torch.testing import assert_close

from training.models.fast import few_rows
from training.models.fast.in_place import accumulate_in_place
from training.models.heads import LogProbHead
from training.rollout.decoder import Decoder
from training.rollout.protocol import Request, Sampling


@pytest.mark.parametrize("rows", [(3,), (4,), (1, 17), (2, 28), (57,)])
@pytest.mark.parametrize("has_bias", [True, False])
def test_the_product_is_that_of_a_linear_layer(rows, has_bias):
    layer, hidden = torch.nn.Linear(24, 10, has_bias), torch.randn(*rows, 24)
    output = few_rows.linear(hidden, layer.weight, layer.bias)
    assert_close(output, layer(hidden))
    assert output.is_contiguous()  # the blocks take views of it


@pytest.mark.slow
@pytest.mark.parametrize("layout", tiny.PACKED_LAYOUTS)
def test_twenty_answers_at_once_are_those_decoded_one_by_one(layout, model_folder):
    model, sampling = tiny.load_language_model(model_folder(layout)), Sampling(12, range(0, 400, 8))
    requests = [Request(tiny.random_ids(1 + row % 3, row), (7, row)) for row in range(20)]
    together, alone = (Decoder(model).generate(requests, sampling, slots) for slots in (20, 1))
    for one, other in zip(together, alone, strict=True):
        assert one.tokens.tolist() == other.tokens.tolist()
        assert_close(one.log_probs, other.log_probs, atol=1e-5, rtol=0)


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="the order is changed only for MKL")
def test_the_decoder_takes_no_product_of_twenty_rows_in_the_usual_order(model_folder, monkeypatch):
    model, usual, linear = tiny.load_language_model(model_folder("llama")), [], torch.nn.functional.linear
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *inputs: usual.append(inputs) or linear(*inputs))
    requests = [Request(tiny.random_ids(1, row), (7, row)) for row in range(20)]
    Decoder(model).generate(requests, Sampling(3, []), 20)
    assert not usual
    Decoder(model).generate(requests, Sampling(3, []), 1)
    assert usual


def test_the_layers_get_their_training_passes_back(model_folder):
    model = tiny.load_language_model(model_folder("llama"))
    accumulate_in_place(model)
    before = [module.forward for module in model.modules()]
    with few_rows.with_few_rows(model):
        is_changed = [module.forward for module in model.modules()] != before
    assert is_changed == torch.backends.mkl.is_available()
    assert [module.forward for module in model.modules()] == before


@pytest.mark.parametrize("rows", [1, 7, 40])
@pytest.mark.parametrize("vocabulary", [30, 192, 301])
def test_the_decoders_logits_are_the_layers_own(rows, vocabulary):
    linear, hidden = torch.nn.Linear(8, vocabulary), torch.randn(rows, 8)
    with few_rows.with_few_rows(head := LogProbHead(linear)):
        assert_close(head.logits(hidden), linear(hidden))
