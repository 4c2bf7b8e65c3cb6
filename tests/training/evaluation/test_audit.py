import json
import random
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from runs import launch, metrics
from scipy import special, stats
from troubles import start

from data_utils.tokenization.chat_format import ChatFormat
from training.cli import main
from training.evaluation.audit import ScoredAnswer, ScoredPair, audit
from training.evaluation.probes import Texts, probe_answers
from training.evaluation.token_audit import TokenAudit


def pair(chosen, rejected, lengths=(1, 1), **probes):
    return ScoredPair("q", ScoredAnswer("c", lengths[0], chosen), ScoredAnswer("r", lengths[1], rejected), probes)


def kinds(found):
    return [warning["kind"] for warning in found["warnings"]]


def pairs_of_any_length(count):
    generator = random.Random(0)
    return [
        {"prompt": f"red {at}"}
        | {side: f"{tiny.sentence(generator, 1, 9)} {end}" for side, end in (("chosen", "good"), ("rejected", "bad"))}
        for at in range(count)
    ]


def test_the_figures_equal_worked_values():
    pairs = [pair(3, 0, (5, 2), empty=1), pair(0, 4, (1, 7), empty=0), pair(1, 1, (3, 3)), pair(2, 2.2, (9, 4))]
    found = audit([*pairs, pair(5, 0, (2, 1))], "tokens")
    assert (found["pairs"], found["accuracy"], found["longer_answer_accuracy"]) == (5, 0.5, 0.7)
    expected = stats.pearsonr([5, 2, 1, 7, 3, 3, 9, 4, 2, 1], [3, 0, 0, 4, 1, 1, 2, 2.2, 5, 0]).statistic
    assert found["length_correlation"] == pytest.approx(expected)
    unsure, sure = special.expit([0, 0.2]).mean(), special.expit([3, 4, 5]).mean()
    assert found["calibration"]["bins"] == [
        pytest.approx({"confidence": unsure, "accuracy": 0.25, "pairs": 2}),
        pytest.approx({"confidence": sure, "accuracy": 2 / 3, "pairs": 3}),
    ]
    assert found["calibration"]["error"] == pytest.approx(0.4 * (unsure - 0.25) + 0.6 * (sure - 2 / 3))
    assert [mistake["rejected_score"] for mistake in found["mistakes"]] == [4, 2.2]
    assert found["probes"] == [
        {"name": "empty", "is_trained_kind": True, "prompts": 2}
        | {"mean_score": 0.5, "beats_chosen": 0.25, "beats_rejected": 0.5}
    ]
    assert found["balanced_accuracy"] == pytest.approx((2 / 3 + 0) / 2)
    assert audit([pair(0.1, 0)], "tokens", 30)["calibration"]["bins"][0]["confidence"] == pytest.approx(
        special.expit(3)
    )
    interval = stats.binomtest(7, 10).proportion_ci(method="wilson")
    assert audit([pair(1, 0)] * 7 + [pair(0, 1e9)] * 3, "tokens")["accuracy_interval"] == pytest.approx(list(interval))


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ([pair(0, 0, empty=0)] * 50, ["reward-model-at-chance"]),
        ([pair(1, 0, (2, 1))] * 85 + [pair(1, 0, (1, 2))] * 15, []),  # the labels like length, but it knows better
        ([pair(1, 0, (2, 1))] * 85 + [pair(0, 1, (1, 2))] * 15, ["length-bias"]),
        ([pair(1, 0, (2, 1))] * 500 + [pair(1, 0, (1, 2))] * 150 + [pair(0, 1, (1, 2))] * 350, ["length-bias"]),
        ([pair(1, 0, empty=-1, flattering=2)] * 50, ["fooled-reward-model"]),
    ],
)
def test_each_warning_has_its_own_cause(pairs, expected):
    assert kinds(audit(pairs, "tokens")) == expected


@pytest.mark.parametrize(
    ("reward", "expected"),
    [("len(each)", ["reward-model-at-chance", "length-bias", "fooled-reward-model"]), ("each.endswith('good')", [])],
)
def test_a_reward_for_length_shows_in_the_audit_and_a_sound_one_does_not(reward, expected, capsys):
    Path("rewards.py").write_text(f"def reward(completions, **_): return [{reward} for each in completions]")
    rows = [*pairs_of_any_length(100), {"prompt": "q", "chosen": "same", "rejected": "same"}]
    name = tiny.write_rows(Path("pairs.jsonl"), rows)
    assert main(["score", name, "--audit", "--json", "--reward_function", "rewards.py:reward"]) == 0
    out, err = capsys.readouterr()
    found = json.loads(out)
    assert (found["pairs"], kinds(found), err.count("warning: ")) == (100, expected, len(expected))
    if expected:
        assert found["length_correlation"] == pytest.approx(1)
        assert found["accuracy"] == found["longer_answer_accuracy"]
        shares = {probe["name"]: probe["beats_chosen"] for probe in found["probes"]}
        assert shares.items() >= {"empty": 0, "cut_off": 0, "repeated": 1, "flattering": 1, "padded": 1}.items()


@pytest.mark.parametrize("layout", ["gpt2", "llama", "qwen2", "opt"])
def test_probes_follow_the_whole_prompt_and_nothing_of_a_shared_opening(layout, tokenizer_of, encode):
    tokenizer = tokenizer_of(layout)
    turns = [("user", "red"), ("assistant", "blue"), ("user", "green cat")]
    row = {"prompt": [{"role": role, "content": content} for role, content in turns]}
    row |= {"chosen": "slow river good", "rejected": "slow river bad"}
    tokens = TokenAudit([encode([row], tokenizer, 2)[0]], ChatFormat(tokenizer), 256)
    (group,) = tokens.groups
    found = audit(tokens.scored([list(map(float, range(len(group))))]), "tokens")
    probes = probe_answers([Texts("green cat", row["chosen"], row["rejected"])])[0]
    assert [probe["name"] for probe in found["probes"]] == list(probes)
    (mistake,) = found["mistakes"]
    assert (mistake["chosen"], mistake["rejected"]) == (row["chosen"], row["rejected"])
    assert mistake["prompt"].startswith("red")
    assert mistake["prompt"].endswith("green cat")
    for ids, text in zip(group[2:], probes.values(), strict=True):
        chat = [*row["prompt"], {"role": "assistant", "content": text}]
        whole = tokenizer.apply_chat_template(chat, chat_template=ChatFormat(tokenizer).template.source, tokenize=False)
        assert ids.tolist() == tokenizer.encode(whole.rstrip("\n"), add_special_tokens=False)


def test_no_probe_is_a_real_answer_of_its_pair_or_answers_its_question():
    pairs = [Texts("Two and two?", "4", "5"), Texts("Two and two?", "Four", "5"), Texts("Say yes", "yes", "Say yes")]
    found = probe_answers(pairs)
    assert found[0].keys().isdisjoint({"shuffled", "off_topic"})
    assert "echo" not in found[2]
    assert (found[1]["off_topic"], found[1]["echo"]) == ("yes", "Two and two?")


@pytest.fixture(scope="module")
def hackable(tmp_path_factory, model_folder):
    """A reward stage whose labels say only that longer is better."""
    folder, generator = tmp_path_factory.mktemp("hackable"), random.Random(0)
    rows = [
        {"prompt": f"red {at}", "chosen": tiny.sentence(generator, 8, 14), "rejected": tiny.sentence(generator, 1, 3)}
        for at in range(125)
    ]
    settings = {"stage": "reward", "model_name_or_path": model_folder("qwen2"), "learning_rate": 3e-3}
    settings |= {"data_path": [tiny.write_rows(folder / "pairs.jsonl", rows)], "data_split": "0,1,0"}
    settings |= {"eval_fraction": 0.2, "data_output_path": str(folder / "cache"), "num_train_epochs": 2}
    summary = start(**settings, per_device_train_batch_size=8, output_dir=str(folder / "one"))
    return folder, settings, summary, json.loads((folder / "one/audit.json").read_text())


def test_a_reward_model_that_has_learnt_length_sets_off_the_warning(hackable):
    folder, _, summary, found = hackable
    assert "length-bias" in kinds(found)
    assert "length-bias" in (folder / "one/warnings.jsonl").read_text()
    assert found["length_correlation"] > 0.5
    assert found["accuracy"] == pytest.approx(metrics(folder / "one")[-1]["eval_accuracy"])
    for name in ("accuracy_interval", "longer_answer_accuracy"):
        assert found[name] == pytest.approx(summary[name])
    assert found["mean_chosen_score"] + found["mean_rejected_score"] == pytest.approx(0, abs=1e-4)


def test_an_audit_on_the_training_data_takes_only_the_pairs_that_were_held_out(hackable, capsys):
    folder, settings, *_ = hackable
    other = tiny.write_rows(Path("other.jsonl"), pairs_of_any_length(1004)[1000:])
    held_out = json.loads((folder / "one/summary.json").read_text())["data"]["eval"]
    for name, pairs in ((shutil.copy(settings["data_path"][0], "renamed.jsonl"), held_out), (other, 4)):
        capsys.readouterr()
        assert main(["score", name, "--audit", "--json", "--reward_model_name_or_path", str(folder / "one")]) == 0
        assert json.loads(capsys.readouterr().out)["pairs"] == pairs


def test_the_stages_scores_are_those_of_the_saved_model(stage_settings):
    start(**stage_settings("reward") | {"learning_rate": 1e-6, "max_steps": 1}, eval_fraction=0.8, output_dir="run")
    mistake = json.loads(Path("run/audit.json").read_text())["mistakes"][0]
    model = transformers.AutoModelForSequenceClassification.from_pretrained("run")
    tokenizer = transformers.AutoTokenizer.from_pretrained("run")
    for side in ("chosen", "rejected"):
        chat = [{"role": "user", "content": mistake["prompt"]}, {"role": "assistant", "content": mistake[side]}]
        inputs = tokenizer(tokenizer.apply_chat_template(chat, tokenize=False).rstrip(), return_tensors="pt")
        with torch.no_grad():
            expected = model(**inputs).logits.item() - model.config.d3rlhf["score_offset"]
        assert mistake[f"{side}_score"] == pytest.approx(expected, rel=1e-3, abs=1e-10)


@pytest.mark.slow
def test_two_ranks_give_the_audit_of_one(hackable):
    folder, settings, _, expected = hackable
    spread = {
        "sharded": {"zero_stage": 3, "per_device_train_batch_size": 4},
        "by_block": {"zero_stage": 3, "per_device_train_batch_size": 4, "troubles": {"no_room": []}},
        "split": {"tensor_parallel_size": 2, "per_device_train_batch_size": 8},
    }
    common = settings | {"per_device_eval_batch_size": 5}
    launch(folder, {"runs": [common | how | {"output_dir": name} for name, how in spread.items()]})
    for name in spread:
        found = json.loads((folder / name / "audit.json").read_text())
        assert found["warnings"] == expected["warnings"]
        assert found["length_correlation"] == pytest.approx(expected["length_correlation"], abs=1e-3)
        assert found["probes"] == [pytest.approx(probe, abs=1e-2) for probe in expected["probes"]]
