# Defaults of stage1.sh. Keys are the flags of `d3rlhf sft --help`; flags on the command line win.
# Without data_path it trains the built-in synthetic example.
#
# data_path: [pairs.jsonl]
# data_split: 2,4,4
# model_name_or_path: HuggingFaceTB/SmolLM2-135M
# d3_target: wanted.jsonl
# per_device_train_batch_size: 16
output_dir: output/sft
zero_stage: 0
