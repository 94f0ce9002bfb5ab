"""torch.compile must give the same run, and must not recompile after warm-up. A graph break is an error in itself."""

import itertools

import pytest

from tests.jobs import assert_same_run
from tests.objectives.cases import CASES

WINDOWS = "model.layers=4 model.window=6"


def forbid_compiling_after_warm_up():
    import torch

    from megabpdec.training.trainer import Trainer

    validate, calls = Trainer.validate, itertools.count()

    def validate_then_forbid(trainer):
        metrics = validate(trainer)
        if next(calls):  # the first comes before any step
            torch.compiler.set_stance("fail_on_recompile")
        return metrics

    Trainer.validate = validate_then_forbid


def trace_only():
    """Everything but generating the kernels, which takes a minute on a CPU."""
    from megabpdec_kernels.fusion import compile_settings

    compile_settings().update(backend="aot_eager", options=None)
    forbid_compiling_after_warm_up()


def test_a_small_compiled_model_gives_the_same_run(trainings):
    settings = "model.layers=1 decoder.layers=0 train.steps=3 train.validate_every=0"
    compiled = trainings.run(f"{settings} train.compile=true", before=trace_only)
    assert_same_run(compiled, trainings.run(settings))
    assert "compiler    torch.compile is on" in compiled.outcome.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("model.layers=9", "train.recompute=true"),
        (f"{CASES['emd']} {CASES['nsp']} model.family=modern", ""),
        (CASES["cross"], ""),
        (f"{WINDOWS} model.family=ultrabert model.kv_heads=2 model.layer_groups=2 model.export_as=none", ""),
        (CASES["permutation"], ""),
        ("model.layers=9", "parallel.tensor=2 parallel.sequence=true"),
    ],
)
def test_compiled_layers_give_the_same_run(gapped, model, layout):
    ranks, model = 2 if "tensor" in layout else 1, f"{model} objective.handover=2"
    compiled = gapped.run(f"{model} {layout} train.compile=true", ranks, before=trace_only, timeout=900)
    assert_same_run(compiled, gapped.once(model))
    assert "torch.compile" in compiled.outcome.stderr


@pytest.mark.parametrize(("setting", "cause"), [("parallel.zero=3", "ZeRO 3"), ("model.kernels=torch", "attention")])
def test_what_cannot_be_compiled_is_refused(trainings, setting, cause):
    assert cause in trainings.run(f"train.compile=true {setting}").outcome.error()
