import os

# Before torch and Triton load. Tests run side by side, and spinning threads would starve one another.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import shutil
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from tests.jobs import Trainings, command

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("../shared/data is not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def manual(tmp_path_factory):
    """Real English from Python's manual: `text.jsonl`, its `tokenizer` of a prime size, and the dataset `all`."""
    import json

    folder = tmp_path_factory.mktemp("manual")
    paragraphs = [" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")]
    lines = [json.dumps({"text": paragraph}) for paragraph in paragraphs if len(paragraph) > 40]
    (folder / "text.jsonl").write_text("\n".join(lines))
    text, tokenizer = folder / "text.jsonl", folder / "tokenizer"
    command("tokenizer", text, "--kind", "wordpiece", "--vocab-size", 509, "--output", tokenizer).check()
    command("preprocess", text, "--tokenizer", tokenizer, "--output", folder / "all", "--split-sentences").check()
    return folder


@pytest.fixture(scope="session")
def tokenizer(manual):
    from megabpdec.data.tokenizer import load_tokenizer

    return load_tokenizer(str(manual / "tokenizer"))


@pytest.fixture(scope="session")
def trainings(manual, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    yield Trainings(manual / "all", folder)
    shutil.rmtree(folder)
