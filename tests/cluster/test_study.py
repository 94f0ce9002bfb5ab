"""A study on the real SLURM."""

import subprocess

import pytest

from tests.cluster.cluster import PATH, Job
from tests.jobs import command
from tests.study.studies import ARMS, write_study

# Training under SLURM has its own test, so here that job copies a finished run. Scoring is real, on the CPU.
STAND_IN = """
[[ $5 != doctor ]] || exit 0
[[ $5 == train ]] || CUDA_VISIBLE_DEVICES= exec "${@:2}"
run=${*: -1}
sleep 2 && cp -r "$1/." "${run#run.dir=}"
"""


@pytest.mark.slow
def test_a_run_is_queued_once_then_trained_scored_and_tabulated(cluster, shellcheck, manual, trainings, tmp_path):
    trained, wrapper = trainings.run("train.steps=6").folder, tmp_path / "wrapper.sh"
    wrapper.write_text(STAND_IN)
    slurm = {"gpus_per_node": 1, "time": "10:00", "node_disk": str(cluster.disk), "sbatch": "--hold"}
    slurm["wrapper"] = f"bash {wrapper} {trained}"
    file = write_study(tmp_path, manual / "all", arms={"bpdec": ARMS["bpdec"]}, seeds=[1], slurm=slurm)
    output, squeue = tmp_path / 'Ann\'s "first" $study', cluster.folder / "bin/squeue"
    squeue.write_text((cluster.folder / "bin/sbatch").read_text().replace(' sbatch "$@"', ' squeue "$@"'))
    squeue.chmod(0o755)

    def ablate():
        line = ["ablate", file, "--data", tmp_path, "--output", output, "--slurm", "--json"]
        return command(*line, environment={"PATH": f"{squeue.parent}:{PATH}"}).json()

    name = "bpdec-6-steps/seed-1"
    train, score = ablate()["jobs"][name]
    assert sorted(ablate()["jobs"][name]) == sorted([train, score])
    assert Job(cluster, score, output).show("Dependency") == [f"afterany:{train}(unfulfilled)"]
    subprocess.run([shellcheck, *(output / name).glob("*.sbatch")], check=True)
    cluster.run("scontrol", "release", f"{score},{train}").check()
    job = Job(cluster, score, output / name / "slurm.log")
    assert job.finish(400) == ["COMPLETED"], job.log

    results = ablate()
    assert (results["finished"], results["jobs"]) == (1, {})
