"""What a function is given, its time limit, and None."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
from runs import assert_identical, launch, steps, weights
from troubles import start

from data_utils.examples.conversation import Turn
from training.cli import main
from training.config.rewards import RewardSettings
from training.errors import RewardError
from training.rewards.mixture import RewardMixture
from training.rewards.sample import Sample

FUNCTIONS = """
import asyncio, concurrent.futures, pathlib, signal, threading, time

def sleeps(completions):
    return [time.sleep(999 * (text == "bad")) or 1 for text in completions]

def retries(completions):
    for _ in range(3):
        try:
            return sleeps(completions)
        except:
            pass
    return [0] * len(completions)

def pooled(completions):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return pool.submit(sleeps, completions).result()

async def awaits(completions):
    return [await asyncio.sleep(999 * (text == "bad"), 1) for text in completions]

async def blocks(completions):
    return sleeps(completions)

def alarmed(completions):
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
    return [1] * len(completions)

meeting = threading.Barrier(3)

def meets(completions):
    return [meeting.wait(20) >= 0] * len(completions)

async def meets_too(completions):
    return await asyncio.to_thread(meets, completions)

def levels(level):
    return level

def spelt(solution: list[str], completions: list[list[dict[str, str]]], **others):
    return [each[0]["content"] == right for each, right in zip(completions, solution)]

def some(completion_ids, **others):
    others["log_metric"]("seen_step", others["trainer_state"].global_step)
    rule = pathlib.Path("rule").read_text()
    points = [sum(ids) % 11 + others["trainer_state"].global_step for ids in completion_ids]
    return [None if rule == "none" or (rule == "some" and each % 3 == 0) else each for each in points]
"""
SAMPLES = [
    Sample((Turn("user", "red"),), "4", columns={"level": 2, "Answer": 4}),
    Sample((Turn("user", "cat"),), "bad"),
]


@pytest.fixture(autouse=True)
def _functions():
    Path("rewards.py").write_text(FUNCTIONS)


def mixture(*names, **settings):
    return RewardMixture(RewardSettings(reward_function=[f"rewards.py:{name}" for name in names], **settings), False)


@pytest.mark.parametrize("name", ["sleeps", "retries", "awaits"])
def test_a_function_that_hangs_is_named_with_its_row(name):
    with pytest.raises(RewardError, match=rf'{name} took over 0.5 seconds \(--reward_timeout\).*"cat" with .*"bad"'):
        mixture(name, reward_timeout=0.5).parts(SAMPLES)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pooled", "blocks", "sleeps"])
def test_a_thread_that_hangs_does_not_hold_the_exit(name):
    program = (
        "import sys, threading; from training.config.rewards import RewardSettings\n"
        "from training.rewards.function import RewardFunction; from training.rewards.sample import Sample\n"
        f"settings = RewardSettings(reward_function=['rewards.py:{name}'], reward_timeout=0.5)\n"
        "call = lambda: RewardFunction(settings.reward_function[0], settings)([Sample((), 'bad')])\n"
    )
    program += "(caller := threading.Thread(target=call)).start(); caller.join()" if name == "sleeps" else "call()"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert "took over 0.5 seconds" in done.stderr


def test_a_function_may_use_signals_and_async_ones_run_beside_the_others():
    assert mixture("alarmed").parts(SAMPLES) == {"alarmed": [1, 1]}
    assert list(mixture("meets", "meets_too", "meets_too").parts(SAMPLES).values()) == [[1, 1]] * 3
    with ThreadPoolExecutor() as pool:
        assert pool.submit(mixture("levels").parts, SAMPLES).result() == {"levels": [2, None]}


def test_none_is_left_out_of_the_sum_and_a_penalty_alone_is_no_reward():
    both = mixture("levels", "alarmed", reward_function_weights=[3, 0.5])
    assert both.totals(both.parts(SAMPLES)) == [6.5, 0.5]
    one = mixture("levels", length_penalty=1)
    one.check_columns(lambda: (each.columns for each in SAMPLES))
    assert one.totals(one.parts(SAMPLES)) == [1, None]
    assert one.parts(SAMPLES[1:])["levels"] == [None]


def test_a_module_gets_its_columns_as_it_spells_and_types_them(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("rewards.py").rename("a_module_of_rewards.py")
    found = RewardMixture(RewardSettings(reward_function=["a_module_of_rewards:spelt"]), False)
    assert found.parts(SAMPLES) == {"spelt": [1, 0]}


@pytest.mark.slow
def test_a_function_of_trls_scores_a_plain_file(capsys):
    rows = [{"problem": "2 + 2?", "answer": 4, "response": rf"\boxed{{{guess}}}"} for guess in (4, 5)]
    tiny.write_rows(Path("a.jsonl"), [*rows, {"problem": "Why?", "response": "So."}])
    assert main(["score", "a.jsonl", "--reward_function", "trl.rewards:accuracy_reward", "math"]) == 0
    assert [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()] == [2, 0, None]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("maths", 'Did you mean "math"'),
        ("math", 'needs a column "answer", and no row has one with a value. The columns beside the prompt are "regex"'),
        ("rewards.py:levels", 'needs a column "level"'),
        ("regex", 'pattern "(" is no regular expression'),
        ("regex --reward_pattern [", "--reward_pattern [ is no regular expression"),
        ("json --reward_column a", "--reward_column has no effect"),
        ("no_such_package.rewards:f", "cannot be imported (ModuleNotFoundError"),
    ],
)
def test_a_mistake_is_refused_before_a_model_is_opened(given, message, capsys):
    tiny.write_rows(Path("a.jsonl"), [{"problem": word, "regex": "("} for word in tiny.WORDS])
    assert main(["ppo", "--data_path", "a.jsonl", "--reward_function", *given.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.fixture
def ppo(stage_settings):
    own = {"reward_function": "rewards.py:some", "max_steps": 3, "eval_interval": 1, "eval_fraction": 0.2}
    return stage_settings("ppo") | own | {"critic_model_name_or_path": None}


def assert_is_strict_json(folder):
    for path in Path(folder).rglob("*.json*"):
        text = path.read_text()
        for record in text.splitlines() if path.suffix == ".jsonl" else [text]:
            json.loads(record, parse_constant=lambda name, path=path: pytest.fail(f"{path} has {name}"))


@pytest.mark.slow
@pytest.mark.parametrize("advantage", ["gae", "grpo"])
def test_a_run_with_unscored_answers_and_a_schedule_resumes_exactly(advantage, ppo):
    Path("rule").write_text("some")
    ppo |= {"advantage": advantage} | ({"critic_learning_rate": None} if advantage == "grpo" else {})
    ppo = {name: value for name, value in ppo.items() if value is not None}
    start(**ppo, output_dir="unbroken")
    start(**ppo, output_dir="run", troubles={"signalled": ("SIGTERM", "pause", 9)}, may_stop=True)
    assert_is_strict_json("run")
    for _ in range(2):  # the second finds it finished
        start(**ppo, output_dir="run", resume=True)
    assert_identical("run", "unbroken")
    assert [line["seen_step"] for line in steps("run")] == [0, 1, 2]
    assert any(0 < line.get("unscored", 0) < 1 for line in steps("run"))


@pytest.mark.slow
@pytest.mark.parametrize(("first", "then"), [("none", "all"), ("all", "none")])
def test_a_function_may_be_mended_to_apply_or_not(first, then, ppo):
    Path("rule").write_text(first)
    start(**ppo, output_dir="run", troubles={"signalled": ("SIGTERM", "pause", 9)}, may_stop=True)
    Path("rule").write_text(then)
    start(**ppo, output_dir="run", resume=True)
    assert_is_strict_json("run")
    before = json.loads(Path("run/summary.json").read_text())["before"]
    assert ("eval_reward" in before, "eval_unscored" in before) == (then == "all", then == "none")
    assert all(each.isfinite().all() for each in weights("run/actor").values())


@pytest.mark.slow
def test_a_function_that_hangs_on_one_rank_stops_all_with_a_checkpoint(stage_settings, tmp_path):
    hangs = "import os, time\ndef f(prompts): return [time.sleep(999 * int(os.environ['RANK'])) for _ in prompts]"
    Path("rewards.py").write_text(hangs)
    job = stage_settings("ppo", ranks=2) | {"reward_function": "rewards.py:f", "reward_timeout": 1, "output_dir": "run"}
    launch(tmp_path, {"runs": [job | {"may_stop": True}]})
    assert all("took over 1 seconds" in Path(f"run.stopped{rank}").read_text() for rank in (0, 1))
    assert list(Path("run/checkpoints").glob("step-*"))


@pytest.mark.slow
def test_train_adds_a_built_in_reward_to_its_model(stage_settings):
    rows = tiny.write_rows(Path("a.jsonl"), [row | {"Answer": at} for at, row in enumerate(tiny.pairs(30))])
    given = {"data_path": [rows], "reward_function": ["exact", "regex"], "reward_pattern": "^", "max_steps": 1}
    start(**stage_settings("train") | given, output_dir="run")
    (line,) = steps("run/ppo")
    assert line["reward"] == pytest.approx(line["reward/model"] + line["reward/exact"] + 1, abs=1e-5)
