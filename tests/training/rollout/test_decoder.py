import pytest
import tiny
import torch
import transformers
from torch.testing import assert_close

from data_utils.batching import pack, predicting
from training.errors import UserError
from training.rollout import decoder
from training.rollout.decoder import Decoder
from training.rollout.protocol import Request, Sampling
from training.rollout.sampler import Answer, extend

every_layout = pytest.mark.parametrize("layout", tiny.PACKED_LAYOUTS + tiny.PADDED_LAYOUTS)
REQUESTS = [Request(tiny.random_ids(length, row), (7, row)) for row, length in enumerate((2, 12, 1, 25, 7, 7, 18))]
SOME_STOPS = list(range(0, 400, 8))


def decode(model, sampling, batch_size=3, requests=REQUESTS):
    return Decoder(model).generate(requests, sampling, batch_size)


def tokens(completions):
    return [completion.tokens.tolist() for completion in completions]


@pytest.mark.slow
@every_layout
def test_greedy_tokens_equal_generate_before_and_after_a_weight_update(layout, model_folder):
    model = tiny.load_language_model(model_folder(layout))
    plain = transformers.AutoModelForCausalLM.from_pretrained(model_folder(layout))
    rounds = []
    for _ in range(2):
        unstopped = tokens(decode(model, Sampling(12, [], temperature=0)))
        stops = [unstopped[0][0], unstopped[3][5]]  # so that rows finish at different times
        options = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": stops, "pad_token_id": 0}
        expected = [plain.generate(prompt[None], **options)[0, len(prompt) :].tolist() for prompt, *_ in REQUESTS]
        assert tokens(decode(model, Sampling(12, stops, temperature=0))) == expected
        assert len(set(map(len, expected))) > 1
        rounds.append(unstopped)

        ids = tiny.random_ids(30, 99)
        (-model(pack([[predicting(ids, torch.arange(1, 30))]]), ids[1:])[0].mean()).backward()
        torch.optim.AdamW(model.parameters(), lr=0.02).step()
        plain.load_state_dict(model.transformer.state_dict())
    assert rounds[0] != rounds[1]


@pytest.mark.slow
@every_layout
def test_returned_log_probs_are_those_of_the_sampled_tokens_at_the_temperature(layout, model_folder):
    plain = transformers.AutoModelForCausalLM.from_pretrained(model_folder(layout))
    model = tiny.load_language_model(model_folder(layout))
    model.transformer.generation_config.update(do_sample=True, top_k=1, repetition_penalty=3.0)
    completions = decode(model, Sampling(20, SOME_STOPS, temperature=0.6))
    for (prompt, *_), (answer, log_probs, *_) in zip(REQUESTS, completions, strict=True):
        logits = plain(torch.cat([prompt, answer])[None]).logits[0, len(prompt) - 1 : -1]
        assert_close(
            log_probs, torch.distributions.Categorical(logits=logits / 0.6).log_prob(answer), atol=1e-5, rtol=0
        )
        assert not set(answer[:-1].tolist()) & set(SOME_STOPS)
        assert len(answer) == 20 or answer[-1] in SOME_STOPS
    assert tokens(completions) != tokens(decode(model, Sampling(20, SOME_STOPS, temperature=0)))


@pytest.mark.parametrize("layout", ["llama", "bloom"])
def test_an_answer_follows_from_its_seed_and_not_from_its_neighbours(layout, model_folder):
    model, sampling = tiny.load_language_model(model_folder(layout)), Sampling(20, SOME_STOPS)
    alone = tokens(decode(model, sampling, 1))
    assert tokens(decode(model, sampling, 3)) == alone
    assert tokens(decode(model, sampling, 16, REQUESTS[::-1])) == alone[::-1]
    assert tokens(decode(model, sampling, 3, [Request(prompt, (8, *seed)) for prompt, seed, _ in REQUESTS])) != alone
    assert decode(model, sampling, 3, []) == []


def test_only_real_tokens_are_computed_and_slots_stay_full_while_prompts_wait(model_folder, monkeypatch):
    model, embedded, sampled = tiny.load_language_model(model_folder("qwen2")), [], []
    model.transformer.get_input_embeddings().register_forward_pre_hook(lambda _, ids: embedded.append(ids[0].numel()))
    monkeypatch.setattr(decoder, "extend", lambda live, *rest: sampled.append(len(rest[0])) or extend(live, *rest))
    lengths = list(map(len, tokens(decode(model, Sampling(20, SOME_STOPS)))))
    assert sum(embedded) == sum(len(request.prompt) for request in REQUESTS) + sum(lengths) - len(REQUESTS)
    assert sampled[0] == 3
    assert sampled == sorted(sampled, reverse=True)
    assert len(set(lengths[:3])) > 1


def test_the_sampler_draws_from_the_tempered_distribution():
    logits, draws = torch.tensor([2.0, 0.0, 1.0, -1.0, -torch.inf, 0.5, 1.5]), 20_000
    answers = [Answer(Request(torch.zeros(1), (row,)), Sampling(1, [])) for row in range(draws)]
    frequencies = extend(answers, logits.expand(draws, -1), 0.6).bincount(minlength=7) / draws
    expected = (logits / 0.6).softmax(0)
    assert ((frequencies - expected).abs() <= 4 * (expected * (1 - expected) / draws).sqrt()).all()


def test_outputs_that_are_not_finite_stop_the_run():
    with pytest.raises(UserError, match="no longer finite"):
        extend([Answer(REQUESTS[0], Sampling(1, []))], torch.full((1, 7), torch.nan), 1.0)
