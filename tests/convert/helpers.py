"""Small models that `transformers` itself builds."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForMaskedLM

from tests.jobs import command

SHAPE = {
    "num_hidden_layers": 3,
    "hidden_size": 24,
    "num_attention_heads": 2,
    "intermediate_size": 40,
    "vocab_size": 512,
}
SPECIAL_IDS = {"pad_token_id": 0, "bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
PLAIN_MLM = [
    "decoder.layers=0",
    "objective.hide=none",
    "model.dropout=0",
    "optimizer.lr=0",
    "train.steps=1",
    "train.precision=fp32",
]


def hf_model(model_type, kind=AutoModelForMaskedLM, **settings):
    """With random norms and biases too, since ones and zeros would hide a mix-up."""
    torch.manual_seed(0)
    model = kind.from_config(AutoConfig.for_model(model_type, **SHAPE | SPECIAL_IDS | settings)).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def assert_same_loss(model, settings, tmp_path, ranks=1, tolerance=1e-5, vocab_size=None):
    """Of a run's first step, and of `model` on the same sequences, which are returned."""
    arguments = ["tiny", *PLAIN_MLM, "train.global_batch=4", f"run.dir={tmp_path}/run", *settings]
    command("train", *arguments, ranks=ranks, timeout=900).check()
    sequences = command("preview", *arguments, "--json").json()
    with torch.no_grad():
        logits = torch.cat([model(torch.tensor([s["input_ids"]])).logits[0, :, :vocab_size] for s in sequences])
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor([i for s in sequences for i in s["labels"]]))
    loss = json.loads((tmp_path / "run/metrics.jsonl").read_text())["loss"]
    print(f"loss {loss:.6f}, {abs(loss - expected.item()):.1e} from transformers'")
    assert loss == pytest.approx(expected.item(), abs=tolerance)
    return sequences
