"""Routers of less usual builds. trainer/test_router_loss.py trains with the usual ones."""

import pytest
import torch
import transformers

from training.models.router import Routers, Routes

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.5}
HEADS = {"num_attention_heads": 2}
DBRX = {"d_model": 16, "n_heads": 2, "n_layers": 2, "vocab_size": 32, "initializer_range": 0.5}
DBRX["attn_config"] = {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0}
DBRX["ffn_config"] = {"ffn_hidden_size": 16, "moe_num_experts": 4, "moe_top_k": 2, "moe_loss_weight": 0.3}
CASES = {
    "jetmoe": (SIZES | {"kv_channels": 8, "aux_loss_coef": 0.3}, 0.3),  # its attention has experts too
    "dbrx": (DBRX, 0.3),  # its router returns only logits
    "ernie4_5_moe": (SIZES | HEADS | {"moe_intermediate_size": 8, "router_aux_loss_coef": 0.3}, 0.3),  # a bias chooses
    "llama4_text": (SIZES | HEADS | {"head_dim": 8, "intermediate_size_mlp": 8, "router_aux_loss_coef": 0.3}, None),
}


@pytest.mark.parametrize("family", CASES)
def test_the_loss_and_its_coefficient_are_those_that_transformers_uses(family):
    sizes, coefficient = CASES[family]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes)).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith(("gate.weight", "e_score_correction_bias")):
            tensor.normal_()
    mask = torch.tensor([[1] * 9, [1] * 4 + [0] * 5])
    routers = Routers.of(model)
    with routers.recording():
        output = model(input_ids=torch.randint(32, mask.shape), attention_mask=mask, output_router_logits=True)
    routes = Routes(*routers.take_routes().detach())
    assert routers.coefficient == coefficient
    assert routes.load.sum(dim=1).tolist() == [2 * 13] * len(output.router_logits)
    assert routes.load.equal(routes.likeliest) == (family != "ernie4_5_moe")
    if coefficient:
        assert routes.balancing_loss(routes).item() == pytest.approx(output.aux_loss.item(), rel=1e-5)
