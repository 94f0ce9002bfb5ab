"""Released models, at full size, on real text."""

import gzip
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForPreTraining, AutoModelForSeq2SeqLM, AutoTokenizer

from megabpdec.convert.export import export
from megabpdec.objectives.batch import NO_LABEL, Capacity
from megabpdec.objectives.preview import unpack_sequences
from tests.convert.helpers import PLAIN_MLM, assert_same_loss, initial_weights, prepared, write_run
from tests.jobs import command, rare
from tests.models import model_with

pytestmark = pytest.mark.slow

BERT, MODERNBERT = "google-bert/bert-base-uncased", "answerdotai/ModernBERT-base"
MPNET = "sentence-transformers/all-mpnet-base-v2"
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


def largest_difference(found, expected):
    difference = (found - expected).abs().max().item()
    print(f"they differ by {difference:.1e}, and the largest is {expected.abs().max():.1f}")
    return difference


@torch.no_grad()
def test_mpnet_gives_transformers_outputs_on_text_longer_than_its_buckets(shared_data, folder):
    data = preprocess(shared_data / "corpus/novels-valid.jsonl.gz", MPNET, folder)
    run = prepared(*data, *PLAIN_MLM, "objective.mask_share=0", f"model.init_from={MPNET}", "data.seq_len=192")
    batch = run.objective(run.train_data.read(np.arange(1)), Capacity())
    every_token = replace(batch, target_indices=batch.positions[:192].argsort())
    found = model_with(run.architecture, initial_weights(run)).eval().run_layers(every_token)["encoded"]
    [sequence] = unpack_sequences(batch)
    assert (
        largest_difference(found, AutoModel.from_pretrained(MPNET)(torch.tensor([sequence["input_ids"]]))[0][0]) < 1e-4
    )


@pytest.mark.parametrize("name", ["google-t5/t5-small", rare("google/flan-t5-small")])
@torch.no_grad()
def test_t5_gives_transformers_outputs_and_its_export_generates_the_same(shared_data, folder, name):
    settings = preprocess(shared_data / "corpus/novels-valid.jsonl.gz", name, folder)
    settings += [f"model.init_from={name}", "data.seq_len=256", "objective.kind=span", "decoder.kind=cross"]
    written, source = write_run(folder / "run", settings), AutoModelForSeq2SeqLM.from_pretrained(name)
    batch = written.run.objective(written.run.train_data.read(np.arange(1)), Capacity())
    [sequence], model = unpack_sequences(batch), model_with(written.run.architecture, written.weights).eval()
    ids, labels = (torch.tensor([sequence[key]]) for key in ("input_ids", "decoder_labels"))
    expected, found = source(ids, labels=labels), model.run_layers(batch)
    logits = model.head.logits(model.head.decoder_norm(found["decoded"]))[: labels.shape[1]]
    assert largest_difference(found["tokens"][: ids.shape[1]], expected.encoder_last_hidden_state[0]) < 1e-4
    assert largest_difference(logits, expected.logits[0]) < 1e-4

    export(folder / "run", folder / "exported")
    prompt, texts = "translate English to German: The house is wonderful.", []
    for each, generator in (
        (name, source),
        (folder / "exported", AutoModelForSeq2SeqLM.from_pretrained(folder / "exported")),
    ):
        tokenizer = AutoTokenizer.from_pretrained(each)
        texts.append(
            tokenizer.decode(generator.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=12)[0])
        )
    assert texts[0] == texts[1] and "Haus" in texts[0]
