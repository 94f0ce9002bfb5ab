"""A job's script: a head written for one run, then the fixed part of `launchers/sbatch.sh`."""

import os
import re
import shlex
import unicodedata
from importlib import resources
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from megabpdec import __version__
from megabpdec.cluster.request import Request
from megabpdec.config import Config
from megabpdec.config.overrides import as_overrides
from megabpdec.errors import UserError

OPENING = "#!/bin/bash\n# Written by MegaBPDec"
RULE = "\n# -----"
SAVE_MINUTES = 30  # a node that fails gives no warning, and steps can be any length


def _head(options: list[str], request: Request) -> list[str]:
    return [
        f"{OPENING} {__version__}. Submit it with sbatch, and end it with scancel.",
        "# shellcheck disable=SC2016",
        *(f"#SBATCH {_for_sbatch(option)}" for option in options),
        "set -e",
        *request.setup,
        "",
        "# Whatever this run needs from the Hub has been downloaded.",
        f"export HF_HUB_OFFLINE=1 HF_HUB_CACHE={_for_bash(str(Path(HF_HUB_CACHE).absolute()))}",
        "",
    ]


def write_command_script(arguments: list[str], options: list[str], request: Request) -> str:
    """A job that runs one of our commands, once."""
    words = map(_for_bash, [*request.program, *arguments])
    srun = 'exec srun --export=ALL --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}"'
    return "\n".join([*_head(options, request), f"{srun} {' '.join(words)}\n"])


def write_script(config: Config, request: Request, memory_gib: int) -> str:
    config = config.updated("checkpoint", minutes=config.checkpoint.minutes or SAVE_MINUTES)
    options = request.options(Path(config.run.dir), memory_gib)
    template = resources.files("megabpdec.launchers").joinpath("sbatch.sh").read_text(encoding="utf-8")
    lines = [
        *_head(options, request),
        f"run={_for_bash(config.run.dir)}",
        f"max_restarts={request.max_restarts}",
        f"node_disk={_for_bash(str(request.node_disk.absolute()))}",
        f"program=({' '.join(map(_for_bash, request.program))})",
        "# An empty config, then each setting that isn't a default, so that editing your files can't change this job.",
        "train=(",
        f'    "${{program[@]}}" train {os.devnull}',
        *(f"    {_for_bash(override)}" for override in as_overrides(config)),
        '    "run.dir=$run"',
        ")",
        template[template.index(RULE) :],
    ]
    return "\n".join(lines)


def _for_bash(text: str) -> str:
    return shlex.quote(_one_line(text))


def _for_sbatch(option: str) -> str:
    """sbatch has its own quoting, in which a backslash always escapes."""
    if shlex.quote(_one_line(option)) == option:
        return option
    name, _, value = option.partition("=")
    escaped = re.sub(r'["\\]', r"\\\g<0>", value)
    return f'{name}="{escaped}"'


def _one_line(text: str) -> str:
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
        raise UserError(f"{text!r} can't go in a job's script. Use a name in UTF-8, with no control characters.")
    return text
