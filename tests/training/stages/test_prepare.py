import json
import random
from collections import Counter
from pathlib import Path

import pytest
import tiny
from runs import flags

from data_utils import create_prompt_dataset
from data_utils.errors import DataError
from data_utils.phases import cache
from data_utils.phases.phase_dataset import blended_counts, blended_order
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
    assert "warning: The reward phase has no training rows: its rows were dropped (10: no rejected answer)" in out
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


def test_weights_set_the_mix_and_leave_no_row_out(tokenizer_of):
    tokenizer, sources = tokenizer_of("gpt2"), [answered("red", 100), answered("blue", 10)]

    def build(weights):
        arguments = -1, sources[0], "1,0,0", None, 1, 1, tokenizer, 64, None, sources[1:]
        return create_prompt_dataset(*arguments, data_weights=weights)

    (plain, plain_eval), (train, held_out) = build(None), build([3, 1])
    seen = Counter(tokenizer.decode(row["input_ids"]) for row in train)
    assert seen.keys() == {tokenizer.decode(row["input_ids"]) for row in plain}
    assert (len(train), sum(count for text, count in seen.items() if "blue" in text)) == (120, 30)
    assert train.tokens == sum(len(row["input_ids"]) for row in train)
    assert (train.report.was_cached, len(held_out)) == (True, len(plain_eval))
    for weights, message in (([1], "needs 2 numbers"), ([1, 0], "above 0"), ([1e-6, 1], "over 100 times")):
        with pytest.raises(DataError, match=message):
            build(weights)


@pytest.mark.parametrize("seed", range(20))
def test_any_blend_has_its_proportions_and_repeats_rows_evenly(seed):
    generator = random.Random(seed)
    rows = [generator.choice([0, 1, 7, 90]) for _ in range(3)] + [generator.randint(1, 50)]
    weights = [generator.uniform(0.2, 3) for _ in rows]
    counts = blended_counts(rows, weights)
    times = Counter(blended_order(rows, counts, seed).tolist())
    assert sorted(times) == list(range(sum(rows)))
    in_use = sum(weight for weight, count in zip(weights, rows, strict=True) if count)
    for source, (weight, count) in enumerate(zip(weights, rows, strict=True)):
        own = [times[sum(rows[:source]) + row] for row in range(count)]
        if own:
            assert max(own) - min(own) <= 1
            assert abs(sum(own) - sum(counts) * weight / in_use) <= 2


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
