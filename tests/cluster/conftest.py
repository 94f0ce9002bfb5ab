import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.cluster.cluster import Cluster, missing_for_cluster


def require(missing):
    """CI sets the variable, so that these tests can't go unrun there."""
    if missing:
        (pytest.fail if os.environ.get("MEGABPDEC_REQUIRE_CLUSTER") else pytest.skip)(f"needs {missing}: see .ci/run")


@pytest.fixture(scope="session")
def shellcheck():
    require(None if shutil.which("shellcheck") else "shellcheck")
    return "shellcheck"


@pytest.fixture(scope="session")
def running_cluster():
    require(missing_for_cluster())
    with tempfile.TemporaryDirectory() as folder:  # short, for the sockets in it
        cluster = Cluster(Path(folder))
        try:
            cluster.wait_until_ready()
            yield cluster
        finally:
            cluster.stop()


@pytest.fixture
def cluster(running_cluster):
    yield running_cluster
    for partition in ("batch", "gentle", "urgent"):  # jobs in `aside` outlast a test
        running_cluster.run("scancel", f"--partition={partition}")
