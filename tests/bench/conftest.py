import pytest

from megabpdec.bench.workload import Workload
from megabpdec.distributed.context import DistContext


@pytest.fixture(scope="session")
def toy(manual):
    """Real documents of uneven length, several to a sample."""
    model = "model.layers=1 model.hidden=32 model.heads=2 decoder.layers=1 train.precision=fp32 optimizer.lr=1e-2"
    data = f"data.train={manual}/all data.format=doc-sentences data.seq_len=96"
    return f"{model} {data} train.global_batch=8 train.micro_batch=4".split()


@pytest.fixture
def workload(toy, tmp_path):
    return Workload("bpdec-base", toy, tmp_path, DistContext(), turns=1)
