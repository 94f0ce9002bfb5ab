"""Scalars for TensorBoard. PyTorch's writer has a thread of its own, which meets a full disk with a traceback."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter


class Board:
    def __init__(self, file: BinaryIO, first_step: int) -> None:
        self._records = RecordWriter(file)
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log={"status": SessionLog.START})  # hides the steps that are taken again

    def add(self, step: int, scalars: dict[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
        self._write(step=step, summary={"value": values})

    def _write(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()


@contextmanager
def open_board(folder: Path, first_step: int) -> Iterator[Board]:
    folder.mkdir(exist_ok=True)
    with (folder / f"events.out.tfevents.{time.time():017.6f}.{socket.gethostname()}.{os.getpid()}").open("wb") as file:
        yield Board(file, first_step)
