"""What is known of a model besides its weights. A run keeps its source's, so that an export can pass it on.

One checkpoint on disk: its record, its tensors and their checksums. docs/formats.md describes it.
"""

import fcntl
import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, StringConstraints, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save_file
from torch import Tensor

from megabpdec.config import Config
from megabpdec.config.loading import sections_from_version_1
from megabpdec.data.tokenizer import Tokenizer, load_tokenizer
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture
from megabpdec.optim.build import MOMENTS
from megabpdec.utils.files import VersionedJson, checksum, make_readable, read_json

# An export writes under these names, so they can't lead out of its folder or pass for code.
NOTICE = r"^(LICEN[CS]E|NOTICE|COPYING)[\w-]*(\.(txt|md|rst))?$"
MODULE_FILE = r"^([\w-]+/config|modules|config_sentence_transformers|sentence_[\w-]+_config)\.json$"


class Provenance(BaseModel):
    trained_length: int | None = None  # the longest input that it was trained on
    name: str | None = None  # on the Hub, or else of its folder; never a path
    base_models: list[str] = []  # on the Hub: the model itself, or else those that its card names
    license: dict[str, str | list[str]] = {}  # its card's `license`, `license_name` and `license_link`
    notices: dict[Annotated[str, StringConstraints(pattern=NOTICE)], str] = {}  # the texts of such files as LICENSE
    classifier: dict[str, str | float] = {}  # what its config.json says of a task's head
    modules: dict[Annotated[str, StringConstraints(pattern=MODULE_FILE)], Any] = {}  # sentence-transformers' files

    def length_after(self, seq_len: int) -> int:
        """The trained length, once a run has trained the model at `seq_len`."""
        return max(seq_len, self.trained_length or 0)


FORMAT = VersionedJson("checkpoint", 2, (lambda old: old | {"config": sections_from_version_1(old["config"])},))
RECORD = "checkpoint.json"
CHECKSUMS = "checksums.sha256"
TOKENIZER = "tokenizer"
TOKENIZER_FILES = [f"{TOKENIZER}/tokenizer.json", f"{TOKENIZER}/tokenizer_config.json"]
WEIGHTS = "weights"
ENOUGH_HANDOVER_STEPS = 10  # in the middle of a run; twice what `tiny` needs
CARRIED = "carried.safetensors"  # the source model's tensors that this run doesn't train


class Progress(BaseModel):
    """How far a run has come. With the config, this is all the state that there is besides tensors."""

    step: int = 0
    tokens: int = 0
    updates: int = 0  # steps that the optimizer has taken: skipped ones don't count, an earlier phase's may
    handover_steps: int = 0  # how many of the steps were trained as a stock class runs the model
    first_sample: int = 0  # of step 1; not 0 in a phase that goes on through an earlier one's data
    phase_seed: int = 0  # added to run.seed for rows and masks, in a phase that must not repeat an earlier one's
    loss_scaler: dict[str, int | float] = {}


class CheckpointMetadata(BaseModel):
    release: str = ""  # of megabpdec, which wrote it
    progress: Progress
    architecture: Architecture
    config: Config
    data: list[str]  # identifies the training data
    tokenizer: str  # its fingerprint
    valid_data: list[str] | None = None  # identifies the held-out data; version 1 didn't record it
    source: Provenance = Provenance()  # of model.init_from
    writers: dict[str, int] = {}  # for each tensor, the rank whose files hold it

    @property
    def is_handed_over(self) -> bool:
        """Whether these weights have been trained as a stock class runs them: no key hidden, and no decoder."""
        config, progress = self.config, self.progress
        enough = 1 if progress.step >= config.train.steps else ENOUGH_HANDOVER_STEPS
        return not config.needs_handover or (config.objective.handover > 0 and progress.handover_steps >= enough)


class DamageError(UserError):
    pass


def tensor_file(kind: str, rank: int) -> str:
    """`kind` is WEIGHTS or the name of one of the optimizer's moments."""
    return f"{kind}-{rank:05}.safetensors"


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise UserError(f"Can't write {path}: {error}") from None
    make_readable(path)


def _close(descriptors: dict[str, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._held: dict[str, int] = {}  # descriptors, by file
        weakref.finalize(self, _close, self._held)

    def hold(self, with_optimizer: bool) -> None:
        """Keeps it readable while its run trains on and prunes, until `release`.

        Pruning passes over a locked checkpoint. Where locks don't reach that job, open files outlive their names.
        """
        with self._missing_is_damage():
            self._held[CHECKSUMS] = os.open(self.path / CHECKSUMS, os.O_RDONLY)
            with suppress(OSError):  # the disk has no locks, or pruning has this one and the next lines will fail
                fcntl.flock(self._held[CHECKSUMS], fcntl.LOCK_SH | fcntl.LOCK_NB)
            for name in self.files(with_optimizer):
                self._held[name] = os.open(self.path / name, os.O_RDONLY)
        self.verify(TOKENIZER_FILES)
        try:
            self.tokenizer()  # now, since it is read by its path
        except UserError:
            with self._missing_is_damage():
                (self.path / RECORD).stat()
            raise

    def release(self) -> None:
        _close(self._held)

    def _file(self, name: str) -> Path:
        return Path(f"/proc/self/fd/{self._held[name]}") if name in self._held else self.path / name

    def checksums(self) -> dict[str, str]:
        """Of every file that we wrote, but for this list itself."""
        lines = self._file(CHECKSUMS).read_text(errors="replace").splitlines()
        return {name: digest for digest, _, name in (line.partition("  ") for line in lines)}

    @cached_property
    def record(self) -> CheckpointMetadata:
        self.verify([RECORD])
        try:
            return CheckpointMetadata.model_validate(FORMAT.read(self.path / RECORD))
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            raise UserError(f"Can't read {field} in {self.path / RECORD}. Upgrade megabpdec to read it.") from None

    def files(self, with_optimizer: bool) -> list[str]:
        """The files that a reader will need."""
        kinds = (WEIGHTS, *MOMENTS) if with_optimizer else (WEIGHTS,)
        ranks = sorted(set(self.record.writers.values()))
        return (
            [tensor_file(kind, rank) for kind in kinds for rank in ranks] + TOKENIZER_FILES + [CARRIED] * self._carries
        )

    @property
    def _carries(self) -> bool:
        """By either sign, so that losing one of them counts as damage."""
        return (self.path / CARRIED).exists() or CARRIED in self.checksums()

    def verify(self, files: Iterable[str]) -> None:
        with self._missing_is_damage():
            expected = self.checksums()
            for name in files:
                if checksum(self._file(name)) != expected.get(name):
                    raise DamageError(f"The checkpoint {self.path} is damaged: {name} doesn't match its checksum.")

    @contextmanager
    def _missing_is_damage(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            missing = Path(error.filename).name
            raise DamageError(f"The checkpoint {self.path} is damaged: {missing} is missing.") from None

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        # Not mapped, or each tensor would keep a map of the whole file.
        with safe_open(self._file(tensor_file(kind, self.record.writers[name])), "pt", backend="pread") as file:
            return file.get_tensor(name)

    def carried(self) -> dict[str, Tensor]:
        return load(self._file(CARRIED).read_bytes()) if self._carries else {}

    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_tokenizer(str(self.path / TOKENIZER))

    def describe(self) -> dict[str, Any]:
        record = self.record
        return {
            "checkpoint": str(self.path),
            "version": read_json(self.path / RECORD)["version"],
            "step": record.progress.step,
            "tokens": record.progress.tokens,
            "family": record.architecture.family,
            **record.model_dump(mode="json")["architecture"],
            "tokenizer_fingerprint": record.tokenizer,
        }
