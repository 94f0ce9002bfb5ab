"""The project as a whole: its imports, its generated page, its demo and its full-size presets."""

import ast
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.jobs import Trained, command, free_port, rare

ROOT = Path(__file__).parents[1]


def test_the_settings_page_is_current():
    page = subprocess.run(
        [sys.executable, ROOT / "docs/config_reference.py"], capture_output=True, text=True, check=True
    )
    assert page.stdout == (ROOT / "docs/config.md").read_text(), "run `make docs`"


# A package or top-level module may import only those before it.
LAYERS = "_native errors utils readers config data preprocess objectives model distributed optim engine checkpoint api"
LAYERS += " convert training finetune embeddings slurm scoring planner bench diagnostics study report cli __main__"


def layering_faults(root):
    layers = LAYERS.split()
    found = {path.relative_to(root).parts[0].split(".")[0] for path in root.rglob("*.py*") if path.suffix != ".pyc"}
    faults = [f"{name} is not in LAYERS" for name in sorted(found - {*layers, "__init__"})]
    faults += [f"{name} is in LAYERS, but doesn't exist" for name in layers if name not in found]
    for path in sorted(root.rglob("*.py")):
        importer = path.relative_to(root).parts[0].removesuffix(".py")
        later = layers[layers.index(importer) + 1 :] if importer in layers else []
        faults += [f"{path.relative_to(root)} imports {name}" for name in imported_layers(path) if name in later]
    return faults


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                package, *inside = ".".join(filter(None, [getattr(node, "module", None), alias.name])).split(".")
                if package == "megabpdec" and inside:
                    yield inside[0]


def test_imports_point_one_way():
    assert layering_faults(ROOT / "megabpdec") == []


def test_the_layering_test_sees_unknown_packages_and_every_form_of_import(tmp_path):
    for name in LAYERS.replace("planner", "sizing").split():
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").touch()
    imports = ["from megabpdec.cli import main", "from megabpdec import study", "import megabpdec.engine.memory"]
    (tmp_path / "model/a.py").write_text("\n".join([*imports, "from megabpdec.data import blend"]))
    assert layering_faults(tmp_path) == [
        "sizing is not in LAYERS",
        "planner is in LAYERS, but doesn't exist",
        *(f"model/a.py imports {name}" for name in ("cli", "study", "engine")),
    ]


@pytest.mark.slow
def test_the_demo_at_a_few_steps(tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    environment |= {"PORT": str(free_port()), "HF_HUB_OFFLINE": "1"}
    script = ["sh", ROOT / "demo/run.sh", tmp_path, "train.steps=5"]
    done = subprocess.run(script, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "2 data x" in done.stderr and done.stdout.count("[MASK]") == 5


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["bpdec-base", rare("bpdec-large")])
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
