"""Which whole rows go: the url and document layers, and the guards."""

import pytest
from texts import HAN, WORDS, families, jaccard, prose, run, shingles, text, words

from data_utils.dedup.rows import inputs
from data_utils.dedup.signature import canonical_url


def test_red_blue_red_and_empty_texts():
    result = run(["red", "blue", "", "red", " ", "?", "!", {"text": None}])
    assert result.gone == {3: 0}
    assert [(line["layer"], line["score"]) for line in result.log] == [("url", 1.0)]


@pytest.mark.parametrize("layers", ["url", "document", "span", "url,document,paragraph,span"])
def test_equal_texts_all_name_the_first_and_different_ones_all_stay(layers):
    assert run([text(0)] * 300, layers=layers).gone == dict.fromkeys(range(1, 300), 0)
    different = [text(seed) for seed in range(300)]
    assert run(different, layers=layers).texts == different


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Stra\u00dfe  caf\u00e9", "STRASSE cafe\u0301"),
        ("\ufb01ne \uff21\uff22\uff23 \uff11\uff12", "fine abc 12"),
        ("\ud55c\uad6d", "\u1112\u1161\u11ab\u1100\u116e\u11a8"),
        ("so\u00adft\u00a0hyphen\u2026", "soft hyphen..."),
        ("1,000 cats", "1000 cats"),
        ("\ufdfa" * 40, "\ufdfa" * 40 + " "),
    ],
)
def test_case_spacing_and_unicode_forms_make_no_difference(first, second):
    assert run([first, second]).gone == {1: 0}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("3 + 4", "3 - 4"),
        ("3.5", "35"),
        ("(a+b)*c is", "a+b*c is"),
        ("let a != b", "let a = b"),
        ("\U0001f44d", "\U0001f44e"),
        ("a b", "ab"),
        ("\u304b", "\u304c"),
        ("dog bites man", "man bites dog"),
        ("read a file in C#", "read a file in C"),
        ("the value of 5! + 3", "the value of 5 + 3"),
        ("now find f'(x) here", "now find f(x) here"),
        ("evaluate |x - 3| there", "evaluate x - 3 there"),
        ("return x && y", "return x || y"),
        ("is .5 more", "is 5 more"),
        ("what is 10\u00b2", "what is 102"),
    ],
)
def test_short_texts_that_differ_stay(first, second):
    assert run([first, second]).gone == {}


@pytest.mark.parametrize("count", [6, 9, 10, 30])
def test_short_texts_with_one_more_word_are_found(count):
    assert run([text(0, count), f"{text(0, count)} extra"]).gone == {1: 0}


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "threshold"), [("general", 0.8), ("technical", 0.9), ("creative", 0.7)])
@pytest.mark.parametrize(("vocabulary", "gap"), [(WORDS, " "), (HAN, "")], ids=["english", "chinese"])
@pytest.mark.parametrize("seed", range(3))
def test_the_document_layer_agrees_with_brute_force(preset, threshold, vocabulary, gap, seed):
    rows = families(seed, vocabulary=vocabulary)
    sets, result = list(map(shingles, rows)), run(list(map(gap.join, rows)), layers="document", preset=preset)
    for line in result.log:
        assert line["kept_row"] < line["row"]
        assert threshold <= jaccard(sets[line["row"]], sets[line["kept_row"]]) == pytest.approx(line["score"], abs=1e-4)
    kept = [own for row, own in enumerate(sets) if row not in result.gone]
    missed = sum(jaccard(own, other) >= threshold for at, own in enumerate(kept) for other in kept[:at])
    assert len(result.gone) > 50
    assert missed <= 1  # the bands miss 2 in 1,000 of the pairs at the very threshold
    assert run(result.rows, layers="document", preset=preset).gone == {}


def test_no_row_goes_through_a_chain():
    tokens = words(0, 400)
    rows = [" ".join(tokens[start : start + 100]) for start in range(0, 280, 7)]  # each is like only its neighbours
    assert run(rows, layers="document").gone == {row: row - 1 for row in range(1, 40, 2)}


def test_a_large_cluster_of_near_copies_comes_down_to_one():
    rows = [f"{text(0, 120)} {word}" for word in WORDS[:2000]]
    assert run(rows).gone == dict.fromkeys(range(1, 2000), 0)


def test_shards_and_threads_do_not_change_the_result(monkeypatch):
    rows = [" ".join(tokens) for tokens in families(7)] + [f"{prose(row, 3)} {prose('same', 9)}" for row in range(9)]
    whole = run(rows, threads=1)
    monkeypatch.setattr(inputs, "BLOCK_BYTES", 9000)
    monkeypatch.setattr("data_utils.dedup.match.buckets._KEYS_PER_TASK", 2000)
    monkeypatch.setattr("data_utils.dedup.signature._TOKENS_PER_TASK", 5000)
    divided = run(rows, threads=3)
    assert {(line["format_version"], line["action"]) for line in whole.log} == {(1, "removed"), (1, "cut")}
    assert (divided.rows, divided.log) == (whole.rows, whole.log)
    assert divided.summary["diversity"] == whole.summary["diversity"]


def test_unrelated_texts_in_other_scripts_all_stay():
    for first, last, gap in ((0x6000, 0x6100, ""), (0x430, 0x450, " "), (0xE01, 0xE2F, ""), (0x627, 0x63A, " ")):
        letters = list(map(chr, range(first, last)))
        rows = [gap.join("".join(words(f"{row}/{at}", 4, letters)) for at in range(20)) for row in range(50)]
        assert run(rows).texts == rows


@pytest.mark.slow
@pytest.mark.parametrize("length", [10, 45, 120])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("5", "7"),
        ("two", "three"),
        ("3 + 4", "3 - 4"),
        ("is", "is not"),
        ("has", "does not have"),
        ("can", "cannot"),
        ("option A", "option D"),
        ("\u662f", "\u4e0d\u662f"),
    ],
)
def test_problems_that_differ_in_a_number_or_a_negation_stay_whole(first, second, length):
    problems = [f"{text(0, length)} {each} {text(1, length)}?" for each in (first, second)]
    assert run(problems).texts == problems
    assert run([{"question": each, "answer": "yes"} for each in problems]).gone == {}


def test_a_date_does_not_keep_long_pages_apart_unless_they_are_technical():
    pages = [f"{text(0, 300)} updated in {year} {text(1, 300)}" for year in (2020, 2021)]
    assert run(pages).gone == {1: 0}
    assert run(pages, preset="technical").texts == pages


def test_listed_terms_keep_texts_apart(tmp_path):
    (tmp_path / "terms.txt").write_text("Aspirin\nfolic acid\n\u9752\u9709\u7d20\n")
    terms = ["aspirin", "folic acid", "citric acid", "\u9752\u9709\u7d20", "boric acid", "ASPIRIN too"]
    rows = [f"{text(0, 300)} {term} {text(1, 300)}" for term in terms]
    assert run(rows).gone == dict.fromkeys(range(1, 6), 0)
    result = run(rows, domain_terms="terms.txt")
    assert result.gone == {4: 2, 5: 0}
    assert result.texts == rows[:4]


def test_a_partial_copy_of_a_long_document_goes_but_a_fuller_one_stays():
    tokens = words(0, 12_000)
    whole, part = " ".join(tokens), " ".join(tokens[5000:7000])
    assert run([whole, part], layers="document").gone == {1: 0}
    assert run([part, whole], layers="document").gone == {}


def pair(prompt, chosen, rejected):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def test_a_pair_is_one_record_and_a_flipped_one_is_a_conflict():
    good, nearly = text(1, 100), f"{text(1, 100)} indeed"
    rows = [
        pair("Why?", good, nearly),
        pair("why?", nearly, good),
        pair("Why?", good, text(2)),
        pair("How?", good, nearly),
    ]
    result = run([*rows, pair("WHY?", f"Well {good}", text(2))])
    assert (result.rows, result.gone) == (rows, {4: 2})
    assert result.summary["conflicts"] == [{"row": 1, "kept_row": 0}]


def test_a_pair_that_differs_only_in_case_can_be_flipped_too():
    rows = [pair("Say it loudly", "HELLO", "hello"), pair("Say it loudly", "hello", "HELLO")]
    result = run([*rows, rows[1]])
    assert (result.rows, result.summary["conflicts"]) == (rows, [{"row": 1, "kept_row": 0}])


@pytest.mark.parametrize(
    "form", ["<|im_start|>system\n{}<|im_end|>{}", "\n\nHuman: {} {}\n\nAssistant: Yes", "<s>[INST] {} {} [/INST] Yes"]
)
@pytest.mark.parametrize("length", [5, 90])
def test_a_transcript_in_a_text_column_keeps_its_system_prompt(form, length):
    rows = [form.format(prose(0, 40), text(seed, length)) for seed in range(5)]
    assert run([*rows, f"{rows[1]} {'indeed' if 'Yes' in form else 'please'}"]).texts == rows


@pytest.mark.parametrize("inline", [False, True])
def test_a_shared_system_prompt_makes_no_duplicate(inline):
    system = prose(0, 30)

    def row(question):
        turns = [("user", f"{system}\n{question}")] if inline else [("system", system), ("user", question)]
        return {"messages": [{"role": role, "content": content} for role, content in [*turns, ("assistant", "Yes")]]}

    rows = [row(text(seed, 5)) for seed in range(80)]
    result = run([*rows, rows[7]])
    assert (result.rows, result.gone) == (rows, {80: 7})


def test_rows_with_prompts_are_removed_whole_or_kept():
    answer = prose(0, 20)
    rows = [{"prompt": "Tell me", "completion": answer}, {"prompt": "Sing it", "completion": f"{prose(1, 9)} {answer}"}]
    result = run([*rows, {"prompt": "Tell me", "completion": prose(0, 9)}, {"prompt": "Tell me", "completion": "No"}])
    assert result.rows[:2] == rows
    assert [(line["row"], line["layer"]) for line in result.log] == [(2, "paragraph")]
    assert run(rows, text_column="completion").rows == rows


@pytest.mark.parametrize(
    "url",
    [
        "HTTP://WWW.Example.com:80/a/b/?y=2&x=1#top",
        "https://example.com:443/%61/b?x=1&utm_source=z&y=2&fbclid=3",
        "example.com/a/b?x=1&y=2",
    ],
)
def test_canonical_urls(url):
    assert canonical_url(url) == ("example.com/a/b?x=1&y=2", "example.com")
    assert canonical_url("https://example.com:8443/A")[0] == "example.com:8443/A"
    assert canonical_url("http://[broken") == canonical_url("n/a") == ("", "")


def test_the_same_url_is_a_duplicate_only_with_the_same_text():
    urls = ["http://a.org/p", "https://A.org/p?utm_medium=x", "http://a.org/p", "http://b.org/"]
    texts = [text(0, 99), f"{text(0, 99)} more", text(1), f"{text(0, 99)} else"]
    assert run([{"text": each, "url": url} for each, url in zip(texts, urls, strict=True)], layers="url").gone == {1: 0}


def test_diversity_counts_what_was_kept():
    result = run([text(row % 100, 200) for row in range(400)])
    before, after = result.summary["diversity"].values()
    assert (before["tokens"], after["tokens"], after["ngram_coverage"]) == (80_000, 20_000, 1)
    assert (before["distinct_ngram_share"], after["distinct_ngram_share"]) == pytest.approx((0.99 / 4, 0.99), rel=0.03)
    before, after = run([text(0)] * 3 + ["".join(words(0, 9, HAN))]).summary["diversity"].values()
    assert (before["language_entropy"], after["language_entropy"]) == pytest.approx((0.8113, 1), abs=1e-4)
