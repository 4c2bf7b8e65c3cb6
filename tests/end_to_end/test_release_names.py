"""The flags and Python names that the first release's docs show are still taken."""

import inspect
import pkgutil

import pytest
import yaml
from release import FORMATS

from training.cli import main

FLAGS = {name: text.split() for name, text in yaml.safe_load((FORMATS / "release-1-flags.yaml").read_text()).items()}
CONFIGS = {
    "sft": "training:SFTConfig",
    "reward": "training:RewardConfig",
    "ppo": "training:PPOConfig",
    "dpo": "training:DPOConfig",
    "train": "training:TrainConfig",
    "dedup": "data_utils.dedup:DedupConfig",
}
# These are the command line's own, or DeepSpeed-Chat's.
NO_SETTINGS = {
    "config", "verbose", "json", "deepspeed", "compute_fp32_loss", "add_eot_token", "eot_token",
    "num_padding_at_beginning", "preprocessing_num_workers", "align_overflow", "tp_gather_partition_size",
    "inference_tp_size", "enable_mixed_precision_lora", "enable_test_mode", "test_stop_step", "eval_iters",
}  # fmt: skip
# "=" marks an argument that may be left out, and those after "*" are passed by name only.
SIGNATURES = {
    "training:run_sft": "config",
    "training:run_reward": "config",
    "training:run_ppo": "config",
    "training:run_dpo": "config",
    "training:run_pipeline": "config",
    "d3:D3Config": "* window= sketch_dim= estimator= solver= probes= gamma= seed=",
    "d3:D3Scheduler": "model loss config= * parameters= on_window= rank= world_size= merge=",
    "d3:D3Scheduler.reorder": "self batches",
    "d3:D3Scheduler.solve": "self batches",
    "d3:D3Scheduler.state_dict": "self",
    "d3:D3Scheduler.load_state_dict": "self state",
    "d3:violation_cost": "advantage order",
    "d3:row_sum_order": "advantage",
    "d3:greedy_insertion_order": "advantage",
    "d3:random_swap_order": "advantage swaps= seed=",
    "data_utils.dedup:deduplicate": "config",
    "data_utils:create_prompt_dataset": (
        "local_rank data_path data_split output_path train_phase seed tokenizer max_seq_len end_of_conversation_token= "
        "sft_only_data_path= reload= * eval_fraction= prompt_format= train_on= data_columns= data_weights= "
        "data_encoding= skip_bad_rows= dedup= dedup_layers= dedup_preset= dedup_encoder="
    ),
    "data_utils:PromptRawDataset": "output_path seed local_rank dataset_name",
    "data_utils:PromptRawDataset.get_train_data": "self",
    "data_utils:PromptRawDataset.get_eval_data": "self",
    "data_utils:PromptRawDataset.get_prompt": "self sample",
    "data_utils:PromptRawDataset.get_chosen": "self sample",
    "data_utils:PromptRawDataset.get_rejected": "self sample",
    "data_utils:PromptRawDataset.get_prompt_and_chosen": "self sample",
    "data_utils:PromptRawDataset.get_prompt_and_rejected": "self sample",
    "data_utils:register_dataset": "name",
    "data_utils:get_raw_dataset": "dataset_name output_path seed local_rank",
    "data_utils:DataCollatorReward": "",
    "data_utils:DataCollatorRLHF": "max_token_len inference_tp_size=",
    "data_utils:MiniDataset": "max_size small_batch_size=",
    "data_utils:MiniDataset.add": "self batch",
    "data_utils:MiniDataset.add_experience": "self experience",
    "data_utils:MiniDataset.drain": "self",
    "data_utils:MiniDataset.reshuffle": "self pieces seed",
    "data_utils:MiniDataset.free": "self",
}


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_takes_its_flags_and_their_choices(command, capsys):
    arguments = ["folder"] if command in ("report", "init") else []
    for flag, takes_value, _ in (each.partition("=") for each in FLAGS[command]):
        arguments += [flag, "1"] if takes_value else [flag]
    # The first unknown flag is the one that is named, and nothing runs.
    assert main([command, *arguments, "--unheard_of"]) == 2
    assert "has no flag --unheard_of." in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main([command, "--help"])
    words = capsys.readouterr().out.split()
    for flag, _, choices in (each.partition("=") for each in FLAGS[command] if "|" in each):
        assert set(choices.split("|")) <= set(words[words.index(flag) + 1].split("|"))


@pytest.mark.parametrize("command", CONFIGS)
def test_a_config_takes_its_commands_flags_as_keywords(command):
    names = {flag[2:].partition("=")[0] for flag in FLAGS[command]} - NO_SETTINGS
    names |= {"inputs"} if command == "dedup" else set()
    inspect.signature(pkgutil.resolve_name(CONFIGS[command])).bind(**dict.fromkeys(names))


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_python_name_takes_its_arguments_by_place_and_by_name(name):
    signature = inspect.signature(pkgutil.resolve_name(name))
    by_place, _, by_name = (part.replace("=", "").split() for part in SIGNATURES[name].partition("*"))
    named = {each: each for each in by_name}
    assert signature.bind(*by_place, **named).arguments == {each: each for each in by_place} | named
    signature.bind(**dict.fromkeys(by_place), **named)
    signature.bind(*(each for each in SIGNATURES[name].split() if each.isidentifier()))


def test_create_prompt_dataset_has_its_short_form(data_file, tokenizer_of):
    raw_dataset = pkgutil.resolve_name("data_utils:get_raw_dataset")(data_file, "cache", 1, -1)
    create = pkgutil.resolve_name("data_utils:create_prompt_dataset")
    train, held_out = create(raw_dataset=raw_dataset, phase=1, tokenizer=tokenizer_of("gpt2"), max_seq_len=64)
    assert (len(train), len(held_out)) == (54, 6)
