"""A pair is judged on what differs between the two, however much they share."""

import random
from pathlib import Path

import numpy as np
import pytest
from texts import WORDS, edited, prose, read, run, text

from data_utils.dedup.kernels.alignment import edits

CONTEXT = prose("context", 40)
ANSWER = prose("answer", 3)
CITIES = ["Paris", "Lagos", "Lima", "Oslo", "Cairo", "Quito", "New Delhi", "Hanoi", "Perth", "Austin"]
TOPICS = ["gravity", "inflation", "trial", "trail", "plant", "planet", "desert", "dessert", "iron", "tides"]
PROGRAM = """def total(orders, limit=10):
    # add up what is owed
    result = 0
    for order in orders:
        if order.is_paid and order.size < limit:
            result += order.price * order.size
            log(order, reason="paid in full", urgent=True)
    names = " ".join(order.name for order in orders[1:])
    notify(names, min(result, limit), channel=default_channel, retries=3)
    return result
"""
CODE_EDITS = [
    (" * ", " / "),
    (" and ", " or "),
    ("True", "False"),
    ("min(", "max("),
    ("[1:]", "[:1]"),
    ('" "', '""'),
    ("paid in full", "paid in part"),
    ("return result", "return Result"),
    ("            log", "        log"),
    ("    return", "        return"),
    ("    notify", "    # notify"),
    ("(names, min(result, limit),", "((names, min(result, limit)),"),
    ("    result = 0\n", ""),
]
SHAPES = {
    "text": lambda code: {"text": code},
    "prompt": lambda code: {"prompt": f"Find the bug.\n{code}"},
    "answer": lambda code: {"prompt": "Total them", "response": code},
    "fenced": lambda code: {"prompt": "Total them", "response": f"{prose(0, 20)}\n```python\n{code}```\n{prose(1, 9)}"},
    "unfenced": lambda code: {"text": f"{prose(0, 20)}\n\n{code}\n{prose(1, 20)}"},
    "rejected": lambda code: {"prompt": "Total them", "chosen": prose(0, 3), "rejected": code},
}


@pytest.mark.parametrize("path", sorted(Path(__file__).with_name("faults").iterdir()), ids=lambda path: path.stem)
def test_different_rows_stay_whole_and_their_copies_go(path):
    rows = read(path)
    result = run(rows * 3)
    assert result.rows == rows
    assert result.gone == {row: row % len(rows) for row in range(len(rows), 3 * len(rows))}


@pytest.mark.parametrize("shape", SHAPES)
def test_programs_that_differ_in_one_edit_stay(shape):
    rows = [SHAPES[shape](code) for code in (PROGRAM, *(PROGRAM.replace(*edit, 1) for edit in CODE_EDITS))]
    assert run(rows).rows == rows


@pytest.mark.parametrize("shape", ["text", "answer", "fenced"])
def test_a_program_with_other_spacing_or_comments_is_a_copy(shape):
    copies = [
        PROGRAM.replace("\n", " \r\n"),
        PROGRAM.replace("    ", "\t"),
        PROGRAM.replace("limit=10", "limit = 10"),
        PROGRAM.replace("\n    return", "\n\n    return"),
        PROGRAM.replace("owed", "owed now"),
        PROGRAM.replace("return result", "return result  # done"),
    ]
    assert run(list(map(SHAPES[shape], [PROGRAM, *copies]))).gone == dict.fromkeys(range(1, 7), 0)


@pytest.mark.parametrize("slots", [CITIES, TOPICS])
@pytest.mark.parametrize(
    "template", ["{context} Write an essay on {slot}.", "What is {slot}?\n{context}", "{context}\nQuestion: {slot}"]
)
@pytest.mark.parametrize("shape", ["prompt", "short answer", "answer", "text"])
def test_a_template_with_other_fillings_stays(slots, template, shape):
    if shape == "text":  # with no answers to compare, "trail" may be a slip for "trial"
        slots = [slot for slot in slots if slot not in ("trail", "planet", "dessert")]
    rows = []
    for slot in slots:
        prompt = template.format(context=CONTEXT, slot=slot)
        answer = {"short answer": {"response": "Yes"}, "answer": {"response": f"{ANSWER} {slot} {ANSWER} {ANSWER}"}}
        rows.append({"text" if shape == "text" else "prompt": prompt} | answer.get(shape, {}))
    assert run(rows).rows == rows


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Count the verbs.", "Count the nouns."),
        ("Shorten the text above.", "Lengthen the text above."),
        ("Fasse den Absatz zusammen.", "Fasse den Titel zusammen."),
        ("Label: spam", "Label: ham"),
        ("Hypothesis: It is old.\nLabel: neutral", "Hypothesis: It is wet.\nLabel: neutral"),
        ("Summary:", "Keywords:"),
    ],
)
def test_a_text_with_another_instruction_or_label_at_its_end_stays(first, second):
    rows = [f"{CONTEXT}\n{each}" for each in (first, second)]
    assert run(rows).texts == rows


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("( [ ] )", "( [ ) ]"),
        ("[]", "{}"),
        ("(1,)", "(1)"),
        ("~5", "5"),
        ("!x", "!!x"),
        ("6'", '6"'),
        ("a..b", "a...b"),
    ],
)
@pytest.mark.parametrize("answer", [{}, {"response": ANSWER}])
def test_marks_that_a_prompt_asks_about_keep_it_apart(first, second, answer):
    rows = [{"prompt": f"What can you say of {each} here?"} | answer for each in (first, second)]
    restyled = {"prompt": rows[0]["prompt"].replace("here?", "here") + " "} | answer
    assert run([*rows, restyled]).gone == {2: 0}


@pytest.mark.parametrize("shape", ["text", "answer"])
def test_scripts_without_operators_that_differ_in_one_word_stay(shape):
    script = "\n".join(
        [*(text(line, 4) for line in range(12)), "ufw allow ssh", "chmod -R go www", "ls -l", text(13, 4)]
    )
    rows = [script, script.replace("allow", "deny"), script.replace("-R", "-r"), script.replace("-l", "-a")]
    rows += ["x=5\necho $x", "x = 5\necho $x", ".nav .item { top: 0 }", ".nav.item { top: 0 }"]
    rows = list(map(SHAPES[shape], rows))
    assert run([*rows, rows[1]]).gone == {8: 1}


def test_a_slot_anywhere_in_a_prompt_keeps_it_apart():
    rows = [{"prompt": f"{prose(0, 20)} It is about {slot} today. {prose(1, 20)}"} for slot in TOPICS]
    assert run(rows).rows == rows


@pytest.mark.parametrize(
    "template",
    [
        "{question}\n\n{context}\n\n{answer}",
        "{context}\n{question}\n{answer}",
        "{context} {question}",
        "Context: {context}\nQuestion: {question}\nAnswer: {answer}",
        "<|im_start|>user\n{context} {question}<|im_end|>\n<|im_start|>assistant\n{answer}",
    ],
)
@pytest.mark.parametrize("answer_sentences", [1, 12])
def test_other_questions_on_one_context_stay_whole(template, answer_sentences):
    questions = [
        "Who built the mill?",
        "Who sold the mill?",
        "When was the mill built?",
        "who owns the mill",
        "From the passage, extract the dates.",
        "From the passage, extract the names.",
        "How much is 5 + 3?",
        "How much is 5 + 4?",
        "Make this text shorter.",
        "Make this text funnier.",
    ]
    rows = [
        template.format(context=CONTEXT, question=question, answer=prose(question, answer_sentences))
        for question in questions
    ]
    assert run(rows).texts == rows


@pytest.mark.parametrize(
    ("first", "second"),
    [("5 MW", "5 mW"), ("8 Mb", "8 MB"), ("X = x + 1", "x = x + 1"), ("(0, 1) then", "[0, 1] then"), ("US", "us")],
)
def test_case_and_brackets_that_carry_meaning_keep_prompts_apart(first, second):
    rows = [{"prompt": f"{CONTEXT} Now {each} is given.", "response": ANSWER} for each in (first, second)]
    assert run(rows).rows == rows


def test_pairs_whose_rejected_answers_have_other_faults_stay():
    rows = [
        {"prompt": "Tell me", "chosen": CONTEXT, "rejected": CONTEXT.replace(CONTEXT.split()[at], "wrong", 1)}
        for at in (50, 150, 250)
    ]
    assert run([*rows, rows[1]]).gone == {3: 1}


@pytest.mark.parametrize(
    "change",
    [
        str.lower,
        str.upper,
        lambda page: " ".join(page.split()),
        lambda page: page.replace("Describe", "Descirbe"),
        lambda page: page.replace(CONTEXT.split()[100], "other", 1),
        lambda page: page.replace("the yard", "yard"),
    ],
)
def test_true_near_copies_go(change):
    page = f"Describe the yard in Reading.\n\n{CONTEXT} It gave 5 MW in all."
    assert run([page, change(page)]).gone == {1: 0}
    assert run([{"prompt": each, "response": ANSWER} for each in (page, change(page))]).gone == {1: 0}


def test_pages_with_another_footer_or_a_lost_end_go():
    pages = [
        f"{CONTEXT}\nPosted in our news section today.",
        f"{CONTEXT}\nShare this story with friends.",
        CONTEXT[:-99],
        CONTEXT[99:],
        f"{CONTEXT}\nHome | About | Contact",
    ]
    assert run(pages[:3]).gone == {1: 0, 2: 0}
    assert run([CONTEXT, *pages]).gone == dict.fromkeys(range(1, 6), 0)


def test_a_short_answer_with_one_idle_word_changed_is_a_copy():
    answer = text("answer", 40).split()
    changed = [[*answer[:12], word, *answer[13:]] for word in ("rather", "not", "7")]
    assert run([{"prompt": "Tell me", "response": " ".join(each)} for each in (answer, *changed)]).gone == {1: 0}


def test_a_slip_in_a_prompt_is_known_by_the_corpus():
    rows = [{"prompt": f"{text(row, 30)} describe the harbour {text(-row - 1, 30)}"} for row in range(4)]
    slip = {"prompt": rows[0]["prompt"].replace("harbour", "harbuor")}
    assert run([*rows, slip]).gone == {4: 0}
    assert run([rows[0], slip]).gone == {}


@pytest.mark.parametrize("seed", range(20))
def test_the_edits_turn_one_text_into_the_other(seed):
    rng = random.Random(seed)
    vocabulary = range(1, rng.choice([3, 20, len(WORDS)]))
    first = rng.choices(vocabulary, k=rng.randrange(1, 300))
    second = edited([*first, *first[:20]], rng.randrange(20), rng, vocabulary)
    rebuilt = list(first)
    found = edits(np.array(first, np.uint32), np.array(second, np.uint32)).tolist()
    for start, end, other_start, other_end in reversed(found):
        rebuilt[start:end] = second[other_start:other_end]
    assert rebuilt == second
    assert len(vocabulary) < 100 or sum(end - start for start, end, *_ in found) <= 3 * 20
