"""Writing a checkpoint: every rank writes its share, and one rename makes it visible."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from megabpdec.checkpoint.format import (
    CARRIED,
    CHECKSUMS,
    FORMAT,
    RECORD,
    TOKENIZER,
    CheckpointMetadata,
    tensor_file,
    write_tensors,
)
from megabpdec.checkpoint.manager import CheckpointManager
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.utils.files import checksum, publish, sync, write_json


class Receipt(NamedTuple):
    writers: dict[str, int]  # by tensor
    checksums: dict[str, str]  # by file


class CheckpointWriter:
    """A checkpoint on its way to the disk. Nothing here talks to other ranks, so any thread may do it."""

    def __init__(self, history: CheckpointManager, record: CheckpointMetadata, job: str) -> None:
        self._history, self._record = history, record
        self.step = record.progress.step
        # Named for the job, so that a dead job's last rank can't write into its successor's draft.
        self._folder = history.folder / f".step-{self.step}.{job}.partial"

    def write(self, kind: str, rank: int, tensors: dict[str, Tensor]) -> Receipt:
        return Receipt(dict.fromkeys(tensors, rank), self._write(tensor_file(kind, rank), tensors))

    def publish(self, receipts: list[Receipt], tokenizer: Tokenizer, carried: dict[str, Tensor]) -> Path:
        """On one rank, once all have written."""
        folder, final = self._folder, self._history.path(self.step)
        writers: dict[str, int] = {}
        checksums = self._write(CARRIED, carried)
        for receipt in receipts:
            writers |= receipt.writers
            checksums |= receipt.checksums
        record = self._record.model_copy(update={"writers": writers})
        tokenizer.save(folder / TOKENIZER, model_max_length=record.source.length_after(record.config.data.seq_len))
        write_json(folder / RECORD, FORMAT.stamp(record.model_dump(mode="json")))
        for path in [folder / RECORD, *(folder / TOKENIZER).iterdir()]:
            checksums[str(path.relative_to(folder))] = checksum(path)
        (folder / CHECKSUMS).write_text("".join(f"{digest}  {name}\n" for name, digest in checksums.items()))
        if final.exists():
            self._history.set_aside(self.step, "damaged")
        publish(folder, final)
        return final

    def _write(self, name: str, tensors: dict[str, Tensor]) -> dict[str, str]:
        if not tensors:
            return {}
        self._folder.mkdir(parents=True, exist_ok=True)
        write_tensors(tensors, self._folder / name)
        sync(self._folder / name)
        return {name: checksum(self._folder / name)}
