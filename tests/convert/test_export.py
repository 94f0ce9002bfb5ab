import json
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM, AutoTokenizer, BertLayer

from megabpdec.checkpoint.manager import open_checkpoint
from megabpdec.config import load_config
from megabpdec.convert.export import export, export_megatron
from megabpdec.convert.megatron.checkpoint import MegatronLayout
from megabpdec.data.indexed_dataset import open_dataset
from megabpdec.distributed.context import DistContext
from megabpdec.model.decoders import State
from megabpdec.objectives.batch import Capacity
from megabpdec.objectives.preview import written_order
from megabpdec.preprocess.writer import write_dataset
from megabpdec.training.setup import prepare
from megabpdec.utils.files import atomic
from tests.datasets import ids_of
from tests.jobs import command
from tests.models import model_with

MODELS = {
    "BertForMaskedLM": "model.family=bert",
    "RobertaForMaskedLM": "model.export_as=roberta",
    "XLMRobertaForMaskedLM": "model.export_as=xlm-roberta",
    "MegatronBertForMaskedLM": "model.family=megatron",
    "ModernBertForMaskedLM": "model.family=modern",
}
# Large steps take norms and biases far from their first values. Rows use every position.
ROUGH = "optimizer.lr=0.02 data.seq_len=40 data.format=full-sentences objective.hide=mask objective.handover=1"


@pytest.mark.parametrize("class_name", MODELS)
def test_the_export_is_the_hf_model_and_computes_what_ours_does(trainings, tmp_path, class_name):
    settings = f"{ROUGH} {MODELS[class_name]}"
    trained = trainings.once(settings)
    facts = export(trained.folder, tmp_path)
    assert max(facts["largest_encoder_difference"], facts["largest_logit_difference"]) < 1e-5

    reference, loading = AutoModelForMaskedLM.from_pretrained(tmp_path, output_loading_info=True)
    assert type(reference).__name__ == class_name and not any(loading.values())
    encoder, loading = AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    assert all("pooler" in name for name in loading["missing_keys"]) and not loading["mismatched_keys"]
    fresh = AutoModelForMaskedLM.from_config(AutoConfig.from_pretrained(tmp_path))
    stored = sum(tensor.numel() for tensor in load_file(tmp_path / "model.safetensors").values())
    assert stored == fresh.num_parameters() == facts["parameters"]

    run = prepare(load_config("tiny", [*trainings.settings, *settings.split()]), DistContext())
    ours = model_with(run.architecture, trained.tensors()).eval()
    head, batch = ours.head, run.objective(run.corpus.rows(np.arange(8)), Capacity())
    ours.keep_layers(["embeddings", "encoder.0", "encoder.1"])
    state = ours(batch)
    assert isinstance(state, State) and batch.offsets.diff().max() == 40
    loss = 0
    for sequence, start in zip(written_order(batch), batch.offsets, strict=False):
        inputs = {
            "input_ids": torch.tensor([sequence["input_ids"]]),
            "attention_mask": torch.tensor(sequence["visible"][:1]),
        }
        rows = start + batch.positions[start:][: len(sequence["labels"])].argsort()
        torch.testing.assert_close(state.hidden[rows], encoder(**inputs).last_hidden_state[0], rtol=0, atol=1e-5)
        loss += torch.nn.functional.cross_entropy(
            reference(**inputs).logits[0], torch.tensor(sequence["labels"]), reduction="sum"
        )
    assert head(state.targets, state.targets, batch)["encoder_loss/mlm"].item() == pytest.approx(loss.item(), rel=1e-6)

    # Hiding [MASK] keys is exactly how this run trained, and the card uses the validation's rows.
    assert facts["loss_with_masks_hidden"] == pytest.approx(trained.column("valid_encoder_loss")[-1], abs=1e-4)
    card = (tmp_path / "README.md").read_text()
    assert 'pipeline("fill-mask"' in card and "handed over" not in card and "note" not in facts
    losses = [float(loss) for loss in re.findall(r"\) \| ([\d.]+) \|", card)]
    assert losses == pytest.approx([facts["loss_with_masks_attended"], facts["loss_with_masks_hidden"]], abs=6e-4)
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], {"FOLDER": tmp_path})


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "sentencepiece"])
def test_the_exported_tokenizer_gives_preprocess_ids(trainings, manual, tmp_path, kind):
    texts = [
        "Café Éclair, naïve Åsa!",
        "Cafe\u0301 and ﬁne  spaces",
        "東京は日本の首都です。北京",
        "한국어 Привет Straße",
        "🙂 unseen",
    ]
    (tmp_path / "odd.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts[:-1] * 50))
    (tmp_path / "probe.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    corpus, tokenizer = [manual / "text.jsonl", tmp_path / "odd.jsonl"], tmp_path / "tokenizer"
    command("tokenizer", *corpus, "--kind", kind, "--vocab-size", 700, "--output", tokenizer).check()
    command("preprocess", tmp_path / "probe.jsonl", "--tokenizer", tokenizer, "--output", tmp_path / "probe").check()
    dataset = open_dataset(tmp_path / "probe")

    for family in ("bert", "megatron", "modern"):
        run = trainings.run(f"data.train={tmp_path}/probe data.split=null train.steps=1 model.family={family}")
        export(run.folder, tmp_path / family)
        reference = AutoTokenizer.from_pretrained(tmp_path / family)
        for index, text in enumerate(texts):
            assert reference(text).input_ids == [
                reference.cls_token_id,
                *ids_of(dataset, index),
                reference.sep_token_id,
            ]
        assert "Café Éclair" in reference.decode(ids_of(dataset, 0))
        pair = reference(texts[0], f"a {reference.mask_token}", return_tensors="pt")
        assert AutoModelForMaskedLM.from_pretrained(tmp_path / family)(**pair).logits.isfinite().all()


def test_the_decoder_is_bert_layers(trainings, tmp_path):
    run = trainings.once()
    assert command("export", run.folder, "--output", tmp_path, "--with-decoder", "--json").json()["step"] == 10
    decoder = torch.nn.Module()
    decoder.layer = torch.nn.ModuleList(BertLayer(AutoConfig.from_pretrained(tmp_path)) for _ in range(2))
    decoder.load_state_dict(load_file(tmp_path / "decoder.safetensors"))
    assert torch.equal(
        decoder.layer[1].attention.self.key.weight, run.tensors()["decoder.1.attention.qkv.weight"][32:64]
    )
    assert "already exists" in command("export", run.folder, "--output", tmp_path).error()


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_half_precision_is_the_rounded_weights_and_says_what_that_costs(trainings, tmp_path, name, dtype):
    run = trainings.once()
    facts = command("export", run.folder, "--output", tmp_path, "--dtype", name, "--json").json()
    reference = AutoModelForMaskedLM.from_pretrained(tmp_path)
    assert (
        {tensor.dtype for tensor in load_file(tmp_path / "model.safetensors").values()} == {reference.dtype} == {dtype}
    )
    assert torch.equal(reference.get_input_embeddings().weight, run.tensors()["embeddings.words.weight"].to(dtype))
    assert torch.finfo(dtype).eps / 10 < facts["largest_encoder_difference"] < torch.finfo(dtype).eps * 10


def test_a_lone_checkpoint_from_a_split_model_exports_without_its_data(trainings, manual, tmp_path):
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
def test_the_card_has_no_loss_on_other_text_that_took_the_datas_place(trainings, tokenizer, tmp_path, caplog, settings):
    write_dataset(tmp_path / "text", [[range(start, start + 20)] for start in range(10, 110)], tokenizer)
    run = trainings.run(f"{settings.format(tmp_path)} train.steps=1")
    assert export(run.folder, tmp_path / "before")["measured_on"] == "validation data"
    write_dataset(tmp_path / "text", [[range(start, start + 20)] for start in range(11, 111)], tokenizer)
    assert "measured_on" not in export(run.folder, tmp_path / "after")
    assert "its files have changed" in caplog.text


def test_weights_that_were_not_handed_over_say_so(trainings, tmp_path):
    facts = export(trainings.once("objective.handover=0").folder, tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert "fill-mask is worse" in facts["note"] and "continuing.md#handing-over-later" in facts["note"]
    assert facts["note"] in card and "pipeline_tag: feature-extraction" in card and "pipeline(" not in card
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], {"FOLDER": tmp_path})


def test_logits_are_computed_only_at_targets(trainings, tokenizer, tmp_path):
    """With a real vocabulary, they are nearly all that a small model's export costs."""
    run, rows = trainings.once(), []

    def count(module, inputs, output):
        if isinstance(module, torch.nn.Linear) and module.out_features == tokenizer.vocab_size:
            rows.append(output.shape[:-1].numel())

    with torch.nn.modules.module.register_module_forward_hook(count):
        export(run.folder, tmp_path)
    targets = int(re.search(r"on (\d+) targets", (tmp_path / "README.md").read_text())[1])
    assert sum(rows) == 40 + 2 * targets  # the check's, then with keys attended and hidden


@pytest.mark.parametrize("settings", ["", "model.family=megatron"])
def test_a_checkpoint_that_is_removed_meanwhile_is_still_exported(trainings, tmp_path, monkeypatch, settings):
    """As by a job on another node, which our lock doesn't reach."""
    run = shutil.copytree(trainings.once(*settings.split()).folder, tmp_path / "run")

    def then_removed(final):
        shutil.rmtree(run / "checkpoints")
        return atomic(final)

    monkeypatch.setattr("megabpdec.convert.export.atomic", then_removed)
    if settings:
        facts = export_megatron(run, tmp_path / "out", None, MegatronLayout())
    else:
        facts = export(run, tmp_path / "out", with_decoder=True)
    assert facts["step"] == 10 and facts["largest_logit_difference"] < 1e-5


def test_what_cannot_be_exported(trainings, tmp_path):
    assert "is not a run folder" in command("export", tmp_path, "--output", tmp_path / "x").error()
    assert (
        "hasn't kept step 3"
        in command("export", trainings.once().folder, "--step", 3, "--output", tmp_path / "x").error()
    )
    to_megatron = ["export", trainings.once().folder, "--format", "megatron", "--output", tmp_path / "x"]
    assert "Only model.family=megatron" in command(*to_megatron).error()
    assert not any(tmp_path.iterdir())
