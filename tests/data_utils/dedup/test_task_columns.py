"""Columns that change the task keep rows apart, in every format. Bookkeeping does not."""

import csv
import json
import logging
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet
from reading import said
from texts import prose, run, text, write

from data_utils.dedup.rows import blocks, inputs
from data_utils.dedup.rows.column_names import Use, use_of
from data_utils.dedup.rows.fields import Layout
from data_utils.dedup.rows.layouts import KnownColumns
from data_utils.dedup.rows.tasks import cell_digest
from data_utils.sources.base import SourceOptions
from data_utils.sources.loaders import LoaderSource
from data_utils.sources.lookup import find_source
from data_utils.sources.registry import PromptRawDataset

FORMATS = ["in.jsonl", "in.json", "in.csv", "python.csv", "in.parquet"]
BASES = {
    "text": {"text": text(0)},
    "answered": {"question": text(0), "solution": text(1)},
    "dialogue": {"messages": [said("user", text(0)), said("assistant", text(1))]},
}
TASKS = [
    ("choices", ["Ice floats", "Iron floats"], ["Iron floats", "Ice floats"]),
    ("images", ["a.png"], ["b.png"]),
    ("image_url", "https://a.org/1", "https://a.org/2"),
    ("URL", "https://a.org/1.jpg", "https://a.org/2.jpg"),
    ("tools", [{"name": "add"}], [{"name": "sub"}]),
    ("ground_truth", "4 MW", "4 mW"),
    ("ground_truth", {"date": "May", "id": 1}, {"date": "May", "id": 2}),
    ("test_list", ["assert f(1) == 2"], ["assert f(1) == 3"]),
    ("code", "if a:\n    b\nc", "if a:\n    b\n    c"),
    ("label", 2, 3),
    ("label", 0, 1),
    ("label", -1, 0),
    ("schema", "CREATE TABLE a", "CREATE TABLE b"),
    ("db_id", "singers", "pets"),
    ("unheard_of", False, None),
    ("reward_model", {"style": "rule", "ground_truth": "1"}, {"style": "rule", "ground_truth": "2"}),
    ("metadata", {"groundTruth": "1"}, {"groundTruth": "2"}),
]


def save(name, rows):
    names = list({key: None for row in rows for key in row})
    if name.endswith(".parquet"):
        parquet.write_table(pa.table({key: [row.get(key) for row in rows] for key in names}), name)
    elif name.endswith(".csv"):
        spell = str if name == "python.csv" else json.dumps
        with Path(name).open("w", newline="") as file:
            writer = csv.DictWriter(file, names)
            writer.writeheader()
            for row in rows:
                writer.writerow({key: spell(v) if isinstance(v, list | dict) else v for key, v in row.items()})
    elif name.endswith(".json"):
        Path(name).write_text(json.dumps(rows, indent=1))
    else:
        write(name, rows)
    return name


def loader(rows, **getters):
    kind = type(
        "Rows", (PromptRawDataset,), {"get_train_data": lambda _: rows, "get_eval_data": lambda _: [], **getters}
    )
    return LoaderSource(kind("", 0, -1, "rows"))


def parsed(source, layout=Layout()):  # noqa: B008
    if isinstance(source, str):
        source = find_source(source, SourceOptions(columns=KnownColumns(layout)))
    found = [block.parse(block.read()) for block in inputs.source_blocks(source, layout, str(Path.cwd()), False)]
    assert not [problem for each in found for problem in each.problems]
    return found


def tasks(source, **layout):
    return [task for each in parsed(source, Layout(**layout)) for task in each.tasks or [None] * len(each.kinds)]


def firsts(source, **layout):
    """For each row, the first one with its task and its digest of tools and labels."""
    systems = [each.texts(row)[0] for each in parsed(source, Layout(**layout)) for row in range(len(each.kinds))]
    keys = list(zip(tasks(source, **layout), systems, strict=True))
    return list(map(keys.index, keys))


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize(("column", "first", "second"), TASKS)
def test_a_column_that_changes_the_task_keeps_rows_apart_alike_in_every_format(base, column, first, second):
    rows = [{"id": at, **BASES[base], column: value} for at, value in enumerate([first, second, first])]
    assert firsts(save("in.jsonl", rows)) == [0, 1, 0]
    for name in FORMATS:
        assert tasks(save(name, rows)) == tasks("in.jsonl"), name


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("base", "column", "first", "second"),
    [
        ({"question": "Which statement is true?", "answer": 0}, "choices", ["Ice floats"], ["Bats fly"]),
        (BASES["answered"], "answer", "4", "5"),
        (BASES["dialogue"], "answer", "4", "5"),
        ({"question": "Who?"}, "answer", ["Ann", "Anne"], ["Bo"]),
        ({"question": "Who?"}, "answers", {"text": ["Ann"]}, {"text": ["Bo"]}),
        ({"question": "Who?", "tools": [{"name": "ask"}]}, "answers", ["Ann"], ["Bo"]),
        (BASES["answered"], "reasoning", "on", "off"),
    ],
)
def test_references_keep_rows_apart(name, base, column, first, second):
    assert firsts(save(name, [base | {column: value} for value in (first, second, first)])) == [0, 1, 0]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("base", ["text", "answered"])
def test_nested_task_data_counts_and_the_index_beside_it_does_not(name, base):
    rows = [BASES[base] | {"extra_info": {"index": at, "split": str(at), "limit": at % 2}} for at in range(3)]
    assert firsts(save(name, rows)) == [0, 1, 0]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("column", ["choices", "images", "tools", "ground_truth"])
@pytest.mark.parametrize("base", [{"question": "Which statement is true?", "answer": 0}, BASES["text"]])
def test_ten_tasks_with_one_text_all_stay_and_a_copy_goes(name, column, base):
    rows = [{"id": at, **base, column: [{"name": f"item{at % 10}"}], "date": f"May {at}"} for at in range(11)]
    result = run(None, save(name, rows))
    assert (result.gone, len(result.log)) == ({10: 0}, 1)


@pytest.mark.parametrize("name", FORMATS)
def test_a_passage_is_cut_only_for_a_text_with_the_same_task_and_a_title_is_none(name):
    texts = [f"{prose(at, 9)} {prose('shared', 9)}" for at in (0, 1, 0)]
    labelled = run(None, save(name, [{"text": each, "label": at} for at, each in enumerate(texts)]))
    assert labelled.texts == texts
    titled = run(None, save(name, [{"text": each, "title": f"No. {at}"} for at, each in enumerate(texts)]))
    assert titled.texts == [texts[0], prose(1, 9)]


def test_the_rest_of_a_column_that_is_read_in_part_counts():
    rows = [{"q": {"id": at, "stem": f"Why{'?' * at}", "choices": [at % 2]}} for at in range(3)]
    assert firsts(save("in.jsonl", rows), data_columns=("prompt=q.stem",)) == [0, 1, 0]


def test_images_as_bytes_or_within_messages_are_compared_and_not_refused():
    rows = [BASES["answered"] | {"images": [{"bytes": each, "path": None}]} for each in (b"\xff1", b"\xff2", b"\xff1")]
    assert firsts(save("in.parquet", rows)) == [0, 1, 0]
    parts = [[{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}] for url in "aba"]
    rows = [{"messages": [said("user", each), said("assistant", each[1:])]} for each in parts]
    for name in FORMATS:
        assert firsts(save(name, rows)) == [0, 1, 0]
    rows = [{"prompt": "What?", "chosen": "A cat", "image": Image.new("L", (2, 2), shade)} for shade in (0, 9, 0)]
    assert firsts(loader(rows)) == [0, 1, 0]


@pytest.mark.parametrize(
    "names",
    [
        "id ID _id uuid rowId docid ticket_id __index_level_0__ qid Date createdAt CREATED_AT crawl-date year",
        "source Source data_source source_file dataset split licence License lang language_code topic categories",
        "annotator worker_id model model_name chosen_model score reward num_tokens n_words word_count metadata meta",
        "group url timestamp dump file_path language_score token_count int_score minhash_cluster_size top_langs",
        "added created version attributes red_pajama_subset pile_set_name quality_signals date_download nlines digest",
        "prompt_id message_tree_id user_id created_date review_count review_result rank tree_state detoxify",
    ],
)
@pytest.mark.parametrize("base", ["text", "answered"])
def test_bookkeeping_keeps_no_rows_apart(names, base):
    rows = [BASES[base] | dict.fromkeys(names.split(), value) for value in ("1", "2")]
    assert tasks(save("in.jsonl", rows)) == tasks(save("in.parquet", rows)) == [None, None]


def test_names_that_only_look_like_bookkeeping_count():
    names = """source_code source_text tgt_lang answer_idx imageId audio_path dbid car_model user_query valid
    grid title entry_point correct_option_id instruction_id_list system_message tokens name type \u7b54\u6848 7"""
    assert [name for name in names.split() if use_of(name) != Use.TASK] == []


@pytest.mark.parametrize(
    "values",
    [
        [None, "", " ", [], {}, "[]", "{}", {"a": None}, float("nan")],
        [0, "0", 0.0, "0.0", np.int64(0)],
        [True, "true", "True", np.True_],
        [{"a": 1, "b": [2]}, {"b": ["2"], "a": "1", "c": None}, '{"b":[2],"a":1}', "{'a': 1, 'b': [2]}"],
    ],
)
def test_spellings_of_one_value_are_equal(values):
    assert len({cell_digest(name, value) for value in values for name in ("test_list", "testList", "Test list")}) == 1


def test_values_that_differ_are_not_equal():
    values = [
        None,
        0,
        False,
        "None",
        "007",
        7,
        "3.10",
        "3.1",
        [None, 1],
        [1],
        [[1]],
        ["a", "b"],
        ["ab"],
        "[" * 999 + "]" * 999,
    ]
    assert len({cell_digest("target", value) for value in values}) == len(values)


def test_a_prompt_that_is_given_twice_may_still_differ_a_little():
    prompts = [text(0), f"{text(0)} please"]
    assert tasks(save("in.jsonl", [{"prompt": p, "messages": [said("user", p)]} for p in prompts])) == [None, None]
    rows = [{"instruction": p, "input": "x y", "output": "z", "text": f"Q: {p} I: x y A: z"} for p in prompts]
    assert firsts(save("in.jsonl", [*rows, rows[0] | {"text": "A passage"}])) == [0, 0, 2]


def test_only_the_named_columns_are_compared():
    for name in FORMATS:
        assert run(None, save(name, [{"text": "a b", "label": at} for at in range(2)]), text_column="text").gone == {
            1: 0
        }


def test_the_fast_path_finds_what_python_does_also_in_a_column_that_comes_late(monkeypatch):
    rng = random.Random(0)
    pieces = ['"', "\\", "}", "{", ",", ":", "[", "\u00e9", "\n", "padding!", '"label": 1']

    def value(depth):
        choices = [lambda: "".join(rng.choices(pieces, k=rng.randrange(9))), lambda: rng.choice([None, 1.5, 0, True])]
        choices += [lambda: [value(depth - 1) for _ in range(rng.randrange(3))], lambda: cells(depth - 1)] * (depth > 0)
        return rng.choice(choices)()

    def cells(depth):
        return {name: value(depth) for name in rng.sample(["id", "label", "meta", "info", "path", *pieces], 3)}

    rows = [{"text": "a"}] * 1100 + [cells(2) | {"text": rng.choice(pieces)} for _ in range(500)]
    styles = [{}, {"separators": (",", ":"), "ensure_ascii": False}, {"separators": (" , ", " : ")}]
    Path("in.jsonl").write_text("".join(json.dumps(row, **rng.choice(styles)) + "\n" for row in rows))
    with monkeypatch.context() as patch:
        patch.delattr(blocks.JsonBlock, "rows")
        fast = tasks("in.jsonl")
    monkeypatch.setattr(blocks.JsonBlock, "text_columns", lambda *_, **__: None)
    assert fast == tasks("in.jsonl")
    assert len(set(fast)) > 400


def test_a_registered_data_set_is_judged_by_what_its_getters_leave_out():
    rows = [{"id": at, "ask": f"{text(0)}{'?' * at}", "say": "A", "tests": [at % 2]} for at in range(3)]
    source = loader(rows, get_prompt=lambda _, row: f"Solve: {row['ask']}", get_chosen=lambda _, row: row["say"])
    assert firsts(source) == [0, 1, 0]
    assert [entry.fields.task for entry in inputs.example_entries(source, False)] == tasks(source)


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize(("column", "values"), [("ground_truth", "aba"), ("label", [0, 2, 0]), ("id", "abc")])
def test_training_sees_the_same_tasks(base, column, values):
    name = save("in.jsonl", [BASES[base] | {column: value} for value in values])
    found = [entry.fields.task for entry in inputs.example_entries(find_source(name, SourceOptions()), False)]
    assert list(map(found.index, found)) == firsts(name) == ([0, 0, 0] if column == "id" else [0, 1, 0])


def test_the_first_line_says_what_is_done_with_each_column(caplog):
    caplog.set_level(logging.INFO, "data_utils")
    run([{"id": 1, "question": "Which?", "choices": ["a"], "answer": 0, "url": "a.org"}])
    assert (
        'compares "question", "answer" as text, requires equal "choices", and ignores "id", "url"' in caplog.messages[0]
    )


CRAWLS = {
    "HTTP": "fetch_time offset status content_type mime charset ip http_status Content-Length user_agent server etag",
    "WARC": "warc_offset warc_record_offset WARC-Target-URI warc_headers content_mime_type snapshot_type crawl_depth",
    "The Stack": """hexsha max_stars_repo_name max_issues_repo_head_hexsha max_forks_repo_licenses avg_line_length
        alphanum_fraction branch_name license_type src_encoding is_vendor is_generated length_bytes copies line_max""",
    "filters": "language_id_whole_page_fasttext bff_contained_ngram_count_before_dedupe symbol_ratio pii collection",
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("crawl", CRAWLS)
def test_the_columns_of_a_crawl_keep_no_pages_apart(name, crawl):
    rows = [BASES["text"] | dict.fromkeys(CRAWLS[crawl].split(), value) for value in "12"]
    assert tasks(save(name, rows)) == [None, None]


def test_the_columns_of_a_chat_log_keep_no_dialogues_apart():
    names = "embedding prompt_embeddings lang_conf reviewed_by writtenBy hashed_ip status used_in_training fetch_time"
    rows = [BASES["dialogue"] | dict.fromkeys(names.split(), value) for value in "12"]
    assert tasks(save("in.jsonl", rows)) == [None, None]


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize(
    "column", ["sort_by", "divided_by", "answer_offset", "start_time", "sentiment", "git_diff", "toxic"]
)
def test_names_that_only_look_like_those_of_a_crawl_count(base, column):
    assert firsts(save("in.jsonl", [BASES[base] | {column: value} for value in "121"])) == [0, 1, 0]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("column", "first", "second"),
    [
        ("note", "54M, chest pain, 30 pack-years, smokes daily.", "61F, smokes ten a day since 1990."),
        ("source", "The council met on Tuesday and approved the budget", "A storm closed the ferry line for two days"),
        ("sources", ["It rained."], ["It snowed."]),
        ("src", "a = 1\nb = 2", "a = 1\nb = 3"),
        ("source", "\u96e8" * 20, "\u96ea" * 20),
        ("metadata", {"story": "It rained."}, {"story": "It snowed."}),
    ],
)
def test_a_passage_counts_beside_a_prompt_whatever_its_column_is_called(name, column, first, second):
    for base, expected in (("answered", [0, 1, 0]), ("dialogue", [0, 1, 0]), ("text", [0, 0, 0])):
        assert firsts(save(name, [BASES[base] | {column: value} for value in (first, second, first)])) == expected


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("column", ["language", "topic", "count", "word_count", "num_words", "repo", "metadata"])
def test_a_description_counts_only_where_no_answer_shows_the_task(name, column):
    values = [{"grid": each} if column == "metadata" else each for each in "373"]
    for answer, expected in (({}, [0, 1, 0]), ({"response": "Yes"}, [0, 0, 0]), ({"ground_truth": "4"}, [0, 0, 0])):
        assert firsts(save(name, [{"prompt": text(0), **answer, column: value} for value in values])) == expected


def test_ids_dates_and_the_names_of_sources_keep_no_prompts_apart():
    sources = ["Acme Data Inc.", "grade school math", "Cobbe et al.", "https://a.org/it-is-a-long-way-to-go.", "a/b_c"]
    rows = [
        {"prompt": text(0), "source": source, "license": f"It is free for {at} days.", "metadata": {"id": at}}
        | dict.fromkeys(["id", "date", "url", "n_tokens", "view_count", "lang_conf"], at)
        for at, source in enumerate(sources)
    ]
    assert tasks(save("in.jsonl", rows)) == [None] * len(rows)


@pytest.mark.parametrize(
    ("first", "second", "are_equal"),
    [
        ("Mars", "Mars ", True),
        ("Mars", "  Mars\u00a0\n", True),
        ("4", " 4.0 ", True),
        ("caf\u00e9", "cafe\u0301", True),
        ("if a:\n    b", "\nif a:\n    b\n", True),
        ("x2", "x\u00b2", False),
        ("return x", "    return x", False),
        ("X = 1", " X = 1", False),
        ("A\nB", "  A\nB", False),
    ],
)
def test_padding_and_normal_form_do_not_count_but_indentation_does(first, second, are_equal):
    assert (cell_digest("choices", [first]) == cell_digest("choices", [second])) == are_equal


def test_the_first_line_does_not_call_a_column_ignored_that_may_count(caplog):
    caplog.set_level(logging.INFO, "data_utils")
    run([{"id": 1, "prompt": "Why?", "note": "a"}])
    assert 'ignores "id". A passage in "note" counts' in caplog.messages[0]
