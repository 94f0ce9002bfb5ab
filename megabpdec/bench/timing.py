"""Sides take turns, so that a machine whose speed drifts treats them alike."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median
from typing import NamedTuple

import torch

from megabpdec.bench.results import Row, failure

Work = Callable[[], float]  # does it once, and returns the real tokens that it covered

SHORTEST_TURN = 0.05  # seconds; quicker work is repeated


class Side(NamedTuple):
    name: str
    build: Callable[[], Work]
    is_ours: bool = False


def compare(
    sides: list[Side],
    turns: int,
    device: torch.device,
    warm_ups: int = 2,
    after_turn: Callable[[], None] = lambda: None,
) -> list[Row]:
    """A row for each side. `ratio` is the first side's rate over its own: the median over the turns."""
    rates: dict[Side, list[float]] = {side: [] for side in sides}
    failures: dict[Side, Row] = {}
    ready: dict[Side, tuple[Work, int]] = {}

    @contextmanager
    def dropped_if_it_fails(side: Side) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            failures[side] = failure(error, side.is_ours)
            ready.pop(side, None)

    for side in sides:
        with dropped_if_it_fails(side):
            work = side.build()
            seconds = min(timed(work, device)[1] for _ in range(warm_ups))
            ready[side] = work, math.ceil(SHORTEST_TURN / seconds)
    for _ in range(turns):
        for side, (work, repeats) in list(ready.items()):
            with dropped_if_it_fails(side):
                tokens, seconds = timed(work, device, repeats)
                rates[side].append(tokens / seconds)
        after_turn()

    def figures(side: Side) -> Row:
        row = {"status": "ok", "tokens_per_s": median(rates[side])}
        if side == sides[0] or sides[0] in failures:
            return row
        ratios = [first / own for first, own in zip(rates[sides[0]], rates[side], strict=True)]
        return row | {"ratio": median(ratios), "lowest": min(ratios), "highest": max(ratios)}

    return [{"side": side.name, **(failures.get(side) or figures(side))} for side in sides]


def timed(work: Work, device: torch.device, repeats: int = 1) -> tuple[float, float]:
    """The tokens covered, and the seconds until the device has finished."""
    wait_for(device)
    began = time.perf_counter()
    tokens = sum(work() for _ in range(repeats))
    wait_for(device)
    return tokens, time.perf_counter() - began


def wait_for(device: torch.device) -> None:
    torch.get_device_module(device).synchronize()
