"""What a run can change about the model that it continues: a decoder, more positions, a new tokenizer."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

from megabpdec.convert.adapt import VOCAB_TENSORS, old_pieces, with_new_tokenizer
from megabpdec.convert.export import export
from megabpdec.convert.sources import open_model
from megabpdec.data.tokenizer import load_tokenizer
from megabpdec.errors import UserError
from megabpdec.model.init import shapes
from megabpdec.objectives.batch import Capacity
from tests.convert.helpers import PLAIN_MLM, hf_model, initial_weights, make_tokenizer, odd_model, prepared, write_run
from tests.jobs import command
from tests.lookalikes import saved_encoder
from tests.models import model_with


@pytest.fixture(scope="module")
def tokenizers(manual, tokenizer, tmp_path_factory):
    made = {"old": tokenizer}
    for kind in ("wordpiece", "bpe", "sentencepiece"):
        made[kind] = load_tokenizer(str(make_tokenizer(manual, kind, 900, tmp_path_factory.mktemp(kind))))
    return made


def continued(manual, *settings):
    return prepared(f"data.train={manual}/all", *settings)


@pytest.mark.parametrize(("model_type", "layers"), [("bert", 1), ("bert", 4), ("distilbert", 2), ("albert", 2)])
def test_a_fresh_decoder_passes_the_encoders_output_on_and_can_learn(manual, tmp_path, model_type, layers):
    hf_model(model_type, hidden_size=128).save_pretrained(tmp_path)
    run = continued(manual, f"model.init_from={tmp_path}", f"decoder.layers={layers}")
    model = model_with(run.architecture, initial_weights(run))
    batch = run.objective(run.train_data.read(np.arange(2)), Capacity())
    model(batch)["loss"].backward()
    assert all(block.mlp.output.weight.grad.any() for block in model.decoder.values())
    outputs = model.run_layers(batch)
    decoded, encoded = outputs["decoded"], outputs["encoded"]
    assert (decoded - encoded).std() < 0.01 * encoded.std()


@pytest.mark.parametrize("model_type", ["megatron-bert", "modernbert", "eurobert", "ultrabert"])
def test_a_fresh_decoder_leaves_a_pre_ln_models_loss_as_it_was(manual, tmp_path, model_type):
    odd_model(model_type).save_pretrained(tmp_path)
    losses = []
    for layers in (0, 2):
        run = continued(manual, f"model.init_from={tmp_path}", f"decoder.layers={layers}", "decoder.mix=1")
        model = model_with(run.architecture, initial_weights(run))
        losses.append(model(run.objective(run.train_data.read(np.arange(4)), Capacity()))["loss"].item())
    assert losses[1] == pytest.approx(losses[0], rel=1e-6)


def test_more_positions_repeat_the_trained_ones(manual, tmp_path):
    model = hf_model("roberta", max_position_embeddings=33, type_vocab_size=1)
    model.save_pretrained(tmp_path / "source")
    settings = [*PLAIN_MLM, f"data.train={manual}/all", "data.seq_len=80", f"model.init_from={tmp_path}/source"]
    with pytest.raises(UserError, match=r"model\.max_positions"):
        prepared(*settings)
    write_run(tmp_path / "run", settings, "model.max_positions=80 train.validate_rows=2")
    export(tmp_path / "run", tmp_path / "long")
    long = AutoModelForMaskedLM.from_pretrained(tmp_path / "long")
    old, new = (m.roberta.embeddings.position_embeddings.weight for m in (model, long))
    assert torch.equal(new, torch.cat([old, old[1:], old[1:17]]))
    ids = torch.arange(5, 85)[None]
    assert torch.equal(long(ids[:, :32]).logits, model(ids[:, :32]).logits) and long(ids).logits.isfinite().all()


def test_a_shorter_phase_with_rope_keeps_the_decoders_first_positions(manual, tmp_path):
    settings = ["model.family=modern", "model.layers=1", "decoder.kind=emd", "data.seq_len=16"]
    first = write_run(tmp_path, [f"data.train={manual}/all", *settings]).weights
    settings += [f"model.init_from={tmp_path}", "model.init_with=decoder", "model.max_positions=20"]
    run = continued(manual, *settings)
    name = "encoder.0.decoder_positions.weight"
    assert len(first[name]) > 20 and torch.equal(run.start.weights(name), first[name][:20])


def test_a_longer_phase_keeps_the_optimizer_state(trainings, manual):
    first, name = trainings.once(), "embeddings.positions.weight"
    settings = [f"model.init_from={first.folder}", "model.max_positions=64", "model.init_with=decoder,optimizer"]
    moments = continued(manual, *settings).start.optimizer_state["exp_avg_sq"](name)
    assert len(moments) == 64 and torch.equal(moments[:40], first.tensors("exp_avg_sq")[name])


def test_a_run_moves_to_a_new_tokenizer_only_when_asked_and_resumes(trainings, manual, tokenizers, tmp_path):
    first = trainings.once()
    old, new = (AutoTokenizer.from_pretrained(tokenizers[kind].name) for kind in ("old", "wordpiece"))
    command("preprocess", manual / "text.jsonl", "--tokenizer", new.name_or_path, "--output", tmp_path / "new").check()
    settings = f"data.train={tmp_path}/new model.init_from={first.folder} optimizer.lr=0 train.steps=2"
    settings += " train.validate_every=0"
    with pytest.raises(UserError, match=r"model\.new_tokenizer"):
        prepared(*trainings.settings, *settings.split(), f"data.tokenizer={new.name_or_path}")
    trainings.run(f"{settings} model.new_tokenizer=true run.stop_step=1", folder=tmp_path / "run").outcome.check()
    second = trainings.run(f"{settings} model.new_tokenizer=true", folder=tmp_path / "run")

    old_ids, new_ids = old.get_vocab(), new.get_vocab()
    shared = old_ids.keys() & new_ids.keys()
    words = [token for token in new_ids.keys() - shared if token.isalpha()]
    assert len(shared) > 300 and len(words) > 100
    for name in ("embeddings.words.weight", "head.vocabulary.bias"):
        before, after = first.tensors()[name], second.tensors()[name]
        assert len(after) == 900 and all(torch.equal(after[new_ids[t]], before[old_ids[t]]) for t in shared)
        for word in words:
            torch.testing.assert_close(after[new_ids[word]], before[old.encode(word, add_special_tokens=False)].mean(0))


@pytest.mark.parametrize("new_kind", ["wordpiece", "bpe", "sentencepiece"])
@pytest.mark.parametrize("old_kind", ["old", "bpe", "sentencepiece"])
def test_old_pieces_spell_the_same_text_across_kinds(tokenizers, old_kind, new_kind):
    old, new = tokenizers[old_kind], tokenizers[new_kind]
    text = "The interpreter evaluates unhashable subscriptions in nested comprehensions"
    pieces = old_pieces(old, new)
    tokens = new.encode([f" {text}"])[0]
    if old_kind == "old":  # WordPiece has no piece for a lone space, which starts from the unknown token
        spaces = [token for token in tokens if new.backend.id_to_token(token) in ("\u2581", "\u0120")]
        assert all(pieces[token] == [old.id_of("unk_token")] for token in spaces)
        tokens = [token for token in tokens if token not in spaces]
    spelt = old.backend.decode([piece for token in tokens for piece in pieces[token]])
    assert spelt.strip() == new.backend.decode(tokens).strip() and "unhashable" in spelt
    assert all(pieces[new.id_of(role)] == [old.id_of(role)] for role in new.roles)
    assert old_kind != new_kind or pieces == [[index] for index in range(new.vocab_size)]


@pytest.mark.parametrize("name", ["mmbert", "eurobert", "ultrabert", "camembert", "albert"])
def test_todays_encoders_keep_shared_tokens_under_a_new_tokenizer(tokenizers, tmp_path, name):
    before, new = open_model(saved_encoder(name, tmp_path)), tokenizers["bpe"]
    after = with_new_tokenizer(before, new)
    assert {key: after.read(key).shape for key in after.encoder_names()} == shapes(after.architecture)
    old_ids, new_ids = ([each.id_of("mask_token"), each.backend.token_to_id(",")] for each in (before.tokenizer, new))
    for key in set(VOCAB_TENSORS) & set(before.encoder_names()):
        assert torch.equal(after.read(key)[new_ids], before.read(key)[old_ids])


def test_robertas_positions_follow_the_new_pad_id(tokenizers, tmp_path):
    old, new = tokenizers["old"], tokenizers["bpe"]
    assert (old.id_of("pad_token"), new.id_of("pad_token")) == (0, 1)
    hf_model("roberta").save_pretrained(tmp_path)
    before = replace(open_model(str(tmp_path)), tokenizer=old)
    after, name = with_new_tokenizer(before, new), "embeddings.positions.weight"
    assert after.architecture.position_offset == 2 and torch.equal(after.read(name)[1:], before.read(name))
