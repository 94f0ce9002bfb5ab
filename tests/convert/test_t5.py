"""T5 1.0 and 1.1: whole and as an encoder, through import, training and export."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSeq2SeqLM, AutoModelForTextEncoding, AutoTokenizer, T5Tokenizer

from megabpdec.convert.export import export, import_model
from megabpdec.convert.sources import open_model
from megabpdec.errors import UserError
from megabpdec.objectives.batch import Capacity
from megabpdec.objectives.preview import unpack_sequences
from tests.convert.helpers import initial_weights, odd_t5, prepared, seq2seq_loss, write_run
from tests.jobs import command
from tests.models import model_with

PAD, END, IDS = 0, 1, torch.arange(5, 65)[None]
AS_RELEASED = {"decoder_start_token_id": PAD, "eos_token_id": END}
NO_SHAPE = [f"model.{name}=null" for name in ("family", "layers", "hidden", "heads")]
WHOLE = "objective.kind=span decoder.kind=cross"


@pytest.fixture(scope="module")
def corpus(manual, tmp_path_factory):
    """A `tokenizer` of T5's own class, which has no [CLS] and no mask token, and the dataset `text`."""
    folder, lines = tmp_path_factory.mktemp("t5"), (manual / "text.jsonl").read_text().splitlines()[:60]
    (folder / "text.jsonl").write_text("\n".join(lines))
    text = " ".join(json.loads(line)["text"] for line in lines)
    words = [f"▁{word}" for word, _ in Counter(text.split()).most_common(300)]
    pieces = ["<pad>", "</s>", "<unk>", "▁", *sorted(set(text) - {" "}), *words]
    pieces += [f"<extra_id_{index}>" for index in reversed(range(20))]
    T5Tokenizer([(piece, -1.0) for piece in pieces], extra_ids=20).save_pretrained(folder / "tokenizer")
    options = ["--tokenizer", folder / "tokenizer", "--output", folder / "text", "--workers", 1]
    command("preprocess", folder / "text.jsonl", *options).check()
    return folder


def saved(model, corpus, folder):
    """Returns the settings that continue it."""
    model.save_pretrained(folder)
    shutil.copytree(corpus / "tokenizer", folder, dirs_exist_ok=True)
    return [*NO_SHAPE, f"model.init_from={folder}", f"data.train={corpus}/text", "data.seq_len=96", "data.split=null"]


def first_samples(run):
    return run.train_data.read(run.start.progress.first_sample + np.arange(2))


def first_batch(run):
    batch = run.objective(first_samples(run), Capacity())
    loss = model_with(run.architecture, initial_weights(run)).eval()(batch)["loss"].item() / batch.counts["targets"]
    return unpack_sequences(batch), loss


def assert_same_model(folder, source):
    again, loading = AutoModelForSeq2SeqLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    torch.testing.assert_close(again.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert torch.equal(again(IDS, labels=IDS).logits, source(IDS, labels=IDS).logits)
    assert torch.equal(again.generate(IDS, max_new_tokens=6), source.generate(IDS, max_new_tokens=6, use_cache=False))
    return again


@pytest.mark.parametrize(("version", "settings"), [("1.0", {}), ("1.1", {}), ("1.1", {"feed_forward_proj": "gelu"})])
def test_an_import_keeps_the_decoder_unless_only_the_encoder_is_wanted(tmp_path, caplog, version, settings):
    source = odd_t5(version, **settings)
    source.generation_config.no_repeat_ngram_size = 1
    source.save_pretrained(tmp_path / "source")
    assert import_model(str(tmp_path / "source"), tmp_path / "whole")["largest_logit_difference"] < 1e-4
    assert_same_model(tmp_path / "whole", source)

    assert export(tmp_path / "whole", tmp_path / "encoder", as_encoder=True)["class"] == "T5EncoderModel"
    import_model(str(tmp_path / "encoder"), tmp_path / "again")
    encoder, loading = AutoModelForTextEncoding.from_pretrained(tmp_path / "again", output_loading_info=True)
    assert torch.equal(encoder(IDS)[0], source.encoder(IDS)[0]) and not any(loading.values())
    assert "not used" not in caplog.text and not open_model(str(tmp_path / "again")).has_head


def test_copies_of_the_embeddings_must_agree(tmp_path):
    source = odd_t5("1.0")
    source.config.save_pretrained(tmp_path)
    torch.save(source.state_dict(), tmp_path / "pytorch_model.bin")
    assert open_model(str(tmp_path)).architecture.decoder_layers == 3
    torch.save(
        source.state_dict() | {"decoder.embed_tokens.weight": -source.shared.weight}, tmp_path / "pytorch_model.bin"
    )
    with pytest.raises(UserError, match=r"decoder\.embed_tokens\.weight differs"):
        open_model(str(tmp_path))


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_a_run_continues_the_whole_model_in_its_own_format(corpus, tmp_path, version):
    source = odd_t5(version, **AS_RELEASED)
    settings = saved(source, corpus, tmp_path / "source")
    run = write_run(tmp_path / "run", settings, WHOLE).run
    sequences, loss = first_batch(run)
    assert loss == pytest.approx(seq2seq_loss(source, sequences).item(), abs=1e-5)

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "source")
    sentinels = tokenizer.convert_tokens_to_ids([f"<extra_id_{index}>" for index in range(20)])
    for sequence, text in zip(sequences, first_samples(run).ids, strict=True):
        inputs, labels = sequence["input_ids"], sequence["decoder_labels"]
        used = [token for token in inputs if token in sentinels]
        assert used == sentinels[: len(used)] == [token for token in labels if token in sentinels] and len(used) > 1
        assert PAD not in inputs and inputs[0] == text[0] != END and inputs[-1] == labels[-1] == END
        assert sequence["decoder_input_ids"] == [PAD, *labels[:-1]]

    assert export(tmp_path / "run", tmp_path / "out")["class"] == "T5ForConditionalGeneration"
    assert_same_model(tmp_path / "out", source)
    text = "The <extra_id_0> of a class"
    assert AutoTokenizer.from_pretrained(tmp_path / "out")(text) == tokenizer(text)

    wider = "model.grow=true model.hidden=64 model.layers=3"
    for start in (tmp_path / "source", tmp_path / "run"):
        grown = prepared(*settings, f"model.init_from={start}", *f"{WHOLE} {wider}".split())
        sequences, loss = first_batch(grown)
        assert loss == pytest.approx(seq2seq_loss(source, sequences).item(), abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (f"{WHOLE} decoder.layers=2", "decoder.layers is 2, but the decoder of .* has 3"),
        (f"{WHOLE} objective.mode_token=<extra_id_19>", r"replaces \[CLS\]"),
        ("data.format=segment-pair objective.pair=nsp", r"needs a \[CLS\] token"),
    ],
)
def test_what_t5_cannot_continue_with_is_refused(corpus, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        prepared(*saved(odd_t5("1.0", **AS_RELEASED), corpus, tmp_path), *settings.split())


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_bpdec_trains_the_encoder_and_its_export_keeps_the_head(corpus, tmp_path, caplog, version):
    source = odd_t5(version, **AS_RELEASED)
    settings = saved(source, corpus, tmp_path / "source")
    written = write_run(tmp_path / "run", settings, "train.validate_rows=2")
    assert written.run.architecture.decoder_kind == "bpdec" and ("random weights" in caplog.text) == (version == "1.1")

    facts = export(written.folder, tmp_path / "out", with_decoder=True)
    assert facts["class"] == "T5EncoderModel" and facts["largest_logit_difference"] < 1e-4
    encoder, loading = AutoModelForTextEncoding.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert torch.equal(encoder(IDS)[0], source.encoder(IDS)[0]) and not any(loading.values())
    assert AutoTokenizer.from_pretrained(tmp_path / "out").mask_token == "<extra_id_0>"
    assert "layer.1.layer.1.DenseReluDense.wo.weight" in load_file(tmp_path / "out/decoder.safetensors")
    assert "fill-mask" not in (tmp_path / "out/README.md").read_text().partition("What to know")[0]

    again = open_model(str(tmp_path / "out"))
    assert again.has_head and ("head.vocabulary.weight" in again.encoder_names()) == (version == "1.1")
    assert all(torch.equal(again.read(name), written.weights[name]) for name in again.encoder_names())
    prepared(*settings, f"model.init_from={tmp_path}/out", *WHOLE.split())
    assert "is only an encoder, so the decoder starts from random weights" in caplog.text
