"""The command: what it reads and writes, its index, and its errors."""

import csv
import datetime
import gzip
import json
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as parquet
import pytest
import safetensors.numpy
from filelock import FileLock
from texts import families, prose, read, run, text, write

from data_utils.common import allocator
from data_utils.dedup import DedupConfig, config, deduplicate
from data_utils.dedup.rows import inputs
from data_utils.errors import DataError
from data_utils.readers.files import open_file
from data_utils.readers.records import ReadOptions
from training.cli import main

PASSAGE = prose("shared", 7)
ROWS = [
    {"id": "007", "text": f"{prose(0, 9)} {PASSAGE}", "note": 'a "b",\nc'},
    {"id": "008", "text": "\u7ea2\u8272\u7684\u82f9\u679c", "note": "=1+1"},
    {"id": "009", "text": "\u7ea2\u8272\u7684\u82f9\u679c", "note": "NA"},
    {"id": "010", "text": f"{PASSAGE} {prose(1, 9)}", "note": "\u2028"},
]
KEPT = [*ROWS[:2], ROWS[3] | {"text": prose(1, 9)}]


def save(name):
    path, lines = Path(name), Path(write("rows.jsonl", ROWS)).read_text()
    if name.endswith(".parquet"):
        parquet.write_table(pa.Table.from_pylist(ROWS), path)
    elif name.endswith(".csv"):
        with path.open("w", newline="", encoding="gb18030") as file:
            csv.writer(file, delimiter=";").writerows([ROWS[0], *(row.values() for row in ROWS)])
    else:
        contents = {
            "in.jsonl": lines.encode(),
            "in.jsonl.gz": gzip.compress(lines.encode()),
            "in.json": json.dumps(ROWS, indent=2).encode(),
            "windows.jsonl": lines.replace("}\n", "}\r\n\r\n").rstrip().encode("utf-8-sig"),
            "wide.jsonl": lines.encode("utf-16"),
        }
        path.write_bytes(contents[name])
    return name


@pytest.mark.slow
@pytest.mark.parametrize(
    "output", ["o.jsonl", "o.jsonl.gz", "o.jsonl.zst", "o.json", "o.csv", "o.tsv", "o.parquet", "o.arrow"]
)
@pytest.mark.parametrize(
    "name", ["in.jsonl", "in.jsonl.gz", "in.json", "windows.jsonl", "wide.jsonl", "in.csv", "in.parquet"]
)
def test_every_format_keeps_every_column_and_the_order(name, output, tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "BLOCK_BYTES", 500)
    before, files = Path(save(name)).read_bytes(), set(tmp_path.iterdir())
    deduplicate(DedupConfig(inputs=[name], output=output, data_encoding="gb18030"))
    [part] = open_file(Path(output), ReadOptions(lambda names: "text" in names))
    assert list(map(dict, part)) == KEPT
    assert Path(name).read_bytes() == before
    assert set(tmp_path.iterdir()) - files == {tmp_path / output, tmp_path / f".{output}.dedup.json"}


def test_json_lines_are_kept_as_they_are_written():
    template = '{{"score":1.50, "count" : 1e999,"meta": {{"text": "}}"}}, "text" :  "{}" }}\n'
    Path("in.jsonl").write_text(template.format(ROWS[0]["text"]) + template.format(ROWS[3]["text"]))
    run(None)
    assert Path("out.jsonl").read_text() == template.format(ROWS[0]["text"]) + template.format(prose(1, 9))


def test_parquet_keeps_its_types():
    columns = {
        "prompt": ["a b", "A b", "c"],
        "score": pa.array([0.1, 2, 3], pa.float32()),
        "day": [datetime.date(2020, 1, 2)] * 3,
    }
    table = pa.table(columns | {"blob": [b"\xff"] * 3, "tags": [["x"], [], None]})
    parquet.write_table(table, "in.parquet")
    deduplicate(DedupConfig(inputs="in.parquet", output="out.parquet"))
    assert parquet.read_table("out.parquet").equals(table.take([0, 2]))
    assert run(None, "in.parquet").rows[0] == {
        "prompt": "a b",
        "score": 0.1,
        "day": "2020-01-02",
        "blob": "/w==",
        "tags": ["x"],
    }


def test_rows_are_numbered_over_all_the_inputs():
    Path("b.txt").write_text("blue\n\nRED\n")
    assert run(["red", "green"], inputs=["in.jsonl", "b.txt", write("empty.jsonl", []), "in.jsonl"]).gone == {
        3: 0,
        4: 0,
        5: 1,
    }
    assert run([]).rows == []


def test_a_folder_s_eval_split_is_not_merged_into_training():
    Path("set").mkdir()
    write("set/train.jsonl", ["red", "blue"]), write("set/test.jsonl", ["blue", "green"])
    assert run(None, "set").texts == ["red", "blue"]
    assert run(None, "set", against="set").texts == ["red"]


def test_a_registered_data_set_is_an_input():
    result = run(None, "example")
    assert result.summary["rows_read"] > 1000
    assert result.rows[0].keys() >= {"prompt", "chosen", "rejected"}


@pytest.mark.parametrize(
    "line",
    [b'{"text": "cut', b'{"text": "\xff"}', b'{"text": "\\ud800"}', b'{"text": {"a": 1}}', b'{"other": "a"}', b"[1]"],
)
def test_a_bad_row_is_named_by_its_line_or_skipped(line, monkeypatch):
    monkeypatch.setattr(inputs, "BLOCK_BYTES", 300)
    lines = [json.dumps({"text": f"{text(row, 9)} \u00e9"}, ensure_ascii=False).encode() for row in range(30)]
    Path("in.jsonl").write_bytes(b"\n".join([*lines[:20], b"", line, *lines[20:], lines[0]]))
    with pytest.raises(DataError, match=r"in\.jsonl, line 22\b.*--skip_bad_rows"):
        run(None)
    assert not Path("out.jsonl").exists()
    result = run(None, skip_bad_rows=True)
    assert result.gone == {20: None, 31: 0}
    assert "line 22" in result.log[0]["reason"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.jsonl", "then --output FILE"),
        ("in.jsonl --output ./in.jsonl", "an input is never written"),
        ("in.jsonl --output o.jsonl --removed link.jsonl", "an input is never written"),
        ("in.jsonl --output o.jsonl --removed o.jsonl", "the same file"),
        ("in.jsonl --output o.docx", "must end in"),
        ("in.jsonl --output o.txt", "would lose some of"),
        ("in.jsonl --output in.jsonl/o.jsonl", "cannot be written"),
        ("none.jsonl --output o.jsonl", "does not exist"),
        ("in.jsonl --output o.jsonl --layers documnet", 'Did you mean "document"'),
        ("in.jsonl --output o.jsonl --preset best", "one of general"),
        ("in.jsonl --output o.jsonl --text_column txet", 'Did you mean "text"'),
        ("in.jsonl --output o.jsonl --multilingual", "without the sentence layer"),
        ("in.jsonl --output o.jsonl --workers 0", "at least 1"),
        ("in.jsonl --output o.jsonl --workers 2 --cluster x", "not both"),
        ("in.jsonl --output o.jsonl --domain_cap 0.1", "--url_column"),
        ("in.jsonl --output o.jsonl --topic_floor 1", "--topic_column"),
        ("in.jsonl --output o.jsonl --domain_terms none.txt", "cannot be read"),
        ("in.jsonl --output o.jsonl --index .", "holds other files"),
        ("in.jsonl --output o.jsonl --work_dir nothing://x", "cannot be opened"),
        ("odd.jsonl --output o.jsonl", "--text_column"),
        ("odd.jsonl --output o.parquet --text_column body", "must have one type"),
    ],
)
def test_a_mistake_gives_status_2_and_leaves_no_file(arguments, message, capsys, tmp_path):
    Path("link.jsonl").symlink_to(write("in.jsonl", ROWS))
    write("odd.jsonl", [{"body": "a", "n": 1}, {"body": "b", "n": "x"}])
    files = set(tmp_path.iterdir())
    assert main(["dedup", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert set(tmp_path.iterdir()) == files
    assert read("in.jsonl") == ROWS


@pytest.mark.parametrize(("flags", "extra"), [(["--layers", "sentence"], "semantic"), (["--workers", "2"], "cluster")])
def test_a_missing_extra_is_reported_before_any_reading(flags, extra, monkeypatch, capsys):
    monkeypatch.setattr(config, "find_spec", lambda name: None)
    assert main(["dedup", "none.jsonl", "--output", "o.jsonl", *flags]) == 2
    assert f"pip install '.[{extra}]'" in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_prints_its_tables_and_needs_no_torch():
    program = "import sys, training.cli; sys.exit(training.cli.main(sys.argv[1:]) or 'torch' in sys.modules)"
    command = [sys.executable, "-c", program, "dedup", write("in.jsonl", ROWS), "--output", "o.jsonl", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    summary = json.loads(result.stdout)
    assert (summary["format_version"], summary["layers"]["url"]["removed"]) == (1, 1)
    assert all(part in result.stderr for part in ("passages cut", "trigram coverage", "Kept 3 of 4 rows"))
    assert 'compares "text" and ignores "id", "note"' in result.stderr


@pytest.mark.slow
def test_a_cached_kernel_is_compiled_again_when_one_that_it_calls_changes(monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    folder = Path(shutil.copytree(Path(config.__file__).parents[1], "data_utils", ignore=lambda *_: ["__pycache__"]))
    program = (
        "import numpy as np; from data_utils.dedup.kernels.signatures import sim_hash;"
        "print(sim_hash(np.arange(9, dtype=np.uint32), np.ones(9, np.float32)))"
    )
    before = subprocess.check_output([sys.executable, "-c", program])
    source = folder / "dedup" / "kernels" / "hashing.py"
    source.write_text(source.read_text().replace("0xBF58476D1CE4E5B9", "0x1234567891"))
    assert subprocess.check_output([sys.executable, "-c", program]) != before


def test_the_command_tunes_the_allocator_and_the_library_does_not(monkeypatch):
    tuned = []
    monkeypatch.setattr(allocator, "tune_allocator", tuned.append)
    allocator.tune_for_deduplication.cache_clear()
    run(ROWS)
    assert not tuned
    assert main(["dedup", "in.jsonl", "--output", "o.jsonl"]) == 0
    assert tuned


def test_every_setting_is_in_the_docs():
    page = (Path(__file__).parents[3] / "docs" / "dedup.md").read_text()
    assert [each.name for each in fields(DedupConfig) if f"`--{each.name}" not in page] == ["inputs"]


def test_two_runs_do_not_write_one_output():
    with FileLock(".out.jsonl.lock"), pytest.raises(DataError, match="Another run"):
        run(["red"])


@pytest.mark.parametrize("index", ["index", "memory://d3/{}/index"])
def test_an_index_gives_what_one_run_over_all_the_days_would(index, tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "BLOCK_BYTES", 30_000)
    rows, index = [" ".join(tokens) for tokens in families(3)], index.format(tmp_path.name)
    together, kept = run(rows, layers="url,document", output="together.jsonl"), []
    for day, start in enumerate(range(0, len(rows), 70)):
        result = run(
            rows[start : start + 70], f"day{day}.jsonl", layers="url,document", index=index, work_dir="memory://d3"
        )
        kept += result.rows
        Path(f"day{day}.jsonl").unlink(), Path("out.jsonl").unlink()
    assert kept == together.rows
    line = next(line for line in result.log if line.get("index") == "day1.jsonl")
    assert together.gone[start + line["row"]] == 70 + line["index_row"]


def test_an_index_serves_other_layers_and_a_repeated_run():
    first = run(ROWS[:2], "a.jsonl", index="index", layers="url")
    assert run(ROWS[2:], "b.jsonl", index="index", output="b-out.jsonl").rows == KEPT[2:]
    manifest = Path("index/manifest.json").read_text()
    assert run(None, "a.jsonl", index="index").rows == first.rows == KEPT[:2]
    assert Path("index/manifest.json").read_text() == manifest
    assert run(None, "a.jsonl", index="index", output="other.jsonl").rows == []
    assert all(safetensors.numpy.load_file(path) for path in Path("index").glob("run-*/*"))


def test_a_grown_input_does_not_replace_the_output_that_the_index_stands_for():
    run(["red", "blue"], index="index")
    with pytest.raises(DataError, match="would lose them"):
        run(["red", "blue", "green"], index="index")
    assert len(read("out.jsonl")) == 2
    result = run(None, index="index", output="new.jsonl")
    assert result.texts == ["green"]
    assert "2 rows went for rows of earlier runs" in result.summary["notes"][-1]


def test_a_repeat_with_other_flags_replaces_its_run_unless_later_ones_rely_on_it():
    run(["red", "blue"], "a.jsonl", index="index")
    assert run(None, "a.jsonl", index="index", against=write("eval.jsonl", ["blue"])).texts == ["red"]
    assert len(list(Path("index").glob("run-*"))) == 1
    assert run(["red", "blue"], "b.jsonl", index="index", output="b-out.jsonl").texts == ["blue"]
    with pytest.raises(DataError, match="later runs were checked against"):
        run(None, "a.jsonl", index="index")
    assert read("out.jsonl") == [{"text": "red"}]


def test_an_empty_column_name_is_refused():
    with pytest.raises(DataError, match="--text_column has an empty name"):
        run(["red"], text_column="")


def test_a_private_output_stays_private():
    Path(write("out.jsonl", [])).chmod(0o600)
    assert run(["red"]).texts == ["red"]
    assert Path("out.jsonl").stat().st_mode & 0o777 == 0o600


def test_an_index_that_does_not_fit_is_refused():
    run(ROWS, index="index")
    with pytest.raises(DataError, match=r"another --preset \(general\)"):
        run(["red"], index="index", preset="creative")
    next(Path("index").glob("run-*/0")).write_bytes(b"x")
    with pytest.raises(DataError, match="is damaged"):
        run(["red"], index="index")
    Path("index/manifest.json").write_text('{"format_version": 2}')
    with pytest.raises(DataError, match="has format 2"):
        run(["red"], index="index")


def test_an_index_of_format_1_still_matches():
    """If this fails, a stored hash has changed: raise the format's version, and migrate."""
    shutil.unpack_archive(Path(__file__).parents[2] / "formats" / "dedup-index-1.tar.gz", "index", filter="data")
    result = run([ROWS[1], f"{ROWS[0]['text']} More", ROWS[3]], index="index")
    assert [(line["layer"], line["index_row"]) for line in result.log] == [
        ("url", 1),
        ("document", 0),
        ("paragraph", 0),
    ]
