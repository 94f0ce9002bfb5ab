"""What `train` writes and says."""

import errno
import fcntl
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer.record_writer import RecordWriter

from megabpdec.config import load_config
from megabpdec.training.metrics import describe_validation
from tests.jobs import Outcome, Trained, allow_fp16, assert_same_run, command, free_port, rare
from tests.sabotage import STEP, at


def test_what_a_run_leaves_behind(trainings, tmp_path):
    run = trainings.once()
    always = ["step", "loss", "grad_norm", "tokens", "lr", "tokens_per_s", "tflops", "mfu", "data_wait"]
    validation = ["valid_loss", "valid_encoder_loss", "valid_mask_loss", "valid_mask_accuracy", "valid_export_loss"]
    assert [list(line) for line in run.metrics] == ([always] * 4 + [always + validation]) * 2

    board = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(run.column("loss"))
    log = (run.folder / "train.log").read_text()
    for fact in ("attention   C++", "precision   fp32", "fused AdamW", "10 of 10 steps", "tokens/s", "MFU"):
        assert fact in log and fact in run.outcome.stderr
    assert "\x1b" not in run.outcome.stderr and run.outcome.stdout == ""

    again = Trained(
        tmp_path, command("train", run.folder / "config.resolved.yaml", f"run.dir={tmp_path}", "run.stop_step=3")
    )
    assert again.column("loss") == run.column("loss")[:3]


def test_the_first_lines_say_what_is_trained_and_how(trainings):
    said = {line[:10].strip(): line[12:] for line in trainings.once("", 2).outcome.stderr.splitlines()}
    weights = trainings.once().tensors()
    in_decoder = sum(weight.numel() for name, weight in weights.items() if name.startswith("decoder."))
    in_encoder = sum(weight.numel() for weight in weights.values()) - in_decoder
    assert said["run"].endswith(", starting from random weights")
    assert said["encoder"] == f"bert family, 2 layers, hidden size 32, {in_encoder:,} parameters"
    assert said["decoder"] == f"bpdec, 2 layers, {in_decoder:,} parameters, used only in pretraining"
    assert said["batch size"] == (
        "8 samples per step: micro-batch size 4, gradient accumulation steps 1, data-parallel ranks 2"
    )
    assert said["parallel"] == "2 ranks = 2 data x 1 tensor x 1 pipeline, with ZeRO stage 1"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            "decoder.layers=0",
            "model (the encoder alone) has loss 3.0000; with keys hidden as in pretraining, loss 1.0000",
        ),
        ("decoder.layers=0 objective.hide=none", "the exported model has loss 1.0000, 25.0% of masked tokens right"),
        ("decoder.kind=cross objective.kind=prefix", "the exported model (encoder and decoder) has loss 1.0000"),
    ],
)
def test_validation_says_which_loss_is_the_exported_models(settings, expected):
    metrics = {"valid_loss": 1, "valid_export_loss": 3, "valid_mask_accuracy": 0.25, "valid_loss/wiki": 4}
    line = describe_validation(metrics, load_config("tiny", settings.split()))
    assert expected in line and line.endswith("; valid_loss/wiki 4.0000")


def fill_the_disk_under_tensorboard(*_):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    RecordWriter.write = fail


def test_a_full_disk_in_tensorboards_thread_gives_one_error(trainings):
    run = trainings.run("train.validate_every=0", before=at(STEP, fill_the_disk_under_tensorboard, call=2))
    assert os.strerror(errno.ENOSPC) in run.outcome.error()


def test_validation_begins_before_the_first_step(trainings):
    run, still = trainings.once(), trainings.run("optimizer.lr=0 train.steps=1")
    first = json.loads((run.folder / "validation.step0.json").read_text())
    assert first == {"step": 0} | {name: value for name, value in still.metrics[0].items() if "valid_" in name}
    exported, through_decoder = first["valid_export_loss"], first["valid_loss"]
    assert (
        f"validation at step 0: the exported model (the encoder alone) has loss {exported:.4f}; "
        f"with the pretraining decoder, loss {through_decoder:.4f}, "
    ) in run.outcome.stderr
    board = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("valid_export_loss")] == [0, 5, 10]


def test_preview_shows_what_the_step_trained_on(trainings):
    tokens = trainings.once().column("tokens")
    sequences = command("preview", "tiny", *trainings.settings, "--step", 3, "--json").json()
    assert sum(len(sequence["input_ids"]) for sequence in sequences) == tokens[2] - tokens[1]
    for sequence in sequences:
        fields = [sequence[name] for name in ("input_ids", "token_type_ids", "labels", "from_decoder")]
        assert len({len(field) for field in [*fields, *sequence["visible"]]}) == 1 and len(sequence["visible"]) == 3
    coloured = command("preview", "tiny", *trainings.settings, "--step", 3, environment={"FORCE_COLOR": "1"}).check()
    assert coloured.stdout.count("[MASK]") == sum(sequence["input_ids"].count(4) for sequence in sequences) > 0
    assert "\x1b[" in coloured.stdout


def test_validation_by_dataset_and_on_more_samples_than_there_are(trainings, manual, tmp_path):
    for suffix in (".bin", ".idx"):
        shutil.copy(manual / f"all{suffix}", tmp_path / f"other{suffix}")
    settings = {
        "data.train": f"30 {manual}/all 70 {tmp_path}/other",
        "train.steps": 1,
        "train.validate_rows": 10**6,
        "data.split": "99,1",
    }
    run = trainings.run(settings, ranks=2)
    (line,) = run.metrics
    assert line["valid_loss/all"] == line["valid_loss/other"] == pytest.approx(line["valid_loss"])
    assert "70.0% of the blend" in run.outcome.stderr and run.outcome.stderr.count("doesn't record its tokenizer") == 1


@pytest.mark.parametrize(
    "size",
    [
        "decoder.layers=1 train.steps=2 train.global_batch=1 train.validate_rows=1",
        pytest.param("train.steps=3 train.global_batch=2 train.validate_rows=2", marks=pytest.mark.slow),
    ],
)
def test_training_through_each_kernel_matches_the_pytorch_path(trainings, size):
    settings = f"model.heads=1 model.layers=1 {size}"
    through_triton = trainings.run(f"{settings} model.kernels=triton")
    assert "attention   Triton" in through_triton.outcome.stderr
    through_pytorch = trainings.run(f"{settings} model.kernels=torch")
    assert "attention   PyTorch" in through_pytorch.outcome.stderr
    assert_same_run(through_triton, through_pytorch)
    assert_same_run(trainings.run(settings), through_pytorch)


@pytest.mark.parametrize("precision", [pytest.param("fp32", marks=pytest.mark.slow), "fp16"])
def test_a_run_that_has_blown_up_stops_and_keeps_its_last_good_checkpoint(trainings, precision):
    settings = f"train.precision={precision} optimizer.warmup=0 train.steps=40 checkpoint.every=4 checkpoint.keep=1"
    settings += " train.validate_every=0"
    good = trainings.run(f"{settings} run.stop_step=2", before=allow_fp16)
    run = trainings.run(f"{settings} optimizer.lr=1e30", ranks=2, folder=good.folder, before=allow_fp16)
    assert "has not been finite for 20 steps" in run.outcome.error()
    assert run.kept[0] == "step-00000002"


def test_two_jobs_cannot_share_a_folder(trainings):
    first = trainings.run("run.stop_step=1 train.validate_every=0")
    with (first.folder / ".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "Another job is training" in trainings.run(ranks=2, folder=first.folder).outcome.error()
    assert len(trainings.run("run.stop_step=2", folder=first.folder).metrics) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "ranks", "layout"),
    [
        rare("deepspeed.sh", 4, "parallel.tensor=2 parallel.pipeline=2"),  # tests/cluster runs this script too
        ("torchrun.sh", 2, ""),
    ],
)
def test_the_real_launchers(trainings, tmp_path, script, ranks, layout):
    launcher = Path(__file__).parents[2] / "launchers" / script
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    folder = tmp_path / "a run's folder"
    arguments = ["tiny", *trainings.settings, f"run.dir={folder}", *layout.split()]
    environment = os.environ | {"PATH": path, "RANKS": str(ranks), "PORT": str(free_port())}
    done = subprocess.run(["sh", launcher, *arguments], env=environment, capture_output=True, text=True, timeout=300)
    assert_same_run(Trained(folder, Outcome([done.returncode], done.stdout, done.stderr)), trainings.once())
