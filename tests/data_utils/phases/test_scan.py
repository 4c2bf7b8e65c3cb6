"""The first pass over a source: its hashes, its cache, and how often a file is opened."""

import ctypes
import gc
import hashlib
import os
import struct
from pathlib import Path

import pytest
import tiny
from reading import WRITERS
from release import unpack
from runs import flags

from data_utils import PromptRawDataset, create_prompt_dataset
from data_utils.errors import DataError
from data_utils.examples.conversation import Turn
from data_utils.phases.corpus import Corpus
from data_utils.phases.scan import prompt_hashes, prompt_key
from data_utils.phases.splits import Phase
from data_utils.sources.base import SourceOptions
from data_utils.sources.loaders import LoaderSource
from data_utils.tokenization.truncation import RowTokenizer
from training.cli import main

IN_OPEN, IN_ALL_EVENTS = 0x20, 0xFFF


def opens(path, action):
    """The kernel counts, so Arrow's opens count too. It merges equal events in a row, so all kinds are watched."""
    libc = ctypes.CDLL(None)
    with os.fdopen(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as events:
        assert libc.inotify_add_watch(events.fileno(), os.fsencode(path), IN_ALL_EVENTS) >= 0
        action()
        return sum(bool(mask & IN_OPEN) for _, mask, _, _ in struct.iter_unpack("iIII", events.read() or b""))


def succeeds(*arguments, **values):
    assert main([*arguments, *flags(max_steps=1, **values)]) == 0


@pytest.fixture
def phase_of(tokenizer_of):
    tokenizer = tokenizer_of("gpt2")
    return lambda path, phase, cache="cache", seed=1, **options: create_prompt_dataset(
        -1, path, "2,4,4", cache, phase, seed, tokenizer, 64, **options
    )


@pytest.mark.parametrize("name", ["lines.jsonl", "comma.csv", "rows.parquet"])
def test_a_file_is_opened_to_hash_it_then_once_to_split_it_and_once_to_tokenise_a_phase(name, phase_of):
    WRITERS[name](Path(name), tiny.pairs(60))
    assert [opens(name, lambda phase=phase: phase_of(name, phase)) for phase in (1, 1, 2, 2)] == [3, 1, 2, 1]


def test_a_stage_with_a_cache_opens_its_file_once_whatever_its_model_has_seen(data_file, model_folder):
    start = {"data_path": data_file, "model_name_or_path": model_folder("gpt2")}
    assert [opens(data_file, lambda name=name: succeeds("sft", **start, output_dir=name)) for name in "ab"] == [3, 1]
    tiny.write_rows(Path(data_file), tiny.pairs(70))  # now only the prompts can tell that the model has seen this data
    reward = [
        opens(data_file, lambda name=name: succeeds("reward", model_name_or_path="a", output_dir=name)) for name in "cd"
    ]
    assert reward == [3, 1]
    models = {"actor_model_name_or_path": "a", "critic_model_name_or_path": "c", "max_answer_seq_len": 2}
    assert [opens(data_file, lambda name=name: succeeds("ppo", **models, output_dir=name)) for name in "ef"] == [2, 1]


def test_a_file_in_a_folder_is_opened_once_more_to_tell_it_from_a_runs_results(model_folder):
    Path("set").mkdir()
    path = tiny.write_rows(Path("set/rows.jsonl"), tiny.pairs(20))
    start = {"data_path": "set", "model_name_or_path": model_folder("gpt2")}
    succeeds("sft", **start, output_dir="cold")
    Path(path).touch()  # so that this process knows no more of it than a new one
    assert opens(path, lambda: succeeds("sft", **start, output_dir="warm")) == 2


def test_models_without_a_record_share_one_reading_of_their_data():
    unpack()
    models = {"actor_model_name_or_path": "finished/train/sft", "critic_model_name_or_path": "finished/train/reward"}
    succeeds("ppo", **models, max_answer_seq_len=2, output_dir="cold")
    assert opens("pairs.jsonl", lambda: succeeds("ppo", **models, max_answer_seq_len=2, output_dir="warm")) == 1


@pytest.mark.parametrize("name", WRITERS)
def test_a_phase_has_the_same_rows_and_figures_after_another_has_scanned_the_file(name, phase_of):
    def outcome(datasets):
        report = datasets[0].report
        rows = [[row["chosen"].tolist() for row in dataset] for dataset in datasets]
        return rows, report.sources, report.dropped, list(report.bad_rows())

    rows = [{"prompt": f"red {number}", "chosen": "cat", "rejected": "dog"} for number in range(30)]
    rows[4]["prompt"] = '[{"role": "judge", "content": "a"}]'
    WRITERS[name](Path(name), rows)
    phase_of(name, 1, skip_bad_rows=True)
    later = outcome(phase_of(name, 2, skip_bad_rows=True))
    assert later == outcome(phase_of(name, 2, "other", skip_bad_rows=True))
    assert len(later[-1]) == 1
    with pytest.raises(DataError, match="has the role"):
        phase_of(name, 2)


def test_a_new_phase_names_a_folders_files_as_they_are_called_now(phase_of):
    Path("set").mkdir()
    path = Path(tiny.write_rows(Path("set/old.jsonl"), [*tiny.pairs(30), {"prompt": {}}]))
    phase_of("set", 1, skip_bad_rows=True)
    path.rename("set/new.jsonl")
    report = phase_of("set", 2, skip_bad_rows=True)[0].report
    assert 'trains on "new.jsonl"' in report.sources[0]["notes"]
    assert next(report.bad_rows()).startswith("set/new.jsonl, line 31")


@pytest.mark.parametrize("change", [{"data_columns": ["prompt=other"]}, {"data_encoding": "cp1251"}, {"seed": 2}])
def test_a_scan_is_not_taken_for_one_that_reads_the_file_in_another_way(change, phase_of):
    def prompts(cache):
        return [[row["prompt"].tolist() for row in rows] for rows in phase_of("rows.csv", 3, cache, **change)]

    text = "prompt,other\n" + "".join(f"caf\u00e9 cr\u00e8me {number},blue {number}\n" for number in range(40))
    Path("rows.csv").write_text(text, encoding="cp1252")
    phase_of("rows.csv", 3)
    assert prompts("cache") == prompts("other")


def test_a_scan_follows_the_seed_and_needs_no_folder_to_write_to(data_file):
    def keys(seed, cache):
        (member,) = Corpus(data_file, (), SourceOptions(cache, seed)).members(Phase.SFT)
        return member.scan.train.keys.tolist()

    assert keys(1, "cache") != keys(2, "cache") == keys(2, f"{data_file}/unwritable")


@pytest.mark.parametrize("edit", [("good", "gold"), ("", "")], ids=["edited", "only touched"])
def test_a_file_that_changes_during_a_build_leaves_no_cache(edit, data_file, phase_of, monkeypatch):
    path, tokenize = Path(data_file), RowTokenizer.__call__

    def meddle(*arguments):
        before = path.stat()
        path.write_text(path.read_text().replace(*edit, 1))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        return tokenize(*arguments)

    monkeypatch.setattr(RowTokenizer, "__call__", meddle)
    if edit[0]:
        with pytest.raises(DataError, match="changed while it was being read"):
            phase_of(data_file, 1)
    else:
        phase_of(data_file, 1)
    assert len(list(Path("cache").glob("sft-*"))) == (not edit[0])


@pytest.mark.parametrize("command", [["prepare"], ["sft", "--max_steps", "1"]], ids=["prepare", "sft"])
def test_a_commands_build_keeps_the_garbage_collector_off_the_imports(command, data_file, model_folder, monkeypatch):
    frozen = []
    tokenize = RowTokenizer.__call__

    def watched(*arguments):
        frozen.append(gc.get_freeze_count() > 0)
        return tokenize(*arguments)

    monkeypatch.setattr(RowTokenizer, "__call__", watched)
    assert main([*command, *flags(data_path=data_file, model_name_or_path=model_folder("gpt2"))]) == 0
    assert set(frozen) == {True}
    assert gc.get_freeze_count() == 0


def test_the_hashes_that_saved_models_hold_never_change():
    def digest(text):
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())

    prompt = Turn("user", " Red\u00a0 CAT\n"), Turn("assistant", "Dog"), Turn("user", "Tree")
    assert prompt_hashes(prompt) == [digest("user\0red cat\0"), digest("user\0red cat\0assistant\0dog\0user\0tree\0")]
    assert prompt_key(prompt[::2], 7) == digest('[7, [["user", "Red\\u00a0 CAT"], ["user", "Tree"]]]')


def test_the_fingerprint_of_a_loader_is_the_one_that_checkpoints_hold():
    class Rows(PromptRawDataset):
        def get_train_data(self):
            return [{"prompt": "a", "chosen": "b", "id": 1}, {"prompt": {}}]

    hashed = '[false, [[["user", "a"]], "b", null, null, false, false], "{\\"id\\":1}"]'
    hashed += '[false, ["Rows, row 2", "\\"get_prompt\\" must be text, not dict"], "{}"]'
    assert LoaderSource(Rows()).fingerprint() == hashlib.sha256(hashed.encode()).hexdigest()


def test_a_tables_total_is_counted_once_also_from_a_cached_scan(phase_of):
    Path("a.csv").write_text("prompt,chosen,rejected,n\n" + "".join(f"q{n},a,b,1\n" for n in range(20)) + "Total,,,20")
    reward, sft = (phase_of("a.csv", phase)[0].report for phase in (2, 1))
    assert (sft.rows_read, sft.dropped, reward.dropped) == (21, {"the row is a table's total": 1}, {})
