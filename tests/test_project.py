"""The project as a whole: its imports, its generated page, its demo and its full-size presets."""

import ast
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.jobs import Trained, command, free_port

ROOT = Path(__file__).parents[1]


def test_the_settings_page_is_current():
    page = subprocess.run(
        [sys.executable, ROOT / "docs/config_reference.py"], capture_output=True, text=True, check=True
    )
    assert page.stdout == (ROOT / "docs/config.md").read_text(), "run `make docs`"


def test_imports_point_one_way():
    """Each package may import only those before it."""
    order = ["config", "data", "text", "objectives", "model", "parallel", "checkpoint", "convert", "training"]
    order += ["finetune", "cluster", "planner", "bench", "study", "report", "cli"]
    rank = {name: index for index, name in enumerate(order)}
    backwards = [
        f"{path.relative_to(ROOT)} imports {node.module}"
        for package in rank
        for path in (ROOT / "megabpdec" / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("megabpdec.")
        if rank.get(node.module.split(".")[1], -1) > rank[package]
    ]
    assert backwards == []


@pytest.mark.slow
def test_the_demo_at_a_few_steps(tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    environment |= {"PORT": str(free_port()), "HF_HUB_OFFLINE": "1"}
    script = ["sh", ROOT / "demo/run.sh", tmp_path, "train.steps=5"]
    done = subprocess.run(script, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "2 data x" in done.stderr and done.stdout.count("[MASK]") == 5


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["bpdec-base", "bpdec-large"])
def test_full_size_presets_take_steps_at_length_512(manual, tmp_path, preset):
    small = [
        "train.steps=2",
        "train.global_batch=1",
        "train.micro_batch=1",
        "optimizer.lr=1e-5",
        "train.precision=fp32",
    ]
    outcome = command("train", preset, f"data.train={manual}/all", f"run.dir={tmp_path}", *small, timeout=900)
    run = Trained(tmp_path, outcome)
    assert run.column("loss") == pytest.approx([math.log(509)] * 2, abs=0.6)
    assert min(run.column("grad_norm")) > 0 and run.column("tokens")[-1] > 2 * 450
    shutil.rmtree(tmp_path)
