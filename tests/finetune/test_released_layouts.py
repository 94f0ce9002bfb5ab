"""DeBERTa, ELECTRA, MPNet and T5: from tiny folders that are laid out as the released ones are, and from runs."""

import io
import json
from functools import cache

import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file

from megabpdec.distributed.context import DistContext
from megabpdec.embeddings.contrastive import finetune_embed
from megabpdec.embeddings.embedder import Embedder, TextEncoder
from megabpdec.errors import UserError
from megabpdec.finetune import trainer
from megabpdec.finetune.job import evaluate, finetune
from megabpdec.finetune.models import Backbone
from megabpdec.finetune.settings import load_settings
from megabpdec.scoring.evaluations import evaluate_encoder
from megabpdec.scoring.scorer import add_tasks
from tests.convert.helpers import write_run
from tests.finetune.conftest import KEYWORDS, STOP_WORDS
from tests.finetune.test_classes import first_dev_input
from tests.finetune.test_training import prepared
from tests.jobs import rare

WORDS = [*STOP_WORDS, *KEYWORDS, "a"]
SIZES = {"num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
DEBERTA = SIZES | {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]}
DEBERTA |= {"share_att_key": True, "norm_rel_ebd": "layer_norm", "position_biased_input": False, "type_vocab_size": 0}
T5 = {"num_layers": 2, "d_model": 16, "num_heads": 2, "d_kv": 4, "d_ff": 24, "relative_attention_num_buckets": 8}
MODELS = {
    "deberta-v3": ("DebertaV2Model", DEBERTA),
    "deberta-v2": ("DebertaV2ForMaskedLM", DEBERTA | {"conv_kernel_size": 3}),
    "electra": ("ElectraForPreTraining", SIZES | {"embedding_size": 8}),
    "mpnet": ("MPNetModel", SIZES | {"max_position_embeddings": 130}),
    "t5": ("T5ForConditionalGeneration", T5),
    "t5-1.1": ("T5ForConditionalGeneration", T5 | {"feed_forward_proj": "gated-gelu"}),
    "t5-encoder": ("T5EncoderModel", T5),
}
SHORT = ["train.steps=2", "train.global_batch=4", "data.train_rows=8", "optimizer.lr=1e-2", "train.precision=fp32"]


@cache
def sentencepiece_model(**special):
    file = io.BytesIO()
    options = {"vocab_size": 60, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1, "pad_id": 0}
    texts = (" ".join(WORDS[start:]) for start in range(len(WORDS)))
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=texts, model_writer=file, **options, **special)
    return file.getvalue()


def released(name, folder):
    """The vocabulary in its config is larger than its tokenizer's, and it has no tokenizer.json."""
    class_name, settings = MODELS[name]
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(vocab_size=192, **settings))
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    if name.startswith("deberta"):
        pieces = {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
        (folder / "spm.model").write_bytes(sentencepiece_model(bos_id=1, eos_id=2, unk_id=3, **pieces))
        (folder / "tokenizer_config.json").write_text('{"do_lower_case": false, "vocab_type": "spm"}')
    elif name.startswith("t5"):
        (folder / "spiece.model").write_bytes(sentencepiece_model(bos_id=-1, eos_id=1, unk_id=2))
    else:
        special = "[PAD] [CLS] [SEP] [MASK] [UNK]" if name == "electra" else "<s> <pad> </s> <mask> [UNK]"
        (folder / "vocab.txt").write_text("\n".join([*special.split(), *WORDS]))
        (folder / "tokenizer_config.json").write_text('{"do_lower_case": true}')
    if name == "t5-1.1":
        config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
        del config["scale_decoder_outputs"]
        (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
        save_file(tensors | {"lm_head.weight": torch.randn(192, 16)}, folder / "model.safetensors")
    return str(folder)


def cases(tasks, quick):
    return [(name, task) if (name, task) in quick else rare(name, task) for name in MODELS for task in tasks]


QUICK = [("deberta-v3", "classify"), ("electra", "squad2"), ("mpnet", "ner"), ("t5", "squad2"), ("t5", "ner")]
QUICK += [("t5-1.1", "classify"), ("t5-encoder", "classify"), ("t5-encoder", "squad2")]


@pytest.mark.parametrize(("name", "task"), cases(["classify", "ner", "squad2"], QUICK))
def test_the_saved_model_keeps_the_weights_and_gives_our_logits(toy_data, tmp_path, monkeypatch, name, task):
    data, output, source = toy_data(task), tmp_path / "tuned", released(name, tmp_path / "source")
    [trial] = finetune(task, source, data, output, [*SHORT, "data.seq_len=128"]).trials
    seen, predict = [], trainer.FinetuneTrainer.predict
    monkeypatch.setattr(trainer.FinetuneTrainer, "predict", lambda *given: seen.extend(predict(*given)) or seen)
    assert evaluate(task, str(output), data, None)["score"] == pytest.approx(trial.score)

    head = {"classify": "SequenceClassification", "squad2": "QuestionAnswering"}.get(task, "TokenClassification")
    head = "TokenClassification" if (name, task) == ("t5-encoder", "squad2") else head
    model, loading = getattr(transformers, f"AutoModelFor{head}").from_pretrained(output, output_loading_info=True)
    assert not any(loading.values())
    before = getattr(transformers, MODELS[name][0]).from_pretrained(source).base_model.state_dict()
    before |= {key: value for key, value in load_file(f"{source}/model.safetensors").items() if key in before}
    for key, after in model.base_model.named_parameters():
        is_new = key.startswith("qa_outputs") or (name == "t5-encoder" and key.startswith("decoder"))
        assert is_new or (after - before[key]).abs().max() < 0.03, key  # a reset would move it much further

    texts = first_dev_input(task, data)
    inputs = transformers.AutoTokenizer.from_pretrained(output)(*texts, return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == transformers.AutoTokenizer.from_pretrained(source)(*texts)["input_ids"]
    assert ("token_type_ids" in inputs) == (name == "electra") and inputs["input_ids"].shape[1] <= 128
    with torch.no_grad():
        outputs = model(**inputs)
    expected = (outputs.logits if "logits" in outputs else torch.stack(outputs[:2], dim=-1))[0].numpy()
    np.testing.assert_allclose(seen[0][: len(expected)], expected, atol=1e-5)


@pytest.mark.parametrize(("name", "task"), cases(["regress", "squad2"], [("t5", "regress"), ("electra", "squad2")]))
def test_the_encoder_can_be_frozen(toy_data, tmp_path, name, task):
    data, source = toy_data(task), released(name, tmp_path / "source")
    [trial] = finetune(task, source, data, tmp_path / "tuned", [*SHORT, "model.frozen=true"]).trials
    assert len(trial.layer_weights) == 3
    assert evaluate(task, str(tmp_path / "tuned"), data, None)["score"] == pytest.approx(trial.score, abs=1e-3)


@pytest.mark.parametrize("name", [name if name == "t5-1.1" else rare(name) for name in MODELS])
def test_an_embedding_model_gives_the_vectors_of_sentence_transformers(tmp_path, name):
    from sentence_transformers import SentenceTransformer

    texts, output = [" ".join(WORDS[start:]) for start in range(8)], tmp_path / "tuned"
    for split in ("train", "dev"):
        rows = (json.dumps({"query": text.split()[0], "positive": text}) for text in texts)
        (tmp_path / f"{split}.jsonl").write_text("\n".join(rows))
    finetune_embed(released(name, tmp_path / "source"), tmp_path, output, SHORT)
    tokenize = TextEncoder(Backbone(str(output), str(output)), load_settings([], {}))
    ours = Embedder(tokenize, DistContext()).embed(tokenize(texts, "any"))
    np.testing.assert_allclose(ours, SentenceTransformer(str(output)).encode(texts), atol=1e-5)


@pytest.mark.parametrize(("name", "precision"), [("deberta-v3", "bf16"), ("deberta-v3", "fp16"), ("t5", "bf16")])
def test_half_precision_follows_full_precision(toy_data, tmp_path, name, precision):
    source, data, losses = released(name, tmp_path), toy_data("classify"), []
    for each in ("fp32", precision):
        samples, new_trainer = prepared(
            "classify", source, data, [*SHORT, "model.dropout=0", f"train.precision={each}"]
        )
        losses += [loss for _, loss in new_trainer().train(samples, 0.01, seed=1)]
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.03)


def test_t5_never_runs_in_fp16(toy_data, tmp_path, monkeypatch):
    source, data = released("t5", tmp_path), toy_data("classify")
    with pytest.raises(UserError, match="overflow fp16"):
        finetune("classify", source, data, None, ["train.precision=fp16"])
    monkeypatch.setattr(trainer, "choose_precision", lambda *_: "fp16")  # as on a GPU without bf16
    assert prepared("classify", source, data, [])[1]().training_precision == "fp32"


def test_t5_reads_texts_of_any_length_and_texts_that_hold_its_end_token(tmp_path):
    source = released("t5", tmp_path / "source")
    assert Backbone(source, source).trained_length == 512
    for split in ("train", "dev"):
        (tmp_path / f"{split}.csv").write_text(f"text,label\nthe </s> of,x\nthe to of,y\n{'the ' * 600},x\nis,y\n")
    options = ["train.steps=1", "train.precision=fp32", "data.seq_len=520"]
    assert finetune("classify", source, tmp_path, None, options).counts == {"examples": 4}


def test_a_t5_that_lacks_part_of_its_decoder_is_refused(toy_data, tmp_path):
    source = released("t5", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["decoder.final_layer_norm.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    for task in ("classify", "squad2"):
        with pytest.raises(UserError, match=r"lacks the tensor \S*decoder\.final_layer_norm"):
            finetune(task, source, toy_data(task), None, SHORT)


@pytest.mark.parametrize("name", ["electra", "t5"])
def test_a_model_without_a_masked_lm_head_has_no_such_loss(tmp_path, name):
    (tmp_path / "text.txt").write_text(" ".join(WORDS * 9))
    with pytest.raises(UserError, match="has no masked-LM head"):
        evaluate_encoder("mlm", released(name, tmp_path / "source"), tmp_path / "text.txt")


@pytest.mark.parametrize(
    ("settings", "class_prefix"),
    [
        ("model.family=deberta objective.kind=rtd", "DebertaV2"),
        ("model.family=t5 objective.kind=span decoder.kind=cross decoder.layers=2", "T5"),
        rare("model.family=electra objective.kind=rtd decoder.layers=0", "Electra"),
        rare("model.family=t5", "T5"),
    ],
)
def test_a_run_is_fine_tuned_and_has_no_masked_lm_loss(gapped, toy_data, tmp_path, settings, class_prefix):
    run, data = write_run(tmp_path / "run", gapped.settings, settings), toy_data("classify")
    finetune("classify", str(run.folder), data, tmp_path / "tuned", [*SHORT, "optimizer.lr=0"])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "tuned")
    assert type(model).__name__ == f"{class_prefix}ForSequenceClassification"
    if "cross" in settings:
        assert torch.equal(model.transformer.decoder.final_layer_norm.weight, run.weights["head.decoder_norm.weight"])
    with pytest.raises(UserError, match="has no masked-LM head"):
        evaluate_encoder("mlm", str(run.folder), data / "train.jsonl")
    with pytest.raises(UserError, match="The task mlm needs a masked-LM head"):
        add_tasks(run.folder, {"mlm": []}, [data / "train.jsonl"])
