"""Data whose prompts say little, as the environment sets the task."""

import json
from pathlib import Path

import pytest
import tiny
import transformers
from runs import records
from tool_use import counting_settings, save_caller
from troubles import start

from data_utils.common.key_sets import NO_KEYS, among
from data_utils.examples.conversation import Turn
from data_utils.phases.selection import PhaseSelection
from data_utils.phases.splits import Phase, SplitPlan
from training.cli import main
from training.config.grpo import GRPOConfig
from training.environments.environment import Environment, Instance
from training.errors import UserError
from training.models.self_check import choose_path
from training.trainer.data.sources import corpus_of


def sides(files, seen=NO_KEYS, environment="any.py:Any", **settings):
    paths = [tiny.write_rows(Path(f"{name}.jsonl"), rows) for name, rows in files.items()]
    corpus = corpus_of(GRPOConfig(data_path=paths, environment=environment, **settings))
    selection = PhaseSelection(corpus, SplitPlan("0,0,1", by_use=True), Phase.PPO, 0.1, seen=seen)
    found = [each for member in corpus.members(Phase.PPO) for each in selection.samples(member)]
    secrets = ([each.sample.get("secret") for each in found if each.side == side] for side in ("train", "eval"))
    return *secrets, selection


def guesses(secrets, prompts=1, before=()):
    turns = [[*before, {"role": "user", "content": f"Guess {secret % prompts}."}] for secret in secrets]
    return [{"prompt": prompt, "secret": secret} for prompt, secret in zip(turns, secrets, strict=True)]


@pytest.mark.parametrize("prompts", [1, 3])
@pytest.mark.parametrize("before", [(), ({"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi"})])
def test_rows_that_share_a_prompt_are_split_by_their_columns(prompts, before):
    files = {"rows": guesses([*range(100)] * 2, prompts, before)}
    train, held_out, selection = sides(files)
    assert (len(train), len(held_out), set(train) & set(held_out)) == (180, 20, set())
    assert not among(selection.held_out_openings(), selection.trained_prompts()).any()
    _, later, _ = sides({"more": guesses(range(300), prompts, before)}, selection.trained_prompts(), data_seed=5)
    assert later
    assert not set(later) & set(train)


def test_a_test_file_with_that_prompt_takes_only_its_own_tasks_from_training():
    train, held_out, _ = sides({"train": guesses(range(40)), "test": guesses([39, 40])})
    assert (train, held_out) == ([*range(39)], [39, 40])


def test_rows_that_are_all_alike_are_draws_of_the_environment():
    assert list(map(len, sides({"rows": [{"prompt": "Play."}] * 50})[:2])) == [45, 5]


def test_a_few_rows_to_a_prompt_stay_together_and_so_do_all_without_an_environment():
    train, held_out, _ = sides({"rows": guesses(range(200), prompts=50)})
    assert len(held_out) == 20
    assert not {each % 50 for each in train} & {each % 50 for each in held_out}
    assert not sides({"rows": guesses(range(200))}, environment=None)[1]


@pytest.mark.slow
def test_dedup_keeps_tasks_that_share_a_prompt():
    assert list(map(len, sides({"rows": guesses(range(50))}, dedup=True, dedup_layers="document")[:2])) == [45, 5]


@pytest.mark.slow
def test_a_task_that_reset_gives_is_whole_under_the_default_limits(tmp_path, caplog, monkeypatch):
    settings = counting_settings(save_caller(tmp_path / "caller"))
    settings |= {"max_answer_seq_len": None, "max_steps": 1, "samples_per_prompt": 2, "max_tool_calling_iterations": 1}
    with pytest.raises(UserError, match="--environment needs --data_path"):
        start(**{name: value for name, value in settings.items() if name != "data_path"}, output_dir="none")
    tiny.write_rows(Path("rows.jsonl"), [{"goal": goal} for goal in range(20)])
    checked = []
    monkeypatch.setattr(
        "training.engine.placement.choose_path", lambda *given: checked.append(given[1]) or choose_path(*given)
    )
    summary = start(**settings, output_dir="run")
    assert summary["eval_rows"] == 4
    assert {line["prompt"].isdigit() for line in records("run") if "prompt" in line} == {True}
    assert not [each.message for each in caplog.records if each.levelname == "WARNING" and "prompt" in each.message]
    assert min(checked) == transformers.AutoConfig.from_pretrained("run/actor").max_position_embeddings - 1

    def evaluate(*arguments):
        assert main(["eval", "run", "--alone", *arguments, "--output", "eval.json", "--overwrite"]) == 0
        found = json.loads(Path("eval.json").read_text())
        return found["prompts"], found["overlap"]

    assert (evaluate(), evaluate("--all_rows", "--data_path", "rows.jsonl")) == ((4, 0), (20, 16))


@pytest.mark.parametrize(
    ("row", "mapped", "shown", "kept"),
    [
        ({"prompt": "Find it.", "context": "secret"}, None, ["Find it."], "context"),
        ({"prompt": [{"role": "user", "content": "Find it."}], "Input": "secret"}, None, ["Find it."], "Input"),
        ({"question": "Where?", "context": "Here."}, ["context=context"], ["Where?\n\nHere."], "context"),
        ({"instruction": "Add.", "input": "1, 2"}, None, ["Add.\n\n1, 2"], "input"),
        ({"seed": 1, "answer": "secret"}, None, [], "seed"),
    ],
)
def test_the_model_is_not_shown_what_is_for_the_environment(row, mapped, shown, kept):
    path = tiny.write_rows(Path("rows.jsonl"), [row])
    (member,) = corpus_of(GRPOConfig(data_path=[path], data_columns=mapped, environment="a.py:A")).members(Phase.PPO)
    ((_, example),) = member.source.examples(False)
    assert ([turn.content for turn in example.prompt], example.columns[kept]) == (shown, row[kept])


def test_reset_finds_its_columns_in_any_letter_case():
    Path("lock.py").write_text(
        "class Lock:\n    def reset(self, secret_code): return str(secret_code)\n    def look(self): pass\n"
    )
    environment = Environment(GRPOConfig(data_path="rows.csv", environment="lock.py:Lock"))
    assert Instance(environment, (Turn("user", "Go."),), {"Secret Code": 7}, [0]).observation == "7"
