import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from runs import ROOT, deepspeed, run

pytestmark = pytest.mark.slow

BLOCK = re.compile(r"^```(\w+)(?: title=\"([\w.]+)\")?\n(.*?)^```", re.MULTILINE | re.DOTALL)


def test_the_page_takes_a_file_and_a_class_to_training_runs(model_folder, tmp_path):
    """Only the model is swapped, for a tiny one, and the launcher is given a free port and two ranks."""
    shutil.copytree(model_folder("qwen2"), "tiny")
    for language, title, text in BLOCK.findall((ROOT / "docs/own-data.md").read_text()):
        text = text.replace("HuggingFaceTB/SmolLM2-135M", "tiny")
        if title:
            Path(title).write_text(text)
        elif language == "sh":
            text = text.replace("deepspeed ", " ".join([*deepspeed(2), ""]))
            for line in text.replace("\\\n", "").splitlines():
                run(shlex.split(line, comments=True), tmp_path, forked=True)
    for folder in ("faq-model", "output/sft", "output/reward", "output/ppo"):
        summary = json.loads(Path(folder, "summary.json").read_text())
        assert summary["steps"] > 0
        assert Path(summary["data"]["sources"][0]["name"]).name == ("faq.csv" if "faq" in folder else "custom")
