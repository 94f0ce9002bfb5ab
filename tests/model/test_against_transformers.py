"""Our packed, reordered model against a naive one: `transformers` layers, dense masks, written order."""

import itertools
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForMaskedLM
from transformers.models.modernbert import modeling_modernbert

from megabpdec.config import load_config
from megabpdec.convert.hf.config import to_hf_config
from megabpdec.convert.hf.names import hf_names
from megabpdec.data.tokenizer import load_tokenizer
from megabpdec.distributed.context import DistContext
from megabpdec.model.init import in_decoder, shapes
from megabpdec.objectives.batch import NO_LABEL, Capacity
from megabpdec.objectives.preview import unpack_sequences
from megabpdec.training.setup import prepare
from tests.models import model_with, rough_weights


@pytest.fixture(autouse=True)
def rotary_in_float64(monkeypatch):
    """ModernBERT's class rotates in fp32, whatever the model's dtype."""

    def rotate(query, key, cos, sin, unsqueeze_dim):
        cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
        return [part * cos + modeling_modernbert.rotate_half(part) * sin for part in (query, key)]

    monkeypatch.setattr(modeling_modernbert, "apply_rotary_pos_emb", rotate)


class Naive(torch.nn.Module):
    """A `transformers` masked LM, with the layers of a second such model as its decoder."""

    def __init__(self, architecture, tokenizer, weights):
        super().__init__()
        self.architecture, self.is_modernbert = architecture, architecture.export_as == "modernbert"

        def build(layers):
            settings = to_hf_config(replace(architecture, layers=layers), tokenizer, dropout=0)
            config = AutoConfig.for_model(**settings)
            return AutoModelForMaskedLM.from_config(config).double()

        self.hf_model, spare = build(architecture.layers), build(1 + architecture.decoder_layers).base_model
        self.layer = (spare.layers if self.is_modernbert else spare.encoder.layer)[1:]
        self.final_norm = torch.nn.Identity()
        if architecture.family != "bert" and architecture.decoder_layers:
            self.final_norm = spare.final_norm if self.is_modernbert else spare.encoder.ln
        with torch.no_grad():
            for name, weight in weights.items():
                hf_parameters = self.parameters_for(name)
                for parameter, part in zip(hf_parameters, weight.chunk(len(hf_parameters)), strict=True):
                    parameter.copy_(part)

    def parameters_for(self, name):
        owner = self if in_decoder(name) else self.hf_model
        return [owner.get_parameter(hf_name) for hf_name in hf_names(name, self.architecture)]

    def forward(self, sequence):
        ids, labels = torch.tensor([sequence["input_ids"]]), torch.tensor(sequence["labels"])
        visible = torch.tensor(sequence["visible"])
        encoded = decoded = self.hf_model.base_model(ids, attention_mask=visible[:1]).last_hidden_state
        extra = {}
        if self.is_modernbert:
            positions = torch.arange(ids.shape[1])[None]
            extra["position_embeddings"] = self.hf_model.model.rotary_emb(encoded, positions, "full_attention")
        for layer, keys in zip(self.layer, visible[1:], strict=True):
            dense_mask = torch.where(keys, 0.0, -torch.inf).double().expand(1, 1, len(keys), -1)
            decoded = layer(decoded, attention_mask=dense_mask, **extra)
            decoded = decoded[0] if isinstance(decoded, tuple) else decoded
        weight = torch.tensor(sequence["from_decoder"], dtype=torch.float64)[:, None]
        mixed = weight * self.final_norm(decoded) + (1 - weight) * encoded
        if self.is_modernbert:
            logits = self.hf_model.decoder(self.hf_model.head(mixed))
        else:
            logits = (getattr(self.hf_model, "lm_head", None) or self.hf_model.cls)(mixed)
        return F.cross_entropy(logits[0], labels, reduction="sum")


@cache  # building the `transformers` models takes longer than running them
def models_of(architecture, tokenizer_name):
    weights = rough_weights(architecture)
    return model_with(architecture, weights), Naive(architecture, load_tokenizer(tokenizer_name), weights)


def toy(trainings, settings, samples=3):
    run = prepare(load_config("tiny", [*trainings.settings, "objective.rate=0.3", *settings.split()]), DistContext())
    return run, run.objective(run.train_data.read(np.arange(samples)), Capacity(samples + 1, multiple=8))


SETTINGS = [
    f"objective.hide={hide} decoder.unmask={unmask} decoder.layers={unmask.count(',') + 1} decoder.mix_by={mix_by}"
    for hide, unmask, mix_by in itertools.product(
        ("targets", "mask", "none"), ("0.5,1", "1,0", "0,0", "1", "0.2,0.9,0.6"), ("token", "sequence", "blend")
    )
]
OTHER_MODELS = [
    f"{model} {setting}"
    for model in ("model.family=megatron", "model.family=modern", "model.export_as=roberta")
    for setting in (*SETTINGS[::11], "decoder.layers=0")
]


@pytest.mark.parametrize(
    "settings",
    [*SETTINGS, *OTHER_MODELS, "decoder.layers=0 objective.hide=none", "decoder.mix=0", "data.format=full-sentences"],
)
def test_loss_and_every_gradient(trainings, settings):
    run, batch = toy(trainings, f"decoder.mix=0.6 {settings}")
    ours, naive = models_of(run.architecture, run.tokenizer.name)
    ours.zero_grad()
    naive.zero_grad()

    loss = ours(batch)["loss"] / batch.counts["targets"]
    sequences = unpack_sequences(batch)
    targets = sum(label != NO_LABEL for sequence in sequences for label in sequence["labels"])
    expected = sum(map(naive, sequences)) / targets
    assert loss.item() == pytest.approx(expected.item(), abs=1e-9, rel=0)

    loss.backward()
    expected.backward()
    gradients = {name: parameter.grad for name, parameter in ours.named_weights()}
    reference = {name: torch.cat([p.grad for p in naive.parameters_for(name)]) for name in shapes(run.architecture)}
    torch.testing.assert_close(gradients, reference, rtol=0, atol=1e-9)
    assert sum(map(torch.numel, gradients.values())) == sum(map(torch.numel, naive.parameters()))


def test_validation_reads_the_decoder_and_the_encoder_alone(trainings):
    run, batch = toy(trainings, "")
    weights = rough_weights(run.architecture)
    sums, naive = (model_with(run.architecture, weights).eval()(batch), Naive(run.architecture, run.tokenizer, weights))
    mask = run.tokenizer.id_of("mask_token")

    def naive_loss(weight, only_masks=False):
        total = 0
        for sequence in unpack_sequences(batch):
            pairs = zip(sequence["labels"], sequence["input_ids"], strict=True)
            labels = [NO_LABEL if only_masks and token != mask else label for label, token in pairs]
            total += naive(sequence | {"from_decoder": [weight] * len(labels), "labels": labels}).item()
        return pytest.approx(total, abs=1e-9, rel=0)

    assert sums["loss"].item() == naive_loss(1)
    assert sums["encoder_loss/mlm"].item() == naive_loss(0)
    assert sums["mask_loss"].item() == naive_loss(1, only_masks=True)


@pytest.mark.parametrize("family", ["bert", "megatron", "modern"])
@pytest.mark.parametrize("hide", ["targets", "none"])
def test_a_hidden_token_changes_no_other_encoder_output(trainings, family, hide):
    run, batch = toy(trainings, f"model.family={family} objective.hide={hide}")
    encoder = model_with(run.architecture, rough_weights(run.architecture))
    encoder.keep_layers(["embeddings", "encoder.0", "encoder.1"])
    before = encoder.run_layers(batch)["tokens"]
    for index in batch.target_indices[: batch.counts["targets"]].tolist():
        original = batch.input_ids[index].item()
        batch.input_ids[index] = 100 + (original == 100)
        changed = (encoder.run_layers(batch)["tokens"] != before).any(1).nonzero().flatten().tolist()
        batch.input_ids[index] = original
        assert changed == [index] if hide == "targets" else len(changed) > 1
