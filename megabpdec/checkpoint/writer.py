"""Writing a checkpoint: every rank writes its share into a temporary folder, and one rename makes that visible."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from megabpdec.checkpoint import format as fmt
from megabpdec.checkpoint.format import CheckpointMetadata, tensor_file, write_tensors
from megabpdec.checkpoint.manager import CheckpointManager
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.utils.files import checksum, publish, sync, write_json


class WriteResult(NamedTuple):
    """What one call of `CheckpointWriter.write` has put on the disk."""

    kind: str
    rank: int
    tensor_names: list[str]
    checksums: dict[str, str]  # by file name


class CheckpointWriter:
    """Writes one checkpoint. It uses no collectives, so a background thread may call it."""

    def __init__(self, manager: CheckpointManager, metadata: CheckpointMetadata, job_id: str) -> None:
        self._manager, self._metadata = manager, metadata
        self.step = metadata.progress.step
        # Named for the job, so that a rank that outlives a dead job can't write into the next job's folder.
        self._folder = manager.folder / f".step-{self.step}.{job_id}.partial"

    def write(self, kind: str, rank: int, tensors: dict[str, Tensor]) -> WriteResult:
        """Write this rank's share of the weights, or of the optimizer state that `kind` names."""
        return WriteResult(kind, rank, list(tensors), self._write_file(tensor_file(kind, rank), tensors))

    def publish(self, results: list[WriteResult], tokenizer: Tokenizer, passthrough: dict[str, Tensor]) -> Path:
        """Add the remaining files, and give the folder its final name. One rank calls this, once all have written."""
        folder, final = self._folder, self._manager.path(self.step)
        writers: dict[str, int] = {}
        optimizer_state: dict[str, list[int]] = {}
        checksums = self._write_file(fmt.PASSTHROUGH_FILE, passthrough)
        for result in results:
            writers |= dict.fromkeys(result.tensor_names, result.rank)
            checksums |= result.checksums
            if result.kind != fmt.WEIGHTS and result.tensor_names:
                optimizer_state.setdefault(result.kind, []).append(result.rank)
        metadata = self._metadata.model_copy(update={"writers": writers, "optimizer_state": optimizer_state})
        trained_length = metadata.source.length_after(metadata.config.data.seq_len)
        tokenizer.save(folder / fmt.TOKENIZER, model_max_length=trained_length)
        write_json(folder / fmt.METADATA_FILE, fmt.FORMAT.stamp(metadata.model_dump(mode="json")))
        for path in [folder / fmt.METADATA_FILE, *(folder / fmt.TOKENIZER).iterdir()]:
            checksums[str(path.relative_to(folder))] = checksum(path)
        (folder / fmt.CHECKSUMS_FILE).write_text("".join(f"{digest}  {name}\n" for name, digest in checksums.items()))
        if final.exists():
            self._manager.set_aside(self.step, "damaged")
        publish(folder, final)
        return final

    def _write_file(self, name: str, tensors: dict[str, Tensor]) -> dict[str, str]:
        """Returns the file's checksum under its name. Without tensors there is no file."""
        if not tensors:
            return {}
        self._folder.mkdir(parents=True, exist_ok=True)
        write_tensors(tensors, self._folder / name)
        sync(self._folder / name)
        return {name: checksum(self._folder / name)}
