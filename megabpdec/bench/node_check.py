"""Whether this machine's GPUs are all there, and compute. A SLURM job asks each of its nodes before it trains."""

import os

import torch

from megabpdec.bench.results import Row, Skip, require
from megabpdec.parallel.device import VISIBLE, visible_gpus

SIDE = 1024


def check_gpus() -> Row:
    if not (count := len(visible_gpus())):
        raise Skip("there is no GPU")
    named = os.environ.get(VISIBLE, "")  # by SLURM. CUDA passes over the first that is missing, and all after it
    require(count >= len(named.split(",")), f"{VISIBLE} is {named}, but CUDA finds only {count}")
    for index in range(count):
        check_product(torch.device("cuda", index))
    return {"detail": f"{count} multiply matrices exactly"}


def check_product(device: torch.device) -> None:
    """Small integers, so that every precision and every order of summing gives the same."""
    values = torch.randint(-1, 2, (SIDE, SIDE), generator=torch.Generator().manual_seed(0)).float()
    on_device = values.to(device)
    require(torch.equal((on_device @ on_device).cpu(), values @ values), f"{device} multiplies matrices wrongly")
