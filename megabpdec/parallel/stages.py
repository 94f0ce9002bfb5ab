"""Which layers each pipeline stage holds."""

from functools import cache
from itertools import accumulate, pairwise


def balance(costs: dict[str, float], stages: int) -> list[list[str]]:
    """Cut the layers, in order, so that the slowest stage is as fast as it can be, then the next slowest."""
    names, totals = list(costs), [0.0, *accumulate(costs.values())]

    @cache
    def best(end: int, count: int) -> tuple[list[float], list[int]]:
        """The loads, largest first, and the cuts for the first `end` layers on `count` stages."""
        if count == 1:
            return [totals[end]], [0, end]
        options = ((start, *best(start, count - 1)) for start in range(count - 1, end))
        return min(
            (sorted([*loads, totals[end] - totals[start]], reverse=True), [*cuts, end])
            for start, loads, cuts in options
        )

    layers = [names[start:end] for start, end in pairwise(best(len(names), stages)[1])]
    layers[0].insert(0, "embeddings")
    return layers
