# A 1B actor on 1 GPU of 80 GB, all weights trained. It has not been run.
# Estimated GB per GPU, with 512 tokens in every row: sft 28, reward 27, ppo 55
#
#   deepspeed --module training train --config launch/actor_1b.yaml --data_path pairs.jsonl
model_name_or_path: meta-llama/Llama-3.2-1B
output_dir: output/1b
dtype: bf16
gradient_checkpointing: true
per_device_train_batch_size: 16
gradient_accumulation_steps: 2
per_device_generation_batch_size: 64
sft_learning_rate: 2e-5
save_steps: 200
