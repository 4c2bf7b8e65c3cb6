import errno
import gzip
import itertools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
from runs import run

from data_utils import PromptRawDataset, cache, create_prompt_dataset, encoding, get_raw_dataset
from data_utils.errors import DataError


@pytest.fixture
def open_cache(data_file, tokenizer_of, tmp_path):
    defaults = {"data_path": data_file, "data_split": "2,4,4", "output_path": tmp_path / "cache", "train_phase": 1}
    defaults |= {"seed": 1, "tokenizer": tokenizer_of("qwen2"), "max_seq_len": 64}
    return lambda **changes: create_prompt_dataset(-1, **defaults | changes)[0]


def contents(dataset):
    return [row["input_ids"].tolist() for row in dataset]


def test_a_hit_follows_the_content_and_not_the_name(open_cache, data_file, tmp_path, monkeypatch):
    built = open_cache()
    monkeypatch.setattr(encoding, "tokenize", None)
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


def test_a_builder_killed_while_writing_leaves_nothing_that_is_read(open_cache, data_file, model_folder, tmp_path):
    program = """
import os, signal, sys, transformers
from data_utils import cache, create_prompt_dataset
cache._file_sizes = lambda folder: os.kill(os.getpid(), signal.SIGKILL)
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[2])
create_prompt_dataset(-1, sys.argv[1], "2,4,4", "cache", 1, 1, tokenizer, 64)
"""
    run([sys.executable, "-c", program, data_file, model_folder("qwen2")], tmp_path, status=-9)
    assert list((tmp_path / "cache").glob(".*.building/*/train.arrow"))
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
    monkeypatch.setattr(encoding, "tokenize", None)
    with pytest.raises(DataError, match=r"pairs.jsonl/inside cannot be written.*--data_output_path"):
        open_cache(output_path=f"{data_file}/inside")

    def refuse(*arguments, **options):  # permission bits do not bind root, which CI runs as
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(os, "mkdir", refuse)
    assert open_cache().report.was_cached
    with pytest.raises(DataError, match=r"cache cannot be written \(Read-only file system\)"):
        open_cache(seed=2)


GOOD_LINE = b'{"prompt": "a", "chosen": "b", "rejected": "c"}\n'


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a", ', "line 3, column 16: not valid JSON"),
        (b"[1]", "line 3: found a JSON list"),
        (b'{"question": "a"}', r'line 3: no "prompt" among the keys \["question"\]'),
        (b'{"prompt": "a", "rejected": "c"}', 'line 3: no "chosen"'),
        (b'{"prompt": "a", "chosen": {"text": "b"}}', 'line 3: "chosen" must be text, not dict'),
        (b'{"prompt": 7}', 'line 3: "prompt" must be text or a list'),
        (b'{"prompt": [{"role": "robot", "content": "a"}]}', 'line 3: each message in "prompt"'),
        (b'{"prompt": "caf\xe9"}', "line 3: this is not UTF-8"),
        (b'{"prompt": "\\ud83d"}', "line 3: .* surrogate"),
        (b"[" * 100_000, "line 3: .* nested too deeply"),
        (b'{"prompt": "Human: a\\nAssistant: Sure,"}', 'line 3: "prompt" ends with text of the assistant'),
        (b'{"prompt": "a"}\r{"prompt": "b"}', "line 3: rows end in a bare carriage return"),
    ],
    ids=itertools.count(),
)
def test_a_malformed_row_is_named_by_file_and_line(line, message, open_cache, tmp_path):
    (tmp_path / "bad.jsonl").write_bytes(GOOD_LINE + b"\n" + line)
    with pytest.raises(DataError, match=f"bad.jsonl, {message}"):
        open_cache(data_path="bad.jsonl")
    assert not list((tmp_path / "cache").glob("sft-*"))


def test_gzip_a_byte_order_mark_and_crlf_give_the_same_rows(tmp_path):
    (tmp_path / "odd.jsonl").write_bytes(gzip.compress(b"\xef\xbb\xbf" + GOOD_LINE.replace(b"\n", b"\r\n\r\n") * 2))
    assert list(get_raw_dataset("odd.jsonl").get_train_data()) == [{"prompt": "a", "chosen": "b", "rejected": "c"}] * 2


def test_a_json_array_is_named_as_one(open_cache, tmp_path):
    (tmp_path / "array.json").write_bytes(b"[\n" + GOOD_LINE + b"]")
    with pytest.raises(DataError, match="one JSON document, not JSON Lines"):
        open_cache(data_path="array.json")


def test_a_cut_off_gzip_file_is_an_error(open_cache, tmp_path):
    (tmp_path / "cut.jsonl.gz").write_bytes(gzip.compress(GOOD_LINE * 100)[:-12])
    with pytest.raises(DataError, match=r"cut\.jsonl\.gz cannot be read"):
        open_cache(data_path="cut.jsonl.gz")
