import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import tiny
import torch
import transformers
import yaml
from runs import flags
from scipy import stats
from troubles import start

from data_utils import create_prompt_dataset
from data_utils.examples.conversation import Turn
from data_utils.tokenization.truncation import PromptTokenizer
from training.cli import main
from training.evaluation.comparison import notes_on_verdicts, side_by_side
from training.evaluation.figures import distinct_share
from training.folders.ownership import own_files
from training.models.loading import ModelSource
from training.rewards.classifier import TextRewardModel
from training.rewards.sample import Sample

FUNCTIONS = "def characters(completions, **_): return [len(each) for each in completions]"
BY_LENGTH = ["--reward_function", "rewards.py:characters"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, stage_settings):
    folder = tmp_path_factory.mktemp("trained") / "output"
    settings = stage_settings("train") | {"eval_fraction": 0.4, "data_seed": 7, "max_steps": 1}
    start(**settings, output_dir=str(folder))
    return folder, settings


@pytest.fixture
def evaluate(capsys):
    Path("rewards.py").write_text(FUNCTIONS)

    def call(*arguments):
        capsys.readouterr()
        assert main(["eval", *arguments, "--output", "eval.json", "--overwrite"]) == 0
        return json.loads(Path("eval.json").read_text()), capsys.readouterr().out

    return call


@pytest.fixture
def moved(trained):
    """The run, copied to where the commands look by default. Returns a way to edit a stage's settings."""
    shutil.copytree(trained[0], "output")

    def edit(stage, **values):
        path = Path("output", stage, "config.yaml")
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | values))

    return edit


def two_models(model, baseline, prompts, **others):
    rows = tiny.write_rows(Path("prompts.jsonl"), [{"prompt": prompt} for prompt in prompts])
    named = flags(model_name_or_path=model, baseline_model_name_or_path=baseline, data_path=rows, **others)
    return [*named, "--all_rows", *BY_LENGTH]


def test_each_model_tokenizes_the_prompts_once_though_the_limits_are_derived(model_folder, evaluate):
    arguments = two_models(model_folder("gpt2"), model_folder("opt"), ["red blue", "green"], max_prompt_seq_len=240)
    with mock.patch.object(PromptTokenizer, "__call__", autospec=True, side_effect=PromptTokenizer.__call__) as calls:
        found, _ = evaluate(*arguments)
    assert found["prompts"] == 2
    assert calls.call_count == 2


@pytest.mark.slow
def test_with_no_flags_it_follows_the_run_to_its_held_out_prompts_baseline_and_reward(trained, moved, evaluate):
    found, out = evaluate()
    tokenizer = transformers.AutoTokenizer.from_pretrained("output/sft")
    _, held_out = create_prompt_dataset(
        -1, trained[1]["data_path"], "1,1,1", None, 3, 7, tokenizer, 256, eval_fraction=0.4
    )
    prompts = [tokenizer.decode(held_out[at]["prompt"]).split("\n")[1].partition("<")[0] for at in range(len(held_out))]
    assert [row["prompt"] for row in found["answers"]] == prompts
    assert found["baseline"]["name"] == str(Path("output/sft").resolve())
    assert (found["judge"]["model"], found["judge"]["trained_on"]) == (str(Path("output/reward").resolve()), True)
    assert "was trained on this reward" in out
    assert found["settings"]["max_answer_seq_len"] == 12
    assert evaluate("output")[0] == found
    assert not evaluate(*BY_LENGTH)[0]["judge"]["trained_on"]
    assert "another --data_seed" in evaluate("--data_seed", "8")[1]


def test_a_run_without_ppo_is_judged_on_its_own_held_out_side_by_the_reward_beside_it(trained, moved, evaluate):
    moved("sft", data_split="1,0,0")
    found, out = evaluate("output/sft", "--max_answer_seq_len", "4")
    assert "12 held-out prompts of the sft phase" in out  # of that split's 23, the run has trained on many
    assert found["overlap"] == 0
    assert found["baseline"]["name"] == trained[1]["model_name_or_path"]
    assert (found["judge"]["model"], found["judge"]["trained_on"]) == (str(Path("output/reward").resolve()), False)


def test_a_dpo_run_is_held_against_its_start(trained, moved, evaluate):
    assert main(["dpo", "--max_steps", "1", "--learning_rate", "1e-2"]) == 0
    found, out = evaluate("output/dpo", "--max_answer_seq_len", "4")
    assert found["baseline"]["name"] == str(Path("output/sft").resolve())
    assert "held-out prompts of the ppo phase" in out
    assert found["kl"] != 0
    everything = ["--all_rows", "--data_path", *trained[1]["data_path"], "--max_eval_rows", "2"]
    assert "includes prompts that it was trained on" in evaluate(*everything)[1]


def test_a_run_on_a_function_alone_is_judged_by_that_function_alone(moved, evaluate):
    settings = flags(output_dir="output/own", max_steps=1, max_answer_seq_len=4, length_penalty=0.5)
    assert main(["ppo", *settings, *BY_LENGTH]) == 0
    judge = evaluate("output/own", *BY_LENGTH)[0]["judge"]
    assert (judge["model"], judge["weights"], judge["trained_on"]) == (None, {"characters": 1, "length": -0.5}, True)


@pytest.mark.parametrize("key", ["reward_function", "dataset_module"])
def test_code_that_only_a_models_config_names_is_not_run(key, moved, evaluate, capsys):
    Path("theirs.py").write_text(f"open('ran', 'w').close()\n{FUNCTIONS}")
    value = "theirs.py:characters" if key == "reward_function" else "theirs.py"
    moved("ppo", **{key: [value]})
    assert main(["eval"]) == 2
    assert "not run unasked" in capsys.readouterr().err
    assert not Path("ran").exists()
    found, _ = evaluate(f"--{key}", value)
    assert list(found["judge"]["weights"]) == (["model", "characters"] if key == "reward_function" else ["model"])


def test_the_figures_follow_from_the_answers(model_folder, evaluate, tmp_path):
    model = tiny.stopping_early(model_folder("qwen2"), tmp_path / "early")
    found, out = evaluate(*two_models(model, model_folder("llama"), tiny.WORDS, max_answer_seq_len=10, show_rows=16))
    ours, theirs = ([len(row[side]["text"]) for row in found["answers"]] for side in ("model", "baseline"))
    wins = sum((a > b) + (a == b) / 2 for a, b in zip(ours, theirs, strict=True))
    assert (found["format_version"], found["prompts"], found["win_rate"]) == (1, 16, wins / 16)
    assert found["win_rate_interval"][0] < found["win_rate"] < found["win_rate_interval"][1]
    assert found["model"]["reward_interval"] == pytest.approx(
        stats.t.interval(0.95, 15, sum(ours) / 16, stats.sem(ours))
    )
    assert 0 < found["model"]["eos_rate"] == sum(row["model"]["stopped"] for row in found["answers"]) / 16 < 1
    assert found["kl"] is None
    assert "different vocabularies" in out
    assert not "".join(row["baseline"]["text"] for row in found["answers"]).isprintable()
    assert not [each for each in out if each != "\n" and (each < " " or "\x7f" <= each <= "\x9f")]


def test_a_model_ties_with_itself(model_folder, evaluate):
    found, _ = evaluate(*two_models(model_folder("bloom"), model_folder("bloom"), tiny.WORDS, max_answer_seq_len=4))
    assert (found["win_rate"], found["ties"], found["kl"]) == (0.5, 16, 0)


def test_each_model_answers_in_its_own_format_as_plain_transformers_does(model_folder, evaluate):
    folders = {"model": model_folder("qwen2"), "baseline": model_folder("llama")}
    found, _ = evaluate(*two_models(*folders.values(), ["red cat"], max_answer_seq_len=6, temperature=0))
    for side, folder in folders.items():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        chat = [{"role": "user", "content": "red cat"}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        ids = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(**inputs, max_new_tokens=6)
        expected = tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        assert found["answers"][0][side]["text"] == expected.removeprefix(" ")


def test_kl_is_the_log_ratio_that_plain_transformers_gives(model_folder, evaluate):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder("gpt2"))
    model, other = (transformers.AutoModelForCausalLM.from_pretrained(model_folder("gpt2")) for _ in range(2))
    other.transformer.ln_f.weight.data *= 0.5
    for each in (other, tokenizer):
        each.save_pretrained("other")
    settings = {"max_answer_seq_len": 5, "temperature": 0.7, "per_device_eval_batch_size": 2}
    arguments = two_models(model_folder("gpt2"), "other", ["red", "blue cat dog", "tree"], **settings)
    Path("rewards.py").write_text(
        "import json\ndef characters(completion_ids):\n"
        "    open('ids.json', 'w').write(json.dumps(completion_ids))\n    return [0] * len(completion_ids)"
    )
    found, _ = evaluate(*arguments)
    ratios = []
    for row, answer in zip(found["answers"], json.loads(Path("ids.json").read_text()), strict=False):
        ids = torch.tensor([tokenizer.encode(f"\n\nHuman: {row['prompt']}\n\nAssistant:") + answer])
        with torch.no_grad():
            own, theirs = ((each(ids).logits[0, -len(answer) - 1 : -1] / 0.7).log_softmax(1) for each in (model, other))
        ratios.append(float((own - theirs)[range(len(answer)), answer].sum()))
    assert [row["log_ratio"] for row in found["answers"]] == pytest.approx(ratios, abs=1e-4)
    assert found["kl"] == pytest.approx(sum(ratios) / 3, abs=1e-4)


def new_prompts(count=12):
    rows = [{"prompt": f"{word} again"} for word in tiny.WORDS[:count]]
    return ["--data_path", tiny.write_rows(Path("new.jsonl"), rows), "--all_rows", "--max_answer_seq_len", "6"]


def other_reward(rows):
    data = tiny.write_rows(Path("other.jsonl"), rows)
    settings = flags(model_name_or_path="output/sft", output_dir="other", max_steps=1, learning_rate=1e-2)
    assert main(["reward", *settings, "--data_path", data, "--data_split", "0,1,0", "--eval_fraction", "0"]) == 0


@pytest.mark.slow
def test_a_judge_gives_the_win_rate_beside_the_runs_own_reward_and_passes_over_its_own_prompts(moved, evaluate):
    other_reward([{"prompt": f"{word} again", "chosen": "good", "rejected": "bad"} for word in tiny.WORDS[:4]])
    arguments = [*new_prompts(), "--baseline_model_name_or_path", tiny.save_tiny_model("gpt2", Path("gpt2"))]
    found, out = evaluate(*arguments, "--judge", "other")
    assert (found["prompts"], found["dropped"]) == (8, {"the judge was trained on it": 4})
    assert (found["judge"]["independent"], found["judge"]["shared_prompts"]) == (True, 0)
    assert "model-labelled" in out
    assert out.count("length-controlled win rate") == 2
    assert found["own_reward"]["trained_on"]
    own = [row["model"]["reward"] > row["baseline"]["reward"] for row in found["answers"]]
    assert found["own_reward"]["wins"] == sum(own)
    assert found["wins"] == sum(row["judge"]["margin"] > 0 for row in found["answers"])
    plain = TextRewardModel(ModelSource("other", "--judge"))
    plain.load(torch.float32, torch.device("cpu"), 1)
    for side in ("model", "baseline"):
        samples = [Sample((Turn("user", row["prompt"]),), row[side]["text"]) for row in found["answers"]]
        assert [row["judge"][side] for row in found["answers"]] == pytest.approx(plain(samples), abs=1e-4)


@pytest.mark.slow
def test_a_judge_from_the_run_or_its_pairs_is_not_independent(moved, evaluate):
    other_reward(tiny.pairs(57))
    Path("copy").mkdir()
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(Path("output/ppo/critic", name), "copy")
    shutil.copytree("output/reward", "renamed")
    for judge in ("output/reward", "renamed", "output/ppo/critic", "copy", "other"):
        found, out = evaluate(*new_prompts(2), "--judge", judge)
        assert (found["judge"]["independent"], found["judge"]["trained_on"]) == (False, judge != "other")
        assert "The judge is not independent" in out
    assert "trained on 100.0% of the prompts that the run's preferences came from" in out
    assert 0 < found["judge"]["shared_prompts"] < 0.5


def test_a_chat_model_judges_two_models_that_have_no_reward(model_folder, evaluate):
    models = flags(model_name_or_path=model_folder("gpt2"), baseline_model_name_or_path=model_folder("opt"))
    found, out = evaluate(*models, *new_prompts(4), "--judge", model_folder("qwen2"))
    assert (found["judge"]["kind"], found["judge"]["independent"], found["own_reward"]) == ("chat model", True, None)
    assert found["judge"]["order_agreement"] == sum(row["judge"]["orders_agree"] for row in found["answers"]) / 4
    assert "both orders" in out


def test_best_of_n_picks_by_the_reward_among_draws_that_the_baseline_does_not_share(model_folder, evaluate):
    Path("rewards.py").write_text(
        "import json\ndef characters(completions):\n"
        "    open('seen.json', 'w').write(json.dumps(completions))\n    return list(map(len, completions))"
    )
    arguments = [model_folder("qwen2"), *new_prompts(), *BY_LENGTH]
    plain, _ = evaluate(*arguments)
    found, _ = evaluate(*arguments, "--best_of", "3")
    seen = json.loads(Path("seen.json").read_text())
    assert len(set(seen)) == len(seen) == 4 * 12
    for at, row in enumerate(found["answers"]):
        assert row["model"]["text"] == max(seen[3 * at : 3 * at + 3], key=len)
        assert row["baseline"]["text"] == plain["answers"][at]["model"]["text"]
    assert found["win_rate"] > found["length_controlled_win_rate"] == 0.5
    assert (found["kl"], found["judge"]["independent"]) == (None, False)


@pytest.mark.slow
def test_the_report_shows_each_judge_until_the_model_is_replaced(moved, evaluate, model_folder):
    judge = model_folder("opt", True)
    data = new_prompts()
    Path("new.jsonl").chmod(0o600)
    for _ in range(2):
        found, _ = evaluate(*data, "--judge", judge)
    evaluate("output/sft", "--best_of", "2", "--max_answer_seq_len", "4")
    evaluate()
    record = Path("output/ppo/comparisons.json")
    assert len(json.loads(record.read_text())["comparisons"]) == 2
    assert record.name in own_files(record.parent)
    for path in (record, Path("output/report.html"), Path("output/ppo/report.html")):
        assert not path.stat().st_mode & 0o077
    page = Path("output/report.html").read_text()
    assert "SFT, best of 2 against" in page
    assert " to ".join(f"{end:.1%}" for end in found["length_controlled_win_rate_interval"]) in page
    assert all(found["answers"][at]["prompt"] in page for at in found["examples"])
    assert f"Judged by {judge}" in page
    shutil.copy("output/sft/model.safetensors", "output/ppo/actor")
    assert main(["report", "output"]) == 0
    assert f"Judged by {judge}" not in Path("output/report.html").read_text()


def test_a_folder_that_cannot_take_the_record_is_no_error(moved, evaluate):
    record = Path("output/ppo/comparisons.json")
    record.write_text("mine")
    assert "does not show this comparison" in evaluate(*new_prompts(2))[1]
    assert record.read_text() == "mine"
    record.unlink()
    evaluate(*new_prompts(2))
    shutil.copy("eval.json", record)  # under a name that is now on the run's list
    evaluate(*new_prompts(2))
    assert "answers" in json.loads(record.read_text())
    record.unlink()
    with mock.patch("training.folders.files.write_atomically", side_effect=PermissionError):
        assert "does not show this comparison" in evaluate(*new_prompts(2))[1]


@pytest.mark.parametrize(
    ("own", "agreement", "note"), [([0.7, 0.8], None, "hacking"), ([0.55, 0.7], 0.9, ""), ([0.7, 0.8], 0.2, "place")]
)
def test_a_gap_between_the_reward_and_a_sound_judge_is_named(own, agreement, note):
    summary = {"win_rate_interval": [0.45, 0.6], "own_reward": {"win_rate_interval": own}}
    notes = notes_on_verdicts(summary | {"judge": {"order_agreement": agreement}})
    assert [note in each for each in notes] == [True] * bool(note)


def test_distinct_n_grams_and_columns_of_wide_characters():
    assert distinct_share(["A cat, a cat", "a dog"], 2) == 3 / 4
    assert distinct_share(["好好好"], 1) == 1 / 3
    assert distinct_share(["one"], 2) is None
    assert list(side_by_side("好好\nab", "\x1b", 43)) == ["好好" + " " * 16 + " | \\x1b", "ab" + " " * 18 + " |"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--all_rows", "--all_rows needs --data_path"),
        ("--all_rows --data_path x.jsonl --data_split 1,1,1", "--data_split has no effect"),
        ("--eval_fraction 0", "with --all_rows"),
        ("--max_answer_seq_len 256", "only 256 positions"),
        ("--max_prompt_seq_len 2", "No prompt is left"),
        ("--baseline_model_name_or_path output/reward", "is a reward model"),
        ("--reward_model_name_or_path output/sft", "has no trained head"),
        ("--output output/summary.json", "pass --overwrite"),
        ("./nowhere", "does not exist"),
        ("nobody/model", "has no reward of its own"),
        ("--alone --baseline_model_name_or_path output/sft", "no effect with --alone"),
        ("--temperature 0 --samples_per_prompt 2", "no effect at --temperature 0"),
        ("--judge ./nowhere", "give --judge a Hub name"),
        ("--judge output/reward --alone", "there is no baseline"),
        ("--judge output/reward --judge_label kind", "none is --judge_label kind"),
        ("--judge output/sft --judge_label kind", "no classifier"),
        ("--best_of 2 --temperature 0", "no effect at --temperature 0"),
        ("--reward_function math", 'needs a column "answer"'),
    ],
)
def test_a_mistake_gives_one_message(arguments, message, moved, capsys):
    capsys.readouterr()
    assert main(["eval", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(("interval", "count"), [([0.1, 0.46], 1), ([0.3, 0.6], 0), (None, 0)])
def test_a_clear_loss_is_noted(interval, count):
    assert len(list(notes_on_verdicts({"judge": {}, "win_rate_interval": interval}))) == count
