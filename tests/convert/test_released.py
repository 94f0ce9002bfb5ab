"""Released models, at full size, on real text."""

import gzip
import json
import shutil

import pytest
import torch
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForPreTraining

from tests.convert.helpers import assert_same_loss
from tests.jobs import Trained, command

pytestmark = pytest.mark.slow

BERT, MODERNBERT = "google-bert/bert-base-uncased", "answerdotai/ModernBERT-base"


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


@pytest.mark.parametrize("name", [BERT, "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"])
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


@pytest.mark.parametrize("name", [MODERNBERT, "distilbert/distilbert-base-uncased", "albert/albert-base-v2"])
def test_the_loss_is_that_of_transformers_on_text_longer_than_the_window(shared_data, folder, name):
    settings = preprocess(shared_data / "corpus/novels-valid.jsonl.gz", name, folder)
    settings += [f"model.init_from={name}", "data.seq_len=400", "train.global_batch=1"]
    reference = AutoModelForMaskedLM.from_pretrained(name)
    [sequence] = assert_same_loss(reference, settings, folder, tolerance=1e-4)
    assert len(sequence["input_ids"]) == 400

    (folder / "text.idx").unlink()
    command("export", folder / "run", "--output", folder / "exported", timeout=900).check()
    exported = AutoModelForMaskedLM.from_pretrained(folder / "exported")
    with torch.no_grad():
        ids = torch.tensor([sequence["input_ids"][:160]])
        assert torch.equal(exported(ids).logits, reference(ids).logits)


# A new post-LN decoder is only nearly the identity.
@pytest.mark.parametrize(("name", "tolerance"), [(BERT, 0.01), (MODERNBERT, 1e-4)])
def test_bpdec_starts_at_the_models_loss_with_keys_hidden(shared_data, folder, name, tolerance):
    settings = ["continue", *preprocess(shared_data / "corpus/novels-valid.jsonl.gz", name, folder)]
    settings += [f"model.init_from={name}", "data.seq_len=192", "train.global_batch=2", "train.steps=1"]
    settings += ["model.dropout=0", "decoder.mix=1", "train.precision=fp32", f"run.dir={folder}/run"]
    run = Trained(folder / "run", command("train", *settings, timeout=900))
    reference, sequences = AutoModelForMaskedLM.from_pretrained(name), command("preview", *settings, "--json").json()
    with torch.no_grad():
        logits = [
            reference(torch.tensor([s["input_ids"]]), torch.tensor(s["visible"][:1])).logits[0] for s in sequences
        ]
    expected = torch.nn.functional.cross_entropy(
        torch.cat(logits), torch.tensor([i for s in sequences for i in s["labels"]])
    )
    assert run.column("loss") == pytest.approx([expected.item()], abs=tolerance)
