"""The hidden folder where a dataset grows, and from which an interrupted job continues.

Encoding chunks in several processes, with results in the order of the input.

The preprocessing job: a corpus, or one shard of it, becomes a dataset.

Preprocessing under MPI: each rank writes one shard, and the first merges them.

The `tokenizer` and `preprocess` jobs, from the command's arguments to its summary.
"""

import hashlib
import logging
import math
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Self

from megabpdec import __version__
from megabpdec.data.indexed_dataset import read_metadata
from megabpdec.data.tokenizer import Tokenizer, load_tokenizer
from megabpdec.errors import UserError
from megabpdec.preprocess import ReadOptions
from megabpdec.preprocess.encode import Encoder, Tally, require_tokens
from megabpdec.preprocess.merge import find_parts, merge
from megabpdec.preprocess.readers import CHUNK_SIZE, Chunk
from megabpdec.preprocess.shards import (
    SUFFIXES,
    InputProgress,
    PlacedChunk,
    Shard,
    TextFiles,
    is_ours,
    parse_shard,
    require_free,
    shard_prefix,
)
from megabpdec.preprocess.sources import find_sources
from megabpdec.preprocess.tokenizer_training import Recipe, draw_sample, measure_fit, train_tokenizer
from megabpdec.preprocess.writer import Block, DatasetWriter, describe_dataset, token_dtype
from megabpdec.utils.files import atomic, read_json, require_vacant, take_lock, write_json
from megabpdec.utils.launcher import join_mpi, mpi_task
from megabpdec.utils.resources import available_cores, fair_share

log = logging.getLogger(__name__)


BOOKMARK = "bookmark.json"


@dataclass
class Bookmark:
    job: str  # a digest of everything that decides the output
    address: tuple[int, int] = (0, -1)  # of the last chunk written
    sizes: list[int] = field(default_factory=lambda: [0, 0, 0])  # of the writer's files
    tally: Tally = field(default_factory=Tally)

    def save(self, folder: Path) -> None:
        with atomic(folder / BOOKMARK) as path:
            write_json(path, vars(self) | {"tally": self.tally.to_json()})


def load_bookmark(folder: Path, job: str) -> Bookmark:
    """Where this job stopped, or its beginning."""
    if not (folder / BOOKMARK).exists():
        return Bookmark(job)
    saved = read_json(folder / BOOKMARK)
    columns = zip((folder / name for name in Block._fields), saved.get("sizes", []), strict=True)
    if saved.get("job") == job and all(path.exists() and path.stat().st_size >= size for path, size in columns):
        log.info(f"Resuming after {saved['tally']['documents']:,} documents.")
        return Bookmark(job, tuple(saved["address"]), saved["sizes"], Tally.from_json(saved["tally"]))
    log.info("Starting over: the input, tokenizer, options or draft changed since the job was interrupted.")
    (folder / BOOKMARK).unlink()
    return Bookmark(job)


@contextmanager
def claim_draft(prefix: Path) -> Iterator[Path]:
    """This job's own folder. It outlives a failure only if there is something to resume."""
    folder = prefix.with_name(f".{prefix.name}.partial")
    folder.mkdir(parents=True, exist_ok=True)
    busy = f"Another job is writing {prefix}. Wait for it, or give each task its own --shard or --output."
    lock = take_lock(folder / "lock", busy)
    try:
        yield folder
        (folder / BOOKMARK).unlink(missing_ok=True)
    finally:
        lock.close()  # first, because NFS can't remove a folder that holds an open file
        if not (folder / BOOKMARK).exists():
            shutil.rmtree(folder)


CHUNKS_AHEAD = 8  # per worker. A slow disk makes the reader wait, instead of filling memory

_encoder: Encoder  # exists only in a worker process


class Workers:
    """Processes, since threads would queue for the GIL beyond a few cores. Forked, to share one tokenizer."""

    def __init__(self, encoder: Encoder, count: int) -> None:
        self.encoder, self.count = encoder, count
        self.pool: ProcessPoolExecutor | None = None

    def __enter__(self) -> Self:
        if self.count > 1:
            context = multiprocessing.get_context("fork")
            self.pool = ProcessPoolExecutor(self.count, context, _start_worker, (self.encoder,))
            self.pool.submit(os.getpid)  # forks now, before there are threads and locks to inherit
        return self

    def __exit__(self, *_: object) -> None:
        if self.pool:
            self.pool.shutdown(cancel_futures=True)

    def encode(self, chunks: Iterable[PlacedChunk]) -> Iterator[tuple[PlacedChunk, Block, Tally]]:
        if self.pool is None:
            yield from ((placed, *self.encoder.encode(placed.chunk)) for placed in chunks)
            return
        pending: deque[tuple[PlacedChunk, Future[tuple[Block, Tally]]]] = deque()
        room = self.count * CHUNKS_AHEAD * CHUNK_SIZE
        try:
            for placed in chunks:
                pending.append((placed, self.pool.submit(_encode, placed.chunk)))
                room -= max(placed.chunk.size, CHUNK_SIZE)
                while room <= 0:
                    oldest, future = pending.popleft()
                    room += max(oldest.chunk.size, CHUNK_SIZE)
                    yield oldest, *future.result()
            for oldest, future in pending:
                yield oldest, *future.result()
        except BrokenProcessPool:
            raise UserError("A worker was killed, perhaps for memory. Run again with fewer --workers.") from None


def _start_worker(encoder: Encoder) -> None:
    global _encoder
    _encoder = encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=_exit_with, args=[multiprocessing.parent_process()], daemon=True).start()


def _exit_with(parent: BaseProcess) -> None:
    """A pool's workers would otherwise wait forever for a parent that was killed."""
    parent.join()
    os._exit(1)


def _encode(chunk: Chunk) -> tuple[Block, Tally]:
    return _encoder.encode(chunk)


SECONDS_BETWEEN_BOOKMARKS = 2.0


@dataclass(frozen=True)
class Job:
    corpus: TextFiles
    tokenizer: Tokenizer
    split_sentences: bool = False
    workers: int = 1

    @cached_property
    def digest(self) -> str:
        """The same for all shards of a job, and different whenever their contents or borders could be."""
        if self.corpus.has_pipe:
            return uuid.uuid4().hex
        paths = [Path(source.name) for source in self.corpus.sources]
        files = [(path.name, status.st_size, status.st_mtime_ns) for path in paths for status in [path.stat()]]
        reading = replace(self.corpus.reading, skip_bad=False)  # a job that a bad record stopped can go on
        versions = (__version__, sys.version_info[:2])
        identity = (files, reading, self.split_sentences, self.tokenizer.fingerprint, versions)
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]

    def require_free(self, prefix: Path, overwrite: bool) -> None:
        require_free(prefix, (Path(source.name) for source in self.corpus.sources), overwrite)


def preprocess(job: Job, prefix: Path, overwrite: bool = False) -> Tally:
    job.require_free(prefix, overwrite)
    return _write(job, prefix, overwrite, is_shard=False)


def preprocess_shard(
    job: Job, prefix: Path, overwrite: bool, show_progress: bool = True, poll: Callable[[], None] = lambda: None
) -> Tally:
    """A finished shard of the same job is kept, so all tasks can be run again. `poll` may raise to stop."""
    metadata = read_metadata(prefix)
    if metadata.get("shard", {}).get("job") == job.digest and all(is_ours(prefix, suffix) for suffix in SUFFIXES):
        if show_progress:
            log.info("%s is already finished.", prefix)
        return Tally.from_json(metadata["counts"])
    job.require_free(prefix, overwrite)
    return _write(job, prefix, overwrite, is_shard=True, show_progress=show_progress, poll=poll)


def _write(
    job: Job,
    prefix: Path,
    overwrite: bool,
    is_shard: bool,
    show_progress: bool = True,
    poll: Callable[[], None] = lambda: None,
) -> Tally:
    encoder = Encoder(job.tokenizer, job.corpus.reading, job.split_sentences)
    with Workers(encoder, job.workers) as workers, claim_draft(prefix) as folder:
        bookmark = load_bookmark(folder, job.digest)
        with (
            DatasetWriter(folder, token_dtype(job.tokenizer), bookmark.sizes) as writer,
            InputProgress("Tokenizing", job.corpus.size, show_progress) as progress,
        ):
            last_saved = time.monotonic()
            for placed, block, tally in workers.encode(job.corpus.chunks(after=bookmark.address)):
                writer.append(block)
                bookmark.tally.add(tally)
                if time.monotonic() - last_saved >= SECONDS_BETWEEN_BOOKMARKS and not job.corpus.has_pipe:
                    bookmark.address, bookmark.sizes = placed.address, writer.sync()
                    bookmark.save(folder)
                    last_saved = time.monotonic()
                progress.update(placed.progress)
                poll()

            metadata = describe_dataset(job.tokenizer) | {"counts": bookmark.tally.to_json()}
            if is_shard:
                metadata["shard"] = {"job": job.digest, **job.corpus.shard._asdict()}
            else:
                require_tokens(bookmark.tally)
            writer.publish(prefix, metadata, lambda: job.require_free(prefix, overwrite))
    return bookmark.tally


class _AnotherRankFailed(Exception):
    pass


def join_ranks() -> "Ranks | None":
    """The ranks that an MPI launcher started with this one, if there are any."""
    task = mpi_task()
    return Ranks(join_mpi(task, "give each task a --shard and `merge` them")) if task else None


class Ranks:
    def __init__(self, comm: Any) -> None:
        self.comm = comm
        self.is_first = comm.rank == 0

    def cores_each(self) -> int:
        host, mine = socket.gethostname(), available_cores()
        return fair_share(mine, [cores for other, cores in self.comm.allgather((host, mine)) if other == host])

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """All ranks leave this block together. If any fails, the first of those reports and the rest exit."""
        failure = None
        try:
            yield
        except _AnotherRankFailed:
            pass
        except Exception as error:
            failure = error
            for rank in range(self.comm.size):
                self.comm.isend(None, dest=rank).Free()
        failed = self.comm.allgather(failure is not None)
        for _ in range(sum(failed)):
            self.comm.recv()
        if failure is not None and failed.index(True) == self.comm.rank:
            raise failure
        if any(failed):
            raise SystemExit(1)

    def stop_if_another_failed(self) -> None:
        if self.comm.iprobe():
            raise _AnotherRankFailed

    def preprocess(self, job: Job, prefix: Path, overwrite: bool) -> Tally | None:
        """The first rank gets the counts."""
        shard = Shard(self.comm.rank, self.comm.size)
        folder = prefix.with_name(f".{prefix.name}.ranks")
        with self.sync_errors():
            job.require_free(prefix, overwrite)
        with self.sync_errors():
            mine = replace(job, corpus=replace(job.corpus, shard=shard))
            target = shard_prefix(folder / "rank", shard)
            preprocess_shard(mine, target, True, show_progress=self.is_first, poll=self.stop_if_another_failed)
        if not self.is_first:
            return None
        names = [shard_prefix(folder / "rank", Shard(rank, shard.of)) for rank in range(shard.of)]
        tally = merge(find_parts(names, prefix), prefix, overwrite)
        shutil.rmtree(folder)
        return tally


ALLOWED_WORKERS = 64  # on any machine, so that a command can be moved to a smaller one


def make_tokenizer(
    texts: list[str], reading: ReadOptions, recipe: Recipe, output: Path, sample_mb: float, seed: int
) -> dict[str, Any]:
    require_vacant(output)
    if not math.isfinite(capacity := sample_mb * 1e6):
        raise UserError(f"--sample-mb {sample_mb} is not a size. Give one that fits in memory, such as 100.")
    if recipe.sentinels >= recipe.vocab_size:  # before the corpus is read
        raise UserError(f"--sentinels {recipe.sentinels} leaves no room for text in --vocab-size {recipe.vocab_size}.")
    sample = draw_sample(TextFiles(find_sources(texts), reading), int(capacity), seed)
    passages = sample.whole.passages()
    sample_bytes = sum(len(passage.encode()) for passage in passages)
    log.info(f"Training on {sample_bytes:,} bytes of text.")
    trained = train_tokenizer(passages, recipe, str(output))
    with atomic(output) as draft:
        trained.save(draft)
    if trained.vocab_size < recipe.vocab_size:
        log.warning(f"The text yields only {trained.vocab_size:,} of the {recipe.vocab_size:,} entries asked for.")
    return {
        "tokenizer": str(output),
        "vocab_size": trained.vocab_size,
        "read_as": sorted(sample.read_as),
        "documents": sample.documents,
        "skipped": dict(sample.skipped),
        "sample_bytes": sample_bytes,
        "sources": {source: measure_fit(trained, kept.passages()) for source, kept in sample.by_source.items()},
    }


def make_dataset(
    texts: list[str],
    reading: ReadOptions,
    tokenizer: str,
    output: Path,
    split_sentences: bool,
    workers: int | None,
    shard: str | None,
    overwrite: bool,
) -> tuple[Path, Tally | None]:
    """The prefix that was written, and its counts. Of several MPI ranks, only the first gets them."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # `workers` alone decides how many cores are used
    ranks = None if shard else join_ranks()
    cores = ranks.cores_each() if ranks else len(available_cores())
    with ranks.sync_errors() if ranks else nullcontext():
        if workers and workers > (limit := max(ALLOWED_WORKERS, 2 * len(available_cores()))):
            raise UserError(f"--workers {workers} is too many for {cores} cores. Give at most {limit}, or omit it.")
        corpus = TextFiles(find_sources(texts), reading, parse_shard(shard or "0/1"))
        job = Job(corpus, load_tokenizer(tokenizer), split_sentences, workers or cores)
    if ranks is None or ranks.is_first:
        for assumption in job.tokenizer.assumptions:
            log.warning("%s", assumption)

    if ranks:
        return output, ranks.preprocess(job, output, overwrite)
    if shard:
        output = shard_prefix(output, corpus.shard)
        return output, preprocess_shard(job, output, overwrite)
    return output, preprocess(job, output, overwrite)
