"""Encoding chunks in several processes, with results in the order of the input."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.process import BaseProcess
from typing import Self

from megabpdec.errors import UserError
from megabpdec.text.chunks import CHUNK_SIZE, Chunk
from megabpdec.text.corpus import PlacedChunk
from megabpdec.text.encode import Encoder, Tally
from megabpdec.text.writer import Block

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
