"""One checkpoint on disk: its metadata, tensors and checksums, and how to read them. docs/formats.md describes it."""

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
from megabpdec.config.migration import (
    checkpoint_from_version_1,
    checkpoint_from_version_2,
    checkpoint_from_version_3,
    checkpoint_from_version_4,
    checkpoint_from_version_5,
)
from megabpdec.data.order import Cuts, Position
from megabpdec.data.tokenizer import Tokenizer, load_saved_tokenizer
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture
from megabpdec.model.decoders import DECODERS
from megabpdec.model.families import FAMILIES, NO_EXPORT
from megabpdec.optim.build import OPTIMIZERS
from megabpdec.utils.files import VersionedJson, checksum, make_readable, read_json

FORMAT = VersionedJson(
    "checkpoint",
    6,
    (
        checkpoint_from_version_1,
        checkpoint_from_version_2,
        checkpoint_from_version_3,
        checkpoint_from_version_4,
        checkpoint_from_version_5,
    ),
)
METADATA_FILE = "checkpoint.json"
CHECKSUMS_FILE = "checksums.sha256"
PASSTHROUGH_FILE = "carried.safetensors"  # passthrough tensors: those of the source model that this run doesn't train
TOKENIZER = "tokenizer"
TOKENIZER_FILES = [f"{TOKENIZER}/tokenizer.json", f"{TOKENIZER}/tokenizer_config.json"]
WEIGHTS = "weights"  # a kind of tensor. The other kinds are the names of the optimizer's state
ENOUGH_HANDOVER_STEPS = 10  # in the middle of a run; twice what `tiny` needs

# An export writes files under names that match these, so they can't lead out of its folder or pass for code.
NOTICE_FILE = r"^(LICEN[CS]E|NOTICE|COPYING)[\w-]*(\.(txt|md|rst))?$"
MODULE_FILE = r"^([\w-]+/config|modules|config_sentence_transformers|sentence_[\w-]+_config)\.json$"


class Provenance(BaseModel):
    """What is known of a model besides its weights. A run keeps its source model's, for an export to pass on."""

    trained_length: int | None = None  # the longest input that the model was trained on
    name: str | None = None  # on the Hugging Face Hub, or else of its folder; never a path
    base_models: list[str] = []  # on the Hub: the model itself, or else those that its model card names
    license: dict[str, str | list[str]] = {}  # its model card's `license`, `license_name` and `license_link`
    notices: dict[Annotated[str, StringConstraints(pattern=NOTICE_FILE)], str] = {}  # the text of LICENSE and so on
    hf_settings: dict[str, bool | int | float | str] = {}  # from its config.json, for those that a run doesn't decide
    modules: dict[Annotated[str, StringConstraints(pattern=MODULE_FILE)], Any] = {}  # sentence-transformers' files

    def length_after(self, seq_len: int) -> int:
        """The trained length, once a run has trained the model at `seq_len`."""
        return max(seq_len, self.trained_length or 0)


class Progress(BaseModel):
    """How far a run has come. With the config, this is all of a run's state besides tensors: there is no RNG state."""

    step: int = 0
    tokens: int = 0
    updates: int = 0  # optimizer steps: skipped ones don't count, and an earlier run's may
    handover_steps: int = 0  # steps that were trained as a Hugging Face class runs the model
    first_sample: int = 0  # of step 1; not 0 in a run that continues through an earlier run's data
    phase_seed: int = 0  # added to run.seed for samples and masks, so that a run doesn't repeat an earlier one's
    loss_scaler: dict[str, int | float] = {}
    best: list[tuple[int, float]] = []  # the steps that `checkpoint.keep_best` keeps, best first, with their metric


class PhaseRecord(BaseModel):
    """What was settled when a phase began, and what a resumed run therefore doesn't work out again."""

    name: str
    steps: int  # as planned at the time. The last phase that has begun may still be given another budget
    batch_sizes: tuple[int, int, int, int]  # as in `BatchSizes`
    architecture: Architecture
    data: list[str]
    valid_data: list[str]
    cuts: Cuts


class CheckpointMetadata(BaseModel):
    """The content of checkpoint.json."""

    release: str = ""  # the version of megabpdec that wrote the checkpoint
    progress: Progress
    architecture: Architecture
    config: Config  # of the phase that wrote it. `train.steps` is the whole run's last step
    recipe: Config  # the whole config, in the user's units
    phases: list[PhaseRecord] = []  # those that have begun. Versions 1 to 3 have none
    origin: Position = Position()  # in the data, as it was taken over from model.init_from
    position: Position | None = None  # in the data, for a run that branches off here
    data: list[str]  # fingerprints of the training data
    tokenizer: str  # its fingerprint
    valid_data: list[str] | None = None  # fingerprints of the validation data, which format version 1 lacks
    source: Provenance = Provenance()  # of model.init_from
    teacher: str | None = None  # the fingerprint of distill.teacher
    writers: dict[str, int] = {}  # for each weight, the rank whose files hold it and its optimizer state
    optimizer_state: dict[str, list[int]] | None = None  # for each state's name, the ranks that wrote a file of it

    @property
    def phase_index(self) -> int:
        return max(0, len(self.phases) - 1)

    @property
    def is_handed_over(self) -> bool:
        """Whether the weights have been trained as a Hugging Face class runs them: no hidden keys, and no decoder."""
        config, progress = self.config, self.progress
        enough = 1 if progress.step >= config.train.steps else ENOUGH_HANDOVER_STEPS
        return not config.needs_handover or (config.objective.handover > 0 and progress.handover_steps >= enough)


class DamageError(UserError):
    """A checkpoint's file is missing, or doesn't match its checksum."""


def tensor_file(kind: str, rank: int) -> str:
    """`kind` is WEIGHTS or the name of an optimizer state."""
    return f"{kind}-{rank:05}.safetensors"


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise UserError(f"Can't write {path}: {error}") from None
    make_readable(path)


class Checkpoint:
    """Reads a checkpoint's folder. Every tensor is stored in full, so any parallel layout can load it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._open_files: dict[str, int] = {}  # file descriptors, by name
        weakref.finalize(self, _close_all, self._open_files)

    @cached_property
    def metadata(self) -> CheckpointMetadata:
        self.verify([METADATA_FILE])
        try:
            metadata = CheckpointMetadata.model_validate(FORMAT.read(self.path / METADATA_FILE))
        except ValidationError as error:
            raise self._needs_upgrade(".".join(map(str, error.errors()[0]["loc"]))) from None
        for field, name, known in (
            ("architecture.export_as", metadata.architecture.export_as, (*FAMILIES, NO_EXPORT)),
            ("architecture.decoder_kind", metadata.architecture.decoder_kind, DECODERS),
            ("config.optimizer.name", metadata.config.optimizer.name, OPTIMIZERS),
        ):
            if name not in known:
                raise self._needs_upgrade(field)
        return metadata

    @property
    def optimizer_state(self) -> dict[str, list[int]]:
        """As in the metadata. A checkpoint that doesn't record it has Adam's moments from every writer."""
        recorded = self.metadata.optimizer_state
        return dict.fromkeys(("exp_avg", "exp_avg_sq"), self._writer_ranks()) if recorded is None else recorded

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_saved_tokenizer(self.path / TOKENIZER, self.metadata.config.data.has_pairs)

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        """A weight, or with another `kind`, that optimizer state of the weight."""
        # Not memory-mapped, or each tensor would keep a map of the whole file.
        with safe_open(self._file(tensor_file(kind, self.metadata.writers[name])), "pt", backend="pread") as file:
            return file.get_tensor(name)

    def passthrough(self) -> dict[str, Tensor]:
        """The source model's tensors that the run doesn't train, and only passes on to an export."""
        return load(self._file(PASSTHROUGH_FILE).read_bytes()) if self._has_passthrough() else {}

    def describe(self) -> dict[str, Any]:
        """What `megabpdec inspect` shows."""
        metadata, architecture = self.metadata, self.metadata.architecture
        stored = metadata.model_dump(mode="json")["architecture"]
        if generator := stored.pop("generator"):  # the decoder is then the generator's
            stored |= {name: generator[name] for name in ("decoder_layers", "decoder_kind")}
            stored |= {f"generator_{name}": generator[name] for name in ("layers", "hidden", "heads", "mlp")}
        return {
            "checkpoint": str(self.path),
            "version": read_json(self.path / METADATA_FILE)["version"],
            "step": metadata.progress.step,
            "tokens": metadata.progress.tokens,
            **({"phase": metadata.phases[-1].name} if metadata.recipe.phases else {}),
            **({"best_steps": [step for step, _ in metadata.progress.best]} if metadata.progress.best else {}),
            **{name: getattr(architecture, name) for name in ("family", "layers", "hidden", "heads", "mlp")},
            **stored,
            "kv_heads": architecture.num_kv_heads,
            "layer_types": list(architecture.layer_types) if architecture.window else ["global"],
            "tokenizer_fingerprint": metadata.tokenizer,
        }

    def checksums(self) -> dict[str, str]:
        """By file name, for every file that the run wrote except the list of checksums itself."""
        lines = self._file(CHECKSUMS_FILE).read_text(errors="replace").splitlines()
        return {name: digest for digest, _, name in (line.partition("  ") for line in lines)}

    def files(self, with_optimizer: bool) -> list[str]:
        """The files that a reader will need, besides the metadata."""
        ranks_by_kind = {WEIGHTS: self._writer_ranks()} | (self.optimizer_state if with_optimizer else {})
        files = [tensor_file(kind, rank) for kind, ranks in ranks_by_kind.items() for rank in ranks] + TOKENIZER_FILES
        with self._missing_is_damage():
            return [*files, PASSTHROUGH_FILE] if self._has_passthrough() else files

    def verify(self, files: Iterable[str]) -> None:
        with self._missing_is_damage():
            expected = self.checksums()
            for name in files:
                if checksum(self._file(name)) != expected.get(name):
                    raise DamageError(f"The checkpoint {self.path} is damaged: {name} doesn't match its checksum.")

    def hold(self, with_optimizer: bool) -> None:
        """Keep the checkpoint readable until `release`, though its run may train on and prune it.

        Pruning skips a locked checkpoint. Where the lock doesn't reach that job, open files outlive their removal.
        """
        with self._missing_is_damage():
            self._open_files[CHECKSUMS_FILE] = os.open(self.path / CHECKSUMS_FILE, os.O_RDONLY)
            with suppress(OSError):  # the disk has no locks, or pruning has this one and the next lines will fail
                fcntl.flock(self._open_files[CHECKSUMS_FILE], fcntl.LOCK_SH | fcntl.LOCK_NB)
            for name in self.files(with_optimizer):
                self._open_files[name] = os.open(self.path / name, os.O_RDONLY)
        self.verify(TOKENIZER_FILES)
        try:
            _ = self.tokenizer  # loaded now, since a tokenizer is read by its path
        except UserError:
            with self._missing_is_damage():  # if it was pruned meanwhile, say that instead
                (self.path / METADATA_FILE).stat()
            raise

    def release(self) -> None:
        _close_all(self._open_files)

    def _file(self, name: str) -> Path:
        return Path(f"/proc/self/fd/{self._open_files[name]}") if name in self._open_files else self.path / name

    def _writer_ranks(self) -> list[int]:
        return sorted(set(self.metadata.writers.values()))

    def _needs_upgrade(self, field: str) -> UserError:
        return UserError(f"Can't read {field} in {self.path / METADATA_FILE}. Upgrade megabpdec to read it.")

    def _has_passthrough(self) -> bool:
        """True if either the file or its checksum is there, so that losing one of the two counts as damage."""
        return (self.path / PASSTHROUGH_FILE).exists() or PASSTHROUGH_FILE in self.checksums()

    @contextmanager
    def _missing_is_damage(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            missing = Path(error.filename).name
            raise DamageError(f"The checkpoint {self.path} is damaged: {missing} is missing.") from None


def _close_all(descriptors: dict[str, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])
