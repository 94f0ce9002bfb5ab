#!/bin/bash
# A SLURM job that goes on through time limits, pre-emption and failures until the run is finished.
# `megabpdec slurm` writes the part above the rule for you. By hand:
#   sbatch sbatch.sh runs/wiki bpdec-base data.train=data/wiki
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -e

run=${1:?give the folder of the run, then a config and its overrides}
max_restarts=3
node_disk=/tmp
train=(megabpdec train "${@:2}" "run.dir=$run")

# ----------------------------------------------------------------------------------------------------
set +e -u

say() { echo "$(date '+%F %T') job $SLURM_JOB_ID: $*" >&2; }
on_each_node() { srun --export=ALL --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 "$@"; }
status() { sed -n "s/.*\"$1\": *\"\{0,1\}\([a-z_0-9]*\).*/\1/p" "$run/status.json" 2>/dev/null; }
saved_step() { echo $(($(status step) + 0)); }

# A chain is an array whose jobs run one at a time. They share this list of the steps at which starts have failed.
chain=${SLURM_ARRAY_JOB_ID:-}
failures=$run/.failures-${chain:-$SLURM_JOB_ID}

end() {
    say "$2"
    [[ -z $chain ]] || scancel --state=PENDING "$chain"
    exit "$1"
}

give_up_if_stuck() {
    local count
    count=$(grep -csx "$(saved_step)" "$failures")
    ((${count:-0} <= max_restarts)) || end 1 "Giving up: $count starts got no further than step $(saved_step)."
}

# Before the time limit, SLURM warns this shell. srun passes that on, and the ranks save and exit.
ranks='' warned='' terminated=''
trap 'warned=yes; [[ -z $ranks ]] || kill -USR1 "$ranks"' USR1
trap 'terminated=yes' TERM # the ranks get this one themselves, and need time to save

give_up_if_stuck

# Compiled kernels go on each node's own disk: a home can be read-only, and locks on a shared disk can hang.
cache=$node_disk/megabpdec-$SLURM_JOB_ID-$RANDOM$RANDOM
export TRITON_CACHE_DIR=$cache/triton TORCHINDUCTOR_CACHE_DIR=$cache/inductor
export TORCH_EXTENSIONS_DIR=$cache/extensions CUDA_CACHE_PATH=$cache/cuda

# The ranks meet on this node, at a port that follows from the job's number and that nothing else is using.
export MASTER_PORT=$((20000 + SLURM_JOB_ID % 12000))
while grep -qs ":$(printf %04X "$MASTER_PORT") " /proc/net/tcp /proc/net/tcp6; do
    MASTER_PORT=$((20000 + (MASTER_PORT + 1009) % 12000))
done

first_step=$(saved_step)
say "Starting from step $first_step on $SLURM_JOB_NODELIST."
on_each_node mkdir -p --mode=700 -- "$cache"
code=$?
if ((code == 0)) && [[ -z $warned$terminated ]]; then
    srun --export=ALL --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "${train[@]}" &
    ranks=$!
    while kill -0 "$ranks" 2>/dev/null; do wait "$ranks"; done # each signal cuts a wait short
    wait "$ranks"
    code=$? ranks=''
fi
[[ -n $terminated ]] || on_each_node rm -rf -- "$cache"

if ((code == 0)) && [[ $(status state) == finished || $(status reason) == stop_step ]]; then
    end 0 "Done, at step $(saved_step)."
fi
# Requeueing a job that was cancelled would bring it back.
job=$(squeue --noheader --jobs="${chain:-$SLURM_JOB_ID}${chain:+_$SLURM_ARRAY_TASK_ID}" --format='%T %r')
if [[ $job != *TimeLimit && (-n $terminated || ${job:-RUNNING} != RUNNING*) ]]; then
    say "SLURM has cancelled or requeued this job, at step $(saved_step)."
    exit "$code"
fi

if ((code != 0 || $(saved_step) == first_step)); then
    say "This start failed: its exit code is $code, and the run is at step $(saved_step)."
    mkdir -p -- "$run"
    saved_step >>"$failures" || end 1 "Can't write to the run's folder."
    give_up_if_stuck
fi
if [[ -z $chain ]]; then
    say "Requeueing, at step $(saved_step)."
    scontrol requeue "$SLURM_JOB_ID" || end 1 "Couldn't requeue. If this site forbids that, use megabpdec slurm --chain."
elif waiting=$(squeue --noheader --states=PENDING --jobs="$chain") && [[ -z $waiting ]]; then
    end 1 "The chain has run out, at step $(saved_step). Submit it again to go on."
fi
exit "$code"
