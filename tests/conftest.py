import os

# Before torch and Triton load. Tests run side by side, and spinning threads would starve one another.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from tests.jobs import Trainings, make_manual

collect_ignore = ["cuda"]  # `make test-cuda` names that folder

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# With more ranks than cores, gloo's thread spins on a lock whose holder it has just pre-empted. Children inherit this.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("../shared/data is not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def manual(tmp_path_factory):
    """Real English from Python's manual: `text.jsonl`, its `tokenizer` of a prime size, and the dataset `all`."""
    return make_manual(tmp_path_factory.mktemp("manual"))


@pytest.fixture(scope="session")
def tokenizer(manual):
    from megabpdec.data.tokenizer import load_tokenizer

    return load_tokenizer(str(manual / "tokenizer"))


@pytest.fixture(scope="session")
def trainings(manual, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    yield Trainings(manual / "all", folder)
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def gapped(trainings, tmp_path_factory):
    """As `trainings`, with 12 sentinels in the vocabulary."""
    return Trainings(make_manual(tmp_path_factory.mktemp("gapped"), sentinels=12) / "all", trainings.folder)
