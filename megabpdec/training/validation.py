"""Losses on held-out rows: the same rows and masks every time, on any layout."""

import math
from collections import Counter

from megabpdec.data.corpus import Corpus
from megabpdec.objectives.batch import Terms
from megabpdec.objectives.objective import Objective
from megabpdec.parallel.engine import Engine
from megabpdec.training.loader import Dealer


def validate(engine: Engine, dealer: Dealer, corpus: Corpus, objective: Objective, most_rows: int) -> dict[str, float]:
    terms, totals, exported, by_source = objective.terms, Counter[str](), Counter[str](), {}
    names = [f"{loss}/{name}" for loss in ("loss", "encoder_loss") for name in terms.names]
    names += ["mask_loss", "mask_accuracy", "pair_accuracy"]
    for name, share, source in corpus.entries():
        rows = min(source.size, max(1, round(share * most_rows)))
        sums = engine.evaluate(dealer.batches(range(rows), source, objective), names)
        by_source[f"valid_loss/{name}"] = _over_objectives("loss", sums, terms)
        totals.update(sums)
        if objective.hides_keys:
            sums = engine.evaluate(dealer.batches(range(rows), source, objective, as_exported=True), names)
        exported.update(sums)

    means = {f"valid_{loss}": _over_objectives(loss, dict(totals), terms) for loss in ("loss", "encoder_loss")}
    means |= {f"valid_{name}": _mean(totals[name], totals["masks"]) for name in ("mask_loss", "mask_accuracy")}
    means["valid_export_loss"] = _over_objectives("encoder_loss", dict(exported), terms)
    if len(terms.names) > 1:
        means |= {f"valid_loss_{n}": _mean(totals[f"loss/{n}"], totals[f"targets/{n}"]) for n in terms.names}
    if terms.pair:
        means["valid_pair_accuracy"] = _mean(totals["pair_accuracy"], totals[f"targets/{terms.pair}"])
    return means | by_source if len(by_source) > 1 else means


def _over_objectives(loss: str, sums: dict[str, float], terms: Terms) -> float:
    factors = terms.factors(sums)
    return sum(factors[name] * sums[f"{loss}/{name}"] for name in terms.objectives) if sums["targets"] else math.nan


def _mean(total: float, count: float) -> float:
    return total / count if count else math.nan
