#!/bin/sh
# Train once in a SLURM allocation, a task for each GPU. `megabpdec slurm` writes a job that also restarts itself.
#   salloc --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 --cpus-per-task 4 \
#       sh srun.sh bpdec-base data.train=data/wiki run.dir=runs/wiki
set -eu
# Since SLURM 22.05, srun may not inherit --cpus-per-task.
exec srun --kill-on-bad-exit ${SLURM_CPUS_PER_TASK:+--cpus-per-task "$SLURM_CPUS_PER_TASK"} megabpdec train "$@"
