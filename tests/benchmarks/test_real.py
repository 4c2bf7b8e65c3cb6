import json
from pathlib import Path

import pytest
import tiny
from runs import ROOT


@pytest.fixture(autouse=True)
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks" / "real")


def test_no_dialogue_is_in_two_of_the_files_that_a_run_learns_from_is_judged_by_and_is_tested_on(monkeypatch):
    import folds

    monkeypatch.setattr(folds, "TEST_PAIRS", 20)
    first = tiny.pairs(60)
    later = [
        row | {"prompt": f"{row['prompt'].replace('red', 'Red')} cat\n\nHuman: dog\n\nAssistant:"} for row in first
    ]
    too_long = {"prompt": "x" * 500, "chosen": "a", "rejected": "b"}
    folds.write_folds(Path(tiny.write_rows(Path("pairs.jsonl.gz"), [*first, *later, too_long])), Path("data"), 200, 10)

    def rows(name):
        return [json.loads(line) for line in Path(f"data/{name}.jsonl").read_text().splitlines()]

    def openings(name):
        return {row["prompt"].lower().partition("assistant")[0] for row in rows(name)}

    names = ["test", *(f"fold{fold}/{part}" for fold in (0, 1) for part in ("sft", "train"))]
    assert sum(len(openings(name)) for name in names) == len(set().union(*map(openings, names))) == 60
    assert sum(len(rows(name)) for name in names) == 120
    assert openings("fold0/prompts") < openings("fold1/train")
    assert [list(row) for row in rows("fold0/prompts")] == [["prompt"]] * 10


def test_an_answer_stays_text_in_the_table():
    from tables import _as_text

    assert _as_text("a | <b>\n\n[x](y) \x1b*") == r"a \| \<b\> \[x\](y) \*"


def test_a_run_does_not_go_on_in_another_precision(monkeypatch, tmp_path):
    import run

    pairs = tmp_path / "pairs.jsonl"
    pairs.touch()
    monkeypatch.setattr("sys.argv", ["run.py", str(pairs), "--folder", str(tmp_path / "runs")])
    monkeypatch.setattr(run, "bf16_is_faster", lambda device: False)
    run.refuse_other_settings(run.parse())
    run.refuse_other_settings(run.parse())
    monkeypatch.setattr(run, "bf16_is_faster", lambda device: True)
    with pytest.raises(SystemExit, match="without bf16"):
        run.refuse_other_settings(run.parse())


@pytest.mark.parametrize(("step", "judged", "title"), [(3, "ppo", "PPO"), (0, "actor_last", "PPO, not handed back")])
def test_where_ppo_hands_back_its_start_the_last_actor_is_judged_and_marked(monkeypatch, step, judged, title):
    import run
    from tables import _verdict_rows

    monkeypatch.setattr("sys.argv", ["run.py", "pairs.jsonl", "--folder", "runs"])
    seed, models = run.Seed(run.parse(), 0), []
    (seed.folder / "ppo").mkdir(parents=True)
    (seed.folder / "ppo/summary.json").write_text(json.dumps({"chosen": {"step": step}}))
    monkeypatch.setattr(run.Seed, "_run", lambda seed, log, command, model, *flags: models.append(model))
    seed.ppo()
    assert [model.name for model in models] == [judged]

    rates = {"win_rate": None, "length_controlled_win_rate": None}
    sides = {"model": {"name": str(models[0]), "answer_length": 9}, "baseline": {"answer_length": 5}}
    _, row = _verdict_rows({"PPO": {"prompts": 4, "own_reward": rates} | rates | sides})
    assert row[0] == title
