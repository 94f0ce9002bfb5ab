"""The real `train` command on "cuda" in every layout. Each run's NCCL calls are replayed too."""

import pytest
import torch

from tests.cuda.probes import inspect_memory
from tests.cuda.runs import WITHOUT_VALUES
from tests.teachers import save_teacher

TENSOR, PIPELINE = "parallel.tensor=2", "parallel.pipeline=2"
SEQUENCE = f"{TENSOR} parallel.sequence=true"
LAMB = "optimizer.name=lamb optimizer.lr=0.01"
MUON, STABLE_ADAMW = "optimizer.name=muon", "optimizer.name=stable_adamw"
# One model with every property that changes what runs on the device, since each further model costs two more runs.
MIXED = (
    "model.family=eurobert model.export_as=none model.kv_heads=1 model.window=22 model.layer_types=[local] "
    "model.layers=2 model.layer_groups=1 model.embedding_size=10 model.relative_terms=[bias,c2p,p2c]"
)
PHASES = (
    "train.steps=null train.initial_batch=4 train.batch_rampup=1 phases.a.train.steps=3 "
    "phases.b.train.steps=2 phases.b.data.seq_len=40 phases.b.decoder.layers=1"
)


def assert_sound(run, ranks, layout):
    assert [facts["opened"] for facts in run.reports] == [[rank] for rank in range(ranks)], "one device for each rank"
    if "zero=3" not in layout:  # which is never compiled, and eager kernels look at each address
        assert [facts["misaligned"] for facts in run.reports] == [[]] * ranks
    assert ranks == 1 or any(call.count and call.size > 1 for call in run.calls)


@pytest.mark.parametrize(
    ("model", "ranks", "layout"),
    [
        ("", 1, ""),
        (PHASES, 2, "train.micro_batch=2"),
        ("", 2, "parallel.zero=2 train.micro_batch=2"),
        ("", 2, "parallel.zero=3 train.recompute=true"),
        ("", 2, "parallel.offload=true"),
        ("", 2, "parallel.offload=true parallel.zero=2 train.micro_batch=2"),
        ("", 2, "parallel.offload=true parallel.zero=3"),
        ("", 2, TENSOR),
        ("", 2, f"{SEQUENCE} train.recompute=true"),
        ("", 3, "parallel.pipeline=3 train.micro_batch=2"),
        ("", 4, f"{SEQUENCE} parallel.zero=2"),
        ("", 4, f"{TENSOR} parallel.zero=3"),
        ("", 8, f"{SEQUENCE} {PIPELINE} train.micro_batch=2"),
        (LAMB, 2, "parallel.zero=2"),
        (LAMB, 4, f"{TENSOR} {PIPELINE} train.micro_batch=4"),
        (MUON, 4, TENSOR),
        (STABLE_ADAMW, 2, "parallel.zero=2"),
        (MIXED, 2, f"{PIPELINE} train.micro_batch=4 train.recompute=true"),
    ],
)
def test_a_layout_gives_the_run_of_one_cpu_process(toy, model, ranks, layout):
    run, alone = toy.on_cuda(f"{model} {layout}", ranks), toy.on_cpu(model)
    assert "attention   Triton" in run.outcome.stderr
    assert run.column("tokens") == alone.column("tokens")
    for name, tolerance in {"loss": 1e-5, "valid_loss": 1e-5, "grad_norm": 1e-4}.items():
        assert run.column(name) == pytest.approx(alone.column(name), rel=tolerance)
    torch.testing.assert_close(run.tensors(), alone.tensors(), rtol=0, atol=1e-4)
    assert_sound(run, ranks, layout)


@pytest.mark.parametrize(
    ("precision", "ranks", "layout"),
    [
        ("bf16", 2, "train.micro_batch=2"),
        ("bf16", 2, "parallel.zero=3"),
        ("bf16", 2, f"{PIPELINE} parallel.offload=true train.micro_batch=4"),
        ("fp16", 2, "parallel.zero=2"),
        ("fp16", 4, f"{SEQUENCE} {PIPELINE} train.micro_batch=4"),
    ],
)
def test_half_precision_tracks_fp32(toy, precision, ranks, layout):
    run, alone = toy.on_cuda(f"train.precision={precision} {layout}", ranks), toy.on_cpu("")
    assert f"precision   {precision}" in run.outcome.stderr
    tolerance = {"bf16": 1, "fp16": 0.15}[precision]
    assert run.column("loss") == pytest.approx(alone.column("loss"), rel=1e-3 * tolerance)
    assert run.column("grad_norm") == pytest.approx(alone.column("grad_norm"), rel=2e-2 * tolerance)
    assert_sound(run, ranks, layout)


def test_distillation_with_two_heads_gives_the_run_of_one_cpu_process(toy, tokenizer, tmp_path):
    save_teacher(tmp_path, tokenizer)
    mixture = '{"mlm":3,"high":{"kind":"mlm","rate":0.5,"head":"high","distill":false}}'
    model = f"objective.mixture={mixture} objective.export_head=default distill.teacher={tmp_path}"
    run, alone = toy.on_cuda(f"{model} {SEQUENCE}", 2), toy.on_cpu(model)
    for name in ("loss", "kl_divergence", "grad_norm", "valid_export_loss"):
        assert run.column(name) == pytest.approx(alone.column(name), rel=1e-4)
    assert_sound(run, 2, SEQUENCE)


@pytest.mark.parametrize("layout", [TENSOR, SEQUENCE, f"{PIPELINE} train.micro_batch=4"])
def test_compiled_ranks_agree_on_their_calls(toy, layout):
    """Without values, since compiled kernels don't run. test_counts.py compiles ZeRO 1 and 2."""
    settings = f"train.compile=auto train.precision=auto train.validate_every=0 decoder.layers=1 {layout}"
    run = toy.on_cuda(settings, 2, probes=[*WITHOUT_VALUES, inspect_memory])
    assert "compiler    torch.compile is on" in run.outcome.stderr and "precision   bf16" in run.outcome.stderr
    assert run.status["state"] == "finished"
    assert_sound(run, 2, layout)
