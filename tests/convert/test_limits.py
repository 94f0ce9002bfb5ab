"""Conversion under a cap on memory and time."""

import json
import resource
from functools import partial

import pytest
import torch
from transformers import AutoModelForMaskedLM

from tests.convert.helpers import hf_model, slow
from tests.jobs import command
from tests.sabotage import cap_memory


@pytest.mark.parametrize(
    ("model_type", "setting", "size"),
    [
        ("modernbert", "num_hidden_layers", 10**9),
        ("bert", "num_hidden_layers", 100),
        slow("bert", "num_labels", 10**9),
        slow("bert", "hidden_size", 10**12),
        slow("bert", "vocab_size", 10**20),
    ],
)
def test_an_absurd_size_is_refused_by_its_setting(tmp_path, model_type, setting, size):
    hf_model("bert").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"model_type": model_type, setting: size}
    (tmp_path / "config.json").write_text(json.dumps(config))
    outcome = command("import", tmp_path, "--output", tmp_path / "out", before=cap_memory, timeout=30)
    assert f"{setting}={size}" in outcome.error()


@pytest.mark.slow
def test_23_million_weights_go_out_and_in_under_5_gb(trainings, tmp_path):
    limited = partial(command, before=partial(resource.setrlimit, resource.RLIMIT_DATA, (5_120_000_000,) * 2))
    run = trainings.run("model.family=megatron model.layers=13 model.hidden=384 model.mlp=1536 train.steps=1")
    facts = limited("export", run.folder, "--output", tmp_path / "hf", "--with-decoder", "--json").json()
    assert facts["parameters"] > 23e6
    limited("export", tmp_path / "hf", "--output", tmp_path / "megatron", "--format", "megatron").check()
    limited("import", tmp_path / "megatron", "--output", tmp_path / "again").check()
    first, again = (AutoModelForMaskedLM.from_pretrained(tmp_path / name) for name in ("hf", "again"))
    torch.testing.assert_close(again.state_dict(), first.state_dict(), rtol=0, atol=0)
