"""Finished batches on one core. We read our rows from the dataset; the collator is handed its sequences in memory."""

from collections.abc import Callable
from functools import partial
from itertools import count, cycle
from typing import Any

import torch
from torch import Tensor

from megabpdec.bench.peer import collate_by_hand, sequences_of, stock_collator
from megabpdec.bench.results import Row
from megabpdec.bench.timing import Side, Work, compare
from megabpdec.bench.workload import Workload, batch_of, micro_batch

PEER_BATCHES = 8


def measure(workload: Workload) -> list[Row]:
    """Both of our units are set against the collator's fastest call for tokens: its whole words are more work."""
    threads, rows = torch.get_num_threads(), []
    calls, by_hand = _peers(workload)
    torch.set_num_threads(1)
    try:
        for unit in ("token", "word"):
            sides = [Side("ours", partial(_ours, workload, unit), is_ours=True), *calls, by_hand]
            first, *called, last = compare(sides, workload.turns, torch.device("cpu"))
            fastest = max(called, key=lambda row: row.get("tokens_per_s", 0))
            rows += [{"unit": unit, **row} for row in (first, fastest, last)]
    finally:
        torch.set_num_threads(threads)
    return rows


def _ours(workload: Workload, unit: str) -> Work:
    run, indices = workload.run(f"objective.unit={unit}"), count()
    return lambda: batch_of(run, micro_batch(run, next(indices))).counts["tokens"]


def _peers(workload: Workload) -> tuple[list[Side], Side]:
    """Each way to call the collator; and its masking step alone, inside our own padding."""
    run = workload.run()
    batches = [sequences_of(run, micro_batch(run, index)) for index in range(PEER_BATCHES)]
    special_ids = torch.tensor(list(run.tokenizer.special_ids))
    with_torch, with_numpy = (stock_collator(run, workload.folder, return_tensors=kind) for kind in ("pt", "np"))

    def marked(ids: Tensor) -> dict[str, list[int]]:
        return {"input_ids": ids.tolist(), "special_tokens_mask": torch.isin(ids, special_ids).int().tolist()}

    def side(name: str, collate: Callable[[list[Any]], object], form: Callable[[Tensor], Any]) -> Side:
        inputs = cycle([(list(map(form, batch)), sum(map(len, batch))) for batch in batches])

        def work() -> float:
            examples, tokens = next(inputs)
            collate(examples)
            return tokens

        return Side(name, lambda: work)

    calls = [
        side("collator (lists, torch)", with_torch, marked),
        side("collator (lists, numpy)", with_numpy, marked),
        side("collator (tensors)", with_torch, Tensor.clone),
        side("collator (arrays)", with_numpy, Tensor.numpy),
    ]
    return calls, side("its masking step alone", partial(collate_by_hand, with_torch, special_ids), Tensor.clone)
