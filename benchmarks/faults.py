"""Kill a random rank at a random moment, again and again, and compare the result with an unbroken run.

    python -m benchmarks.faults [--kills 36] [--ranks 2] [SETTING=VALUE ...]

A toy model saves at every step and keeps one checkpoint, in the background or not by the toss of a coin. Some faults
come in start-up, after the rendezvous, and the rest within a few steps. No launcher helps the other ranks to end.
It exits with 1 unless every job ends by itself and names the right rank, every restart resumes from the newest
checkpoint, and the final metrics, weights and optimizer state equal the unbroken run's to the bit.
"""

import argparse
import os
import random
import signal
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from megabpdec.checkpoint.manager import CheckpointManager
from megabpdec.training.run_dir import STATUS
from tests.jobs import Trainings, assert_identical, make_manual, start_fork_server

SETTINGS = "train.steps=100000 checkpoint.every=1 checkpoint.keep=1"
TIMEOUT = 20  # seconds, for a frozen rank
LIMITS = {signal.SIGKILL: 60, signal.SIGSTOP: TIMEOUT}
SHARE_IN_START_UP = 0.15


class Fault(NamedTuple):
    number: signal.Signals
    moment: str
    seconds: float  # until the last rank was gone


def inject_fault(
    trainings: Trainings, folder: Path, settings: str, ranks: int, number: signal.Signals, rng: random.Random
) -> Fault:
    manager, victim = CheckpointManager(folder), rng.randrange(ranks)
    newest = max(manager.steps(), default=0)
    old_temporary, old_status = temporary_folders(manager), modified_at(folder / STATUS)
    settings += f" checkpoint.background={rng.random() < 0.7} run.timeout_minutes={TIMEOUT / 60}"
    job = trainings.start(settings, ranks, folder, timeout=600)

    assert job.wait_for(lambda: modified_at(folder / STATUS) != old_status), job.finish().stderr
    if rng.random() < SHARE_IN_START_UP:
        time.sleep(rng.uniform(0, 0.3))
    else:  # time a step and its save, so that the moments spread alike on any machine
        assert job.wait_for(lambda: temporary_folders(manager) - old_temporary), job.finish().stderr
        began = time.monotonic()
        assert job.wait_for(lambda: max(manager.steps(), default=0) > newest), job.finish().stderr
        time.sleep(rng.uniform(0, 3 * (time.monotonic() - began)))

    children = [child for process in job.processes for child in psutil.Process(process.pid).children(recursive=True)]
    has_saved, is_saving = max(manager.steps(), default=0) > newest, bool(temporary_folders(manager) - old_temporary)
    os.kill(job.processes[victim].pid, number)
    began = time.monotonic()
    outcome = job.finish(grace=LIMITS[number])
    seconds = time.monotonic() - began

    assert not outcome.left_behind and not any(child.is_running() for child in children), outcome.stderr
    assert outcome.error().startswith(f"error: Rank {victim} (") and seconds < LIMITS[number], (seconds, outcome.stderr)
    assert max(manager.steps(), default=0) >= newest and "damaged" not in outcome.stderr, outcome.stderr
    assert not (has_saved and newest) or f"resuming {manager.path(newest)}" in outcome.stderr, outcome.stderr
    moment = "with a checkpoint half written or removed" if is_saving else "in a step" if has_saved else "in start-up"
    print(f"from step {newest}: {number.name} to rank {victim} {moment}, all gone in {seconds:.1f} s", flush=True)
    return Fault(number, moment, seconds)


def temporary_folders(manager: CheckpointManager) -> set[Path]:
    return set(manager.folder.glob(".*.partial"))


def modified_at(path: Path) -> int:
    return path.stat().st_mtime_ns if path.exists() else 0


def campaign(
    trainings: Trainings, folder: Path, kills: int, freezes: int, ranks: int, seed: int = 0, overrides: str = ""
) -> list[Fault]:
    rng, settings = random.Random(seed), f"{SETTINGS} {overrides}"
    numbers = rng.sample([signal.SIGKILL] * kills + [signal.SIGSTOP] * freezes, kills + freezes)
    faults = [inject_fault(trainings, folder, settings, ranks, number, rng) for number in numbers]

    last = max(CheckpointManager(folder).steps(), default=0) + 3
    survivor = trainings.run(f"{settings} run.stop_step={last}", ranks, folder)
    assert_identical(
        survivor, trainings.run(f"{settings} run.stop_step={last} checkpoint.every=0", ranks, timeout=1800)
    )
    assert survivor.kept == [f"step-{last:08}"], survivor.kept
    print(f"\nAfter {last} steps, the metrics, weights and optimizer state equal the unbroken run's to the bit.")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="SETTING=VALUE")
    for name, default in {"kills": 36, "freezes": 3, "ranks": 2, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if options.ranks < 2:
        parser.error("--ranks must be at least 2")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    start_fork_server()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        trainings = Trainings(make_manual(folder) / "all", folder)
        faults = campaign(trainings, folder / "run", **vars(options) | {"overrides": " ".join(options.overrides)})
    print("\n| Signal | Moment | Times | Longest until all ranks were gone |\n|---|---|---|---|")
    for kind in sorted({fault[:2] for fault in faults}):
        seconds = [fault.seconds for fault in faults if fault[:2] == kind]
        print(f"| {kind[0].name} | {kind[1]} | {len(seconds)} | {max(seconds):.1f} s |")


if __name__ == "__main__":
    main()
