"""A job that has a GPU uses it or stops, and NCCL's errors are told by their true cause."""

import json
import os
import resource
from functools import partial

import pytest
import torch
import torch.distributed as dist

from megabpdec.bench.results import CheckFailed
from megabpdec.config import load_config
from megabpdec.diagnostics.doctor import check_gpus, check_matmul
from megabpdec.distributed import placement as device
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError
from megabpdec.training.out_of_memory import explain_out_of_memory
from tests.jobs import command
from tests.sabotage import at

DEEPSPEED = {"CROSS_RANK": "0", "LOCAL_SIZE": "2", "CUDA_VISIBLE_DEVICES": "0,1"}


def throw(error, *_):
    raise error


@pytest.fixture
def without_cuda(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(device, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(os, "environ", {})


@pytest.mark.parametrize(
    ("variables", "has_file", "grant"),
    [
        ({}, False, None),
        ({}, True, "nvidia0"),
        ({"CUDA_VISIBLE_DEVICES": "GPU-1f"}, False, "CUDA_VISIBLE_DEVICES=GPU-1f"),
        ({"NVIDIA_VISIBLE_DEVICES": "all"}, False, "NVIDIA_VISIBLE_DEVICES=all"),
        ({"NVIDIA_VISIBLE_DEVICES": "void"}, False, None),
        ({"SLURM_JOB_ID": "1", "SLURM_GPUS_ON_NODE": "8"}, False, "SLURM_GPUS_ON_NODE=8"),
        # A job on the cores of a GPU node, in NVIDIA's image, submitted from a job that had GPUs.
        ({"SLURM_JOB_ID": "1", "SLURM_STEP_GPUS": "0", "NVIDIA_VISIBLE_DEVICES": "all"}, True, None),
        ({"CUDA_VISIBLE_DEVICES": "", "SLURM_GPUS_ON_NODE": "8", "NVIDIA_VISIBLE_DEVICES": "all"}, True, None),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, True, None),
        (DEEPSPEED, False, None),
        (DEEPSPEED, True, "nvidia0"),
        (DEEPSPEED | {"MEGABPDEC_CHOSEN_GPUS": "0,1"}, False, "CUDA_VISIBLE_DEVICES=0,1"),
    ],
)
def test_only_a_process_with_no_gpu_takes_the_cpu(without_cuda, tmp_path, variables, has_file, grant):
    os.environ.update(variables)
    (tmp_path / ("nvidia0" if has_file else "nvidiactl")).touch()
    if grant:
        with pytest.raises(UserError, match=rf"{grant}\), but CUDA doesn't start"):
            print(DistContext().device)
    else:
        assert DistContext().device.type == "cpu"


def test_deepspeed_does_not_undo_a_request_for_the_cpu(without_cuda, monkeypatch, tmp_path):
    os.environ.update(DEEPSPEED)
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(device, "launcher_environment", lambda: {"CUDA_VISIBLE_DEVICES": ""})
    assert device.visible_gpus() == [] and os.environ["CUDA_VISIBLE_DEVICES"] == ""


@pytest.mark.parametrize(
    ("built_for", "driver", "cause"),
    [
        (None, None, "a build without CUDA"),
        ("13.0", partial(throw, OSError("libcuda.so.1: no such file")), r"no such file.* --nv .*says: Error 35"),
        ("13.0", lambda: (12, 4), r"too old: it supports CUDA 12\.4.* driver 580 or later.*says: Error 35"),
        ("12.8", lambda: (12, 4), r"Check nvidia-smi.*says: Error 35"),
    ],
)
def test_the_cause_is_named(without_cuda, monkeypatch, built_for, driver, cause):
    os.environ["SLURM_GPUS_ON_NODE"] = "1"
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.setattr(torch.cuda, "init", partial(throw, RuntimeError("Error 35")))
    monkeypatch.setattr(device, "_driver_cuda", driver)
    with pytest.raises(UserError, match=cause):
        device.device_type()


def be_granted_a_gpu_that_fails(rank="0"):
    torch.cuda.is_available = lambda: False
    os.environ["CUDA_VISIBLE_DEVICES"] = "0" if os.environ.get("RANK", "0") == rank else ""


def test_every_command_that_computes_stops(tmp_path):
    train = command("train", "tiny", ranks=2, before=partial(be_granted_a_gpu_that_fails, "1"))
    assert train.codes == [1, 0] and train.stderr.count("CUDA doesn't start") == 1 and "Traceback" not in train.stderr
    finetune = ["finetune", "classify", "--model", "m", "--data", tmp_path, "--output", tmp_path / "out"]
    assert "CUDA doesn't start" in command(*finetune, before=be_granted_a_gpu_that_fails).error()
    for options in ([], ["--node"]):
        doctor = command("doctor", "--json", *options, before=be_granted_a_gpu_that_fails)
        last = json.loads(doctor.stdout)["results"]["checks"][-1]
        assert doctor.codes == [1] and last["status"] == "failed" and "CUDA doesn't start" in last["cause"]


def test_a_node_with_a_missing_or_a_wrong_gpu_fails_its_check(monkeypatch):
    monkeypatch.setattr("megabpdec.diagnostics.doctor.visible_gpus", lambda: ["x"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with pytest.raises(CheckFailed, match="CUDA finds only 1"):
        check_gpus()
    check_matmul(torch.device("cpu"))
    monkeypatch.setattr(torch.Tensor, "cpu", lambda values: values + 1)
    with pytest.raises(CheckFailed, match="multiplies matrices wrongly"):
        check_matmul(torch.device("cpu"))


def nccl_error(last):
    return dist.DistBackendError(
        "NCCL error in: NCCLUtils.cpp:94, unhandled system error (run with NCCL_DEBUG=INFO for details)\n"
        f"ncclSystemError: System call (e.g. socket, malloc) or external library call failed.\nLast error:\n{last}"
    )


LOCKING = "Call to ibv_reg_mr failed with error Cannot allocate memory"
SHARING = "Error while creating shared memory segment /dev/shm/nccl-a (size 9), error: No space left on device (28)"


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (nccl_error(LOCKING), "`ulimit -l` is 64 KiB"),
        (nccl_error(SHARING), "shared memory in /dev/shm"),
        (nccl_error("Cuda failure 2 'out of memory'"), "Out of GPU memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "Out of main memory"),
        (OSError(28, "No space left on device", "/tmp/triton"), "The disk is full"),
    ],
)
def test_a_retold_error_has_its_true_cause_and_its_own_words(monkeypatch, error, cause):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (65536, 65536))
    with pytest.raises(UserError) as caught, explain_out_of_memory(load_config("tiny", []), DistContext()):
        raise error
    explanation, _, original = str(caught.value).partition(" The original error: ")
    assert cause in explanation and original.split() == str(error).split()


def test_an_unknown_nccl_error_is_left_as_it_is():
    error = nccl_error("socketStartConnect: Cannot allocate memory")
    with pytest.raises(dist.DistBackendError), explain_out_of_memory(load_config("tiny", []), DistContext()):
        raise error


def test_nccl_fails_as_the_ranks_connect():
    fail = at("torch.distributed:init_process_group", partial(throw, nccl_error(SHARING)))
    error = command("train", "tiny", before=fail).error()
    assert "--shm-size" in error and error.endswith(SHARING)
