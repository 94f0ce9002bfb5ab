"""The tokens that `tiny` needs to reach one held-out loss, with each optimizer and with a teacher.

    python -m benchmarks.convergence --output FOLDER --teacher RUN data.train=train data.valid=valid

Every arm's learning rate is tuned alike: on one seed, by halving and doubling it until both neighbours are worse. Three
seeds then train at that rate. A run reads less than an epoch, so each step's loss before its update is on text that the
model hasn't seen. A run reaches the target when that loss does, averaged over 50 steps. Running it again resumes.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megabpdec.training.run_dir import METRICS, state_of
from megabpdec.utils.logging import table_lines

SEEDS = (0, 1, 2)
FIRST_LR = 2e-3
WINDOW = 50  # steps
ARMS = {
    "adamw": "optimizer.name=adamw",
    "stable_adamw": "optimizer.name=stable_adamw",
    "muon": "optimizer.name=muon",
    "distilled": "optimizer.name=stable_adamw distill.teacher={teacher}",
}
COMMON = "train.validate_rows=2048 train.validate_every=1e6 checkpoint.every=500 checkpoint.keep=1"


class Curve(NamedTuple):
    tokens: np.ndarray  # up to the middle of each window
    losses: np.ndarray
    final: float  # `valid_export_loss`

    def million_tokens_to(self, target: float) -> float:
        return self.tokens[np.flatnonzero(self.losses <= target)[0]] / 1e6


def read_curve(run: Path) -> Curve:
    lines = [json.loads(line) for line in (run / METRICS).read_text().splitlines()]
    tokens, losses = np.array([(line["tokens"], line.get("cross_entropy", line["loss"])) for line in lines], float).T
    window = np.full(WINDOW, 1 / WINDOW)
    means = (np.convolve(values, window, "valid") for values in (tokens, losses))
    return Curve(*means, lines[-1]["valid_export_loss"] or math.inf)


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.pool = options, ThreadPoolExecutor(options.jobs)

    def measure(self, arm: str) -> tuple[dict[float, float], list[Curve]]:
        """The first seed's loss at each rate, and every seed's curve at the best one."""
        by_rate, best = {}, FIRST_LR
        while rates := [lr for lr in (best, best / 2, best * 2) if lr not in by_rate]:
            curves = self.train_all(arm, [(lr, SEEDS[0]) for lr in rates])
            by_rate |= {lr: curve.final for lr, curve in zip(rates, curves, strict=True)}
            best = min(by_rate, key=by_rate.__getitem__)
        return dict(sorted(by_rate.items())), self.train_all(arm, [(best, seed) for seed in SEEDS])

    def train_all(self, arm: str, runs: Iterable[tuple[float, int]]) -> list[Curve]:
        return list(self.pool.map(lambda run: self.train(arm, *run), runs))

    def train(self, arm: str, lr: float, seed: int) -> Curve:
        options = self.options
        run = options.output / f"{arm}-{lr:g}-{options.steps}-{seed}"
        if state_of(run) != "finished":
            settings = [word.format(teacher=options.teacher) for word in f"{COMMON} {ARMS[arm]}".split()]
            settings += [f"optimizer.lr={lr}", f"train.steps={options.steps}", f"run.seed={seed}", f"run.dir={run}"]
            command = [sys.executable, "-m", "megabpdec", "train", "tiny", *settings, *options.settings]
            subprocess.run(command, check=True)
        return read_curve(run)


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.mean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--teacher", help="adds the arm `distilled`")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    parser.add_argument("settings", nargs="+")
    options = parser.parse_args()
    arms = [arm for arm in ARMS if options.teacher or "{teacher}" not in ARMS[arm]]
    with ThreadPoolExecutor(len(arms)) as pool:
        results = dict(zip(arms, pool.map(Benchmark(options).measure, arms), strict=True))

    # The lowest loss, to a tenth, that every run reaches.
    target = math.ceil(10 * max(np.nanmin(curve.losses) for _, curves in results.values() for curve in curves)) / 10
    rows = []
    for arm, (by_rate, curves) in results.items():
        rates = ", ".join(f"{rate:g}: {loss:.2f}" for rate, loss in by_rate.items())
        tokens = [curve.million_tokens_to(target) for curve in curves]
        rows.append([arm, rates, spread([curve.final for curve in curves], 2), spread(tokens, 2)])
    print("\n".join(table_lines(["arm", "loss by rate", "final loss", f"million tokens to {target}"], rows)))


if __name__ == "__main__":
    main()
