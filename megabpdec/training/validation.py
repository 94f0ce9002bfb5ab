"""Losses on held-out rows: the same rows and masks every time, on any layout."""

from collections import Counter

from megabpdec.data.corpus import Corpus
from megabpdec.objectives.factory import Objective
from megabpdec.parallel.engine import Engine
from megabpdec.training.loader import Dealer

COUNTED_BY = {"loss": "targets", "encoder_loss": "targets", "mask_loss": "masks", "mask_accuracy": "masks"}


def validate(engine: Engine, dealer: Dealer, corpus: Corpus, objective: Objective, most_rows: int) -> dict[str, float]:
    totals: Counter[str] = Counter()
    by_source = {}
    for name, share, source in corpus.entries():
        rows = min(source.size, max(1, round(share * most_rows)))
        sums = engine.evaluate(dealer.batches(range(rows), source, objective), list(COUNTED_BY))
        by_source[f"valid_loss/{name}"] = _mean(sums["loss"], sums["targets"])
        totals.update(sums)
    means = {f"valid_{name}": _mean(totals[name], totals[count]) for name, count in COUNTED_BY.items()}
    return means | by_source if len(by_source) > 1 else means


def _mean(total: float, count: float) -> float:
    return total / count if count else float("nan")
