#!/bin/bash
# Runs a command on all ranks of a SLURM job, and goes on from its checkpoint after pre-emption or the time limit:
#   sbatch launch/job.sbatch sft --data_path pairs.jsonl --zero_stage 3
# sbatch's own flags, given before the script, overrule these. Give a node one task for each GPU.
#SBATCH --job-name=d3rlhf
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# The ranks get so many seconds before the time limit to finish their step and save.
#SBATCH --signal=TERM@600

# scancel signals this shell too, and so does a pre-emption, after which SLURM requeues the job itself.
trap 'ended_by_slurm=yes' TERM

log=$(mktemp) || exit
trap 'rm -f "$log"' EXIT

# --wait ends a rank that cannot end itself. tee must outlast a signal, or srun would lose its output and end.
srun --wait=120 d3rlhf "$@" --resume 2>&1 | (trap '' TERM && exec tee "$log")
status=${PIPESTATUS[0]}

if [ "$status" -eq 143 ] && [ -z "$ended_by_slurm" ]; then # the ranks alone had SIGTERM
    if grep -qE 'Stopped by SIGTERM, and saved |  saved to ' "$log"; then
        scontrol requeue "$SLURM_JOB_ID"
    else # it would start again for ever
        echo "The job is not requeued, as it has saved nothing in its time. Give it a longer --time." >&2
    fi
fi
exit "$status"
