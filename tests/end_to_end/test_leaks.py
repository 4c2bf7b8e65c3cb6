"""Private data stays private, and users' text stays text."""

import bz2
import csv
import gzip
import json
import logging
import lzma
import os
import random
import shutil
import socketserver
import sys
import threading
import tracemalloc
import zipfile
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest
import reading
import tiny
from fsspec.implementations.memory import MemoryFileSystem
from texts import read, text, write

from data_utils import get_raw_dataset
from data_utils.dedup import DedupConfig, deduplicate
from data_utils.readers.files import find_files
from training.cli import main

SCORE = ["score", "--reward_function", "reward.py:size"]
SECRET = "hunter2"


@pytest.fixture(autouse=True)
def open_umask():
    Path("reward.py").write_text("def size(completions, **_):\n    return [len(each) for each in completions]\n")
    before = os.umask(0)
    yield
    os.umask(before)


def mode(path):
    return Path(path).stat().st_mode & 0o777


def open_to_others(*folders):
    paths = [path for folder in map(Path, folders) for path in (folder, *folder.rglob("*"))]
    assert len(paths) > 3
    return [str(path) for path in paths if mode(path) & 0o077]


def open_up(folder):
    for path in (Path(folder), *Path(folder).rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)


@pytest.mark.parametrize("root", ["home-cache/d3-rlhf", "new/cache"])
def test_caches_are_for_their_owner_alone(root, data_file, model_folder):
    command = ["prepare", "--data_path", data_file, "--model_name_or_path", model_folder("qwen2"), "--dedup"]
    command += ["--data_output_path", root] * (root == "new/cache")
    assert main(command) == 0
    assert open_to_others(root) == []
    open_up(root)
    assert main(command) == 0
    assert open_to_others(root) == ([root] if root == "new/cache" else [])  # by now it may be the user's


def test_work_files_and_the_index_are_for_their_owner_alone(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    Path("in.txt").write_text("red\nblue\nred\n")
    Path("mine").mkdir(0o755)
    command = ["dedup", "in.txt", "--output", "out.jsonl", "--index", "index", "--work_dir", "mine"]
    assert main(command) == 0
    assert open_to_others("index") == []
    open_up("index")
    monkeypatch.setattr("data_utils.dedup.command.finish_shards", interrupt)
    for _ in range(2):
        assert main(command) == 130
        assert open_to_others("index", "mine") == ["index", "mine"]
        open_up("mine")


@pytest.mark.parametrize("command", [["dedup", "--removed", "log.jsonl"], SCORE])
@pytest.mark.parametrize(
    ("inputs", "replaced", "expected"),
    [
        ((0o644, 0o600), None, 0o600),
        ((0o640, 0o444), None, 0o640),
        ((0o444, 0o644), None, 0o644),
        ((0o644, 0o644), 0o600, 0o600),
        ((0o600, 0o644), 0o644, 0o600),
    ],
)
def test_an_output_is_no_more_readable_than_its_inputs(command, inputs, replaced, expected):
    os.umask(0o022)
    for name, own in zip(("a.jsonl", "b.jsonl"), inputs, strict=True):
        Path(tiny.write_rows(Path(name), tiny.pairs(3))).chmod(own)
    if replaced:
        Path("out.jsonl").touch(replaced)
    flags = ["--output", "out.jsonl", *["--overwrite"] * bool(replaced and command == SCORE)]
    assert main([command[0], "a.jsonl", "b.jsonl", *command[1:], *flags]) == 0
    assert mode("out.jsonl") == expected
    assert command == SCORE or replaced or mode("log.jsonl") == expected


@pytest.mark.parametrize("name", ["model/config.json", "run/summary.json", "link.json"])
def test_eval_never_replaces_an_input_or_a_file_of_a_run(name, model_folder, capsys):
    tiny.save_tiny_model("qwen2", Path("model"), False)
    leave_a_run(Path("run"))
    Path("link.json").hardlink_to(tiny.write_rows(Path("rows.json"), tiny.pairs(3)))
    before = Path(name).read_bytes()
    flags = f"--all_rows --data_path rows.json --max_answer_seq_len 2 --output {name} --overwrite".split()
    assert main(["eval", "model", "--baseline_model_name_or_path", "model", *SCORE[1:], *flags]) == 2
    assert "would replace" in capsys.readouterr().err
    assert Path(name).read_bytes() == before


@pytest.fixture
def ftp_port():
    """Of a server that refuses every login, and quotes the password as it does."""

    class Refusing(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(b"220 ready\r\n")
            for line in self.rfile:
                self.wfile.write(b"331 go on\r\n" if line.startswith(b"USER") else b"530 wrong: " + line)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Refusing) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


def one_message(arguments, capsys):
    assert main(arguments) == 2
    shown = capsys.readouterr()
    assert SECRET not in shown.out + shown.err
    assert not [path for path in Path().rglob("*") if SECRET in str(path)]
    [line] = shown.err.splitlines()
    return line


@pytest.mark.parametrize("flag", ["--work_dir", "--index"])
def test_a_server_that_refuses_gives_one_message_without_the_password(flag, ftp_port, capsys):
    url = f"ftp://ann:{SECRET}@127.0.0.1:{ftp_port}/work"
    line = one_message(["dedup", write("in.jsonl", ["red"]), "--output", "o.jsonl", flag, url], capsys)
    assert f"ftp://ann:***@127.0.0.1:{ftp_port}/work" in line
    assert "530" in line


@pytest.mark.parametrize(
    "url",
    [
        f"none://ann:{SECRET}@place/x.jsonl",
        f"none://ann:a/b @{SECRET}@place/x.jsonl",
        f"none://ann:12/{SECRET}@place/x.jsonl",
        f"none://{SECRET}@place/x.jsonl",
        f"none://place/x.jsonl?v=1&access_token={SECRET}",
    ],
)
@pytest.mark.parametrize(
    "command",
    [
        "dedup in.jsonl --output o.jsonl --work_dir",
        "dedup in.jsonl --output o.jsonl --cluster",
        "dedup in.jsonl --output o.jsonl --against",
        "dedup in.jsonl --output",
        "dedup in.jsonl --config",
        "sft --data_path",
        "sft --output_dir",
        "prepare --data_output_path",
        "score in.jsonl --output",
        "report",
        "init",
    ],
)
def test_no_flag_shows_or_stores_a_password(command, url, capsys):
    write("in.jsonl", ["red"])
    one_message([*command.split(), url], capsys)


def test_a_remote_file_system_may_fail_at_any_call(capsys, tmp_path):
    calls = {"count": 0, "last": float("inf")}

    def failing(name):
        def call(self, *arguments, **options):
            calls["count"] += 1
            if calls["count"] > calls["last"]:
                raise EOFError(f"connection lost for ann, {SECRET}")
            return getattr(MemoryFileSystem, name)(self, *arguments, **options)

        return call

    methods = {name: failing(name) for name in ("info", "ls", "_open", "cat_file", "cp_file", "rm", "mkdir")}
    fsspec.register_implementation("failing", type("Failing", (MemoryFileSystem,), methods), clobber=True)
    write("in.jsonl", [text(row % 4) for row in range(6)])

    def command(name):
        url = f"failing://ann:{SECRET}@place/{tmp_path.name}/{name}"
        return f"dedup in.jsonl --output {name}.jsonl --work_dir {url}/work --index {url}/index --threads 1".split()

    assert main(command("whole")) == 0
    # fsspec itself passes over a failure of the last few calls, which remove the work folder.
    for last in random.Random(0).sample(range(calls["count"] * 3 // 4), 25):
        calls.update(count=0, last=last)
        assert "connection lost" in one_message(command(last), capsys)
    stored = [
        *(file.getvalue() for file in MemoryFileSystem.store.values()),
        *map(Path.read_bytes, Path().glob("*.json*")),
    ]
    assert not any(SECRET.encode() in content for content in stored)


def test_the_python_api_logs_no_password(monkeypatch, caplog):
    monkeypatch.setattr("data_utils.dedup.command.run_layers", None)
    with pytest.raises(TypeError):
        deduplicate(DedupConfig(inputs=write("in.jsonl", ["red"]), output="o.jsonl", work_dir=f"memory://a:{SECRET}@b"))
    assert "memory://a:***@b/" in caplog.text
    MemoryFileSystem().rm(f"memory://a:{SECRET}@b", recursive=True)


NAME = "a\x1b]0;title\x07\x1b[1;32m\x1b[0m\x9b2J\r\u202e\nerror: forged"


def assert_harmless(capsys):
    shown = "".join(capsys.readouterr())
    assert "forged" in shown
    assert shown.replace("\n", "").isprintable()
    assert "\nerror: forged" not in shown


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["dedup", "{}.jsonl", "--output", "{}.csv", "--skip_bad_rows"], 0),
        (["dedup", "{}.jsonl", "--output", "o.csv"], 2),
        (["dedup", "good.jsonl", "--output", "o.csv", "--against", "{}.jsonl", "--skip_bad_rows"], 0),
        (["dedup", "--config", "{}"], 2),
        ([*SCORE, "--data_path", "good.jsonl", "--output", "{}.ndjson"], 0),
        (["init", "{}"], 0),
        (["report", "{}"], 2),
        (["{}"], 2),
    ],
)
def test_control_characters_in_a_name_are_escaped(command, status, capsys):
    rows = Path(tiny.write_rows(Path("good.jsonl"), tiny.pairs(3))).read_text()
    Path(f"{NAME}.jsonl").write_text(f"{rows}no JSON\n")
    assert main([part.format(NAME) for part in command]) == status
    assert_harmless(capsys)


def test_a_sheets_name_is_escaped_and_prepare_keeps_its_colours(model_folder, monkeypatch, capsys):
    rows = tiny.pairs(20)
    reading.write_workbook(
        "book.xlsx",
        rows=[list(rows[0]), *(list(row.values()) for row in rows)],
        **{"\x9b2J\u202e\nerror; forged": [["note"]]},
    )
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert main(["prepare", "--data_path", "book.xlsx", "--model_name_or_path", model_folder("qwen2")]) == 0
    shown = capsys.readouterr().out
    assert "\x1b[1;32mMarked\x1b[0m" in shown
    assert r"\x9b2J\u202e\nerror; forged" in shown


def test_any_log_line_is_made_safe(capsys):
    main(["dedup", write("in.jsonl", ["red"]), "--output", "o.jsonl"])
    logging.getLogger("training.anything").info("\nSaved %s to %s", Path(NAME), f"s3://ann:x{SECRET}@place")
    shown = capsys.readouterr().out
    assert shown.endswith("\\nerror: forged to s3://ann:***@place\n")
    assert "\n\nSaved a\\x1b]0" in shown


def test_an_error_of_the_python_api_is_safe():
    for name in (f"{NAME}.jsonl", f"none://bob:{SECRET}@place/x.jsonl"):
        with pytest.raises(ValueError, match=r"x\.jsonl|forged") as caught:
            get_raw_dataset(name)
        assert str(caught.value).isprintable()
        assert SECRET not in str(caught.value)


FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1\r\n", " =1", "- a list", "=\u2060\u240d\u2060\u2060"]
ORDINARY = ["-5", "+1.5e3", "'=1+1", "''=1", "'tis", "a=b", "' + x + '"]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "csv.gz"])
def test_a_formula_stays_text_and_training_gets_it_back(suffix):
    cells = [*FORMULAS, "'\u2060=1", *ORDINARY]
    rows = [{"prompt": text(at, 8), "chosen": cell, "=name": cell} for at, cell in enumerate(cells)]
    assert main(["dedup", write("in.jsonl", rows), "--output", f"one.{suffix}"]) == 0
    with (gzip.open if suffix.endswith("gz") else open)(f"one.{suffix}", "rt", newline="") as file:
        header, *written = csv.reader(file, delimiter="\t" if suffix == "tsv" else ",")
    assert all(cell.startswith("'") for cell in [header[2], *(row[1] for row in written[: len(FORMULAS)])])
    assert [row[1] for row in written[-len(ORDINARY) :]] == ORDINARY

    Path(f"one.{suffix}").rename(f"moved.{suffix}")
    assert main(["dedup", f"moved.{suffix}", "--output", f"two.{suffix}"]) == 0
    assert reading.read(f"moved.{suffix}") == reading.read(f"two.{suffix}") == reading.read("in.jsonl")
    assert main(["dedup", f"two.{suffix}", "--output", "back.jsonl"]) == 0
    assert read("back.jsonl") == rows


def test_a_users_own_csv_is_read_as_it_is():
    rows = [{"prompt": "q", "chosen": cell} for cell in ["=1+1", "'\u2060word", *ORDINARY]]
    Path("own.csv").write_text(reading.as_table(rows))
    assert list(get_raw_dataset("own.csv").get_train_data()) == rows


MEGABYTES = 128  # four times what the longest row that is allowed can take
COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


def write_long_line(name, before, after, filler=b"a"):
    """Each of these formats may be a series of separately compressed pieces."""
    compress = COMPRESSORS.get(Path(name).suffix, bytes)
    with Path(name).open("wb") as file:
        file.writelines([compress(before), *[compress(filler * 2**20)] * MEGABYTES, compress(after)])


def peak_megabytes(arguments, status):
    """Of Python's own memory, which is where a line is read into."""
    assert main(["dedup", write("small.jsonl", ["red", "blue"]), "--output", "warm.jsonl"]) == 0
    assert main([*SCORE, "--data_path", "small.jsonl"]) == 0
    tracemalloc.start()
    try:
        assert main(arguments) == status
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("compression", COMPRESSORS)
def test_a_huge_line_is_skipped_in_flat_memory(compression):
    name = f"in.jsonl{compression}"
    write_long_line(name, b'{"text": "one"}\r\n{"text": "two"}\r{"text": "', b'"}\r\n{"text": "three"}\nno JSON\n')
    command = ["dedup", name, "--output", "o.jsonl", "--removed", "log.jsonl", "--skip_bad_rows"]
    assert peak_megabytes(command, 0) < MEGABYTES / 2
    assert [row["text"] for row in read("o.jsonl")] == ["one", "two", "three"]
    first, second = (line["reason"] for line in read("log.jsonl"))
    assert "line 3: the row is over the limit" in first
    assert "line 5," in second


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "name", "before", "filler"),
    [
        ("dedup small.jsonl --output o.jsonl --against", "in.jsonl.gz", b'{"text": "a"}\n{"text": "', b"a"),
        ("dedup small.jsonl --output o.jsonl --domain_terms", "in.txt.gz", b"a\n", b"a"),
        ("dedup --output o.jsonl", "in.jsonl.gz", b'{"text": "', b"a"),
        ("dedup --output o.jsonl", "in.json.gz", b'[{"text": "a"}, 0.', b"1"),
        ("dedup --output o.jsonl", "in.csv.gz", b"text,id\na,1\n", b"a"),
        ("score --reward_function reward.py:size", "in.jsonl.gz", b'{"text": "a"}\n{"text": "', b"a"),
    ],
)
def test_a_huge_line_is_refused_in_flat_memory_wherever_it_is_read(command, name, before, filler, capsys):
    write_long_line(name, before, b"\n", filler)
    assert peak_megabytes([*command.split(), name], 2) < MEGABYTES / 2
    assert name in capsys.readouterr().err


@pytest.mark.parametrize("name", ["in.xlsx", "in.parquet"])
def test_a_huge_cell_is_refused_before_it_is_unpacked(name, capsys):
    cell = "a" * 40 * 2**20
    if name == "in.parquet":
        parquet.write_table(pa.table({"text": [cell]}), name, compression="zstd")
    else:
        reading.write_workbook("small.xlsx", rows=[["text"], ["CELL"]])
        with zipfile.ZipFile("small.xlsx") as small, zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as large:
            for member in small.namelist():
                large.writestr(member, small.read(member).replace(b"CELL", cell.encode()))
    assert peak_megabytes(["dedup", name, "--output", "o.jsonl"], 2) < 20
    assert "over the limit" in capsys.readouterr().err


def leave_a_run(folder, recorded=False):
    (folder / "checkpoints" / "step-1").mkdir(parents=True)
    (folder / (".d3rlhf-files.json" if recorded else "config.yaml")).write_text("format_version: 1\n")
    for name in ("identity.json", "summary.json", "data.json", "checkpoints/step-1/manifest.json"):
        (folder / name).write_text(json.dumps({"format_version": 1, "rows": 3}, indent=2))
    write(folder / "samples.jsonl", [{"format_version": 1, "prompt": "held out", "answer": "sampled"}])
    write(folder / "metrics.jsonl", [{"step": 1}])


@pytest.mark.slow
@pytest.mark.parametrize("source", [".", "*", "**/*", "**/*.json*"])
@pytest.mark.parametrize(("output", "recorded"), [("output", False), ("runs/one", True), (".", False), (".", True)])
def test_what_our_commands_write_is_never_data(source, output, recorded, model_folder):
    rows = tiny.pairs(20)
    Path("reward.py").unlink()
    Path("data").mkdir()
    tiny.write_rows(Path("data/config.json"), rows[:10])  # names that a run or a model also uses
    tiny.write_rows(Path("data/samples.jsonl"), rows[10:])
    Path("data/config.yaml").write_text("format_version: 1\n")
    expected = reading.read("data")
    assert len(expected) == 20
    leave_a_run(Path(output), recorded)
    tiny.save_tiny_model("qwen2", Path(output), False)
    tiny.save_tiny_model("qwen2", Path("models/start"), False)
    assert main(["init", "."]) == 0
    assert main(["dedup", "data", "data", "--output", ".o.jsonl", "--removed", "log.jsonl", "--index", "index"]) == 0
    assert (
        main(["prepare", "--data_path", "data", "--model_name_or_path", "models/start", "--data_output_path", "."]) == 0
    )
    assert reading.read(source) == expected


@pytest.mark.parametrize("source", ["data", "data/*", "data/*/pairs.jsonl", "data/**/*.json*"])
@pytest.mark.parametrize("kind", ["run", "model", "index"])
def test_data_beside_a_run_a_model_or_an_index_is_read(kind, source):
    rows = tiny.pairs(20)
    for name, share in (("a", rows[:10]), ("b", rows[10:])):
        Path("data", name).mkdir(parents=True)
        tiny.write_rows(Path("data", name, "pairs.jsonl"), share)
    expected = reading.read(source)
    if kind == "run":
        leave_a_run(Path("data/a"), recorded=True)
    elif kind == "model":
        tiny.save_tiny_model("qwen2", Path("data/a"), False)
    else:
        assert main(["dedup", "data/b", "--output", "out.jsonl", "--index", "index"]) == 0
        shutil.copytree("index", "data/a", dirs_exist_ok=True)
    assert len(expected) == 20
    assert reading.read(source) == expected
    named = {"run": "checkpoints", "model": "config.json", "index": "manifest.json"}[kind]
    assert named in find_files(source)[1] or source.endswith("pairs.jsonl")


@pytest.mark.slow
@pytest.mark.parametrize("given", [0o600, 0o644])
def test_the_files_of_a_run_that_quote_the_data_are_no_more_readable_than_it(given, model_folder, data_file):
    Path(data_file).chmod(given)
    flags = f"--data_path {data_file} --model_name_or_path {model_folder('qwen2')} --max_answer_seq_len 4 --max_steps 1"
    flags += " --ppo_max_steps 1 --save_steps 1 --eval_interval 1 --reward_function reward.py:size"
    assert main(["train", *flags.split()]) == 0
    assert main(["report", "output", "--output", "output/copy.html"]) == 0
    names = ("samples.jsonl", "audit.json", "data.json", "summary.json", "held_out_answers.json", "*.html")
    for name in (*names, "checkpoints/*/run/*", "checkpoints/*/ppo/*", "checkpoint.json"):
        assert {mode(path) for path in Path("output").rglob(name)} == {0o666 if given == 0o644 else 0o600}, name
    assert {mode(path) for name in ("config.json", "metrics.jsonl") for path in Path("output/sft").glob(name)} == {
        0o666
    }
    assert mode("output/sft/checkpoints/step-000001") == 0o777
    assert reading.read(".") == reading.read(data_file)


def test_train_on_the_working_folder_does_not_read_its_own_run(model_folder, data_file):
    tiny.write_rows(Path(data_file), tiny.pairs(20))
    flags = ["--data_path", ".", "--model_name_or_path", model_folder("qwen2"), "--max_answer_seq_len", "4"]
    assert main(["train", *flags]) == 0
    flags = ["--all_rows", "--max_eval_rows", "2", "--data_path", ".", "--output", "eval.json"]
    assert main(["eval", *flags]) == 0
    assert reading.read(".") == reading.read(data_file)
