"""Distillation and a mixture's LM heads against the dense float64 reference, with a `transformers` teacher."""

from dataclasses import replace

import numpy as np
import pytest
from torch.utils.flop_counter import FlopCounterMode

from megabpdec.model.flops import PASSES, flops_per_token, training_flops
from megabpdec.model.init import shapes, with_heads_of
from megabpdec.model.teacher import Teacher
from megabpdec.objectives import groups
from megabpdec.objectives.batch import Capacity
from megabpdec.objectives.preview import unpack_sequences
from megabpdec.objectives.registry import ObjectiveSpec
from megabpdec_kernels import cross_entropy
from tests.jobs import slow
from tests.model.dense import Dense, Distillation
from tests.model.test_objectives import first_step, loss_of
from tests.models import model_with, rough_weights
from tests.objectives.cases import CASES, prepared
from tests.teachers import TWO_HEADS, save_teacher

OTHER_KINDS = (
    "objective.mixture={permutation:\t{distill:\tfalse,head:\tb},mlm:\t{share:\t2,unit:\tword},"
    "causal:\t{distill:\tfalse},more:\t{kind:\tmlm,rate:\t0.4,head:\tb,share:\t4}} objective.export_head=b"
)


def distilling(run, weights):
    source = run.teacher
    teacher = model_with(
        source.architecture, {name: source.read(name).double() for name in shapes(source.architecture)}
    )
    student = model_with(run.architecture, weights)
    student.teacher = Teacher(teacher.eval().requires_grad_(False), run.config.distill, slice(None))
    return student


# The classes with RoPE or RMSNorm compute those in fp32 even in a float64 model.
@pytest.mark.parametrize(
    ("teacher", "settings", "tolerance"),
    [
        ("bert", "", 1e-12),
        ("bert", f"{TWO_HEADS} {CASES['nsp']} model.family=megatron", 1e-12),
        ("modernbert", f"{TWO_HEADS} model.family=ultrabert model.window=0", 1e-6),
        ("modernbert", OTHER_KINDS, 1e-6),
        slow("roberta", f"{CASES['sop']} model.family=albert model.embedding_size=8", 1e-12),
        slow("albert", f"{CASES['emd']} objective.hide=mask", 1e-12),
        slow("distilbert", "model.family=modern data.format=full-sentences", 1e-12),
        slow("megatron-bert", TWO_HEADS, 1e-12),
        slow("eurobert", f"{TWO_HEADS} model.family=eurobert", 1e-6),
        slow("ultrabert", "", 1e-6),
    ],
)
@pytest.mark.parametrize("capacity", [Capacity(9, 8), Capacity()], ids=["padded", "unpadded"])
def test_loss_and_every_gradient(trainings, tokenizer, tmp_path, monkeypatch, teacher, settings, tolerance, capacity):
    """`-s` shows the differences."""
    for module in (cross_entropy, groups):
        monkeypatch.setattr(module, "MAX_CHUNK_ROWS", 16)
    hf_model = save_teacher(tmp_path, tokenizer, teacher).double()
    run = prepared(trainings, f"{settings} distill.teacher={tmp_path} distill.weight=0.7 distill.temperature=2")
    batch, weights = first_step(run, capacity), rough_weights(run.architecture)
    ours = distilling(run, weights)
    dense = Dense(run.architecture, run.tokenizer, weights, distillation=Distillation(hf_model, 0.7, 2))
    loss, expected = loss_of(ours, batch), dense.step_loss(unpack_sequences(batch), run.config.objective.components)
    loss.backward()
    expected.backward()
    gaps = [(weight.grad - dense.weights[name].grad).abs().max().item() for name, weight in ours.named_weights()]
    print(f"\n{teacher}: loss {abs(loss - expected).item():.1e}, gradients {max(gaps):.1e}")
    assert abs(loss - expected) < tolerance and all(gap < tolerance for gap in gaps)


def test_flops_count_each_target_once_and_the_teachers_forward_pass(trainings, tokenizer, tmp_path):
    save_teacher(tmp_path, tokenizer, "bert")
    plain = f"{TWO_HEADS} data.format=full-sentences"
    run, alone = prepared(trainings, f"{plain} distill.teacher={tmp_path}"), prepared(trainings, plain)
    samples = run.train_data.read(np.arange(8))
    batch, student = run.objective(samples, Capacity()), distilling(run, rough_weights(run.architecture))
    with FlopCounterMode(display=False) as counter:
        loss_of(student, batch).backward()
    attention = PASSES * 4 * 32 * (batch.key_limits[[0, 0, 1]].sum() + batch.target_key_limits.sum())
    attention += 4 * 48 * 4 * batch.for_teacher.key_limits[0].sum()
    matmuls = sum(
        count
        for name, count in counter.get_flop_counts()["Global"].items()
        if "mm" in str(name) and "bmm" not in str(name)
    )
    assert training_flops(run.architecture, batch) == matmuls + attention

    def expected(run):
        return 8 * 33 * PASSES * sum(flops_per_token(run.architecture, ObjectiveSpec.of(run.config)).values())

    added = training_flops(run.architecture, batch) - training_flops(
        alone.architecture, alone.objective(samples, Capacity())
    )
    assert expected(run) - expected(alone) == pytest.approx(added, rel=0.02)


@pytest.mark.parametrize(
    ("earlier", "later", "sources"),
    [
        ((), ("low", "high"), ["head", "head"]),
        (("low", "high"), ("high", "new", "low"), ["head.extra_high", "head", "head"]),
        (("low", "high"), ("low", "high"), ["head", "head.extra_high"]),
        (("low", "high"), (), ["head"]),
    ],
)
def test_a_head_continues_its_namesake_or_else_the_exported_head(trainings, earlier, later, sources):
    architecture = prepared(trainings, "model.family=megatron").architecture
    earlier, later = (replace(architecture, lm_heads=heads) for heads in (earlier, later))
    origins = {name: with_heads_of(str, earlier, later)(name) for name in shapes(later)}
    assert set(origins.values()) <= shapes(earlier).keys()
    assert [origin for name, origin in origins.items() if name.endswith(".dense.weight")] == [
        f"{head}.dense.weight" for head in sources
    ]
    assert origins["head.decoder_norm.weight"] == "head.decoder_norm.weight"
