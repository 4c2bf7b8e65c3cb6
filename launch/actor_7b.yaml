# A 7B actor on 8 GPUs of 80 GB, all weights trained. It has not been run.
# Estimated GB per GPU, with 512 tokens in every row: sft 30, reward 25, ppo 58
#
#   deepspeed --module training train --config launch/actor_7b.yaml --data_path pairs.jsonl
model_name_or_path: Qwen/Qwen2.5-7B
output_dir: output/7b
dtype: bf16
zero_stage: 3
gradient_checkpointing: true
per_device_train_batch_size: 8
per_device_generation_batch_size: 32
sft_learning_rate: 1e-5
num_warmup_steps: 10
save_steps: 100
