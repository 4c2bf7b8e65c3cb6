"""Writes release-1-multimodal.tar.xz: stopped runs of multimodal models, and what the unbroken ones logged and saved.

Run it as make_release.py, with tests/support on the path.
"""

import json
import os
import shutil
import tarfile
from pathlib import Path

import make_release  # it sets the variables that the libraries read

# isort: split
import architectures
import tiny

ARCHIVE = make_release.ARCHIVE.with_name("release-1-multimodal.tar.xz")
DATA = "--data_path pairs.jsonl --data_split 1,1,1 --data_output_path cache --max_steps 4"
SUPERVISED = f"{DATA} --per_device_train_batch_size 2 --learning_rate 1e-2 --model_name_or_path"
PPO = f"{DATA} {make_release.PPO} --max_answer_seq_len 4 --advantage grpo --samples_per_prompt 2 --enable_ema"
REWARDS = "def points(completion_ids):\n    return [sum(ids) % 101 for ids in completion_ids]\n"
STOPPED = {
    "towers": f"sft {SUPERVISED} gemma3",
    "towers_zero2": f"dpo {SUPERVISED} gemma3 --zero_stage 2",
    "towers_bf16": f"reward {SUPERVISED} qwen3_5 --dtype bf16",
    "text_class": f"sft {SUPERVISED} qwen3_5",
    "text_class_zero3": f"ppo {PPO} --actor_model_name_or_path qwen3_5 --actor_zero_stage 3 "
    "--reward_function rewards.py:points",
}


def write_model(name):
    """Smaller still, and with a tower that has fewer tensors than the text part, as in the published models."""
    model = architectures.make_model(name)
    model.config.text_config.update({"hidden_size": 8, "intermediate_size": 8})
    model.config.vision_config.update({"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8})
    type(model)(model.config).save_pretrained(name)
    architectures.make_tokenizer().save_pretrained(name)


def write_runs():
    commands = {f"stopped/{name}": f"{command} --output_dir stopped/{name}" for name, command in STOPPED.items()}
    for name, command in STOPPED.items():
        make_release.run_and_stop(commands[f"stopped/{name}"], 2, None)
        make_release.run(f"{command} --output_dir expected/{name}")
    for path in list(Path("expected").rglob("*")):
        if path.is_file() and path.name != "metrics.jsonl" and path.parent.name != "text_class":
            path.unlink()
    Path("commands.json").write_text(json.dumps(commands, indent=2))
    shutil.rmtree("cache")


if __name__ == "__main__":
    make_release.ROOT.mkdir()
    try:
        os.chdir(make_release.ROOT)
        tiny.write_rows(Path("pairs.jsonl"), tiny.pairs(60))
        Path("rewards.py").write_text(REWARDS)
        write_model("gemma3")
        write_model("qwen3_5")
        write_runs()
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            archive.add(make_release.ROOT, ".", filter=make_release.without_owner)
    finally:
        shutil.rmtree(make_release.ROOT)
