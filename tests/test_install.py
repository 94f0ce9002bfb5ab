"""Installs the wheel into new environments, and runs the README and the tutorials outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from importlib import metadata
from pathlib import Path

import pytest
import transformers
from packaging.requirements import Requirement

from tests.hub import stand_in_hub
from tests.tutorials import ROOT, follow, newcomers_folder

pytestmark = pytest.mark.slow


def run(*arguments, status=0, **options):
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def required_by(distribution):
    """The installed distributions that `distribution` requires, directly or indirectly, by name."""
    found, seen, waiting = {}, set(), [(distribution, "")]
    while waiting:
        parent, extra = waiting.pop()
        for requirement in map(Requirement, parent.requires or []):
            if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
                child = metadata.distribution(requirement.name)
                wanted = {(child.name, name) for name in ("", *requirement.extras)} - seen
                found[child.name], seen = child, seen | wanted
                waiting += [(child, name) for _, name in wanted]
    return found


class Environment:
    """A venv with only the wheel and its dependencies. Those are symlinked from ours, which saves minutes."""

    def __init__(self, folder, wheel, without=None):
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        self.folder, self.packages = folder, next(folder.glob("lib/python*/site-packages"))
        self.pip("install", "--no-deps", wheel)
        for name, distribution in required_by(*metadata.distributions(path=[str(self.packages)])).items():
            if name != without:
                self.link(distribution)
        if not without:
            self.pip("install", "--no-index", "megabpdec")  # fails unless every requirement is met

    def pip(self, *arguments):
        run(sys.executable, "-m", "pip", "--python", self.folder, *arguments, cwd=self.folder)

    def link(self, distribution):
        for file in distribution.files:
            ours, here = file.locate(), Path(os.path.normpath(self.packages / file))
            if os.path.lexists(here) or not ours.exists():  # packages share files, and list bytecode never made
                continue
            here.parent.mkdir(parents=True, exist_ok=True)
            if here.parent == self.folder / "bin":  # a program's first line names its Python
                here.write_bytes(re.sub(rb"\A#!.*python.*", b"#!%b/python" % bytes(here.parent), ours.read_bytes()))
                here.chmod(0o755)
            else:
                here.symlink_to(ours)

    def files(self):
        return {
            path: path.stat().st_mtime_ns
            for path in self.folder.rglob("*")
            if "__pycache__" not in path.parts and path.is_file()
        }


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Builds the wheel from an sdist of the tracked files, so a file missing from git, sdist or wheel fails a test."""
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
def installed(wheel, tmp_path_factory):
    """The variables of a shell in which the wheel's environment is active."""
    environment = Environment(tmp_path_factory.mktemp("installed"), wheel)
    path, home = f"{environment.folder / 'bin'}:/usr/bin:/bin", str(tmp_path_factory.mktemp("home"))
    return {"PATH": path, "HOME": home, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def test_the_readme_and_the_page_on_custom_code(installed, manual, tmp_path):
    folder, offline = newcomers_folder(tmp_path, manual), installed | {"HF_HUB_OFFLINE": "1"}
    assert "ModernBertForMaskedLM" in follow("README.md", folder, offline)
    assert "2 data x" in (folder / "runs/base/train.log").read_text()
    follow("docs/extending.md", folder, offline)
    assert "objective   rare_tokens:" in (folder / "examples/runs/tiny/train.log").read_text()


def test_the_tutorial_ends_with_transformers_models_on_the_hub(installed, manual, tmp_path):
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
    for name in ("continue", "novels", "extended", "handed"):
        assert "from the encoder" in (folder / "runs" / name / "train.log").read_text()
    old, new = (
        transformers.AutoTokenizer.from_pretrained(path) for path in (manual / "tokenizer", folder / "extended")
    )
    [trained] = folder.glob("runs/extended/checkpoints/step-00000003/tokenizer")
    assert len(transformers.AutoTokenizer.from_pretrained(trained)) == len(new) == len(old) + 500


def test_with_no_compiler_no_triton_and_nowhere_to_write(wheel, manual, tmp_path):
    environment = Environment(tmp_path / "environment", wheel, without="triton")
    before = environment.files()  # root ignores permissions, so compare instead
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
    assert environment.files() == before
    assert "attention   C++" in (work / "runs/tiny/train.log").read_text()
    refused = megabpdec("train", "tiny", "data.train=data", "run.dir=other", "model.kernels=triton", status=1)
    assert "Triton is not installed" in refused.stderr
