"""`eval` of one model: the mean, pass@k and their intervals."""

import itertools
import json
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import tiny
from scipy import stats

from training.cli import main
from training.config.evaluation import EvalConfig
from training.evaluation.figures import Scale, mean_with_interval, model_figures, pass_at_k
from training.evaluation.judge import Judge

FUNCTIONS = """
def even(completions, answer):
    return [None if right == 0 else len(text) % 2 == 0 for text, right in zip(completions, answer)]
"""
EVEN = ["--reward_function", "rewards.py:even"]


@pytest.fixture
def evaluate(capsys):
    Path("rewards.py").write_text(FUNCTIONS)
    tiny.write_rows(Path("sums.jsonl"), [{"Problem": word, "Answer": at} for at, word in enumerate(tiny.WORDS)])

    def call(*arguments):
        capsys.readouterr()
        assert main(["eval", *arguments, "--output", "eval.json", "--overwrite"]) == 0
        return json.loads(Path("eval.json").read_text(), parse_constant=pytest.fail), capsys.readouterr().out

    return call


def test_pass_at_k_is_the_share_of_all_draws_that_hold_a_pass():
    for passed, k in itertools.product(range(7), range(1, 7)):
        draws = itertools.combinations(range(6), k)
        assert pass_at_k(6, passed, k) == pytest.approx(fmean(min(draw) < passed for draw in draws))


@pytest.mark.parametrize("passed", [0, 1, 7, 20])
def test_the_interval_of_one_sample_a_prompt_is_wilsons(passed):
    found = mean_with_interval("rate", [1] * passed + [0] * (20 - passed), (0, 1))["rate_interval"]
    assert found == pytest.approx(stats.binomtest(passed, 20).proportion_ci(method="wilson"), abs=1e-6)


@pytest.mark.parametrize(("a", "b"), [(0.02, 1), (0.3, 0.3), (5, 5), (1, 0.02)])
def test_the_interval_covers_the_mean_of_prompts_that_differ_in_difficulty(a, b):
    shares = np.random.default_rng(0).binomial(8, np.random.default_rng(1).beta(a, b, (400, 40))) / 8
    ends = [mean_with_interval("rate", each.tolist(), (0, 1))["rate_interval"] for each in shares]
    assert fmean(low <= a / (a + b) <= high for low, high in ends) > 0.92  # 95%, less three standard errors


def test_an_answer_passes_by_its_result_and_not_by_its_form():
    verdicts = Judge(EvalConfig(reward_function=["think_format", "math"])).verdicts
    plain = {"text": "", "length": 1, "stopped": True, "reward": 1}
    groups = [[plain | {"reward_parts": {"think_format": 1 - right, "math": right}}] for right in (1, 0, 0, 0)]
    scales = [Scale.of(itertools.chain(*groups), verdicts, least) for least in (None, 1)]
    assert [model_figures(groups, scale)["pass@1"] for scale in scales] == [0.25, 1]


def test_the_checked_answer_decides_a_pass_and_a_penalty_never_does():
    Path("rewards.py").write_text(FUNCTIONS)
    for functions, weights, verdicts in ((["math"], [1, 1], ["math", "even"]), (["json"], [-1, 1], ["json"])):
        config = EvalConfig(reward_function=[EVEN[1], *functions], reward_function_weights=weights)
        assert Judge(config).verdicts == verdicts


def test_a_model_alone_answers_a_whole_file_several_times(model_folder, evaluate):
    given = [model_folder("gpt2"), "--data_path", "sums.jsonl", *EVEN, "--max_answer_seq_len", "4"]
    found, out = evaluate(*given, "--samples_per_prompt", "3")
    groups = [[each["model"]["reward"] for each in found["answers"] if each["row"] == row] for row in range(16)]
    scored = [group for group in groups if group != [None] * 3]
    figures = found["model"]
    assert (found["prompts"], len(scored), figures["unscored"], "baseline" in found) == (16, 15, 3, False)
    assert figures["reward"] == figures["reward_parts"]["even"] == pytest.approx(fmean(map(fmean, scored)))
    assert figures["pass@1"] == pytest.approx(figures["reward"])
    assert figures["pass@1"] < figures["pass@2"] < figures["pass@3"] == fmean(map(any, scored))
    assert f"pass@3                {figures['pass@3']:.1%} (" in out
    assert [each["model"] for each in evaluate(*given)[0]["answers"]] == [
        each["model"] for each in found["answers"][::3]
    ]
    assert evaluate(*given, "--eval_fraction", "0.25")[0]["prompts"] == 4
    assert evaluate(*given[:3], *given[5:])[0]["judge"]["functions"] == ["math"]


@pytest.mark.slow
def test_a_runs_folder_gives_its_reward_and_its_held_out_rows(model_folder, evaluate):
    start = ["--actor_model_name_or_path", model_folder("gpt2"), "--data_path", "sums.jsonl", "--output_dir", "run"]
    limits = ["--max_steps", "1", "--max_answer_seq_len", "4", "--eval_fraction", "0.25"]
    assert main(["ppo", "--advantage", "grpo", *start, *limits, *EVEN, "math"]) == 0
    held_out = {json.loads(line)["prompt"] for line in Path("run/samples.jsonl").read_text().splitlines()}
    for flags in (["--samples_per_prompt", "2"], ["--alone"]):
        found, _ = evaluate("run", *flags)
        assert {each["prompt"] for each in found["answers"]} == held_out
        assert (list(found["judge"]["weights"]), "win_rate" in found) == (["even", "math"], len(flags) == 2)
