"""`train` stops before PPO when its reward model has learnt nothing but chance or length."""

import random
from pathlib import Path

import pytest
import tiny
from release import contents
from runs import launch
from troubles import start

from training.errors import UserError
from training.evaluation.defaults import eval_settings

pytestmark = pytest.mark.slow

STOP = r"not shown to be better than chance or length: it ranks [\d.]+% of 1\d\d unseen pairs"


@pytest.fixture
def train(stage_settings):
    def settings(labels, **changes):
        generator = random.Random(0)
        rows = tiny.pairs(300)
        for row in rows if labels != "real" else ():
            answers = [f" {tiny.sentence(generator, 1, 9)}" for _ in range(2)]
            if labels != "random":
                answers.sort(key=len, reverse=labels == "longer")
            row["chosen"], row["rejected"] = answers
        own = {"data_path": [tiny.write_rows(Path(f"{labels}.jsonl"), rows)], "data_split": None, "output_dir": "run"}
        own |= {"sft_max_steps": 1, "ppo_max_steps": 1, "learning_rate": 5e-3, "per_device_train_batch_size": 8}
        return stage_settings("train") | own | {"num_train_epochs": 3} | changes

    return settings


def test_random_labels_stop_it_and_the_flag_goes_on_without_training_again(train, stage_settings):
    settings = train("random")
    for _ in range(2):
        with pytest.raises(UserError, match=f"{STOP}.*--resume --allow_weak_reward_model"):
            start(**settings, resume=True)
    assert not Path("run/ppo").exists()
    assert Path("run/report.html").read_text().count("not shown to be better") == 1
    with pytest.raises(UserError, match="has not finished PPO"):
        eval_settings({"model_name_or_path": "run"})
    _, provenance = eval_settings({"model_name_or_path": "run/sft", "best_of": 2})
    assert any("not shown to be better" in note for note in provenance.notes)
    kept = contents("run/sft"), contents("run/reward")
    start(
        **settings,
        resume=True,
        allow_weak_reward_model=True,
        troubles={"signalled": ("SIGTERM", "log", 1)},
        may_stop=True,
    )
    assert not Path("run/ppo/summary.json").exists()
    start(**settings, resume=True)  # PPO has begun
    assert (contents("run/sft"), contents("run/reward")) == kept

    start(**stage_settings("ppo") | {"critic_model_name_or_path": "run/reward"}, max_steps=1, output_dir="alone")
    assert "weak-reward-model" in Path("alone/warnings.jsonl").read_text()


@pytest.mark.parametrize(("labels", "lacking"), [("longer", "shorter"), ("shorter", "longer")])
def test_labels_that_follow_length_stop_it(labels, lacking, train):
    with pytest.raises(UserError, match=f"{STOP}.*Add pairs in which the {lacking} answer"):
        start(**train(labels))


def test_real_labels_pass_and_their_run_outlives_a_replacement_that_stops(train, tmp_path):
    start(**train("real"))
    old = contents("run")
    settings = train("random", overwrite=True, zero_stage=3, num_train_epochs=1)
    launch(tmp_path, {"runs": [settings | {"may_stop": True}]})
    assert all("the old run in run is unchanged" in Path(f"run.stopped{rank}").read_text() for rank in (0, 1))
    assert old.items() <= contents("run").items()
    assert Path("run/.new_run/report.html").exists()
    start(**settings, resume=True, allow_weak_reward_model=True)
    assert not Path("run/.new_run").exists()


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"reward_max_steps": 2}, "too little training"),
        ({"eval_fraction": 0}, "without a check"),
        ({"data_split": "20,2,1"}, "too little data"),
        ({"reward_model_weight": 0, "reward_function": "rewards.py:f"}, ""),
    ],
    ids=str,
)
def test_a_trial_goes_on(changes, said, train, caplog):
    Path("rewards.py").write_text("def f(completions):\n    return list(map(len, completions))")
    start(**train("random", num_train_epochs=1, **changes))
    assert said in caplog.text
    assert Path("run/summary.json").exists()
