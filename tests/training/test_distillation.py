"""Training with a teacher and with several LM heads: every layout, resuming, exporting, and what is refused."""

import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForMaskedLM

import megabpdec
from megabpdec.config import load_config
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError
from megabpdec.objectives.batch import Capacity
from megabpdec.objectives.custom import Example
from megabpdec.objectives.preview import unpack_sequences
from megabpdec.training.preflight import checked_run
from megabpdec.training.preview import sequences_of
from megabpdec.training.setup import prepare
from tests.convert.helpers import PLAIN_MLM, initial_weights, write_run
from tests.jobs import (
    PIPELINE_2,
    SEQUENCE,
    TENSOR_2,
    Trained,
    assert_identical,
    assert_same_run,
    command,
    made_once,
    slow,
)
from tests.model.dense import Dense, Distillation
from tests.model.test_objectives import first_step
from tests.objectives.cases import CASES, PLAIN, prepared, words
from tests.teachers import TWO_HEADS, save_teacher
from tests.training.test_compile import trace_only

SHORT = "train.steps=4 train.validate_every=2 objective.handover=1"


@pytest.fixture(scope="module")
def teacher(common_folder, tokenizer):
    folder = common_folder / "teacher"
    made_once(common_folder / "teacher.made", lambda: bool(save_teacher(folder, tokenizer)))
    return folder


@pytest.fixture(scope="module")
def settings(teacher):
    return words(f"{TWO_HEADS} {SHORT} distill.teacher={teacher} distill.temperature=2")


def assert_same_distillation(run, alone):
    assert_same_run(run, alone)
    for name in ("cross_entropy", "kl_divergence"):
        assert run.column(name) == pytest.approx(alone.column(name), rel=1e-5)


def test_the_first_step_logs_the_dense_references_values(trainings, teacher, settings):
    extra = "model.dropout=0 train.steps=1 objective.handover=0 train.micro_batch=3 train.validate_every=0"
    run, (logged,) = (
        prepared(trainings, f"{TWO_HEADS} distill.teacher={teacher} distill.temperature=2 {extra}"),
        trainings.run([*settings, *extra.split()]).metrics,
    )
    weights = {name: weight.double() for name, weight in initial_weights(run).items()}
    hf_model, sequences = AutoModelForMaskedLM.from_pretrained(teacher).double(), unpack_sequences(first_step(run))

    def dense(weight, objectives=run.config.objective.components):
        model = Dense(run.architecture, run.tokenizer, weights, distillation=Distillation(hf_model, weight, 2))
        return model.step_loss(sequences, objectives), model.weights.values()

    loss, leaves = dense(0.5)
    norm = torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(leaves))]).norm()
    divergence = dense(1, {"low": run.config.objective.components["low"]})[0] / 2**2
    expected = {"loss": loss, "grad_norm": norm, "cross_entropy": dense(0)[0], "kl_divergence": divergence}
    assert {name: logged[name] for name in expected} == pytest.approx(
        {k: v.item() for k, v in expected.items()}, rel=1e-5
    )


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (4, f"{TENSOR_2} {PIPELINE_2} {SEQUENCE} train.recompute=true train.micro_batch=3"),
        slow(4, "parallel.tensor=4"),  # which doesn't divide the teacher's two attention heads
        slow(2, "parallel.zero=2 train.micro_batch=1"),  # so that some micro-batches have nothing for the teacher
        slow(2, "parallel.zero=3 train.micro_batch=2"),
    ],
)
def test_a_layout_gives_the_same_run(trainings, settings, ranks, layout):
    assert_same_distillation(trainings.run([*settings, *layout.split()], ranks), trainings.once(settings))


@pytest.mark.slow
def test_compiled_and_in_bf16(trainings, settings):
    alone = trainings.once(settings)
    assert_same_distillation(trainings.run([*settings, "train.compile=true"], before=trace_only, timeout=900), alone)
    halved = trainings.run([*settings, "train.precision=bf16"])
    for name in ("loss", "cross_entropy", "kl_divergence"):
        assert halved.column(name) == pytest.approx(alone.column(name), rel=2e-2)


def test_a_resumed_run_needs_the_same_teacher_at_any_path(trainings, tokenizer, teacher, settings, tmp_path):
    stopped = trainings.run([*settings, "run.stop_step=2"])
    moved = shutil.copytree(teacher, tmp_path / "moved")
    save_teacher(tmp_path / "retrained", tokenizer, initializer_range=0.03)
    save_teacher(tmp_path / "other-theta", tokenizer, global_rope_theta=778.0)
    for other, message in [
        ("null", "it was"),
        *((tmp_path / name, "other weights") for name in ("retrained", "other-theta")),
    ]:
        config = load_config(
            "tiny", [*trainings.settings, *settings, f"distill.teacher={other}", f"run.dir={stopped.folder}"]
        )
        with pytest.raises(UserError, match=rf"other settings: distill.teacher \(.*{message}"):
            checked_run(config, DistContext(), ["node"])
    resumed = trainings.run([*settings, f"distill.teacher={moved}"], folder=stopped.folder)
    assert_identical(resumed, trainings.once(settings))


def test_the_export_has_the_head_that_validation_reports(trainings, teacher, tmp_path):
    settings = f"{TWO_HEADS} {PLAIN} {SHORT} objective.export_head=high distill.teacher={teacher} optimizer.lr=0.02"
    trained, run = trainings.run(words(settings)), prepared(trainings, settings)
    command("export", trained.folder, "--output", tmp_path / "out").check()
    exported, model = AutoModelForMaskedLM.from_pretrained(tmp_path / "out"), megabpdec.load(trained.folder)
    [(_, _, dataset)] = run.valid_data.entries()
    sequences = unpack_sequences(run.valid_objective(dataset.read(np.arange(11)), Capacity()))

    @torch.no_grad()
    def loss(head_of):
        """Each objective's mean, weighted by its samples. `head_of` names its head, and None is the export."""
        total, batch = 0, run.valid_objective(dataset.read(np.arange(11)), Capacity())
        for sequence in sequences:
            ids, labels, name = (
                torch.tensor(sequence["input_ids"]),
                torch.tensor(sequence["labels"]),
                sequence["objective"],
            )
            if name and head_of:
                logits = model.logits(Example(ids.numpy(), labels.numpy()), head=head_of[name])
            else:
                logits = exported(ids[None]).logits[0, labels >= 0]
            summed = torch.nn.functional.cross_entropy(logits, labels[labels >= 0], reduction="sum")
            total += summed.item() * batch.terms.factors(batch.counts).get(name, 0)
        return pytest.approx(total, rel=1e-5)

    last = trained.metrics[-1]
    assert last["valid_export_loss"] == loss(None) and last["valid_export_loss"] != loss({"low": "low", "high": "low"})
    assert last["valid_loss"] == loss({"low": "low", "high": "high"})  # with no part for the teacher


def test_heads_carry_over_from_another_run(trainings, gapped, tmp_path):
    one = write_run(tmp_path / "one", trainings.settings)
    weights = initial_weights(prepared(trainings, f"{TWO_HEADS} model.init_from={one.folder}"))
    assert torch.equal(weights["head.extra_high.dense.weight"], one.weights["head.dense.weight"])

    two = write_run(tmp_path / "two", trainings.settings, words(TWO_HEADS))
    later = f"{TWO_HEADS} model.init_from={two.folder}"
    weights = initial_weights(prepared(trainings, f"{later} objective.export_head=high"))
    assert torch.equal(weights["head.dense.weight"], two.weights["head.extra_high.dense.weight"])
    assert torch.equal(weights["head.extra_low.vocabulary.bias"], two.weights["head.vocabulary.bias"])
    weights = initial_weights(prepared(gapped, f"{later} model.new_tokenizer=true"))
    assert torch.equal(weights["head.extra_high.vocabulary.bias"], weights["head.vocabulary.bias"])


def test_a_run_teaches_as_its_export_does(trainings, settings, tmp_path):
    folder = trainings.once(settings).folder
    command("export", folder, "--output", tmp_path / "out").check()
    run, export = (prepared(trainings, f"distill.teacher={path}").teacher for path in (folder, tmp_path / "out"))
    assert run.fingerprint == export.fingerprint and not run.architecture.decoder_layers


def test_a_student_with_padding_rows_learns_nothing_from_itself(trainings, tokenizer, tmp_path):
    """Except that those rows are no tokens: the divergence is minus the log of what it gives the others."""
    model = save_teacher(tmp_path / "model", tokenizer, "bert", vocab_size=600)
    data = next(setting for setting in trainings.settings if setting.startswith("data.train="))
    settings = [data, f"model.init_from={tmp_path / 'model'}", f"distill.teacher={tmp_path / 'model'}", *PLAIN_MLM]
    settings += ["train.global_batch=4", "train.validate_every=0", f"run.dir={tmp_path / 'run'}"]
    logged = Trained(tmp_path / "run", command("train", "tiny", *settings)).metrics[0]
    with torch.no_grad():
        sequences = sequences_of(prepare(load_config("tiny", settings), DistContext()), 1)
        logits = torch.cat(
            [model(torch.tensor([s["input_ids"]])).logits[0, torch.tensor(s["labels"]) >= 0] for s in sequences]
        )
    expected = -logits.softmax(1)[:, : tokenizer.vocab_size].sum(1).log().mean()
    assert logged["kl_divergence"] == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (CASES["causal"], "objective.kind=causal that can show it the labels"),
        ("objective.mixture={mlm,permutation}", "`permutation` the setting `distill: false`"),
        ("objective.distill=false", "nothing learns from the teacher"),
        ("data.seq_len=131 model.max_positions=131", "more than the 130 positions"),
        (f"{TWO_HEADS} objective.export_head=null", "objective.export_head=low"),
        (f"{TWO_HEADS} objective.export_head=mid", "Choose from: low, high"),
        (f"{TWO_HEADS} model.family=eurobert model.tie_embeddings=true", "only its word embeddings"),
    ],
)
def test_settings_that_are_refused(trainings, teacher, settings, message):
    with pytest.raises(UserError, match=message):
        prepared(trainings, f"{settings} distill.teacher={teacher}")


def test_teachers_that_are_refused(trainings, gapped, tokenizer, tmp_path):
    save_teacher(tmp_path / "bare", tokenizer, kind=AutoModel)
    save_teacher(tmp_path / "foreign", prepared(gapped, "").tokenizer, vocab_size=600)
    write_run(tmp_path / "causal", trainings.settings, CASES["causal"])
    unfinished = trainings.run("run.stop_step=1 train.validate_every=0")
    messages = {
        tmp_path / "bare": "no masked-LM head",
        tmp_path / "foreign": "another tokenizer",
        tmp_path / "causal": "wasn't trained as a masked LM",
        tmp_path / "absent": "distill.teacher can't be used",
        unfinished.folder: "unfinished, at step 1 of 10",
    }
    for folder, message in messages.items():
        with pytest.raises(UserError, match=message):
            prepared(trainings, f"distill.teacher={folder}")
    assert prepared(trainings, f"distill.teacher={unfinished.checkpoint()}").teacher
