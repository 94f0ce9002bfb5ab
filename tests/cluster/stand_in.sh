#!/bin/bash
# Takes the place of `megabpdec train`, where only the job around it is tested.
# Start N follows line N of the file `plan`: a saved step, a state, a reason and an exit code, then perhaps `waits`,
# or `blames` for a rank that names its node as the watchdog does. A node that is listed in `broken` fails its check.
notes=$1
shift
if [[ ${*: -2} == 'doctor --node' ]]; then
    grep -qsx "$SLURMD_NODENAME" "$notes/broken" || exit 0
    echo "a GPU is missing"
    exit 1
fi
run=${*: -1}
run=${run#run.dir=}
echo >>"$notes/starts-$SLURM_PROCID"
start=$(wc -l <"$notes/starts-$SLURM_PROCID")
read -r step state reason code waits < <(sed -n "${start}p" "$notes/plan")

printf '%s\0' "$@" >"$notes/arguments"
env -0 >"$notes/environment-$SLURM_PROCID"
mkdir "$TRITON_CACHE_DIR-$SLURM_PROCID" && ls "${TRITON_CACHE_DIR%/*}" >"$notes/cache-$SLURM_PROCID"

[[ $waits != blames ]] || { waits= && echo "$SLURMD_NODENAME" >>"$MEGABPDEC_FAILED_NODES"; }
trap 'waits=; echo "task $SLURM_PROCID got USR1"' USR1
trap 'waits=; echo "task $SLURM_PROCID got TERM"; sleep 1' TERM
echo "task $SLURM_PROCID began start $start on $SLURMD_NODENAME"
while [[ -n $waits ]]; do sleep 0.2; done

((SLURM_PROCID == 0)) || exit 0
mkdir -p "$run"
printf '{"version": 1, "state": "%s", "step": %s, "reason": %s}\n' "$state" "$step" "$reason" >"$run/status.json"
exit "$code"
