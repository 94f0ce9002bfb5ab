"""`evaluate mlm`, against the loss of `transformers`."""

import json
import math

import numpy as np
import pytest
import torch
import transformers

from megabpdec.errors import UserError
from megabpdec.scoring.evaluations import evaluate_encoder
from tests.convert.helpers import ODD_SETTINGS, make_tokenizer, odd_model
from tests.jobs import command, slow
from tests.task_files import paragraphs, random_encoder


def expected_scores(model, tokenizer, texts, seq_len):
    """One sample at a time, with no padding and the whole head."""
    loss = correct = targets = tokens = 0
    for number, text in enumerate(texts):
        ids = torch.tensor(tokenizer(text, add_special_tokens=False)["input_ids"])
        is_target = torch.tensor(np.random.default_rng([0, number]).random(len(ids)) < 0.15) & (
            ids != tokenizer.unk_token_id
        )
        tokens, targets = tokens + len(ids), targets + int(is_target.sum())
        for part, chosen in zip(ids.split(seq_len - 2), is_target.split(seq_len - 2), strict=True):
            masked = part.masked_fill(chosen, tokenizer.mask_token_id).tolist()
            logits = model(torch.tensor([[tokenizer.cls_token_id, *masked, tokenizer.sep_token_id]])).logits[0, 1:-1][
                chosen
            ]
            loss += torch.nn.functional.cross_entropy(logits, part[chosen], reduction="sum").item()
            correct += int((logits.argmax(-1) == part[chosen]).sum())
    bits = loss / targets * tokens / len("".join(texts).encode()) / math.log(2)
    scores = {"loss": loss / targets, "bits_per_byte": bits, "score": bits, "accuracy": 100 * correct / targets}
    return scores | {"examples": len(texts), "tokens": tokens, "targets": targets}


@pytest.fixture(scope="module")
def texts(manual):
    some = paragraphs(manual, 12)
    return [*some[:4], "東京 " * 9 + "é name", " ".join(some[4:])]  # unknown tokens, and several passages


@pytest.fixture
def text_file(texts, tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(texts) + "\n\n", encoding="utf-8")
    return tmp_path / "text.txt"


@pytest.mark.parametrize(
    "model_type", ["bert", "modernbert", *(slow(name) for name in ODD_SETTINGS if name != "modernbert")]
)
def test_the_loss_of_every_class(tokenizer, texts, text_file, tmp_path, model_type):
    model, folder = odd_model(model_type), tmp_path / "model"
    model.save_pretrained(folder)
    tokenizer.save(folder)
    expected = expected_scores(model, transformers.AutoTokenizer.from_pretrained(folder), texts, 50)
    assert evaluate_encoder("mlm", str(folder), text_file, ["data.seq_len=50"]).as_json() == pytest.approx(
        expected, rel=1e-5
    )


def test_the_targets_depend_on_neither_the_length_nor_the_ranks(encoder, task_files):
    alone = evaluate_encoder("mlm", encoder, task_files).as_json()
    shared = command("evaluate", "mlm", "--model", encoder, "--data", task_files, "--json", ranks=2).json()
    shorter = evaluate_encoder("mlm", encoder, task_files, ["data.seq_len=9"]).as_json()
    assert (
        shared == pytest.approx(alone) and shorter["targets"] == alone["targets"] and shorter["loss"] != alone["loss"]
    )


def test_a_model_that_knows_nothing_pays_for_its_vocabulary_on_each_token(manual, texts, text_file, tmp_path):
    folder = make_tokenizer(manual, "bpe", 400, tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos")}
    model = odd_model("roberta", vocab_size=400, **ids)
    for weight in model.lm_head.parameters():
        weight.data.zero_()
    model.save_pretrained(folder)
    tokens = sum(len(tokenizer.tokenize(text)) for text in texts)
    expected = math.log2(400) * tokens / len("".join(texts).encode())
    assert evaluate_encoder("mlm", str(folder), text_file).score == pytest.approx(expected)


def test_what_has_no_loss_is_refused(encoder, tokenizer, manual, tmp_path):
    bare, file = random_encoder(tmp_path / "bare", tokenizer, kind=transformers.AutoModel), tmp_path / "text.jsonl"
    file.write_text(json.dumps({"body": "the name"}))
    for model, data, overrides, message in [
        (bare, file, ["data.text=body"], "has no masked-LM head"),
        (encoder, file, [], "line 1: there is no 'text'.* data.text=NAME, or set data.skip_bad=true"),
        (encoder, file, ["data.text=body"], "too short"),
        (encoder, manual / "all.bin", [], "a tokenized dataset, not text"),
    ]:
        with pytest.raises(UserError, match=message):
            evaluate_encoder("mlm", model, data, overrides)
