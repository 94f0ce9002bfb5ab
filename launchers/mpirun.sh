#!/bin/sh
# Train with Open MPI or MPICH, a rank for each GPU. mpi4py must use the library that this mpirun came with.
# For several machines, name them in HOSTFILE, in your MPI's format. run.dir must be on a disk that they share.
#   RANKS=16 HOSTFILE=hosts sh mpirun.sh bpdec-base data.train=data/wiki run.dir=runs/wiki
set -eu
set -- "$(command -v megabpdec || echo megabpdec)" train "$@" # the full path is for machines with another PATH

# MPICH gives the ranks this shell's variables. Open MPI must be told each name, and reads the values itself.
# Those that describe this machine or this login stay here.
if mpirun --version 2>&1 | grep -Eq 'Open ?(MPI|RTE)'; then
    names=$(awk 'BEGIN {
        for (name in ENVIRON) {
            if (name !~ /^[A-Za-z_][A-Za-z0-9_]*$/ || name ~ /^(SSH|XDG|DBUS|SLURMD?|OMPI|PMIX?)_|^BASH/) continue
            if (name ~ /^(_|HOME|HOST|HOSTNAME|USER|LOGNAME|E?UID|SHELL|SHELLOPTS|SHLVL|(OLD)?PWD|TMPDIR|TERM|DISPLAY)$/) continue
            if (name !~ /^AWK(LIB)?PATH$/) print name # gawk adds these two
        }
    }')
    for name in $names; do set -- -x "$name" "$@"; done
fi

# Open MPI would otherwise confine a rank to one core.
exec mpirun -n "${RANKS:?set RANKS to the number of GPUs on all machines}" --bind-to none \
    ${HOSTFILE:+-hostfile "$HOSTFILE"} "$@"
