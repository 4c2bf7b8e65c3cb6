"""The paragraph and span layers on plain text."""

import random
import textwrap

import pytest
from texts import HAN, prose, run, text, words


@pytest.mark.parametrize("layers", ["span", "paragraph", "url,document,paragraph,span"])
@pytest.mark.parametrize(
    ("before", "after", "left"),
    [
        (
            "{a} \u65e5\u672c\U0001f642. ",
            " \u00c9\u7ed3\u675f {b}",
            "{a} \u65e5\u672c\U0001f642. \u00c9\u7ed3\u675f {b}",
        ),
        ("{a}\n\n", "\n\n{b}", "{a}\n\n{b}"),
        ("{a} ", "\n{b}", "{a}\n{b}"),
        ("", " {b}", "{b}"),
        ("{a}\r\n\r\n\u2022 ", '\r\n\r\n"{b}"', '{a}\r\n\r\n"{b}"'),
        ("{a} \ufb01n\u2026 ", "", "{a} \ufb01n\u2026"),
    ],
)
def test_only_the_passage_is_cut_and_its_first_occurrence_stays(layers, before, after, left):
    passage, own = prose("shared", 7), {"a": prose("a", 4), "b": prose("b", 4)}
    rows = [f"{prose(1, 5)} {passage} {prose(2, 5)}", before.format(**own) + passage + after.format(**own)]
    result = run(rows, layers=layers)
    assert result.texts == [rows[0], left.format(**own)]
    [line] = result.log
    assert (line["row"], line["kept_row"], rows[1][line["start"] : line["end"]].strip("\u2022 \r\n")) == (1, 0, passage)


def test_a_chinese_passage_is_cut_at_its_stops():
    passage, first, second = ("".join(words(seed, 70, HAN)) + "\u3002" for seed in range(3))
    result = run([first + passage, f"{passage}\u300c\U00020bb7{second}\u300d"], layers="span")
    assert result.texts[1] == f"\u300c\U00020bb7{second}\u300d"


@pytest.mark.parametrize("layers", ["span", "paragraph"])
@pytest.mark.parametrize(
    "glue", [", and", " said Mr.", " in the U.S.", " by J.", " (as told.", ' "Not so.', ", e.g.", " at 3 p.m."]
)
def test_a_sentence_that_is_shared_in_part_stays(layers, glue):
    opening = f"{text('opening', 9).capitalize()}{glue}"
    shared = f"{prose('tail', 1)[:-1]}{')' * ('(' in glue)}{chr(34) * (chr(34) in glue)}."
    passage = prose("shared", 7)
    rows = [f"{prose(1, 9)} {shared} {passage}", f"{prose(2, 9)} {opening} {shared} {passage}"]
    assert run(rows, layers=layers).texts[1] == f"{prose(2, 9)} {opening} {shared}"


def story(*paragraphs):
    return "\n".join(textwrap.fill(each, 62, initial_indent="    ") for each in paragraphs) + "\n Reuter\n"


def test_wrapped_news_is_cut_between_its_paragraphs():
    names = " ".join(words("names", 70)).title() + "."
    rows = [story(prose(1, 9), names), story(prose(2, 9), f"{text(3, 12).capitalize()} {names}", prose(4, 2))]
    assert run(rows).texts == rows
    rows = [story(prose(1, 9), prose("shared", 7)), story(prose(2, 9), prose("shared", 7), prose(4, 2))]
    assert run(rows).texts[1] == story(prose(2, 9), prose(4, 2))


@pytest.mark.parametrize("layers", ["span", "paragraph"])
def test_a_row_is_never_left_as_a_scrap(layers):
    passage = prose("shared", 9)
    rows = [f"{prose(1, 9)} {passage} {prose(2, 9)}", f"{passage}\n REUTER", f"{passage} {prose(3, 1)}"]
    result = run(rows, layers=layers)
    assert (result.texts, result.gone) == ([rows[0], rows[2]], {1: 0})


def test_a_passage_that_the_rest_depends_on_stays():
    context = prose("context", 12)
    drawn = " ".join(random.Random(0).sample(context.lower().replace(".", "").split(), 40)).capitalize() + "."
    rows = [f"{context} {prose(1, 9)}", f"{context} {drawn}", f"{context}\nWhy is that? {prose(2, 9)}"]
    rows += [f"Summarise this.\n{context}\n{prose(3, 9)}", f"{context}\nInput: {prose(4, 9)}"]
    rows += [f"{prose(5, 9)} He began so:\n\n{context}", f"{prose(6, 9)} {context} She left. {prose(7, 9)}"]
    assert run(rows).texts == rows


@pytest.mark.parametrize(
    "template",
    [
        "You are a translator. {shared}\n{own}",
        "{shared} Translate the text below.\n\n{own}",
        "Review: {shared}\nSentiment: good\n\nReview: {own}\nSentiment:",
        "Customer: {own}\nAgent: {shared}",
        "1. {shared}\n2. {own}",
        "/*\n * {own}\n *\n * {shared}\n */\npackage mill;",
        "-- {own}\n-- {shared}\nmodule Mill where",
        "summary: {own}\nbody: {shared}",
        "17\t{own}\t{shared}",
        "17,{own},{shared}",
        "{own}\n<p>{shared}</p> More follows here.",
    ],
)
def test_what_a_template_or_a_format_holds_is_not_cut(template):
    rows = [template.format(shared=prose("shared", 7), own=prose(row, 9)) for row in range(3)]
    assert run(rows).texts == rows


def test_the_paragraph_layer_finds_what_edits_hide_from_the_span_layer():
    passage = prose("shared", 9)
    changed = " ".join("other" if at % 22 == 16 else word for at, word in enumerate(passage.split()))
    rows = [f"{prose(1, 9)}\n{passage}", f"{prose(2, 9)}\n{changed}\n{prose(3, 2)}"]
    assert run(rows, layers="span").texts == rows
    assert run(rows, layers="paragraph").texts == [rows[0], f"{prose(2, 9)}\n{prose(3, 2)}"]


def test_short_repeats_and_repeats_within_a_row_stay():
    rows = [f"{text(row)} {text('short', 25)} {text(-row - 1)}" for row in range(5)] + [f"{prose(9, 9)} " * 3]
    assert run(rows).texts == rows


def test_a_span_of_rare_words_may_be_shorter_than_one_of_common_words():
    common = words("common", 40)
    rows = [" ".join(random.Random(row).sample(common, 40)) for row in range(300)]
    for passage, is_cut in ((text("rare", 40), True), (" ".join(common), False)):
        assert bool(run([*rows, *(f"{text(row)}\n\n{passage}" for row in range(2))], layers="span").log) == is_cut


def test_a_row_made_of_earlier_passages_goes_and_names_them():
    rows = [f"{prose(1, 9)} {prose(2, 8)}", f"{prose(3, 9)} {prose(4, 6)}", f"{prose(4, 6)} {prose(2, 8)}"]
    result = run([*rows, rows[2]])
    assert (result.texts, result.gone) == (rows[:2], {2: 0, 3: 0})
    assert result.log[0]["also_in"] == [{"kept_row": 1}]


def test_a_row_that_stands_for_another_is_not_emptied():
    rows = [f"{prose(1, 9)} {prose(2, 9)}", prose(2, 9), f"{prose(2, 9)} Extra"]
    result = run(rows)
    assert (result.texts, result.gone) == (rows[:2], {2: 1})


@pytest.mark.parametrize("seed", range(5))
def test_against_brute_force_no_long_repeat_remains_and_nothing_is_lost(seed):
    rng = random.Random(seed)
    passages = [words(f"{seed}/{number}", rng.randrange(55, 200)) for number in range(15)]
    rows = [
        "\n\n".join(
            f"{text(f'{row}/{at}', 60).replace(' ', 'x ')} own{row}x{at}\n\n{' '.join(each)}\n\nend{row}x{at}"
            for at, each in enumerate(rng.sample(passages, 2))
        )
        for row in range(60)
    ]
    result = run(rows, layers="span")
    assert not result.gone
    assert [sum(" ".join(passage) in each for each in result.texts) for passage in passages] == [
        any(" ".join(passage) in row for row in rows) for passage in passages
    ]
    for line in result.log:
        assert rows[line["row"]][line["start"] : line["end"]].strip() in result.texts[line["kept_row"]]
    windows = [
        {tuple(tokens[at : at + 50]) for at in range(len(tokens) - 49)} for tokens in map(str.split, result.texts)
    ]
    assert len(set().union(*windows)) == sum(map(len, windows))


def test_a_text_of_one_repeated_token_is_no_trouble():
    rows = [f"{prose(row, 5)} {'La la la la la. ' * 10_000}{prose(-row - 1, 5)}" for row in range(3)]
    left = run(rows, layers="paragraph,span").texts[2].split()
    assert [word for word in left if word.lower().strip(".") != "la"] == f"{prose(2, 5)} {prose(-3, 5)}".split()
    assert len(left) < 110 + 50  # too few for a span
