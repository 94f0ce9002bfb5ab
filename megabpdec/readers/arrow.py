"""The reader of Parquet and Arrow (stream, file or Feather), which is how Hugging Face `datasets` stores tables."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

from megabpdec.errors import UserError, one_line
from megabpdec.readers.records import Column, Record, SkipRecord, Table, locate_columns
from megabpdec.readers.streams import BUFFER
from megabpdec.readers.text_stream import MAX_RECORD, too_long

BATCH_ROWS = 128


class ArrowFile:
    """Reads a batch of rows at a time, from a file that can seek."""

    def __init__(self, file: IO[bytes], name: str, is_parquet: bool) -> None:
        try:
            import pyarrow.ipc
            import pyarrow.parquet
        except ImportError:
            raise UserError(f"Reading {name} needs pyarrow: pip install pyarrow.") from None
        self.file, self.name, self.is_parquet = file, name, is_parquet
        self.format_name = "Parquet" if is_parquet else "Arrow"
        self.pyarrow: Any = pyarrow
        self.share_read = 0.0  # of the file, by the end of the latest row
        self.size = file.seek(0, 2)
        file.seek(0)
        self.is_stream = not is_parquet and file.read(6) != b"ARROW1"
        file.seek(0)

    def position(self) -> int:
        return int(self.share_read * self.size)

    def table(self, columns: Sequence[Column]) -> Table:
        ipc = self.pyarrow.ipc
        with self._damage():
            if self.is_parquet:
                reader = self.pyarrow.parquet.ParquetFile(self.file, buffer_size=BUFFER, pre_buffer=False)
            else:
                open_ipc = ipc.open_stream if self.is_stream else ipc.open_file
                reader = open_ipc(self.file, options=ipc.IpcReadOptions(use_threads=False))
            schema = reader.schema_arrow if self.is_parquet else reader.schema
            names = locate_columns(schema.names, columns, self.name)
            class_names = _class_names(schema.metadata or {}, names)
        rows = self._rows(self._batches(reader, sorted(set(names.values()))), names)
        return Table(rows, schema.names, names, "row", class_names=class_names)

    def _batches(self, reader: Any, wanted: list[str]) -> Iterator[tuple[Any, float]]:
        """Each batch, and the share of the file that has been read by its end."""
        if self.is_parquet:
            rows = 0
            for batch in reader.iter_batches(batch_size=BATCH_ROWS, columns=wanted, use_threads=False):
                rows += len(batch)
                yield batch, rows / reader.metadata.num_rows
        elif self.is_stream:
            for batch in reader:
                yield batch, self.file.tell() / self.size
            if self.file.read(1):
                raise UserError(f"{self.name} goes on after its Arrow stream ends. Give each stream a file of its own.")
        else:
            for index in range(reader.num_record_batches):
                yield reader.get_batch(index), (index + 1) / reader.num_record_batches

    def _rows(self, batches: Iterable[tuple[Any, float]], names: dict[str, str]) -> Iterator[Record]:
        number, start = 0, 0.0
        with self._damage():
            for batch, end in batches:
                batch.validate(full=not self.is_parquet)  # Arrow's offsets come straight from the file
                arrays = {role: batch.column(batch.schema.names.index(name)) for role, name in names.items()}
                for index in range(len(batch)):
                    number += 1
                    self.share_read = start + (end - start) * (index + 1) / len(batch)
                    yield _row(number, arrays, index)
                start = end

    @contextmanager
    def _damage(self) -> Iterator[None]:
        try:
            yield
        except (self.pyarrow.ArrowException, OSError, ValueError, MemoryError) as error:
            problem = f"is not a whole {self.format_name} file ({one_line(error)})"
            raise UserError(f"{self.name} {problem}. Copy it again.") from None


def _row(number: int, arrays: dict[str, Any], index: int) -> Record:
    cells, size = {}, 1
    try:
        for role, array in arrays.items():
            cells[role] = cell = array[index].as_py()
            size += len(cell if isinstance(cell, str) else str(cell))
    except UnicodeDecodeError:
        return Record(number, 1, SkipRecord("invalid encoding", "the text is not valid UTF-8. Correct it"))
    return Record(number, size, too_long() if size > MAX_RECORD else cells)


def _class_names(metadata: dict[bytes, bytes], names: dict[str, str]) -> dict[str, list[str]]:
    """`datasets` stores a label as a number, and lists the labels' names in the schema."""
    features = json.loads(metadata.get(b"huggingface", b"{}")).get("info", {}).get("features") or {}
    found = {}
    for role, name in names.items():
        feature = features.get(name, {})
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)  # a list of labels
        if feature.get("_type") == "ClassLabel" and feature.get("names"):
            found[role] = feature["names"]
    return found
