"""`train.micro_batch=auto`."""

import json
import os
import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from megabpdec.config import load_config
from megabpdec.distributed.context import DistContext
from megabpdec.engine.memory import CPU_MARGIN, CPU_RESERVE, GIB
from megabpdec.errors import UserError
from megabpdec.training import out_of_memory
from megabpdec.training.out_of_memory import choose_micro_batch, micro_batch_setting
from megabpdec.utils import resources as cgroups
from tests.models import architecture_for
from tests.planner.meter import measure_steps

BUDGET = 5e6  # bytes for tensors, on the smaller of two machines


def on_unequal_machines(folder):
    measure_steps(folder, {"REDUCE_BUCKET_ELEMENTS": 10_000}, is_pipeline=False)
    total = 2 * (CPU_RESERVE + BUDGET / (1 - CPU_MARGIN)) * (1 if os.environ["RANK"] == "1" else 4)
    out_of_memory.psutil = SimpleNamespace(virtual_memory=lambda: SimpleNamespace(total=total))


def test_ranks_agree_on_a_size_that_fills_the_smaller_memory(trainings, tmp_path):
    settings = "train.micro_batch=auto train.global_batch=192 train.steps=1 train.validate_every=0"
    run = trainings.run(settings, ranks=2, before=partial(on_unequal_machines, tmp_path))
    log = run.outcome.check().stderr
    chosen = int(re.search(r"train.micro_batch=auto chose (\d+) \(more would not fit\)", log)[1])
    size, count = map(int, re.search(r"micro-batch size (\d+), gradient accumulation steps (\d+)", log).groups())
    assert 1 < size <= chosen and count == -(-96 // chosen)
    for rank in (0, 1):
        assert 0.7 * BUDGET < json.loads((tmp_path / f"{rank}.json").read_text())["peak"] <= BUDGET


@pytest.fixture
def choose(monkeypatch, tmp_path):
    """For `bpdec-base` on ranks of one machine of 64 GiB, whose cgroups are in `tmp_path`."""
    monkeypatch.setattr(out_of_memory.psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB))
    monkeypatch.setattr(cgroups, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(cgroups, "GROUPS", tmp_path)
    monkeypatch.setattr(DistContext, "all_gather_object", lambda _, value: [value])
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)

    def chosen(*settings, ranks=1):
        config = load_config("bpdec-base", ["train.micro_batch=auto", *settings])
        dist_ctx = DistContext(world_size=ranks, nodes=("a",) * ranks)
        return choose_micro_batch(config, architecture_for(config), dist_ctx, "fp32")

    return chosen


def test_what_saves_memory_allows_a_larger_micro_batch(choose):
    assert 1 < choose(ranks=4).size < choose().size < choose("train.recompute=true").size
    assert choose("train.global_batch=5", ranks=2).size == 3
    assert choose("train.micro_batch=999") == (999, None)


def test_the_error_when_no_sample_fits_names_the_settings(choose):
    with pytest.raises(UserError, match=r"not even one sample fits.*train.recompute=true;.*parallel.zero=3"):
        choose("model.hidden=4096", ranks=2)
    with pytest.raises(UserError, match=r"Try model.kernels=auto"):
        choose("data.seq_len=8192", "model.max_positions=8192", "model.kernels=torch")


def test_a_pipeline_gets_four_micro_batches_for_each_stage(choose):
    assert choose("parallel.pipeline=2", "train.global_batch=32", ranks=2).size == 4
    assert choose("parallel.pipeline=2", "train.global_batch=3", ranks=2).size == 1


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/job/step", {"job/memory.max": 16 * GIB, "job/step/memory.max": "max"}),
        ("0::/not/mounted", {"memory.max": 16 * GIB}),
        ("4:memory:/job\n1:cpu:/", {"memory/job/memory.limit_in_bytes": 16 * GIB}),
    ],
)
def test_a_cgroups_limit_is_shared_among_the_ranks(choose, tmp_path, own, files):
    for name, content in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert choose(ranks=2).reason.endswith("usable in a rank's 8")


def test_a_gpus_total_memory_decides(choose, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: SimpleNamespace(total_memory=22 * GIB))
    assert choose(ranks=8).reason.endswith("of the 17 usable in a rank's 22")


@pytest.fixture
def on_a_large_gpu(choose, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: SimpleNamespace(total_memory=288 * GIB))


@pytest.mark.parametrize(("seq_len", "ranks", "setting"), [(512, 4, None), (8192, 1, "auto"), (8192, 32, 1)])
def test_the_default_on_a_cpu_is_32_unless_that_cannot_fit(choose, seq_len, ranks, setting):
    assert choose("train.micro_batch=null") == (32, None)
    config = load_config("bpdec-base", [f"data.seq_len={seq_len}", "model.max_positions=8192"])
    dist_ctx = DistContext(world_size=ranks, nodes=("a",) * ranks)
    assert micro_batch_setting(config, architecture_for(config), dist_ctx, "fp32", is_resumed=False) == setting


def with_a_small_last_machine():
    if int(os.environ.get("RANK", "1")):
        total = int(os.environ.get("WORLD_SIZE", "1")) * (CPU_RESERVE + 7e6)
        out_of_memory.psutil = SimpleNamespace(virtual_memory=lambda: SimpleNamespace(total=total))


def test_a_run_resumes_with_the_default_that_it_began_with(trainings):
    def sizes(ranks, first_machine):
        settings = "train.micro_batch=null train.global_batch=64 train.steps=2 train.validate_every=0"
        stopped = trainings.run(f"{settings} run.stop_step=1", ranks, before=first_machine)
        resumed = trainings.run(settings, ranks, stopped.folder, before=with_a_small_last_machine)
        logs = [run.outcome.check().stderr for run in (stopped, resumed)]
        assert ("If the run is killed, set train.micro_batch=auto" in logs[1]) == (first_machine is None)
        return [int(re.search(r"micro-batch size (\d+)", log)[1]) for log in logs]

    assert sizes(1, None) == [32, 32]
    first, second = sizes(2, with_a_small_last_machine)
    assert first == second < 32


def test_the_default_on_a_gpu_is_auto(choose, on_a_large_gpu):
    assert choose("train.micro_batch=null") == choose() and choose().size == 256


def test_no_activation_outgrows_32_bit_indices(choose, on_a_large_gpu):
    size, reason = choose("train.global_batch=8192", "train.recompute=true")
    assert size * 512 * 3072 < 2**31 <= (size + 1) * 512 * 3072 and "32-bit" in reason


def test_no_preset_overrides_the_default():
    presets = [path.stem for path in Path(__file__).parents[2].glob("configs/*.yaml")]
    assert {load_config(preset, []).train.micro_batch for preset in presets} == {None}


def test_a_resumed_run_keeps_its_micro_batch_unless_given_another(trainings):
    folder = trainings.run("train.micro_batch=3 run.stop_step=1 train.validate_every=0").folder
    for step, setting, size in [(2, "null", 3), (3, "4", 4)]:
        resumed = trainings.run(
            f"train.micro_batch={setting} run.stop_step={step} train.validate_every=0", folder=folder
        )
        assert f"micro-batch size {size}," in resumed.outcome.check().stderr
