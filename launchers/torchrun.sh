#!/bin/sh
# Train with torchrun. For several machines, run this on each, with NODES, its own NODE_RANK
# (from 0), and the first machine's name in HOST. run.dir must be on a disk that they share.
#   RANKS=8 sh torchrun.sh bpdec-base data.train=data/wiki run.dir=runs/wiki
set -eu
exec torchrun --nproc-per-node "${RANKS:?set RANKS to the number of GPUs on this machine}" \
    --nnodes "${NODES:-1}" --node-rank "${NODE_RANK:-0}" \
    --master-addr "${HOST:-127.0.0.1}" --master-port "${PORT:-29500}" \
    --module megabpdec train "$@"
