"""Running a script in transformers 4, which `make install-transformers4` unpacks beside the installed version 5."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SITE = Path(__file__).parents[1] / ".transformers4"


def run_in_transformers4(script: str, *args) -> str:
    """Returns its standard output. `args` are its `sys.argv[1:]`."""
    if not (SITE / "installed").exists():
        pytest.skip("transformers 4 isn't installed: run `make install-transformers4`")
    checked = f"import transformers; assert transformers.__version__.startswith('4.')\n{script}"
    command, variables = [sys.executable, "-c", checked, *map(str, args)], os.environ | {"PYTHONPATH": str(SITE)}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout
