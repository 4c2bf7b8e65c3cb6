"""The rollout protocol's contract for both back ends, and the Hybrid Engine's choice of a path."""

import json
from pathlib import Path
from types import SimpleNamespace

import architectures
import pytest
import tiny
import torch
import transformers
from runs import assert_identical, steps
from troubles import start

from training import PPOConfig
from training.engine import kernels
from training.engine.placement import Placement
from training.engine.runtime import load_deepspeed, start_ranks
from training.errors import UserError
from training.reporting.stopwatch import Stopwatch
from training.rollout.protocol import Request, Sampling
from training.trainer.rl.models import PPOModels

pytestmark = pytest.mark.slow

REQUESTS = [Request(tiny.random_ids(length, row), (7, row)) for row, length in enumerate((2, 12, 1, 25, 7, 7, 18))]


@pytest.fixture
def make_rollout(model_folder):
    def make(layout, hybrid):
        critic = model_folder("gpt2" if layout == "rwkv" else layout, True)
        paths = {"actor_model_name_or_path": model_folder(layout), "critic_model_name_or_path": critic}
        config = PPOConfig(**paths, enable_hybrid_engine=hybrid)
        models = PPOModels(config)
        maker, _ = models.load(config, Placement(start_ranks(), torch.float32, 256, 0, True), 1, Stopwatch())

        def answers(sampling, requests=REQUESTS):
            maker.rollout.set_weights(maker.actor.model)
            return [tokens.tolist() for tokens, *_ in maker.rollout.generate(requests, sampling, 3)]

        return maker.actor, answers

    return make


@pytest.mark.parametrize("name", ["gemma4", "qwen3_5", "gpt_oss"])
def test_the_hybrid_engine_generates_with_windows_sinks_and_linear_attention(name, tmp_path):
    folder = architectures.save_model(name, tmp_path / name)
    (tmp_path / "rewards.py").write_text("def f(prompts):\n    return [0.0] * len(prompts)")
    grpo = {"advantage": "grpo", "samples_per_prompt": 2, "reward_function": "rewards.py:f"}
    config = PPOConfig(actor_model_name_or_path=folder, enable_hybrid_engine=True, **grpo)
    maker, _ = PPOModels(config).load(config, Placement(start_ranks(), torch.float32, 256, 0, True), 1, Stopwatch())
    plain = architectures.load_plain(name, folder)
    answers = maker.rollout.generate(REQUESTS, Sampling(8, [], temperature=0), 3)
    for (prompt, *_), (answer, *_) in zip(REQUESTS, answers, strict=True):
        logits = plain(torch.cat([prompt, answer])[None]).logits[0, len(prompt) - 1 : -1]
        assert answer.tolist() == logits.argmax(dim=1).tolist()


@pytest.mark.parametrize("hybrid", [False, True], ids=["decoder", "hybrid"])
@pytest.mark.parametrize("layout", ["gpt2", "llama", "qwen2", "opt", "neox", "bloom", "mistral_window", "rwkv"])
def test_the_contract(layout, hybrid, make_rollout, model_folder):
    actor, answers = make_rollout(layout, hybrid)
    assert isinstance(actor.engine, load_deepspeed().DeepSpeedHybridEngine) == hybrid
    plain = transformers.AutoModelForCausalLM.from_pretrained(model_folder(layout))
    actor.model.transformer.generation_config.update(do_sample=True, top_k=1, repetition_penalty=3.0)

    # Greedy answers are the plain model's, in the requests' order, and follow the weights.
    rounds = []
    for _ in range(2):
        rounds.append(answers(Sampling(8, [], temperature=0)))
        stops = [rounds[-1][0][0], rounds[-1][3][5]]
        options = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": stops, "pad_token_id": 0}
        expected = [plain.generate(prompt[None], **options)[0, len(prompt) :].tolist() for prompt, *_ in REQUESTS]
        assert answers(Sampling(8, stops, temperature=0)) == expected
        assert len(set(map(len, expected))) > 1
        for parameter in actor.model.parameters():
            parameter.data.add_(torch.randn(parameter.shape, generator=torch.Generator().manual_seed(1)), alpha=0.1)
        plain.load_state_dict(actor.model.transformer.state_dict())
    assert rounds[0] != rounds[1]

    # Samples follow from the seeds alone, and end at the first stop token.
    sampling, state = Sampling(20, range(0, 400, 8)), torch.get_rng_state()
    sampled = answers(sampling)
    assert torch.get_rng_state().equal(state)
    torch.manual_seed(5)
    assert (
        answers(sampling) == sampled != answers(sampling, [Request(prompt, (8, *seed)) for prompt, seed, _ in REQUESTS])
    )
    assert all(token % 8 for answer in sampled for token in answer[:-1])
    assert all(len(answer) == 20 or answer[-1] % 8 == 0 for answer in sampled)
    assert answers(sampling, []) == []


@pytest.mark.parametrize("hybrid", [False, True], ids=["decoder", "hybrid"])
def test_both_draw_from_the_whole_tempered_distribution(hybrid, make_rollout):
    actor, answers = make_rollout("gpt2", hybrid)
    logits = torch.zeros(400)
    logits[0] = 3  # the token that the Hybrid Engine pads with
    final_norm, head = actor.model.transformer.transformer.ln_f, actor.model.head
    final_norm.weight.data.zero_()
    final_norm.bias.data.copy_(torch.eye(32)[0])
    head.weight.data[:, 0] = logits[: len(head.weight)]
    drawn = torch.tensor(answers(Sampling(100, [], temperature=0.6)))
    assert drawn.shape == (7, 100)
    share = float((logits[: len(head.weight)] / 0.6).softmax(0)[0])
    assert float((drawn == 0).float().mean()) == pytest.approx(share, abs=4 * (share * (1 - share) / 700) ** 0.5)
    assert len(drawn.unique()) > 200

    head.weight.data.fill_(torch.nan)
    with pytest.raises(UserError, match="no longer finite"):
        answers(Sampling(2, []))


@pytest.fixture
def ppo(stage_settings, caplog):
    def run(name, layout="llama", **changes):
        caplog.clear()
        with caplog.at_level("INFO", "training"):
            start(**stage_settings("ppo", layout) | changes, enable_hybrid_engine=True, max_steps=2, output_dir=name)
        return next(message for message in caplog.messages if "rollouts:" in message)

    return run


@pytest.mark.parametrize("layout", ["llama", "gpt2", "neox", "qwen2"])
def test_kernels_that_fail_or_do_not_exist_leave_the_run_unchanged(layout, ppo, monkeypatch):
    assert "on the model's own layers; not injected kernels: DeepSpeed cannot build them" in ppo("plain", layout)
    first, second = steps("plain")
    assert first["kl"] == pytest.approx(0, abs=1e-5) != second["kl"]
    monkeypatch.setattr(kernels, "kernels_exist", lambda: True)
    assert ("has none for qwen2" if layout == "qwen2" else "a trial failed") in ppo("tried", layout)
    assert_identical("tried", "plain")


@pytest.mark.parametrize("faithful", [True, False])
def test_kernels_run_only_if_they_give_the_plain_models_tokens(faithful, ppo, monkeypatch):
    """DeepSpeed's own swapping of layers, with a stand-in for the CUDA kernels that it swaps in."""
    calls = []

    def container(engine, layer, policy, index):
        def forward(hidden, *inputs, original=layer.forward, **options):
            calls.append(torch.is_grad_enabled())
            return original(hidden if faithful else hidden.flip(-1), *inputs, **options)

        idle = dict.fromkeys(("get_all_params", "get_lora_params", "reset_params"), list)
        idle |= dict.fromkeys(("transform_for_inference", "transform_for_training"), list)
        return SimpleNamespace(module=SimpleNamespace(forward=forward), **idle)

    ppo("plain")
    monkeypatch.setattr(kernels, "kernels_exist", lambda: True)
    monkeypatch.setattr(load_deepspeed().DeepSpeedHybridEngine, "new_inference_container", container)
    assert ("on injected kernels" if faithful else "the tokens differed from the plain model's") in ppo("tried")
    assert (len(calls) > 2 * 8) == faithful  # the trial alone is 8 tokens through 2 layers
    assert not any(calls)
    assert_identical("tried", "plain")


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"max_out_tokens": 16}, '"max_out_tokens" is 16'),
        ({"inference_tp_size": 2}, "--tensor_parallel_size splits"),
        ({"pin_parameter": False}, 'unknown key "pin_parameter"'),
        ({"enable_graph_capture": True}, None),
    ],
)
def test_its_settings_come_from_ds_configs(section, message, ppo):
    Path("ds_configs").mkdir()
    Path("ds_configs/hybrid_engine.json").write_text(json.dumps({"hybrid_engine": section}))
    if message is None:
        assert "not a captured graph: that needs CUDA" in ppo("run")
    else:
        with pytest.raises(UserError, match=message):
            ppo("run")
