#!/bin/sh
# Train in a SLURM allocation, with one task per GPU and no restarts. For a job that restarts, use `megabpdec slurm`.
#   salloc --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 --cpus-per-task 4 \
#       sh srun.sh bpdec-base data.train=data/wiki run.dir=runs/wiki
set -eu
# Since SLURM 22.05, srun may not inherit --cpus-per-task.
exec srun --kill-on-bad-exit ${SLURM_CPUS_PER_TASK:+--cpus-per-task "$SLURM_CPUS_PER_TASK"} megabpdec train "$@"
