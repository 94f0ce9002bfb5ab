"""What `megabpdec slurm` writes and refuses, where that needs no SLURM."""

import os
import re
import shlex
import subprocess
from functools import partial
from pathlib import Path

import pytest

from megabpdec.config import load_config, preset_names
from megabpdec.config.loading import as_overrides
from megabpdec.errors import UserError
from megabpdec.slurm.job_script import SlurmRequest, parse_time_limit
from megabpdec.slurm.submit import submit
from tests.cluster.cluster import LAUNCHERS
from tests.jobs import command


@pytest.fixture
def slurm(trainings, tmp_path):
    def slurm(*arguments, **options):
        settings = [*trainings.settings, "run.dir=run"]
        return command("slurm", "tiny", *settings, *arguments, before=partial(os.chdir, tmp_path), **options)

    return slurm


@pytest.mark.parametrize("preset", preset_names())
def test_the_overrides_alone_give_the_config(preset):
    odd = ["data.train={'a b': 3, é: 0.5}", "data.skip=3-4,7-9", "optimizer.lr=2e-5", "run.dir=runs/default"]
    config = load_config(preset, [*odd, "objective.rate=0.15", "optimizer.final_lr=0"])
    assert load_config(os.devnull, [*as_overrides(config), "run.dir=runs/default"]) == config


@pytest.mark.parametrize(
    ("time", "minutes"),
    [("90", 90), ("2:01", 3), ("1:30:00", 90), ("2-3", 3060), ("1-0:30", 1470), ("1-1:1:0", 1501)],
)
def test_times_are_read_as_sbatch_does(time, minutes):
    assert parse_time_limit(time) == 60 * minutes


def test_the_warning_fits_in_a_short_limit():
    assert "--signal=B:USR1@60" in SlurmRequest(time="4").options(Path("run"), 1)
    assert "--signal=B:USR1@300" in SlurmRequest(time="4:00:00").options(Path("run"), 1)
    assert "--signal=B:USR1@29" in SlurmRequest(time="1", warning=29).options(Path("run"), 1)


@pytest.mark.parametrize(
    ("given", "asked"), [([], ["--mem=9G"]), (["--mem-per-gpu=5G"], ["--mem-per-gpu=5G"]), (["--mem="], [])]
)
def test_the_users_memory_replaces_ours(given, asked):
    assert [
        option for option in SlurmRequest(sbatch=given).options(Path("run"), 9) if option.startswith("--mem")
    ] == asked


def test_a_job_asks_for_the_memory_that_it_needs_and_keeps_the_users_checkpoint_interval(slurm):
    def gib(*settings):
        large = ["model.hidden=2048", "model.mlp=8192", "model.layers=20", "checkpoint.minutes=7"]  # 1B parameters
        script = slurm(*large, "--gpus-per-node", 2, *settings).check().stdout
        assert "checkpoint.minutes=7" in script and "checkpoint.minutes=30" not in script
        return int(re.search(r"#SBATCH --mem=(\d+)G", script)[1])

    plain = gib()
    assert 12 < plain < 100 and gib("parallel.offload=true") > plain + 12  # a checkpoint's copy; Adam's state too


def test_a_job_does_not_inherit_the_allocation_that_submits_it(monkeypatch, tmp_path):
    (tmp_path / "sbatch").write_text('#!/bin/sh\necho "$SLURM_CONF,$SLURM_MEM_PER_CPU,$SLURM_JOB_ID,$MINE"\n')
    (tmp_path / "sbatch").chmod(0o755)
    variables = {"SLURM_CONF": "conf", "SLURM_MEM_PER_CPU": "9", "SLURM_JOB_ID": "1", "MINE": "mine"}
    monkeypatch.setattr(os, "environ", variables | {"PATH": str(tmp_path)})
    assert submit("") == "conf,,,mine"


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"time": "2h"}, "--time can't be 2h"),
        ({"time": "0"}, "--time can't be 0"),
        ({"time": "5", "warning": 300}, "may leave no time to train"),
        ({"time": "1", "warning": 30}, "30 seconds early. Give fewer than 30"),
        ({"gpus_per_node": "h100"}, "such as h100:8"),
        ({"gpus_per_node": "4", "tasks_per_node": 1}, "Each GPU gets one task"),
        ({"sbatch": ["-q high"]}, "one long option at a time"),
        ({"sbatch": ["--array=1-3"]}, "Use --chain"),
    ],
)
def test_impossible_requests(asked, message):
    with pytest.raises(UserError, match=message):
        SlurmRequest(**asked).options(Path("run"), 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian.steps=3", "Did you mean train.steps?"),
        ("data.train=nowhere", "nowhere.idx doesn't exist"),
        ("parallel.pipeline=2 --nodes 3", "need a multiple of 2 ranks"),
        ("parallel.tensor=4 --nodes 2 --gpus-per-node h100:2", "or set parallel.tensor=2"),
        ("--name 'a\n#SBATCH --nodes=99'", "no control characters"),
        ('--wrapper "it\'s"', "no closing quotation"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(slurm, tmp_path, arguments, message):
    assert message in slurm(*shlex.split(arguments), "--output", "job.sh").error()
    assert not any(tmp_path.iterdir())


def test_settings_that_the_run_could_not_resume_with(slurm, trainings):
    assert "run.seed (was 0, now 1)" in slurm(f"run.dir={trainings.once().folder}", "run.seed=1").error()


def test_it_prints_writes_or_says_that_it_cannot_submit(slurm, tmp_path):
    printed = slurm().check().stdout
    assert f"\nrun={tmp_path}/run\n" in printed and (tmp_path / "run").is_dir()
    (tmp_path / "job.sh").write_text("mine")
    assert "this command didn't write it" in slurm("--output", "job.sh").error()
    (tmp_path / "job.sh").write_text(printed + "# from before")
    without_sbatch = {"PATH": str(tmp_path)}
    assert "sbatch was not found" in slurm("--output", "job.sh", "--submit", environment=without_sbatch).error()
    assert (tmp_path / "job.sh").read_text() == printed


@pytest.mark.parametrize("setting", ["run.dir=it's", "run.dir=$(date)", "run.dir=%h"])
def test_deepspeed_is_not_given_what_it_would_misquote(tmp_path, setting):
    (tmp_path / "hosts").touch()
    script = ["/bin/sh", LAUNCHERS / "deepspeed.sh", "tiny", setting]
    done = subprocess.run(script, cwd="/", env={"HOSTFILE": tmp_path / "hosts", "PATH": ""}, capture_output=True)
    assert done.returncode == 1 and b"in a config file" in done.stderr


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"RANKS": "2"}, "--num_gpus 2 .* --module megabpdec train tiny"),
        ({"RANKS": "2", "CUDA_VISIBLE_DEVICES": "4,5"}, "--num_gpus 2 .* env CUDA_VISIBLE_DEVICES=4,5 megabpdec"),
        ({"CUDA_VISIBLE_DEVICES": "GPU-1f,GPU-2e"}, "--num_gpus 2 .* env CUDA_VISIBLE_DEVICES=GPU-1f,GPU-2e megabpdec"),
        ({"RANKS": "3", "CUDA_VISIBLE_DEVICES": ""}, "--num_gpus 3 .* env CUDA_VISIBLE_DEVICES= megabpdec"),
        ({"RANKS": "1", "CUDA_VISIBLE_DEVICES": "4,5"}, "error: CUDA_VISIBLE_DEVICES names 2 GPUs"),
    ],
)
def test_deepspeed_keeps_the_users_choice_of_gpus(tmp_path, variables, expected):
    (tmp_path / "deepspeed").symlink_to("/bin/echo")
    environment = variables | {"PATH": f"{tmp_path}:{os.defpath}"}
    done = subprocess.run(["sh", LAUNCHERS / "deepspeed.sh", "tiny"], env=environment, capture_output=True, text=True)
    assert re.match(expected, done.stdout + done.stderr)


@pytest.mark.parametrize("script", sorted(path.name for path in LAUNCHERS.glob("*.sh")))
def test_every_launcher_passes_the_config_and_its_overrides_to_train(tmp_path, script):
    """The programs that the scripts call are replaced by one that logs its arguments, and prints a node's name."""
    for program in ("torchrun", "deepspeed", "mpirun", "srun", "scontrol", "squeue", "sinfo", "scancel"):
        (tmp_path / program).write_text(f"#!/bin/sh\nprintf '%s\\n' \"$@\" >>{tmp_path}/calls\necho n1\n")
        (tmp_path / program).chmod(0o755)
    allocation = {"SLURM_JOB_ID": "1", "SLURM_JOB_NUM_NODES": "1", "SLURM_JOB_NODELIST": "n1"}
    environment = allocation | {"RANKS": "2", "PATH": f"{tmp_path}:{os.defpath}"}
    run_folder = [tmp_path / "run"] if script == "sbatch.sh" else []
    subprocess.run(["bash", LAUNCHERS / script, *run_folder, "tiny", "data.train=30 a *"], env=environment, check=True)
    arguments = (tmp_path / "calls").read_text().splitlines()
    train = arguments.index("train")
    assert arguments[train - 1 : train + 2] == ["megabpdec", "train", "tiny"] and "data.train=30 a *" in arguments


@pytest.mark.slow
def test_every_script_passes_shellcheck(shellcheck, slurm, tmp_path):
    odd = ["--wrapper", "apptainer exec --nv 'my $image.sif'", "--setup", "module load cuda", "--chain", 3]
    slurm(*odd, "--output", "job.sh").check()
    scripts = [tmp_path / "job.sh", LAUNCHERS.parent / ".ci/run", *LAUNCHERS.glob("*.sh")]
    done = subprocess.run([shellcheck, *scripts], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
