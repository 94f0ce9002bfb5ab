"""Talking to SLURM."""

import getpass
import subprocess
from collections.abc import Sequence

from megabpdec.errors import UserError


def submit(script: str, options: Sequence[str] = ()) -> str:
    """Returns the job's number."""
    printed = _run(["sbatch", "--parsable", *options], "SLURM refused the job", script)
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
        done = subprocess.run(command, input=given, capture_output=True, encoding="utf-8", errors="replace")
    except FileNotFoundError:
        raise UserError(f"There is no {command[0]} here. Run this on a login node, or submit nothing.") from None
    if done.returncode:
        raise UserError(f"{if_it_fails}: {' '.join(done.stderr.split())}")
    return done.stdout
