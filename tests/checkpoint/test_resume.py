"""Resuming: on the same parallel layout to the bit, on another one, and from damaged checkpoints."""

import json
import os
import re
import shutil
import signal
import subprocess
from dataclasses import replace
from functools import partial

import pytest
import torch

from megabpdec.checkpoint import writer
from megabpdec.checkpoint.manager import CheckpointManager
from megabpdec.data.indexed_dataset import open_dataset
from megabpdec.distributed.context import DistContext
from megabpdec.preprocess.writer import write_dataset
from megabpdec.training import architectures
from megabpdec.training.checkpointing import Saver
from megabpdec.utils.files import checksum
from tests.jobs import PIPELINE_2, SEQUENCE, TENSOR_2, allow_fp16, assert_identical, command
from tests.sabotage import first_loss_scale

SHORT = "train.steps=4 objective.handover=1 train.validate_every=0"


@pytest.fixture(scope="module")
def short_epochs(manual, tokenizer, tmp_path_factory):
    """44 samples, so that the first epoch ends in the middle of step 6."""
    folder = tmp_path_factory.mktemp("short")
    parts = open_dataset(manual / "all").tokens[: 3 * 44 * 31].reshape(3, 44, 1, 31).tolist()
    for name, documents in zip(("train", "valid", "other"), parts, strict=True):
        write_dataset(folder / name, documents, tokenizer)
    return f"data.train={folder}/train data.valid={folder}/valid data.split=null"


def copy_of(run, tmp_path):
    return shutil.copytree(run.folder, tmp_path / "copy")


@pytest.mark.parametrize(
    ("ranks", "layout", "stops"),
    [
        (1, "model.dropout=0.5", [3, 8]),  # in the first epoch, and in the hand-over
        (1, f"optimizer.name=lamb parallel.offload=true {SHORT}", [2]),
        (2, f"parallel.zero=2 train.precision=fp16 {SHORT}", [2]),
        (1, f"parallel.zero=3 train.precision=bf16 train.micro_batch=8 {SHORT}", [2]),
        pytest.param(2, "parallel.zero=3 train.precision=bf16", [8], marks=pytest.mark.slow),
        (2, f"{PIPELINE_2} train.precision=bf16 {SHORT}", [2]),
        pytest.param(4, f"{TENSOR_2} {SEQUENCE} {PIPELINE_2} train.precision=bf16", [3, 8], marks=pytest.mark.slow),
    ],
)
def test_a_resumed_run_is_the_unbroken_one_to_the_bit(trainings, short_epochs, ranks, layout, stops):
    settings = f"{short_epochs} train.micro_batch=4 objective.handover=3 {layout}"
    options = {"ranks": ranks, "before": allow_fp16}
    unbroken = trainings.run(settings, **options)
    assert "44 samples" in unbroken.outcome.stderr
    folder = None
    for stop in (*stops, len(unbroken.metrics)):
        run = trainings.run(f"{settings} run.stop_step={stop}", folder=folder, **options)
        folder = run.folder
        assert run.column("step") == list(range(1, stop + 1))
    assert_identical(run, unbroken)


@pytest.mark.slow
def test_a_chain_of_layouts_follows_the_unbroken_run(trainings):
    unbroken, folder = trainings.once(), None
    for stop, ranks, layout in [
        (2, 1, ""),
        (4, 8, f"{TENSOR_2} {PIPELINE_2} {SEQUENCE} train.micro_batch=2"),
        (6, 3, "parallel.zero=3"),
        (10, 2, f"{PIPELINE_2} train.micro_batch=4"),
    ]:
        run = trainings.run(f"{layout} run.stop_step={stop}", ranks, folder)
        folder = run.folder
        assert run.column("loss") == pytest.approx(unbroken.column("loss")[:stop], rel=1e-5)
    assert (run.column("lr"), run.column("tokens")) == (unbroken.column("lr"), unbroken.column("tokens"))
    torch.testing.assert_close(run.tensors(), unbroken.tensors(), rtol=0, atol=1e-4)
    torch.testing.assert_close(run.tensors("exp_avg_sq"), unbroken.tensors("exp_avg_sq"), rtol=1e-3, atol=1e-12)


@pytest.mark.parametrize(
    "jobs",
    [
        [(3, 3, ""), (10, 2, TENSOR_2)],
        pytest.param([(3, 4, ""), (6, 3, ""), (10, 4, f"{TENSOR_2} {PIPELINE_2}")], marks=pytest.mark.slow),
    ],
)
def test_every_rank_writes_a_share_that_another_world_size_can_read(trainings, jobs):
    folder = None
    for stop, ranks, layout in jobs:
        run = trainings.run(f"{layout} run.stop_step={stop}", ranks, folder)
        folder = run.folder
    assert run.column("loss") == pytest.approx(trainings.once().column("loss"), rel=1e-5)
    for step, ranks, _ in jobs:
        assert len(list(folder.glob(f"checkpoints/step-{step:08}/weights-*"))) == ranks


def test_the_loss_scaler_is_saved_and_overflowed_steps_are_not_counted(trainings):
    """The state passes from our scaler to DeepSpeed's, which ZeRO 3 uses, and back."""
    first = trainings.run("train.precision=fp16 run.stop_step=2", before=first_loss_scale(2.0**23))
    trainings.run("train.precision=fp16 run.stop_step=3 parallel.zero=3", folder=first.folder, before=allow_fp16)
    run = trainings.run("train.precision=fp16", folder=first.folder)
    progress = json.loads((run.folder / "checkpoints/step-00000010/checkpoint.json").read_text())["progress"]
    skipped = run.column("grad_norm").count(None)
    assert 3 < skipped < 10 and progress["updates"] == 10 - skipped
    assert progress["loss_scaler"]["cur_scale"] == 2**23 / 2 ** (skipped - 1)


@pytest.fixture(scope="module")
def saved_often(trainings):
    return trainings.once("checkpoint.every=2 checkpoint.keep=3 checkpoint.milestones=3")


def test_keep_spares_the_newest_and_milestones(trainings, saved_often, tmp_path):
    assert saved_often.kept == ["step-00000003", "step-00000006", "step-00000008", "step-00000010"]
    longer = trainings.run("train.steps=11 checkpoint.keep=1", folder=copy_of(saved_often, tmp_path))
    assert longer.kept == ["step-00000003", "step-00000011"]
    assert "changed setting: train.steps (was 10, now 11)" in longer.outcome.stderr


def test_a_checkpoint_is_safetensors_and_json_that_other_tools_can_verify(saved_often):
    checkpoint = saved_often.folder / "checkpoints/step-00000010"
    assert {path.suffix for path in checkpoint.rglob("*.*")} == {".safetensors", ".json", ".txt", ".sha256"}
    if shutil.which("sha256sum"):
        subprocess.run(["sha256sum", "--check", "checksums.sha256"], cwd=checkpoint, check=True)
    facts = command("inspect", checkpoint, "--json").json()
    assert (facts["step"], facts["version"], facts["layers"]) == (10, 6, 2)
    assert (facts["kv_heads"], facts["layer_types"]) == (4, ["global"])


def flip_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def listed_as(name, path):
    checksums = path.with_name("checksums.sha256")
    checksums.write_text(re.sub(rf".*  {path.name}\n", name and f"{checksum(path)}  {name}\n", checksums.read_text()))


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("exp_avg-00000.safetensors", flip_last_bit),
        ("exp_avg_sq-00000.safetensors", lambda path: path.unlink()),
        ("weights-00000.safetensors", lambda path: path.unlink()),
        ("checkpoint.json", lambda path: path.write_text(path.read_text().replace('"updates": 10', '"updates": 11'))),
        ("exp_avg-00000.safetensors", partial(listed_as, "exp_avg-00000.safetensorz")),
        ("exp_avg-00000.safetensors", partial(listed_as, "exp_avg-00\x0000.safetensors")),
        ("exp_avg_sq-00000.safetensors", partial(listed_as, "")),
        ("checksums.sha256", lambda path: path.unlink()),
    ],
)
def test_any_damage_is_found_and_named(saved_often, tmp_path, file, damage):
    manager = CheckpointManager(copy_of(saved_often, tmp_path))
    damage(manager.path(10) / file)
    assert next(manager.valid_checkpoints(DistContext())).path == manager.path(8)
    assert f"is damaged: {file}" in (manager.path(10) / "DAMAGED").read_text()


@pytest.mark.parametrize(("ours", "later"), [("bpdec", "mae"), ("adamw", "shampoo"), ("bert", "xlnet")])
def test_a_variant_from_a_later_release_asks_for_an_upgrade_and_is_not_pruned(saved_often, tmp_path, ours, later):
    manager = CheckpointManager(copy_of(saved_often, tmp_path))
    metadata = manager.path(8) / "checkpoint.json"
    metadata.write_text(metadata.read_text().replace(f'"{ours}"', f'"{later}"'))
    listed_as(metadata.name, metadata)
    assert "Upgrade megabpdec" in command("inspect", manager.path(8)).error()
    manager.prune(10, keep=1, protected=[])
    assert metadata.exists()


def test_a_damaged_checkpoint_is_named_and_left_and_the_one_before_is_used(trainings, saved_often, tmp_path):
    folder, file = copy_of(saved_often, tmp_path), "exp_avg-00000.safetensors"
    damaged = folder / "checkpoints/step-00000010"
    flip_last_bit(damaged / file)
    assert file in command("inspect", damaged).error()

    run = trainings.run("checkpoint.keep=1 run.stop_step=9", folder=folder)
    assert f"{damaged} is damaged: {file}" in run.outcome.stderr
    assert f"{damaged} is damaged" in (folder / "train.log").read_text()
    assert run.kept == ["step-00000003", "step-00000009", "step-00000010"]
    run = trainings.run("checkpoint.keep=1", folder=folder)
    assert run.kept == ["step-00000003", "step-00000010", "step-00000010.damaged"]
    assert_identical(run, saved_often)


def test_a_run_with_only_damaged_checkpoints_does_not_start_again(trainings, tmp_path):
    folder = copy_of(trainings.once(), tmp_path)
    flip_last_bit(folder / "checkpoints/step-00000010/weights-00000.safetensors")
    assert "no valid checkpoint" in trainings.run(ranks=2, folder=folder).outcome.error()


def die_while_saving_step_6():
    publish = writer.publish

    def publish_or_die(temporary, final):
        if final.name.endswith("6"):
            os.kill(os.getpid(), signal.SIGKILL)
        publish(temporary, final)

    writer.publish = publish_or_die


def test_a_kill_during_a_save_loses_nothing(trainings):
    settings = "checkpoint.every=3 checkpoint.keep=1"
    killed = trainings.run(settings, before=die_while_saving_step_6)
    assert killed.outcome.codes == [-9]
    with (killed.folder / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 7, "lo')
    run = trainings.run(settings, folder=killed.folder)
    assert_identical(run, trainings.once())
    assert run.kept == ["step-00000010"]


def test_settings_that_would_change_the_run_are_refused_by_name(trainings, manual, tmp_path):
    folder = copy_of(trainings.once(), tmp_path)
    changes = "run.seed=1 model.layers=3 objective.rate=0.2 decoder.mix=1 train.global_batch=4 data.split=9,1"
    changes += " model.window=8 model.norm=rms_norm"
    error = trainings.run(f"{changes} train.steps=12 model.kv_heads=4", folder=folder).outcome.error()
    assert all(change.split("=")[0] in error for change in changes.split())
    assert "model.window (was 0, now 8)" in error and "train.steps" not in error and "kv_heads" not in error

    for suffix in (".bin", ".idx", ".json"):
        shutil.copy(manual / f"all{suffix}", tmp_path / f"moved{suffix}")
    moved = f"data.train={tmp_path}/moved"
    assert "nothing to do" in trainings.run(moved, folder=folder).outcome.check().stderr
    with (tmp_path / "moved.bin").open("r+b") as tokens:
        tokens.write(b"\x07\x00")
    (tmp_path / "moved.json").unlink()
    assert "data.train" in trainings.run(f"{moved} data.tokenizer={manual}/tokenizer", folder=folder).outcome.error()


def test_the_validation_data_and_the_mask_token_cannot_change(trainings, short_epochs, manual, tmp_path):
    folder = trainings.run(f"{short_epochs} run.stop_step=1").folder
    for settings in (short_epochs.replace("/valid", "/other"), f"{short_epochs} data.valid=null"):
        assert "data.valid (was" in trainings.run(settings, folder=folder).outcome.error()
    stated = shutil.copytree(manual / "tokenizer", tmp_path / "tokenizer") / "tokenizer_config.json"
    stated.write_text(json.dumps(json.loads(stated.read_text()) | {"mask_token": "[UNK]"}))
    error = trainings.run(f"{short_epochs} data.tokenizer={stated.parent}", folder=folder).outcome.error()
    assert "its mask_token was [MASK], now [UNK]" in error


def test_a_forgotten_override_keeps_its_value(trainings):
    settings = "checkpoint.keep=10 checkpoint.every=1 optimizer.cooldown=0.8"
    first = trainings.run(f"{settings} run.stop_step=9")
    run = trainings.run(folder=first.folder)
    assert len(run.kept) == 10 and "The run keeps its own optimizer.cooldown=0.8" in run.outcome.stderr
    assert run.column("lr")[-1] == pytest.approx(1e-3 / 8)


def test_skipping_data_goes_back_to_before_it(trainings, saved_often, tmp_path):
    run = trainings.run("data.skip=7-8", folder=copy_of(saved_often, tmp_path))
    assert_identical(run, trainings.run("data.skip=7-8"))
    assert {"step-00000008.superseded", "step-00000010.superseded"} <= set(run.kept)
    set_aside = (run.folder / "metrics.superseded.jsonl").read_text().splitlines()
    assert list(map(json.loads, set_aside)) == saved_often.metrics[6:]

    def tokens_in(run, step):
        return run.column("tokens")[step - 1] - run.column("tokens")[step - 2]

    assert [tokens_in(run, step) for step in (6, 7, 8)] == [tokens_in(saved_often, step) for step in (6, 9, 10)]
    assert "data.skip" in trainings.run("train.steps=12", folder=run.folder).outcome.error()
    assert "before every checkpoint" in trainings.run("data.skip=2-2,7-8", folder=run.folder).outcome.error()


def nudge_a_copy_on_rank_1():
    begin = Saver.begin

    def nudged(saver, progress):
        engine = saver._engine
        if progress.step == 2 and engine.parallel_dims.dist_ctx.rank == 1:
            name = "embeddings.words.weight" if len(engine.stages) > 1 else "encoder.1.mlp_norm.weight"
            weight = engine.parameters[name].data.view(-1)
            weight[3] = torch.nextafter(weight[3], weight[3] + 1)
        begin(saver, progress)

    Saver.begin = nudged


@pytest.mark.parametrize("layout", ["", TENSOR_2, PIPELINE_2])
def test_copies_that_differ_by_one_bit_stop_the_run(trainings, layout):
    run = trainings.run(f"{layout} checkpoint.every=1 train.validate_every=0", 2, before=nudge_a_copy_on_rank_1)
    assert "on ranks 0 and 1 have drifted apart" in run.outcome.error()
    assert run.kept == ["step-00000001"]


def choose_another_epsilon():
    usual = architectures.new_encoder
    architectures.new_encoder = lambda *given: replace(usual(*given), norm_eps=0.1)


def test_a_run_keeps_its_maths_when_a_later_release_would_choose_otherwise(trainings):
    first = trainings.run("run.stop_step=4 model.rope_theta=500")  # it has no effect, so it can be left out
    assert_identical(trainings.run(folder=first.folder, before=choose_another_epsilon), trainings.once())


def test_a_mixture_in_another_order_is_another_run(trainings):
    first = trainings.run("objective.mixture={mlm,causal} run.stop_step=1")
    assert (
        "objective.mixture (was" in trainings.run("objective.mixture={causal,mlm}", folder=first.folder).outcome.error()
    )
