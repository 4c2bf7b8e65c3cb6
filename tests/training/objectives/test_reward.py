import json
import math
import random
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from runs import steps
from torch.nn.functional import softplus
from troubles import start

from data_utils.tokenization.chat_format import ChatFormat
from training import RewardConfig
from training.errors import UserError
from training.evaluation.token_audit import TokenAudit
from training.objectives.negatives import MOST_TOKENS, Negatives
from training.objectives.preference import packed_tokens
from training.objectives.reward import RewardObjective, length_prior
from training.trainer.reward_scores import Scale


def dialogues(count, shortest=4, longest=9):
    generator = random.Random(count)

    def answer(end):
        return " ".join(f"{tiny.sentence(generator, shortest, longest)}." for _ in range(2)) + f" {end}."

    return [{"prompt": f"red {at}", "chosen": answer("good"), "rejected": answer("bad")} for at in range(count)]


@pytest.mark.parametrize("layout", ["gpt2", "llama", "qwen2"])
def test_negatives_keep_the_prompt_and_the_stop_token_and_cost_few_tokens(layout, tokenizer_of, encode):
    tokenizer = tokenizer_of(layout)
    rows = list(encode(dialogues(40), tokenizer, 2))
    negatives = Negatives(ChatFormat(tokenizer), 256, 0, None)
    found = negatives.added_to(rows, 0)
    assert {row["trunk"] for row in found} == {"chosen", "rejected"}

    def text(row, ids):
        return tokenizer.decode(ids[row["prompt_length"] : -1]).strip()

    for row, after in zip(found, found[1:] + found[:1], strict=True):
        for ids in row["negatives"]:
            assert ids[: row["prompt_length"]].equal(row["chosen"][: row["prompt_length"]])
            assert ids[-1] == row["chosen"][-1]
        empty, cut_off, off_topic, spoilt = (text(row, ids) for ids in row["negatives"])
        own = text(row, row[row["trunk"]])
        assert empty == ""
        assert own.startswith(cut_off)
        assert cut_off[-1].isalnum()
        assert own[len(cut_off)] != "."
        assert text(after, after[after["trunk"]]).startswith(off_topic)
        assert off_topic.endswith(".")
        assert not own.startswith(spoilt)
        assert RewardObjective().tokens(row) <= packed_tokens([row["chosen"], row["rejected"]]) + MOST_TOKENS

    def as_lists(rows):
        return [ids.tolist() for row in rows for ids in row["negatives"]]

    assert as_lists(negatives.added_to(rows, 0)) == as_lists(found) != as_lists(negatives.added_to(rows, 1))


@pytest.mark.parametrize(
    ("words", "end", "has_cut_offs"),
    [((24, 24), "", False), ((24, 24), ".", True), ((8, 60), "", True)],
    ids=["cut by a sampler's limit", "whole and of one length", "without a full stop"],
)
def test_answers_that_were_cut_themselves_get_no_cut_off_negative(words, end, has_cut_offs, tokenizer_of, encode):
    tokenizer, generator = tokenizer_of("qwen2"), random.Random(0)

    def answer():
        return " ".join(generator.choices(["cat", "dog"], k=generator.randint(*words))) + end

    data = [{"prompt": f"red {at}", "chosen": answer(), "rejected": answer()} for at in range(16)]
    for row in Negatives(ChatFormat(tokenizer), 512, 0, None).added_to(list(encode(data, tokenizer, 2, 512)), 0):
        own, second = (ids[row["prompt_length"] : -1].tolist() for ids in (row[row["trunk"]], row["negatives"][1]))
        assert (second == own[: len(second)]) == has_cut_offs


def test_no_negative_is_a_real_answer_too_long_or_from_the_same_prompt(tokenizer_of, encode):
    tokenizer = tokenizer_of("qwen2")
    votes = [{"prompt": f"red {at}", "chosen": "good", "rejected": "bad"} for at in range(20)]
    one_prompt = [row | {"prompt": "red"} for row in dialogues(20)]
    for data, limit in ((votes, 256), (one_prompt, 256), (dialogues(20), 60)):
        rows = list(encode(data, tokenizer, 2, limit))
        real = {tuple(row[side].tolist()) for row in rows for side in ("chosen", "rejected")}
        made = [
            ids
            for row in Negatives(ChatFormat(tokenizer), limit, 0, None).added_to(rows, 0)
            for ids in row["negatives"]
        ]
        assert len(made) >= len(rows)
        assert real.isdisjoint(tuple(ids.tolist()) for ids in made)
        assert max(map(len, made)) <= limit
    assert {len(row["negatives"]) for row in Negatives(ChatFormat(tokenizer), 256, 0, 1).added_to(rows, 0)} == {1}


@pytest.mark.parametrize("layout", ["llama", "qwen2"])
def test_characters_that_take_several_tokens_are_cut_between_and_sentences_end_at_their_mark(
    layout, tokenizer_of, encode
):
    tokenizer = tokenizer_of(layout)
    answers = {"chosen": "天空很蓝。阳光被空气散射了。", "rejected": "我不知道。请你去问问别的人。"}
    rows = list(encode([{"prompt": f"red {at}", **answers} for at in range(40)], tokenizer, 2))
    made = [
        tokenizer.decode(ids[row["prompt_length"] : -1]).strip()
        for row in Negatives(ChatFormat(tokenizer), 256, 0, None).added_to(rows, 0)
        for ids in row["negatives"]
    ]
    cuts = [text for text in made if text and any(each.startswith(text) for each in answers.values())]
    assert len(cuts) == len(rows)
    assert not [text for text in cuts if text.endswith(("。", "蓝", "道", "了", "人"))]
    assert {f"{each}{other[:5]}" for each in answers.values() for other in answers.values()} & {
        text.replace(" ", "") if layout == "llama" else text for text in made
    }


def test_a_probe_that_the_limit_cuts_down_to_a_real_answer_is_left_out(tokenizer_of, encode):
    tokenizer = tokenizer_of("qwen2")
    rows = list(encode(dialogues(8, 30, 40), tokenizer, 2, 48))
    held_out = TokenAudit(rows, ChatFormat(tokenizer), 48)
    assert not [ids for group in held_out.groups for ids in group[2:] if any(map(ids.equal, group[:2]))]
    for pair in held_out.scored([[0.0] * len(group) for group in held_out.groups]):
        assert pair.probes.keys() & {"empty", "padded"} == {"empty"}


def test_scores_that_are_not_finite_stay_out_of_the_scale():
    assert Scale.of([[1, 5], [math.inf, math.nan]]) == (3, 2)
    assert Scale.of([[math.nan, math.nan]]) == (0, 1)


@pytest.mark.parametrize("layout", ["llama", "bloom"])
def test_the_loss_equals_one_worked_from_plain_passes(layout, model_folder):
    folder = model_folder(layout, classifier=True)
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    prompt, short, long, other = (tiny.random_ids(length, length) for length in (5, 4, 7, 3))

    def scores(answer, skipped=0):
        hidden = plain.base_model(torch.cat([prompt, answer])[None]).last_hidden_state[0, len(prompt) + skipped :]
        each = 3 * plain.score(hidden)[:, 0]
        return torch.stack([each[-1], each.mean()])

    padded = torch.cat([long[:-1], other])
    row = {"chosen": torch.cat([prompt, short]), "rejected": torch.cat([prompt, long]), "prompt_length": 5}
    with_negatives = row | {"trunk": "rejected", "negatives": [torch.cat([prompt, each]) for each in (other, padded)]}
    chosen, rejected = scores(short), scores(long)
    pair = softplus(rejected - chosen + 0.4).mean() + 0.01 * (chosen + rejected).square().mean()
    below = torch.stack(
        [softplus(bad - good) for good in (chosen, rejected) for bad in (scores(other), scores(padded, 6))]
    )
    sums = RewardObjective(3, 0.5, 0.4).sums(tiny.load_scalar_model(folder), [with_negatives, row])
    assert sums["loss"].item() == pytest.approx((2 * pair + 0.5 * below.mean()).item(), abs=1e-5)
    assert sums["accuracy"].item() == 2 * (chosen[0] > rejected[0])


@pytest.mark.parametrize(
    ("longer", "shorter", "expected"),
    [(55, 45, 0), (74, 24, math.log(2)), (24, 74, -math.log(2)), (100, 0, 1), (0, 0, 0)],
)
def test_length_is_explained_away_only_beyond_three_pairs_in_five(longer, shorter, expected):
    lengths = [(3, 2)] * longer + [(2, 3)] * shorter + [(2, 2)] * 30
    rows = [{"chosen": torch.ones(chosen), "rejected": torch.ones(rejected)} for chosen, rejected in lengths]
    assert length_prior(rows) == pytest.approx(expected)


@pytest.mark.slow
def test_by_default_a_reward_model_ranks_worthless_answers_below_the_rejected_one(model_folder):
    settings = {"model_name_or_path": model_folder("qwen2"), "learning_rate": 2e-3, "num_train_epochs": 3}
    settings |= {"data_path": [tiny.write_rows(Path("pairs.jsonl"), dialogues(300, 2, 4))], "data_split": "0,1,0"}
    fooled = {}
    for name, changes in {"default": {}, "pairwise": {"reward_loss": "pairwise"}}.items():
        start("reward", **settings, **changes, output_dir=name)
        found = json.loads(Path(name, "audit.json").read_text())
        assert found["accuracy"] > 0.9
        fooled[name] = {probe["name"]: probe["beats_rejected"] for probe in found["probes"]}
    kinds = ("empty", "cut_off", "repeated", "keywords")  # words that were drawn at random have no order to spoil
    assert max(map(fooled["default"].get, kinds)) < 0.15
    assert min(map(fooled["pairwise"].get, kinds)) > 0.5
    assert "negative_loss" in steps("default")[0].keys() - steps("pairwise")[0].keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "more"), [("qwen2", {"dtype": "bf16", "zero_stage": 3}), ("bloom", {"per_device_train_batch_size": 1})]
)
def test_the_saved_scale_is_the_runs_and_a_second_run_goes_on_in_the_same_log_odds(layout, more, stage_settings):
    settings = stage_settings("reward", layout) | {"eval_fraction": 0.3} | more
    first = start(**settings, output_dir="first")
    stored = json.loads(Path("first/config.json").read_text())["d3rlhf"]
    for name in ("logit_scale", "score_offset"):
        assert stored[name] == pytest.approx(first[name], rel=1e-6)
    second = start(**settings | {"model_name_or_path": "first", "learning_rate": 0}, max_steps=1, output_dir="second")
    rounding = 0.05 if "dtype" in more else 1e-4
    # The mean score is near 0, so its unit is the scores' spread.
    level = pytest.approx(first["after"].pop("eval_score"), abs=rounding * first["logit_scale"])
    assert second["before"].pop("eval_score") == level
    assert second["before"] == pytest.approx(first["after"], rel=rounding)
    assert second["logit_scale"] == pytest.approx(first["logit_scale"], rel=rounding)


def test_a_weight_for_negatives_that_are_not_made_is_refused():
    with pytest.raises(UserError, match="--negative_weight has no effect"):
        RewardConfig(reward_loss="pairwise", negative_weight=1)
