"""Released models, at full size, on real text."""

import gzip
import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForPreTraining

from megabpdec.objectives.batch import NO_LABEL, Capacity
from megabpdec.objectives.preview import unpack_sequences
from tests.convert.helpers import PLAIN_MLM, assert_same_loss, initial_weights, prepared
from tests.jobs import command, rare
from tests.models import model_with

pytestmark = pytest.mark.slow

BERT, MODERNBERT = "google-bert/bert-base-uncased", "answerdotai/ModernBERT-base"
BPDEC = ["decoder.layers=2", "decoder.mix=1"]


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # gigabytes


def preprocess(corpus, tokenizer, folder):
    with gzip.open(corpus, "rt") as lines:
        (folder / "text.jsonl").write_text(next(lines))
    command("preprocess", folder / "text.jsonl", "--tokenizer", tokenizer, "--output", folder / "text").check()
    return [f"data.train={folder}/text"]


def assert_identical(name, exported):
    """Of every tensor that the released model has: its pooler and NSP head too, if any."""
    for kind in (AutoModelForPreTraining, AutoModel):
        (before, loading), after = kind.from_pretrained(name, output_loading_info=True), kind.from_pretrained(exported)
        changed = {key for key, t in before.state_dict().items() if not torch.equal(t, after.state_dict()[key])}
        assert changed <= set(loading["missing_keys"]) <= {"pooler.dense.weight", "pooler.dense.bias"}


@pytest.mark.parametrize("name", [BERT, rare("FacebookAI/roberta-base"), rare("FacebookAI/xlm-roberta-base")])
def test_imported_split_two_by_two_and_exported_again(shared_data, folder, name):
    facts = command("import", name, "--output", folder / "imported", "--json", timeout=900).json()
    print(json.dumps(facts))
    settings = preprocess(shared_data / "corpus/wikipedia-valid.jsonl.gz", folder / "imported", folder)
    settings += [f"model.init_from={folder}/imported", "data.seq_len=512", "train.global_batch=2"]
    settings += ["parallel.tensor=2", "parallel.pipeline=2", "train.micro_batch=1"]
    sequences = assert_same_loss(AutoModelForMaskedLM.from_pretrained(name), settings, folder, ranks=4, tolerance=1e-4)
    assert max(len(sequence["input_ids"]) for sequence in sequences) == 512

    (folder / "text.idx").unlink()  # spares measuring a loss for the card
    command("export", folder / "run", "--output", folder / "exported", timeout=900).check()
    assert_identical(name, folder / "exported")


@pytest.mark.parametrize(
    ("name", "recipe", "tolerance"),
    [
        pytest.param(MODERNBERT, PLAIN_MLM, 1e-4, id="modernbert"),
        pytest.param("distilbert/distilbert-base-uncased", PLAIN_MLM, 1e-4, id="distilbert"),
        pytest.param("albert/albert-base-v2", PLAIN_MLM, 1e-4, id="albert"),
        pytest.param(MODERNBERT, BPDEC, 1e-4, id="modernbert-bpdec"),
        pytest.param(BERT, BPDEC, 0.01, id="bert-bpdec"),  # a new post-LN decoder is only nearly the identity
    ],
)
@torch.no_grad()
def test_a_run_starts_at_transformers_loss_on_text_longer_than_the_window(shared_data, folder, name, recipe, tolerance):
    data = preprocess(shared_data / "corpus/novels-valid.jsonl.gz", name, folder)
    run = prepared(*data, *recipe, f"model.init_from={name}", "data.seq_len=256")
    batch = run.objective(run.train_data.read(np.arange(1)), Capacity())
    loss = model_with(run.architecture, initial_weights(run))(batch)["loss"].item()

    [sequence] = unpack_sequences(batch)
    ids, labels, visible = (torch.tensor(sequence[key]) for key in ("input_ids", "labels", "visible"))
    assert len(ids) == 256 and visible[0].all() == (recipe == PLAIN_MLM)
    reference = AutoModelForMaskedLM.from_pretrained(name)
    if "albert" in name:  # transformers reads the file's zero copy of this bias
        reference.predictions.decoder.bias = reference.predictions.bias
    logits = reference(ids[None], visible[:1]).logits[0]
    expected = torch.nn.functional.cross_entropy(logits, labels).item()
    assert loss / int((labels != NO_LABEL).sum()) == pytest.approx(expected, abs=tolerance)
