import errno
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
from runs import run

from data_utils import PromptRawDataset, create_prompt_dataset
from data_utils.errors import DataError
from data_utils.phases import cache
from data_utils.tokenization import truncation


@pytest.fixture
def open_cache(data_file, tokenizer_of, tmp_path):
    defaults = {"data_path": data_file, "data_split": "2,4,4", "output_path": tmp_path / "cache", "train_phase": 1}
    defaults |= {"seed": 1, "tokenizer": tokenizer_of("qwen2"), "max_seq_len": 64}
    return lambda **changes: create_prompt_dataset(-1, **defaults | changes)[0]


def contents(dataset):
    return [row["input_ids"].tolist() for row in dataset]


def test_a_hit_follows_the_content_and_not_the_name(open_cache, data_file, tmp_path, monkeypatch):
    built = open_cache()
    monkeypatch.setattr(truncation, "Encoder", None)
    hit = open_cache(data_path=Path(data_file).rename(tmp_path / "moved.jsonl"))
    assert (built.report.was_cached, hit.report.was_cached) == (False, True)
    assert contents(hit) == contents(built)


def test_one_edited_character_rebuilds_though_size_and_mtime_are_kept(open_cache, data_file):
    open_cache()
    path = Path(data_file)
    before = path.stat()
    path.write_text(path.read_text().replace("good", "gold", 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert not open_cache().report.was_cached


def test_whatever_changes_the_rows_rebuilds(open_cache, tokenizer_of):
    open_cache()
    templated, extended = tokenizer_of("qwen2"), tokenizer_of("qwen2")
    templated.chat_template = "Note. " + templated.chat_template
    extended.add_tokens(["good"])
    changes = [{"tokenizer": tokenizer} for tokenizer in (templated, extended, tokenizer_of("llama"))]
    changes += [{"seed": 2}, {"max_seq_len": 63}, {"data_split": "3,4,4"}, {"eval_fraction": 0.2}, {"reload": True}]
    changes += [{"train_on": "all"}, {"prompt_format": "human_assistant"}]
    assert [change for change in changes if open_cache(**change).report.was_cached] == []
    assert open_cache().report.was_cached


def test_a_change_to_a_loaders_code_rebuilds(open_cache):
    def loader(suffix):
        class Custom(PromptRawDataset):
            def get_train_data(self):
                return tiny.pairs(20)

            def get_chosen(self, sample):
                return sample["chosen"] + suffix

        return Custom()

    assert [open_cache(data_path=loader(suffix)).report.was_cached for suffix in ".!."] == [False, False, True]


def test_of_two_builders_one_builds_and_the_other_never_sees_a_part(tmp_path):
    writing, proceed = threading.Event(), threading.Event()

    def build(folder):
        cache.arrow_file(folder, "train").write_text("rows")
        writing.set()
        assert proceed.wait(60)
        cache.arrow_file(folder, "eval").write_text("rows")
        return {}

    target = tmp_path / "cache" / "sft"
    with ThreadPoolExecutor() as pool:
        first = pool.submit(cache.open_or_build, target, build, False)
        assert writing.wait(60)
        second = pool.submit(cache.open_or_build, target, build, False)
        with pytest.raises(TimeoutError):
            second.result(0.5)
        assert not target.exists()
        proceed.set()
    assert (first.result()[1], second.result()[1]) == (True, False)
    assert first.result()[0] == second.result()[0]


@pytest.mark.slow
def test_a_builder_killed_while_writing_leaves_nothing_that_is_read(open_cache, data_file, model_folder, tmp_path):
    program = """
import os, signal, sys, transformers
from data_utils import create_prompt_dataset
from data_utils.phases import cache
sizes = cache._file_sizes
cache._file_sizes = lambda at: os.kill(os.getpid(), signal.SIGKILL) if at.match(".sft-*/*") else sizes(at)
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[2])
create_prompt_dataset(-1, sys.argv[1], "2,4,4", "cache", 1, 1, tokenizer, 64)
"""
    run([sys.executable, "-c", program, data_file, model_folder("qwen2")], tmp_path, status=-9)
    assert list((tmp_path / "cache").glob(".sft-*.building/*/train.arrow"))
    dataset = open_cache()
    assert not dataset.report.was_cached
    assert contents(dataset) == contents(open_cache(output_path=tmp_path / "other"))
    assert not list((tmp_path / "cache").glob(".*.building"))


@pytest.mark.parametrize("name", ["train.arrow", "manifest.json"])
def test_a_damaged_cache_is_rebuilt_with_a_warning(name, open_cache, tmp_path, caplog):
    expected = contents(open_cache())
    next((tmp_path / "cache").glob(f"sft-*/{name}")).write_text("cut")
    assert contents(open_cache()) == expected
    assert "damaged" in caplog.text


def test_a_folder_that_cannot_be_written_is_named_before_tokenising(open_cache, data_file, tmp_path, monkeypatch):
    open_cache()
    monkeypatch.setattr(truncation, "Encoder", None)
    with pytest.raises(DataError, match=r"pairs.jsonl/inside cannot be written.*--data_output_path"):
        open_cache(output_path=f"{data_file}/inside")

    def refuse(*arguments, **options):  # permission bits do not bind root, which CI runs as
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(os, "mkdir", refuse)
    assert open_cache().report.was_cached
    with pytest.raises(DataError, match=r"cache cannot be written \(Read-only file system\)"):
        open_cache(seed=2)


def test_a_bad_row_leaves_no_cache(open_cache, data_file, tmp_path):
    with Path(data_file).open("a") as file:
        file.write("{oops}")
    with pytest.raises(DataError, match=r"pairs\.jsonl, line 61, column 2: not valid JSON"):
        open_cache()
    assert not list((tmp_path / "cache").glob("sft-*"))


def test_ids_beyond_16_bits_come_back_whole(tokenizer_of, encode):
    tokenizer = tokenizer_of("gpt2")
    tokenizer.add_tokens([f"<{number}>" for number in range(2**16)])
    assert len(tokenizer) - 1 in encode([{"prompt": "<65535>"}], tokenizer, 3)[0]["prompt"]


def test_rows_keep_their_order_across_batches_and_threads(tokenizer_of, encode):
    tokenizer = tokenizer_of("gpt2")
    rows = encode([{"prompt": str(number), "id": number} for number in range(3000)], tokenizer, 3)
    found = [(tokenizer.decode(row["prompt"]).split()[1], row["columns"]["id"]) for row in rows]
    assert found == [(str(number), number) for number in range(3000)]
