#!/bin/bash
# A SLURM job that restarts after time limits, pre-emption and failures, until the run is finished.
# `megabpdec slurm` generates the part above the line of dashes. To submit this script by hand:
#   sbatch sbatch.sh runs/wiki bpdec-base data.train=data/wiki
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --mem=128G
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -e

run=${1:?give the run folder, then a config and its overrides}
max_restarts=3
node_disk=/tmp
program=(megabpdec)
train=("${program[@]}" train "${2:?give a config}" checkpoint.minutes=30 "${@:3}" "run.dir=$run")

# ----------------------------------------------------------------------------------------------------
set +e -u

say() { echo "$(date '+%F %T') job $SLURM_JOB_ID: $*" >&2; }
# Some sites make srun kill all tasks when one fails, before the other ranks can report which one it was.
srun_command=(srun --export=ALL --kill-on-bad-exit=0 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}")
on_each_node() { "${srun_command[@]}" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 "$@"; }
status() { sed -n "s/.*\"$1\": *\"\{0,1\}\([a-z_0-9]*\).*/\1/p" "$run/status.json" 2>/dev/null; }
saved_step() { echo $(($(status step) + 0)); }

# A chain is a job array whose jobs run one at a time. An attempt is one start of a job, or of a chain's next job.
# The file `failures` has a line for each failed attempt: the step that was saved at the time.
chain=${SLURM_ARRAY_JOB_ID:-}
this_job=${chain:-$SLURM_JOB_ID}${chain:+_$SLURM_ARRAY_TASK_ID}
failures=$run/.failures-${chain:-$SLURM_JOB_ID}

end() {
    say "$2"
    [[ -z $chain ]] || scancel --state=PENDING "$chain"
    exit "$1"
}

give_up_if_stuck() {
    local count
    count=$(grep -csx "$(saved_step)" "$failures")
    ((${count:-0} <= max_restarts)) || end 1 "Giving up: $count attempts got no further than step $(saved_step)."
}

# Checks a node's local disk, the run folder, the installation and the GPUs. Prints the node's name if all is well.
# shellcheck disable=SC2016
check_node='
    if output=$(exec 2>&1; mkdir -p --mode=700 -- "$1" && ls -d -- "$2" >/dev/null && shift 2 && "$@" doctor --node)
    then echo "$SLURMD_NODENAME"
    else printf "%s failed its health check:\n%s\n" "$SLURMD_NODENAME" "$output" >&2
    fi'

# A failed attempt is blamed on the nodes that failed the check, or on the node that the ranks write to this file.
export MEGABPDEC_FAILED_NODES=$run/.failed-nodes-$SLURM_JOB_ID
nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
without() { grep -vxF -e "$1"; }
job_nodes() { scontrol show hostnames "$(squeue --noheader --jobs="$this_job" --format="$1" | without '(null)')," ; }

# Sets `excluded` to the nodes that the next attempt should avoid, unless too few would be left to run the job.
choose_nodes_to_avoid() {
    local gpu_type avoid spare
    failed_nodes=$(without "$(job_nodes %n)" <<<"$failed_nodes") || return # keep nodes that the user asked for
    avoid=$( (job_nodes %x && echo "$failed_nodes") | without '' | sort -u)
    gpu_type=$(sinfo --noheader --Node --nodes="${failed_nodes%%$'\n'*}" --format=%G | head -1)
    spare=$(sinfo --noheader --Node --partition="$SLURM_JOB_PARTITION" --format='%N %G' |
        awk -v gpu_type="$gpu_type" '$2 == gpu_type { print $1 }' | sort -u | without "$avoid" | wc -l)
    if ((spare >= SLURM_JOB_NUM_NODES)); then
        excluded=${avoid//$'\n'/,}
        say "The next attempt avoids $excluded."
    else
        say "The partition has too few nodes to do without ${failed_nodes//$'\n'/,}."
    fi
}

# SLURM lets the excluded nodes be changed only while a job is pending.
exclude_from() {
    [[ -z $excluded ]] || scontrol update JobId="$1" ExcNodeList="$excluded" || say "Couldn't exclude $excluded."
}

# Before the time limit, SLURM sends this shell SIGUSR1. Forward it through srun, so that the ranks save and exit.
srun_pid='' warned='' terminated=''
trap 'warned=yes; [[ -z $srun_pid ]] || kill -USR1 "$srun_pid"' USR1
trap 'terminated=yes' TERM # the ranks get SIGTERM directly; stay alive while they save

give_up_if_stuck

# Compiled kernels go on each node's local disk: a home folder can be read-only, and locks on a shared disk can hang.
cache=$node_disk/megabpdec-$SLURM_JOB_ID-$RANDOM$RANDOM
export TRITON_CACHE_DIR=$cache/triton TORCHINDUCTOR_CACHE_DIR=$cache/inductor
export TORCH_EXTENSIONS_DIR=$cache/extensions CUDA_CACHE_PATH=$cache/cuda

# The rendezvous is on this node, at a free port derived from the job ID.
export MASTER_PORT=$((20000 + SLURM_JOB_ID % 12000))
while grep -qs ":$(printf %04X "$MASTER_PORT") " /proc/net/tcp /proc/net/tcp6; do
    MASTER_PORT=$((20000 + (MASTER_PORT + 1009) % 12000))
done

first_step=$(saved_step)
say "Starting from step $first_step on $SLURM_JOB_NODELIST."
mkdir -p -- "$run" && rm -f -- "$MEGABPDEC_FAILED_NODES"
passed=$(on_each_node --time=10 sh -c "$check_node" sh "$cache" "$run" "${program[@]}") # a broken GPU can hang
code=0 excluded=''
if failed_nodes=$(without "$passed" <<<"$nodes"); then
    code=1
elif [[ -z $warned$terminated ]]; then
    # When a rank dies, the others report it and exit. After 60 seconds, srun kills any that remain.
    "${srun_command[@]}" --wait=60 "${train[@]}" &
    srun_pid=$!
    while kill -0 "$srun_pid" 2>/dev/null; do wait "$srun_pid"; done # a signal interrupts `wait`
    wait "$srun_pid"
    code=$? srun_pid=''
    failed_nodes=$(grep -sxF -e "$nodes" -- "$MEGABPDEC_FAILED_NODES" | sort -u)
    rm -f -- "$MEGABPDEC_FAILED_NODES"
fi
[[ -n $terminated ]] || on_each_node rm -rf -- "$cache"

if ((code == 0)) && [[ $(status state) == finished || $(status reason) == stop_step ]]; then
    end 0 "Done, at step $(saved_step)."
fi
# Requeueing a job that was cancelled would bring it back.
job=$(squeue --noheader --jobs="$this_job" --format='%T %r')
if [[ $job != *TimeLimit && (-n $terminated || ${job:-RUNNING} != RUNNING*) ]]; then
    say "SLURM has cancelled or requeued this job, at step $(saved_step)."
    exit "$code"
fi

if ((code != 0 || $(saved_step) == first_step)); then
    say "This attempt failed: its exit code is $code, and the run is at step $(saved_step)."
    saved_step >>"$failures" || end 1 "Can't write to the run folder."
    give_up_if_stuck
    [[ -z $failed_nodes || -n $terminated ]] || choose_nodes_to_avoid
fi
if [[ -z $chain ]]; then
    say "Requeueing, at step $(saved_step)."
    trap '' TERM # requeueing sends SIGTERM to this shell and its commands
    scontrol requeue "$SLURM_JOB_ID" || end 1 "Couldn't requeue. If this site forbids that, use megabpdec slurm --chain."
    exclude_from "$SLURM_JOB_ID"
elif waiting=$(squeue --noheader --array --states=PENDING --jobs="$chain" --format=%K); then
    [[ -n $waiting ]] || end 1 "The chain has no jobs left, at step $(saved_step). Submit it again to continue."
    exclude_from "${chain}_[${waiting//$'\n'/,}]"
fi
exit "$code"
