"""Mistyped paths and columns are refused before the slow imports, and nothing is refused that would have worked."""

import csv
import gzip
import json
import os
import shlex
import sys
from pathlib import Path
from unittest import mock

import openpyxl
import pyarrow as pa
import pytest
import tiny
from pyarrow import feather, parquet
from runs import ROOT, run

from data_utils.readers import streams
from training.cli import main
from training.config.commands import DPOConfig, PPOConfig, SFTConfig
from training.stages import inputs
from training.stages.sft import run_sft

# Each command runs in turn in one new interpreter, which then says what has been imported so far.
PROGRAM = """
import contextlib, io, json, runpy, sys
for script, *arguments in json.loads(sys.argv[1]):
    sys.argv = [script, *arguments]
    with contextlib.redirect_stderr(io.StringIO()) as errors, contextlib.redirect_stdout(io.StringIO()):
        try:
            runpy.run_path(script, run_name="__main__")
        except SystemExit as ending:
            status = ending.code
    heavy = sorted({"torch", "transformers", "datasets", "deepspeed", "numba", "pandas"} & set(sys.modules))
    print(json.dumps([status, errors.getvalue(), heavy]))
"""
SFT = "sft --model_name_or_path model --data_path"
PPO = "ppo --actor_model_name_or_path model --data_path pairs.jsonl --reward_function rewards.py:one"
EVAL = "eval model --baseline_model_name_or_path model --reward_function rewards.py:one --data_path"
SCORE = "score --reward_function rewards.py:one --data_path"
DEDUP = "dedup --output out.jsonl"
TABLES = [f"pairs.{suffix}" for suffix in ("jsonl", "jsonl.gz", "json", "csv", "tsv", "parquet", "arrow", "xlsx")]
NO_FILE = 'The data file pair.jsonl does not exist. Did you mean "pairs.jsonl"?'
NO_COLUMN = 'names "promt", which is not among "prompt", "chosen", "rejected". Did you mean "prompt"?'
NO_PROMPT = 'line 1: no prompt was found among the columns "promt", "respons"'
NO_MODEL = "The model ./modle cannot be found"
NO_TEMPLATE = '--chat_template "no.jinja" cannot be read'
READERS = [SFT, "train --model_name_or_path model --data_path", "prepare --model_name_or_path model --data_path"]
READERS += [f"{stage} --model_name_or_path model --data_path" for stage in ("reward", "dpo")]
READERS += ["ppo --actor_model_name_or_path model --reward_function rewards.py:one --data_path"]
READERS += [EVAL, EVAL.replace("--data_path", "--all_rows --data_path"), SCORE, DEDUP]
MISTAKES = {
    **{f"{command} pair.jsonl": NO_FILE for command in READERS},
    **{f"{command} pairs.jsonl --data_columns prompt=promt": NO_COLUMN for command in READERS},
    **{f"{command} promt.jsonl": NO_PROMPT for command in READERS},
    **{f"{command} pairs.jsonl --dataset_module no.py": "no.py does not exist" for command in READERS},
    **{f"{SFT} {table} --data_columns prompt=promt": NO_COLUMN for table in TABLES},
    **{f"{DEDUP} {table} --text_column promt": NO_COLUMN for table in TABLES},
    **{f"{DEDUP} pairs.jsonl --{flag}_column promt": NO_COLUMN for flag in ("url", "topic")},
    **{f"{command} --model_name_or_path ./modle": NO_MODEL for command in ("sft", "train", "prepare", "chat")},
    **{f"{PPO} --{role}_model_name_or_path ./modle": NO_MODEL for role in ("actor", "critic", "reward")},
    **{f"{command} --chat_template no.jinja": NO_TEMPLATE for command in (PPO, "chat model", f"{EVAL} pairs.jsonl")},
    "launch/stage1.sh --data_path pair.jsonl": NO_FILE,
    "train.py --data_path pairs.jsonl --data_columns prompt=promt": NO_COLUMN,
    f"{SFT} pairs.jsnl": 'pairs.jsnl does not exist. Did you mean "pairs.jsonl"?',
    f"{SFT} pairs.jsonl promt.jsonl": NO_PROMPT,
    f"{SFT} pairs.jsonl --sft_only_data_path pair.jsonl": NO_FILE,
    f"{SFT} promt.jsonl --skip_bad_rows": f"every row is bad. The first is promt.jsonl, {NO_PROMPT}",
    f"{EVAL} promt.jsonl --skip_bad_rows": "no prompt to judge on: every row is bad",
    f"{SFT} chosn.jsonl": 'no chosen answer (chosn.jsonl: read as prompt=prompt; not trained on: "chosn")',
    "dpo --model_name_or_path model --data_path rejectd.jsonl": "its rows have no rejected answer",
    "train --model_name_or_path model --data_path rejectd.jsonl": "The reward phase has no training rows",
    "sft --model_name_or_path runs/": "The model runs/ cannot be found",
    "sft --config no.yaml": "no.yaml cannot be read",
    "sft --deepspeed_config no.json": "no.json cannot be read",
    "train --ds_config_dir no --zero_stage 2": "no/zero2.json cannot be read",
    "sft --output_dir pairs.csv/run": "Choose another --output_dir",
    "sft --enable_tensorboard --tensorboard_path pairs.csv/logs": "Choose another --tensorboard_path",
    "sft --data_output_path pairs.csv/cache": "The cache folder pairs.csv/cache cannot be written",
    f"{PPO} no.py:one": "--reward_function no.py does not exist",
    f"{PPO} rewards.py:on": 'has no function on. Did you mean "one"?',
    f"{PPO} --unsupervised_dataset_name pair.jsonl": f"--unsupervised_dataset_name: {NO_FILE}",
    f"{PPO} --unsupervised_dataset_name pairs.csv": 'the row has no column "text"',
    f"{EVAL} pairs.jsonl --baseline_model_name_or_path ./modle": NO_MODEL,
    f"{SCORE} pairs.jsonl --tokenizer_name_or_path ./modle": NO_MODEL,
    f"{SCORE} pairs.jsonl --output pairs.csv/out.jsonl": "Choose another --output",
    f"{SCORE} chosn.jsonl": "No row has an answer",
    f"{SCORE} rejectd.jsonl --score_column rejectd": 'has a column "rejectd" already',
    "export ./modle --output out": NO_MODEL,
    "export model --output pairs.csv/out": "Choose another --output",
    "report no": "no is not a folder",
    f"{DEDUP} promt.jsonl --skip_bad_rows": f"Every row is bad. The first is promt.jsonl, {NO_PROMPT}",
    f"{DEDUP} pairs.jsonl --against pair.jsonl": NO_FILE,
    f"{DEDUP} pairs.jsonl --domain_terms no.txt": "no.txt cannot be read",
    **{f"{DEDUP} pairs.jsonl --{flag} pairs.csv/x.jsonl": "cannot be" for flag in ("output", "index", "work_dir")},
}


@pytest.fixture
def files():
    """A model's folder that would fail to load, and the same pairs in every format."""
    rows = [{name: row[name] for name in ("prompt", "chosen", "rejected")} for row in tiny.pairs(12)]
    cells = [list(rows[0]), *(list(row.values()) for row in rows)]
    Path("model").mkdir()
    Path("model/config.json").write_text("{}")
    Path("rewards.py").write_text("def one(completions, **_):\n    return [1] * len(completions)\n")
    tiny.write_rows(Path("pairs.jsonl"), rows)
    Path("pairs.jsonl.gz").write_bytes(gzip.compress(Path("pairs.jsonl").read_bytes()))
    Path("pairs.json").write_text(json.dumps(rows, indent=1))
    for name, delimiter in (("pairs.csv", ","), ("pairs.tsv", "\t")):
        with Path(name).open("w", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows(cells)
    parquet.write_table(pa.Table.from_pylist(rows), "pairs.parquet")
    feather.write_feather(pa.Table.from_pylist(rows), "pairs.arrow")
    book = openpyxl.Workbook()
    for row in cells:
        book.active.append(row)
    book.save("pairs.xlsx")
    for names in (("promt", "respons"), ("prompt", "chosn"), ("prompt", "chosen", "rejectd")):
        name = next(name for name in names if name not in rows[0])
        tiny.write_rows(Path(f"{name}.jsonl"), [dict(zip(names, row, strict=False)) for row in cells[1:]])
    return rows


def test_every_mistake_is_refused_before_the_slow_imports(files, tmp_path):
    commands = [shlex.split(command) for command in MISTAKES]
    commands = [words if "." in words[0] else ["training/__main__.py", *words] for words in commands]
    commands = [[str(ROOT / script), *words] for script, *words in commands]
    out, _ = run([sys.executable, "-c", PROGRAM, json.dumps(commands)], tmp_path)
    for (command, message), line in zip(MISTAKES.items(), out.splitlines(), strict=True):
        status, errors, heavy = json.loads(line)
        assert (status, heavy) == (2, []), (command, errors)
        assert message in errors, command


@pytest.mark.parametrize(
    "settings",
    [
        {"data_path": ["promt.jsonl"]},
        {"data_path": ["promt.jsonl"], "skip_bad_rows": True},
        {"data_path": ["chosn.jsonl"]},
        {"data_path": ["pairs.tsv"], "data_columns": ["prompt=promt"]},
        {"data_path": ["pairs.xlsx"], "data_columns": ["prompt=promt"]},
        {"data_output_path": "pairs.csv/cache"},
        {"ds_config_dir": "no"},
    ],
)
def test_the_stage_itself_says_the_same(files, model_folder, settings):
    config = SFTConfig(model_name_or_path=model_folder("gpt2"), **settings)
    messages = []
    for check in (inputs.check_run, run_sft):
        with pytest.raises(ValueError, match=r"\w") as refusal:
            check(config)
        messages.append(str(refusal.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize("name", ["large.jsonl", "large.jsonl.gz", "large.tsv"])
def test_only_the_head_of_a_large_file_is_read(files, monkeypatch, name):
    content = b"prompt\tchosen\n" + b"Why?\tSo.\n" * 30_000 if "tsv" in name else Path("pairs.jsonl").read_bytes() * 500
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    monkeypatch.setattr(streams, "_HEAD_BYTES", len(content) // 2)
    with mock.patch.object(streams, "Stream", wraps=streams.Stream) as opened:
        inputs.check_run(SFTConfig(data_path=[name]))
        with pytest.raises(ValueError, match='names "promt"'):
            inputs.check_run(SFTConfig(data_path=[name], data_columns=["prompt=promt"]))
    assert {call.args[0].options.head_only for call in opened.call_args_list} == {True}


def test_what_first_appears_late_in_a_file_is_not_missed(files, monkeypatch):
    monkeypatch.setattr(streams, "_HEAD_BYTES", 2**14)
    answers = [{"prompt": f"Why {number}?", "chosen": "So."} for number in range(900)]
    tiny.write_rows(Path("late.jsonl"), [*answers, {"prompt": "Why?", "chosen": "So.", "worse": "No."}])
    inputs.check_run(DPOConfig(model_name_or_path="model", data_path=["late.jsonl"], data_columns=["rejected=worse"]))
    tiny.write_rows(Path("late.jsonl"), [*[{"note": "none"}] * 900, *files])
    inputs.check_run(SFTConfig(data_path=["late.jsonl"], skip_bad_rows=True))
    lines = ["prompt,chosen", *["Why?,So."] * 3000, "Où est le café?,À côté de l'hôtel."]
    Path("late.csv").write_bytes("\n".join(lines).encode("cp1252"))
    inputs.check_run(SFTConfig(data_path=["late.csv"]))


def test_classes_hub_names_and_pipes_are_left_to_the_stage(files):
    Path("own.py").write_text(
        "import os\nfrom data_utils import PromptRawDataset, register_dataset\nos.environ['LOCAL_RANK']\n"
        "@register_dataset('own')\nclass Own(PromptRawDataset):\n    def __init__(self, *_):\n        1 / 0\n"
    )
    reading, writing = os.pipe()
    os.write(writing, b"{{ messages }}")
    os.close(writing)
    settings = {"data_path": ["pairs.csv", "own", "owner/rows"], "data_columns": ["prompt=elsewhere"]}
    settings |= {"dataset_module": ["own.py"], "chat_template": f"/dev/fd/{reading}"}
    settings |= {"actor_model_name_or_path": "owner/model", "critic_model_name_or_path": "gpt2"}
    inputs.check_run(PPOConfig(**settings, unsupervised_dataset_name="own"))
    with os.fdopen(reading) as pipe:
        assert pipe.read() == "{{ messages }}"


def test_one_node_of_several_does_not_leave_before_the_ranks_meet(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    inputs.check_run(SFTConfig(data_path=["pair.jsonl"]))
    monkeypatch.setenv("LOCAL_SIZE", "2")
    with pytest.raises(ValueError, match="does not exist"):
        inputs.check_run(SFTConfig(data_path=["pair.jsonl"]))


def test_a_good_run_says_everything_once(files, capsys):
    for name in ("train.jsonl", "test.jsonl"):
        tiny.write_rows(Path(name), files)
    assert main([*SCORE.split(), "train.jsonl", "test.jsonl"]) == 0
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == len(set(lines))
    assert sum("read as prompt=prompt" in line for line in lines) == 2
