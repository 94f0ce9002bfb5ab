"""The preprocessing job: a corpus, or one shard of it, becomes a dataset."""

import hashlib
import sys
import time
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from megabpdec import __version__
from megabpdec.data.indexed import dataset_file, read_metadata
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError
from megabpdec.text.chunks import CHUNK_SIZE
from megabpdec.text.corpus import Corpus, PlacedChunk
from megabpdec.text.draft import claim_draft, load_bookmark
from megabpdec.text.encode import Encoder, Tally
from megabpdec.text.outputs import require_free
from megabpdec.text.progress import InputProgress, note
from megabpdec.text.writer import Block, DatasetWriter, describe_dataset, token_dtype

SECONDS_BETWEEN_BOOKMARKS = 2.0
CHUNKS_AHEAD = 8  # per worker. A slow disk makes the reader wait, instead of filling memory


@dataclass(frozen=True)
class Job:
    corpus: Corpus
    tokenizer: Tokenizer
    split_sentences: bool = False
    workers: int = 1

    @cached_property
    def digest(self) -> str:
        """The same for all shards of a job, and different whenever their contents or borders could be."""
        if self.corpus.has_pipe:
            return uuid.uuid4().hex
        paths = [Path(source.name) for source in self.corpus.sources]
        files = [
            (path.name, status.st_size, status.st_mtime_ns) for path in paths for status in [path.stat()]
        ]
        reading = replace(self.corpus.reading, skip_bad=False)  # a job that a bad record stopped can go on
        versions = (__version__, sys.version_info[:2])
        identity = (files, reading, self.split_sentences, self.tokenizer.fingerprint, versions)
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]

    def require_free(self, prefix: Path, overwrite: bool) -> None:
        require_free(prefix, (Path(source.name) for source in self.corpus.sources), overwrite)


def preprocess(job: Job, prefix: Path, overwrite: bool = False) -> Tally:
    job.require_free(prefix, overwrite)
    return _write(job, prefix, is_shard=False)


def preprocess_shard(
    job: Job,
    prefix: Path,
    overwrite: bool,
    show_progress: bool = True,
    poll: Callable[[], None] = lambda: None,
) -> Tally:
    """A finished shard of the same job is kept, so all tasks can be run again. `poll` may raise to stop."""
    metadata = read_metadata(prefix) if dataset_file(prefix, ".idx").exists() else {}
    if metadata.get("shard", {}).get("job") == job.digest:
        if show_progress:
            note(f"{prefix} is already finished.")
        return Tally.from_json(metadata["counts"])
    job.require_free(prefix, overwrite)
    return _write(job, prefix, is_shard=True, show_progress=show_progress, poll=poll)


def require_tokens(tally: Tally) -> None:
    if not tally.tokens:
        skipped = ", ".join(f"{count:,} {reason}" for reason, count in tally.skipped.items()) or "nothing"
        raise UserError(f"The input holds no text (skipped: {skipped}). Check it, --format and --json-key.")


def _write(
    job: Job,
    prefix: Path,
    is_shard: bool,
    show_progress: bool = True,
    poll: Callable[[], None] = lambda: None,
) -> Tally:
    with claim_draft(prefix) as folder:
        bookmark = load_bookmark(folder, job.digest)
        with (
            DatasetWriter(folder, token_dtype(job.tokenizer), bookmark.sizes) as writer,
            InputProgress("Tokenizing", job.corpus.size, show_progress) as progress,
            closing(_encode_in_order(job, job.corpus.chunks(after=bookmark.address))) as results,
        ):
            last_saved = time.monotonic()
            for placed, block, tally in results:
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
            writer.publish(prefix, metadata)
    return bookmark.tally


def _encode_in_order(
    job: Job, chunks: Iterator[PlacedChunk]
) -> Generator[tuple[PlacedChunk, Block, Tally], None, None]:
    """Workers are threads: the tokenizer releases the GIL, and they share one copy of it."""
    encoder = Encoder(job.tokenizer, job.corpus.reading, job.split_sentences)
    pending: deque[tuple[PlacedChunk, Future[tuple[Block, Tally]]]] = deque()
    room = job.workers * CHUNKS_AHEAD * CHUNK_SIZE
    pool = ThreadPoolExecutor(job.workers)
    try:
        for placed in chunks:
            pending.append((placed, pool.submit(encoder.encode, placed.chunk)))
            room -= max(placed.chunk.size, CHUNK_SIZE)
            while room <= 0:
                oldest, future = pending.popleft()
                room += max(oldest.chunk.size, CHUNK_SIZE)
                yield oldest, *future.result()
        for oldest, future in pending:
            yield oldest, *future.result()
    finally:
        pool.shutdown(cancel_futures=True)
