"""Exact search, scored as `trec_eval` scores it.

The metrics depend only on the ranks of the relevant documents. So those are embedded first, and the rest of the corpus
then passes by in chunks, while we count the documents that come ahead of each. Nothing is kept of a chunk.
"""

import hashlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megabpdec.embeddings.embedder import Embedder, Tokens
from megabpdec.embeddings.model import similarities
from megabpdec.finetune.results import Assessment
from megabpdec.utils.jackknife import folds_of, jackknife
from megabpdec.utils.logging import ProgressBar

CHUNK_DOCUMENTS = 1024
CHUNK_CHARACTERS = 1 << 22
MAX_COMPARISONS = 1 << 22  # at once


class Document(NamedTuple):
    id: str
    text: str


@dataclass(frozen=True)
class RetrievalSet:
    queries: Mapping[str, str]  # the texts of the judged ones, by id
    grades: Mapping[str, Mapping[str, int]]  # by query and document. A document is relevant from 1 on
    relevant: Mapping[str, str]  # the text of each document of the corpus that is relevant to any query
    others: Callable[[], Iterable[Document]]  # reads the rest of the corpus
    size: int  # of the whole corpus
    own_entries: frozenset[str] = frozenset()  # the ids of queries that are in the corpus, where they aren't a result


class RankCounter:
    """For each pair of a query and a relevant document, how many other documents have come ahead of it so far."""

    def __init__(self, data: RetrievalSet, kind: str, queries: Tensor, relevant: Tensor, keys: Tensor) -> None:
        """`queries` has the vectors of `data.queries`. `relevant` and `keys` follow the sorted ids of the documents."""
        self._data, self._kind, self._queries, self._ids = data, kind, queries, sorted(data.relevant)
        self._rows = {query: row for row, query in enumerate(data.queries)}
        columns = {document: column for column, document in enumerate(self._ids)}
        self.pairs = [
            (query, document)
            for query in data.queries
            for document, grade in data.grades[query].items()
            if grade > 0 and document in columns
        ]
        self._query_of = self._indices(self._rows[query] for query, _ in self.pairs)
        self._document_of = self._indices(columns[document] for _, document in self.pairs)
        self._keys, self.ahead = keys[self._document_of], torch.zeros_like(self._query_of)
        self._scores = torch.zeros(len(self.pairs), device=queries.device)
        # From the same products as `add` will compute, so that the relevant documents have one order among themselves.
        for block, scores in self._score_blocks(relevant):
            self._scores[block] = scores.gather(1, self._document_of[block, None])[:, 0]

    def add(self, ids: Sequence[str], vectors: Tensor, keys: Tensor) -> None:
        """Of two documents with equal scores, the one whose id is greater as text comes first.

        Equal `keys` mean equal tokens. That is a tie, although rounding makes a vector depend on its micro-batch.
        """
        smaller_ids = self._indices(bisect_left(self._ids, id) for id in ids)
        entry_of = self._indices(self._rows[id] if id in self._data.own_entries else -1 for id in ids)
        for block, scores in self._score_blocks(vectors):
            is_tie = (scores == self._scores[block, None]) | (keys == self._keys[block, None])
            is_ahead = torch.where(
                is_tie, smaller_ids > self._document_of[block, None], scores > self._scores[block, None]
            )
            self.ahead[block] += (is_ahead & (entry_of != self._query_of[block, None])).sum(dim=1)

    def _score_blocks(self, vectors: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Some of the pairs, and their queries' scores for every one of `vectors`."""
        size = max(1, MAX_COMPARISONS // len(vectors))
        for start in range(0, len(self.pairs), size):
            queries, rows = self._query_of[start : start + size].unique(return_inverse=True)
            yield slice(start, start + size), similarities(self._kind, self._queries[queries], vectors)[rows]

    def _indices(self, values: Iterable[int]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.long, device=self._queries.device)


def assess_search(embedder: Embedder, data: RetrievalSet) -> Assessment:
    """Every rank calls this. Each takes a share of the corpus."""
    dist_ctx, ids, tokenize = embedder.dist_ctx, sorted(data.relevant), embedder.tokenize
    with dist_ctx.sync_errors():
        queries = tokenize(list(data.queries.values()), "query")
        relevant = tokenize([data.relevant[id] for id in ids], "document")
    vectors, keys = embedder.embed_on_all_ranks(relevant), _keys(relevant, embedder.device)
    counter = RankCounter(data, embedder.model.spec.similarity, embedder.embed_on_all_ranks(queries), vectors, keys)
    done = len(ids)
    with dist_ctx.sync_errors(), ProgressBar("Searching", data.size, "documents", done, dist_ctx.is_main) as progress:
        if dist_ctx.is_main:
            counter.add(ids, vectors, keys)
        for number, chunk in enumerate(_chunks(data.others())):
            if number % dist_ctx.world_size == dist_ctx.rank:
                tokens = tokenize([document.text for document in chunk], "document")
                counter.add([document.id for document in chunk], embedder.embed(tokens), _keys(tokens, embedder.device))
            done += len(chunk)
            progress.update(done)

    ranks: dict[str, dict[str, int]] = {query: {} for query in data.queries}
    ahead = np.sum(dist_ctx.all_gather_object(counter.ahead.cpu().numpy()), axis=0)
    for (query, document), count in zip(counter.pairs, ahead.tolist(), strict=True):
        ranks[query][document] = count + 1
    by_query = [query_metrics(data.grades[query], ranks[query]) for query in data.queries]
    scores = {name: 100 * float(np.mean([each[name] for each in by_query])) for name in by_query[0]}
    ndcg, folds = 100 * np.array([each["ndcg_at_10"] for each in by_query]), folds_of(len(by_query))
    left_out = partial(jackknife, len(ndcg), lambda fold: ndcg[folds != fold].mean())
    return Assessment(scores["ndcg_at_10"], scores, {"examples": len(by_query), "documents": data.size}, left_out)


def query_metrics(grades: Mapping[str, int], ranks: Mapping[str, int]) -> dict[str, float]:
    """`ranks` has the rank, from 1, of each relevant document that the corpus holds. The gain is the grade itself."""
    best = sorted((grade for grade in grades.values() if grade > 0), reverse=True)
    ideal = sum(grade / np.log2(rank + 1) for rank, grade in enumerate(best[:10], start=1))
    gained = sum(grades[document] / np.log2(rank + 1) for document, rank in ranks.items() if rank <= 10)
    first = min(ranks.values(), default=np.inf)
    return {
        "ndcg_at_10": gained / ideal if best else 0.0,
        "mrr_at_10": 1 / first if first <= 10 else 0.0,
        **{f"recall_at_{k}": sum(rank <= k for rank in ranks.values()) / max(1, len(best)) for k in (10, 100)},
    }


def _keys(texts: Sequence[Tokens], device: torch.device) -> Tensor:
    digests = b"".join(hashlib.blake2b(text.ids.tobytes(), digest_size=8).digest() for text in texts)
    return torch.tensor(np.frombuffer(digests, np.int64), device=device)


def _chunks(documents: Iterable[Document]) -> Iterator[list[Document]]:
    chunk, characters = [], 0
    for document in documents:
        chunk.append(document)
        characters += len(document.text)
        if len(chunk) == CHUNK_DOCUMENTS or characters >= CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk
