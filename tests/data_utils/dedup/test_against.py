"""`--against`: what is a leak of an evaluation item, what only resembles one, and what the log says of it."""

import gzip
import html
import json
import random
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from texts import HAN, prose, run, text, words, write

from data_utils.dedup.kernels.containment import NOWHERE, align
from data_utils.dedup.kernels.hashing import read_only
from data_utils.dedup.match.against.scanning import LONGEST_PASSAGE, OVERLAP
from data_utils.errors import DataError

QUESTION = (
    "Mara's orchard has 16 rows of 25 pear trees. A storm knocks down 3 trees in every row, and she then plants 1200 "
    "saplings behind the barn. How many trees stand on her farm afterwards?"
)
SOLUTION = (
    "Each row keeps 25-3=<<25-3=22>>22 pear trees.\nSo the orchard keeps 16*22=<<16*22=352>>352 trees.\n"
    "With the saplings there are 352+1200=<<352+1200=1552>>1552 trees.\n#### 1552"
)
PLAIN_SOLUTION = re.sub(r"<<.*?>>|\n####.*", "", SOLUTION)
ITEMS = [{"question": text("other", 30), "answer": "7"}, {"question": QUESTION, "answer": SOLUTION}]
CONTEXT = (
    "The town of Averly lies where the river Senn leaves the hills. Its mill was built in 1790 by a widow named Orla "
    "Finch, who sold flour to the barges going south. After the great flood of 1821 the council moved the market to "
    "the upper square and planted limes along the new road. Today most people work in the orchards or travel to the "
    "coast by train, and every autumn the town holds a fair at which cider, wool and honey are sold."
)


def page(inside, seed=0):
    return f"{prose(f'before {seed}', 6)}\n{inside}\n{prose(f'after {seed}', 6)}"


def leaks(rows, items, **settings):
    """The log's lines, by row. Those of other layers are left out, so that none takes the credit or the blame."""
    result = run(rows, **{"against": write("eval.jsonl", items), "layers": "url"} | settings)
    return {line["row"]: line for line in result.log if line["reason"] == OVERLAP.text}


def named(rows, items, **settings):
    return {row: line["against_row"] for row, line in leaks(rows, items, **settings).items()}


def numbers_as(form, source=QUESTION):
    return re.sub(r"\d+", lambda number: form.replace("N", number[0]), source)


def reworded(question):
    return question.replace("How many trees stand on her farm afterwards?", "Work out the final total.")


LEAKS = {
    "dollars": (numbers_as("$N$"), "prompt"),
    "latex": (numbers_as(r"\(\mathbf{N}\)").replace("1200", "1{,}200").replace("pear", r"\text{pear}"), "prompt"),
    "bold": (numbers_as("**N**"), "prompt"),
    "tags": ("".join(f'<span class="w">{html.escape(word)}</span>&nbsp;' for word in QUESTION.split()), "prompt"),
    "spelled": (QUESTION.replace("25", "twenty-five").replace("16", "sixteen").replace("1200", "1,200"), "prompt"),
    "zeros": (numbers_as("N.00"), "prompt"),
    "words changed": (QUESTION.replace("storm", "gale").replace("behind", "near").replace("farm", "land"), "prompt"),
    "last sentence reworded": (reworded(QUESTION), "prompt"),
    "and its solution": (f"{reworded(QUESTION)}\n{SOLUTION}", "prompt"),
    "solution": (SOLUTION, "answer"),
    "solution as JSON": (json.dumps({"working": SOLUTION}), "answer"),
    "plain solution": (PLAIN_SOLUTION, "answer"),
    "solution in latex": (re.sub(r"[\d*+=-]{5,}", r"$\g<0>$", PLAIN_SOLUTION).replace("*", r" \times "), "answer"),
}
LOOKALIKES = {
    "other numbers": numbers_as("N7"),
    "one other number": QUESTION.replace("3", "4"),
    "swapped numbers": QUESTION.replace("16 rows of 25", "25 rows of 16"),
    "a negation": QUESTION.replace("trees stand", "trees never stand"),
    "other working": numbers_as("N7", PLAIN_SOLUTION),
    "another operator": PLAIN_SOLUTION.replace("16*22", "16+22"),
    "the topic": "Tom's orchard has 16 pear trees and 25 plum trees. How many trees stand on his farm?",
    "a stock phrase": "How many trees stand on her farm afterwards?",
    "scattered": f" {prose('between', 12)} ".join(re.findall(r"(?:\S+ ?){1,6}", QUESTION)),
}


@pytest.mark.parametrize("preset", ["general", "technical", "creative", "records"])
@pytest.mark.parametrize("place", [str, page])
def test_an_item_is_found_in_any_form_and_its_lookalikes_stay(place, preset):
    kinds = [*LEAKS, *LOOKALIKES]
    rows = [*(place(row) for row, _ in LEAKS.values()), *map(place, LOOKALIKES.values())]
    found = {
        kinds[row]: (line["against_row"], line["against_part"])
        for row, line in leaks(rows, ITEMS, preset=preset).items()
    }
    assert found == {kind: (1, part) for kind, (_, part) in LEAKS.items()}


def test_a_question_with_markup_and_a_short_one_with_its_answer():
    baker = (
        "A baker fills 12 trays with 8 rolls each and sells 30 rolls before noon. "
        "How many rolls are left for the afternoon?"
    )
    river = "The Senn flows through it on its way from the hills to the coast, past the old mill and the orchards."
    items = [
        {"question": baker, "answer": "66"},
        {"question": "Which river flows through the town of Averly?", "answer": river},
    ]
    rows = [
        f"Homework. {numbers_as('$N$', baker)} Answer: 66",
        f"Quiz night. Which river flows through the town of Averly? {river} Our next round covers castles, cheeses and "
        "famous shipwrecks, and teams should register at the bar before eight.",
    ]
    result = run(rows, against=write("eval.jsonl", items))
    assert (result.rows, [line["against_row"] for line in result.log]) == ([], [0, 1])


@pytest.mark.parametrize("length", range(6, 12))
def test_a_short_question_in_a_page_needs_its_answer(length):
    question = f"{text(0, length)}?"
    rows = [page(f"{question} Lisbon."), page(f"{question} Porto."), page(f"{question[:-1]} and more? Lisbon.")]
    assert named(rows, [{"question": question, "answer": "Lisbon"}]) == {0: 0}


def test_a_short_question_with_other_markup_or_none():
    item = {"question": "What is 25% of 3/4 of 80?", "answer": "15"}
    rows = [page(f"{numbers_as('$N$', item['question'])} **15**"), page("what is 25 percent of 3/4 of 80 15")]
    assert named(rows, [item]) == {0: 0, 1: 0}


def test_a_question_that_goes_on_or_starts_with_another_number_stays():
    birds = "3 trees each had 7 blue birds in them, and 1 final tree had 3 blue birds. How many birds were there?"
    items = [{"question": birds}, {"question": "Which of these colours are primary colours?"}]
    rows = [birds, "5" + birds[1:], "Which of these colours are primary colours: red, green, violet?"]
    assert named([{"question": row} for row in rows], items) == {0: 0}


def test_a_short_prompt_must_have_the_same_signs():
    items = ["What is C?", "What is 12 + 5?", "What does the <div> tag do?", "Simplify a*b", "Square -4 for me"]
    others = ["What is C++?", "What is 12 * 5?", "What does the <span> tag do?", "Simplify a/b", "Square 4 for me"]
    same = ["what is c", r"What is \(12+5\)?", "Q: What does the <div> tag do?", r"Simplify $a \cdot b$"]
    rows = [{"prompt": prompt, "completion": "Yes"} for prompt in same + others]
    assert named(rows, [{"question": item} for item in items]) == {row: row for row in range(len(same))}


def test_the_log_has_each_copy_s_passage_and_the_best_item():
    passage = numbers_as(r"\(N\)").replace("'", "&#39;")[:-1]
    answer = f"Voil\u00e0, 5kg &amp; \\textbf{{more}}: {passage}? {prose(0, 3)}"
    long = prose(1, 20)
    items = [{"question": QUESTION.replace("storm", "gale")}, {"question": QUESTION}, {"question": long}]
    rows = [{"prompt": "Help", "completion": answer}] * 2 + [{"prompt": long, "completion": "No"}]
    found = leaks(rows, items)
    for line in found[0], found[1]:
        assert (line["against_row"], line["passage"], line["passage_field"]) == (1, passage, "chosen")
        assert answer[line["passage_start"] : line["passage_end"]] == passage
    assert (found[2]["passage"], found[2]["passage_end"]) == (long[:LONGEST_PASSAGE], len(long) - 1)


@pytest.mark.parametrize("form", ["{c}\nQuestion: {q}", "{q}\n\n{c}", "{c} {q}", "{c} {c2} {q}"])
@pytest.mark.parametrize("column", ["prompt", "text"])
@pytest.mark.parametrize("asked", [1, 2, 3])
def test_a_shared_context_does_not_outweigh_another_question(form, column, asked):
    questions = ["Who built the mill?", "What is sold at the fair?", "Name the river.", "When was the mill built?"]
    questions += ["Who is it?"]
    rows = [
        {column: form.format(c=CONTEXT, c2=prose(0, 30), q=question)} for question in [*questions, "List the dates."]
    ]
    rows[0] = {column: page(rows[0][column])}
    items = [{column: form.format(c=CONTEXT, c2=prose(0, 30), q=question)} for question in questions[:asked]]
    assert named(rows, items) == {row: row for row in range(asked)}


@pytest.mark.parametrize("asked", [1, 2, 4])
def test_a_template_filled_with_another_name_stays(asked):
    cities = ["Paris", "Lima", "Oslo", "Cairo", "Quito", "Hanoi"]
    rows = [{"prompt": f"{prose(0, 3)} Plan a week in {city} for me. {prose(1, 3)}"} for city in cities]
    assert named([{"prompt": page(row["prompt"])} for row in rows], rows[:asked]) == {row: row for row in range(asked)}


def test_items_that_are_all_stock_phrases_are_found_whole():
    rng = random.Random(0)
    facts = [f"{name} went to the {room}." for name in ("Ann", "Bo", "Cy") for room in ("hall", "yard", "loft")]
    stories = list(dict.fromkeys(" ".join(rng.sample(facts, 6)) + " Where is Bo?" for _ in range(400)))
    rows = [page(story) for story in stories[280:]]
    assert named(rows, [{"question": story} for story in stories[:300]]) == {row: 280 + row for row in range(20)}


def test_a_stock_answer_is_no_leak():
    refusal = "I am sorry, but as a language model I cannot give personal advice on such private matters. Please ask "
    refusal += "a qualified professional or another trusted person instead."
    items = [{"prompt": text(0, 20), "completion": refusal}]
    assert not named([{"prompt": text(1, 20), "completion": refusal}], items)


def test_code_items():
    code = "def count_peaks(xs):\n  total = 0\n  for i in range(1, len(xs) - 1):\n"
    code += "    total += xs[i - 1] < xs[i] > xs[i + 1]\n  return total"
    tests = [f"assert count_peaks({values}) == {peaks}" for values, peaks in (([1, 9, 2], 1), ([4, 8, 3, 7, 5], 2))]
    item = {"text": "Write a function to count the peaks of a list.", "code": code, "test_list": tests, "by": CONTEXT}
    rows = [
        {"prompt": "How do I find local maxima?", "completion": f"Try this:\n```python\n{code}\n```"},
        {"prompt": "Make these pass:\n" + "\n".join(tests), "completion": "No"},
        {"prompt": item["text"], "completion": "No"},
        {"prompt": item["text"].replace("peaks", "dips"), "completion": code.replace("< xs[i] >", "> xs[i] <")},
        {"prompt": "Tell me of a town.", "completion": CONTEXT},
    ]
    parts = {row: line["against_part"] for row, line in leaks(rows, [item]).items()}
    assert parts == {0: "answer", 1: "answer", 2: "prompt"}


@pytest.mark.parametrize("count", [1, 50])
@pytest.mark.parametrize("length", [1, 6])
def test_a_stock_question_is_an_item_only_with_its_choices(count, length):
    def item(seed):
        choices = [text(f"{seed}/{choice}", length) for choice in range(4)]
        return {"question": "Which statement is true?", "choices": choices, "answer": "B"}

    def written(row):
        return "\n".join([row["question"], *map("{}. {}".format, "ABCD", row["choices"])])

    last = item(count - 1)
    rows = [last | {"choices": last["choices"][::-1], "answer": "C"}, {"question": page(written(last))}]
    rows += [item("other"), {"question": written(item("other")), "answer": "B"}, {"question": page(last["question"])}]
    assert named(rows, list(map(item, range(count)))) == {0: count - 1, 1: count - 1}


def test_chinese():
    facts = "小明的果园里有12排梨树，每排25棵。一场暴风雨吹倒了每排的3棵树，他又在谷仓后面种了40棵树苗。"  # noqa: RUF001
    question = facts + "现在农场里一共有多少棵树？"  # noqa: RUF001
    same = [
        question,
        question.replace("12", "十二").replace("25", "二十五"),
        question.replace("现在农场里一共有", "请问农场总共剩下"),
    ]
    rows = ["".join([*words(row, 80, HAN), "。", each, *words(-row, 80, HAN)]) for row, each in enumerate(same)]
    rows.append(question.replace("12", "十三"))
    assert named(rows, [{"question": question}]) == {0: 0, 1: 0, 2: 0}


def test_a_row_that_an_item_quotes_and_a_long_text_with_gaps():
    document = [prose(seed, 5) for seed in range(10)]
    rows = [document[4], page("\n".join(document[:3] + document[4:9])), page(document[5])]
    assert named(rows, ["\n".join(document[:9])]) == {0: 0, 1: 0}


@pytest.mark.parametrize("suffix", ["jsonl.gz", "parquet", "json"])
def test_every_kind_of_block_is_read_again(suffix):
    def saved(name, rows):
        path = Path(f"{name}.{suffix}")
        if suffix == "parquet":
            pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path)
        elif suffix == "json":
            path.write_text(json.dumps(rows))
        else:
            path.write_bytes(gzip.compress("\n\n".join(map(json.dumps, rows)).encode()))
        return str(path)

    items = [{"text": None, "code": "x"}, {"text": "Count.", "code": PLAIN_SOLUTION}]
    rows = [{"prompt": None, "completion": "No"}, *({"prompt": "Go", "completion": each} for each in ("No", SOLUTION))]
    result = run(None, saved("in", rows), against=saved("eval", items), skip_bad_rows=True)
    assert [(line["row"], line["against_row"]) for line in result.log if line["layer"] == "against"] == [(2, 1)]


@pytest.mark.parametrize(
    "settings", [{"threads": 2, "work_dir": "memory://against"}, pytest.param({"workers": 2}, marks=pytest.mark.slow)]
)
def test_the_log_is_the_same_for_any_shards_and_workers(settings, monkeypatch):
    rows = [page(row, seed) for seed, row in enumerate([*(row for row, _ in LEAKS.values()), *LOOKALIKES.values()])]
    whole = leaks(rows, ITEMS)
    monkeypatch.setattr("data_utils.dedup.rows.inputs.BLOCK_BYTES", 100)
    assert leaks(rows, ITEMS, **settings) == whole
    assert len(whole) == len(LEAKS)


def test_repetitive_text():
    item = "ha " * 2000 + text(0, 20)
    rows = ["ha " * 100_000, "ha " * 50_000 + item, f"{text(0, 4)} " * 20_000]
    assert named(rows, [{"question": item}]) == {1: 0}


@pytest.mark.parametrize("seed", range(20))
def test_an_alignment_pairs_equal_words_once_and_finds_all_of_a_copy(seed):
    rng = np.random.default_rng(seed)
    part, before, after = (rng.integers(1, 30, rng.integers(1, 300), np.uint32) for _ in range(3))
    edited = np.where(rng.random(len(part)) < 0.1, 99, part).astype(np.uint32)
    for copy in part, edited:
        haystack = np.concatenate([before, copy, after])
        partners = align(read_only(part), np.ones(len(part), bool), read_only(haystack))
        found = partners != NOWHERE
        assert (haystack[partners[found]] == part[found]).all()
        assert len(set(partners[found])) == found.sum() >= (len(part) if copy is part else 0.7 * len(part))


def test_what_overlaps_an_evaluation_set_goes_whatever_its_answer():
    question = f"{text(0, 20)} 12 {text(1, 10)}?"
    write("eval.jsonl", [{"question": question, "answer": "4"}, {"question": "Who is he?", "answer": "Me"}])
    rows = [
        {"prompt": question.upper(), "completion": "other"},
        {"prompt": "Help", "completion": f"{prose(2, 5)} {question} {prose(3, 5)}"},
        {"prompt": "who is he", "completion": "You"},
        {"prompt": question.replace("12", "13"), "completion": "5"},
        {"prompt": "Tell me who is he and why", "completion": "No"},
    ]
    result = run(rows, against="eval.jsonl")
    assert result.rows == rows[3:]
    assert [(line["layer"], line["against"], line["against_row"]) for line in result.log] == [
        ("against", "eval.jsonl", row) for row in (0, 0, 1)
    ]
    assert run([f"{prose(4, 9)} {question}", text(5)], against="eval.jsonl").gone == {0: None}


@pytest.mark.parametrize("column", ["prompt", "text"])
@pytest.mark.parametrize("template", ["Solve the following problem step by step: {}", f"{prose('shots', 60)} {{}} So?"])
def test_an_evaluation_set_s_template_neither_makes_nor_hides_an_overlap(column, template):
    questions = [text(seed, 20) for seed in range(160)]
    write("eval.jsonl", [{column: template.format(question)} for question in questions[:80]])
    unrelated = [{column: template.format(question)} for question in questions[80:]]
    leaks = [{column: f"Please help me with this homework of mine. {question}"} for question in questions[70:80]]
    result = run(unrelated + leaks, against="eval.jsonl", layers="url")
    assert result.rows == unrelated
    assert [line["against_row"] for line in result.log] == list(range(70, 80))


def test_a_question_in_the_system_prompt_is_an_overlap():
    rows = [{"system": text(seed, 20), "prompt": "Solve it", "completion": "No"} for seed in range(2)]
    assert run(rows, against=write("eval.jsonl", [{"question": text(1, 20)}])).rows == rows[:1]


def test_an_item_is_found_in_the_system_prompt_of_a_row_with_reasoning():
    question = f"{text('question', 30)}?"
    turns = [("system", f"For example: {question}"), ("user", "Go on"), ("assistant", "Yes")]
    messages = [{"role": role, "content": content} for role, content in turns]
    messages[-1]["reasoning_content"] = "Why not."
    [line] = run([{"messages": messages}], against=write("test.jsonl", [{"question": question, "answer": "7"}])).log
    assert (line["against_row"], line["passage_field"]) == (0, "system")


ROBE = "A robe takes 2 bolts of blue fiber and half that much white fiber. How many bolts in total does it take?"
MINERAL = "Which property of a mineral can be determined just by looking at it?"
NOVEL = "Who wrote the novel Middlemarch?"
AUTHORS = ["Jane Austen", "George Eliot", "Charles Dickens", "Thomas Hardy"]


@pytest.mark.parametrize(
    "wrapper",
    [
        "{}\nLet's think step by step.",
        "{}\nAnswer:",
        "Question: {}\nAnswer:",
        "Q: {}\nA: Let's think step by step.",
        "{} Be brief.",
        "Solve the following problem.\n{}\nExplain your reasoning, and put the final answer in \\boxed{{}}.",
    ],
)
def test_a_wrapper_of_one_item_hides_nothing(wrapper):
    items = [{"question": wrapper.format(question), "answer": "George Eliot"} for question in (ROBE, MINERAL, NOVEL)]
    rows = [page(ROBE), page(MINERAL), page(f"{NOVEL} George Eliot."), page(ROBE.replace("2", "5")), page(NOVEL)]
    rows.append(wrapper.format("Who wrote the novel Emma?"))
    for number, item in enumerate(items):
        assert named(rows, [item]) == {number: 0}


def test_any_remark_may_follow_a_word_problem_but_a_request_beside_a_text_is_no_wrapper():
    items = [{"question": f"{QUESTION}\nPretend to be a pirate captain."}, {"question": f"{CONTEXT}\nExplain briefly."}]
    assert named([page(QUESTION), f"{CONTEXT}\nTranslate into French."], items) == {0: 0}


@pytest.mark.parametrize(
    "columns",
    [
        {"choices": AUTHORS, "answer": 1},
        {"choices": AUTHORS, "answer": "B"},
        {"choices": AUTHORS, "answer": "George Eliot"},
        {"options": AUTHORS, "label": "1"},
        {"choices": {"text": AUTHORS, "label": list("1234")}, "answerKey": "2"},
        {"option1": AUTHORS[0], "option2": AUTHORS[1], "option3": AUTHORS[2], "answer": "2"},
        {"sol1": AUTHORS[0], "sol2": AUTHORS[1], "label": 1},
        dict(zip("ABCD", AUTHORS, strict=True)) | {"answer": "(B)"},
    ],
)
def test_a_question_with_its_correct_choice(columns):
    rows = [page(f"{NOVEL} {answer}.") for answer in ("George Eliot", "Jane Austen", "1", "B")]
    assert named(rows, [{"question": NOVEL} | columns]) == {0: 0}


@pytest.mark.parametrize(
    "item",
    [
        {"activity_label": "At the mine", "ctx_a": MINERAL[:30], "ctx": MINERAL, "endings": ["luster", "mass"]},
        {"goal": MINERAL, "sol1": "by its luster", "sol2": "by its mass", "label": 0},
        {"sentence": MINERAL, "option1": "luster", "option2": "mass", "answer": "1"},
        {"question_id": 1, "category": "rocks and other stones", "turns": [MINERAL, "And why is that so?"]},
    ],
)
def test_an_evaluation_set_with_other_columns(item):
    assert named([page(MINERAL), page("At the mine, by its luster")], [item], text_column="text") == {0: 0}


@pytest.mark.parametrize("content", ["id,question,answer\n0,,18\n1, ,3\n", "id,answer\n0,18\n"])
def test_an_evaluation_set_without_questions_is_an_error(content):
    Path("eval.csv").write_text(content)
    with pytest.raises(DataError, match="no question"):
        run([text(0)], against="eval.csv")


@pytest.mark.parametrize("question", ["".join(words(0, 40, HAN)), " ".join(words(0, 20, "бвгджзклмнпф"))])
def test_an_item_behind_json_escapes(question):
    escaped = json.dumps({"q": question})
    rows = [f"log: {escaped}", re.sub(r"(?<=\\u)\w{4}", lambda code: code[0].upper(), escaped)]
    rows.append(json.dumps({"q": question[::-1]}))
    assert named(rows, [{"question": question}]) == {0: 0, 1: 0}


def test_an_item_in_an_attribute():
    rows = [f'<input name="q" placeholder="{NOVEL}" data-answer="George Eliot">', f'<img src="a.png" alt="{MINERAL}">']
    rows.append(MINERAL.replace("mineral", '<a title="Rock" class="one of the many links on a page">mineral</a>'))
    items = [{"question": NOVEL, "answer": "George Eliot"}, {"question": MINERAL}]
    assert named(list(map(page, rows)), items) == {0: 0, 1: 1, 2: 1}
