"""The built-in example, and the rule that judges it."""

import json
from pathlib import Path

import pytest
from runs import flags

from data_utils.sources.synthetic import SyntheticTickets, follows_rule, unseen_prompts
from training.cli import main


def test_the_examples_rule_agrees_with_its_pairs_and_judges_unseen_prompts():
    rows = SyntheticTickets().get_train_data()
    assert not any(follows_rule(row["prompt"], row["rejected"]) for row in rows)
    assert 0.2 < sum(follows_rule(row["prompt"], row["chosen"]) for row in rows) / len(rows) < 0.5
    assert not {row["prompt"] for row in rows} & set(unseen_prompts())
    assert not follows_rule("I am Sam. My fan never arrived.", "Hi Tom. Sorry about your fan. We will replace it.")


@pytest.mark.slow
def test_train_without_data_runs_the_example_and_prints_answers_before_and_after(model_folder, capsys):
    assert main(["train", *flags(model_name_or_path=model_folder("gpt2"), max_steps=1, max_eval_rows=4)]) == 0
    out = capsys.readouterr().out
    assert out.count("    SFT FAIL ") == out.count("    PPO FAIL ") == 4
    assert json.loads(Path("output/summary.json").read_text())["rule"]["prompts"] == 4
