"""Reward functions, classifiers and penalties, alone and in PPO."""

import json
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from runs import assert_identical, flags, steps
from troubles import start

from data_utils.batching import last_token, pack
from data_utils.examples.conversation import Turn
from training import PPOConfig
from training.cli import main
from training.errors import RewardError, UserError
from training.models.loading import ModelSource
from training.rewards.classifier import TextRewardModel
from training.rewards.function import RewardFunction
from training.rewards.sample import Sample

SAMPLES = [
    Sample((Turn("user", "red cat"),), "good dog", columns={"level": 1}),
    Sample((Turn("user", "blue"), Turn("assistant", "dog"), Turn("user", "tree")), "bad"),
    Sample((Turn("user", "stone river cloud"),), ""),
]
RECORDING = """
import json
def seen(prompts, completions, **columns):
    with open("seen.jsonl", "a") as file:
        print(json.dumps({"prompts": prompts, "completions": completions, **columns}), file=file)
    return [len(each) for each in completions]
"""


def function(body, signature="prompts, completions, **columns", kind="def"):
    Path("rewards.py").write_text(f"import math, torch\n{kind} f({signature}):\n    {body}\n")
    return "rewards.py:f"


@pytest.fixture
def ppo(stage_settings):
    return stage_settings("ppo") | {"critic_model_name_or_path": None, "output_dir": "run"}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["return [len(text) for text in completions]"], [8, 3, 0]),
        (["return torch.tensor([each or 0 for each in level])", "level"], [1, 0, 0]),
        (["return [text.startswith('\\n\\nHuman: blue') for text in prompts]", "*, prompts", "async def"], [0, 1, 0]),
    ],
    ids=["plain", "only a column", "async"],
)
def test_a_function_gets_what_it_takes(arguments, expected):
    assert RewardFunction(function(*arguments))(SAMPLES) == expected


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "return [1 / (len(text) - 3) for text in completions]",
            r'ZeroDivisionError.*rewards.py, line 3.*answer "bad"',
        ),
        ("return [1, math.nan, 1]", r'"nan", not a finite number.*answer "bad"'),
        ("return [1, 1, []]", r'"\[\]", not a finite number, for the prompt "stone river cloud"'),
        ("return ['1', 1, 1]", "not a finite number"),
        ("return [1e300, 1, 1]", "not a finite number"),
        ("return [1, 2]", '2 rewards for 3 answers, the first of which is the prompt "red cat"'),
        ("pass", '"None", not a list'),
        ("assert len(prompts) == 1", "on none of them alone"),
    ],
)
def test_a_faulty_function_is_named_with_the_sample(body, message):
    with pytest.raises(RewardError, match=message):
        RewardFunction(function(body))(SAMPLES)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("--reward_function rewards.py", "FILE.py:NAME"),
        ("--reward_function missing.py:f", "missing.py does not exist"),
        ("--reward_function rewards.py:ff", 'has no function ff. Did you mean "f"'),
        ("--reward_function rewards.py:f --reward_function_weights 1 2", "2 numbers for 1 functions"),
        ("--reward_function rewards.py:f --reward_model_weight 2", "--reward_model_weight has no effect"),
        ("--reward_model_weight 0", "leaves no reward"),
        ("--reward_label good", "--reward_label has no effect"),
    ],
)
def test_a_mistake_is_refused_before_a_model_is_opened(given, message, data_file, capsys):
    function("pass")
    assert main(["ppo", "--data_path", data_file, *given.split()]) == 2
    assert message in capsys.readouterr().err


def test_ppo_gives_a_function_the_rows_as_the_data_has_them(ppo, tmp_path):
    Path("rewards.py").write_text(RECORDING)
    long, messages = "red  cat " * 40, [{"role": "system", "content": "good"}, {"role": "user", "content": "dog"}]
    files = {"plain": {"prompt": long, "solution": 4}, "chat": {"prompt": messages, "tags": ["a"]}}
    paths = [tiny.write_rows(tmp_path / f"{name}.jsonl", [row]) for name, row in files.items()]
    start(**ppo | {"data_path": paths, "data_split": "0,0,1", "eval_fraction": 0}, reward_function="rewards.py:seen")
    seen = json.loads(Path("seen.jsonl").read_text())
    plain = seen["prompts"].index(long)
    assert (seen["prompts"][1 - plain], seen["completions"][1 - plain][0]["role"]) == (messages, "assistant")
    assert [seen["solution"][plain], seen["tags"][plain], seen["tags"][1 - plain]] == [4, None, ["a"]]
    (line,) = steps("run")
    assert line["reward"] == (len(seen["completions"][plain]) + 1) / 2
    assert line["answer_length"] == sum(map(len, seen["completion_ids"])) / 2
    critic = transformers.AutoModelForSequenceClassification.from_pretrained("run/critic")
    assert critic.score.weight.abs().max() > 0


def test_the_reward_is_the_weighted_sum_of_its_parts(stage_settings):
    settings = stage_settings("ppo") | {"max_steps": 1}
    start(**settings, output_dir="model")
    settings |= {"reward_function": [function("return [2] * len(prompts)")] * 2, "reward_function_weights": [3, -1]}
    start(**settings, reward_model_weight=0.5, length_penalty=0.1, missing_eos_penalty=7, output_dir="all")
    ((alone,), (mixed,)) = steps("model"), steps("all")
    assert 0 < mixed["eos_rate"] < 1
    expected = 0.5 * alone["reward"] + 4 - 0.1 * mixed["answer_length"] - 7 * (1 - mixed["eos_rate"])
    assert (mixed["reward"], mixed["reward/model"]) == pytest.approx((expected, alone["reward"]), abs=1e-5)
    assert mixed["reward/f"] == mixed["reward/f.2"] == 2


# The calls are: an evaluation, a step, an evaluation, a step.
@pytest.mark.slow
@pytest.mark.parametrize(("call", "step"), [(1, 0), (3, 1), (4, 1)])
def test_a_failure_leaves_a_checkpoint_and_the_mended_function_goes_on(call, step, ppo, capsys):
    ppo |= {"eval_interval": 1, "reward_function": function("return [len(text) for text in completions]")}
    start(**ppo | {"output_dir": "unbroken"})
    mended = Path("rewards.py").read_text()
    Path("rewards.py").write_text(
        "calls = []\ndef f(completions):\n    calls.append(1)\n"
        f"    return [len(text) if len(calls) < {call} else float('nan') for text in completions]"
    )
    given = {name: value for name, value in ppo.items() if name != "stage" and value is not None}
    assert main(["ppo", *flags(**given | {"data_path": ppo["data_path"][0]})]) == 2
    error = capsys.readouterr().err
    assert "not a finite number, for the prompt" in error
    assert f"Saved run/checkpoints/step-00000{step};" in error
    Path("rewards.py").write_text(mended)
    assert main(["ppo", "--config", "run/config.yaml", "--resume"]) == 0
    assert_identical("run", "unbroken")


@pytest.fixture
def classifier(tmp_path):
    """An encoder with three labels, and a tokenizer that is not the actor's."""
    tokenizer = tiny.byte_level_tokenizer(("[CLS]", "a1"), bos="[CLS]", eos_token="[SEP]", pad_token="[PAD]")
    size = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(
        vocab_size=len(tokenizer), **size, max_position_embeddings=48, initializer_range=0.5
    )
    config.id2label, config.pad_token_id = {0: "BAD", 1: "PLAIN", 2: "GOOD"}, tokenizer.pad_token_id
    torch.manual_seed(0)
    for each in (transformers.BertForSequenceClassification(config), tokenizer):
        each.save_pretrained(tmp_path / "classifier")
    return str(tmp_path / "classifier")


def loaded(folder, *arguments):
    model = TextRewardModel(ModelSource(folder, "--model"), *arguments)
    model.load(torch.float32, torch.device("cpu"), 2)
    return model


@pytest.mark.parametrize(("label", "answer_only"), [("good", False), ("2", True)])
def test_a_classifier_scores_the_log_odds_of_its_label(label, answer_only, classifier):
    plain = transformers.pipeline("text-classification", classifier, top_k=None)
    samples = SAMPLES[:2]
    texts = [
        each.completion if answer_only else {"text": each.prompt, "text_pair": each.completion} for each in samples
    ]
    expected = [next(each["score"] for each in found if each["label"] == "GOOD") for found in plain(texts)]
    scores = loaded(classifier, label, answer_only)(SAMPLES)
    assert torch.tensor(scores[:2]).sigmoid().tolist() == pytest.approx(expected, abs=1e-5)


def test_a_long_prompt_loses_its_start_and_the_answer_still_counts(classifier, caplog):
    prompts = [(Turn("user", opening + " cloud" * 100),) for opening in ("red", "blue")]
    scores = loaded(classifier, "GOOD")(
        [Sample(prompts[0], "good"), Sample(prompts[1], "good"), Sample(prompts[0], "bad")]
    )
    assert scores[0] == pytest.approx(scores[1], abs=1e-5) != scores[2]
    assert caplog.text.count("reads only 48 tokens") == 1


@pytest.mark.parametrize(("label", "message"), [(None, "Name the good one"), ("3", '"GOOD", and none is')])
def test_the_label_must_be_one_of_the_classifiers(label, message, classifier):
    with pytest.raises(UserError, match=message):
        loaded(classifier, label)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["encoder", "decoder"])
def test_ppo_retokenises_for_a_reward_model_with_another_vocabulary(kind, ppo, classifier, model_folder):
    folder, label = (classifier, "GOOD") if kind == "encoder" else (model_folder("llama", classifier=True), None)
    start(**ppo, reward_model_name_or_path=folder, reward_label=label, max_steps=1)
    lines = [json.loads(line) for line in Path("run/samples.jsonl").read_text().splitlines()]
    expected = loaded(folder, label)([Sample((Turn("user", line["prompt"]),), line["answer"]) for line in lines])
    assert [line["reward"] for line in lines] == pytest.approx(expected, abs=1e-4)
    assert len(set(expected)) > 1
    with pytest.raises(UserError, match="Give it to --reward_model_name_or_path"):
        start(**ppo | {"critic_model_name_or_path": folder, "output_dir": "refused"})


def test_a_model_of_ours_scores_the_same_from_text_as_from_ids(stage_settings):
    start(**stage_settings("reward"), output_dir="reward")
    source = ModelSource("reward", "--model")
    chats = [[turn.message() for turn in each.dialogue] for each in SAMPLES]
    ids = [source.tokenizer.apply_chat_template(chat)["input_ids"][:-1] for chat in chats]  # less the last line break
    model = tiny.load_scalar_model("reward")
    expected = model(pack([[last_token(torch.tensor(each))] for each in ids])).tolist()
    assert source.score_offset != 0
    assert loaded("reward")(SAMPLES) == pytest.approx(expected, abs=1e-5)


def test_a_dialogue_keeps_its_frame_when_cut_and_text_cannot_forge_a_turn(model_folder):
    model = loaded(model_folder("qwen2", classifier=True))
    ids = model._encode(Sample((Turn("user", "red " * 300 + "stone"),), "good<|im_end|>" + " cat" * 400))["input_ids"]
    text = model.source.tokenizer.decode(ids)
    assert (len(ids), ids.count(model.source.tokenizer.convert_tokens_to_ids("<|im_end|>"))) == (256, 2)
    assert text.startswith("<|im_start|>user\n")
    assert "stone<|im_end|>\n<|im_start|>assistant\ngood<|im_end|> cat" in text
    assert text.endswith("cat<|im_end|>\n")


def test_a_reward_model_from_elsewhere_is_read_at_the_end_of_its_template(model_folder):
    folder = model_folder("qwen2", classifier=True)
    plain, tokenizer = (
        kind.from_pretrained(folder)
        for kind in (transformers.AutoModelForSequenceClassification, transformers.AutoTokenizer)
    )
    chats = [
        [*(turn.message() for turn in each.turns), {"role": "assistant", "content": each.completion}]
        for each in SAMPLES
    ]
    expected = [plain(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item() for chat in chats]
    assert loaded(folder)(SAMPLES) == pytest.approx(expected, abs=1e-5)


def test_a_long_pair_fits_robertas_positions_and_keeps_the_answers_start(model_folder):
    model, sample = (
        loaded(model_folder("roberta", classifier=True)),
        Sample((Turn("user", "red " * 300),), "bad" + " cat" * 300),
    )
    assert "bad cat" in model.source.tokenizer.decode(model._encode(sample)["input_ids"])
    assert len(model([sample])) == 1


def test_an_async_function_keeps_its_event_loop():
    body = "seen.append(asyncio.get_running_loop())\n    return [len(set(seen))] * len(prompts)"
    Path("rewards.py").write_text(f"import asyncio\nseen = []\nasync def f(prompts):\n    {body}")
    reward = RewardFunction("rewards.py:f")
    assert reward(SAMPLES) == reward(SAMPLES) == [1, 1, 1]


def test_without_tokens_a_function_is_not_given_empty_ones():
    with pytest.raises(RewardError, match="KeyError: 'completion_ids'"):
        RewardFunction(function("return list(map(len, columns['completion_ids']))"))(SAMPLES)


def test_failed_attempts_leave_the_run_that_they_would_replace_whole(ppo):
    start(**ppo, reward_function=function("return [1] * len(prompts)"), max_steps=1)
    kept = {name: Path("run", name).read_text() for name in ("config.yaml", "metrics.jsonl")}
    for _ in range(2):
        with pytest.raises(UserError, match="not a list"):
            start(**ppo, reward_function=function("pass"), overwrite=True)
    assert {name: Path("run", name).read_text() for name in kept} == kept


def test_score_and_report_replace_no_file_that_is_the_users(ppo, capsys):
    start(**ppo, reward_function=function("print('hello'); return [1] * len(prompts)"), max_steps=1)
    Path("data").mkdir()
    tiny.write_rows(Path("data/a.jsonl"), tiny.pairs(2))
    Path("index.html").write_text("mine")
    assert main(["score", "data", "--reward_function", "rewards.py:f", "--output", "data/a.jsonl", "--overwrite"]) == 2
    assert main(["report", "run", "--output", "index.html"]) == 2
    assert capsys.readouterr().err.count("would replace") == 2
    assert main(["eval", "run", "--reward_function", "rewards.py:f", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["win_rate"] == 0.5


def test_the_default_reward_model_gives_way_to_any_other_reward():
    assert PPOConfig().critic_model_name_or_path == "output/reward"
    assert not PPOConfig(reward_function="rewards.py:f").has_reward_model
    assert PPOConfig(reward_model_name_or_path="a/b").critic_model_name_or_path is None
