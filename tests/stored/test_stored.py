"""What each release stored must open in this one. The folders beside this file never change."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from pydantic import TypeAdapter
from transformers import AutoModelForPreTraining

import megabpdec
from megabpdec.config import load_config
from megabpdec.config.migration import arm_from_version_3, checkpoint_from_version_2
from megabpdec.data.indexed_dataset import open_dataset
from megabpdec.data.tokenizer import load_tokenizer
from megabpdec.distributed.context import DistContext
from megabpdec.model.architecture import Architecture
from megabpdec.model.families import FAMILIES
from megabpdec.training import preflight
from megabpdec.utils.files import VersionedJson
from tests.datasets import ids_of
from tests.jobs import TIMINGS, command, rare, slow
from tests.models import architecture_for

HERE = "data.tokenizer=tokenizer"  # the dataset records where its tokenizer was
OLDEST, *LATER = sorted(Path(__file__).parent.glob("version-*"))


def marked(folders):
    """The oldest goes through the most migrations, and the newest through the fewest. Those between are `rare`."""
    ends = (folders[0], folders[-1])
    return [folder if folder == OLDEST else (slow if folder in ends else rare)(folder) for folder in folders]


@pytest.fixture(params=marked([OLDEST, *LATER]), ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    """A copy, which is the working folder."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    return tmp_path / "copy"


def only(*folders):
    """For what only these versions have, or what hasn't changed since them."""
    return pytest.mark.parametrize("stored", marked(folders), indirect=True, ids=lambda path: path.name)


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@only(OLDEST, LATER[0])
def test_the_dataset_holds_its_text_and_can_be_merged(stored):
    dataset, tokenizer = open_dataset("data"), load_tokenizer("tokenizer")
    assert dataset.metadata["tokenizer"]["fingerprint"] == tokenizer.fingerprint
    sentences = [sentence for document in lines_of(stored / "text.jsonl") for sentence in document]
    assert [tokenizer.backend.decode(ids_of(dataset, index).tolist()) for index in range(160)] == sentences
    assert command("merge", "data", "--output", "merged", "--json").json()["documents"] == 40


def assert_resumes(config, folder, expected_metrics, *settings):
    command("train", config, "data.train=data", HERE, f"run.dir={folder}", "run.stop_step=null", *settings).check()
    for found, expected in zip(lines_of(Path(folder, "metrics.jsonl")), lines_of(Path(expected_metrics)), strict=True):
        kept = {name: value for name, value in expected.items() if name not in TIMINGS}
        assert {name: found[name] for name in kept} == {
            name: value and pytest.approx(value, rel=1e-4) for name, value in kept.items()
        }


@pytest.mark.parametrize("config", ["mine.yaml", "run/config.resolved.yaml"])
def test_the_run_goes_on_with_the_same_samples_masks_dropout_and_moments(stored, config):
    assert_resumes(config, "run", "expected.jsonl")


@only(*LATER[1:])
def test_the_run_with_odd_properties_goes_on(stored):
    assert_resumes("odd/config.resolved.yaml", "odd", "odd.expected.jsonl")


@only(*LATER[2:])
def test_the_run_with_phases_muon_and_a_teacher_goes_on(stored):
    teacher = "distill.teacher=run/checkpoints/step-00000003"
    assert_resumes("phased/config.resolved.yaml", "phased", "phased.expected.jsonl", teacher)


@only(*LATER[4:])
def test_the_run_with_a_generator_and_relative_positions_goes_on(stored):
    assert_resumes("detection/config.resolved.yaml", "detection", "detection.expected.jsonl")


def test_a_seed_that_begins_later_has_the_studys_settings(stored):
    first, later = (stored / f"study/bpdec-6-steps/seed-{seed}" for seed in (1, 2))
    command("train", "mine.yaml", HERE, f"run.dir={later}", "run.stop_step=1").check()  # as a queued job does
    before, after = (yaml.safe_load((folder / "config.resolved.yaml").read_text()) for folder in (first, later))
    assert after["objective"]["handover"] == before["objective"].get("handover", 0)
    assert after["data"]["split_by"] == before["data"].get("split_by", "end")


@pytest.mark.parametrize("folder", ["run", "study/bpdec-6-steps/seed-2"])
def test_a_later_edit_to_the_familys_row_changes_nothing(stored, monkeypatch, folder):
    def architecture():
        config = load_config("mine.yaml", [HERE, f"run.dir={folder}"])
        return preflight.checked_run(config, DistContext(), ["here"]).architecture

    before = architecture()
    for name, row in FAMILIES.items():
        monkeypatch.setitem(FAMILIES, name, replace(row, norm_eps=0.1, activation="relu"))
    assert architecture() == before


@pytest.mark.parametrize(
    ("export_as", "constants"),
    [
        ("roberta", {"norm_eps": 1e-5, "token_types": 1, "position_offset": 1}),
        ("megatron-bert", {"norm_eps": 1e-5}),
        ("modernbert", {"norm_eps": 1e-5}),
    ],
)
def test_the_other_old_families_are_read_as_they_are_built_today(export_as, constants):
    old = json.loads(next(OLDEST.glob("run/checkpoints/*/checkpoint.json")).read_text())
    old["architecture"] |= {"export_as": export_as, **constants}
    found = TypeAdapter(Architecture).validate_python(checkpoint_from_version_2(old)["architecture"])
    settings = [f"model.export_as={export_as}", "model.family=null"]
    assert found == architecture_for(load_config(str(OLDEST / "mine.yaml"), settings), found.vocab_size)


def test_a_run_that_would_be_refused_today_goes_on(stored, monkeypatch):
    monkeypatch.setattr(preflight, "check_validation_overlap", None)
    run = preflight.checked_run(load_config("mine.yaml", [HERE, "run.dir=run"]), DistContext(), ["here"])
    assert run.start.progress.step == 3


def test_the_checkpoint_is_verified_loaded_and_exported(stored):
    assert command("inspect", "run", "--json").json()["step"] == 3
    command("export", "run", "--output", "model").check()
    ids = [2, 20, 30, 40, 3]
    hf_states = AutoModelForPreTraining.from_pretrained("model").bert(torch.tensor([ids])).last_hidden_state[0]
    torch.testing.assert_close(megabpdec.load("run").encode(ids), hf_states)


@only(OLDEST, LATER[0])
def test_the_fine_tuned_model_scores_as_it_did(stored):
    scores = command("evaluate", "classify", "--model", "tuned", "--data", "classify", "--json").json()
    assert scores["accuracy"] == json.loads((stored / "tuned/finetune.json").read_text())["accuracy"]


def test_the_study_has_nothing_left_to_do_and_all_of_it_is_reported(stored):
    before = json.loads((stored / "study/results.json").read_text())
    results = command("ablate", "study.yaml", HERE, "--data", "classify", "--output", "study", "--json").json()
    assert (results["finished"], results["tables"]) == (1, before["tables"])
    assert command("report", "study", "run", "tuned", "--output", "page.html", "--json").json()["runs"] == 2


@only(*LATER[3:])
def test_the_comparison_and_the_runs_scores_are_kept_and_reported(stored):
    before = json.loads((stored / "compared/results.json").read_text())
    line = ["run", "tuned", "tasks=classify", "classify.train.steps=2", "seeds=1,2", "--data", "classify"]
    assert command("compare", *line, "--output", "compared", "--json").json()["tables"] == before["tables"]
    assert not list(stored.glob("compared/*/*/*.log"))
    [scores] = command("score", "scored", "--json").json()["mlm"]
    command("report", "compared", "scored", "--output", "page.html").check()
    assert f"{scores['score']:.3f}" in (stored / "page.html").read_text() and scores["step"] == 3


@only(OLDEST)
def test_a_finished_study_cannot_gain_a_teacher(stored):
    teacher = "distill.teacher=run/checkpoints/step-00000003"
    outcome = command("ablate", "study.yaml", HERE, teacher, "--data", "classify", "--output", "study")
    assert "other settings: distill.teacher" in outcome.error()


def test_an_old_arm_with_a_mixture_is_read_as_it_is_written_today():
    today = load_config("ul2-base").flat()["objective.mixture"]
    old = {name: {key: each[key] for key in each.keys() - {"head", "distill"}} for name, each in today.items()}
    assert arm_from_version_3({"settings": {"objective.mixture": old}})["settings"]["objective.mixture"] == today


def test_a_later_release_s_file_is_refused(tmp_path):
    VersionedJson("study", 99).write(tmp_path / "study.json", {})
    assert "has format version 99. Upgrade" in command("report", tmp_path, "--output", tmp_path / "page.html").error()
