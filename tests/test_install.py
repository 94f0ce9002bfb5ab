"""Installed as users install it, in new environments, and run far from the checkout."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial

import pytest
import transformers

from tests.hub import stand_in_hub
from tests.tutorials import ROOT, follow, newcomers_folder

pytestmark = pytest.mark.slow


def run(*arguments, status=0, **options):
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


class Environment:
    def __init__(self, folder, borrowing=None):
        run(sys.executable, "-m", "venv", folder)
        self.folder, self.packages = folder, next(folder.glob("lib/python*/site-packages"))
        if borrowing:
            (self.packages / "borrowed.pth").write_text(str(borrowing.packages))

    def pip(self, *arguments):
        run(self.folder / "bin/pip", *arguments, cwd=self.folder)

    def install(self, source):
        self.pip("install", "--no-compile", "--constraint", ROOT / "constraints.txt", source)

    def files(self):
        return {
            path: path.stat().st_mtime_ns
            for path in self.folder.rglob("*")
            if "__pycache__" not in path.parts and path.is_file()
        }


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """From the files that git tracks, by way of the sdist, so a file missing from any of the three fails."""
    folder = tmp_path_factory.mktemp("dist")
    for name in run("git", "ls-files", cwd=ROOT).stdout.splitlines():
        (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / "source" / name)
    compiler = folder / "g++"
    compiler.write_text('#!/bin/sh\nexec g++ "$@" -O0\n')  # only packaging is tested here, and the last -O wins
    compiler.chmod(0o755)
    unoptimised = os.environ | {"CC": str(compiler), "CXX": str(compiler)}
    run(sys.executable, "-m", "build", "--outdir", folder, folder / "source", env=unoptimised)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def dependencies(wheel, tmp_path_factory):
    """Only what the wheel declares, installed once and lent to each environment. Triton is left to each."""
    environment = Environment(tmp_path_factory.mktemp("dependencies"))
    environment.install(wheel)
    environment.pip("uninstall", "--yes", "megabpdec", "triton")
    yield environment
    shutil.rmtree(environment.folder)


@pytest.fixture(scope="module")
def installed(wheel, dependencies, tmp_path_factory):
    """The variables of a shell in which the wheel's environment is active."""
    environment = Environment(tmp_path_factory.mktemp("installed"), borrowing=dependencies)
    environment.install(wheel)
    for name in ("deepspeed", "hf"):  # borrowed programs must run in this environment too
        _, *lines = (dependencies.folder / "bin" / name).read_text().splitlines(keepends=True)
        (program := environment.folder / "bin" / name).write_text(
            "".join([f"#!{environment.folder}/bin/python\n", *lines])
        )
        program.chmod(0o755)
    path, home = f"{environment.folder / 'bin'}:/usr/bin:/bin", str(tmp_path_factory.mktemp("home"))
    yield {"PATH": path, "HOME": home, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    shutil.rmtree(environment.folder)


def test_the_readme_and_the_page_on_your_own_code(installed, manual, tmp_path):
    folder, offline = newcomers_folder(tmp_path, manual), installed | {"HF_HUB_OFFLINE": "1"}
    assert "ModernBertForMaskedLM" in follow("README.md", folder, offline)
    assert "2 data x" in (folder / "runs/base/train.log").read_text()
    follow("docs/extending.md", folder, offline)
    assert "objective   own" in (folder / "examples/runs/tiny/train.log").read_text()


def test_the_tutorial_ends_with_stock_models_on_the_hub(installed, manual, tmp_path):
    folder, hub = newcomers_folder(tmp_path / "work", manual), tmp_path / "hub"
    with stand_in_hub(hub) as variables:
        assert "'label': '" in follow("docs/tutorial.md", folder, installed | variables)
    assert transformers.pipeline("text-classification", model=str(hub / "you/classifier"))("a")[0]["label"] in (
        "long",
        "short",
    )
    assert transformers.AutoModelForMaskedLM.from_pretrained(hub / "you/encoder").config.model_type == "modernbert"
    assert [path for path in hub.glob("you/*/*") if bytes(tmp_path) in path.read_bytes()] == []


def test_the_page_on_continued_pretraining(installed, manual, tmp_path):
    folder = newcomers_folder(tmp_path, manual)
    follow("docs/continuing.md", folder, installed | {"HF_HUB_OFFLINE": "1"})
    for name in ("bpdec-base", "stock", "start", "novels"):
        assert "the encoder of" in (folder / "runs" / name / "train.log").read_text()


def test_with_no_compiler_no_triton_and_nowhere_to_write(wheel, dependencies, manual, tmp_path):
    environment = Environment(tmp_path / "environment", borrowing=dependencies)
    environment.pip("install", "--no-deps", wheel)
    before = environment.files() | dependencies.files()  # root ignores permissions, so compare instead
    bare = {"PATH": str(environment.folder / "bin"), "HOME": "/dev/null", "OMP_NUM_THREADS": "1"}
    program, work = environment.folder / "bin/megabpdec", tmp_path / "work"
    megabpdec = partial(run, program, cwd=work, env=bare)

    work.mkdir()
    megabpdec("preprocess", manual / "text.jsonl", "--tokenizer", manual / "tokenizer", "--output", "data")
    megabpdec("train", "tiny", "data.train=data", "train.steps=3", "train.validate_rows=8")
    facts = json.loads(megabpdec("export", "runs/tiny", "--output", "model", "--json").stdout)
    assert (facts["step"], facts["class"]) == (3, "ModernBertForMaskedLM")
    assert (environment.packages / "megabpdec/launchers/deepspeed.sh").is_file()
    assert (environment.packages / "megabpdec/presets/studies/arms/core.yaml").is_file()
    assert json.loads(megabpdec("report", "runs/tiny", "--output", "page.html", "--json").stdout)["charts"]
    assert environment.files() | dependencies.files() == before
    assert "attention   C++" in (work / "runs/tiny/train.log").read_text()
    refused = megabpdec("train", "tiny", "data.train=data", "run.dir=other", "model.kernels=triton", status=1)
    assert "Triton is not installed" in refused.stderr
