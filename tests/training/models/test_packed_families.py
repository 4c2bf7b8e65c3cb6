"""Each family on the packed path and in the decoder, against plain Transformers. Rows are longer than the windows."""

import copy

import architectures
import pytest
import tiny
import torch
import transformers
from torch.testing import assert_close

from d3.probe import Probe
from data_utils.batching import Segment, pack, predicting
from training.models import agreement, attention, row_attention
from training.models.blocks import recompute_in_backward
from training.models.fast import layers
from training.models.self_check import choose_path
from training.models.wrappers import LanguageModel
from training.rollout.decoder import Decoder
from training.rollout.protocol import Request, Sampling

PROMPT = tiny.random_ids(14, 0) + 20  # past the tokens that stand for media
GROUPS = [
    [PROMPT[-2:]],
    [torch.cat([PROMPT, tiny.random_ids(length, length) + 20]) for length in (3, 66, 9)],
    [PROMPT[:5], PROMPT[:12]],
]
SEQUENCES = [ids for group in GROUPS for ids in group]
TARGETS = torch.cat([ids[len(ids) // 2 :] for ids in SEQUENCES])
REQUESTS = [Request(PROMPT.roll(row)[:length], (7, row)) for row, length in enumerate((2, 12, 1, 14, 5))]
SIZES = {"vocab_size": 400, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1, "pad_token_id": 0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LLAMA4 = {"attention_chunk_size": 6, "head_dim": 8, "moe_layers": [], "intermediate_size_mlp": 48}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}
OTHERS = {
    "phimoe": {"sliding_window": 6, "num_local_experts": 4},  # its window is only in its mask
    "llama4_text": LLAMA4 | {"attn_temperature_tuning": False},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "qwen3_next": EXPERTS
    | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16, "shared_expert_intermediate_size": 16}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
every_family = pytest.mark.parametrize("name", [*architectures.ARCHITECTURES, *OTHERS])


def of_type(model_type, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def plain_model(name):
    return of_type(name, **OTHERS[name]) if name in OTHERS else architectures.make_model(name)


def checked(plain):
    model = LanguageModel(copy.deepcopy(plain)).eval()
    choose_path(model, 256, "the model")
    return model


def our_log_probs(model, groups=GROUPS):
    batch = pack([[predicting(ids, torch.arange(len(ids) // 2, len(ids))) for ids in group] for group in groups])
    return model(batch, TARGETS).log_probs


def plain_log_probs(plain):
    logits = torch.cat([plain(ids[None], use_cache=False).logits[0, len(ids) // 2 - 1 : -1] for ids in SEQUENCES])
    return logits.log_softmax(dim=1).gather(1, TARGETS[:, None])[:, 0]


def gradients(log_probs, transformer):
    named = dict(transformer.named_parameters())
    found = torch.autograd.grad(log_probs.mean(), list(named.values()), materialize_grads=True)
    return dict(zip(named, found, strict=True))


@pytest.mark.slow
@every_family
def test_the_packed_loss_and_gradient_equal_the_plain_pass(name, monkeypatch, caplog):
    monkeypatch.setattr(row_attention, "_BLOCK", 16)
    plain = plain_model(name)
    if name == "gemma4":  # in fp32, the plain pass's own rounding is beyond the tolerance
        plain.double()
    model = checked(plain)
    assert model.packed, caplog.text
    expected = plain_log_probs(plain)
    expected_gradients = gradients(expected, plain)
    for groups, recomputes in (([[ids] for ids in SEQUENCES], False), (GROUPS, False), (GROUPS, True)):
        if recomputes:
            recompute_in_backward(model.transformer)
        log_probs = our_log_probs(model, groups)
        assert_close(log_probs, expected.float(), atol=1e-5, rtol=0)
        assert_close(gradients(log_probs, model.transformer), expected_gradients, atol=1e-5, rtol=1e-4)
    probed, _ = Probe(model.transformer, lambda _: our_log_probs(model).mean()).gradient(None)
    assert_close(probed, list(expected_gradients.values()), atol=1e-5, rtol=1e-4)


@pytest.mark.slow
@every_family
def test_the_decoder_gives_the_tokens_of_generate_and_the_log_probs_of_the_plain_pass(name):
    plain = plain_model(name)
    model = checked(plain)
    assert model.decodes_packed or model.masks_left_padding  # or answers would be decoded one at a time
    decoder = Decoder(model)
    greedy = decoder.generate(REQUESTS, Sampling(8, [], temperature=0), 3)
    sampled = decoder.generate(REQUESTS, Sampling(12, range(0, 400, 8), temperature=0.7), 3)
    plain.generation_config.eos_token_id = None
    for (prompt, *_), best, (answer, log_probs, *_) in zip(REQUESTS, greedy, sampled, strict=True):
        expected = plain.generate(prompt[None], attention_mask=torch.ones_like(prompt)[None], max_new_tokens=8)
        assert best.tokens.tolist() == expected[0, len(prompt) :].tolist()
        logits = plain(torch.cat([prompt, answer])[None]).logits[0, len(prompt) - 1 : -1]
        assert_close(log_probs, (logits / 0.7).log_softmax(1).gather(1, answer[:, None])[:, 0], atol=2e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_each_family_is_packed_in_bf16_too(name, tmp_path, caplog):
    assert tiny.load_language_model(architectures.save_model(name, tmp_path), torch.bfloat16).packed, caplog.text


def test_only_linear_attention_sees_whole_rows_and_little_padding(monkeypatch):
    monkeypatch.setattr(attention, "_MIXER_CALL_COST", 0)
    model = checked(plain_model("qwen3_5_text"))
    block = model.transformer.model.layers[0]
    shapes = []
    for layer in (block.linear_attn.out_proj, block.mlp):
        layer.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape[:2])))
    our_log_probs(model)
    assert shapes == [(1, 79), (1, 22), (1, 16), (1, 11), (1, 4), (1, 1), (1, 1 + 16 + 65 + 8 + 4 + 8)]


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("llama", {"sliding_window_size": 100}, "sliding_window_size of 100 tokens"),
        ("llama4_text", LLAMA4, "temperature"),
        ("mamba", {"state_size": 4}, "cannot be told where rows end"),
    ],
)
def test_what_a_short_trial_would_miss_keeps_a_model_padded_and_right(model_type, settings, reason, caplog):
    plain = of_type(model_type, **settings)
    model = checked(plain)
    assert not model.packed
    assert reason in caplog.text
    assert_close(our_log_probs(model), plain_log_probs(plain), atol=1e-5, rtol=0)


@pytest.mark.parametrize("seed", range(4))
def test_in_bf16_a_mixture_of_experts_is_judged_by_its_attention_and_not_by_near_ties(seed, monkeypatch):
    torch.manual_seed(seed)
    config = architectures.ARCHITECTURES["gpt_oss"].config()
    plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for block in plain.model.layers:  # every choice of an expert is a near tie
        block.mlp.router.weight.data = block.mlp.router.weight[:1] + 0.01 * block.mlp.router.weight
        block.mlp.router.bias.data.zero_()
    assert checked(plain).packed
    monkeypatch.setattr(attention, "AttentionRule", lambda scale, reach, *_: row_attention.AttentionRule(scale, reach))
    assert not checked(plain).packed


def test_a_model_that_magnifies_its_rounding_stays_packed_but_not_with_a_wrong_attention(monkeypatch):
    plain = of_type("gpt_neox", hidden_size=64, num_hidden_layers=8)
    plain.get_input_embeddings().weight.data.mul_(10).add_(32)  # the norms remove it, but each sum rounds by it
    plain = plain.bfloat16()
    right = attention.PackedAttention.__call__
    monkeypatch.setattr(attention.PackedAttention, "__call__", lambda *inputs: right(*inputs) * (1 + 2**-6))
    assert checked(plain).packed
    with monkeypatch.context() as without_noise:
        without_noise.setattr(agreement, "_NUDGES", 0)
        assert not checked(plain).packed

    def without_shared_prefixes(plan, *inputs):
        alone = attention.PackedAttention([Segment(each.length) for each in plan.segments], torch.device("cpu"))
        return right(alone, *inputs)

    monkeypatch.setattr(attention.PackedAttention, "__call__", without_shared_prefixes)
    assert not checked(plain).packed


def test_fast_layers_that_are_noisy_themselves_get_no_allowance_for_it(monkeypatch):
    plain = of_type("llama", num_hidden_layers=8).bfloat16()
    assert checked(plain).has_fast_layers
    generator = torch.Generator().manual_seed(0)
    right = layers.gated

    def noisy(*inputs):
        output = right(*inputs)
        return output * (1 + 0.1 * torch.randn(output.shape, generator=generator)).to(output.dtype)

    monkeypatch.setattr(layers, "gated", noisy)
    assert not checked(plain).has_fast_layers


@pytest.mark.parametrize(("model_type", "settings"), [("llama", {}), ("mamba", {"state_size": 4})])
def test_a_slight_cap_on_the_logits_that_no_setting_names_is_kept(model_type, settings):
    plain = of_type(model_type, **settings)
    plain.lm_head.register_forward_hook(lambda _, __, logits: 30 * torch.tanh(logits / 30))
    assert_close(our_log_probs(checked(plain)), plain_log_probs(plain), atol=1e-5, rtol=0)


def test_a_window_beyond_the_self_checks_rows_is_found_in_the_mask():
    plain = of_type("phimoe", **OTHERS["phimoe"] | {"sliding_window": 50})
    model = checked(plain)
    assert model.packed
    assert_close(our_log_probs(model), plain_log_probs(plain), atol=1e-5, rtol=0)
