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
WARM_UPS = 2  # compilers see a second shape, and optimizers make their state


class Side(NamedTuple):
    name: str
    build: Callable[[], Work]
    is_ours: bool = False


def compare(sides: list[Side], turns: int, device: torch.device) -> list[Row]:
    """A row for each side. `ratio` is the first side's rate over its own: the median over the turns."""
    rates, failures = _take_turns(sides, turns, device)
    rows = []
    for name in (side.name for side in sides):
        if name in failures:
            rows.append({"side": name, **failures[name]})
            continue
        rows.append({"side": name, "status": "ok", "tokens_per_s": median(rates[name])})
        if name != sides[0].name and sides[0].name not in failures:
            ratios = [first / own for first, own in zip(rates[sides[0].name], rates[name], strict=True)]
            rows[-1] |= {"ratio": median(ratios), "lowest": min(ratios), "highest": max(ratios)}
    return rows


def _take_turns(sides: list[Side], turns: int, device: torch.device) -> tuple[dict[str, list[float]], dict[str, Row]]:
    rates: dict[str, list[float]] = {side.name: [] for side in sides}
    failures: dict[str, Row] = {}
    ready = {}

    @contextmanager
    def dropped_if_it_fails(side: Side) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            failures[side.name] = failure(error, side.is_ours)
            ready.pop(side, None)

    for side in sides:
        with dropped_if_it_fails(side):
            work = side.build()
            seconds = min(timed(work, device)[1] for _ in range(WARM_UPS))
            ready[side] = work, math.ceil(SHORTEST_TURN / seconds)
    for _ in range(turns):
        for side, (work, repeats) in list(ready.items()):
            with dropped_if_it_fails(side):
                tokens, seconds = timed(work, device, repeats)
                rates[side.name].append(tokens / seconds)
    return rates, failures


def timed(work: Work, device: torch.device, repeats: int = 1) -> tuple[float, float]:
    """The tokens covered, and the seconds until the device has finished."""
    wait_for = torch.get_device_module(device).synchronize
    wait_for()
    began = time.perf_counter()
    tokens = sum(work() for _ in range(repeats))
    wait_for()
    return tokens, time.perf_counter() - began
