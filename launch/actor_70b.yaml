# A 70B actor on 16 GPUs of 80 GB, with LoRA. It has not been run.
# Estimated GB per GPU, with 512 tokens in every row: sft 26, reward 25, ppo 46
# Rank 0 needs 140 GB of host memory to load and to save. Every sampled token gathers all blocks, so keep the
# generation batch large.
#
#   deepspeed --hostfile hostfile --module training train --config launch/actor_70b.yaml --data_path pairs.jsonl
model_name_or_path: meta-llama/Llama-3.1-70B
output_dir: output/70b
dtype: bf16
zero_stage: 3
gradient_checkpointing: true
lora_dim: 16
only_optimize_lora: true
lora_learning_rate: 1e-4
per_device_train_batch_size: 4
per_device_generation_batch_size: 32
num_warmup_steps: 10
save_steps: 50
