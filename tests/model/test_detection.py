"""Replaced-token detection against the dense float64 reference, and its sampler against the softmax."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import chi2_contingency, chisquare

from megabpdec import _native
from megabpdec.config import load_config
from megabpdec.errors import UserError
from megabpdec.model.detection import Sampler
from megabpdec.objectives.batch import Capacity
from megabpdec.objectives.preview import unpack_sequences
from megabpdec_kernels import cross_entropy
from megabpdec_kernels.sampling import best_candidates
from tests.model.dense import DESIGNS, NO_LABEL, Dense
from tests.model.test_objectives import first_step, loss_of
from tests.model.test_properties import DEBERTA, DEBERTA_DESIGN, LOCAL, LOCAL_DESIGN
from tests.models import architecture_for, model_with, rough_weights
from tests.objectives.cases import prepared

RTD = "objective.kind=rtd objective.rate=0.4 model.export_as=none"
CASES = {
    "deberta-v3": (f"{DEBERTA} decoder.kind=emd generator.layers=2", DEBERTA_DESIGN),
    "electra": (
        "model.family=electra generator.hidden=16 generator.sharing=plain objective.mask_share=0.85 "
        "objective.discriminator_weight=50",
        DESIGNS["electra"],
    ),
    "stopped-with-three-tables": ("model.family=bert", DESIGNS["bert"]),
    "bpdec-generator-with-windows": (f"{LOCAL} decoder.layers=2 objective.hide=targets", LOCAL_DESIGN),
}


def dense_loss(run, weights, design, sequences, sampled):
    """`sampled` has each sequence's ids as the discriminator reads them."""
    architecture = run.architecture
    generator, discriminator = (
        Dense(each, run.tokenizer, {}, design) for each in (architecture.generator, architecture)
    )
    generator.weights = {name.removeprefix("generator."): w for name, w in weights.items() if "generator." in name}
    discriminator.weights = own = {name: w for name, w in weights.items() if "generator." not in name}
    for table in ("embeddings.words", "embeddings.positions", "embeddings.types"):
        if (shared := generator.weights.get(f"{table}.weight")) is not None:
            is_plain = run.config.generator.sharing == "plain"
            own[f"{table}.weight"] = shared if is_plain else shared.detach() + own[f"{table}.delta"]

    logits, is_replaced = [], []
    for sequence, ids in zip(sequences, sampled, strict=True):
        labels, inputs = torch.tensor(sequence["labels"]), torch.tensor(sequence["input_ids"])
        assert torch.equal(ids[labels == NO_LABEL], inputs[labels == NO_LABEL])
        is_replaced.append(ids != labels.where(labels != NO_LABEL, inputs))
        x = discriminator.embed(ids, sequence["token_type_ids"])
        for layer in range(architecture.layers):
            x = discriminator.block(f"encoder.{layer}", x, x, torch.tensor(True))
        x = discriminator.norm("encoder_end.norm", x)
        x = discriminator.norm("detector.norm", x + x[0]) if architecture.family == "deberta" else x
        logits.append(discriminator.linear("detector.classifier", F.gelu(discriminator.linear("detector.dense", x))))
    detection = F.binary_cross_entropy_with_logits(torch.cat(logits)[:, 0], torch.cat(is_replaced).double())
    as_mlm = {"mlm": run.config.objective.components["generator"].model_copy(update={"kind": "mlm"})}
    return generator.step_loss(sequences, as_mlm) + run.config.objective.discriminator_weight * detection


def sampled_ids(model, batch):
    """For each sequence, without padding."""
    with torch.no_grad():
        seen = model.generate(batch)[1]
    lengths = seen.cu_seqlens.diff().tolist()
    pairs = zip(seen.input_ids.long().split(lengths), seen.key_limits[0].split(lengths), strict=True)
    return [ids for ids, limits in pairs if limits.any()]


@pytest.mark.parametrize("name", CASES)
def test_loss_and_every_gradient(gapped, name):
    settings, design = CASES[name]
    run = prepared(gapped, f"{settings} {RTD}")
    batch, weights = first_step(run), rough_weights(run.architecture)
    ours, theirs = model_with(run.architecture, weights), {n: w.clone().requires_grad_() for n, w in weights.items()}
    loss, expected = (
        loss_of(ours, batch),
        dense_loss(run, theirs, design, unpack_sequences(batch), sampled_ids(ours, batch)),
    )
    assert loss.item() == pytest.approx(expected.item(), abs=1e-9, rel=0)

    loss.backward()
    expected.backward()
    gradients = {name: parameter.grad for name, parameter in ours.named_weights()}
    torch.testing.assert_close(gradients, {name: w.grad for name, w in theirs.items()}, rtol=0, atol=1e-9)


@pytest.mark.parametrize("sharing", ["gdes", "plain"])
def test_the_discriminators_gradient_reaches_the_generator_only_through_plain_sharing(gapped, sharing):
    run = prepared(gapped, f"model.family=bert {RTD} generator.sharing={sharing}")
    model = model_with(run.architecture, rough_weights(run.architecture))
    model(first_step(run))["loss/discriminator"].backward()
    reached = {name for name, weight in model.named_weights() if weight.grad is not None and weight.grad.any()}
    tables = {f"embeddings.{table}" for table in ("words", "positions", "types")}
    expected = {f"generator.{table}.weight" for table in tables} if sharing == "plain" else set()
    assert {name for name in reached if name.startswith("generator.")} == expected
    assert sharing == "plain" or {f"{table}.delta" for table in tables} < reached


def test_a_samples_replacements_do_not_depend_on_its_batch_or_on_the_chunks(gapped, monkeypatch):
    run = prepared(gapped, RTD)
    model = model_with(run.architecture, rough_weights(run.architecture))
    together = sampled_ids(model, first_step(run))
    monkeypatch.setattr(cross_entropy, "MAX_CHUNK_ROWS", 8)
    alone = [sampled_ids(model, run.objective(run.train_data.read(np.array([i])), Capacity())) for i in range(8)]
    assert torch.equal(torch.cat(together), torch.cat([ids for sample in alone for ids in sample]))


def test_a_generator_that_is_sure_of_a_token_samples_it(gapped):
    run = prepared(gapped, f"{RTD} objective.hide=targets")
    batch, weights = first_step(run), rough_weights(run.architecture)
    token = int(batch.labels[0])
    weights["generator.head.vocabulary.bias"][token] = 100
    _, seen, is_replaced = model_with(run.architecture, weights).generate(batch)
    written = batch.for_discriminator
    assert torch.equal(
        seen.input_ids, written.input_ids.where(written.input_ids != run.tokenizer.id_of("mask_token"), token)
    )
    assert is_replaced.sum() == ((batch.labels != NO_LABEL) & (batch.labels != token)).sum()


def test_samples_follow_the_softmax_and_neighbours_are_independent():
    logits = torch.linspace(0, -7, 50)[torch.randperm(50, generator=torch.Generator().manual_seed(0))]
    seeds = torch.from_numpy(_native.site_seeds(1, 2, 1, 200_000))
    samples = best_candidates(logits.expand(len(seeds), -1), seeds, Sampler(50).vocab_seeds)[1]
    expected = logits.double().softmax(0) * len(seeds)
    assert chisquare(samples.bincount(minlength=50), expected).pvalue > 0.01
    pairs = (samples[0::2] % 5 * 5 + samples[1::2] % 5).bincount().view(5, 5)
    assert chi2_contingency(pairs).pvalue > 0.01


def test_the_defaults_are_a_plain_generator_of_half_the_depth():
    config = load_config("tiny", ["objective.kind=rtd"])
    encoder = architecture_for(config)
    assert encoder.generator == replace(encoder.encoder_only(), layers=2) and encoder.stops_gradient
    objective = config.objective
    assert (objective.hide, objective.mask_share, objective.discriminator_weight) == ("none", 1, 10)
    assert not config.needs_handover and config.checkpoint.best_metric == "valid_loss"
    assert load_config("deberta-v3-base", ["objective.kind=mlm"]).decoder.kind == "bpdec"
    assert load_config("tiny-rtd", ["decoder.kind=emd"]).decoder.layers == 2
    generator = architecture_for(load_config("electra-base", ["model.layers=8"])).generator
    assert (generator.layers, generator.hidden, generator.embedding_size) == (4, 256, 768)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("objective.mixture={mlm: 1}", "can't be in a mixture"),
        ("generator.hidden=48", "multiple of 32"),
        ("generator.init_from=x", "needs the discriminator"),
        ("distill.teacher=x", "can't have a teacher"),
        ("phases={a: {train: {steps: 1}}, b: {train: {steps: 1}, objective: {kind: mlm}}}", "for the whole run"),
    ],
)
def test_settings_that_cannot_go_with_detection_are_refused(setting, message):
    with pytest.raises(UserError, match=message):
        architecture_for(load_config("tiny", ["objective.kind=rtd", setting]))
