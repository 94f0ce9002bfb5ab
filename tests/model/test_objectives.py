"""Every objective's loss and gradients against its dense definition, and what each prediction can see."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from megabpdec.model.init import shapes
from megabpdec.objectives.batch import NO_LABEL, Capacity
from megabpdec.objectives.preview import unpack_sequences
from tests.model.dense import Dense, masks
from tests.models import model_with, rough_weights
from tests.objectives.cases import CASES, prepared, words


def first_step(run, capacity=Capacity(9, multiple=8)):  # noqa: B008
    return run.objective(run.train_data.read(np.arange(8)), capacity)


def loss_of(model, batch):
    factors = batch.terms.factors(batch.counts)
    if len(factors) == 1:
        return model(batch)["loss"] / batch.counts["targets"]
    return model(replace(batch, term_weights=torch.tensor(list(factors.values()), dtype=torch.float64)))["loss"]


def every_case_in_every_family():
    """In the quick suite, the families take the cases in turn."""
    for index, (case, settings) in enumerate((CASES | {"emd-nsp": f"{CASES['nsp']} {CASES['emd']}"}).items()):
        for turn, family in enumerate(["bert", "megatron", "modern"]):
            marks = [] if index % 3 == turn else pytest.mark.slow
            yield pytest.param(settings, family, id=f"{case}-{family}", marks=marks)


@pytest.mark.parametrize(("settings", "family"), list(every_case_in_every_family()))
def test_loss_and_every_gradient(gapped, settings, family):
    run = prepared(gapped, f"{settings} model.family={family}")
    batch, weights = first_step(run), rough_weights(run.architecture)
    ours, dense = model_with(run.architecture, weights), Dense(run.architecture, run.tokenizer, weights)
    loss, expected = loss_of(ours, batch), dense.step_loss(unpack_sequences(batch), run.config.objective.components)
    assert loss.item() == pytest.approx(expected.item(), abs=1e-9, rel=0)

    loss.backward()
    expected.backward()
    gradients = {name: parameter.grad for name, parameter in ours.named_weights()}
    torch.testing.assert_close(gradients, {name: w.grad for name, w in dense.weights.items()}, rtol=0, atol=1e-9)


@pytest.mark.parametrize("case", ["nsp", "ul2", "mixture"])
def test_the_engine_weighs_the_terms_as_defined(gapped, case):
    settings = f"{CASES[case]} model.dropout=0 train.steps=1 train.micro_batch=3 train.validate_every=0"
    run, (logged,) = prepared(gapped, settings), gapped.run(words(settings)).metrics
    weights = {name: run.start.weights(name).double() for name in shapes(run.architecture)}
    dense = Dense(run.architecture, run.tokenizer, weights)
    expected = dense.step_loss(unpack_sequences(first_step(run)), run.config.objective.components)
    expected.backward()
    norm = torch.cat([weight.grad.flatten() for weight in dense.weights.values()]).norm()
    assert (logged["loss"], logged["grad_norm"]) == pytest.approx((expected.item(), norm.item()), rel=1e-5)


@pytest.mark.parametrize("case", [case for case in CASES if case not in ("mixture", "ul2")])
@torch.no_grad()
def test_a_token_changes_exactly_the_predictions_that_may_see_it(gapped, case):
    unmask = "decoder.unmask=0,0" if case == "nsp" else ""
    run = prepared(gapped, f"{CASES[case]} model.family=modern {unmask}")
    batch, model = first_step(run, Capacity()), model_with(run.architecture, rough_weights(run.architecture))
    (objective,), sequence = run.config.objective.components.values(), unpack_sequences(batch)[0]
    key_tokens = (
        torch.arange(batch.cu_seqlens[1]) if batch.key_indices is None else batch.key_indices[: batch.key_cu_seqlens[1]]
    )
    num_targets, before = int(batch.target_cu_seqlens[1]), model.run_layers(batch)["decoded"]

    def changed_by(ids, index):
        original = int(ids[index])
        ids[index] = 100 + (original == 100)
        changed = (model.run_layers(batch)["decoded"] != before).any(1)
        ids[index] = original
        assert not changed[num_targets:].any(), "attention stays inside a sequence"
        return changed[:num_targets].tolist()

    if case == "cross":
        for index in range(num_targets):
            assert changed_by(batch.target_ids, index) == [target >= index for target in range(num_targets)]
        return
    target_positions = batch.positions[batch.target_indices[:num_targets]]
    may_see = masks(sequence, objective, run.tokenizer)[1]
    if objective.kind == "mlm":
        may_see = may_see | torch.eye(len(may_see), dtype=torch.bool)  # a hidden token still reads itself
    assert (batch.labels[:num_targets] != NO_LABEL).sum() > 1
    for index in key_tokens.tolist():
        assert changed_by(batch.input_ids, index) == may_see[target_positions, batch.positions[index]].tolist()


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[] if case in ("nsp", "permutation", "cross") else pytest.mark.slow) for case in CASES],
)
def test_through_the_triton_kernel_with_dropout(gapped, case):
    from megabpdec_kernels.attention.triton_attention import triton_attention

    small = "model.layers=1 model.hidden=16 model.heads=1"
    if "decoder.layers" not in CASES[case]:
        small += " decoder.layers=1"
    run = prepared(gapped, f"{CASES[case]} {small} train.global_batch={8 if case == 'mixture' else 2}")
    batch = run.objective(run.train_data.read(np.array(run.samples(1))), Capacity(multiple=8))
    device, weights = "cuda" if torch.cuda.is_available() else "cpu", rough_weights(run.architecture, torch.float32)
    results = []
    for options in ({}, {"attend": triton_attention}):
        model = model_with(run.architecture, weights, dropout=0.1, **options).to(device)
        loss = model(batch.to(device))["loss"] / batch.counts["targets"]
        results.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
