#!/bin/sh
# Train on one machine with DeepSpeed's launcher: a rank for each GPU, or RANKS processes on a CPU.
#   RANKS=8 sh deepspeed.sh bpdec-base data.train=data/wiki run.dir=runs/wiki
set -eu
exec deepspeed --num_gpus "${RANKS:?set RANKS to the number of GPUs}" --master_port "${PORT:-29500}" \
    --module megabpdec train "$@"
