"""`megabpdec preprocess`: tokenize a corpus into a .bin/.idx dataset, in parallel and resumably.

The corpus is read as chunks (chunks.py), worker processes tokenize them (encode.py), and the results are appended
in order to a temporary folder and then published (writer.py). Under MPI each rank writes a shard, and rank 0 merges.
"""

import hashlib
import logging
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import threading
import time
import traceback
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Self

from megabpdec import __version__
from megabpdec.data.indexed_dataset import read_metadata
from megabpdec.data.tokenizer import Tokenizer, load_tokenizer
from megabpdec.errors import SharedError, UserError, sync_errors
from megabpdec.preprocess import ReadOptions
from megabpdec.preprocess.chunks import CHUNK_SIZE, CHUNKING_VERSION, Chunk
from megabpdec.preprocess.corpus import Corpus, CorpusChunk, Shard, parse_shard
from megabpdec.preprocess.coverage import LostTextLimit
from megabpdec.preprocess.encode import ChunkEncoder, EncodedChunk
from megabpdec.preprocess.formats import warn_of_unused_options
from megabpdec.preprocess.merge import find_parts, merge
from megabpdec.preprocess.sources import find_sources
from megabpdec.preprocess.writer import SUFFIXES, Block, DatasetCounts, DatasetWriter, check_output, is_our_file
from megabpdec.utils.files import atomic, read_json, take_lock, write_json
from megabpdec.utils.launcher import join_mpi, mpi_task
from megabpdec.utils.logging import ProgressBar
from megabpdec.utils.resources import available_cores, fair_share

log = logging.getLogger(__name__)

ALWAYS_ALLOWED_WORKERS = 64  # on any machine, so that a command can be moved to a smaller one
CHUNKS_AHEAD = 8  # for each worker. A slow disk then makes the reader wait, instead of filling memory
FEW_BREAKS = 0.05  # for each document. Even a file with one sentence on each line has some stray ones
RESUME_FILE = "bookmark.json"
SECONDS_BETWEEN_SAVES = 2.0
MEGABYTES_PER_FILE_TRIED = 20  # so that trying files first adds under 1% to the work


def preprocess(
    texts: list[str],
    options: ReadOptions,
    tokenizer: str,
    output: Path,
    split_sentences: bool,
    workers: int | None,
    shard: str | None,
    overwrite: bool,
    max_lost: float,
) -> tuple[Path, DatasetCounts | None]:
    """Returns the prefix that was written, and its counts. Under MPI, only rank 0 gets the counts."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # `workers` alone decides how many cores are used
    task = None if shard else mpi_task()
    mpi = MpiRanks(join_mpi(task, "give each task a --shard and `merge` them")) if task else None
    cores = mpi.cores_per_rank() if mpi else len(available_cores())
    with mpi.sync_errors() if mpi else nullcontext():
        max_workers = max(ALWAYS_ALLOWED_WORKERS, 2 * len(available_cores()))
        if workers and workers > max_workers:
            message = f"--workers {workers} is too many for {cores} cores. Give at most {max_workers}, or omit it."
            raise UserError(message)
        corpus = Corpus(find_sources(texts, warn=mpi is None or mpi.is_main), options, parse_shard(shard or "0/1"))
        job = PreprocessJob(corpus, load_tokenizer(tokenizer), split_sentences, workers or cores, max_lost)
    if mpi is None or mpi.is_main:
        for assumption in job.tokenizer.assumptions:
            log.warning("%s", assumption)

    if shard:
        output = corpus.shard.prefix(output)
    counts = mpi.write_and_merge(job, output, overwrite) if mpi else job.write(output, overwrite, as_shard=bool(shard))
    if counts and not shard:  # a shard sees only some of the files
        warn_of_unused_options(options, counts.read_as)
    if split_sentences and counts and counts.sentence_breaks < FEW_BREAKS * counts.documents:
        _warn_of_few_breaks(counts)
    return output, counts


def _warn_of_few_breaks(counts: DatasetCounts) -> None:
    if counts.sequences <= counts.documents + counts.sentence_breaks:
        log.warning(
            f"--split-sentences found {'almost no' if counts.sentence_breaks else 'no'} sentence boundaries. If each "
            "line is a sentence, separate the documents with blank lines and pass --documents block. Or give each "
            "document as a JSON list of its sentences."
        )
    elif not counts.sentence_breaks:
        log.warning("--split-sentences did nothing: a document that is a list of strings keeps those as its sentences.")


@dataclass(frozen=True)
class PreprocessJob:
    """Tokenizes a corpus, or one shard of it."""

    corpus: Corpus
    tokenizer: Tokenizer
    split_sentences: bool
    workers: int
    max_lost: float

    def write(self, prefix: Path, overwrite: bool, as_shard: bool, mpi: "MpiRanks | None" = None) -> DatasetCounts:
        """A shard that this job has already finished is kept, so that a job array can simply be run again."""
        stored, show_progress = read_metadata(prefix) if as_shard else {}, mpi is None or mpi.is_main
        if stored.get("shard", {}).get("job") == self.fingerprint and all(is_our_file(prefix, s) for s in SUFFIXES):
            if show_progress:
                log.info("%s is already finished.", prefix)
            return DatasetCounts.from_json(stored["counts"])
        self.check_output(prefix, overwrite)

        encoder = ChunkEncoder(self.tokenizer, self.corpus.options, self.split_sentences)
        with WorkerPool(encoder, self.workers) as pool, resumable_folder(prefix) as folder:
            state = ResumeState.load(folder, self.fingerprint, LostTextLimit(self.max_lost, len(self.corpus.sources)))
            self._try_files(pool)
            with (
                DatasetWriter(folder, self.tokenizer.dtype, state.sizes) as writer,
                ProgressBar("Tokenizing", self.corpus.megabytes, "MB", visible=show_progress) as progress,
            ):
                last_saved = time.monotonic()
                for chunk, (block, counts, lost_text) in pool.encode(self.corpus.chunks(after=state.address)):
                    state.limit.add(str(self.corpus.sources[chunk.source]), lost_text)
                    writer.append(block)
                    state.counts.add(counts)
                    if time.monotonic() - last_saved >= SECONDS_BETWEEN_SAVES and not self.corpus.has_pipe:
                        state.address, state.sizes = chunk.address, writer.sync()
                        state.save(folder)
                        last_saved = time.monotonic()
                    progress.update(chunk.megabytes_read)
                    if mpi and mpi.comm.iprobe():
                        raise _AnotherRankFailed

                state.limit.finish(as_shard)
                metadata: dict[str, Any] = {"tokenizer": self.tokenizer.metadata}
                if self.split_sentences:
                    metadata["split_sentences"] = True
                metadata["counts"] = state.counts.to_json()
                if as_shard:
                    metadata["shard"] = {"job": self.fingerprint, **self.corpus.shard._asdict()}
                else:
                    state.counts.require_tokens()
                writer.publish(prefix, metadata, lambda: self.check_output(prefix, overwrite))
        return state.counts

    def _try_files(self, pool: "WorkerPool") -> None:
        """Tokenize the start of a large corpus's files, so that one that would stop the job in hours stops it now."""
        corpus, shard = self.corpus, self.corpus.shard
        count = int((corpus.megabytes or 0) / MEGABYTES_PER_FILE_TRIED)
        largest = sorted(corpus.sources, key=lambda source: -source.extent)[shard.number :: shard.of][:count]
        files = [replace(corpus, sources=[source], shard=Shard(0, 1)) for source in largest]

        def first_chunks() -> Iterator[CorpusChunk]:
            for index, file in enumerate(files):
                yield from (chunk._replace(source=index) for chunk in islice(file.chunks(), 1))

        starts = pool.encode(first_chunks())
        for index in [chunk.source for chunk, encoded in starts if encoded.lost_text.share > self.max_lost]:
            limit = LostTextLimit(self.max_lost, len(corpus.sources))
            for _, encoded in pool.encode(files[index].chunks()):
                limit.add(str(largest[index]), encoded.lost_text)
                if limit.in_file.share <= self.max_lost:  # only its start was foreign
                    break
            limit.end_file()

    def check_output(self, prefix: Path, overwrite: bool) -> None:
        check_output(prefix, (Path(source.name) for source in self.corpus.sources), overwrite)

    @cached_property
    def fingerprint(self) -> str:
        """The same for all shards of a job, and different whenever their contents or borders could differ."""
        if self.corpus.has_pipe:
            return uuid.uuid4().hex
        paths = [Path(source.name) for source in self.corpus.sources]
        files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        options = replace(self.corpus.options, skip_bad=False)  # so that --skip-bad resumes after a bad record
        versions = (__version__, CHUNKING_VERSION, sys.version_info[:2])
        identity = (files, options, self.split_sentences, self.tokenizer.fingerprint, self.tokenizer.rules, versions)
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


@contextmanager
def resumable_folder(prefix: Path) -> Iterator[Path]:
    """Lock the hidden folder in which the dataset grows. It outlives a failure only if there is work to resume."""
    folder = prefix.with_name(f".{prefix.name}.partial")
    folder.mkdir(parents=True, exist_ok=True)
    busy = f"Another job is writing {prefix}. Wait for it, or give each task its own --shard or --output."
    lock = take_lock(folder / "lock", busy)
    try:
        yield folder
        (folder / RESUME_FILE).unlink(missing_ok=True)
    finally:
        lock.close()  # first, because NFS can't remove a folder that holds an open file
        if not (folder / RESUME_FILE).exists():
            shutil.rmtree(folder)


@dataclass
class ResumeState:
    """How far a job has come. It is saved every few seconds."""

    job: str  # the job's fingerprint
    limit: LostTextLimit
    address: tuple[int, int] = (0, -1)  # of the last chunk written
    sizes: list[int] = field(default_factory=lambda: [0, 0, 0])  # of the writer's files, in bytes
    counts: DatasetCounts = field(default_factory=DatasetCounts)

    def save(self, folder: Path) -> None:
        content = {"job": self.job, "address": self.address, "sizes": self.sizes, "tally": self.counts.to_json()}
        with atomic(folder / RESUME_FILE) as path:
            write_json(path, content | {"lost_text": self.limit.to_json()})

    @classmethod
    def load(cls, folder: Path, job: str, limit: LostTextLimit) -> Self:
        """Where this job stopped, or its beginning."""
        if not (folder / RESUME_FILE).exists():
            return cls(job, limit)
        saved = read_json(folder / RESUME_FILE)
        files = zip((folder / name for name in Block._fields), saved.get("sizes", []), strict=True)
        if saved.get("job") == job and all(path.exists() and path.stat().st_size >= size for path, size in files):
            log.info(f"Resuming after {saved['tally']['documents']:,} documents.")
            limit.restore(saved["lost_text"])
            return cls(job, limit, tuple(saved["address"]), saved["sizes"], DatasetCounts.from_json(saved["tally"]))
        log.info("Starting over: the input, tokenizer, options, temporary files or megabpdec's version changed.")
        (folder / RESUME_FILE).unlink()
        return cls(job, limit)


class WorkerPool:
    """Tokenizes chunks in forked processes, which share one tokenizer. Threads would queue for the GIL."""

    def __init__(self, encoder: ChunkEncoder, count: int) -> None:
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

    def encode(self, chunks: Iterable[CorpusChunk]) -> Iterator[tuple[CorpusChunk, EncodedChunk]]:
        """Yields results in the order of the input."""
        if self.pool is None:
            yield from ((item, self.encoder.encode(item.chunk)) for item in chunks)
            return
        pending: deque[tuple[CorpusChunk, Future[EncodedChunk]]] = deque()
        characters_left = self.count * CHUNKS_AHEAD * CHUNK_SIZE
        try:
            for item in chunks:
                pending.append((item, self.pool.submit(_encode_in_worker, item.chunk)))
                characters_left -= max(item.chunk.size, CHUNK_SIZE)
                while characters_left <= 0:
                    oldest, future = pending.popleft()
                    characters_left += max(oldest.chunk.size, CHUNK_SIZE)
                    yield oldest, future.result()
            for oldest, future in pending:
                yield oldest, future.result()
        except BrokenProcessPool:
            message = "A worker was killed, perhaps for lack of memory. Run again with fewer --workers."
            raise UserError(message) from None


_worker_encoder: ChunkEncoder  # exists only in a worker process


def _start_worker(encoder: ChunkEncoder) -> None:
    global _worker_encoder
    _worker_encoder = encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A pool's workers would otherwise wait forever for a parent that was killed."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _encode_in_worker(chunk: Chunk) -> EncodedChunk:
    return _worker_encoder.encode(chunk)


class _AnotherRankFailed(Exception):
    """Raised when a rank finds a message from `MpiRanks._all_gather_failures`."""


class MpiRanks:
    """The processes that `mpirun` or `srun` started for one `preprocess` command."""

    def __init__(self, comm: Any) -> None:
        self.comm, self.is_main = comm, comm.rank == 0

    def cores_per_rank(self) -> int:
        host, mine = socket.gethostname(), available_cores()
        return fair_share(mine, [cores for other, cores in self.comm.allgather((host, mine)) if other == host])

    def write_and_merge(self, job: PreprocessJob, prefix: Path, overwrite: bool) -> DatasetCounts | None:
        folder = prefix.with_name(f".{prefix.name}.ranks")
        shards = [Shard(rank, self.comm.size) for rank in range(self.comm.size)]
        with self.sync_errors():
            job.check_output(prefix, overwrite)
        with self.sync_errors():
            shard = shards[self.comm.rank]
            job = replace(job, corpus=replace(job.corpus, shard=shard))
            job.write(shard.prefix(folder / "rank"), overwrite=True, as_shard=True, mpi=self)
        if not self.is_main:
            return None
        counts = merge(find_parts([shard.prefix(folder / "rank") for shard in shards], prefix), prefix, overwrite)
        shutil.rmtree(folder)
        return counts

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """If the block fails on any rank, rank 0 reports the error and the others exit."""
        try:
            with sync_errors(self._all_gather_failures), suppress(_AnotherRankFailed):
                yield
        except SharedError:
            if self.is_main:
                raise
            raise SystemExit(1) from None
        except Exception:  # a bug, and the other ranks would wait forever
            traceback.print_exc()
            self.comm.Abort(1)

    def _all_gather_failures(self, failure: SharedError | None) -> list[Any]:
        """A rank that failed first messages every rank, so that none has to finish its shard to find out."""
        if failure is not None:
            for rank in range(self.comm.size):
                self.comm.isend(None, dest=rank).Free()
        failures = self.comm.allgather(failure)
        for _ in range(len(failures) - failures.count(None)):
            self.comm.recv()
        return failures
