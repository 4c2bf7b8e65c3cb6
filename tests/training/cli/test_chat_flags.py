"""DeepSpeed-Chat's flags are taken, or refused with the reason."""

import re

import pytest

import training
from training.cli import main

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
        monkeypatch.setattr("training.stages.inputs.check_run", lambda config: None)  # the paths are made up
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
