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
from training.objectives.negatives import MOST_TOKENS, Negatives
from training.objectives.preference import packed_tokens
from training.objectives.reward import RewardObjective, length_prior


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


def test_a_weight_for_negatives_that_are_not_made_is_refused():
    with pytest.raises(UserError, match="--negative_weight has no effect"):
        RewardConfig(reward_loss="pairwise", negative_weight=1)
