import json
from pathlib import Path

import numpy as np
import pytest
import tiny

from data_utils.phases.splits import Phase, SplitPlan
from data_utils.readers.files import find_files
from data_utils.tokenization.chat_format import ChatFormat
from training import KTOConfig, RewardConfig, SFTConfig
from training.folders.run_folder import RunFolder
from training.reporting import suspects
from training.reporting.report import write_report
from training.trainer.data.phase_data import load_phase, open_corpus, phase_request

PAIRS = [{"prompt": f"red {number}", "chosen": "good caf\u00e9", "rejected": "bad dog"} for number in range(4)]


@pytest.fixture
def written(tokenizer_of):
    def write(rows, conflict, deferred=(), kind=RewardConfig, layout="qwen2"):
        config = kind(data_path=[tiny.write_rows(Path("rows.jsonl"), rows)], eval_fraction=0, output_dir="run")
        Path("rows.jsonl").chmod(0o600)
        phase = Phase.SFT if kind is SFTConfig else Phase.REWARD
        chat_format = ChatFormat(tokenizer_of(layout))
        request = phase_request(config, phase, SplitPlan(phase.sole_split), 2000)
        train = load_phase(open_corpus(config, phase), request, chat_format).train
        folder = RunFolder(config)
        with folder.running({"settings": {}}):
            was_deferred = np.isin(np.arange(len(train)), deferred)
            suspects.write_suspects(folder, train, chat_format, np.float32(conflict), was_deferred)
        return [json.loads(line) for line in Path("run/suspect_rows.jsonl").read_text().splitlines()]

    return write


@pytest.mark.parametrize("layout", ["gpt2", "llama", "qwen2"])
def test_scored_rows_stand_most_suspect_first_with_their_text(written, layout):
    lines = written(PAIRS, [0.1, np.nan, 0.7, -2], deferred=[2], layout=layout)
    assert [(line["row"], line["score"], line["deferred"]) for line in lines] == [
        (3, 0.7, True),
        (1, 0.1, False),
        (4, -2, False),
    ]
    assert (lines[0]["source"], lines[0]["unit"], lines[0]["position"]) == ("rows.jsonl", "line", 2)
    assert lines[0]["excerpts"] == PAIRS[2]


def test_a_record_of_two_rows_stands_once_as_the_more_suspect(written):
    first, second = written(PAIRS[:2], [0.2, 0.1, 0.3, 0.9], deferred=[2], kind=KTOConfig)
    assert (first["row"], first["score"], first["deferred"]) == (2, 0.9, True)
    assert first["excerpts"] == {"prompt": "red 1", "undesirable": "bad dog"}
    assert second["excerpts"] == {"prompt": "red 0", "desirable": "good caf\u00e9"}


def test_sft_shows_the_last_answer_after_the_end_of_its_prompt(written):
    turns = zip(["user", "assistant"] * 2, ["red " * 200, "cat", "blue", "dog\u202e"], strict=True)
    (line,) = written([{"messages": [{"role": role, "content": text} for role, text in turns]}], [1], kind=SFTConfig)
    prompt, answer = line["excerpts"].values()
    assert (prompt[:3], prompt[-4:], len(prompt), answer) == ("...", "blue", 303, "dog\\u202e")
    assert written([{"text": "red dog"}], [1], kind=SFTConfig)[0]["excerpts"]["text"].startswith("red dog")


def test_the_file_is_bounded_private_reported_and_never_taken_for_data(written, monkeypatch):
    monkeypatch.setattr(suspects, "_MOST_LINES", 3)
    monkeypatch.setattr(suspects, "_MOST_EXCERPTS", 1)
    assert ["excerpts" in line for line in written(PAIRS, [1, 2, 3, 4])] == [True, False, False]
    assert "rows.jsonl, line 4" in write_report(Path("run")).read_text()
    assert {Path("run", name).stat().st_mode & 0o777 for name in ("suspect_rows.jsonl", "report.html")} == {0o600}
    assert [file.name for file in find_files(".")[0]] == ["rows.jsonl"]
    with RunFolder(SFTConfig(output_dir="run")).running({}):
        assert not Path("run/suspect_rows.jsonl").exists()
