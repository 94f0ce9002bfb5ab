"""Time for each token as rows grow to 16 times `data.seq_len`, beside what attention's FLOPs predict."""

from functools import partial
from itertools import count

import torch

from megabpdec.bench.results import Row
from megabpdec.bench.timing import Side, Work, compare
from megabpdec.bench.workload import ALIGNED, Workload, batch_of, micro_batch
from megabpdec.model.flops import forward_flops
from megabpdec.optim.lr_scheduler import learning_rate
from megabpdec.training.setup import Run

FACTORS = (1, 2, 4, 8, 16)


def measure(workload: Workload) -> list[Row]:
    """One model takes every step, of one micro-batch with the same number of tokens."""
    seq_len, longest = workload.config.data.seq_len, FACTORS[-1]
    longest_rows = max(1, len(micro_batch(workload.run())) // longest)

    def run_at(factor: int) -> Run:
        rows = longest_rows * longest // factor
        lengths = f"data.seq_len={seq_len * factor}", f"model.max_positions={seq_len * longest}"
        return workload.run(*lengths, f"train.global_batch={rows}", f"train.micro_batch={rows}")

    runs = [run_at(factor) for factor in FACTORS]
    engine = workload.trainer(runs[-1]).engine

    def steps_of(run: Run) -> Work:
        indices, lr = count(), learning_rate(run.config, 1)
        fixed = ALIGNED._replace(rows=run.config.train.global_batch)
        return lambda: engine.train([batch_of(run, micro_batch(run, next(indices)), fixed)], lr)["tokens"]

    sides = [Side(f"length {run.config.data.seq_len}", partial(steps_of, run), is_ours=True) for run in runs]
    with torch._dynamo.config.patch(recompile_limit=8 * len(FACTORS)):  # compiled blocks are made for each length
        rows = compare(sides, workload.turns, workload.device, workload.warm_ups)
    flops = [sum(forward_flops(run.architecture, run.config).values()) for run in runs]
    for row, own in zip(rows[1:], flops[1:], strict=True):
        row["predicted_ratio"] = own / flops[0]
    return rows
