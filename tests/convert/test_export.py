"""Exporting a run to Hugging Face's format: its weights, its tokenizer and its model card."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM, AutoTokenizer, BertLayer

from megabpdec.checkpoint.manager import open_checkpoint
from megabpdec.convert.export import export, export_megatron
from megabpdec.convert.megatron.checkpoint import MegatronLayout
from megabpdec.data.indexed_dataset import open_dataset
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError
from megabpdec.objectives.batch import Capacity
from megabpdec.objectives.preview import unpack_sequences
from megabpdec.preprocess.writer import write_dataset
from megabpdec.utils.files import atomic
from tests.convert.helpers import combinations, make_tokenizer, slow, write_run
from tests.datasets import ids_of
from tests.jobs import command
from tests.models import model_with

MODELS = {
    "BertForMaskedLM": "model.family=bert",
    "RobertaForMaskedLM": "model.export_as=roberta",
    "XLMRobertaForMaskedLM": "model.export_as=xlm-roberta",
    "MegatronBertForMaskedLM": "model.family=megatron",
    "ModernBertForMaskedLM": "model.family=modern model.window=22 model.local_rope_theta=53",
    "EuroBertForMaskedLM": "model.family=eurobert model.kv_heads=1",
    "UltrabertForMaskedLM": "model.family=ultrabert model.window=23 model.layer_types=local,global",
    "DistilBertForMaskedLM": "model.family=distilbert",
    "AlbertForMaskedLM": "model.family=albert model.embedding_size=12",
}
# Samples use every position, and the encoder hides exactly the keys that attention_mask=0 hides in transformers.
HIDING_MASKS = "data.seq_len=40 data.format=full-sentences objective.hide=mask objective.handover=1"


@pytest.fixture(scope="module")
def bert(trainings, tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("bert"), trainings.settings)


@pytest.mark.parametrize("class_name", MODELS)
def test_the_export_computes_what_ours_does(trainings, tmp_path_factory, tmp_path, class_name):
    written = write_run(tmp_path_factory.mktemp("run"), trainings.settings, f"{HIDING_MASKS} {MODELS[class_name]}")
    facts = export(written.folder, tmp_path)
    assert max(facts["largest_encoder_difference"], facts["largest_logit_difference"]) < 1e-5

    reference, loading = AutoModelForMaskedLM.from_pretrained(tmp_path, output_loading_info=True)
    assert type(reference).__name__ == class_name and not any(loading.values())
    encoder, loading = AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    assert all("pooler" in name for name in loading["missing_keys"]) and not loading["mismatched_keys"]
    fresh = AutoModelForMaskedLM.from_config(AutoConfig.from_pretrained(tmp_path))
    stored = sum(tensor.numel() for tensor in load_file(tmp_path / "model.safetensors").values())
    assert stored == fresh.num_parameters() == facts["parameters"]

    run = written.run
    ours = model_with(run.architecture, written.weights).eval()
    batch = run.objective(run.train_data.read(np.arange(8)), Capacity())
    our_loss = ours(batch)["encoder_loss/mlm"]
    ours.keep_layers(["embeddings", "encoder.0", "encoder.1"])
    hidden = ours.run_layers(batch)["tokens"]
    assert batch.cu_seqlens.diff().max() == 40
    loss = 0
    for sequence, start in zip(unpack_sequences(batch), batch.cu_seqlens, strict=False):
        inputs = {
            "input_ids": torch.tensor([sequence["input_ids"]]),
            "attention_mask": torch.tensor(sequence["visible"][:1]),
        }
        indices = start + batch.positions[start:][: len(sequence["labels"])].argsort()
        torch.testing.assert_close(hidden[indices], encoder(**inputs).last_hidden_state[0], rtol=0, atol=1e-5)
        loss += torch.nn.functional.cross_entropy(
            reference(**inputs).logits[0], torch.tensor(sequence["labels"]), reduction="sum"
        )
    assert our_loss.item() == pytest.approx(loss.item(), rel=1e-6)

    card = (tmp_path / "README.md").read_text()
    assert 'pipeline("fill-mask"' in card and "handed over" not in card and "note" not in facts
    losses = [float(loss) for loss in re.findall(r"\) \| ([\d.]+) \|", card)]
    assert losses == pytest.approx([facts["loss_with_masks_attended"], facts["loss_with_masks_hidden"]], abs=6e-4)
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], {"FOLDER": tmp_path})


@pytest.mark.parametrize("setting", ["model.family=bert", *map(slow, list(MODELS.values())[3:7])])
def test_the_cards_loss_with_masks_hidden_is_the_runs_validation_loss(trainings, tmp_path, setting):
    trained = trainings.run(f"{HIDING_MASKS} {setting} optimizer.lr=0.05 train.steps=3")
    facts = export(trained.folder, tmp_path)
    assert facts["loss_with_masks_hidden"] == pytest.approx(trained.column("valid_encoder_loss")[-1], abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "family"),
    combinations(["wordpiece", "bpe", "sentencepiece"], ["modern", "bert", "megatron"]),
)
def test_the_exported_tokenizer_gives_preprocess_ids(trainings, manual, tmp_path, kind, family):
    texts = [
        "Café Éclair, naïve Åsa!",
        "Cafe\u0301 and ﬁne  spaces",
        "東京は日本の首都です。北京",
        "한국어 Привет Straße",
        "🙂 unseen",
    ]
    (tmp_path / "probe.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    tokenizer = make_tokenizer(manual, kind, 700, tmp_path / "tokenizer", texts[:-1] * 50)
    command("preprocess", tmp_path / "probe.jsonl", "--tokenizer", tokenizer, "--output", tmp_path / "probe").check()
    dataset = open_dataset(tmp_path / "probe")

    write_run(
        tmp_path / "run", trainings.settings, f"data.train={tmp_path}/probe data.split=null model.family={family}"
    )
    export(tmp_path / "run", tmp_path / "model")
    exported = AutoTokenizer.from_pretrained(tmp_path / "model")
    for index, text in enumerate(texts):
        assert exported(text).input_ids == [exported.cls_token_id, *ids_of(dataset, index), exported.sep_token_id]
    assert "Café Éclair" in exported.decode(ids_of(dataset, 0))
    pair = exported(texts[0], f"a {exported.mask_token}", return_tensors="pt")
    assert AutoModelForMaskedLM.from_pretrained(tmp_path / "model")(**pair).logits.isfinite().all()


def test_the_decoder_is_bert_layers(trainings, tmp_path):
    run = trainings.once()
    assert command("export", run.folder, "--output", tmp_path, "--with-decoder", "--json").json()["step"] == 10
    decoder = torch.nn.Module()
    decoder.layer = torch.nn.ModuleList(BertLayer(AutoConfig.from_pretrained(tmp_path)) for _ in range(2))
    decoder.load_state_dict(load_file(tmp_path / "decoder.safetensors"))
    assert torch.equal(
        decoder.layer[1].attention.self.key.weight, run.tensors()["decoder.1.attention.qkv.weight"][32:64]
    )
    with pytest.raises(UserError, match="already exists"):
        export(run.folder, tmp_path)


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_half_precision_is_the_rounded_weights_and_says_what_that_costs(bert, tmp_path, name, dtype):
    facts = export(bert.folder, tmp_path, dtype=name)
    reference = AutoModelForMaskedLM.from_pretrained(tmp_path)
    assert (
        {tensor.dtype for tensor in load_file(tmp_path / "model.safetensors").values()} == {reference.dtype} == {dtype}
    )
    assert torch.equal(reference.get_input_embeddings().weight, bert.weights["embeddings.words.weight"].to(dtype))
    assert torch.finfo(dtype).eps / 10 < facts["largest_encoder_difference"] < torch.finfo(dtype).eps * 10


@pytest.mark.slow
def test_a_lone_checkpoint_from_a_sharded_model_exports_without_its_data(trainings, manual, tmp_path):
    for path in manual.glob("all.*"):
        shutil.copy(path, tmp_path)
    run = trainings.run(f"data.train={tmp_path}/all parallel.tensor=2 parallel.pipeline=2", ranks=4)
    checkpoint = shutil.move(open_checkpoint(run.folder, 10, DistContext()).path, tmp_path / "moved")
    for path in [*tmp_path.glob("all.*"), *checkpoint.glob("exp_avg*")]:
        path.unlink()
    assert "will have no loss" in command("export", checkpoint, "--output", tmp_path / "split").check().stderr
    export(trainings.once().folder, tmp_path / "alone")
    split, alone = (load_file(tmp_path / name / "model.safetensors") for name in ("split", "alone"))
    torch.testing.assert_close(split, alone, rtol=0, atol=1e-4)


@pytest.mark.parametrize("settings", ["data.train={0}/text", "data.valid={0}/text data.split=null"])
def test_the_card_has_no_loss_if_the_data_has_changed(trainings, tokenizer, tmp_path, caplog, settings):
    write_dataset(tmp_path / "text", [[range(start, start + 20)] for start in range(10, 110)], tokenizer)
    run = write_run(tmp_path / "run", trainings.settings, settings.format(tmp_path))
    assert export(run.folder, tmp_path / "before")["measured_on"] == "validation data"
    write_dataset(tmp_path / "text", [[range(start, start + 20)] for start in range(11, 111)], tokenizer)
    assert "measured_on" not in export(run.folder, tmp_path / "after")
    assert "its files have changed" in caplog.text


def test_weights_that_were_not_handed_over_say_so(trainings, tmp_path_factory, tmp_path):
    facts = export(
        write_run(tmp_path_factory.mktemp("run"), trainings.settings, "objective.handover=0").folder, tmp_path
    )
    card = (tmp_path / "README.md").read_text()
    assert "fill-mask is worse" in facts["note"] and "continuing.md#handing-over-later" in facts["note"]
    assert facts["note"] in card and "pipeline_tag: feature-extraction" in card and "pipeline(" not in card
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], {"FOLDER": tmp_path})


def test_logits_are_computed_only_at_targets(bert, tokenizer, tmp_path):
    """With a real vocabulary, they are nearly all that a small model's export costs."""
    rows = []

    def count(module, inputs, output):
        if isinstance(module, torch.nn.Linear) and module.out_features == tokenizer.vocab_size:
            rows.append(output.shape[:-1].numel())

    with torch.nn.modules.module.register_module_forward_hook(count):
        export(bert.folder, tmp_path)
    targets = int(re.search(r"on (\d+) targets", (tmp_path / "README.md").read_text())[1])
    assert sum(rows) == 40 + 2 * targets  # the comparison, then the loss with masks attended to and hidden


@pytest.mark.parametrize("settings", ["", "model.family=megatron"])
def test_a_checkpoint_that_is_removed_meanwhile_is_still_exported(trainings, tmp_path, monkeypatch, settings):
    """As by a job on another node, which our lock doesn't reach."""
    run = write_run(tmp_path / "run", trainings.settings, settings).folder

    def then_removed(final):
        shutil.rmtree(run / "checkpoints")
        return atomic(final)

    monkeypatch.setattr("megabpdec.convert.export.atomic", then_removed)
    if settings:
        facts = export_megatron(run, tmp_path / "out", None, MegatronLayout())
    else:
        facts = export(run, tmp_path / "out", with_decoder=True)
    assert facts["step"] == 10 and facts["largest_logit_difference"] < 1e-5


def test_what_cannot_be_exported(bert, tmp_path):
    with pytest.raises(UserError, match="is not a run, a checkpoint"):
        export(tmp_path, tmp_path / "x")
    assert "step 3" in command("export", bert.folder, "--step", 3, "--output", tmp_path / "x").error()
    with pytest.raises(UserError, match=r"Only model\.family=megatron"):
        export_megatron(bert.folder, tmp_path / "x", None, MegatronLayout())
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("setting", ["model.tie_embeddings=false", "model.activation=relu"])
def test_megatrons_format_refuses_other_properties_by_name(trainings, tmp_path, setting):
    write_run(tmp_path / "run", trainings.settings, f"model.family=megatron {setting}")
    with pytest.raises(UserError, match=f"can't have {setting}"):
        export_megatron(tmp_path / "run", tmp_path / "x", None, MegatronLayout())


def test_a_run_that_wanted_no_export_gets_one_only_if_a_class_fits(trainings, tmp_path):
    settings = "model.family=modern model.export_as=none"
    write_run(tmp_path / "fits", trainings.settings, settings)
    assert export(tmp_path / "fits", tmp_path / "fits/model")["class"] == "ModernBertForMaskedLM"
    write_run(tmp_path / "run", trainings.settings, f"{settings} model.norm=rms_norm")
    with pytest.raises(UserError, match=r"ModernBertForMaskedLM can't have model\.norm=rms_norm"):
        export(tmp_path / "run", tmp_path / "model")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fits", "run"]
