"""Whether one dataset's text is inside others, however it got there: copied, merged or preprocessed twice."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from megabpdec.data.indexed_dataset import IndexedDataset, cached

VERSION = 2
PROBES = 32  # of each dataset
RUN = 8  # documents in a probe. Their lengths all but single it out, so the search reads the .idx and little else
BLOCK = 1 << 16  # documents searched at a time
FILTER_BITS = 22
FACTORS = np.cumprod(np.full(RUN, 0x9E3779B97F4A7C15, np.uint64))
CACHE_FROM_BYTES = 1 << 24


def find_overlap(
    inner: Sequence[IndexedDataset], outer: Sequence[IndexedDataset], cache: str | None, any_order: bool = False
) -> tuple[IndexedDataset, IndexedDataset] | None:
    """One of `inner` that is mostly in `outer`, and where. If both are one list, each is sought in the others.

    `any_order` finds a sample too. Its probes are the longest documents, whose lengths few others have.
    """
    if sum(dataset.tokens.nbytes for dataset in outer) < CACHE_FROM_BYTES:
        homes = _search(inner, outer, any_order)
    else:
        key = VERSION, inner is outer, any_order, [[each.fingerprint for each in side] for side in (inner, outer)]
        homes = cached(cache, "overlap", key, lambda: _search(inner, outer, any_order))
    for dataset, found in zip(inner, homes, strict=True):
        if (found >= 0).mean() >= 0.5:  # less may be boilerplate, such as a licence in every book
            return dataset, outer[int(np.bincount(found[found >= 0]).argmax())]
    return None


def _search(inner: Sequence[IndexedDataset], outer: Sequence[IndexedDataset], any_order: bool) -> np.ndarray:
    """For each probe of each of `inner`, the number of a dataset of `outer` that holds it, or -1."""
    homes, most = np.full((len(inner), PROBES), -1), 1 if any_order else RUN
    for run in {min(most, dataset.documents) for dataset in inner}:
        shapes, probes = [], defaultdict(list)
        for owner, dataset in enumerate(inner):
            if min(most, dataset.documents) == run:
                firsts = _longest(dataset) if any_order else _spread(dataset.documents - run + 1)
                starts = _starts(dataset, firsts[:, None] + np.arange(run + 1))
                shapes.append(_hash(np.diff(starts)))
                for number, key in enumerate(_keys(dataset, starts).tolist()):
                    probes[key].append((owner, number, dataset.tokens[starts[number, 0] : starts[number, -1]]))
        for home, key, runs in _candidates(outer, run, np.concatenate(shapes), np.array(list(probes), np.uint64)):
            for owner, number, sought in probes[key]:
                if homes[owner, number] < 0 and not (inner is outer and owner == home):
                    is_found = any(np.array_equal(outer[home].tokens[row[0] : row[-1]], sought) for row in runs)
                    homes[owner, number] = home if is_found else -1
    return homes


def _spread(places: int) -> np.ndarray:
    return (2 * np.arange(PROBES) + 1) * places // (2 * PROBES)


def _longest(dataset: IndexedDataset) -> np.ndarray:
    lengths = np.diff(_starts(dataset, np.arange(dataset.documents + 1)))
    return np.resize(np.argsort(-lengths, kind="stable")[:PROBES], PROBES)


def _candidates(
    datasets: Sequence[IndexedDataset], run: int, shapes: np.ndarray, keys: np.ndarray
) -> Iterator[tuple[int, int, np.ndarray]]:
    """Runs of documents that have a probe's lengths and key: the dataset's number, the key and their starts."""
    shift = np.uint64(64 - FILTER_BITS)
    may_match = np.zeros(1 << FILTER_BITS, bool)  # far quicker than a search
    may_match[shapes >> shift] = True
    shapes, keys = np.sort(shapes), np.sort(keys)
    for number, dataset in enumerate(datasets):
        for first in range(0, dataset.documents - run + 1, BLOCK):
            starts = _starts(dataset, np.arange(first, min(first + BLOCK + run, dataset.documents + 1)))
            hashes = _hash(sliding_window_view(np.diff(starts).view(np.uint64), run))
            chosen = np.flatnonzero(may_match[hashes >> shift])
            runs = sliding_window_view(starts, run + 1)[chosen[_among(hashes[chosen], shapes)]]
            found = _keys(dataset, runs)
            for key in np.unique(found[_among(found, keys)]):
                yield number, int(key), runs[found == key]


def _starts(dataset: IndexedDataset, documents: np.ndarray) -> np.ndarray:
    """In tokens."""
    sequences, count = dataset.boundaries[documents], len(dataset.pointers)
    starts = dataset.pointers[sequences.clip(0, count - 1)] // dataset.tokens.itemsize
    return np.where(sequences < count, starts, len(dataset.tokens))


def _keys(dataset: IndexedDataset, starts: np.ndarray) -> np.ndarray:
    """Of each run: a hash of its documents' lengths and of a few of its tokens."""
    first, end = starts[:, :1], starts[:, -1:]
    places = first + (end - first) * (2 * np.arange(RUN) + 1) // (2 * RUN)
    return _hash(np.diff(starts)) ^ _hash(dataset.tokens.take(places, mode="clip")) * FACTORS[-1]


def _hash(rows: np.ndarray) -> np.ndarray:
    return rows.astype(np.uint64, copy=False) @ FACTORS[: rows.shape[1]]


def _among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    return ordered.take(np.searchsorted(ordered, values), mode="clip") == values
