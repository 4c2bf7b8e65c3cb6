"""Which files `dedup` may replace, also after a move or a kill."""

import hashlib
import json
import multiprocessing
import os
import random
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
from texts import read, text, write

from training.cli import main

ROWS = [text(row % 30, 12) for row in range(40)]
OTHERS = [text(row, 12) for row in range(25, 50)]
COMMAND = "in.jsonl --output out.jsonl --removed log.jsonl"


def dedup(arguments):
    return main(["dedup", *arguments.split(), "--threads", "1"])


def contents(folder="."):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def forget_records():
    """Leaves the files as the first release wrote them."""
    for path in Path().glob(".*.json"):
        path.unlink()
    for path in Path().glob("index/manifest.json"):
        manifest = json.loads(path.read_text())
        keys = ("folder", "inputs", "identity", "output", "rows", "shards", "files")
        runs = [{key: run[key] for key in keys} for run in manifest["runs"]]
        path.write_text(json.dumps({"format_version": 1, "settings": manifest["settings"], "runs": runs}))


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Returns a function that moves or copies the working folder, and enters the new one."""
    Path("project").mkdir()
    monkeypatch.chdir("project")
    write("in.jsonl", ROWS)

    def relocate(how):
        move = {"rename": os.rename, "copy": lambda *paths: shutil.copytree(*paths, copy_function=shutil.copyfile)}
        move[how](tmp_path / "project", tmp_path / "elsewhere")
        monkeypatch.chdir(tmp_path / "elsewhere")

    return relocate


@pytest.mark.parametrize("name", ["out.jsonl", "log.jsonl"])
@pytest.mark.parametrize("kind", ["foreign", "edited", "another command's"])
def test_a_file_that_is_not_this_commands_needs_overwrite(name, kind, project, capsys):
    if kind == "edited":
        assert dedup(COMMAND) == 0
    if kind == "another command's":
        assert dedup(COMMAND.replace("in.jsonl", write("other.jsonl", OTHERS + OTHERS))) == 0
        Path(({"out.jsonl", "log.jsonl"} - {name}).pop()).unlink()
    else:
        with Path(name).open("a") as file:
            file.write('{"text": "a day of work"}\n')
    before = contents()
    assert dedup(f"{COMMAND} --index index") == 2
    assert f"{name} " in (message := capsys.readouterr().err)
    assert "--overwrite" in message
    assert contents() == before
    assert dedup(f"{COMMAND} --overwrite") == 0
    assert (len(read("out.jsonl")), len(read("log.jsonl"))) == (30, 10)


def test_an_edited_output_is_refused_before_the_inputs_are_read(project, capsys):
    assert dedup(COMMAND) == 0
    write("out.jsonl", ["edited"])
    Path("in.jsonl").write_text("no JSON")
    assert dedup(COMMAND) == 2
    assert "has changed since" in capsys.readouterr().err


@pytest.mark.parametrize("how", ["rename", "copy"])
def test_the_same_command_replaces_its_own_files_after_a_move(how, project):
    assert dedup(COMMAND) == 0
    project(how)
    write("in.jsonl", ROWS + OTHERS)
    assert dedup(f"{COMMAND} --layers url") == 0
    assert len(read("out.jsonl")) == 50


@pytest.mark.slow
@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("how", ["rename", "copy"])
@pytest.mark.parametrize("index", ["index", "../index"])
def test_an_index_knows_a_repeat_after_a_move(index, how, recorded, project, capsys):
    command = f"{COMMAND} --index {index}"
    assert dedup(command) == dedup(f"{write('day2.jsonl', OTHERS)} --output out2.jsonl --index {index}") == 0
    rows = read("out.jsonl")
    if not recorded:
        forget_records()
    project(how)

    write("in.jsonl", ["something new"])
    assert dedup(command) == 2
    assert read("out.jsonl") == rows
    write("in.jsonl", ROWS)
    assert dedup(command) == 0
    assert read("out.jsonl") == rows
    assert len(json.loads(Path(index, "manifest.json").read_text())["runs"]) == 2
    Path("out.jsonl").unlink()
    assert dedup(command) == 0
    assert read("out.jsonl") == rows


def test_a_moved_index_of_the_first_release_knows_a_repeat_without_its_output(project):
    assert dedup(f"{COMMAND} --index index") == 0
    rows = read("out.jsonl")
    forget_records()
    project("rename")
    Path("out.jsonl").unlink()
    assert dedup(f"{COMMAND} --index index") == 0
    assert read("out.jsonl") == rows
    assert len(json.loads(Path("index/manifest.json").read_text())["runs"]) == 1


def test_an_output_that_an_index_stands_for_is_kept_when_the_flag_is_forgotten(project):
    assert dedup(f"{COMMAND} --index index") == 0
    write("in.jsonl", OTHERS)
    assert dedup(COMMAND) == 2
    assert len(read("out.jsonl")) == 30


@pytest.mark.parametrize("source", ["data", "data/*", "data/**/*"])
def test_a_repeat_does_not_read_its_own_files_in_the_input_folder(source, project):
    Path("data").mkdir()
    Path("data/rows.txt").write_text("\n".join(ROWS))
    command = f"{source} --output data/clean.jsonl --removed data/log.jsonl --index data/index"
    assert dedup(command) == 0
    before = contents()
    assert dedup(command) == 0
    assert contents() == before


@pytest.mark.parametrize("target", ["data/a.jsonl", "o.jsonl --removed settings.yaml", "index/manifest.json"])
def test_overwrite_never_replaces_what_the_run_reads(target, project, capsys):
    assert dedup("in.jsonl --output data/a.jsonl --index index") == 0
    Path("settings.yaml").write_text("index: index")
    before = contents()
    assert dedup(f"data --config settings.yaml --overwrite --output {target}") == 2
    assert re.search("an input is never written|a file of the index", capsys.readouterr().err)
    assert contents() == before


def killed_at(point, arguments):
    """Runs in a copy of this process, and kills it before its `point`-th change to a file.

    Returns, for each of those changes, whether it is a rename outside the work folder.
    """
    count, renames = multiprocessing.RawValue("i"), multiprocessing.RawArray("b", 10_000)

    def watch(event, details):
        writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod"):
            renames[count.value] = event == "os.rename" and ".dedup-" not in str(details[1])
            count.value += 1
            if count.value == point:
                os.kill(os.getpid(), signal.SIGKILL)

    def run():
        sys.addaudithook(watch)
        os._exit(dedup(arguments))

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    assert process.exitcode == (-signal.SIGKILL if point else 0)
    return renames[: count.value]


def result():
    runs = json.loads(Path("index/manifest.json").read_text())["runs"]
    stored = [contents(f"index/{run['folder']}") for run in runs]
    parts = (
        Path("out.jsonl").read_bytes(),
        Path("log.jsonl").read_bytes(),
        repr([sorted(each.items()) for each in stored]).encode(),
    )
    return tuple(hashlib.sha256(part).hexdigest() for part in parts)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("change", ["day2.jsonl", "in.jsonl --against day2.jsonl"])
def test_a_killed_overwrite_leaves_the_old_result_or_the_new(change, project, tmp_path):
    """With new input a run is added to the index, and with other flags it takes the earlier one's place."""
    write("day2.jsonl", OTHERS)
    flags = "--output out.jsonl --removed log.jsonl --index index"
    assert dedup(f"in.jsonl {flags}") == dedup(f"{change} --output ../warm.jsonl") == 0
    for name in ("notes.txt", "index/notes.txt", ".out.jsonl.notes"):
        Path(name).write_text("mine")
    foreign = {name: content for name, content in contents().items() if "notes" in name or name[:3] in ("in.", "day")}
    shutil.copytree(".", tmp_path / "start")
    old = result()
    renames = killed_at(None, f"{change} {flags} --overwrite")
    new = result()
    assert all(before != after for before, after in zip(old, new, strict=True))

    # The files are replaced near the end, where a random point would seldom fall.
    last_renames = [point for point, is_rename in enumerate(renames, start=1) if is_rename][-9:]
    points = {*random.Random(14).sample(range(1, len(renames)), 12), *last_renames, last_renames[-1] + 1}
    Path(tmp_path, "bad.jsonl").write_text("no JSON")
    seen = []
    for point in sorted(points):
        for path in Path().iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        shutil.copytree(tmp_path / "start", ".", dirs_exist_ok=True)
        killed_at(point, f"{change} {flags} --overwrite")
        seen.append(result())
        assert all(part in both for part, *both in zip(seen[-1], old, new, strict=True))
        assert dedup(f"../bad.jsonl {flags}") == 2  # a run that writes nothing of its own
        assert result() == (new if seen[-1][0] == new[0] else old), point
        assert foreign.items() <= contents().items()
        if point % 5 == 0:
            assert dedup(f"{change} {flags} --overwrite") == 0
            assert result() == new
    assert {old, new} <= set(seen)
    assert sum(each not in (old, new) for each in seen) == 2, "only the three renames, in a row, change the result"


def test_a_killed_run_resumes_after_a_move(project, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("data_utils.dedup.command.run_layers", interrupt)
        assert dedup(COMMAND) == 130
    project("rename")
    assert dedup(COMMAND) == 0
    assert "Resuming: 1 of 1" in capsys.readouterr().out
    assert not list(Path().glob(".dedup-*"))
