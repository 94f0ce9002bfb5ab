"""300 shards under `ulimit -n 1024`."""

import json
import resource
import shutil
from functools import partial
from pathlib import Path

import psutil
import pytest

from megabpdec.config.schema import DataConfig
from megabpdec.data import packing
from megabpdec.data.blend import build_training_dataset, build_validation_dataset
from tests.data.test_overlap import documents
from tests.data.test_packing import write_by_hand
from tests.jobs import TOY, command, overrides

limited = partial(command, before=partial(resource.setrlimit, resource.RLIMIT_NOFILE, (1024, 1024)), timeout=120)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for number in range(300):
        write_by_hand(folder / f"s-{number:03}", documents(number, 20))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def settings(shards, manual):
    return overrides(TOY | {"data.train": shards / "s-*", "data.tokenizer": manual / "tokenizer"})


def test_no_file_stays_open(shards, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "CACHE_FROM_BYTES", 0)
    config = DataConfig(train=str(shards / "s-00*"), split=[9, 1], cache=str(tmp_path))
    before = psutil.Process().num_fds()
    datasets = build_training_dataset(config, tokenizer, 0), build_validation_dataset(config, tokenizer)
    assert [len(blend.sources) for blend in datasets] == [10, 10] and psutil.Process().num_fds() <= before


def test_merge_and_preview(shards, settings, tmp_path):
    merged = limited("merge", *sorted(shards.glob("*.idx")), "--output", tmp_path / "all", "--json")
    assert merged.json()["documents"] == 6000
    assert limited("preview", "tiny", *settings).check().stderr.count("doesn't record its tokenizer") == 1


@pytest.mark.slow
def test_plan_train_and_export(settings, tmp_path):
    assert limited("plan", "tiny", *settings, "--gpu", "h100", "--gpus", 1, "--json").json()
    limited("train", "tiny", *settings, f"run.dir={tmp_path}/run", "train.steps=2").check()
    assert "valid_loss" in json.loads(Path(tmp_path, "run/metrics.jsonl").read_text().splitlines()[-1])
    assert "no loss" not in limited("export", tmp_path / "run", "--output", tmp_path / "model").check().stderr
