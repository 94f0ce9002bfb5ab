"""Exporting the mean of a run's checkpoints, or its best one."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from megabpdec.checkpoint.format import WEIGHTS, Progress
from megabpdec.checkpoint.manager import CheckpointManager
from megabpdec.checkpoint.writer import CheckpointWriter
from megabpdec.convert.average import open_average
from megabpdec.convert.export import export, export_megatron
from megabpdec.convert.megatron.checkpoint import MegatronLayout
from megabpdec.convert.sources import open_model
from megabpdec.errors import UserError
from megabpdec.model.init import shapes
from tests.convert.helpers import prepared
from tests.jobs import command, overrides

MODERN = "model.family=modern model.window=8"


def write_steps(folder, base_settings, settings, steps, **progress):
    """Checkpoints with unrelated weights, each in the files of two ranks."""
    run = prepared(*base_settings, *overrides(settings))
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        weights = [(name, torch.randn(shape, generator=generator)) for name, shape in shapes(run.architecture).items()]
        metadata = run.checkpoint_metadata(Progress(step=step, **progress))
        writer = CheckpointWriter(CheckpointManager(folder), metadata, "test")
        writer.publish([writer.write(WEIGHTS, rank, dict(weights[rank::2])) for rank in (0, 1)], run.tokenizer, {})
    return folder


def stored_mean(run, steps):
    """Of the tensors that all these steps have, read with safetensors alone."""
    stored = [
        {
            name: tensor
            for file in run.glob(f"checkpoints/step-{step:08}/weights-*")
            for name, tensor in load_file(file).items()
        }
        for step in steps
    ]
    names = set.intersection(*map(set, stored))
    return {name: torch.stack([each[name].double() for each in stored]).mean(0).float() for name in names}


def assert_is_mean(exported, run, steps):
    model, expected = open_model(str(exported)), stored_mean(run, steps)
    found = {name: model.read(name) for name in model.encoder_names()} | model.passthrough
    assert found.keys() == {name for name in expected if "decoder" not in name}
    for name, tensor in found.items():  # Megatron pads the vocabulary
        assert torch.equal(tensor[: len(expected[name])], expected[name]), name


@pytest.fixture(scope="module")
def run(trainings, tmp_path_factory):
    folder, settings = tmp_path_factory.mktemp("run"), "objective.pair=nsp data.format=segment-pair"
    write_steps(folder, trainings.settings, settings, [2, 4, 6, 8], best=[(2, 1.0)])
    return write_steps(folder, trainings.settings, settings, [10], best=[(6, 0.5), (2, 1.0)], handover_steps=1)


def test_an_average_is_the_mean_of_the_stored_tensors(run, tmp_path):
    outcome = command("export", run, "--average", "best,last", "--with-decoder", "--output", tmp_path, "--json")
    facts = json.loads(outcome.check().stdout)
    assert facts["averaged_steps"] == [2, 6, 10] and "step" not in facts
    assert_is_mean(tmp_path, run, [2, 6, 10])
    mean, tensors = stored_mean(run, [2, 6, 10]), load_file(tmp_path / "model.safetensors")
    assert torch.equal(
        tensors["bert.encoder.layer.1.attention.self.key.weight"], mean["encoder.1.attention.qkv.weight"][32:64]
    )
    assert torch.equal(tensors["bert.pooler.dense.weight"], mean["pair.pooler.weight"])
    decoder = load_file(tmp_path / "decoder.safetensors")
    assert torch.equal(decoder["layer.1.output.dense.weight"], mean["decoder.1.mlp.output.weight"])

    card = (tmp_path / "README.md").read_text()
    assert "mean of the checkpoints of steps 2, 6 and 10" in card and "pipeline_tag: feature-extraction" in card
    assert "steps 2 and 6 in this average weren't handed over" in facts["note"] and facts["note"] in card


@pytest.mark.parametrize(
    ("choice", "steps"), [("8, 4", [4, 8]), ("last:3", [6, 8, 10]), ("best", [2, 6]), ("best,6,last:1,10", [2, 6, 10])]
)
def test_each_chosen_step_counts_once(run, choice, steps):
    assert open_average(run, choice).averaged_steps == steps


@pytest.mark.parametrize(("options", "step"), [({"step": "best"}, 6), ({"step": "last"}, 10), ({"average": "4,4"}, 4)])
def test_one_checkpoint_is_exported_as_it_is(run, tmp_path, options, step):
    facts = export(run, tmp_path, **options)
    assert facts["step"] == step and "averaged_steps" not in facts and ("note" in facts) == (step != 10)
    assert_is_mean(tmp_path, run, [step])


def test_an_average_for_megatron(trainings, tmp_path):
    run = write_steps(
        tmp_path / "run",
        trainings.settings,
        "model.family=megatron objective.pair=nsp data.format=segment-pair",
        [3, 5],
        handover_steps=10,
    )
    facts = export_megatron(run, tmp_path / "out", None, MegatronLayout(2, 2), average="last:2")
    assert facts["averaged_steps"] == [3, 5] and "note" not in facts
    assert_is_mean(tmp_path / "out", run, [3, 5])


def test_an_average_of_a_causal_lm_whose_decoder_changed(trainings, tmp_path):
    for step, layers in ((3, 0), (5, 1)):
        settings = f"objective.kind=causal data.format=full-sentences decoder.layers={layers}"
        run = write_steps(tmp_path / "run", trainings.settings, settings, [step])
    assert export(run, tmp_path / "out", average="3,5")["averaged_steps"] == [3, 5]
    embeddings = AutoModelForCausalLM.from_pretrained(tmp_path / "out").get_input_embeddings().weight
    assert torch.equal(embeddings, stored_mean(run, [3, 5])["embeddings.words.weight"])


def test_phases_may_differ_in_what_is_not_exported(trainings, tmp_path):
    run = write_steps(tmp_path / "run", trainings.settings, f"{MODERN} decoder.layers=1", [3])
    write_steps(run, trainings.settings, f"{MODERN} model.max_positions=80", [5])
    with pytest.raises(UserError, match=r"differ in decoder.layers \(1 and 2\)"):
        export(run, tmp_path / "out", with_decoder=True, average="3,5")
    assert list(tmp_path.iterdir()) == [run]
    export(run, tmp_path / "out", average="3,5")
    assert_is_mean(tmp_path / "out", run, [3, 5])


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        (MODERN, "model.rope_theta=500", "model.rope_theta"),
        (MODERN, "model.window=16", r"model.window \(8 and 16\)"),
        ("", "model.max_positions=80", "model.max_positions"),
        ("", "objective.pair=nsp data.format=segment-pair", "sentence-pair head"),
    ],
)
def test_checkpoints_that_compute_differently_are_refused(trainings, tmp_path, family, change, message):
    write_steps(tmp_path, trainings.settings, family, [3])
    write_steps(tmp_path, trainings.settings, f"{family} {change}", [5])
    with pytest.raises(UserError, match=message):
        open_average(tmp_path, "3,5")


def test_the_chosen_checkpoints_are_held_against_pruning(trainings, tmp_path):
    write_steps(tmp_path, trainings.settings, "", [1, 2, 3, 4])
    model, manager = open_average(tmp_path, "1,3"), CheckpointManager(tmp_path)
    manager.prune(4, 1, [])
    assert manager.steps() == [4, 3, 1]
    assert torch.equal(model.read("head.dense.weight"), stored_mean(tmp_path, [1, 3])["head.dense.weight"])


@pytest.mark.parametrize(
    ("where", "options", "message"),
    [
        ("", {"average": "2,3"}, "hasn't kept step 3. It has 2, 4, 6, 8, 10"),
        ("", {"average": "last:6"}, "kept only 2, 4, 6, 8, 10"),
        *(("", {"average": choice}, "It takes steps") for choice in ("", "0,2", "last:0", "2-6", "²")),
        ("checkpoints/step-00000002", {"average": "2,4"}, "isn't a run's folder"),
        ("checkpoints/step-00000002", {"step": "best"}, "isn't a run's folder"),
    ],
)
def test_a_bad_choice_is_refused(run, tmp_path, where, options, message):
    with pytest.raises(UserError, match=message):
        export(run / where, tmp_path / "out", **options)
    assert not any(tmp_path.iterdir())


def test_bad_options_are_refused(trainings, tmp_path):
    run = write_steps(tmp_path / "run", trainings.settings, "", [1])
    for options, message in (
        ("--step best", "checkpoint.keep_best"),
        ("--step 1,2", "use --average"),
        ("--step 1 --average last", "Give one of them"),
    ):
        assert message in command("export", run, "--output", tmp_path / "out", *options.split()).error()


def test_both_networks_of_a_detection_run_are_averaged(trainings, tmp_path):
    run = write_steps(tmp_path / "run", trainings.settings, "objective.kind=rtd model.family=deberta", [1, 2])
    export(run, tmp_path / "out", average="1,2", with_generator=True)
    mean, model, generator = (
        stored_mean(run, [1, 2]),
        open_model(f"{tmp_path}/out"),
        open_model(f"{tmp_path}/out/generator"),
    )
    mean["embeddings.words.weight"] = mean["generator.embeddings.words.weight"] + mean["embeddings.words.delta"]
    found = {name: model.read(name) for name in model.encoder_names()} | model.passthrough
    found |= {f"generator.{name}": generator.read(name) for name in generator.encoder_names()}
    assert "detector.norm.weight" in found
    torch.testing.assert_close(found, {name: mean[name] for name in found})
