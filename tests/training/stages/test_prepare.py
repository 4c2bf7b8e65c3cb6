import json
from pathlib import Path

import pytest
import tiny
from runs import flags

from data_utils.phases import cache
from training import RewardConfig
from training.cli import main
from training.cli.settings import resolve


@pytest.fixture
def prepare(model_folder, capsys):
    model = model_folder("qwen2")

    def run(*arguments, status=0, **values):
        capsys.readouterr()
        assert main(["prepare", "--model_name_or_path", model, *arguments, *flags(**values)]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in arguments else out

    return run


def answered(name, count):
    return tiny.write_rows(Path(f"{name}.jsonl"), [{"question": f"{name} {n}", "answer": "cat"} for n in range(count)])


def test_json_accounts_for_every_row(prepare):
    data = tiny.write_rows(Path("rows.jsonl"), [*tiny.pairs(50), {"prompt": " "}, {"prompt": {}}])
    assert 'rows.jsonl, line 52: "prompt" must be text, not dict. Fix that row, or pass --skip_bad_rows' in prepare(
        data_path=data, status=2
    )
    for state in ("built", "hit"):
        report = prepare("--json", "--skip_bad_rows", data_path=data, data_split="0,5,5")
        assert (report["rows_read"], report["dropped"]) == (52, {"empty prompt": 1, "bad row (--skip_bad_rows)": 1})
        assert report["format_version"] == 1
        assert report["bad_rows"] == ['rows.jsonl, line 52: "prompt" must be text, not dict']
        assert sum(phase["train"] + phase["eval"] for phase in report["phases"].values()) == 50
        assert [(phase["cache"], phase["tokens"] > 0) for phase in report["phases"].values()] == [
            (state, False),
            (state, True),
            (state, True),
        ]
    assert "rows.jsonl, line 52" in prepare("--skip_bad_rows", data_path=data, data_split="0,5,5")
    assert "line 52" in prepare(data_path=data, data_split="0,5,5", status=2)


def test_lengths_and_the_truncated_share(prepare, tokenizer_of, encode):
    rows = [{"prompt": "red", "chosen": "cat" + " cat" * count} for count in range(100)]
    shortest = len(encode(rows[:1], tokenizer_of("qwen2"), 1)[0]["input_ids"])
    data = tiny.write_rows(Path("rows.jsonl"), rows)
    sft = prepare("--json", data_path=data, data_split="1,0,0", max_seq_len=shortest + 79)["phases"]["sft"]
    assert {name: value - shortest for name, value in sft["uncut_lengths"].items()} == {
        "p50": 49,
        "p90": 89,
        "p99": 98,
        "max": 99,
    }
    assert [value - shortest for value in sft["lengths"].values()] == [49, 79, 79, 79]
    assert sft["truncated_share"] == 0.2


def test_overlap_counts_what_a_split_by_prompt_cannot_see(prepare):
    def dialogue(first):
        return {"prompt": f"\n\nHuman: {first}\n\nAssistant: cat\n\nHuman: red\n\nAssistant:"}

    Path("set").mkdir()
    tiny.write_rows(Path("set/train.jsonl"), [dialogue("dog " * 40), {"prompt": "Bluebird"}, {"prompt": "Tree "}])
    tiny.write_rows(Path("set/test.jsonl"), [dialogue("cat " * 40), {"prompt": "blue bird"}, {"prompt": "tree"}])
    ppo = prepare("--json", data_path="set", data_split="0,0,1", max_prompt_seq_len=30)["phases"]["ppo"]
    assert (ppo["train"], ppo["eval"]) == (2, 3)
    assert ppo["overlap"] == {"same_tokens": 1, "same_opening": 1, "removed_from_train": 1}


def test_it_marks_the_trained_tokens_and_users_text_stays_text(prepare):
    rows = [{"question": f"red\x1b[2J {n} %s", "answer": "cat\ndog", "id": n} for n in range(10)]
    out = prepare(data_path=tiny.write_rows(Path("rows.jsonl"), rows))
    assert "assistant\\n\u27e6cat\\ndog<|im_end|>\u27e7\n" in out
    assert "\x1b" not in out
    assert 'read as prompt=question chosen=answer; not trained on: "id"' in out
    assert "left to other stages" not in out
    assert "warning: The reward phase has no training rows: its rows have no rejected answer (rows.jsonl: read" in out
    shared = prepare(data_path="rows.jsonl", data_split="2,4,4")
    assert "8 rows are left to other stages by the split 2,4,4; --data_split 1,0,0 gives this one all" in shared


def test_it_lists_and_clears_its_own_caches_and_nothing_else(prepare, data_file):
    prepare(data_path=data_file, data_output_path="store")
    caches = prepare("--json", "--list_caches", data_output_path="store")["caches"]
    sizes = (12, 24, 24, 60)  # the phases, and the scan
    assert sorted((each["rows"], each["sources"]) for each in caches) == [(rows, [data_file]) for rows in sizes]
    Path("store/sft-mine").mkdir()
    Path(f"store/.sft-{'0' * 24}.building").mkdir()
    with cache._lock(Path(caches[0]["path"])):
        assert "is being built" in prepare("--clear_caches", data_output_path="store")
    assert {path.name for path in Path("store").iterdir() if path.is_dir()} == {
        "sft-mine",
        Path(caches[0]["path"]).name,
    }


def test_the_next_stage_inherits_how_the_data_is_read(model_folder, data_file, capsys, monkeypatch):
    tiny.write_rows(Path("code.jsonl"), [{"text": f"tree {n}", "code": "cat"} for n in range(10)])
    data = "--data_path pairs*.jsonl --sft_only_data_path code.jsonl --data_weights 1,2"
    data += " --data_columns prompt=text chosen=code"
    assert main(["sft", *data.split(), *flags(model_name_or_path=model_folder("gpt2"), max_steps=1)]) == 0
    assert "66.7% from code.jsonl (9 rows, 2.44 times)" in capsys.readouterr().out
    monkeypatch.chdir("output")
    assert main(["reward", *flags(model_name_or_path="sft", max_steps=1)]) == 0
    assert "reward: 22 training rows" in capsys.readouterr().out
    other = resolve(RewardConfig, [], {"model_name_or_path": "sft", "data_path": ["other.csv"]})
    assert (other.data_columns, other.data_weights) == (None, None)


def test_a_test_file_that_the_shell_put_among_the_sources_is_the_eval_split(prepare):
    files = answered("train", 9), answered("test", 7)
    sft = prepare("--json", "--data_path", *files)["phases"]["sft"]
    assert [(source["train"], source["eval"]) for source in sft["sources"]] == [(9, 0), (0, 7)]
    topic = prepare("--json", "--data_path", files[0], answered("web-dev", 20))["phases"]["sft"]
    assert topic["train"] == 26
    assert prepare("--json", data_path=files[1])["phases"]["sft"]["train"] == 6
