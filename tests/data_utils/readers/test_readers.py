import builtins
import bz2
import csv
import datetime
import gzip
import io
import itertools
import json
import lzma
import pickle
import random
import zipfile
from pathlib import Path

import datasets
import openpyxl
import pyarrow as pa
import pytest
from reading import TEXT_FORMATS, WRITERS, as_json_lines, as_table, asked, read, read_bytes, source_of, write_workbook

from data_utils import create_prompt_dataset
from data_utils.errors import DataError
from data_utils.readers import json_files
from data_utils.readers.records import MAX_NESTING, MAX_ROW_CHARACTERS

ROWS = [
    {"prompt": "Où est le café, s\u2019il vous plaît?", "chosen": 'Là; "à gauche"', "rejected": "NA"},
    {"prompt": "Agent?", "chosen": "007", "rejected": "null"},
    {"prompt": "Two lines,\n\nplease", "chosen": "one\ttab\ntwo \u2013 €5", "rejected": "1.50"},
]
CHINESE = [{"prompt": "今天天气怎么样\uff1f", "chosen": "今天是晴天。", "rejected": "不知道 😀"}]
COMPRESSORS = {
    ".gz": gzip.compress,
    ".zst": lambda data: b"".join(pa.compress(part, "zstd", asbytes=True) for part in (data[:9], data[9:])),
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
}


def expected(rows):
    return [asked(*row.values()) for row in rows]


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_tokens(name, tokenizer_of, encode):
    tokenizer = tokenizer_of("qwen2")
    WRITERS[name](Path(name), ROWS)
    train, _ = create_prompt_dataset(-1, name, "0,1,0", None, 2, 1, tokenizer, 256, eval_fraction=0)
    found, clean = (
        [row[side].tolist() for row in each for side in ("chosen", "rejected")]
        for each in (train, encode(ROWS, tokenizer, 2))
    )
    assert len(found) == 6
    assert found == clean


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("name", ["lines.jsonl", "array.json", "tab.tsv", "rows.parquet", "book.xlsx"])
def test_compressed_files_are_read_and_cut_ones_refused(name, suffix):
    WRITERS[name](Path(name), ROWS)
    compressed = COMPRESSORS[suffix](Path(name).read_bytes())
    assert read_bytes(name + suffix, compressed) == read_bytes(name, compressed) == expected(ROWS)
    with pytest.raises(DataError, match="cannot be read"):
        read_bytes(name + suffix, compressed[:-12])


@pytest.mark.slow
@pytest.mark.parametrize("name", TEXT_FORMATS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "gb18030"])
def test_encodings_and_line_ends(name, encoding):
    tables = {"cp1252": [ROWS], "gb18030": [CHINESE]}.get(encoding, [ROWS, CHINESE])
    for rows, line_end in itertools.product(tables, ("\n", "\r\n", "\r")):
        assert read_bytes(name, TEXT_FORMATS[name](rows).replace("\n", line_end).encode(encoding)) == expected(rows)


def test_one_damaged_byte_does_not_turn_utf8_into_windows_1252():
    rows = read_bytes("rows.jsonl", as_json_lines(ROWS).encode() + b'{"prompt": "caf\xe9"}\n')
    assert rows[:3] == expected(ROWS)
    assert rows[3].startswith("rows.jsonl, line 4, column 16: this is not UTF-8")


@pytest.mark.parametrize(
    "content",
    [
        "My export\n\nprompt,chosen\nred,cat\n",
        "Prompt,\nExported,2024-01-01\n,\nprompt,chosen\nred,cat\n",
        'The "best" rows, 2024\nprompt;chosen\nred;cat\n',
        "sep=;\n Prompt ;CHOSEN \nred;cat\n;\n\n\x1a",
        'prompt, chosen\nred, "cat"\n',
        ",prompt,chosen,,\n0,red,cat,,\n",
        "prompt|chosen\nprompt|chosen\nred|cat",
        '{"prompt": "red", "chosen": "cat"}',
    ],
    ids=itertools.count(),
)
def test_tables_as_people_save_them(content):
    assert read_bytes("rows.csv", content) == [asked("red", "cat")]


def test_quotes_in_a_tsv_without_quoting_and_commas_in_a_single_column_are_text():
    assert read_bytes("rows.tsv", 'prompt\tchosen\n"Hi" he said\t"a\n"b"\tc\n') == [
        asked('"Hi" he said', '"a'),
        asked('"b"', "c"),
    ]
    assert read_bytes("rows.csv", 'prompt\nred, blue\n"a\nb"\n') == [asked("red, blue"), asked("a\nb")]


def test_a_value_that_looks_like_a_column_name_is_not_taken_for_the_header():
    rows = read_bytes("rows.csv", "q,a,kind\nred,cat,other\nblue,dog,question\ngreen,bird,other\n")
    assert len(rows) == 3
    assert 'no prompt was found among the columns "q", "a", "kind"' in rows[0]


def test_numbers_stay_as_they_were_written():
    answers = ["7", "1.50", "1e3", "true", "12345678901234567890"]
    content = "".join(f'{{"prompt": 1.0, "chosen": {answer}}}\n' for answer in [*answers, "null", "NaN"])
    assert read_bytes("rows.jsonl", content) == [asked("1.0", answer) for answer in [*answers, None, None]]


def test_parquet_numbers_have_no_digits_that_nobody_typed():
    pa.parquet.write_table(pa.table({"prompt": pa.array([0.1], pa.float32()), "chosen": [4.0]}), "a.parquet")
    assert read("a.parquet") == [asked("0.1", "4")]


def test_a_workbooks_cells_are_read_as_they_are_shown():
    shown = {
        "007": (7, "000"),
        "42": (42.0, "General"),
        "0.3": (0.1 + 0.2, "General"),
        "12.5%": (0.125, "0.0%"),
        "$1,234.50": (1234.5, '"$"#,##0.00'),
        "TRUE": (True, "General"),
        "2024-03-01": (datetime.date(2024, 3, 1), "yyyy-mm-dd"),
    }
    workbook = openpyxl.Workbook()
    for row in (
        ["Title"],
        [],
        ["question", "answer"],
        *(["a", value] for value, _ in shown.values()),
        ["a", "#DIV/0!"],
    ):
        workbook.active.append(row)
    for number, (_, number_format) in enumerate(shown.values(), start=4):
        workbook.active.cell(number, 2).number_format = number_format
    workbook.active.append(["a", "=1+1"])
    workbook.active["C3"], workbook.active["C4"] = "note", "#N/A"
    workbook.save("book.xlsx")
    *good, error, formula = read("book.xlsx")
    assert [row.chosen_text for row in good] == list(shown)
    assert error == 'book.xlsx, sheet Sheet, row 11: "answer" holds the error "#DIV/0!" in cell B11'
    assert "a formula without a saved value in cell B12" in formula


def test_sheets_are_splits_and_a_sheet_of_notes_is_passed_over():
    write_workbook("book.xlsx", About=[["Made in May"]], Train=[["prompt"], ["red"]], Test=[["prompt"], ["blue"]])
    assert (read("book.xlsx"), read("book.xlsx", held_out=True)) == ([asked("red")], [asked("blue")])
    assert any("sheet About" in note for note in source_of("book.xlsx").notes())


def test_folders_and_globs_find_their_splits():
    files = {"train/a.jsonl": "red", "train/b.csv": "blue", "data_validation.jsonl": "cat", "test.jsonl": "dog"}
    for name, prompt in {**files, ".hidden.jsonl": "x", "README.txt": "x", "notes.md": "x"}.items():
        Path("set[1]", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set[1]", name).write_text((as_table if name.endswith("csv") else as_json_lines)([{"prompt": prompt}]))
    for name in ("set[1]", "set*/**/*", "set*"):
        assert (read(name), read(name, held_out=True)) == ([asked("red"), asked("blue")], [asked("cat")])
    assert source_of("set[1]").notes()[-1].startswith('passed over: "test.jsonl", ')
    assert (read("set*/te*"), read("set*/te*", held_out=True)) == ([asked("dog")], [])
    with pytest.raises(DataError, match="matches no data files"):
        read("*.parquet")


def test_a_saved_dataset_dict_keeps_its_splits_and_leaves_out_map_files():
    splits = {"train": ROWS[:2], "test": ROWS[2:]}
    datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}).save_to_disk(
        "saved"
    )
    datasets.load_from_disk("saved").map(lambda row: {"chosen": "mapped"})
    assert list(Path("saved").glob("*/cache-*.arrow"))
    assert (read("saved"), read("saved", held_out=True)) == (expected(ROWS[:2]), expected(ROWS[2:]))


def test_messages_survive_a_table_cell_and_the_json_type_of_datasets():
    messages = [{"role": "user", "content": "red", "name": "x"}, {"role": "assistant", "content": "cat"}]
    assert read_bytes("rows.csv", as_table([{"messages": json.dumps(messages)}])) == [asked("red", "cat")]
    pair = [
        {"prompt": "red", "chosen": messages, "rejected": [messages[0], {"role": "assistant", "content": "it's\n"}]}
    ]
    datasets.Dataset.from_list(pair).to_csv("export.csv")
    assert read("export.csv") == read_bytes("rows.csv", as_table(pair)) == [asked("red", "cat", "it's\n")]
    features = datasets.Features(messages=datasets.List(datasets.Json()))
    datasets.Dataset.from_list([{"messages": messages}], features).save_to_disk("saved")
    assert read("saved") == [asked("red", "cat")]


def test_a_later_pass_picks_the_same_rows_without_parsing_the_others():
    Path("set").mkdir()
    files = {"a.jsonl": '{"prompt": 0}\n\n{oops\n{"prompt": 2}\n', "b.jsonl": '{"prompt": 3}\n{}\n{"prompt": 4}'}
    for name, content in (files | {"c.csv": "prompt\n5\n6", "d.json": '{"prompt": ["7", "8"]}'}).items():
        Path("set", name).write_text(content)
    source = source_of("set")
    rows = list(source.samples(False))
    for flags in itertools.islice(itertools.product((0, 1), repeat=9), 0, None, 37):
        assert list(source.select(False, iter(flags))) == list(itertools.compress(rows, flags))


def test_a_text_file_is_a_row_per_line():
    assert [row.text for row in read_bytes("corpus.txt", "text\n\nred, blue\tcat\n")] == ["text", "red, blue\tcat"]


@pytest.mark.parametrize(
    ("name", "bad", "message"),
    [
        ("a.jsonl", '{"prompt": "a", ', "line 3, column 16: not valid JSON"),
        ("a.jsonl", "[1]", "line 3: found a JSON list"),
        ("a.jsonl", '{"text": "a"}', 'line 3: the rows above are read by their "prompt", but this one has "text"'),
        ("a.jsonl", '{"prompt": "a", "rejected": "c"}', 'line 3: no "chosen"'),
        ("a.jsonl", '{"prompt": "a", "Response": 1, "output": 2}', 'line 3: the columns "Response", "output" could'),
        ("a.jsonl", '{"prompt": {"text": "b"}}', 'line 3: "prompt" must be text, not dict'),
        ("a.jsonl", '{"prompt": "\\ud83d"}', 'line 3: "prompt" holds half of a surrogate'),
        ("a.jsonl", '{"prompt": ' + "9" * 5000 + "}", "line 3: a number has too many digits"),
        ("a.jsonl", "[" * 100_000, "line 3: the row is nested too deeply"),
        ("a.jsonl", f'{{"prompt": "a", "x": {"[" * MAX_NESTING}{"]" * MAX_NESTING}}}', "line 3: the row is nested too"),
        ("a.jsonl", "HUGE", "line 3: the row is over the limit of 8,000,000"),
        ("a.csv", "a,b,c", "line 3, column 3: the row has 3 cells and the header 2"),
        ("a.csv", "a", "line 3, column 2: the row has 1 cells and the header 2"),
        ("a.csv", 'a,"b" d', "line 3: a quoted cell goes on after its closing quote"),
        ("a.csv", "HUGE", "line 3: the row is over the limit of 8,000,000"),
    ],
    ids=itertools.count(),
)
def test_a_bad_row_is_placed_and_reading_goes_on(name, bad, message):
    head, good = ("prompt,chosen", "red,cat") if name.endswith("csv") else ("", '{"prompt": "red", "chosen": "cat"}')
    bad = bad.replace("HUGE", "x" * (MAX_ROW_CHARACTERS + 10))
    before, found, after = read_bytes(name, "\n".join([head, good, bad, good]))
    assert before == after == asked("red", "cat")
    assert found.startswith(f"{name}, {message}")


@pytest.mark.parametrize(
    "content",
    [
        '{"prompt": {"0": "a", "1": "c"}, "chosen": {"0": "b", "1": "d"}}',
        '{"prompt": ["a", "c"], "chosen": ["b", "d"]}',
        '{"columns": ["prompt", "chosen"], "index": [0, 1], "data": [["a", "b"], ["c", "d"]]}',
        '{"0": {"prompt": "a", "chosen": "b"}, "1": {"prompt": "c", "chosen": "d"}}',
        '{"faq": [{"prompt": "a", "chosen": "b"}, {"prompt": "c", "chosen": "d"}], "year": 2024}',
    ],
    ids=itertools.count(),
)
def test_a_table_in_one_json_object(content):
    assert read_bytes("a.json", content) == [asked("a", "b"), asked("c", "d")]


def test_a_row_below_the_header_never_takes_its_place():
    assert len(read_bytes("a.csv", "prompt\nFirst\nDefine: query, problem, solution\nlast, x, y\n")) == 3
    assert len(read_bytes("a.csv", "prompt,antonym\nhot,cold\nquestion,answer\nbig,small\n")) == 3
    assert len(read_bytes("a.txt", "One\nEvery function has a name, input, output\n")) == 2
    assert read_bytes("a.csv", "Exported by,Bob\nprompt,topic\na,b\n") == [asked("a")]


def test_a_repeated_column_name_matters_only_if_it_is_needed():
    assert read_bytes("a.csv", "prompt,note,note\na,b,c") == [asked("a")]
    assert '"chosen" is the name of two columns' in read_bytes("a.csv", "prompt,chosen,chosen\na,b,c")[0]


@pytest.mark.parametrize(
    ("names", "held_out"),
    [
        ("training_data/train training_data/validation", "training_data/validation"),
        ("dev-support/train dev-support/test", "dev-support/test"),
        ("data/train_sft-00000-of-00002 data/test_sft-00000-of-00001", "data/test_sft-00000-of-00001"),
        ("all evaluation", "evaluation"),
        ("billing blood_test_faq dev_questions", None),
    ],
)
def test_the_innermost_name_tells_the_split(names, held_out):
    for name in names.split():
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", f"{name}.jsonl").write_text(as_json_lines([{"prompt": name}]))
    assert read("set") == [asked(name) for name in names.split() if name != held_out]
    assert read("set", held_out=True) == ([asked(held_out)] if held_out else [])


def test_the_size_limit_holds_for_parquet_too():
    WRITERS["rows.parquet"](Path("rows.parquet"), [{"prompt": "x" * size} for size in (MAX_ROW_CHARACTERS + 1, 1)])
    assert read("rows.parquet") == [
        "rows.parquet, row 1: the row is over the limit of 8,000,000 characters",
        asked("x"),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[\n{"prompt": "a"},\n {"prompt": b}]', "line 3, column 13: not valid JSON"),
        ("a.json", '[{"prompt": "a"}', "line 1, column 17: .*found the end of the file"),
        ("a.json", '[{"prompt": "HUGEHUGEHUGE', "line 1, column 2: the row is over the limit"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", '{"data": [{"prompt": "a"}], "test": [{"prompt": "b"}]}', '"test" is a second list of rows'),
        ("a.csv", 'prompt,chosen\na,"b\nc,d\ne,f\n', r"line 2: a quote is never closed \(it runs to line 4\)"),
        ("a.tsv", 'prompt\tchosen\na\t"b\nc\td\ne\tf"\n', "1 rows if its quotes enclose cells, and 3 if they are text"),
        ("a.json", '{"train": [{"prompt": "a"}], "test": [{"prompt": "b"}]}', "several lists of rows"),
        ("a.json", pickle.dumps([{"prompt": "a"}]), "is a pickle"),
        ("a.xls", b"\xd0\xcf\x11\xe0 and so on", "Save it as .xlsx"),
        ("a.parquet", b"PAR1 and no more", "cannot be read"),
        ("a.parquet", "version https://git-lfs", "does not start as a .parquet file does"),
    ],
    ids=itertools.count(),
)
def test_a_file_that_cannot_be_read_on_says_why(name, content, message):
    with pytest.raises(DataError, match=message):
        read_bytes(name, content.replace("HUGE", "x" * MAX_ROW_CHARACTERS) if isinstance(content, str) else content)


def test_a_zip_file_is_not_taken_for_a_workbook():
    with zipfile.ZipFile("rows.zip", "w") as archive:
        archive.writestr("rows.csv", "prompt\nred")
    with pytest.raises(DataError, match="unpack it"):
        read("rows.zip")


PIECES = [*"ab ,;\t|\"'\n\\{}[]:é猫😀\u2028\xa0", "NA", "007", "null", "prompt", '""', "\\n", "<|im_end|>"]


def random_rows(generator):
    def text():
        return generator.choice('x",{') + "".join(generator.choices(PIECES, k=generator.randint(0, 12)))

    return [{name: text() for name in ("prompt", "chosen", "rejected")} for _ in range(generator.randint(1, 40))]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_any_text_comes_back_from_any_format(seed, monkeypatch):
    generator = random.Random(seed)
    monkeypatch.setattr(json_files, "_CHUNK", generator.choice([1, 7, 64, 2**18]))
    rows = random_rows(generator)
    for name, write in WRITERS.items():
        write(Path(name), rows)
        assert read(name) == expected(rows), name


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in WRITERS if name != "saved"])
def test_a_damaged_file_gives_rows_or_a_message_and_never_a_crash(name):
    generator, noticed = random.Random(name), 0
    for _ in range(40):
        WRITERS[name](Path(name), rows := random_rows(generator))
        content = bytearray(Path(name).read_bytes())
        for _ in range(3):
            start = generator.randrange(len(content))
            content[start : start + generator.randint(0, 3)] = generator.randbytes(generator.randint(1, 3))
        try:
            noticed += read_bytes(name, bytes(content)) != expected(rows)
        except DataError:
            noticed += 1
    assert noticed > 20


@pytest.mark.parametrize("suffix", ["", ".zst"])
@pytest.mark.parametrize("name", [name for name in WRITERS if name not in ("saved", "book.xlsx")])
def test_a_pass_and_a_fingerprint_each_open_a_file_once(name, suffix, monkeypatch):
    WRITERS[name](Path(name), ROWS)
    Path(name + suffix).write_bytes(COMPRESSORS.get(suffix, bytes)(Path(name).read_bytes()))
    opened, open_file = [], io.open
    for module in (io, builtins):
        monkeypatch.setattr(module, "open", lambda file, *a, **k: opened.append(str(file)) or open_file(file, *a, **k))
    assert read(name + suffix, columns=["prompt=prompt"]) == expected(ROWS)
    assert opened.count(name + suffix) == 1
    source_of(name + suffix).fingerprint()
    assert opened.count(name + suffix) == 2


def test_a_workbook_under_another_name_is_read_unless_its_sheets_could_be_splits():
    write_workbook("one.csv", Rows=[["prompt"], ["red"]])
    assert read("one.csv") == [asked("red")]
    write_workbook("two.csv", Train=[["prompt"], ["red"]], Test=[["prompt"], ["blue"]])
    with pytest.raises(DataError, match=r"2 tables\. Name it \.xlsx"):
        read("two.csv")


def test_a_long_cell_is_read_and_the_limit_of_the_csv_module_stays():
    before = csv.field_size_limit()
    assert read_bytes("a.csv", "prompt,chosen\na," + "x" * (before + 1)) == [asked("a", "x" * (before + 1))]
    assert csv.field_size_limit() == before
