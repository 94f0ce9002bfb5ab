"""The tokens that `tiny` needs to reach one held-out loss, with each optimizer and with a teacher.

    python -m benchmarks.convergence --output FOLDER [--arms adamw,muon] data.train=train data.valid=valid

The target is the mean loss of AdamW at a rate of 2e-3 after 2,000 steps. Every arm's rate is tuned alike: on one seed
and 1,000 steps, by doubling or halving it until both neighbours are worse. Three seeds then train whole schedules of
1,000 steps, and of twice or half as many until the target lies between two of them. Running it again resumes, and
several commands may share the folder.
"""

import argparse
import math
import statistics
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from megabpdec.training.run_dir import last_metrics, state_of
from megabpdec.utils.logging import table_lines

SEEDS = (0, 1, 2)
TUNING_STEPS, TARGET_STEPS, TARGET_LR, FIRST_LR = 1000, 2000, 2e-3, 4e-3
TEACHER = "optimizer.name=muon optimizer.lr=4e-3 train.steps=6000 decoder.layers=0 objective.hide=none run.seed=100"
ARMS = {
    "adamw": "optimizer.name=adamw",
    "stable_adamw": "optimizer.name=stable_adamw",
    "muon": "optimizer.name=muon",
    "distilled": "optimizer.name=muon distill.teacher={teacher}",
}
COMMON = "train.validate_rows=2048 train.validate_every=1e6 checkpoint.every=500 checkpoint.keep=1"


class Runs:
    def __init__(self, folder: Path, settings: list[str]) -> None:
        self.folder, self.settings = folder, settings

    def trained(self, name: str, settings: list[str]) -> dict[str, float]:
        """The run's last metrics."""
        run = self.folder / name
        with FileLock(self.folder / f".{name}.lock"):
            if state_of(run) != "finished":
                command = ["train", "tiny", *COMMON.split(), *settings, *self.settings, f"run.dir={run}"]
                subprocess.run([sys.executable, "-m", "megabpdec", *command], check=True)
        return last_metrics(run)

    def losses(self, arm: str, lr: float, steps: int, seeds: tuple[int, ...] = SEEDS) -> list[float]:
        settings = [word.format(teacher=self.folder / "teacher") for word in ARMS[arm].split()]
        settings += [f"optimizer.lr={lr}", f"train.steps={steps}"]
        runs = [self.trained(f"{arm}-{lr:g}-{steps}-{seed}", [*settings, f"run.seed={seed}"]) for seed in seeds]
        return [run["valid_export_loss"] or math.inf for run in runs]


def tuned_rate(runs: Runs, arm: str) -> tuple[float, dict[float, float]]:
    """The best rate, and the loss at each one that was tried."""
    tried, best = {}, FIRST_LR
    while untried := [lr for lr in (best, best * 2, best / 2) if lr not in tried]:
        [tried[untried[0]]] = runs.losses(arm, untried[0], TUNING_STEPS, SEEDS[:1])
        best = min(tried, key=tried.__getitem__)
    return best, dict(sorted(tried.items()))


def steps_to_target(runs: Runs, arm: str, lr: float, target: float) -> tuple[list[float], dict[int, list[float]]]:
    """For each seed, interpolated in the logarithm of the steps. Also gives the losses at the two budgets."""
    steps = TUNING_STEPS
    is_short = statistics.mean(runs.losses(arm, lr, steps)) > target
    while True:
        other = steps * 2 if is_short else steps // 2
        is_past = (statistics.mean(runs.losses(arm, lr, other)) > target) != is_short
        if is_past or other >= TARGET_STEPS:  # an arm that is about as good as the target's is extrapolated a little
            break
        steps = other
    short, long = sorted((steps, other))
    losses = {short: runs.losses(arm, lr, short), long: runs.losses(arm, lr, long)}
    return [short * 2 ** ((a - target) / (a - b)) for a, b in zip(*losses.values(), strict=True)], losses


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.mean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--arms", default=",".join(ARMS))
    parser.add_argument("settings", nargs="+")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    runs, rows = Runs(options.output.resolve(), options.settings), []
    for arm in options.arms.split(","):
        if "{teacher}" in ARMS[arm]:
            print(f"The teacher's loss is {runs.trained('teacher', TEACHER.split())['valid_export_loss']:.3f}.")
        lr, tried = tuned_rate(runs, arm)
        target = runs.losses("adamw", TARGET_LR, TARGET_STEPS)
        steps, losses = steps_to_target(runs, arm, lr, statistics.mean(target))
        tokens_per_step = runs.trained(f"{arm}-{lr:g}-{TUNING_STEPS}-0", [])["tokens"] / TUNING_STEPS
        rates = ", ".join(f"{rate:g}: {loss:.3f}" for rate, loss in tried.items())
        by_steps = "; ".join(f"{count}: {spread(values, 3)}" for count, values in losses.items())
        rows.append([arm, rates, by_steps, spread([count * tokens_per_step / 1e6 for count in steps], 2)])
    print(f"The target is {spread(target, 3)}.")
    print("\n".join(table_lines(["arm", "loss by rate", "loss by steps", "million tokens to the target"], rows)))


if __name__ == "__main__":
    main()
