"""Writes release-1.tar.xz: tiny samples of all that the first release stores, and what its unbroken runs logged.

Run it with the Python of an environment in which commit 898e670 is installed. Later code must not make the archive.
"""

import json
import os
import random
import shlex
import shutil
import signal
import tarfile
from pathlib import Path
from unittest import mock

ROOT = Path("/tmp/d3rlhf-release")  # runs store their full paths
ARCHIVE = Path(__file__).resolve().with_name("release-1.tar.xz")

os.environ |= {"HF_HUB_OFFLINE": "1", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}

import torch  # noqa: E402
import transformers  # noqa: E402
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers  # noqa: E402
from torch.utils.cpp_extension import get_default_build_root  # noqa: E402

from training.checkpoint.checkpointer import Checkpointer  # noqa: E402
from training.cli import main  # noqa: E402

WORDS = "red blue green cat dog bird tree river stone cloud good bad quick slow bright dark".split()  # noqa: SIM905
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
REWARDS = """\
def points(completions):
    return [sum(map(ord, text)) % 101 for text in completions]
"""

# No run sets --data_split, a length limit or --cliprange_reward: the release's defaults are part of what is pinned.
SUPERVISED = "--per_device_train_batch_size 4 --learning_rate 1e-3"
PPO = "--per_device_generation_batch_size 4 --per_device_training_batch_size 2 --actor_learning_rate 1e-3"
CRITIC = "--critic_learning_rate 1e-3"
BASE, PAIRS = "--model_name_or_path base", "--data_path pairs.jsonl"
BY_FUNCTION = f"ppo --actor_model_name_or_path base {PAIRS} --reward_function rewards.py:points {PPO}"
TRAIN = f"train {BASE} {PAIRS} {SUPERVISED} {PPO} {CRITIC} --ppo_max_steps 3 --eval_interval 2"
FINISHED = {
    "train": TRAIN,
    "lora": f"sft {BASE} {PAIRS} {SUPERVISED} --lora_dim 2 --only_optimize_lora --lora_learning_rate 1e-2",
    "function": f"{BY_FUNCTION} {CRITIC} --max_steps 2 --eval_interval 1",
}
# Each command, and the step and the update of the next step after which it gets SIGTERM.
STOPPED = {
    "sft": (f"sft {BASE} {PAIRS} {SUPERVISED}", 2, None),
    "sft_without_rejected": (f"sft {BASE} --data_path answers.jsonl {SUPERVISED}", 2, None),
    "sft_d3_zero_dedup": (
        f"sft {BASE} {PAIRS} {SUPERVISED} --data_order d3 --d3_window 4 --d3_sketch_dim 64 --zero_stage 2 --dedup",
        2,
        None,
    ),
    "reward": (f"reward --model_name_or_path finished/train/sft {SUPERVISED}", 3, None),
    "dpo": (f"dpo {BASE} {PAIRS} {SUPERVISED}", 3, None),
    "ppo": (
        "ppo --actor_model_name_or_path finished/train/sft --critic_model_name_or_path finished/train/reward "
        f"{PPO} {CRITIC} --max_steps 4 --eval_interval 1",
        2,
        None,
    ),
    "ppo_inside_a_step": (f"{BY_FUNCTION} {CRITIC} --max_steps 4 --eval_interval 1 --ppo_epochs 2 --enable_ema", 2, 1),
    "grpo": (f"{BY_FUNCTION} --advantage grpo --max_steps 3", 1, None),
    "train": (TRAIN, 2, None),
}
OTHERS = (
    "dedup texts.jsonl --output deduplicated.jsonl --removed removed.jsonl --index index",
    "score probe.jsonl --reward_model_name_or_path finished/train/reward --output expected/scores.jsonl",
)


def sentence(generator, shortest=2, longest=6):
    return " ".join(generator.choices(WORDS, k=generator.randint(shortest, longest)))


def dialogues(generator):
    """A third continue an earlier row. Some answers are beyond 512 tokens, and so their sequels' prompts beyond 256."""
    rows = []
    for number in range(120):
        earlier = generator.choice(rows) if number % 3 == 2 else {"prompt": "", "chosen": ""}
        length = (520, 560) if number % 15 == 0 else (2, 6)
        question = f"\n\nHuman: {sentence(generator)} {number}\n\nAssistant:"
        rows.append(
            {
                "prompt": earlier["prompt"] + earlier["chosen"] + question,
                "chosen": f" {sentence(generator, *length)} good",
                "rejected": f" {sentence(generator)} bad",
            }
        )
    return rows


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_data():
    generator = random.Random(0)
    rows = dialogues(generator)
    write_rows("pairs.jsonl", rows)
    write_rows("answers.jsonl", [{"prompt": row["prompt"], "chosen": row["chosen"]} for row in rows])
    write_rows("probe.jsonl", [{"prompt": sentence(generator), "chosen": sentence(generator)} for _ in range(4)])
    words = ["".join(generator.choices("abcdefghijklmnopqrstuvwxyz", k=6)) for _ in range(2000)]
    texts = [{"text": " ".join(generator.choices(words, k=80))} for _ in range(20)]
    write_rows("texts.jsonl", [*texts, *texts[:3]])
    Path("rewards.py").write_text(REWARDS)


def write_model():
    generator, end = random.Random(1), "<|endoftext|>"
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=[end, "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([f"user\nassistant\n{sentence(generator)}" for _ in range(200)], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end, pad_token=end)
    tokenizer.chat_template = CHATML
    config = transformers.Qwen2Config(
        vocab_size=len(tokenizer),
        eos_token_id=tokenizer.eos_token_id,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=2048,
        initializer_range=0.1,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # Short answers: with few draws, another CPU's rounding is unlikely to change a token.
    model.generation_config.eos_token_id = list(range(0, len(tokenizer), 10))
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")


def run(command, status=0):
    assert main(shlex.split(command)) == status, command


def run_and_stop(command, *moment):
    reached = Checkpointer.reached

    def signalling(checkpointer, step, update=None):
        if (step, update) == moment:
            signal.raise_signal(signal.SIGTERM)
        reached(checkpointer, step, update)

    with mock.patch.object(Checkpointer, "reached", signalling):
        run(command, 128 + signal.SIGTERM)


def write_runs():
    commands = {}
    for name, command in FINISHED.items():
        commands[f"finished/{name}"] = f"{command} --output_dir finished/{name}"
        run(commands[f"finished/{name}"])
    for name, (command, *moment) in STOPPED.items():
        commands[f"stopped/{name}"] = f"{command} --output_dir stopped/{name}"
        run_and_stop(commands[f"stopped/{name}"], *moment)
        run(f"{command} --output_dir expected/{name}")
    for path in list(Path("expected").rglob("*")):
        if path.is_file() and path.name not in ("metrics.jsonl", "samples.jsonl", "summary.json"):
            path.unlink()
    Path("commands.json").write_text(json.dumps(commands, indent=2))


def without_owner(member):
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return None if "__pycache__" in member.name else member


if __name__ == "__main__":
    os.environ.setdefault("TORCH_EXTENSIONS_DIR", get_default_build_root())  # before the cache home moves
    os.environ["XDG_CACHE_HOME"] = str(ROOT / "cache")
    ROOT.mkdir()
    try:
        os.chdir(ROOT)
        write_data()
        write_model()
        write_runs()
        for other in OTHERS:
            run(other)
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            archive.add(ROOT, ".", filter=without_owner)
    finally:
        shutil.rmtree(ROOT)
