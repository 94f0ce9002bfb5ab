import os

# Before torch and Triton load. Tests run side by side, and spinning threads would starve one another.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import shutil
import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from tests.jobs import Trainings, made_once, make_manual, start_fork_server

COMMON_FOLDER = "MEGABPDEC_TESTS_FOLDER"

collect_ignore = ["cuda"]  # `make test-cuda` names that folder

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# With more ranks than cores, gloo's thread spins on a lock whose holder it has just pre-empted. Children inherit this.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # workers inherit the variable
        os.environ[COMMON_FOLDER] = tempfile.mkdtemp(prefix="megabpdec-tests-")
        config.add_cleanup(partial(shutil.rmtree, os.environ[COMMON_FOLDER], ignore_errors=True))


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    """Before any test can change the working folder or the environment."""
    start_fork_server()


@pytest.fixture(scope="session")
def common_folder():
    """A temporary folder that all pytest workers share, for what is slow to make."""
    return Path(os.environ[COMMON_FOLDER])


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("../shared/data is not beside this checkout")
    return folder


def shared_manual(folder, sentinels=0):
    folder.mkdir(exist_ok=True)
    return made_once(folder.with_suffix(".made"), partial(make_manual, folder, sentinels))


@pytest.fixture(scope="session")
def manual(common_folder):
    """Real English from Python's manual: `text.jsonl`, its `tokenizer` of a prime size, and the dataset `all`."""
    return shared_manual(common_folder / "manual")


@pytest.fixture(scope="session")
def tokenizer(manual):
    from megabpdec.data.tokenizer import load_tokenizer

    return load_tokenizer(str(manual / "tokenizer"))


@pytest.fixture(scope="session")
def task_files(manual, tmp_path_factory):
    from tests.task_files import write_tasks

    return write_tasks(tmp_path_factory.mktemp("tasks"), manual)


@pytest.fixture(scope="session")
def encoder(manual, tmp_path_factory):
    """The folder of a small BERT with random weights."""
    from tests.task_files import fixed_tokenizer, random_encoder

    tokenizer = fixed_tokenizer(manual, tmp_path_factory.mktemp("tokenizer"))
    return random_encoder(tmp_path_factory.mktemp("encoder"), tokenizer)


@pytest.fixture(scope="session")
def trainings(manual, common_folder):
    return Trainings(manual / "all", common_folder)


@pytest.fixture(scope="session")
def gapped(common_folder):
    """As `trainings`, with 12 sentinels in the vocabulary."""
    return Trainings(shared_manual(common_folder / "gapped", sentinels=12) / "all", common_folder)
