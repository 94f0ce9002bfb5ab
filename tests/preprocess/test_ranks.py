import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from megabpdec.errors import UserError


@pytest.fixture
def mpirun(bpe):
    launcher = shutil.which("mpirun", path=Path(sys.executable).parent) or shutil.which("mpirun")
    if launcher is None:
        pytest.skip("mpirun is not installed")

    def mpirun(ranks, *arguments):
        program = [sys.executable, "-m", "megabpdec", "preprocess", "--tokenizer", bpe.name, "--output", "out"]
        command = [launcher, "-n", str(ranks), *program, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    return mpirun


@pytest.mark.slow
def test_one_rank_reports_a_bad_record_and_ranks_write_the_same_bytes(corpus, mpirun, preprocess, files_of):
    (corpus / "z.jsonl").write_text('"fine"\n{"cut')
    failed = mpirun(3, corpus)
    assert failed.returncode != 0
    assert failed.stderr.count("z.jsonl line 2") == 1
    assert "Traceback" not in failed.stderr
    assert not list(Path().glob("out*"))

    done = mpirun(3, corpus, "--skip-bad", "--json", "--workers", 2)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["tokens"] == preprocess(corpus, "--skip-bad", output="whole")["tokens"]
    assert files_of("out") == files_of("whole")
    assert not list(Path().glob(".*"))


def test_a_mistake_that_all_ranks_see_is_reported_once(run, mpirun):
    failed = mpirun(2, "absent.txt")
    assert failed.returncode != 0
    assert failed.stderr.count("absent.txt doesn't exist") == 1


def test_without_mpi4py_the_launch_is_refused_by_name(corpus, preprocess, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setenv("PMI_RANK", "0")
    monkeypatch.setenv("PMI_SIZE", "2")
    with pytest.raises(UserError, match="needs mpi4py"):
        preprocess(corpus)
