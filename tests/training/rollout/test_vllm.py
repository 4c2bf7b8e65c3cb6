"""--vllm_server and --async_rollouts, against a stand-in. benchmarks/vllm_server.py runs the real server."""

import itertools
import json
import shutil
import socket
import threading
from collections import Counter
from concurrent.futures import Future
from pathlib import Path

import architectures
import pytest
import tiny
import torch
import transformers
from runs import assert_equal_but_for_rounding, assert_identical, flags, launch, steps
from troubles import start
from vllm_stand_in import serving

from training import PPOConfig
from training.cli import main
from training.engine.trained_model import TrainedModel
from training.errors import Interrupted, ServerError, UserError
from training.rollout.protocol import Request, Sampling
from training.rollout.vllm.agreement import Agreement, Reading
from training.rollout.vllm.server import Server
from training.rollout.vllm.turns import Record, Sampler

LETTERS = "def letters(completions, **_):\n    return [sum(map(str.isalpha, text)) / 10 for text in completions]"
POOL = 8
LORA = {"actor_lora_dim": 4, "only_optimize_lora": True}
STAGED = {"pipeline_parallel_size": 2}
NORMS = {"troubles": {"recording_norms": []}}
MISMATCH = "sampling/sampling_logp_difference/max"


@pytest.fixture
def settings(stage_settings):
    Path("letters.py").write_text(LETTERS)
    given = {name: value for name, value in stage_settings("ppo").items() if "critic" not in name}
    given |= {"advantage": "grpo", "samples_per_prompt": 2, "reward_function": ["letters.py:letters"]}
    given |= {"generation_batches": 1, "ppo_epochs": 1, "max_steps": 3, "max_answer_seq_len": 9, "eval_fraction": 0}
    return given | {"lr_scheduler_type": "constant", "output_dir": "out"}


@pytest.fixture
def actor(settings):
    return settings["actor_model_name_or_path"]


def train(settings, server, **others):
    start(**settings | {"vllm_server": server.url} | others)
    return steps(others.get("output_dir", "out"))


@pytest.mark.parametrize(
    ("others", "lora_rank", "reloads"),
    [
        pytest.param({"temperature": 0.7, "top_p": 0.9}, 0, 3, id="tied"),
        pytest.param({"actor_lora_dim": 4}, 8, 3, id="merged"),
        pytest.param(LORA, 8, 1, id="adapter"),
        pytest.param(LORA, 0, 3, id="no-adapters"),
    ],
)
@pytest.mark.slow
def test_the_server_samples_by_the_actors_policy_in_every_step(others, lora_rank, reloads, settings, model_folder):
    with serving(model_folder("qwen2"), lora_rank=lora_rank) as server:
        first = server.model.lm_head.weight.data.mul_(2)  # as an earlier run may have left it
        lines = train(settings, server, **others)
    assert max(line[MISMATCH] for line in lines) < 1e-4
    assert max(line["vllm/logp_difference"] for line in lines) < 1e-4
    assert (server.updates, server.calls.count("collective_rpc")) == (3, reloads)
    assert not server.model.lm_head.weight.equal(first)
    assert not server.adapters
    assert not Path("out/.vllm").exists()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["experts", "token rows", "four bits"])
def test_what_an_adapter_cannot_hold_is_merged(kind, settings, model_folder, tmp_path, monkeypatch):
    folder = architectures.save_model("mixtral", tmp_path / "moe") if kind == "experts" else model_folder("gpt2")
    if kind == "four bits":
        pytest.importorskip("bitsandbytes")
        settings["load_in_4bit"] = True
    if kind == "token rows":
        monkeypatch.setattr("training.engine.placement.tokens_to_train", lambda *_: list(range(200, 340)))
    with serving(folder, lora_rank=0 if kind == "four bits" else 8) as server:
        lines = train(settings, server, **LORA, actor_model_name_or_path=folder, max_steps=2, max_answer_seq_len=4)
    assert max(line[MISMATCH] for line in lines) < 1e-4
    assert server.calls.count("collective_rpc") == 2


@pytest.mark.slow
@pytest.mark.parametrize(("ours", "theirs"), [("fp32", torch.bfloat16), ("bf16", torch.float32)])
def test_rounding_is_not_taken_for_staleness(ours, theirs, settings, actor):
    with serving(actor, dtype=theirs) as server:
        lines = train(settings, server, dtype=ours, actor_learning_rate=1e-5)
    assert all(1e-4 < line["vllm/logp_difference"] < 0.02 for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("takes", "others"),
    [
        pytest.param(lambda update, name: update < 2, {}, id="all"),
        pytest.param(lambda update, name: update < 2 or name != "lm_head.weight", {}, id="head"),
        pytest.param(lambda update, name: update < 2, LORA, id="adapter"),
    ],
)
def test_stale_weights_stop_the_run_before_they_sample(takes, others, settings, actor):
    with serving(actor, lora_rank=8) as server:
        server.takes = takes
        with pytest.raises(UserError, match=r"has not taken the actor's weights.*Saved .*step-0+2"):
            train(settings, server, **others)
    assert {each.update for each in server.sampled} == {1, 2}


@pytest.mark.parametrize(
    ("step", "followed", "rounding", "fault"),
    [
        (0.01, 1, 0.04, None),
        (1, 1, 0.04, None),
        (0.3, 1, 0.3, None),  # as pythia-14m's, once LoRA is merged
        (0.01, 0, 0, "not at all"),
        (1, 0.3, 0.04, "where rounding gave"),
        (5, 0, 0, "than rounding"),
    ],
)
def test_staleness_is_told_from_rounding_in_bf16(step, followed, rounding, fault):
    generator = torch.Generator().manual_seed(0)
    first, move, *noise = torch.randn(4, 100, generator=generator)
    agreement = Agreement(torch.finfo(torch.bfloat16).eps)
    before = Reading(3 * first, 3 * first + 0.04 * noise[0])
    assert agreement.fault(before) is None
    server = before.actor + followed * step * move + rounding * noise[1] if followed else before.server
    found = agreement.fault(Reading(before.actor + step * move, server))
    assert fault in found if fault else found is None


@pytest.mark.parametrize(
    ("layout", "options", "message"),
    [
        ("llama", {}, "has another model.*model_type is llama"),
        ("qwen2", {"dev_mode": False}, "not in development mode"),
        ("qwen2", {"mode": "raw_logprobs"}, "reports raw_logprobs"),
        ("qwen2", {"key": "sesame"}, "wants a key.*VLLM_API_KEY"),
    ],
)
def test_an_unfit_server_is_refused_with_the_command_of_a_fit_one(layout, options, message, settings, model_folder):
    command = f"VLLM_SERVER_DEV_MODE=1 vllm serve {settings['actor_model_name_or_path']} .*processed_logprobs"
    with serving(model_folder(layout), **options) as server, pytest.raises(UserError, match=f"{message}.*{command}"):
        train(settings, server, temperature=0.7)
    assert "collective_rpc" not in server.calls
    assert not Path("out").exists()


def test_train_asks_for_the_server_before_its_first_stage(stage_settings):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match=r"cannot be reached.*vllm serve"):
            start(**stage_settings("train"), output_dir="out", vllm_server=f"127.0.0.1:{closed.getsockname()[1]}")
    assert not Path("out/sft").exists()


def test_settings():
    for typed in ("127.0.0.1:8000", "HTTP://127.0.0.1:8000/", " http://127.0.0.1:8000/v1/"):
        assert PPOConfig(vllm_server=typed).vllm_server == "http://127.0.0.1:8000"
    for typed in ("true", "ftp://127.0.0.1", "127.0.0.1:port", "http://me:sesame@127.0.0.1", "127.0.0.1:1?k=sesame"):
        with pytest.raises(UserError, match="--vllm_server") as refusal:
            PPOConfig(vllm_server=typed)
        assert "sesame" not in str(refusal.value)
    with pytest.raises(UserError, match="--async_rollouts has no effect without --vllm_server"):
        PPOConfig(async_rollouts=True)
    with pytest.raises(UserError, match="--rollout_dtype has no effect"):
        PPOConfig(vllm_server="127.0.0.1:8000", rollout_dtype="int8")


@pytest.mark.slow
def test_the_key_comes_from_the_environment_and_is_kept_nowhere(settings, actor, monkeypatch, capfd):
    given = {name: value[0] if isinstance(value, list) else value for name, value in settings.items()}
    with serving(actor, key="sesame") as server:
        command = [given.pop("stage"), *flags(**given | {"max_steps": 1, "vllm_server": server.url})]
        monkeypatch.setenv("VLLM_API_KEY", "not sesame")
        assert main(command)
        monkeypatch.setenv("VLLM_API_KEY", "sesame\n")
        assert not main(command)
    assert server.sampled
    assert "sesame" not in "".join(capfd.readouterr())
    assert not [path for path in Path("out").rglob("*") if path.is_file() and b"sesame" in path.read_bytes()]


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["dies", "hangs", "is shared", "has no room"])
def test_a_failure_leaves_a_checkpoint_that_goes_on_with_another_server_or_none(trouble, settings, actor, monkeypatch):
    with serving(actor) as server, monkeypatch.context() as patch:
        full = shutil.disk_usage(".")._replace(free=1000)
        action, message = {
            "dies": (lambda: setattr(server, "is_dead", True), "cannot be reached"),
            "hangs": (server.ended.wait, "has not answered or made progress"),
            "is shared": (lambda: setattr(server, "version", "another's"), "no longer has this run's weights"),
            "has no room": (lambda: patch.setattr(shutil, "disk_usage", lambda _: full), "need .* Make room"),
        }[trouble]
        server.before_sampling = lambda _: server.updates == 2 and action()
        with pytest.raises(UserError, match=f"{message}.*Saved .*--resume"):
            train(settings, server, vllm_server_timeout=4 if trouble == "hangs" else 240)
    assert not Path("out/.vllm").exists()
    if trouble != "dies":
        start(**settings, resume=True)
        assert [MISMATCH in line for line in steps("out")] == [True, trouble == "has no room", False]
        return
    with serving(actor) as other:
        train(settings, other, resume=True)
        train(settings, other, output_dir="whole")
    assert_identical("out", "whole")


def test_a_long_answer_is_waited_for_while_the_server_makes_progress(model_folder):
    def computing(_):
        while server.calls.count("metrics") < 4:
            server.progress += 1
            server.ended.wait(0.001)

    with serving(model_folder("llama")) as server:
        server.before_sampling = computing
        sampler = Sampler(Server(server.url, 1.0), "served", Sampling(2, []), {})
        assert len(sampler.sample([Request(torch.tensor([5, 6]), (0,))], 1)[0].tokens) == 2
        server.before_sampling = lambda _: server.ended.wait()
        with pytest.raises(ServerError, match="--vllm_server_timeout"):
            sampler.sample([Request(torch.tensor([5, 6]), (0,))], 1)


class Echo:
    """Answers two turns with their own lengths."""

    def __init__(self):
        self.turns = []

    def reply(self, turn, room):
        self.turns.append(list(turn))
        future = Future()
        future.set_result([len(turn), 1] if room > 2 else [])
        return future if len(self.turns) < 3 else None


def test_episodes_of_several_turns_keep_their_ids_and_can_be_played_again(model_folder):
    stops = range(0, 380, 6)

    def requests():
        return [Request(tiny.random_ids(5, row), (row,), Echo()) for row in range(6)]

    first, again = requests(), requests()
    with serving(model_folder("llama")) as server:
        sampler = Sampler(Server(server.url, 240), "served", Sampling(20, stops, 0.8), {})
        completions = sampler.sample(first, 2)
    assert server.most_running <= 2
    assert {len(request.responder.turns) for request in first} > {3}
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder("llama"))
    for request, (tokens, log_probs, mask, *_) in zip(first, completions, strict=True):
        logits = model(torch.cat([request.prompt, tokens])[None]).logits[0, 4:-1].detach()
        expected = (logits / 0.8).log_softmax(1).gather(1, tokens[:, None])[:, 0]
        torch.testing.assert_close(log_probs, expected.where(mask, 0), atol=1e-4, rtol=0)
        turns = request.responder.turns
        assert tokens[mask].tolist()[: sum(map(len, turns))] == list(itertools.chain(*turns))
        assert tokens[~mask].tolist()[::2] == [len(turn) for turn in turns][: int((~mask).sum()) // 2]
        assert len(tokens) == 20 or (len(tokens) < 20 and int(tokens[-1]) in stops)
    records = {request.seed: Record.of(request, each) for request, each in zip(first, completions, strict=True)}
    replayed = Sampler(sampler.server, "served", sampler.sampling, records).sample(again, 2)  # the server is gone
    torch.testing.assert_close(replayed, completions)
    assert [each.responder.turns for each in again] == [each.responder.turns for each in first]


@pytest.mark.slow
def test_async_rollouts_overlap_training_one_step_behind_and_evaluate_the_newest(settings, actor, monkeypatch):
    has_asked, has_trained, step = threading.Event(), threading.Event(), TrainedModel.step

    def meeting_the_server(*given):
        assert has_asked.wait(60)
        has_trained.set()
        return step(*given)

    monkeypatch.setattr(TrainedModel, "step", meeting_the_server)
    settings |= {"max_answer_seq_len": 6, "max_steps": 4, "eval_fraction": 0.1, "max_eval_rows": 1, "eval_interval": 2}
    with serving(actor) as server:
        server.before_sampling = lambda count: count > POOL and (has_asked.set(), has_trained.wait(60))
        lines = train(settings, server, async_rollouts=True)
    evaluation = server.sampled[0].request["seed"]
    assert [each.update for each in server.sampled if each.request["seed"] == evaluation] == [1, 3, 5]
    learnt_from = Counter(each.update for each in server.sampled if each.request["seed"] != evaluation)
    assert learnt_from == {1: 2 * POOL, 2: POOL, 3: POOL}
    assert not server.changed_under_requests
    assert [line[MISMATCH] > 1e-2 for line in lines] == [False, True, True, True]
    assert all(line["vllm/logp_difference"] < 1e-4 for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize("others", [{"ppo_epochs": 2}, {"dynamic_sampling": "skip"}], ids=["epochs", "dynamic"])
def test_an_async_run_resumes_exactly(others, settings, actor):
    settings |= others | {"async_rollouts": True, "max_answer_seq_len": 3}
    with serving(actor) as server:
        train(settings, server, output_dir="whole")
        for count in (3, 2):
            with pytest.raises(Interrupted):
                train(settings, server, resume=True, troubles={"signalled": ["SIGTERM", "pause", count]})
        train(settings, server, resume=True)
    assert_identical("out", "whole")


@pytest.mark.slow
def test_two_ranks_give_one_ranks_run_and_both_stop_with_the_server(settings, actor, stage_settings, tmp_path):
    settings |= {"async_rollouts": True, "max_answer_seq_len": 5}
    with_critic = settings | {name: value for name, value in stage_settings("ppo").items() if "critic" in name}
    with_critic |= {"advantage": "gae", "ppo_epochs": 2}
    halves = {"per_device_generation_batch_size": 2, "per_device_training_batch_size": 2, "actor_zero_stage": 3}
    with serving(actor, lora_rank=8) as server, serving(actor) as dying:
        dying.before_sampling = lambda count: setattr(dying, "is_dead", count >= POOL)
        train(settings, server, **NORMS)
        train(settings, server, output_dir="lora", **LORA, **NORMS)
        train(with_critic, server, output_dir="ppo", **NORMS)
        staged_ppo = STAGED | with_critic | {"output_dir": "resumed"}
        runs = {
            "staged": STAGED | NORMS | {"actor_zero_stage": 1},
            "staged_lora": STAGED | NORMS | LORA,
            "staged_ppo": staged_ppo | NORMS | {"output_dir": "staged_ppo"},
            "stopped": staged_ppo | {"troubles": {"signalled": ["SIGTERM", "pause", 4]}, "may_stop": True},
            "resumed": staged_ppo | {"resume": True},
            "zero3": halves | {"unpin_actor_parameters": True},
            "lora3": halves | LORA,
            "dead": halves | {"vllm_server": dying.url, "may_stop": True},
            "split": {"tensor_parallel_size": 2},
        }
        runs = [settings | {"vllm_server": server.url, "output_dir": name} | own for name, own in runs.items()]
        launch(tmp_path, {"runs": runs})
    assert not server.changed_under_requests
    for name, expected in {"zero3": "out", "lora3": "lora", "split": "out"}.items():
        assert_equal_but_for_rounding(name, expected)
    for name, expected in {"staged": "out", "staged_lora": "lora", "staged_ppo": "ppo"}.items():
        assert_equal_but_for_rounding(name, expected)
        norms, alone = (json.loads(Path(f"{each}.norms0").read_text())["norms"] for each in (name, expected))
        assert norms == pytest.approx(alone, rel=1e-4)
        assert max(alone) > 0
    assert "and saved" in Path("resumed.stopped0").read_text()
    assert_identical("resumed", "staged_ppo")
    for rank in (0, 1):
        assert "cannot be reached" in Path(f"dead.stopped{rank}").read_text()
    assert Path("dead/checkpoints/step-000001").is_dir()
