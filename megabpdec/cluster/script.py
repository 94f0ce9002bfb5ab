"""A job's script: a head written for one run, then the fixed part of `launchers/sbatch.sh`."""

import json
import os
import re
import shlex
import subprocess
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from megabpdec import __version__
from megabpdec.config import Config
from megabpdec.config.loading import DEFAULTS
from megabpdec.config.schema import DecoderConfig, ObjectiveConfig
from megabpdec.errors import UserError

OPENING = "#!/bin/bash\n# Written by MegaBPDec"
RULE = "\n# -----"


@dataclass(frozen=True)
class Steps:
    """What the script does, once it has its nodes."""

    setup: Sequence[str]
    program: list[str]  # any wrapper, then Python
    max_restarts: int
    node_disk: Path


def program_words(wrapper: str, python: str) -> list[str]:
    try:
        return [*shlex.split(wrapper), python]
    except ValueError as error:
        raise UserError(f"--wrapper can't be split into words: {str(error).lower()}.") from None


def _head(options: list[str], steps: Steps) -> list[str]:
    return [
        f"{OPENING} {__version__}. Submit it with sbatch, and end it with scancel.",
        "# shellcheck disable=SC2016",
        *(f"#SBATCH {_for_sbatch(option)}" for option in options),
        "set -e",
        *steps.setup,
        "",
        "# Whatever this run needs from the Hub has been downloaded.",
        f"export HF_HUB_OFFLINE=1 HF_HUB_CACHE={_for_bash(str(Path(HF_HUB_CACHE).absolute()))}",
        "",
    ]


def write_command_script(arguments: list[str], options: list[str], steps: Steps) -> str:
    """A job that runs one of our commands, once."""
    words = map(_for_bash, [*steps.program, "-m", "megabpdec", *arguments])
    srun = 'exec srun --export=ALL --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}"'
    return "\n".join([*_head(options, steps), f"{srun} {' '.join(words)}\n"])


def write_script(config: Config, options: list[str], steps: Steps) -> str:
    template = resources.files("megabpdec.launchers").joinpath("sbatch.sh").read_text(encoding="utf-8")
    lines = [
        *_head(options, steps),
        f"run={_for_bash(config.run.dir)}",
        f"max_restarts={steps.max_restarts}",
        f"node_disk={_for_bash(str(steps.node_disk.absolute()))}",
        "# An empty config, then each setting that isn't a default, so that editing your files can't change this job.",
        "train=(",
        f"    {' '.join(map(_for_bash, steps.program))} -m megabpdec train {os.devnull}",
        *(f"    {_for_bash(override)}" for override in as_overrides(config)),
        '    "run.dir=$run"',
        ")",
        template[template.index(RULE) :],
    ]
    return "\n".join(lines)


def as_overrides(config: Config) -> list[str]:
    of_kinds = Config().model_copy(  # some defaults follow the kind
        update={
            "objective": ObjectiveConfig(kind=config.objective.kind),
            "decoder": DecoderConfig(kind=config.decoder.kind),
        }
    )
    defaults = of_kinds.flat() | {key: DEFAULTS[key] for key in ("objective.kind", "decoder.kind")}
    return [
        f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for key, value in config.flat().items()
        if value != defaults[key] and key != "run.dir"
    ]


def is_generated(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(OPENING)) == OPENING.encode()


def submit(script: str, options: Sequence[str] = ()) -> str:
    """Returns the job's number."""
    try:
        done = subprocess.run(["sbatch", "--parsable", *options], input=script.encode(), capture_output=True)
    except FileNotFoundError:
        raise UserError("There is no sbatch here. Use --output, and submit that file on a login node.") from None
    if done.returncode:
        raise UserError(f"SLURM refused the job: {' '.join(done.stderr.decode(errors='replace').split())}")
    return done.stdout.decode().split()[-1].partition(";")[0]  # a cluster's name may follow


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
