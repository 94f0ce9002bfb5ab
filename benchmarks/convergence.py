"""The tokens that `tiny` needs to reach one held-out loss, with each optimizer and with a teacher.

    python -m benchmarks.convergence --output FOLDER [--steps 2000] [--jobs 2] data.train=train data.valid=valid

Every arm's learning rate is tuned alike: on one seed, by halving and doubling it until both neighbours are worse. Three
seeds then train whole schedules of `--steps`, and of half as many. The target is AdamW's mean loss after `--steps`, and
the tokens that reach it are interpolated between the two budgets. Running it again resumes.
"""

import argparse
import math
import statistics
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from megabpdec.training.run_dir import last_metrics, state_of
from megabpdec.utils.logging import table_lines

SEEDS = (0, 1, 2)
FIRST_LR = 4e-3
ARMS = {
    "adamw": "optimizer.name=adamw",
    "stable_adamw": "optimizer.name=stable_adamw",
    "muon": "optimizer.name=muon",
    "distilled": "optimizer.name=muon distill.teacher={teacher}",
}
# The student's shape, by plain MLM for three times as many steps.
TEACHER = "optimizer.name=muon optimizer.lr=4e-3 decoder.layers=0 objective.hide=none run.seed=100"
COMMON = "train.validate_rows=2048 train.validate_every=1e6 checkpoint.every=500 checkpoint.keep=1"


class Result(NamedTuple):
    by_rate: dict[float, float]  # the first seed's loss
    by_steps: dict[int, list[float]]  # each seed's loss at the best rate
    tokens_per_step: float


class Runs:
    def __init__(self, folder: Path, settings: list[str], jobs: int) -> None:
        self.folder, self.settings, self.pool = folder, settings, ThreadPoolExecutor(jobs)

    def train(self, name: str, settings: list[str]) -> dict[str, float]:
        """Returns the run's last metrics. Several benchmarks may share the folder."""
        run = self.folder / name
        with FileLock(self.folder / f".{name}.lock"):
            if state_of(run) != "finished":
                command = ["train", "tiny", *COMMON.split(), *settings, *self.settings, f"run.dir={run}"]
                subprocess.run([sys.executable, "-m", "megabpdec", *command], check=True, stderr=subprocess.DEVNULL)
        metrics = last_metrics(run)
        print(f"{name}: {metrics['valid_export_loss']}", flush=True)
        return metrics

    def of_arm(self, arm: str, runs: Iterable[tuple[float, int, int]]) -> list[dict[str, float]]:
        """One run for each learning rate, number of steps and seed."""

        def train(lr: float, steps: int, seed: int) -> dict[str, float]:
            settings = [word.format(teacher=self.folder / "teacher") for word in ARMS[arm].split()]
            settings += [f"optimizer.lr={lr}", f"train.steps={steps}", f"run.seed={seed}"]
            return self.train(f"{arm}-{lr:g}-{steps}-{seed}", settings)

        return list(self.pool.map(train, *zip(*runs, strict=True)))


def loss_of(metrics: dict[str, float]) -> float:
    return metrics["valid_export_loss"] or math.inf


def measure(runs: Runs, steps: int, arm: str) -> Result:
    if "{teacher}" in ARMS[arm]:
        runs.pool.submit(runs.train, "teacher", [*TEACHER.split(), f"train.steps={3 * steps}"]).result()
    by_rate, best = {}, FIRST_LR
    while rates := [lr for lr in (best, best / 2, best * 2) if lr not in by_rate][:2]:
        by_rate |= zip(rates, map(loss_of, runs.of_arm(arm, [(lr, steps, SEEDS[0]) for lr in rates])), strict=True)
        best = min(by_rate, key=by_rate.__getitem__)
    results = runs.of_arm(arm, [(best, count, seed) for count in (steps, steps // 2) for seed in SEEDS])
    losses = list(map(loss_of, results))
    by_steps = {steps // 2: losses[len(SEEDS) :], steps: losses[: len(SEEDS)]}
    return Result(dict(sorted(by_rate.items())), by_steps, results[0]["tokens"] / steps)


def million_tokens_to(target: float, result: Result) -> list[float]:
    """For each seed, taking the loss to be linear in the logarithm of the steps."""
    tokens = min(result.by_steps) * result.tokens_per_step / 1e6
    return [
        tokens * 2 ** ((half - target) / (half - full)) for half, full in zip(*result.by_steps.values(), strict=True)
    ]


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.mean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--arms", default=",".join(ARMS), help="the first sets the target")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    parser.add_argument("settings", nargs="+")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    runs, arms, steps = (
        Runs(options.output.resolve(), options.settings, options.jobs),
        options.arms.split(","),
        options.steps,
    )
    with ThreadPoolExecutor(len(arms)) as pool:
        results = dict(zip(arms, pool.map(partial(measure, runs, steps), arms), strict=True))
    target, rows = statistics.mean(results[arms[0]].by_steps[steps]), []
    for arm, result in results.items():
        rates = ", ".join(f"{rate:g}: {loss:.3f}" for rate, loss in result.by_rate.items())
        losses = [spread(values, 3) for values in result.by_steps.values()]
        rows.append([arm, rates, *losses, spread(million_tokens_to(target, result), 2)])
    head = ["arm", "loss by rate", f"at {steps // 2} steps", f"at {steps} steps", f"million tokens to {target:.3f}"]
    print("\n".join(table_lines(head, rows)))


if __name__ == "__main__":
    main()
