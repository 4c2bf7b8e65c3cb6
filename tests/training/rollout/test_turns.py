"""Episodes of several turns, on each of the decoder's paths."""

import threading
from concurrent.futures import Future

import pytest
import tiny
import torch
import transformers
from tool_use import Echo
from torch.testing import assert_close

from training.rollout import cuda_graphs, decoder
from training.rollout.decoder import Decoder
from training.rollout.protocol import Request, Sampling

SAMPLING = Sampling(40, list(range(0, 400, 6)), 0.8)
PROMPTS = [tiny.random_ids(length, row) for row, length in enumerate((2, 12, 216, 25))]  # one fills all positions


def play(model, batch_size, responder=Echo, sampling=SAMPLING):
    requests = [Request(prompt, (row, each), responder()) for row, prompt in enumerate(PROMPTS) for each in range(5)]
    return requests, Decoder(model).generate(requests, sampling, batch_size)


def tokens(played):
    return [completion.tokens.tolist() for completion in played[1]]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["gpt2", "qwen2", "mistral_window", "bloom", "rwkv"])
def test_an_episode_has_its_turns_and_replies_with_the_plain_models_log_probs(layout, model_folder):
    plain = transformers.AutoModelForCausalLM.from_pretrained(model_folder(layout))
    model = tiny.load_language_model(model_folder(layout))
    requests, completions = played = play(model, 3)
    for request, completion in zip(requests, completions, strict=True):
        answer, echo = completion.tokens, request.responder
        ids, mask = [], []
        for turn, reply in zip(echo.turns, [*echo.replies, []], strict=False):
            ids += turn + reply
            mask += [True] * len(turn) + [False] * len(reply)
        assert answer[: len(ids)].tolist() == ids
        assert len(answer) == len(ids) or len(answer) == 40
        mask = torch.tensor(mask + [True] * (len(answer) - len(ids)))
        assert mask.all() if completion.action_mask is None else torch.equal(completion.action_mask, mask)
        assert mask[-1]
        logits = plain(torch.cat([request.prompt, answer])[None]).logits[0, len(request.prompt) - 1 : -1]
        expected = torch.distributions.Categorical(logits=logits / 0.8).log_prob(answer)
        assert_close(completion.log_probs, expected * mask, atol=2e-5, rtol=0)
    assert {len(request.responder.turns) for request in requests} >= {3, 4}
    assert tokens(play(model, 64)) == tokens(played)


def test_several_steps_at_a_time_give_the_same_episodes(model_folder, monkeypatch):
    model = tiny.load_language_model(model_folder("qwen2"))
    expected = tokens(play(model, 1))
    monkeypatch.setattr(decoder, "_new_multi_step", lambda *given: cuda_graphs.MultiStep(*given[:4], None))
    assert tokens(play(model, 7)) == expected


def test_no_tool_runs_while_a_graph_is_captured(model_folder, monkeypatch):
    replies, under_way = [], []

    class Slow(Echo):
        def reply(self, turn, room):
            replies.append(super().reply(turn, room))
            return replies[-1]

    def capture(step):
        under_way.extend(not each.done() for each in replies if each)
        return step

    monkeypatch.setattr(cuda_graphs, "_FEWEST_ROWS", 1)
    monkeypatch.setattr(decoder, "_new_multi_step", lambda *given: cuda_graphs.MultiStep(*given[:4], capture))
    play(tiny.load_language_model(model_folder("qwen2")), 20, lambda: Slow(lambda: threading.Event().wait(0.2)))
    assert under_way
    assert not any(under_way)


def test_no_token_is_computed_twice_and_the_passes_do_not_depend_on_timing(model_folder):
    model, passes = tiny.load_language_model(model_folder("qwen2")), []
    model.transformer.get_input_embeddings().register_forward_pre_hook(lambda _, ids: passes.append(ids[0].numel()))

    class AtOnce(Echo):
        def reply(self, turn, room):
            done = Future()
            return (future := super().reply(turn, room)) and (done.set_result(future.result()) or done)

    answers = tokens(play(model, 8, AtOnce))
    assert sum(passes) == sum(map(len, PROMPTS)) + sum(len(answer) - 1 for answer in answers)
    quick = passes.copy()
    passes.clear()
    play(model, 8, lambda: Echo(lambda: threading.Event().wait(0.02)))
    assert passes == quick


def test_the_tools_of_many_episodes_run_at_once(model_folder):
    together = threading.Barrier(20, timeout=60)  # no reply comes before all have been asked for
    always_stops = Sampling(40, range(1000))
    answers = tokens(
        play(tiny.load_language_model(model_folder("qwen2")), 20, lambda: Echo(together.wait), always_stops)
    )
    assert {len(answer) for answer in answers} == {4 + 3 * 2}


@pytest.mark.parametrize("layout", ["qwen2", "mistral_window"])
def test_what_all_prompts_start_with_is_computed_once(layout, model_folder):
    model, passes = tiny.load_language_model(model_folder(layout)), []
    prompts = [torch.cat([tiny.random_ids(150, 99), tiny.random_ids(length, length)]) for length in (0, 3, 20, 9)]
    groups = [[Request(prompt, (row, each), Echo()) for each in range(3)] for row, prompt in enumerate(prompts)]
    alone = [each for group in groups for each in Decoder(model).generate(group, SAMPLING, 3)]
    model.transformer.get_input_embeddings().register_forward_pre_hook(lambda _, ids: passes.append(ids[0].numel()))
    together = Decoder(model).generate(
        [each._replace(responder=Echo()) for group in groups for each in group], SAMPLING, 5
    )
    assert_close([each[:2] for each in together], [each[:2] for each in alone], atol=2e-5, rtol=0)
    assert sum(passes) == sum(map(len, prompts)) - 3 * 149 + sum(len(each.tokens) - 1 for each in alone)
