"""The examples of a custom objective and decoder, from a folder outside the checkout, and the Python API."""

import os
import runpy
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import megabpdec
from megabpdec.objectives.batch import NO_LABEL
from megabpdec.training.preview import sequences_of
from tests.jobs import PIPELINE_2, SEQUENCE, TENSOR_2, assert_identical, assert_same_run, command
from tests.model.dense import Dense
from tests.objectives.cases import CASES, prepared, words

EXAMPLES = Path(__file__).parents[2] / "examples"
CUSTOM = "objective.kind=rare_tokens:mask_rare_tokens decoder.kind=gated_attention:GatedAttention"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(EXAMPLES, tmp_path / "mine")


@pytest.mark.slow
def test_the_examples_train_alike_on_any_layout_and_after_a_resume(trainings, folder):
    there, settings = {"before": partial(os.chdir, folder)}, f"{CUSTOM} model.family=modern train.steps=4"
    alone, stopped = trainings.run(settings, **there), trainings.run(f"{settings} run.stop_step=2", **there)
    assert_identical(trainings.run(settings, folder=stopped.folder, **there), alone)
    layout = f"{TENSOR_2} {PIPELINE_2} {SEQUENCE} train.micro_batch=3 train.recompute=true"
    assert_same_run(trainings.run(f"{settings} {layout}", 4, **there), alone)

    for edit, message in [
        (("3 * hidden)", "3 * hidden, False)"), "qkv.bias is new, gone"),
        (("tools.dropout", "nn.functional.dropout"), "generator"),
    ]:
        (folder / "gated_attention.py").write_text((EXAMPLES / "gated_attention.py").read_text().replace(*edit))
        assert message in trainings.run(f"{settings} train.steps=5", folder=stopped.folder, **there).outcome.error()


def test_the_encoder_of_a_run_with_a_custom_decoder_exports_to_megatron(trainings, folder, tmp_path):
    settings = f"{CUSTOM} model.family=megatron train.steps=1 train.validate_every=0"
    run = trainings.run(settings, before=partial(os.chdir, folder))
    facts = command("export", run.folder, "--output", tmp_path / "model", "--format", "megatron", "--json").json()
    assert facts["largest_logit_difference"] < 1e-5


def test_the_examples_train_and_resume_and_a_checkpoint_never_imports_them(trainings, folder, tmp_path):
    there = {"before": partial(os.chdir, folder)}
    settings = f"{CUSTOM} model.family=modern train.steps=2 train.validate_every=0"
    stopped = trainings.run(f"{settings} run.stop_step=1", **there)
    alone = trainings.run(settings, folder=stopped.folder, **there)
    assert alone.column("step") == [1, 2]
    for module in folder.glob("*.py"):
        module.write_text("raise SystemExit('imported')")
    facts = command("export", alone.folder, "--output", tmp_path / "model", "--with-decoder", "--json", **there).json()
    assert facts["class"] == "ModernBertForMaskedLM"
    assert command("inspect", alone.folder, "--json", **there).json()["decoder_kind"] == "own"
    trainings.run(
        f"model.init_from={alone.folder} model.family=modern train.steps=1 train.validate_every=0", **there
    ).outcome.check()

    example = megabpdec.Example([2, 50, 4, 60, 3], [NO_LABEL, NO_LABEL, 55, NO_LABEL, NO_LABEL])
    with pytest.raises(ValueError, match="Pass its class"):
        megabpdec.load(alone.folder).logits(example)
    model = megabpdec.load(alone.folder, decoder=runpy.run_path(EXAMPLES / "gated_attention.py")["GatedAttention"])
    assert torch.equal(model.decoder[1].own.gate.weight, alone.tensors()["decoder.1.own.gate.weight"])
    assert not torch.equal(model.logits(example), model.logits(example, from_decoder=False))


@pytest.fixture
def with_code(gapped, tmp_path, monkeypatch):
    """Prepares a run in which `custom` names a new module with this code."""
    monkeypatch.syspath_prepend(tmp_path)

    def prepare(code, settings="objective.kind=custom:f"):
        name = f"custom_{abs(hash(code))}"
        imports = "import numpy as np\nfrom torch import nn\nfrom megabpdec import Example\n"
        (tmp_path / f"{name}.py").write_text(imports + code)
        return prepared(gapped, settings.replace("custom:", f"{name}:"))

    return prepare


def test_turns_express_a_backward_model(gapped, with_code):
    code = "def f(ids, *_): return Example(ids, np.append(-100, ids[:-1]), -np.arange(len(ids)))"
    run, built_in = with_code(code, "objective.kind=custom:f decoder.layers=0"), prepared(gapped, CASES["backward"])
    assert sequences_of(run, 3) == sequences_of(built_in, 3)


def test_growth_shortens_the_samples(with_code):
    code = "def f(ids, *_): return Example(np.repeat(ids, 2), np.repeat(ids, 2))"
    with pytest.raises(megabpdec.UserError, match=r"Raise objective\.growth"):
        with_code(code)
    sequences = sequences_of(with_code(code, "objective.kind=custom:f objective.growth=2"), 1)
    assert max(len(sequence["input_ids"]) for sequence in sequences) == 32


@pytest.mark.parametrize(
    ("code", "section", "message"),
    [
        ("def f(*_): return 1 / 0", "objective", r"raised ZeroDivisionError at .*custom_\d+.py, line 4"),
        ("import not_installed", "objective", "raised ModuleNotFoundError"),
        ("g = 1", "objective", "no function or class named f"),
        ("def f(ids, *_): return ids, ids", "objective", "it is a tuple"),
        ("def f(ids, *_): return Example(ids / 2, ids)", "objective", "32-bit integers"),
        ("def f(ids, *_): return Example(ids, ids[1:])", "objective", "differ in length"),
        ("def f(ids, *_): return Example(ids, ids + 999)", "objective", "outside the vocabulary"),
        ("def f(hidden, heads): return nn.BatchNorm1d(hidden)", "decoder", "running_mean is a buffer"),
        ("def f(hidden, heads): return nn.Sequential(nn.Dropout())", "decoder", "PyTorch's generator"),
        ("f = nn.MultiheadAttention", "decoder", "Call `tools.attend` instead"),
        ("def f(hidden): pass", "decoder", "raised TypeError"),
    ],
)
def test_faults_are_named_before_the_run_starts(with_code, code, section, message):
    with pytest.raises(megabpdec.UserError, match=message):
        with_code(code, f"{section}.kind=custom:f")


def test_a_missing_module(gapped):
    with pytest.raises(megabpdec.UserError, match="working folder or on PYTHONPATH"):
        prepared(gapped, "objective.kind=no_such.module:f")


@pytest.mark.parametrize("settings", ["decoder.unmask=0,1 decoder.mix=1", CASES["emd"], CASES["cross"]])
def test_a_loaded_model_gives_the_dense_loss(gapped, settings):
    trained, run = (
        gapped.run(words(f"{settings} train.steps=2 train.validate_every=0 optimizer.lr=0.05")),
        prepared(gapped, settings),
    )
    model, sequence = megabpdec.load(trained.folder), sequences_of(run, 1)[0]
    dense = Dense(run.architecture, run.tokenizer, {name: w.double() for name, w in trained.tensors().items()})
    ids, labels = sequence["input_ids"], np.array(sequence.get("decoder_labels", sequence["labels"]))
    logits = model.logits(megabpdec.Example(ids, labels))
    loss = F.cross_entropy(logits, torch.tensor(labels[labels != NO_LABEL]), reduction="sum")
    assert loss.item() == pytest.approx(dense.losses(sequence, run.config.objective)[0].item(), rel=1e-5)

    expected = dense.embed(ids)
    for layer in range(len(model.encoder)):
        expected = dense.block(f"encoder.{layer}", expected, expected, torch.tensor(True))
    torch.testing.assert_close(model.encode(ids), expected.float(), rtol=0, atol=1e-4)
