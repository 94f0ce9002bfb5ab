#!/bin/sh
# Train with Open MPI or MPICH, with one rank per GPU. mpi4py must be built for the same MPI library as mpirun.
# For several nodes, list them in HOSTFILE, in your MPI's format. run.dir must be on a shared disk.
#   RANKS=16 HOSTFILE=hosts sh mpirun.sh bpdec-base data.train=data/wiki run.dir=runs/wiki
set -eu
set -- "$(command -v megabpdec || echo megabpdec)" train "$@" # the full path, since other nodes may have a different PATH

# Forward the environment to the ranks, except for variables that describe this node or this login.
# MPICH forwards it by default. Open MPI needs `-x NAME` for each variable.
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

# Open MPI would otherwise bind each rank to a single core.
exec mpirun -n "${RANKS:?set RANKS to the number of GPUs on all nodes}" --bind-to none \
    ${HOSTFILE:+-hostfile "$HOSTFILE"} "$@"
