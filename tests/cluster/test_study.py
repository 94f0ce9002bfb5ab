"""A study, and a run's scoring job, on the real SLURM."""

import re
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


@pytest.fixture
def clients(cluster):
    """The environment in which a command outside the cluster finds its sbatch and squeue."""
    squeue = cluster.folder / "bin/squeue"
    squeue.write_text((cluster.folder / "bin/sbatch").read_text().replace(' sbatch "$@"', ' squeue "$@"'))
    squeue.chmod(0o755)
    return {"PATH": f"{squeue.parent}:{PATH}"}


@pytest.mark.slow
def test_a_run_submits_at_most_two_jobs_that_score_all_its_checkpoints(
    cluster, clients, trainings, task_files, tmp_path
):
    settings = ["checkpoint.every=2", "checkpoint.background=false", "score.tasks=mlm", f"score.data={task_files}"]
    run = trainings.run([*settings, "score.slurm={sbatch: [--hold]}"], folder=tmp_path / "run", environment=clients)
    first, *others = re.findall(r"Submitted job (\d+) to score", run.outcome.check().stderr)
    job = Job(cluster, first, run.folder / "scores/slurm.log")
    assert len(others) <= 1 and not list(run.folder.glob("scores/step-*"))
    cluster.run("scontrol", "release", first).check()
    assert job.finish(400) == ["COMPLETED"], job.log
    assert len(list(run.folder.glob("scores/step-*/mlm-*.json"))) == 5


@pytest.mark.slow
def test_a_run_is_queued_once_then_trained_scored_and_tabulated(
    cluster, clients, shellcheck, manual, trainings, tmp_path
):
    trained, wrapper = trainings.run("train.steps=6").folder, tmp_path / "wrapper.sh"
    wrapper.write_text(STAND_IN)
    slurm = {"gpus_per_node": 1, "time": "10:00", "node_disk": str(cluster.disk), "sbatch": "--hold"}
    slurm["wrapper"] = f"bash {wrapper} {trained}"
    file = write_study(tmp_path, manual / "all", arms={"bpdec": ARMS["bpdec"]}, seeds=[1], slurm=slurm)
    output = tmp_path / 'Ann\'s "first" $study'

    def ablate():
        line = ["ablate", file, "--data", tmp_path, "--output", output, "--slurm", "--json"]
        return command(*line, environment=clients).json()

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
