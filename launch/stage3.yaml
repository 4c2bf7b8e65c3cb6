# Defaults of stage3.sh. Keys are the flags of `d3rlhf ppo --help`; flags on the command line win.
# The data and its split are those of the run that made the actor.
# The reward model is output/reward, unless a flag names another reward.
actor_model_name_or_path: output/sft
output_dir: output/ppo
actor_zero_stage: 0
critic_zero_stage: 0
