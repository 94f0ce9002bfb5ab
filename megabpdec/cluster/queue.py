"""Talking to SLURM."""

import getpass
import os
import subprocess
from collections.abc import Sequence

from megabpdec.errors import UserError

# These say how to reach SLURM. Its other variables describe the allocation that this process is in.
CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_SACK_SOCKET")


def submit(script: str, options: Sequence[str] = ()) -> str:
    """Returns the job's number."""
    try:
        printed = _run(["sbatch", "--parsable", *options], "SLURM refused the job", script)
    except UserError as error:
        if "memory" not in str(error).lower():
            raise
        advice = "Ask for another amount, as in --sbatch=--mem=64G, or for the site's default with --sbatch=--mem="
        raise UserError(f"{error}. {advice}") from None
    return printed.split()[-1].partition(";")[0]  # a cluster's name may follow


def queued_jobs() -> dict[str, list[str]]:
    """This user's, by name."""
    command = ["squeue", "--noheader", f"--user={getpass.getuser()}", "--format=%F %j"]
    jobs: dict[str, list[str]] = {}
    for line in sorted(set(_run(command, "SLURM's queue can't be read").splitlines())):
        number, _, name = line.strip().partition(" ")
        jobs.setdefault(name, []).append(number)
    return jobs


def _run(command: list[str], if_it_fails: str, given: str = "") -> str:
    try:
        done = subprocess.run(
            command, input=given, env=_environment(), capture_output=True, encoding="utf-8", errors="replace"
        )
    except FileNotFoundError:
        raise UserError(f"There is no {command[0]} here. Run this on a login node, or submit nothing.") from None
    if done.returncode:
        raise UserError(f"{if_it_fails}: {' '.join(done.stderr.split())}")
    return done.stdout


def _environment() -> dict[str, str]:
    """sbatch would pass an allocation's variables on, and the new job's srun would take them for options."""
    if "SLURM_JOB_ID" not in os.environ:
        return dict(os.environ)
    return {
        name: value for name, value in os.environ.items() if not name.startswith("SLURM_") or name in CLIENT_VARIABLES
    }
