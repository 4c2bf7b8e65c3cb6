"""Chat data through the commands: branches, judges, the template's flags and its date."""

import hashlib
import io
import json
import time
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import families
import pytest
import tiny
import transformers
from runs import assert_identical, flags, steps
from troubles import start

from data_utils import create_prompt_dataset
from data_utils.errors import DataError
from data_utils.examples.conversation import Example, Turn
from data_utils.phases import cache
from data_utils.phases.building import PhaseRequest, fingerprint_of
from data_utils.phases.splits import Phase, SplitPlan
from data_utils.tokenization import templates
from data_utils.tokenization.chat_format import ChatFormat
from data_utils.tokenization.language_modeling import LanguageModelingTokenizer
from data_utils.tokenization.templates import TemplateOptions
from training import SFTConfig
from training.cli import main
from training.models.loading import ModelSource
from training.models.wrappers import LanguageModel
from training.rewards.dialogue_input import DialogueInput
from training.rewards.sample import Sample
from training.rollout.decoder import Decoder
from training.trainer.data import phase_data
from training.trainer.data.phase_data import load_phase, open_corpus

QUESTION = [{"role": "user", "content": "red"}]
SYSTEM_PROMPT = 'It\'s "{{ 1 + 1 }}" %}\n\\n \U0001f600 {# https://a:b@example.com'


def thinking_rows(count):
    def exchange(row, turn):
        answer = {"role": "assistant", "content": f"cat {turn}", "reasoning_content": f"river {row} stone"}
        return [{"role": "user", "content": f"red {row} {turn}"}, answer]

    return [{"messages": [each for turn in range(1 + row % 3) for each in exchange(row, turn)]} for row in range(count)]


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_a_step_on_branches_has_the_loss_of_their_whole_sequences_under_transformers(name, tmp_path):
    folder, data = (
        families.save_model(name, tmp_path / name),
        tiny.write_rows(tmp_path / "rows.jsonl", thinking_rows(6)),
    )
    start(
        "sft",
        model_name_or_path=folder,
        data_path=[data],
        eval_fraction=0,
        max_steps=1,
        per_device_train_batch_size=6,
        output_dir="sft",
    )
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(folder), families.tokenizer_with(name)
    rows, _ = create_prompt_dataset(data, 1, tokenizer, 2048, eval_fraction=0)
    losses = [
        (model(row["input_ids"][None], labels=row["labels"][None]).loss.item(), int((row["labels"] >= 0).sum()))
        for row in rows
    ]
    (step,) = steps("sft")
    assert len(rows) == 12
    assert step["loss"] == pytest.approx(
        sum(loss * count for loss, count in losses) / sum(count for _, count in losses), abs=1e-5
    )
    assert step["tokens"] == summary("sft")["data"]["tokens"] < 0.9 * sum(len(row["input_ids"]) for row in rows)


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "deepseek_r1_distill", "qwen3_5_nothink"])
def test_a_judge_from_elsewhere_gives_the_score_that_transformers_gives(name, tmp_path):
    folder = families.save_model(name, tmp_path / "judge", classifier=True)
    answers = ["<think>Two fives.</think>10.", "a</think>b</think>c", "<think>cut off", "", " 10 \n"]
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "red", "completion": each} for each in answers])
    assert main(["score", data, "--reward_model_name_or_path", folder, "--output", "scores.jsonl"]) == 0
    model, tokenizer = (
        transformers.AutoModelForSequenceClassification.from_pretrained(folder),
        families.tokenizer_with(name),
    )
    chats = ([*QUESTION, {"role": "assistant", "content": each.removeprefix(" ")}] for each in answers)
    expected = [model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item() for chat in chats]
    scores = [json.loads(line)["reward"] for line in Path("scores.jsonl").read_text().splitlines()]
    assert scores == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_grpo_goes_on_with_that_judge_and_an_actor_that_thinks(tmp_path):
    base, judge = (
        families.save_model("qwen3", tmp_path / name, classifier=name == "judge") for name in ("base", "judge")
    )
    rows = [{"prompt": f"What is {a} plus {b}?", "chosen": "<think>add</think>4"} for a in range(4) for b in range(4)]
    data = {"data_path": [tiny.write_rows(tmp_path / "rows.jsonl", rows)], "eval_fraction": 0}
    start("sft", **data, model_name_or_path=base, learning_rate=2e-2, max_steps=40, output_dir="sft")
    Path("seen.py").write_text(
        "def seen(completions):\n    print(completions, file=open('seen.txt', 'a'))\n    return [0] * len(completions)"
    )
    settings = {"advantage": "grpo", "max_steps": 1, "max_answer_seq_len": 16, "reward_function": ["seen.py:seen"]}
    assert (
        start(
            "ppo", **data, **settings, actor_model_name_or_path="sft", reward_model_name_or_path=judge, output_dir="ppo"
        )["steps"]
        == 1
    )
    assert repr("<think>\nadd\n</think>\n\n4") in Path("seen.txt").read_text()


@pytest.mark.slow
def test_our_reward_model_scores_reasoning_as_it_was_trained_on_it(tmp_path):
    folder = families.save_model("deepseek_r1_distill", tmp_path / "base")
    rows = [
        {"prompt": f"red {row}", "chosen": "<think>good</think>cat", "rejected": "<think>bad</think>cat"}
        for row in range(20)
    ]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    start("reward", model_name_or_path=folder, data_path=[data], learning_rate=1e-2, max_steps=8, output_dir="reward")
    assert main(["score", data, "--reward_model_name_or_path", "reward", "--output", "scores.jsonl"]) == 0
    scored = json.loads(Path("scores.jsonl").read_text().splitlines()[0])
    model = transformers.AutoModelForSequenceClassification.from_pretrained("reward")
    pair = create_prompt_dataset(data, 2, transformers.AutoTokenizer.from_pretrained("reward"), eval_fraction=0)[0][0]
    for side in ("chosen", "rejected"):
        own = model(pair[side][None]).logits.item() - model.config.d3rlhf["score_offset"]
        assert scored[f"{side}_reward"] == pytest.approx(own, abs=1e-4)
    assert scored["chosen_reward"] > scored["rejected_reward"]


@pytest.mark.slow
def test_a_reward_function_gets_the_prefill_in_the_prompt_and_the_rest_as_the_completion(
    tmp_path, model_folder, monkeypatch
):
    rows = [
        {"prompt": [{"role": "user", "content": f"red {row}"}, {"role": "assistant", "content": "slow"}]}
        for row in range(4)
    ]
    Path("seen.py").write_text("def seen(prompts, **_):\n    return [len(prompt[-1]['content']) for prompt in prompts]")
    prompts, generate = [], Decoder.generate
    monkeypatch.setattr(
        Decoder, "generate", lambda self, requests, *rest: prompts.extend(requests) or generate(self, requests, *rest)
    )
    settings = {
        "advantage": "grpo",
        "max_steps": 1,
        "max_answer_seq_len": 4,
        "reward_function": ["seen.py:seen"],
        "eval_fraction": 0,
    }
    start(
        "ppo",
        **settings,
        data_path=[tiny.write_rows(tmp_path / "rows.jsonl", rows)],
        actor_model_name_or_path=model_folder("qwen2"),
        output_dir="ppo",
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder("qwen2"))
    assert {tokenizer.decode(each.prompt).rpartition("<|im_start|>")[2] for each in prompts} == {"assistant\nslow"}
    assert steps("ppo")[0]["reward"] == 4


def test_a_token_without_an_embedding_is_refused_only_where_a_row_has_it(tmp_path, data_file, capsys):
    folder = families.save_model("gemma3", tmp_path / "base", without_embedding=["<image_soft_token>"])
    assert main(["sft", *flags(model_name_or_path=folder, data_path=data_file, max_steps=1)]) == 0
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "red", "chosen": "<image_soft_token>"}])
    assert main(["sft", *flags(model_name_or_path=folder, data_path=data, output_dir="other")]) == 2
    assert "has the token <image_soft_token>, but the model embeds only" in capsys.readouterr().err


def test_prepare_shows_where_each_token_ends(tmp_path, capsys):
    folder = families.save_model("qwen2", tmp_path / "base", special=["<|yes|>"])
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "a<|im_end|>b", "completion": "<|yes|>"}])
    assert main(["prepare", *flags(model_name_or_path=folder, data_path=data, data_split="1,0,0")]) == 0
    out = capsys.readouterr().out
    assert "a<|im_end|>b<|im_end|>\\n<|im_start|>assistant\\n⟦<|yes|><|im_end|>⟧" in out
    assert "7 of them special" in out
    assert "│<│|│" in out
    assert "│<|yes|>│<|im_end|>" in out


@pytest.mark.slow
def test_the_templates_flags_are_saved_with_the_model_and_carry_over(tmp_path, data_file, monkeypatch):
    base = families.save_model("smollm2", tmp_path / "base", special=["<think>", "</think>"])
    Path("own.jinja").write_text(families.tokenizer_with("qwen3").chat_template)
    given = flags(
        chat_template="own.jinja", chat_template_kwargs='{"enable_thinking": false}', system_prompt=SYSTEM_PROMPT
    )
    assert main(["sft", *flags(model_name_or_path=base, data_path=data_file, max_steps=1), *given]) == 0
    Path("own.jinja").unlink()
    assert main(["reward", "--max_steps", "1"]) == 0
    assert main(["ppo", *flags(max_steps=1, max_answer_seq_len=4)]) == 0
    opening = f"<|im_start|>system\n{SYSTEM_PROMPT}<|im_end|>\n<|im_start|>user\n"
    cue = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    for folder in ("sft", "reward", "ppo/actor", "ppo/critic"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(f"output/{folder}")
        assert (
            tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False) == f"{opening}red{cue}"
        )
    own = [{"role": "system", "content": "a"}, *QUESTION]
    overridden = tokenizer.apply_chat_template(own, add_generation_prompt=True, tokenize=False, enable_thinking=True)
    assert overridden == "<|im_start|>system\na<|im_end|>\n<|im_start|>user\nred<|im_end|>\n<|im_start|>assistant\n"

    prompts, generate = [], Decoder.generate
    monkeypatch.setattr(
        Decoder,
        "generate",
        lambda self, requests, *rest: (
            prompts.extend(each.prompt for each in requests) or generate(self, requests, *rest)
        ),
    )
    monkeypatch.setattr(LanguageModel, "generate", lambda _, input_ids, **options: prompts.append(input_ids[0]))
    monkeypatch.setattr("sys.stdin", io.StringIO("red\n"))
    assert main(["eval", "output/sft", *flags(max_answer_seq_len=2, max_eval_rows=1)]) == 0  # against the base model
    assert main(["chat"]) == 0
    assert [(text.startswith(opening), text.endswith(cue)) for text in map(tokenizer.decode, prompts)] == [
        (True, True)
    ] * 3


def test_a_later_flag_replaces_one_default_and_keeps_the_others():
    tokenizer = families.tokenizer_with("qwen3")
    bare = tokenizer.chat_template
    first = TemplateOptions(chat_template_kwargs={"enable_thinking": False}, system_prompt="a")
    tokenizer.chat_template = saved = ChatFormat(tokenizer, first).template.source
    assert ChatFormat(tokenizer).template.source == ChatFormat(tokenizer, first).template.source == saved
    assert ChatFormat(tokenizer, TemplateOptions(system_prompt="b")).template.defaults == (
        {"enable_thinking": False},
        "b",
    )
    neither = TemplateOptions(chat_template_kwargs='{"enable_thinking": null}', system_prompt="")
    assert ChatFormat(tokenizer, neither).template.source == bare


@pytest.mark.slow
def test_the_defaults_give_what_passing_them_gives_in_every_template():
    system = [{"role": "system", "content": SYSTEM_PROMPT}]
    checked = 0
    for name in families.NAMES:
        tokenizer = families.tokenizer_with(name)
        variables = {"enable_thinking": False} if "enable_thinking" in tokenizer.chat_template else {}
        try:
            options = TemplateOptions(chat_template_kwargs=variables, system_prompt=SYSTEM_PROMPT)
            source = ChatFormat(tokenizer, options).template.source
        except DataError as error:
            assert "cannot render a question and its answer after --system_prompt" in str(error)  # noqa: PT017
            continue
        options = {"add_generation_prompt": True, "tokenize": False}
        expected = tokenizer.apply_chat_template(system + QUESTION, **options, **variables)
        assert tokenizer.apply_chat_template(QUESTION, chat_template=source, **options) == expected, name
        checked += 1
    assert checked > 0.9 * len(families.NAMES)


def test_a_system_prompt_serves_the_marker_format_too(encode, tokenizer_of):
    tokenizer = tokenizer_of("opt")
    rows = [{"prompt": "red", "chosen": "cat"}, {"system": "own", "prompt": "blue", "chosen": "dog"}]
    texts = [tokenizer.decode(row["input_ids"]) for row in encode(rows, tokenizer, 1, system_prompt="quick")]
    assert texts == ["</s>quick\n\nHuman: red\n\nAssistant: cat</s>", "</s>own\n\nHuman: blue\n\nAssistant: dog</s>"]


def test_the_flags_enter_the_cache_key(encode):
    tokenizer, file = families.tokenizer_with("qwen3"), Path("own.jinja")

    def was_cached(**options):
        return encode([{"prompt": "red"}], tokenizer, 3, **options).report.was_cached

    file.write_text(tiny.CHATML)
    choices = [{}, {"system_prompt": "a"}, {"system_prompt": "b"}, {"chat_template_kwargs": {"enable_thinking": False}}]
    assert [was_cached(**each) for each in [*choices, {"chat_template": file}] * 2] == [False] * 5 + [True] * 5
    file.write_text("x" + tiny.CHATML)
    assert not was_cached(chat_template=file)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"chat_template": "missing.jinja"}, "cannot be read .* takes the path of a Jinja file"),
        ({"chat_template": "broken.jinja"}, "broken.jinja is not valid Jinja"),
        ({"chat_template": "empty.jinja"}, "cannot render a question and its answer"),
        ({"chat_template": "empty.jinja", "prompt_format": "human_assistant"}, "--chat_template has no effect"),
        ({"chat_template_kwargs": "enable_thinking=false"}, "takes a JSON object"),
        ({"chat_template_kwargs": '{"enable_thinkng": false}'}, 'no variable .* Did you mean "enable_thinking"'),
        (
            {"chat_template": families.TEMPLATES / "gemma.jinja", "system_prompt": "a"},
            "after --system_prompt .System role",
        ),
    ],
)
def test_a_flag_that_cannot_take_effect_is_an_error(given, message, encode):
    Path("broken.jinja").write_text("{% for message in messages %}")
    Path("empty.jinja").touch()
    with pytest.raises(DataError, match=message):
        encode([{"prompt": "red"}], families.tokenizer_with("qwen3"), 3, **given)


@pytest.fixture
def zone(monkeypatch):
    def move(name):
        monkeypatch.setenv("TZ", name)
        time.tzset()

    yield move
    monkeypatch.undo()
    time.tzset()


@pytest.mark.slow
@pytest.mark.parametrize("cached", ["kept", "removed", "built anew"])
def test_a_template_that_prints_the_date_resumes_exactly_on_another_day(cached, zone, tmp_path, data_file):
    settings = {"model_name_or_path": families.save_model("llama3_2", tmp_path / "base"), "data_path": [data_file]}
    settings |= {"max_steps": 3, "per_device_train_batch_size": 2, "learning_rate": 1e-3}
    zone("AAA+12")
    start("sft", **settings, output_dir="whole")
    start("sft", {"signalled": ["SIGTERM", "pause", 2]}, True, **settings, output_dir="resumed")
    assert Path("resumed.stopped0").exists()
    zone("BBB-12")
    if cached != "kept":
        assert main(["prepare", "--clear_caches"]) == 0
    if cached != "removed":
        assert start("sft", **settings, output_dir="fresh")["data"]["cache"] == {"kept": "hit"}.get(cached, "built")
    start("sft", **settings, output_dir="resumed", resume=True)
    assert_identical("resumed", "whole")


def test_the_first_releases_fingerprint_of_a_dated_template_is_found_again(tmp_path, data_file, monkeypatch):
    """It hashed the text around two turns as it was on the day, and split its rows by whole prompts."""
    folder = families.save_model("llama3_2", tmp_path / "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    backend = json.loads(tokenizer.backend_tokenizer.to_str())
    parts = [backend[name] for name in ("model", "normalizer", "pre_tokenizer", "added_tokens")]
    turns = [{"role": role, "content": "\0"} for role in ("user", "assistant")]
    frame = tokenizer.apply_chat_template(turns, tokenize=False, date_string="28 Dec 2026").split("\0")
    stop = tokenizer.convert_tokens_to_ids("<|eot_id|>")
    hashed = json.dumps([parts, tokenizer.chat_template, frame, stop, [], [tokenizer.eos_token_id]], sort_keys=True)
    config = SFTConfig(data_path=[data_file])
    corpus, request = open_corpus(config, Phase.SFT), PhaseRequest(Phase.SFT, SplitPlan("2,4,4"), 0.1, 512)
    then = SimpleNamespace(fingerprint=hashlib.sha256(hashed.encode()).hexdigest())
    contents = {
        "--data_path": fingerprint_of(corpus, replace(request, split=SplitPlan("2,4,4", guards_held_out=False)), then)
    }

    class Later(datetime):
        @classmethod
        def now(cls):
            return cls(2027, 3, 1, 12)

    for module in (templates, phase_data):
        monkeypatch.setattr(module, "datetime", Later)
    data = load_phase(corpus, request, ChatFormat(tokenizer), resumed={"contents": contents})
    assert data.fingerprints == contents
    assert "28 Dec 2026" in tokenizer.decode(data.train[0]["input_ids"])


@pytest.mark.parametrize(
    "name", ["gptoss", "qwen3", "deepseek_r1_distill", "mistral_medium_3_5", "gemma4_v5", "mistral_v2"]
)
def test_our_reward_model_reads_a_sample_as_the_ids_that_were_sampled(name, tmp_path):
    source = ModelSource(families.save_model(name, tmp_path / "reward", classifier=True), "--model")
    source._stored = {"format_version": 1}
    chat_format, question = source.chat_format(), (Turn("user", "red"),)
    prompt = source.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    answers = [Turn("assistant", "cat"), Turn("assistant", "cat", reasoning="river")][
        : 1 if name == "mistral_v2" else 2
    ]
    rows = LanguageModelingTokenizer(chat_format, 9999)([Example(question, each) for each in answers]).rows
    sampled = [row["input_ids"][len(prompt) :] for _, row in rows]
    if "r1" in name:
        sampled.append([*source.tokenizer.encode("Let me"), chat_format.stop_id])  # it never got to an answer
    elif "mistral" in name:
        sampled.append([chat_format.stop_id])
    samples = [Sample.of({"turns": question}, ids, chat_format, chat_format.stop_ids) for ids in sampled]
    assert [DialogueInput(source)(sample).within(9999) for sample in samples] == [prompt + ids for ids in sampled]
    if not chat_format.probes.knows_think_tags:
        assert [sample.completion for sample in samples[: len(answers)]] == [answer.text for answer in answers]


@pytest.mark.slow
@pytest.mark.parametrize("solver", [None, "balanced"])
def test_a_run_whose_rows_have_been_mended_since_resumes_and_says_so(solver, tmp_path, monkeypatch):
    settings = {"model_name_or_path": families.save_model("qwen3", tmp_path / "base"), "eval_fraction": 0}
    settings |= {"data_path": [tiny.write_rows(tmp_path / "rows.jsonl", thinking_rows(12))], "output_dir": "sft"}
    settings |= {"per_device_train_batch_size": 2, "data_order": "d3", "d3_sketch_dim": 16, "d3_solver": solver}
    with monkeypatch.context() as earlier_release:  # which dropped some of these rows, and had another cache
        tokenize = LanguageModelingTokenizer.__call__
        earlier_release.setattr(LanguageModelingTokenizer, "__call__", lambda self, rows: tokenize(self, rows[:8]))
        earlier_release.setattr(cache, "_LAYOUT_REVISION", 0)
        start("sft", {"signalled": ["SIGTERM", "pause", 3]}, True, **settings)
    assert start("sft", **settings, resume=True)["data"]["train"] == 12
    assert [line["step"] for line in steps("sft")] == [1, 2, 3, 4, 5, 6]
    assert "had 8 training rows and 4 steps" in Path("sft/warnings.jsonl").read_text()
