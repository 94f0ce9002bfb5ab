"""Fine-tuning today's encoders, each with its own kind of tokenizer."""

import json

import numpy as np
import pytest
import torch
import transformers

from megabpdec.errors import UserError
from megabpdec.finetune.job import evaluate, finetune
from megabpdec.finetune.trainer import FinetuneTrainer
from tests.convert.helpers import combinations
from tests.lookalikes import LOOKALIKES, saved_encoder


def first_dev_input(task, data):
    if task == "squad2":
        paragraph = json.loads((data / "dev.json").read_text())["data"][0]["paragraphs"][0]
        return paragraph["qas"][0]["question"], paragraph["context"]
    example = json.loads((data / "dev.jsonl").read_text().splitlines()[0])
    return (example["text"] if task == "classify" else " ".join(example["tokens"]),)


@pytest.mark.parametrize(("name", "task"), combinations(list(LOOKALIKES), ["ner", "classify", "squad2"]))
def test_the_saved_model_keeps_the_encoder_and_gives_our_logits(toy_data, tmp_path, monkeypatch, name, task):
    data, output = toy_data(task), tmp_path / "tuned"
    settings = ["train.steps=2", "train.global_batch=4", "data.train_rows=8", "optimizer.lr=1e-2"]
    source = saved_encoder(name, tmp_path / "encoder")
    [trial] = finetune(task, source, data, output, settings).trials
    seen, predict = [], FinetuneTrainer.predict
    monkeypatch.setattr(FinetuneTrainer, "predict", lambda *given: seen.extend(predict(*given)) or seen)
    assert evaluate(task, str(output), data, None)["score"] == pytest.approx(trial.score)

    [class_name] = json.loads((output / "config.json").read_text())["architectures"]
    model, loading = getattr(transformers, class_name).from_pretrained(output, output_loading_info=True)
    assert not any(loading.values())
    # Two steps move a weight by about twice the learning rate at most, and a reset would move it much further.
    for key, before in transformers.AutoModelForMaskedLM.from_pretrained(source).base_model.named_parameters():
        assert (model.base_model.get_parameter(key) - before).abs().max() < 0.03, key
    inputs = transformers.AutoTokenizer.from_pretrained(output)(*first_dev_input(task, data), return_tensors="pt")
    assert ("token_type_ids" in inputs) == (name == "albert")
    with torch.no_grad():
        outputs = model(**inputs)
    expected = (outputs.logits if "logits" in outputs else torch.stack(outputs[:2], dim=-1))[0].numpy()
    np.testing.assert_allclose(seen[0][: len(expected)], expected, atol=1e-5)


def test_a_model_that_reads_its_last_token_is_refused(toy_data, tmp_path):
    saved_encoder("eurobert", tmp_path)
    transformers.GPT2Config(n_layer=1).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="Choose a BERT-like encoder"):
        finetune("classify", str(tmp_path), toy_data("classify"), None)
