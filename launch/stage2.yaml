# Defaults of stage2.sh. Keys are the flags of `d3rlhf reward --help`; flags on the command line win.
# The data and its split are those of the run that made the model.
model_name_or_path: output/sft
output_dir: output/reward
zero_stage: 0
data_order: d3  # puts off the pairs that look mislabelled, and lists them in suspect_rows.jsonl
