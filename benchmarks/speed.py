"""Our whole training steps against those of `transformers`' BertForMaskedLM, which has no decoder.

    python benchmarks/speed.py bpdec-base data.seq_len=512 train.global_batch=4

Both sides take turns in one process, on the same rows, in fp32 with the same dropout and clipping. A step is
masking, forward, backward and the optimizer. The peer has SDPA and fused AdamW, and pads each batch to its
longest sequence; only real tokens count. Without data.train, the rows are full of random tokens.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from synthetic import make_data
from transformers import AutoConfig, AutoTokenizer, BertForMaskedLM, DataCollatorForLanguageModeling

from megabpdec.config import load_config
from megabpdec.convert.stock_config import to_stock
from megabpdec.model.cost import forward_flops
from megabpdec.parallel.world import World, join_world
from megabpdec.training.hardware import choose_kernel
from megabpdec.training.run import Run, prepare
from megabpdec.training.trainer import Trainer

Step = Callable[[int], float]  # takes a step, and returns its real tokens


def our_step(run: Run, world: World) -> Step:
    model = run.config.model
    kernel = choose_kernel(model.kernels, world.device, run.architecture.head_size, "fp32", model.dropout)
    trainer = Trainer(run, world, "fp32", kernel)
    return lambda step: trainer.engine.train(trainer.batches(step), lr=1e-5)["tokens"]


def peer_step(run: Run, device: torch.device, folder: Path) -> Step:
    run.tokenizer.save(folder)
    collate = DataCollatorForLanguageModeling(AutoTokenizer.from_pretrained(folder))
    config = AutoConfig.for_model(**to_stock(run.architecture, run.tokenizer, run.config.model.dropout))
    model = BertForMaskedLM._from_config(config, attn_implementation="sdpa").to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def take(step: int) -> float:
        ids, positions, _ = run.corpus.rows(np.array(run.samples(step)))
        sequences = np.split(ids[positions >= 0], np.flatnonzero(positions[positions >= 0] == 0)[1:])
        batch = collate([{"input_ids": sequence.tolist()} for sequence in sequences])
        model(**batch.to(device)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), run.config.optimizer.clip)
        optimizer.step()
        optimizer.zero_grad()
        return batch["attention_mask"].sum().item()

    return take


def rate(take: Step, step: int) -> float:
    began = time.perf_counter()
    return take(step) / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("preset")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that isn't")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name, join_world() as world:
        folder = Path(name)
        make_data(folder)
        run = prepare(load_config(options.preset, [f"data.train={folder}/data", *options.overrides]), world)
        sides = [our_step(run, world), peer_step(run, world.device, folder / "peer")]
        rates = [[rate(take, step) for take in sides] for step in range(1, options.steps + 2)][1:]
    ours, peer = map(statistics.median, zip(*rates, strict=True))
    ratios = [mine / theirs for mine, theirs in rates]
    flops = 3 * sum(forward_flops(run.architecture, run.config).values())
    print(f"{options.preset} {' '.join(options.overrides)}")
    print(f"ours {ours:.0f} tokens/s (about {ours * flops / 1e9:.0f} GFLOP/s), transformers {peer:.0f} tokens/s")
    print(f"ratio {statistics.median(ratios):.2f} (steps from {min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
