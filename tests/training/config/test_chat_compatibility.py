"""DeepSpeed-Chat's flags, config files and saved reward models."""

import json
import re
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from runs import assert_identical, flags, metrics, steps, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from troubles import start

import training
from data_utils.errors import DataError
from data_utils.phases.text_blocks import TextBlocks
from data_utils.sources.base import SourceOptions
from data_utils.sources.lookup import find_source
from data_utils.tokenization.chat_format import ChatFormat
from training.cli import main
from training.errors import Interrupted, UserError

EVERY_STAGE = """--data_path a b --data_split 2,4,4 --data_output_path c --num_train_epochs 2 --lr_scheduler_type cosine
    --gradient_accumulation_steps 2 --num_warmup_steps 1 --output_dir o --seed 1 --local_rank 0 --offload --dtype bf16
    --only_optimize_lora --compute_fp32_loss --enable_tensorboard --tensorboard_path t --add_eot_token --deepspeed"""
SUPERVISED = """--model_name_or_path m --per_device_train_batch_size 4 --per_device_eval_batch_size 4 --max_seq_len 64
    --learning_rate 1e-4 --weight_decay 0.1 --gradient_checkpointing --dropout 0.0 --zero_stage 3 --lora_dim 128
    --lora_module_name decoder.layers. --lora_learning_rate 1e-3"""
PPO = """--unsupervised_dataset_name wikitext --unsupervised_dataset_config_name wikitext-2-raw-v1 --unsup_coef 10
    --num_padding_at_beginning 1 --per_device_generation_batch_size 4 --per_device_training_batch_size 4
    --generation_batches 1 --ppo_epochs 1 --max_prompt_seq_len 64 --max_answer_seq_len 64 --preprocessing_num_workers 2
    --enable_hybrid_engine --unpin_actor_parameters --release_inference_cache --inference_tp_size 1
    --tp_gather_partition_size 4 --offload_reward_model --enable_ema --align_overflow --print_answers
    --print_answers_interval 2 --enable_test_mode --test_stop_step 5"""
PER_MODEL = """--{0}_model_name_or_path m --{0}_learning_rate 1e-5 --{0}_weight_decay 0.1 --{0}_zero_stage 3
    --{0}_gradient_checkpointing --{0}_dropout 0.0 --{0}_lora_dim 8 --{0}_lora_module_name layers.
    --{0}_lora_learning_rate 1e-3"""


@pytest.fixture
def parsed(monkeypatch):
    def parse(command, line):
        configs = []
        monkeypatch.setattr(training, f"run_{command}", configs.append, raising=False)
        assert main([command, *line.split()]) == 0
        return configs[0]

    return parse


def test_every_flag_of_the_three_stages_is_taken(parsed, capsys):
    sft = parsed("sft", f"{EVERY_STAGE} {SUPERVISED} --sft_only_data_path s --eot_token <e> --print_loss")
    reward = parsed(
        "reward", f"{EVERY_STAGE} {SUPERVISED} --num_padding_at_beginning 1 --eval_interval 5 --eval_iters 3"
    )
    ppo = parsed("ppo", " ".join([EVERY_STAGE, PPO, PER_MODEL.format("actor"), PER_MODEL.format("critic")]))
    assert (sft.lora_dim, reward.max_eval_rows, ppo.max_steps, ppo.critic_lora_dim) == (128, 12, 5, 8)
    assert set(re.findall(r"--(\w+) is not needed: ", capsys.readouterr().out)) == {
        "deepspeed", "compute_fp32_loss", "add_eot_token", "eot_token", "num_padding_at_beginning",
        "preprocessing_num_workers", "align_overflow", "tp_gather_partition_size",
    }  # fmt: skip


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ppo --inference_tp_size 2", "--inference_tp_size must be 1"),
        ("ppo --enable_mixed_precision_lora", "is not offered"),
        ("ppo --test_stop_step 3", "no effect without --enable_test_mode"),
        ("ppo --release_inference_cache", "no effect without --enable_hybrid_engine"),
        ("ppo --unpin_actor_parameters", "no effect without --actor_zero_stage 3"),
        ("ppo --unsup_coef 1", "no effect without --unsupervised_dataset_name"),
        ("ppo --only_optimize_lora", "no effect without --actor_lora_dim or --critic_lora_dim"),
        ("ppo --actor_lora_dim 2 --only_optimize_lora --offload_reference_model", "its own reference"),
        ("sft --offload", "no effect without --zero_stage 1, 2 or 3"),
        ("train --offload", "no effect without --zero_stage 1, 2 or 3"),
        ("sft --lora_module_name h.", "no effect without --lora_dim"),
        ("sft --lora_dim 2 --save_adapter_only", "would lose the other weights"),
        ("sft --tensor_parallel_size 2 --lora_dim 2", "does not split LoRA layers"),
        ("sft --tensor_parallel_size 2 --zero_stage 3", "both split the weights"),
        ("sft --tensorboard_path t", "no effect without --enable_tensorboard"),
    ],
)
def test_a_flag_that_cannot_work_is_refused_with_the_reason(line, message, capsys):
    assert main(line.split()) == 2
    assert message in capsys.readouterr().err


def test_train_gives_each_stage_the_flags_that_it_can_use():
    given = {"actor_zero_stage": 2, "offload": True, "lora_dim": 4, "critic_lora_dim": 0, "lora_module_name": "h."}
    sft, _, ppo = training.config.commands.stage_configs(training.TrainConfig(**given, gradient_checkpointing=True))
    assert (sft.offload, ppo.offload, ppo.critic_gradient_checkpointing) == (False, True, True)
    assert (sft.lora_dim, ppo.actor_lora_dim, ppo.actor_lora_module_name, ppo.critic_lora_dim) == (4, 4, "h.", 0)


@pytest.fixture
def sft_with(model_folder, data_file):
    def run(content, *more):
        Path("ds.json").write_text(json.dumps(content))
        given = flags(model_name_or_path=model_folder("qwen2"), data_path=data_file, deepspeed_config="ds.json")
        return main(["sft", *given, *more])

    return run


def test_a_deepspeed_config_of_ones_own_sets_what_flags_would(sft_with, capsys):
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": "auto"}
    content = {"zero_optimization": zero, "train_batch_size": 4, "train_micro_batch_size_per_gpu": 2}
    content |= {"gradient_accumulation_steps": 2, "gradient_clipping": "auto", "bf16": {"enabled": True}}
    content |= {"fp16": {"enabled": False}, "optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}
    assert sft_with(content, "--zero_stage", "3") == 0
    assert "ZeRO-3 from ds.json, 1 cpu rank, bfloat16, optimizer offloaded" in capsys.readouterr().out
    assert len(steps("output/sft")) == 3
    assert main(["sft", "--config", "output/sft/config.yaml", "--output_dir", "again"]) == 0
    assert_identical("again", "output/sft")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            {"gradient_accumulation_steps": 4},
            '"gradient_accumulation_steps": 4, but --gradient_accumulation_steps is 2',
        ),
        ({"train_batch_size": 8}, "batch size x accumulation x ranks is 32"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "Make them agree"),
        ({"optimizer": {"type": "Lion"}}, 'sets "optimizer", which comes from the learning rate'),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 5}}}, "--lr_scheduler_type"),
        ({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}, "no effect below ZeRO-3"),
        ({"gradient_clipping": "n/a"}, '"gradient_clipping" in ds.json stands for a flag, and --max_grad_norm must be'),
        ({"zero_optimization": True}, "must be an object"),
        ({"zero_optimization": {"stage": 2, "round_robin_gradients": True}}, "does not offer"),
        ({"zero_optimization": {"stage": 2, "elastic_checkpoint": True}}, "does not offer"),
        ({"data_types": {"grad_accum_dtype": "fp32"}}, "needs ZeRO-2 or ZeRO-3"),
        ({"pipeline": {"stages": 2}}, "does not offer"),
        ([], "must hold one JSON object"),
    ],
)
def test_a_deepspeed_config_that_would_be_overridden_is_refused(content, message, sft_with, capsys):
    assert sft_with(content, "--gradient_accumulation_steps", "2") == 2
    assert message in capsys.readouterr().err


def test_a_config_that_only_ppo_or_the_dtype_contradicts_stops_train_before_its_first_stage(stage_settings):
    Path("ds.json").write_text('{"train_batch_size": 4, "bf16": {"enabled": false}}')
    settings = stage_settings("train") | {"deepspeed_config": "ds.json", "output_dir": "run"}
    for changes, message in (
        ({"per_device_training_batch_size": 2}, "ranks is 2"),
        ({"dtype": "bf16"}, 'turns "bf16" off'),
    ):
        with pytest.raises(UserError, match=message):
            start(**settings | changes)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("layout", "prefix", "zero_stage"), [("opt", "rwtransformer", 0), ("llama", "rwtranrsformer", 3)]
)
def test_its_saved_reward_model_trains_ppo_as_the_same_weights_in_our_format_do(
    layout, prefix, zero_stage, stage_settings, model_folder
):
    settings = stage_settings("ppo", layout) | {"max_steps": 2, "critic_zero_stage": zero_stage}
    start(**settings, output_dir="ours")
    ours = transformers.AutoModelForSequenceClassification.from_pretrained(settings["critic_model_name_or_path"])
    folder = Path(shutil.copytree(model_folder(layout), "chat"))  # it keeps the language model's config
    (folder / "model.safetensors").unlink()
    state = {f"{prefix}.{name}": value for name, value in ours.base_model.state_dict().items()}
    torch.save(state | {"v_head.weight": ours.score.weight.data}, folder / "pytorch_model.bin")
    settings |= {"critic_model_name_or_path": "chat", "output_dir": "theirs"}
    with pytest.raises(UserError, match="--allow_pickle"):
        start(**settings)
    start(**settings, allow_pickle=True)
    assert_identical("theirs", "ours")
    with pytest.raises(UserError, match="is a reward model"):
        start(**settings | {"actor_model_name_or_path": "chat"}, allow_pickle=True, overwrite=True)


def test_the_pretraining_loss_is_the_models_own_and_pulls_by_its_weight(stage_settings, tmp_path):
    text = " ".join(tiny.WORDS)
    (tmp_path / "one.txt").write_text(text + "\n")
    settings = stage_settings("ppo") | {"ppo_epochs": 1, "generation_batches": 1}
    start(**settings, output_dir="without")
    for weight in (0, 5):
        start(**settings, unsupervised_dataset_name="one.txt", unsup_coef=weight, output_dir=f"by{weight}")
    source = settings["actor_model_name_or_path"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ids = torch.tensor([[*tokenizer(text)["input_ids"], tokenizer.eos_token_id]])
    expected = transformers.AutoModelForCausalLM.from_pretrained(source)(ids, labels=ids).loss.item()
    idle, pulled = ([line["unsupervised_loss"] for line in steps(name)] for name in ("by0", "by5"))
    assert idle[0] == pulled[0] == pytest.approx(expected, abs=1e-5)
    assert pulled[-1] < idle[-1] - 0.2
    torch.testing.assert_close(weights("by0/actor"), weights("without/actor"), atol=0, rtol=0)


def test_text_is_cut_into_blocks_with_nothing_lost(tokenizer_of, tmp_path):
    chat_format = ChatFormat(tokenizer_of("opt"))

    def blocks(rows, skip_bad_rows=False):
        source = find_source(tiny.write_rows(tmp_path / "text.jsonl", rows), SourceOptions())
        return TextBlocks(source, chat_format, 7, tmp_path / "cache", skip_bad_rows)

    texts = [" ".join(tiny.WORDS[index % 9 :]) for index in range(1100)]
    cut = blocks([{"id": 1, "Text": text} for text in [*texts, "", None]])
    stop = chat_format.tokenizer.eos_token_id
    expected = [token for text in texts for token in (*chat_format.tokenizer(text)["input_ids"], stop)]
    assert (
        torch.cat([cut[index] for index in range(len(cut))]).tolist()
        == expected[: None if len(expected) % 7 != 1 else -1]
    )
    assert {len(cut[index]) for index in range(len(cut) - 1)} == {7}
    with pytest.raises(DataError, match='line 2: the row has no column "text"'):
        blocks([{"text": "red"}, {"title": "cat", "body": "dog"}])
    assert blocks([{"text": "red"}, {"text": 5}], skip_bad_rows=True).bad_rows == 1
    with pytest.raises(DataError, match="holds no text"):
        blocks([{"text": " "}])


def test_tensorboard_has_every_step_once_after_a_resume(stage_settings):
    settings = stage_settings("sft") | {"enable_tensorboard": True, "output_dir": "run", "save_steps": 2}
    with pytest.raises(KeyboardInterrupt) as stop:
        start(**settings, troubles={"crash": ("log", 5)})
    assert not isinstance(stop.value, Interrupted)
    start(**settings, resume=True)
    events = EventAccumulator("run/tensorboard").Reload()
    assert [(each.step, each.value) for each in events.Scalars("train/loss")] == [
        (line["step"], pytest.approx(line["loss"])) for line in steps("run")
    ]
    assert [each.step for each in events.Scalars("eval/loss")] == [0, metrics("run")[-1]["step"]]


def test_losses_and_answers_are_printed_on_request_as_harmless_text(stage_settings, tmp_path, caplog):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": f"red \x1b[2J {index}"} for index in range(8)])
    settings = stage_settings("ppo") | {"data_path": [data], "data_split": "0,0,1", "eval_fraction": 0, "max_steps": 4}
    with caplog.at_level("INFO", "training"):
        start(**settings, print_loss=True, print_answers=True, print_answers_interval=3, output_dir="run")
    text = "\n".join(caplog.messages)
    assert re.findall(r"step (\d)/4, loss", text) == ["1", "2", "3", "4"]
    assert re.findall(r"step (\d), score", text) == ["3"] * 8
    assert "\x1b" not in text
