"""Runs compilations in fresh processes, where the interpreter is off."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

from megabpdec_kernels.attention.check import Visibility, make_case
from megabpdec_kernels.attention.fused.offline import compile_case


@contextmanager
def compilers(count):
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0"), ProcessPoolExecutor(count, spawn) as pool:
        yield pool


def count_kernels_for_varied_batches(radius, terms=()):
    """Sizes, rates and addresses on each side of what Triton specialises on: being 1, dividing by 16, and 32 bits."""
    hashes = set()
    for length, heads, rate in [(1, 1, 0.1), (16, 2, 0.5), (17, 3, 0.5 + 2**-32), (1024, 16, 0.25)]:
        sequences = [Visibility(length, [length] * length)]
        case = make_case(
            sequences, 64, torch.bfloat16, torch.device("cpu"), rate, heads, radius, terms, reach=max(length, 4)
        )
        misaligned = case._replace(
            query=shifted(case.query),
            key=case.key[:1].as_strided(case.key[:1].shape, (2**31, 64, 1)),
            varlen=tree_map_only(torch.Tensor, shifted, case.varlen),
            seeds=case.seeds._replace(token_seeds=shifted(case.seeds.token_seeds)),
        )
        if terms:  # reaches of 0 and 1 are among these
            relative = case.relative._replace(buckets=case.relative.buckets[: 2 * heads - 1])
            misaligned = misaligned._replace(relative=tree_map_only(torch.Tensor, shifted, relative))
        hashes |= {kernel.hash for each in (case, misaligned) for kernel in compile_case(each, 90).values()}
    return len(hashes)


def shifted(tensor):
    """The same values, one element past an aligned address."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
