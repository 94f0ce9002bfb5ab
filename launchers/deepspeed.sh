#!/bin/sh
# Train with DeepSpeed's launcher: one rank per GPU, or RANKS processes on a CPU.
#   RANKS=8 sh deepspeed.sh bpdec-base data.train=data/wiki run.dir=runs/wiki
# For several nodes, leave RANKS unset, and set HOSTFILE to a file with lines such as `node1 slots=8`.
# That needs pdsh and ssh without a password. The working folder and run.dir must be on a shared disk.
set -eu
refuse() { echo "error: $1" >&2 && exit 1; }

if [ -n "${CUDA_VISIBLE_DEVICES+set}" ]; then
    # DeepSpeed can't parse UUIDs in this variable, and overwrites it with 0,1,... So pass it to the ranks with `env`.
    gpus=$CUDA_VISIBLE_DEVICES
    unset CUDA_VISIBLE_DEVICES
    export MEGABPDEC_CHOSEN_GPUS="$gpus" # marks the choice as the user's, so that no rank falls back to the CPU
    set -- --no_python --no_local_rank env "CUDA_VISIBLE_DEVICES=$gpus" "$(command -v megabpdec || echo megabpdec)" train "$@"
else
    gpus=
    set -- --module megabpdec train "$@"
fi

if [ -z "${HOSTFILE:-}" ]; then
    if [ -n "$gpus" ] && [ "$gpus" != -1 ]; then
        chosen=$(echo "$gpus" | awk -F, '{ print NF }')
        [ "${RANKS:=$chosen}" = "$chosen" ] || refuse "CUDA_VISIBLE_DEVICES names $chosen GPUs. Unset RANKS, or set it to $chosen."
    fi
    exec deepspeed --num_gpus "${RANKS:?set RANKS to the number of GPUs}" --master_port "${PORT:-29500}" "$@"
fi

[ -f "$HOSTFILE" ] || refuse "HOSTFILE is not a file." # DeepSpeed would silently train on this node alone
# DeepSpeed passes the working folder and the arguments to the other nodes' shells without proper quoting.
case $PWD in *[![:alnum:]_=.,/:+@-]*) refuse "With a HOSTFILE, start from a folder whose path has no spaces or special characters." ;; esac
case $* in *[![:alnum:]_=.,/:+@\ -]*) refuse "With a HOSTFILE, put settings that contain special characters in a config file." ;; esac

# Forward the environment to the ranks as srun does, except for variables that describe this node or this login.
# It goes through a private file, which is removed when the launcher ends. DeepSpeed itself would forward only a few
# variables, misquoted and on a command line that any user can read, so those few are unset below.
variables=$(mktemp "$PWD/.deepspeed-variables.XXXXXX")
(trap '' HUP INT TERM && while kill -0 $$ && sleep 1; do :; done; rm -f "$variables") >/dev/null 2>&1 &
awk -v quote="'" 'BEGIN {
    for (name in ENVIRON) {
        if (name !~ /^[A-Za-z_][A-Za-z0-9_]*$/ || name ~ /^(SSH|XDG|DBUS|SLURMD?|OMPI|PMIX?)_|^BASH/) continue
        if (name ~ /^(_|HOME|HOST|HOSTNAME|USER|LOGNAME|E?UID|SHELL|SHELLOPTS|SHLVL|(OLD)?PWD|TMPDIR|TERM|DISPLAY)$/) continue
        value = ENVIRON[name]
        gsub(quote, quote "\"" quote "\"" quote, value)
        print "export " name "=" quote value quote
    }
}' >"$variables"
forwarded_by_deepspeed=$(awk 'BEGIN { for (name in ENVIRON) if (name ~ /^(MLFLOW|NCCL|UCX|MV2)[A-Za-z0-9_]*$/) print name }')
for name in $forwarded_by_deepspeed; do unset "$name"; done

# ssh would wait for hours on an unreachable node.
export PDSH_SSH_ARGS_APPEND="${PDSH_SSH_ARGS_APPEND:-} -o ServerAliveInterval=10"
# Without --force_multi, a hostfile with one line would start its ranks on this node.
exec deepspeed --hostfile "$HOSTFILE" --force_multi --venv_script "$variables" --master_port "${PORT:-29500}" "$@"
