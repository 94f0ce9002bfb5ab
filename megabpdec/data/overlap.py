"""Finding whether one dataset's text is inside others, as when validation text has leaked into the training data.

A few *excerpts*, each a run of documents, are taken from one dataset. They are sought in the others by the
documents' lengths first, which reads little but the .idx files, and then compared token by token.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from megabpdec.data.indexed_dataset import IndexedDataset, cached

CACHE_VERSION = 2
EXCERPTS = 32  # of each dataset
EXCERPT_DOCUMENTS = 8  # documents in an excerpt; enough that their lengths almost identify it
BLOCK = 1 << 16  # documents searched at a time
FILTER_BITS = 22
FACTORS = np.cumprod(np.full(EXCERPT_DOCUMENTS, 0x9E3779B97F4A7C15, np.uint64))
CACHE_FROM_BYTES = 1 << 24


def find_overlap(
    inner: Sequence[IndexedDataset], outer: Sequence[IndexedDataset], cache: str | None, any_order: bool = False
) -> tuple[IndexedDataset, ...]:
    """A dataset of `inner` whose text is mostly in `outer`, and the dataset of `outer` that has it; or ().

    If the two are the same list, each dataset is sought in the others. `any_order` also finds shuffled or subsampled
    documents: its excerpts are the longest single documents, whose lengths few others have.
    """
    if sum(dataset.tokens.nbytes for dataset in outer) < CACHE_FROM_BYTES:
        found_in = _search(inner, outer, any_order)
    else:
        key = CACHE_VERSION, inner is outer, any_order, [[each.fingerprint for each in side] for side in (inner, outer)]
        found_in = cached(cache, "overlap", key, lambda: _search(inner, outer, any_order))
    for dataset, found in zip(inner, found_in, strict=True):
        if (found >= 0).mean() >= 0.5:  # less may be boilerplate, such as a licence in every book
            return dataset, outer[int(np.bincount(found[found >= 0]).argmax())]
    return ()


def _search(inner: Sequence[IndexedDataset], outer: Sequence[IndexedDataset], any_order: bool) -> np.ndarray:
    """For each excerpt of each of `inner`, the number of a dataset of `outer` that holds it, or -1."""
    found_in, max_run = np.full((len(inner), EXCERPTS), -1), 1 if any_order else EXCERPT_DOCUMENTS
    for run in {min(max_run, dataset.documents) for dataset in inner}:
        length_hashes, excerpts = [], defaultdict(list)
        for owner, dataset in enumerate(inner):
            if min(max_run, dataset.documents) == run:
                firsts = _longest(dataset) if any_order else _spread(dataset.documents - run + 1)
                starts = _starts(dataset, firsts[:, None] + np.arange(run + 1))
                length_hashes.append(_hash(np.diff(starts)))
                for number, digest in enumerate(_digests(dataset, starts).tolist()):
                    excerpts[digest].append((owner, number, dataset.tokens[starts[number, 0] : starts[number, -1]]))
        digests = np.array(list(excerpts), np.uint64)
        for holder, digest, runs in _candidates(outer, run, np.concatenate(length_hashes), digests):
            for owner, number, sought in excerpts[digest]:
                if found_in[owner, number] < 0 and not (inner is outer and owner == holder):
                    tokens = outer[holder].tokens
                    is_found = any(np.array_equal(tokens[starts[0] : starts[-1]], sought) for starts in runs)
                    found_in[owner, number] = holder if is_found else -1
    return found_in


def _spread(count: int) -> np.ndarray:
    return (2 * np.arange(EXCERPTS) + 1) * count // (2 * EXCERPTS)


def _longest(dataset: IndexedDataset) -> np.ndarray:
    lengths = np.diff(_starts(dataset, np.arange(dataset.documents + 1)))
    return np.resize(np.argsort(-lengths, kind="stable")[:EXCERPTS], EXCERPTS)


def _candidates(
    datasets: Sequence[IndexedDataset], run: int, length_hashes: np.ndarray, digests: np.ndarray
) -> Iterator[tuple[int, int, np.ndarray]]:
    """Runs of documents that have an excerpt's lengths and digest: the dataset's number, the digest, their starts."""
    shift = np.uint64(64 - FILTER_BITS)
    may_match = np.zeros(1 << FILTER_BITS, bool)  # far quicker than a search
    may_match[length_hashes >> shift] = True
    length_hashes, digests = np.sort(length_hashes), np.sort(digests)
    for number, dataset in enumerate(datasets):
        for first in range(0, dataset.documents - run + 1, BLOCK):
            starts = _starts(dataset, np.arange(first, min(first + BLOCK + run, dataset.documents + 1)))
            hashes = _hash(sliding_window_view(np.diff(starts).view(np.uint64), run))
            chosen = np.flatnonzero(may_match[hashes >> shift])
            runs = sliding_window_view(starts, run + 1)[chosen[_is_in_sorted(hashes[chosen], length_hashes)]]
            found = _digests(dataset, runs)
            for digest in np.unique(found[_is_in_sorted(found, digests)]):
                yield number, int(digest), runs[found == digest]


def _starts(dataset: IndexedDataset, documents: np.ndarray) -> np.ndarray:
    """The token offset at which each document starts."""
    sequences, count = dataset.boundaries[documents], len(dataset.pointers)
    starts = dataset.pointers[sequences.clip(0, count - 1)] // dataset.tokens.itemsize
    return np.where(sequences < count, starts, len(dataset.tokens))


def _digests(dataset: IndexedDataset, starts: np.ndarray) -> np.ndarray:
    """For each run, a hash of its documents' lengths and of a few of its tokens."""
    first, end = starts[:, :1], starts[:, -1:]
    offsets = first + (end - first) * (2 * np.arange(EXCERPT_DOCUMENTS) + 1) // (2 * EXCERPT_DOCUMENTS)
    return _hash(np.diff(starts)) ^ _hash(dataset.tokens.take(offsets, mode="clip")) * FACTORS[-1]


def _hash(rows: np.ndarray) -> np.ndarray:
    return rows.astype(np.uint64, copy=False) @ FACTORS[: rows.shape[1]]


def _is_in_sorted(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    return ordered.take(np.searchsorted(ordered, values), mode="clip") == values
