"""Steps that aren't finite, and steps that don't fit in memory."""

import math

import pytest
import torch

from megabpdec.config import load_config
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError
from megabpdec.training.out_of_memory import explain_out_of_memory
from tests.sabotage import STEP, at


def spoil_a_gradient(engine, *_):
    def once(gradient):
        hook.remove()
        return gradient * math.nan

    name = next(name for name in engine.parameters if name.endswith("mlp.up.bias"))
    hook = engine.parameters[name].register_hook(once)


def spoil_the_loss_alone(engine, *_):
    def once(module, given, sums):
        hook.remove()
        return sums | {"loss": sums["loss"] + math.inf}

    hook = engine.model.register_forward_hook(once)


@pytest.mark.parametrize(
    ("layout", "spoil"),
    [
        ("", spoil_the_loss_alone),
        ("parallel.zero=2 train.precision=bf16", spoil_a_gradient),
        pytest.param("parallel.zero=3", spoil_a_gradient, marks=pytest.mark.slow),
        pytest.param("parallel.tensor=2", spoil_a_gradient, marks=pytest.mark.slow),
        ("parallel.pipeline=2", spoil_a_gradient),
    ],
)
def test_a_step_that_is_not_finite_on_one_rank_changes_nothing_on_any(trainings, layout, spoil):
    settings = f"{layout} train.steps=3 checkpoint.milestones=1,2 train.validate_every=0"
    run = trainings.run(settings, 2, before=at(STEP, spoil, call=2, rank=1))
    assert [norm is None for norm in run.column("grad_norm")] == [False, True, False]
    assert "Step 2 changed nothing" in run.outcome.stderr
    for kind in ("weights", "exp_avg", "exp_avg_sq"):
        torch.testing.assert_close(run.tensors(kind, 2), run.tensors(kind, 1), rtol=0, atol=0)
        assert all(tensor.isfinite().all() for tensor in run.tensors(kind, 3).values())


def test_a_run_of_bad_steps_saves_nothing_and_keeps_the_state_from_before_the_damage(trainings):
    """Step 3 has a finite gradient and wrecks the weights."""
    settings = "optimizer.warmup=0 train.steps=40 checkpoint.every=1 checkpoint.keep=1 train.validate_every=0"
    good = trainings.run(f"{settings} run.stop_step=2")
    run = trainings.run(f"{settings} optimizer.lr=1e30", folder=good.folder)
    assert "has not been finite for 20 steps" in run.outcome.error()
    assert run.kept == ["step-00000002", "step-00000003"]


def ask_for_too_much(*_):
    torch.empty(1 << 60, dtype=torch.uint8)


def test_running_out_of_memory_on_one_rank(trainings):
    settings = "train.recompute=true train.validate_every=0"
    error = trainings.run(settings, 2, before=at(STEP, ask_for_too_much, 2, rank=1)).outcome.error()
    assert "Rank 1 " in error and f"Out of main memory, asking for {1 << 60} bytes" in error
    assert "train.micro_batch (now 8)" in error and "parallel.zero=3" in error and "recompute" not in error


@pytest.mark.parametrize(
    ("error", "helpful", "useless"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0"), "2.00 GiB", "background"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"), "parallel.offload=true", "zero"),
        (MemoryError(), "checkpoint.background=false", "micro_batch"),
    ],
)
def test_the_advice_on_a_gpu_machine_depends_on_which_memory_is_full(monkeypatch, error, helpful, useless):
    monkeypatch.setattr(DistContext, "device", torch.device("cuda"))
    with (
        pytest.raises(UserError, match=helpful) as caught,
        explain_out_of_memory(load_config("tiny", []), DistContext()),
    ):
        raise error
    assert useless not in str(caught.value)
