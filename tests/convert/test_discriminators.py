"""Discriminators and generators: as DeBERTa-v3 and ELECTRA are released, and as runs of `rtd` are exported."""

import json

import pytest
import sentencepiece
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForPreTraining, AutoTokenizer

import megabpdec
from megabpdec.convert.export import export, import_model
from megabpdec.convert.sources import open_model
from megabpdec.errors import UserError
from megabpdec.model.init import shapes
from tests.convert.helpers import DEBERTA_V3, SHAPE, hf_model, initial_weights, odd_model, prepared, write_run

IDS = torch.arange(5, 37)[None]
NO_SHAPE = [f"model.{name}=null" for name in ("family", "layers", "hidden", "heads")]
RTD = "objective.kind=rtd"


def loaded(kind, folder):
    model, loading = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    return model


def microsofts_files(folder, **more_tensors):
    """Writes a masked LM as Microsoft's code saves it, with the config.json of a release."""
    model = hf_model("deberta-v2", legacy=False, **DEBERTA_V3)
    config = SHAPE | DEBERTA_V3 | {"model_type": "deberta-v2", "type_vocab_size": 0, "max_relative_positions": -1}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    unused = {"deberta.embeddings.position_embeddings.weight": torch.randn(512, 24)}
    torch.save(model.state_dict() | unused | more_tensors, folder / "pytorch_model.bin")
    return model


@pytest.mark.parametrize("legacy", [True, False])
def test_debertas_own_masked_lm_head_is_read(tmp_path, caplog, legacy):
    source = microsofts_files(tmp_path / "source")
    if not legacy:
        source.save_pretrained(tmp_path / "source")
    import_model(str(tmp_path / "source"), tmp_path / "out")
    found = loaded(AutoModelForMaskedLM, tmp_path / "out")(IDS).logits
    torch.testing.assert_close(found, source(IDS).logits, rtol=0, atol=1e-5)
    assert ("enhanced mask decoder" in caplog.text) == legacy and "not used" not in caplog.text


def test_a_released_deberta_v3_is_a_discriminator_with_its_tokenizer(manual, tmp_path):
    sizes = {"LayerNorm": (24,), "dense": (24, 24), "classifier": (1, 24)}
    head = {f"mask_predictions.{name}.weight": torch.randn(size) for name, size in sizes.items()}
    head |= {f"mask_predictions.{name}.bias": torch.randn(size[0]) for name, size in sizes.items()}
    delta = {"deberta.embeddings.word_embeddings._weight": torch.randn(512, 24)}
    folder = tmp_path / "source"
    source = microsofts_files(folder, **head, **delta)
    texts = [json.loads(line)["text"] for line in (manual / "text.jsonl").read_text().splitlines()[:200]]
    special = {"pad": "[PAD]", "bos": "[CLS]", "eos": "[SEP]", "unk": "[UNK]"}
    options = {f"{role}_id": index for index, role in enumerate(special)} | {
        f"{r}_piece": t for r, t in special.items()
    }
    with (folder / "spm.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts), model_writer=file, vocab_size=412, minloglevel=2, num_threads=1, **options
        )
    (folder / "tokenizer_config.json").write_text('{"do_lower_case": false, "vocab_type": "spm"}')

    facts = import_model(str(folder), tmp_path / "out")
    assert (facts["class"], facts["carried"]) == ("DebertaV2Model", "detector")
    assert torch.equal(loaded(AutoModel, tmp_path / "out")(IDS)[0], source.deberta(IDS)[0])
    model, pieces = open_model(str(tmp_path / "out")), sentencepiece.SentencePieceProcessor(str(folder / "spm.model"))
    assert not model.has_head and (model.architecture.vocab_size, model.tokenizer.id_of("mask_token")) == (512, 412)
    assert model.tokenizer.encode(texts[:20]) == pieces.encode(texts[:20])
    assert AutoTokenizer.from_pretrained(tmp_path / "out")(texts[0]).input_ids == [1, *pieces.encode(texts[0]), 2]

    settings = [*NO_SHAPE, f"data.train={manual}/all", f"model.init_from={tmp_path}/out", "model.new_tokenizer=true"]
    weights = initial_weights(prepared(*settings, RTD))
    for key, tensor in head.items():
        assert torch.equal(weights[key.replace("mask_predictions", "detector").replace("LayerNorm", "norm")], tensor)


def test_a_generators_file_is_read_with_its_own_config(tmp_path):
    microsofts_files(tmp_path / "source")
    generator = hf_model("deberta-v2", legacy=False, num_hidden_layers=1, **DEBERTA_V3)
    generator.config.to_json_file(tmp_path / "source/generator_config.json")
    torch.save(generator.state_dict(), tmp_path / "source/pytorch_model.generator.bin")
    model = open_model(str(tmp_path / "source/pytorch_model.generator.bin"))
    assert model.has_head and model.architecture.layers == 1


@pytest.mark.parametrize("growth", ["", "model.grow=true model.hidden=64 model.layers=5"])
def test_electras_discriminator_keeps_its_head_through_a_run(manual, tmp_path, growth):
    source = odd_model("electra", AutoModelForPreTraining, layer_norm_eps=1e-9)
    source.save_pretrained(tmp_path / "source")
    facts = import_model(str(tmp_path / "source"), tmp_path / "start", tokenizer=str(manual / "tokenizer"))
    assert facts["largest_detector_difference"] < 1e-4
    settings = [*NO_SHAPE, f"data.train={manual}/all", f"model.init_from={tmp_path}/start"]
    write_run(tmp_path / "run", settings, f"{RTD} {growth}")
    assert export(tmp_path / "run", tmp_path / "out")["class"] == "ElectraForPreTraining"
    found = loaded(AutoModelForPreTraining, tmp_path / "out")(IDS).logits
    torch.testing.assert_close(found, source(IDS).logits, rtol=0, atol=1e-4 if growth else 1e-5)


@pytest.mark.parametrize(
    ("settings", "classes"),
    [
        (
            "model.family=electra generator.sharing=plain generator.hidden=16",
            "ElectraForPreTraining ElectraForMaskedLM",
        ),
        ("model.family=deberta decoder.kind=emd", "DebertaV2Model DebertaV2ForMaskedLM"),
        ("model.family=bert generator.hidden=16", "BertModel ElectraForMaskedLM"),
    ],
)
@torch.no_grad()
def test_a_run_exports_both_networks(trainings, tmp_path, settings, classes):
    base = [each for each in trainings.settings if not each.startswith("decoder.")]
    written = write_run(tmp_path / "run", base, f"{RTD} model.hidden=32 model.heads=2 {settings}")
    has_decoder, out = "emd" in settings, tmp_path / "out"
    facts = export(written.folder, out, with_generator=True, with_decoder=has_decoder)
    assert [facts["class"], facts["generator_class"]] == classes.split() and "loss_with_masks_attended" not in facts
    assert facts["largest_detector_difference"] < 1e-4 and ("generator_note" in facts) == has_decoder
    assert (out / "generator/decoder.safetensors").exists() == has_decoder
    assert "discriminator" in (out / "README.md").read_text() and "fill-mask" not in (out / "README.md").read_text()

    ours, weights = megabpdec.load(written.folder), written.weights
    encoder = (AutoModelForPreTraining if "electra" in settings else AutoModel).from_pretrained(out)
    table = weights["generator.embeddings.words.weight"] + weights.get("embeddings.words.delta", 0)
    assert torch.equal(encoder.get_input_embeddings().weight, table)
    hidden = encoder.base_model(IDS)[0][0]
    torch.testing.assert_close(ours.encode(IDS[0]), hidden, rtol=0, atol=1e-4)
    if "electra" in settings:
        torch.testing.assert_close(ours.detect(IDS[0]), encoder(IDS).logits[0], rtol=0, atol=1e-4)
    if "deberta" in settings:
        head = {name.removeprefix("detector."): each for name, each in load_file(out / "detector.safetensors").items()}
        normed = F.layer_norm(hidden + hidden[0], [32], head["norm.weight"], head["norm.bias"], 1e-7)
        dense = F.gelu(F.linear(normed, head["dense.weight"], head["dense.bias"]))
        expected = F.linear(dense, head["classifier.weight"], head["classifier.bias"])[:, 0]
        torch.testing.assert_close(ours.detect(IDS[0]), expected, rtol=0, atol=1e-4)
    logits = ours.logits(megabpdec.Example(IDS[0], IDS[0]), from_decoder=False)
    torch.testing.assert_close(
        logits, loaded(AutoModelForMaskedLM, out / "generator")(IDS).logits[0], rtol=0, atol=1e-4
    )

    sharing = [each for each in settings.split() if each.startswith("generator.sharing")]
    if "electra" in settings:  # an import keeps the generator
        out = import_model(str(out), tmp_path / "imported")["output"]
    again = prepared(*base, *NO_SHAPE, RTD, *sharing, f"model.init_from={out}")
    expected = {name: weights[name] for name in shapes(again.architecture)}
    torch.testing.assert_close(initial_weights(again), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ("", {"with_generator": True}, "is for a run of objective.kind=rtd"),
        (f"{RTD} decoder.layers=1", {"with_decoder": True}, "is its generator's. Add --with-generator"),
        (
            f"{RTD} model.family=deberta generator.hidden=16",
            {"with_generator": True},
            "can't have model.embedding_size",
        ),
    ],
)
def test_a_network_that_cannot_be_written_is_refused(trainings, tmp_path, settings, options, message):
    write_run(tmp_path / "run", trainings.settings, f"model.hidden=32 model.heads=2 {settings}")
    with pytest.raises(UserError, match=message):
        export(tmp_path / "run", tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_generators_enhanced_mask_decoder_gets_longer_positions(trainings, tmp_path):
    settings = f"{RTD} model.family=deberta model.layers=2 decoder.kind=emd"
    name = "generator.encoder.0.decoder_positions.weight"
    before = write_run(tmp_path, trainings.settings, settings).weights[name]
    longer = f"{settings} model.init_from={tmp_path} model.init_with=decoder model.max_positions={2 * len(before)}"
    assert torch.equal(initial_weights(prepared(*trainings.settings, *longer.split()))[name], before.repeat(2, 1))
