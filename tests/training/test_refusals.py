"""Mistakes get one message, from one rank, before anything is written."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

from megabpdec.config import load_config, preset_names
from megabpdec.data.indexed_dataset import open_dataset
from megabpdec.distributed.context import DistContext
from megabpdec.engine import hardware
from megabpdec.errors import UserError
from megabpdec.preprocess.writer import write_dataset
from megabpdec.training.trainer import train
from tests.jobs import command
from tests.sabotage import cap_memory


def refusal(trainings, settings, ranks=1, **options):
    run = trainings.run(settings, ranks, **options)
    assert not any(run.folder.iterdir())
    return run.outcome.error()


def refusal_in_process(trainings, settings, tmp_path):
    with pytest.raises(UserError) as caught:
        config = load_config("tiny", [*trainings.settings, *settings.split(), f"run.dir={tmp_path}/run"])
        train(config, DistContext(), signals=None, watchdog=None, plan_scorer=None)
    assert not (tmp_path / "run").exists()
    return str(caught.value)


@pytest.mark.parametrize(
    ("settings", "ranks", "message"),
    [
        ("data.train=nowhere", 2, "nowhere.idx doesn't exist"),
        ("data.train=null", 1, "Set data.train"),
        ("data.tokenizer=/nowhere", 1, "The tokenizer /nowhere doesn't exist"),
        ("model.init_from=/nowhere", 1, "/nowhere doesn't exist. Give a folder"),
        ("trian.steps=3", 2, "Did you mean train.steps?"),
        ("objective.rate=2", 1, "objective.rate can't be '2'"),
        ("model.heads=5", 1, "can't be divided among model.heads=5"),
        ("model.family=modern model.export_as=roberta", 1, "or set model.export_as=modernbert"),
        ("model.norm=rms_norm", 1, "can't have model.norm=rms_norm"),
        ("model.family=ultrabert objective.kind=permutation", 1, "Set model.window=0"),
        ("parallel.tensor=3", 3, "This would work on 3 ranks: parallel.tensor=1"),
        ("model.kernels=triton", 1, "from 16 to 128"),
        ("optimizer.cooldown=1", 1, "Write 1.0 for the whole run"),
    ],
)
def test_settings(trainings, tmp_path, settings, ranks, message):
    if ranks == 1:
        assert message in refusal_in_process(trainings, settings, tmp_path)
    else:
        assert message in refusal(trainings, settings, ranks)


@pytest.mark.parametrize(
    ("setting", "choice"),
    [("model.family", "modern"), ("model.export_as", "roberta"), ("decoder.kind", "emd"), ("optimizer.name", "lamb")],
)
def test_an_unknown_variant_is_refused_with_the_choices(trainings, tmp_path, setting, choice):
    message = refusal_in_process(trainings, f"{setting}=xyz data.train=nowhere", tmp_path)
    assert message.startswith(f"{setting} can't be 'xyz'") and choice in message


@pytest.mark.parametrize("arguments", ["preview", "slurm", "plan --gpus 8 --gpu h100"])
def test_every_command_that_takes_a_config_refuses_an_unknown_optimizer(trainings, tmp_path, arguments):
    settings = [*trainings.settings, f"run.dir={tmp_path}/run", "optimizer.name=adam"]
    assert "Did you mean adamw?" in command(*arguments.split(), "tiny", *settings).error()
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "settings",
    [
        "train.global_batch=1000000000",
        "train.global_batch=1000000 data.seq_len=512 model.max_positions=512",
        "decoder.layers=1000000000",
        "model.layers=1000000000",
        "model.hidden=1000000000",
        "model.hidden=65536",
        "data.seq_len=1000000000",
    ],
)
def test_a_size_that_cannot_fit_is_refused_at_once_by_name(trainings, settings):
    assert settings.partition("=")[0] in refusal(trainings, settings, before=cap_memory, timeout=30)


def test_a_huge_batch_is_not_previewed(trainings):
    arguments = ["preview", "tiny", *trainings.settings, "train.global_batch=1000000", "data.seq_len=512"]
    assert "train.global_batch" in command(*arguments, before=cap_memory, timeout=30).error()


def test_validation_data_that_a_glob_puts_in_the_training_data(trainings, manual, tokenizer, tmp_path):
    text = open_dataset(manual / "all").tokens[:6000].reshape(2, 30, 1, 100).tolist()
    for name, documents in zip(("train", "valid"), text, strict=True):
        write_dataset(tmp_path / name, documents, tokenizer)
    settings = f"data.train={tmp_path}/* data.valid={tmp_path}/valid data.split=null"
    assert "not held out" in refusal_in_process(trainings, settings, tmp_path)


def test_a_plan_of_80000_epochs_is_pointed_out_before_a_job_is_queued(trainings, tmp_path):
    said = command("slurm", "tiny", *trainings.settings, f"run.dir={tmp_path}", "train.steps=1e8").check().stderr
    assert re.search(r"train.steps=100000000 would repeat all for [\d,]+ epochs", said)
    assert "would repeat" not in trainings.once().outcome.stderr


@pytest.mark.parametrize("arguments", ["train", "plan --gpus 8 --gpu h100"])
def test_the_preset_for_continuing_asks_for_a_model(manual, arguments):
    assert "Name one" in command(*arguments.split(), "continue", f"data.train={manual}/all").error()


def test_a_missing_config_file():
    assert "neither a file nor a preset" in command("train", "missing.yaml").error()


@pytest.mark.parametrize("suffix", [".bin", ".idx"])
def test_a_truncated_dataset(trainings, manual, tmp_path, suffix):
    for path in manual.glob("all.*"):
        shutil.copy(path, tmp_path)
    os.truncate(tmp_path / f"all{suffix}", 1000)
    assert f"all{suffix} is truncated" in refusal(trainings, f"data.train={tmp_path}/all", ranks=2)


def test_a_dataset_made_with_another_tokenizer(trainings, manual, tmp_path):
    other = tmp_path / "other"
    command("tokenizer", manual / "text.jsonl", "--kind", "bpe", "--vocab-size", 509, "--output", other).check()
    error = refusal_in_process(trainings, f"data.tokenizer={other}", tmp_path)
    assert str(other) in error and str(manual / "tokenizer") in error


def test_another_tools_dataset_with_larger_ids(trainings, manual, shared_data, tmp_path):
    settings = f"data.train={shared_data}/megatron/wiki200_uint16_text_sentence"
    assert "Set data.tokenizer" in refusal_in_process(trainings, settings, tmp_path)
    assert "holds the id 29,837" in refusal_in_process(
        trainings, f"{settings} data.tokenizer={manual}/tokenizer", tmp_path
    )


def lose_the_data_on_rank_1():
    if os.environ["RANK"] == "1":
        from megabpdec.data import blend

        opener = blend.open_dataset
        blend.open_dataset = lambda prefix, cache: opener(f"{prefix}-unmounted", cache)


def test_one_ranks_failure_ends_all_of_them(trainings):
    run = trainings.run(ranks=3, before=lose_the_data_on_rank_1)
    assert "unmounted.idx doesn't exist" in run.outcome.error() and run.outcome.codes == [1, 1, 1]


def give_rank_1_another_seed():
    if os.environ["RANK"] == "1":
        from megabpdec import config

        load = config.load_config
        config.load_config = lambda name, overrides: load(name, [*overrides, "run.seed=1"])


def test_ranks_that_read_different_configs(trainings):
    assert "Ranks 0 and 1 disagree on run.seed" in refusal(trainings, "", 2, before=give_rank_1_another_seed)


def give_rank_1_its_own_disk():
    if os.environ["RANK"] == "1":
        from megabpdec.training import preflight, trainer

        preflight.SECONDS_TO_APPEAR = 0
        trainer.claim_folder = lambda path, dist_ctx, **options: preflight.claim_folder(
            path / "elsewhere", dist_ctx, **options
        )


def test_a_run_folder_that_is_not_shared(trainings):
    assert "Rank 1 can't see" in trainings.run(ranks=2, before=give_rank_1_its_own_disk).outcome.error()


def test_without_triton_a_gpu_run_says_so(monkeypatch, caplog):
    for name in [name for name in sys.modules if name.startswith(("triton.", "megabpdec_kernels.attention."))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert hardware.choose_kernel("auto", torch.device("cuda"), 64, "bf16", 0).name == "PyTorch"
    assert "Triton is not installed" in caplog.text
    with pytest.raises(UserError, match="Triton is not installed"):
        hardware.choose_kernel("triton", torch.device("cpu"), 64, "fp32", 0)


def test_a_kernel_that_fails_its_check_is_never_used(monkeypatch):
    from megabpdec_kernels.attention import triton_attention

    monkeypatch.setattr(triton_attention, "triton_attention", lambda *given: 1.01 * hardware.torch_attention(*given))
    with pytest.raises(UserError, match=r"The Triton .*kernel is wrong here"):
        hardware.choose_kernel("triton", torch.device("cpu"), 64, "fp32", 0.1)


def test_train_help_lists_the_presets_and_says_where_the_settings_are():
    shown = command("train", "--help").check().stdout
    assert set(preset_names()) <= set(re.findall(r"[\w-]+", shown)) and "docs/config.md" in shown


def test_help_imports_nothing_slow():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "megabpdec", "--help"], capture_output=True, text=True
    )
    assert "preprocess" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"torch", "transformers", "deepspeed", "numpy", "pydantic"}


def test_a_wrong_matmul_is_refused_and_the_advice_avoids_it(monkeypatch):
    from megabpdec_kernels import instruction_sets, linear

    multiply, cpu = linear.cpu_matmul, torch.device("cpu")
    monkeypatch.setattr(instruction_sets._cpu, "is_amd", lambda: True)
    monkeypatch.setitem(instruction_sets.INSTRUCTION_SETS, "any", torch.float32)
    monkeypatch.setattr(linear, "cpu_matmul", lambda _, *factors: multiply("portable", *factors[:3], None))
    try:
        with pytest.raises(UserError, match=r"matrix product .* Set model\.kernels=torch"):
            hardware.choose_kernel("auto", cpu, 64, "fp32", 0)
        hardware.choose_kernel("torch", cpu, 64, "fp32", 0)
        assert linear.linear(torch.ones(1, 2), torch.ones(1, 2), torch.ones(1)).item() == 3
    finally:
        monkeypatch.undo()
        instruction_sets.use_custom_layers(True)
