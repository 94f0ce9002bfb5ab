import pytest
import torch

if torch.version.cuda is None or torch.cuda.device_count() != 8:
    raise pytest.UsageError("These tests need the stand-in CUDA. Run `make test-cuda`.")

from tests.cuda.runs import Toy


@pytest.fixture(scope="session")
def toy(trainings):
    return Toy(trainings)
