"""Generating sbatch scripts: the options of `megabpdec slurm`, and the script that they become.

A training script is a header generated for one run, followed by the restart logic of `launchers/sbatch.sh`.
"""

import math
import os
import re
import shlex
import sys
import unicodedata
from importlib import resources
from pathlib import Path
from typing import Annotated

from huggingface_hub.constants import HF_HUB_CACHE
from pydantic import BeforeValidator, Field

from megabpdec import __version__
from megabpdec.config import Config
from megabpdec.config.fields import NonNegativeInt, PositiveInt, Section
from megabpdec.config.loading import as_overrides
from megabpdec.errors import UserError

LOG_FILE = "slurm.log"
SCRIPT_OPENING = "#!/bin/bash\n# Written by MegaBPDec"  # marks a file as one that we may overwrite
TEMPLATE_DIVIDER = "\n# -----"  # in sbatch.sh, between the header and the restart logic
SAVE_MINUTES = 30  # the default checkpoint.minutes of a job, since a node fails without warning
WARNING_SECONDS = 300  # by default, how long before the time limit SLURM tells the job to save
EARLY_SECONDS = 30  # SLURM checks time limits this often, so its warning can come this much early
# sbatch options that --sbatch may not set, and ours to use instead: restarts and the preflight depend on their values.
RESERVED_OPTIONS = {
    "--nodes": "--nodes",
    "--ntasks": "--tasks-per-node",
    "--ntasks-per-node": "--tasks-per-node",
    "--time": "--time",
    "--signal": "--warning",
    "--array": "--chain",
    "--no-requeue": "--chain",
}
MEMORY_OPTIONS = ("--mem", "--mem-per-cpu", "--mem-per-gpu")  # SLURM accepts only one of these
NO_MEMORY = "--mem="  # asks for no amount, for sites that refuse all three
SCORING_OPTIONS = ("partition", "account", "gpus_per_node", "cpus_per_task", "time", "sbatch")  # of `score.slurm`

Lines = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class SlurmRequest(Section):
    """What a job asks of SLURM: the options of `megabpdec slurm`, or the `slurm` section of a study."""

    nodes: PositiveInt = 1
    gpus_per_node: str | None = None
    tasks_per_node: PositiveInt | None = None
    cpus_per_task: PositiveInt | None = None
    partition: str | None = None
    account: str | None = None
    name: str | None = None
    time: str | None = None
    warning: Annotated[int, Field(ge=1, le=65535)] | None = None
    max_restarts: NonNegativeInt = 3
    chain: PositiveInt | None = None
    setup: Lines = Field(default=[])
    wrapper: str = ""
    python: str | None = None
    node_disk: Path = Path("/tmp")
    sbatch: Lines = Field(default=[])

    @property
    def program(self) -> list[str]:
        """The command that runs megabpdec on a compute node."""
        try:
            return [*shlex.split(self.wrapper), self.python or sys.executable, "-m", "megabpdec"]
        except ValueError as error:
            raise UserError(f"--wrapper can't be split into words: {str(error).lower()}.") from None

    @property
    def ranks_per_node(self) -> int:
        if self.gpus_per_node is None:
            return self.tasks_per_node or 1
        found = re.fullmatch(r"(?:[\w.-]+:)?([1-9]\d{0,2})", self.gpus_per_node, re.ASCII)
        if not found:
            raise UserError("--gpus-per-node takes a positive number, or a GPU type and a number, such as h100:8.")
        if self.tasks_per_node not in (None, int(found[1])):
            raise UserError("Each GPU gets one task, so leave out --tasks-per-node.")
        return int(found[1])

    def options(self, folder: Path, memory_gib: int) -> list[str]:
        """The sbatch options, unquoted, for a job that logs to `folder` and needs `memory_gib` on each node."""
        user_chose_memory = any(option.partition("=")[0] in MEMORY_OPTIONS for option in self.sbatch)
        log_path = str(folder / LOG_FILE)  # SLURM expands % in it, unless it contains a backslash
        log_pattern = log_path.replace("\\", "\\\\") if "\\" in log_path else log_path.replace("%", "%%")
        named = {
            "job-name": self.name or folder.name,
            "partition": self.partition,
            "account": self.account,
            "nodes": self.nodes,
            "ntasks-per-node": self.ranks_per_node,
            "gpus-per-node": self.gpus_per_node,
            "cpus-per-task": self.cpus_per_task or (4 if self.gpus_per_node else None),
            "mem": None if user_chose_memory else f"{memory_gib}G",
            "time": self.time,
            "signal": f"B:USR1@{self._warning_seconds()}",
            "array": self.chain and f"1-{self.chain}%1",
            "chdir": Path.cwd(),
            "output": log_pattern,
            "open-mode": "append",
        }
        generated = [f"--{name}={value}" for name, value in named.items() if value]
        extra = [_checked_option(option) for option in self.sbatch if option != NO_MEMORY]
        return [*generated, "--no-requeue" if self.chain else "--requeue", *extra]

    def _warning_seconds(self) -> int:
        if self.time is None:
            return self.warning or WARNING_SECONDS
        limit = parse_time_limit(self.time)
        if self.warning and self.warning + EARLY_SECONDS >= limit:
            raise UserError(
                f"--warning {self.warning} may leave no time to train: --time is {limit} seconds, and SLURM warns up "
                f"to {EARLY_SECONDS} seconds early. Give fewer than {limit - EARLY_SECONDS} seconds."
            )
        return self.warning or min(WARNING_SECONDS, limit // 4)


def with_scoring_job(config: Config, request: SlurmRequest) -> Config:
    """SLURM would kill a scorer along with the training job, so by default it gets a job of its own.

    That job inherits what `setup` has done. Inside a `wrapper`, such as a container, there may be no sbatch.
    """
    if not config.score.tasks or request.wrapper or config.given & {"score.slurm", "score.gpu", "score.threads"}:
        return config
    options = request.model_dump(include=set(SCORING_OPTIONS), exclude_defaults=True)
    return config.updated(
        "score", slurm={name: each if name == "sbatch" else str(each) for name, each in options.items()}
    )


def training_script(config: Config, request: SlurmRequest, memory_gib: int) -> str:
    """The script of a job that trains `config`, and restarts until the run is finished."""
    config = config.updated("checkpoint", minutes=config.checkpoint.minutes or SAVE_MINUTES)
    config = with_scoring_job(config, request)
    options = request.options(Path(config.run.dir), memory_gib)
    template = resources.files("megabpdec.launchers").joinpath("sbatch.sh").read_text(encoding="utf-8")
    lines = [
        *_header(options, request),
        f"run={_for_bash(config.run.dir)}",
        f"max_restarts={request.max_restarts}",
        f"node_disk={_for_bash(str(request.node_disk.absolute()))}",
        f"program=({' '.join(map(_for_bash, request.program))})",
        "# Every setting that isn't a default is listed here, so editing your config files can't change this job.",
        "train=(",
        f'    "${{program[@]}}" train {os.devnull}',
        *(f"    {_for_bash(override)}" for override in as_overrides(config)),
        '    "run.dir=$run"',
        ")",
        template[template.index(TEMPLATE_DIVIDER) :],
    ]
    return "\n".join(lines)


def scoring_script(arguments: list[str], request: SlurmRequest, folder: Path, memory_gib: int) -> str:
    """The script of a job that runs one megabpdec command, without restarts, on one of the request's GPUs."""
    one_gpu = request.gpus_per_node and re.sub(r"\d+$", "1", request.gpus_per_node)
    request = request.model_copy(update={"nodes": 1, "gpus_per_node": one_gpu, "tasks_per_node": None, "chain": None})
    # Scoring has nothing to save before the time limit, and SLURM's warning signal would only end it early.
    options = [option for option in request.options(folder, memory_gib) if not option.startswith("--signal=")]
    words = map(_for_bash, [*request.program, *arguments])
    srun = 'exec srun --export=ALL --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}"'
    return "\n".join([*_header(options, request), f"{srun} {' '.join(words)}\n"])


def _header(options: list[str], request: SlurmRequest) -> list[str]:
    return [
        f"{SCRIPT_OPENING} {__version__}. Submit it with sbatch, and end it with scancel.",
        "# shellcheck disable=SC2016",
        *(f"#SBATCH {_for_sbatch(option)}" for option in options),
        "set -e",
        *request.setup,
        "",
        "# Everything that this run needs from the Hugging Face Hub was downloaded before submission.",
        f"export HF_HUB_OFFLINE=1 HF_HUB_CACHE={_for_bash(str(Path(HF_HUB_CACHE).absolute()))}",
        "",
    ]


def parse_time_limit(time: str) -> int:
    """Parses sbatch's --time, and rounds it up to a whole minute as SLURM does."""
    found = re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,7}(?::\d{1,7}){0,2})", time, re.ASCII)
    if found:
        parts = list(map(int, found[2].split(":")))
        units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
        seconds = 86400 * int(found[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
        if seconds:
            return math.ceil(seconds / 60) * 60
    raise UserError(f"--time can't be {shlex.quote(time)}. Write minutes, HH:MM:SS or DAYS-HH, such as 12:00:00.")


def _checked_option(option: str) -> str:
    if not re.fullmatch(r"--[a-z][a-z-]*(=.*)?", option, re.DOTALL):
        raise UserError(f"--sbatch takes one long option at a time, such as --sbatch=--mem=0, and not {option!r}.")
    name = option.partition("=")[0]
    if name in RESERVED_OPTIONS:
        raise UserError(f"Use {RESERVED_OPTIONS[name]} instead of --sbatch={name}.")
    return option


def _for_bash(text: str) -> str:
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
        raise UserError(f"{text!r} can't go in a job script. Use UTF-8 text, with no control characters.")
    return shlex.quote(text)


def _for_sbatch(option: str) -> str:
    """sbatch has its own quoting, in which a backslash always escapes."""
    if _for_bash(option) == option:
        return option
    name, _, value = option.partition("=")
    escaped = re.sub(r'["\\]', r"\\\g<0>", value)
    return f'{name}="{escaped}"'
