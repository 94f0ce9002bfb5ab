#!/bin/sh
# Train with torchrun. RANKS is the number of GPUs on this node.
#   RANKS=8 sh torchrun.sh bpdec-base data.train=data/wiki run.dir=runs/wiki
# For several nodes, run this script on each one, and also set NODES (how many), NODE_RANK (this node's, from 0)
# and HOST (the name of node 0). run.dir must be on a shared disk.
set -eu
exec torchrun --nproc-per-node "${RANKS:?set RANKS to the number of GPUs on this node}" \
    --nnodes "${NODES:-1}" --node-rank "${NODE_RANK:-0}" \
    --master-addr "${HOST:-127.0.0.1}" --master-port "${PORT:-29500}" \
    --module megabpdec train "$@"
