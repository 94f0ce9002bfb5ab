"""The tokens that `tiny` needs to reach one held-out loss, with each optimizer and with a teacher.

    python -m benchmarks.convergence --output FOLDER [--steps 2000] [--jobs 2] data.train=train data.valid=valid

Every arm's learning rate is tuned alike: on one seed and 1,000 steps, by halving and doubling it until both neighbours
are worse. The target is the first arm's mean loss after `--steps`, over three seeds. The other arms also train whole
schedules of half as many steps, and their tokens are interpolated between the two. Running it again resumes.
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
FIRST_LR, TUNING_STEPS = 2e-3, 1000
ARMS = {
    "adamw": "optimizer.name=adamw",
    "stable_adamw": "optimizer.name=stable_adamw",
    "muon": "optimizer.name=muon",
    "distilled": "optimizer.name=stable_adamw distill.teacher={teacher}",
}
COMMON = "train.validate_rows=2048 train.validate_every=1e6 checkpoint.every=500 checkpoint.keep=1"


class Result(NamedTuple):
    by_rate: dict[float, float]  # the first seed's loss
    by_steps: dict[int, list[float]]  # each seed's loss at the best rate
    tokens_per_step: float


class Runs:
    def __init__(self, folder: Path, settings: list[str], teacher: str | None, jobs: int) -> None:
        self.folder, self.settings, self.teacher, self.pool = folder, settings, teacher, ThreadPoolExecutor(jobs)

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
            settings = [word.format(teacher=self.teacher) for word in ARMS[arm].split()]
            settings += [f"optimizer.lr={lr}", f"train.steps={steps}", f"run.seed={seed}"]
            return self.train(f"{arm}-{lr:g}-{steps}-{seed}", settings)

        return list(self.pool.map(train, *zip(*runs, strict=True)))


def loss_of(metrics: dict[str, float]) -> float:
    return metrics["valid_export_loss"] or math.inf


def measure(runs: Runs, arm: str, budgets: list[int]) -> Result:
    by_rate, best = {}, FIRST_LR
    while rates := [lr for lr in (best, best / 2, best * 2) if lr not in by_rate]:
        results = runs.of_arm(arm, [(lr, TUNING_STEPS, SEEDS[0]) for lr in rates])
        by_rate |= zip(rates, map(loss_of, results), strict=True)
        best = min(by_rate, key=by_rate.__getitem__)
    losses = map(loss_of, runs.of_arm(arm, [(best, steps, seed) for steps in budgets for seed in SEEDS]))
    by_steps = {steps: [next(losses) for _ in SEEDS] for steps in budgets}
    return Result(dict(sorted(by_rate.items())), by_steps, results[0]["tokens"] / TUNING_STEPS)


def million_tokens_to(target: float, result: Result) -> list[float]:
    """For each seed, taking the loss to be linear in the logarithm of the steps."""
    tokens = max(result.by_steps) * result.tokens_per_step / 1e6
    if len(result.by_steps) == 1:  # the arm that sets the target
        return [tokens]
    return [
        tokens / 2 ** ((target - full) / (half - full)) for full, half in zip(*result.by_steps.values(), strict=True)
    ]


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.mean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--arms", default="adamw,stable_adamw,muon", help=f"of {', '.join(ARMS)}")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--teacher", help="for the arm `distilled`")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    parser.add_argument("settings", nargs="+")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    runs = Runs(options.output.resolve(), options.settings, options.teacher, options.jobs)
    arms, steps = options.arms.split(","), options.steps
    budgets = [[steps]] + [[steps, steps // 2]] * (len(arms) - 1)
    with ThreadPoolExecutor(len(arms)) as pool:
        results = list(pool.map(partial(measure, runs), arms, budgets))
    target, rows = statistics.mean(results[0].by_steps[steps]), []
    for arm, result in zip(arms, results, strict=True):
        rates = ", ".join(f"{rate:g}: {loss:.3f}" for rate, loss in result.by_rate.items())
        losses = "; ".join(f"{count}: {spread(values, 3)}" for count, values in result.by_steps.items())
        rows.append([arm, rates, losses, spread(million_tokens_to(target, result), 2)])
    print("\n".join(table_lines(["arm", "loss by rate", "loss by steps", f"million tokens to {target:.3f}"], rows)))


if __name__ == "__main__":
    main()
