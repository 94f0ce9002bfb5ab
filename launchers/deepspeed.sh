#!/bin/sh
# Train with DeepSpeed's launcher: a rank for each GPU, or RANKS processes on a CPU.
#   RANKS=8 sh deepspeed.sh bpdec-base data.train=data/wiki run.dir=runs/wiki
# For several machines, set HOSTFILE to a file of lines such as `node1 slots=8`, instead of RANKS.
# That needs pdsh, ssh without a password, and a disk that they share for this folder and run.dir.
set -eu
refuse() { echo "error: $1" >&2 && exit 1; }

if [ -z "${HOSTFILE:-}" ]; then
    set -- --master_port "${PORT:-29500}" --module megabpdec train "$@"
    [ -n "${CUDA_VISIBLE_DEVICES:-}" ] || exec deepspeed --num_gpus "${RANKS:?set RANKS to the number of GPUs}" "$@"
    # Given --num_gpus, DeepSpeed would ignore this choice of GPUs and take the first ones.
    chosen=$(echo "$CUDA_VISIBLE_DEVICES" | awk -F, '{ print NF }')
    [ "${RANKS:-$chosen}" = "$chosen" ] || refuse "CUDA_VISIBLE_DEVICES names $chosen GPUs. Unset RANKS, or make it that."
    exec deepspeed "$@"
fi

[ -f "$HOSTFILE" ] || refuse "HOSTFILE is not a file." # DeepSpeed would go on, on this machine alone
# DeepSpeed hands these to the other machines' shells without proper quotes.
case $PWD in *[![:alnum:]_=.,/:+@-]*) refuse "With a HOSTFILE, start from a folder with a plain name." ;; esac
case $* in *[![:alnum:]_=.,/:+@\ -]*) refuse "With a HOSTFILE, put settings that hold punctuation in a config file." ;; esac
exec deepspeed --hostfile "$HOSTFILE" --master_port "${PORT:-29500}" --module megabpdec train "$@"
