#!/bin/sh
# Train with DeepSpeed's launcher: a rank for each GPU, or RANKS processes on a CPU.
#   RANKS=8 sh deepspeed.sh bpdec-base data.train=data/wiki run.dir=runs/wiki
# For other machines, set HOSTFILE to a file of lines such as `node1 slots=8`, instead of RANKS.
# That needs pdsh, ssh without a password, and a disk that they share for this folder and run.dir.
set -eu
refuse() { echo "error: $1" >&2 && exit 1; }

if [ -n "${CUDA_VISIBLE_DEVICES+set}" ]; then
    # DeepSpeed can't read UUIDs in it, and overwrites it with 0,1,... So `env` hands it to the ranks.
    gpus=$CUDA_VISIBLE_DEVICES
    unset CUDA_VISIBLE_DEVICES
    export MEGABPDEC_CHOSEN_GPUS="$gpus" # so that they can tell it from DeepSpeed's, and never train on the CPU instead
    set -- --no_python --no_local_rank env "CUDA_VISIBLE_DEVICES=$gpus" "$(command -v megabpdec || echo megabpdec)" train "$@"
else
    gpus=
    set -- --module megabpdec train "$@"
fi

if [ -z "${HOSTFILE:-}" ]; then
    if [ -n "$gpus" ] && [ "$gpus" != -1 ]; then
        chosen=$(echo "$gpus" | awk -F, '{ print NF }')
        [ "${RANKS:=$chosen}" = "$chosen" ] || refuse "CUDA_VISIBLE_DEVICES names $chosen GPUs. Unset RANKS, or make it that."
    fi
    exec deepspeed --num_gpus "${RANKS:?set RANKS to the number of GPUs}" --master_port "${PORT:-29500}" "$@"
fi

[ -f "$HOSTFILE" ] || refuse "HOSTFILE is not a file." # DeepSpeed would go on, on this machine alone
# DeepSpeed hands these to the other machines' shells without proper quotes.
case $PWD in *[![:alnum:]_=.,/:+@-]*) refuse "With a HOSTFILE, start from a folder with a plain name." ;; esac
case $* in *[![:alnum:]_=.,/:+@\ -]*) refuse "With a HOSTFILE, put settings that hold punctuation in a config file." ;; esac

# The ranks get this shell's variables, as under srun, but for those that describe this machine or this login.
# DeepSpeed would forward only a few, misquoted and on a command line that any user can read. Only you can read this file.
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
those_few=$(awk 'BEGIN { for (name in ENVIRON) if (name ~ /^(MLFLOW|NCCL|UCX|MV2)[A-Za-z0-9_]*$/) print name }')
for name in $those_few; do unset "$name"; done

# ssh would wait for hours on a machine that can no longer be reached.
export PDSH_SSH_ARGS_APPEND="${PDSH_SSH_ARGS_APPEND:-} -o ServerAliveInterval=10"
# Without --force_multi, the ranks of a hostfile with one line would run here.
exec deepspeed --hostfile "$HOSTFILE" --force_multi --venv_script "$variables" --master_port "${PORT:-29500}" "$@"
