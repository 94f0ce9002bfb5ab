"""The hand-over trains the model as transformers will run it after export."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForMaskedLM

from megabpdec.checkpoint.manager import open_checkpoint
from megabpdec.config import load_config
from megabpdec.convert.export import export
from megabpdec.distributed.context import DistContext
from megabpdec.objectives.batch import NO_LABEL, Capacity
from megabpdec.objectives.preview import unpack_sequences
from megabpdec.training.preview import sequences_of
from tests.jobs import PIPELINE_2, TENSOR_2, assert_same_run
from tests.objectives.cases import CASES, prepared

SHORT = "model.dropout=0 objective.handover=2 checkpoint.milestones=8"


def hf_loss(folder, sequences):
    model = AutoModelForMaskedLM.from_pretrained(folder)
    with torch.no_grad():
        logits = torch.cat([model(torch.tensor([sequence["input_ids"]])).logits[0] for sequence in sequences])
    labels = torch.tensor([label for sequence in sequences for label in sequence["labels"]])
    return F.cross_entropy(logits, labels, ignore_index=NO_LABEL).item()


@pytest.mark.parametrize("model", ["", pytest.param("model.family=modern", marks=pytest.mark.slow), "decoder.kind=emd"])
def test_a_handover_step_has_the_loss_of_the_exported_model(trainings, tmp_path, model):
    settings = f"{SHORT} {model} optimizer.lr=0.03".replace("  ", " ")
    trained, run = trainings.once(settings), prepared(trainings, settings)
    export(trained.folder, tmp_path / "model", 8)
    assert trained.column("loss")[8] == pytest.approx(hf_loss(tmp_path / "model", sequences_of(run, 9)), rel=1e-5)

    export(trained.folder, tmp_path / "last")
    validation = unpack_sequences(run.valid_objective(run.valid_data.read(range(11)), Capacity()))
    last = trained.metrics[-1]
    assert last["valid_export_loss"] == pytest.approx(hf_loss(tmp_path / "last", validation), rel=1e-5)
    assert model or last["valid_export_loss"] != pytest.approx(last["valid_encoder_loss"], rel=1e-5)


def test_it_changes_no_step_before_it(trainings):
    usual, without = trainings.once(), trainings.run("objective.handover=0")
    assert usual.results[:9] == without.results[:9] and usual.column("loss")[9] != without.column("loss")[9]
    assert "in the last 1 step\n" in usual.outcome.stderr and "hand-over   none" in without.outcome.stderr


@pytest.mark.slow
def test_it_is_the_same_on_any_layout(trainings):
    settings = "objective.handover=2 train.micro_batch=4"
    assert_same_run(trainings.run(f"{settings} {TENSOR_2} {PIPELINE_2}", 4), trainings.run(settings))


def handover_steps(preset, settings=""):
    config = load_config(preset, ["train.steps=2000", *settings.split()])
    return [step for step in range(1, 2001) if config.hands_over_at(step)]


@pytest.mark.parametrize("preset", ["tiny", "bpdec-base", "emd-base", "modern-base", "continue"])
def test_it_is_on_by_default_and_one_setting_turns_it_off(preset):
    assert set(range(1961, 2001)) < set(handover_steps(preset))
    assert handover_steps(preset, "objective.handover=0") == []


def test_a_checkpoint_from_the_middle_is_handed_over_once_it_has_had_enough(trainings):
    assert handover_steps("tiny")[:3] == [220, 240, 260]
    settings = "train.steps=40 objective.handover_every=2 checkpoint.milestones=22,24 run.stop_step=24"
    folder = trainings.run(f"{settings} train.validate_every=0 train.global_batch=1").folder
    assert [open_checkpoint(folder, step, DistContext()).metadata.is_handed_over for step in (22, 24)] == [False, True]


@pytest.mark.parametrize("settings", ["decoder.layers=0 objective.hide=none", CASES["causal"], CASES["cross"]])
def test_a_model_that_trains_as_it_ships_needs_none(settings):
    assert handover_steps("tiny", settings) == []
