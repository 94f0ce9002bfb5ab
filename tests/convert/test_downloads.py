"""What is downloaded from the Hub, and what isn't. The Hub is a folder behind a mock of the HTTP client's transport."""

import hashlib
import json
import re
import shutil

import httpx2
import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub.utils._http import default_client_factory

from megabpdec.config.schema import ModelConfig
from megabpdec.convert.export import import_model
from megabpdec.convert.sources import open_init_from
from megabpdec.data.tokenizer import load_tokenizer
from megabpdec.errors import UserError
from megabpdec.finetune.job import LOCAL, evaluate, finetune
from tests.convert.helpers import hf_model
from tests.convert.test_saved_folders import IDS, SMALL, both, config, files, save, shards, stale_bin

NAME, COMMIT = "acme/model", "1" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The folder of the model NAME, and the list of its files that have been downloaded."""
    folder, downloaded = save(hf_model("bert", **SMALL), tmp_path / "hub"), []

    def answer(request):
        resolved = re.fullmatch(f"/{NAME}/resolve/\\w+/(.+)", request.url.path)
        names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
        if re.fullmatch(f"/api/models/{NAME}/tree/\\w+", request.url.path):
            return httpx2.Response(200, json=[{"type": "file", "path": n, "size": 1, "oid": "0"} for n in names])
        if re.fullmatch(f"/api/models/{NAME}(/revision/\\w+)?", request.url.path):
            return httpx2.Response(200, json={"id": NAME, "sha": COMMIT})
        if not resolved or resolved[1] not in names:
            return httpx2.Response(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        content = (folder / resolved[1]).read_bytes()
        if request.method == "GET":
            downloaded.append(resolved[1])
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(resolved[1].encode()).hexdigest()}
        return httpx2.Response(200, headers=headers, content=content)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(answer)))
    yield folder, downloaded
    huggingface_hub.set_client_factory(default_client_factory)


@pytest.fixture
def task(tmp_path):
    (tmp_path / "task").mkdir()
    for split in ("train", "dev"):
        (tmp_path / f"task/{split}.csv").write_text("text,label\nThe mill,a\nthe miller,b\n" + "the,a\nmill,b\n")
    return tmp_path / "task"


def weights_in(downloaded):
    return sorted(name for name in downloaded if name.endswith((".safetensors", ".bin")))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (config(model_type="gpt2"), "model type is gpt2"),
        (config(model_type="convbert"), "model type is convbert.*finetune"),
        (config(hidden_act="mish"), "mish"),
        (files(adapter_config__json="{}"), "PEFT adapter"),
        (files(modules__json=json.dumps([{"type": "own.Pooling", "path": "1_Own"}])), "own.Pooling"),
        (files(tokenizer__json="{}"), "tokenizer"),
        (files("config.json"), "config.json of acme/model can't be downloaded"),
    ],
)
def test_import_and_init_from_refuse_before_the_weights(hub, tmp_path, change, message):
    folder, downloaded = hub
    change(folder)
    with pytest.raises(UserError, match=message):
        import_model(NAME, tmp_path / "imported")
    with pytest.raises(UserError, match=message):
        open_init_from(ModelConfig(init_from=NAME), LOCAL)
    assert not weights_in(downloaded)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (config(model_type="unheard-of"), "transformers doesn't know"),
        (config(model_type="dpr"), "no class ForSequenceClassification for a dpr"),
        (config(position_embedding_type="relative_key_query"), "relative positions"),
        (config(quantization_config={"bits": 4}), "quantized"),
        (files("vocab.txt", "tokenizer_config.json"), "holds no tokenizer"),
        (files(tokenizer_config__json='{"pad_token": null}', vocab__txt="[UNK]\nthe\nmill"), "padding token"),
    ],
)
def test_finetune_refuses_before_the_weights(hub, task, change, message):
    folder, downloaded = hub
    change(folder)
    with pytest.raises(UserError, match=message):
        finetune("classify", NAME, task, None)
    assert "config.json" in downloaded and not weights_in(downloaded)


def test_evaluate_refuses_a_model_without_the_head_before_the_weights(hub, task):
    with pytest.raises(UserError, match="has no head for classify"):
        evaluate("classify", NAME, task, None)
    assert not weights_in(hub[1])


def test_offline_a_cache_without_the_weights_says_so(hub, tmp_path, monkeypatch):
    load_tokenizer(NAME)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    huggingface_hub.set_client_factory(default_client_factory)
    with pytest.raises(UserError, match="the cache has no weights for acme/model"):
        import_model(NAME, tmp_path / "imported")


def test_one_set_of_weights_and_the_whole_tokenizer_are_fetched_and_then_work_offline(hub, task, tmp_path, monkeypatch):
    folder, downloaded = hub
    expected = transformers.AutoModelForMaskedLM.from_pretrained(folder)(IDS).logits
    mask_token = files(special_tokens_map__json='{"mask_token": "the"}', own__py="", LICENSE="Keep this.")
    both(config("model_type"), stale_bin, shards, mask_token)(folder)
    shutil.copy(folder / "pytorch_model.bin", folder / "model.fp16.safetensors")
    for output in (tmp_path / "online", tmp_path / "offline"):
        import_model(NAME, output)
        assert torch.equal(transformers.AutoModelForMaskedLM.from_pretrained(output)(IDS).logits, expected)
        assert transformers.AutoTokenizer.from_pretrained(output).mask_token == "the"
        assert (output / "LICENSE").read_text() == "Keep this."
        assert finetune("classify", NAME, task, None, ["train.steps=1"]).trials
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        huggingface_hub.set_client_factory(default_client_factory)
    assert weights_in(downloaded) == [f"model-0000{shard}-of-00002.safetensors" for shard in (1, 2)]
    assert "own.py" not in downloaded
