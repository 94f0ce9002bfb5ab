#!/bin/sh
# Train with Open MPI or MPICH, a rank for each GPU. mpi4py must use the library that this mpirun came with.
# For several machines, name them in HOSTFILE, in your MPI's format. run.dir must be on a disk that they share.
#   RANKS=16 HOSTFILE=hosts sh mpirun.sh bpdec-base data.train=data/wiki run.dir=runs/wiki
set -eu
# Open MPI would otherwise confine a rank to one core. The full path is for machines with another PATH.
exec mpirun -n "${RANKS:?set RANKS to the number of GPUs on all machines}" --bind-to none \
    ${HOSTFILE:+-hostfile "$HOSTFILE"} "$(command -v megabpdec || echo megabpdec)" train "$@"
