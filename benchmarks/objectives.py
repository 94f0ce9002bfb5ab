"""Whether each objective learns, and how fast it builds batches.

    python benchmarks/objectives.py --train data/train --valid data/valid --output runs/objectives

The datasets need --split-sentences and a tokenizer with --sentinels 100. Each preset's objective, decoder and format
train a small model of the modern family. Finished runs are kept, so the command can be stopped and repeated.
Losses are at ordinary tokens that the prediction can't see, which leaves out kept tokens, sentinels and separators.
Rates are of one core, for 32 samples of 512 read from the dataset, relative to token masking timed alongside.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import torch

from megabpdec.bench.results import Side, Work, compare
from megabpdec.bench.workload import build_batch, micro_batch_samples
from megabpdec.config import load_config
from megabpdec.config.loading import as_overrides
from megabpdec.data.indexed_dataset import open_dataset
from megabpdec.distributed.context import DistContext
from megabpdec.training.run_dir import last_metrics
from megabpdec.training.setup import prepare

# The steps of each. A model that predicts every token needs fewer, and one that fills long gaps needs more.
CASES = {
    **dict.fromkeys(["bpdec", "whole-word"], 1200),
    "spanbert": 4800,
    **dict.fromkeys(["original-bert", "sop", "emd", "permutation"], 1200),
    **dict.fromkeys(["causal", "two-way", "prefix", "cm3"], 300),
    **dict.fromkeys(["span", "encoder-decoder", "mlm-causal", "ul2"], 700),
}
SMALL = ["model.layers=2", "data.seq_len=64", "optimizer.lr=1e-3", "train.precision=fp32", "train.validate_every=9999"]
SMALL += ["objective.handover=0"]  # each objective is judged as it trains


def settings_of(name: str) -> list[str]:
    config = load_config(f"{name}-base")
    settings = [word for word in as_overrides(config) if word.startswith(("objective.", "decoder.", "data.format"))]
    return [*settings, f"decoder.layers={min(2, config.decoder.layers)}"]


def batch_rates(data: list[str]) -> list[dict]:
    def work_of(name: str) -> Work:
        run, indices = prepare(load_config("bpdec-base", [*data, *settings_of(name)]), DistContext()), count()
        return lambda: build_batch(run, micro_batch_samples(run, next(indices))).counts["tokens"]

    return compare([Side(name, partial(work_of, name), is_ours=True) for name in CASES], 9, torch.device("cpu"))


def trained(name: str, settings: list[str], output: Path) -> dict:
    command = [sys.executable, "-m", "megabpdec", "train", "tiny", *settings_of(name), f"train.steps={CASES[name]}"]
    done = subprocess.run(
        [*command, *settings, f"run.dir={output / name}"],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"{name}: {done.stderr}")
    return last_metrics(output / name)


def unigram_loss(train: str, valid: str) -> float:
    seen, validation = open_dataset(train).tokens, open_dataset(valid).tokens
    counts = 1 + np.bincount(seen, minlength=validation.max() + 1)
    return -np.log(counts / counts.sum())[validation].mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for the runs")
    parser.add_argument("--train", required=True)
    parser.add_argument("--valid", required=True)
    parser.add_argument("--output", type=Path, help="for the runs; without it, only the rates are measured")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time, each on one core")
    options = parser.parse_args()
    data = [f"data.train={options.train}", f"data.valid={options.valid}"]

    rates = batch_rates(data)
    train = partial(trained, settings=[*data, *SMALL, *options.overrides], output=options.output)
    print(f"Token frequencies alone give a loss of {unigram_loss(options.train, options.valid):.2f}.\n")
    print("| Preset | Tokens | `valid_mask_loss` | Batches, tokens/s | Of token masking's |\n|---|---|---|---|---|")
    with ThreadPoolExecutor(options.jobs) as pool:
        for rate, last in zip(rates, pool.map(train, CASES) if options.output else [None] * len(CASES), strict=True):
            learnt = f"{last['tokens'] / 1e6:.1f}M | {last['valid_mask_loss']:.2f}" if last else " | "
            speed = f"{rate['tokens_per_s'] / 1e6:.0f}M | {1 / rate.get('ratio', 1):.2f}"
            print(f"| `{rate['side']}-base` | {learnt} | {speed} |", flush=True)


if __name__ == "__main__":
    main()
