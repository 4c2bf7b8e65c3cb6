"""math, exact, regex, json and think_format."""

import subprocess
import sys

import pytest

from data_utils.examples.conversation import Turn
from training.config.grpo import GRPOConfig
from training.config.rewards import RewardSettings
from training.rewards.function import RewardFunction
from training.rewards.sample import Sample

GSM8K = "She sold 48/2 = <<48/2=24>>24 clips.\nIn all 48+24 = <<48+24=72>>72.\n#### 72"
MATH = r"Since $x = 2$, we get $\boxed{\frac{\sqrt{2}}{2}}$ for all 3 cases."


def reward(name, text, settings=None, question="?", **columns):
    sample = Sample((Turn("user", question),), text, columns=columns)
    return RewardFunction(name, RewardSettings(reward_function=[name], **settings or {}))([sample])[0]


# A reference, answers that match it, and answers that do not.
PLAIN = [
    (72, ["72", "72.", "72.0", " It is **72** clips.", "48 + 24 = 72", "$72", r"\$72.00", "72km", "Sum: 72"], []),
    (72, ["The answer is 72 because 8 times 9.", "Answer: 48 + 24 = 72 in 2 steps", "<answer>72</answer> 5"], []),
    (72.0, [r"\boxed{72} in 3 steps", r"\boxed{7} is wrong, so \boxed{72}", "#### 72\n\nQuestion: 5 cats"], ["7", ""]),
    ("72", ["<think>70</think>72", "70</think>\n72"], ["<think>72", r"<think>\boxed{72}</think>71", "72</think>"]),
    (72, [], ["70, 71, 72", "70 71 72", "72 or 73", "The answer is 72 or 73", r"\boxed{71} \boxed{72}", "71\n72"]),
    (72, [], ["-72", "720", "7.2", "0.72", "48 + 24", "1 + 72", "100 - 72", "1/72", "x72", "72/0", "9" * 5000]),
    (72, ["To find the answer: add 48 and 24.\nSo 72 cm^2.", "Half is 24. 72 in all", "\u7b54\u6848\u662f72"], []),
    (72, ["Total - 72"], ["70. 71. 72.", "- 70\n- 71\n- 72", "70|71|72", "1 x 72"]),
    ("3,5", ["The answer is 3.5", "It is 3,50"], ["3", "5", "35"]),
    ("1.234,5", ["1234.5", "1,234.5"], ["1.234"]),
    (0.125, ["0,125"], ["125"]),
    (5, [], ["The answer is 5 million", r"\boxed{5 \text{ million}}", "3,5"]),
    ("1.5 million", ["1,500,000", r"\boxed{1500 thousand}", r"\boxed{1.5\text{ million}}"], ["1.5"]),
    ("Apollo 11", ["apollo 11"], ["Route 11"]),
    (GSM8K, ["72", GSM8K], ["24"]),
    ("1,000", ["1000", "1,000", r"\boxed{1{,}000}", "1 000", "1e3", "It costs $1,000."], ["1", "0", "1.000"]),
    (0, ["0", "-0.0"], ["0.0000001", "none"]),
    (-3, ["-3", "x = \u22123", "2 - 5 = -3"], ["3", "5-3"]),
    (0.1 + 0.2, ["0.3", ".3", "3/10", "30%"], ["0.31"]),
    ("1/3", ["0.333333", "2/6"], ["0.33"]),
    (10**20, [str(10**20)], [str(10**20 + 1)]),
    (72, [r"\boxed{72}, in \boxed{} as asked", "The answer is:\n\\[\n72\n\\]", r"\boxed{\textbf{(C) } 72}"], []),
    (72, [r"\boxed{72 clips}", r"\boxed{\approx 72}", r"\boxed{48 + 24 = 72}"], [r"\boxed{x = 71, x = 72}"]),
    (1.5, ["It takes 1 1/2 hours.", r"\boxed{1 1/2}", r"So 1\frac{1}{2} cups", "1\u00bd"], ["1/2", "2 1/2", "-1 1/2"]),
    ("1 1/2", ["1.5", "3/2"], ["1", "1/2"]),
    ("72 clips", ["72"], ["71 clips"]),
    ("Paris", ["paris.", r"\boxed{\text{Paris}}", "The capital is Paris."], ["pairs", "Rome or Paris", "not Paris"]),
    ("B", ["(B)", "The answer is B."], ["A, B", "A"]),
    (True, ["True"], ["false"]),
    ("2024-01-05", ["2024-01-05"], ["2018", "2024-05-01"]),
    (["NYC", "New York"], ["new york", "NYC"], ["York"]),
    ('["NYC", "New York"]', ["new york"], ["York"]),
]
FORMULAS = [
    (MATH, [r"\boxed{\frac{1}{\sqrt2}}", r"So it is $\sqrt{2}/2$.", r"\frac{\sqrt{2}}{2}", "0.707107"], ["2", "3"]),
    (0.5, [r"\boxed{\frac12}", r"It is \frac{1}{2}.", r"\boxed{x = 0.5}"], [r"\boxed{0.5, 1}", r"\boxed{\frac12 x}"]),
    ("x^2 + 2x + 1", ["(x+1)^2", "The answer is $(1 + x)^2$"], ["1", "(x-1)^2"]),
    ("1, 2", [r"\boxed{2}, \boxed{1}", "The roots are 2 and 1."], ["1", "1, 2, 3"]),
    (r"\frac{1}{2^{99}}", [r"\boxed{2^{-99}}"], [r"\boxed{0.0}", r"\boxed{\frac{1}{2^{98}}}"]),
    (r"\text{4:30 p.m.}", [r"\boxed{4:30 \text{ p.m.}}"], [r"\boxed{4:31 \text{ p.m.}}"]),
    ([1, 2, 3], ["[1, 2, 3]"], ["1", "3"]),
    (18, [r"\boxed{18 \text{ dollars}}", r"\[ 9 \times 2 = 18 \]"], [r"\sqrt{18}"]),
]


# A question, its reference, boxes that answer it, and boxes that leave the work to math-verify.
UNWORKED = [
    ("48+24", 72, ["72", "48+24=72"], ["48+24", "24 + 48 + 0", "x = 48+24", "48 24", "48(24)", "72 = 48+24"]),
    ("Six times twelve?", 72, [r"7.2 \times 10^1", r"\frac{144}{2}"], [r"6 \times 12", r"6 \cdot 12", "6*12"]),
    ("Half of 1,440?", 720, [r"720 \text{ cm}^2", r"720^\circ"], ["1440/2", r"\frac{1440}{2}", r"\dfrac{1{,}440}2"]),
    ("Square 32.", 1024, ["2^{10}"], ["32^2"]),
    ("Choose 2 of 5.", 10, [], [r"\binom{5}{2}", r"\frac{5!}{2!3!}"]),
    (r"Find $\cos \pi$.", -1, ["-1"], [r"\cos\pi"]),
    ("Add 1/2 and 1/3.", r"\frac{5}{6}", ["10/12", r"\frac56"], [r"\frac12 + \frac13"]),
    (r"Reduce $\frac{6}{8}$.", "3/4", ["0.75"], ["6/8"]),
    ("The largest of 2, 5 and 3?", 5, [r"\mathbf{5}", "5 m^2", r"5\,\text{cm}^{2}", "f(2) = 5"], []),
    ("Split 100 in 3.", r"33\frac13", [r"\frac{100}{3} \approx 33.3", r"33\frac{1}{3}\%"], ["33.3"]),
    (r"$A = B = 45^\circ$, and $c = 45\text{ cm}$. Find B.", 45, [r"45^\circ", r"B = 45^{\circ}", r"45\text{ cm}"], []),
    ("3 km in 10 us?", 3e8, [r"3 \times 10^8 \mathrm{~m} / \mathrm{s}", r"3 \cdot 10^{8} \text{ m s}^{-1}"], []),
    ("3 of 4, or 1.5 of 2?", 0.75, [r"\left(\frac{3}{4}\right)", r"\frac{1.5}{2}", r"\bf \frac34\quad"], []),
    ("Is 1/2 or 1/3 more?", 0.5, ["1/2"], []),
    ("Solve $x + 1 = 5$.", "x = 4", ["4", "x=4"], ["x+1=5", "x = 5 - 1", "1 + x = 5", "y = 4"]),
    (r"Simplify $\sqrt{12}$.", r"2\sqrt{3}", [r"\sqrt3 \cdot 2"], [r"\sqrt{12}"]),
    (r"Expand $\left(x+1\right)^2$.", "x^2+2x+1", ["1 + 2x + x^2"], ["(x + 1)^{2}"]),
    ("Divide $(x+1)^2$ by $x+1$.", "1 + x", ["x+1"], []),
]


@pytest.mark.slow
@pytest.mark.parametrize(("question", "reference", "right", "wrong"), UNWORKED)
def test_math_gives_nothing_for_handing_the_question_back(question, reference, right, wrong):
    check(reference, *([rf"\boxed{{{each}}}" for each in boxes] for boxes in (right, wrong)), question)


def check(reference, right, wrong, question="?"):
    found = {text: reward("math", text, question=question, answer=reference) for text in right + wrong}
    assert found == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


@pytest.mark.parametrize(("reference", "right", "wrong"), PLAIN)
def test_math_reads_numbers_and_words_as_people_write_them(reference, right, wrong):
    check(reference, right, wrong)


def test_a_reference_may_count_in_the_magnitude_that_the_question_names():
    check(5, ["5 million", "5"], ["6 million"], question="How many millions?")


@pytest.mark.parametrize("role", ["answer", "chosen"])
def test_the_column_that_is_mapped_as_the_answer_is_the_reference(role):
    settings = GRPOConfig(data_path="any.csv", data_columns=["prompt=task", f"{role}=result"])
    assert RewardFunction("math", settings)([Sample((), "7", columns={"result": 7, "answer": 8})]) == [1]


@pytest.mark.slow
@pytest.mark.parametrize(("reference", "right", "wrong"), FORMULAS)
def test_math_knows_equivalent_formulas(reference, right, wrong):
    check(reference, right, wrong)


@pytest.mark.slow
def test_a_tower_scores_0_and_the_next_answer_is_judged():
    check(1, [], [r"\boxed{9^{9^{9^9}}}", r"\boxed{" * 9999, "$2 " * 9999])
    check(1, [r"\boxed{9^0}"], [])


@pytest.mark.slow
def test_no_answer_reaches_eval():
    program = (
        "import runpy, sys\n"
        "def hook(event, details):\n"
        "    if event == 'compile' and details[1] == '<string>' and b'4711' in bytes(details[0] or b''):\n"
        "        print('compiled', file=sys.__stdout__)\n"
        "sys.addaudithook(hook)\n"
        "runpy.run_path(sys.argv[1], run_name='__main__')\n"
        "eval('4711')"
    )
    lines = '["4711", "4711.0"]\n["4711", "4711 + 0"]\n["x", "\\\\text{print(4711)}"]\n'
    path = sys.modules["training.rewards.verifier"]._PROGRAM
    done = subprocess.run([sys.executable, "-c", program, path], input=lines, capture_output=True, text=True)
    assert done.stdout.split() == ["ready", "true", "true", "false", "compiled"]  # the last is the hook's own test


def test_the_reference_is_the_first_usual_column_with_a_value():
    assert reward("math", "4", Solution=r"\boxed{5}", **{"Final Answer": 4}) == 1
    assert reward("math", "5", solution=r"\boxed{5}", answer=" ") == 1
    assert reward("math", "5", reward_model={"ground_truth": "5"}) == 1
    assert reward("math", "5", {"reward_column": "sum"}, Sum=5, answer=4) == 1
    assert reward("math", "5", answer=float("nan"), level=5) is None


@pytest.mark.parametrize(
    ("name", "columns", "right", "wrong"),
    [
        ("exact", {"answer": "Paris"}, [" Paris\n", "<think>a</think>Paris", r"So \boxed{Paris}"], ["paris", "Paris."]),
        ("exact", {"answer": 72.0}, ["72", "#### 72"], ["72.0", "<think>72", "It is 72"]),
        ("exact", {"answer": GSM8K}, ["72"], ["24"]),
        ("regex", {"Pattern": r"^<a>.*\d$"}, ["<a>\n1"], ["x<a>1"]),
        ("json", {}, ['{"a": 1}', "```json\n[1]\n```", "<think>a</think> {}"], ["1", "[NaN]", "{} a", "[" * 10**5]),
        ("think_format", {}, ["<think>\na\n</think>b"], ["b", "<think>a", "a</think>b", "<think><think></think>"]),
    ],
)
def test_the_other_rewards(name, columns, right, wrong):
    assert [reward(name, text, **columns) for text in right + wrong] == [1] * len(right) + [0] * len(wrong)


def test_reasoning_that_the_template_opened_is_reasoning():
    samples = [Sample((), text, columns={"answer": 4}, starts_in_reasoning=True) for text in ("so 4", "a</think>4")]
    assert RewardFunction("math")(samples) == RewardFunction("think_format")(samples) == [0, 1]
