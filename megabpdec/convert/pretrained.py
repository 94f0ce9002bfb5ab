"""A trained model in our own terms. Every format is read into one of these, and written from one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from torch import Tensor

from megabpdec.checkpoint.format import Checkpoint
from megabpdec.checkpoint.provenance import Provenance
from megabpdec.convert.provenance import provenance_of
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture
from megabpdec.model.weights import Weights, pair_shapes, shapes
from megabpdec.parallel.optimizer import MOMENTS


class Stored(NamedTuple):
    """A tensor that is still in its file."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]


@dataclass(frozen=True)
class Pretrained:
    name: str
    architecture: Architecture
    read: Weights
    carried: dict[str, Tensor]  # what it has of `pair_shapes`, and the tensors of sentence-transformers' modules
    tokenizer: Tokenizer | None
    dropout: float
    has_head: bool = True
    most_padding: int = 0  # rows at the vocabulary's end that may stand for no token
    stock_folder: Path | None = None  # where `transformers` can load it from
    checkpoint: Checkpoint | None = None  # if it is one of ours
    moments: dict[str, Weights] = field(default_factory=dict)
    provenance: Provenance = field(default_factory=Provenance)

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        record, architecture = checkpoint.record, checkpoint.record.architecture
        trained_pair = pair_shapes(architecture) if architecture.has_pair_head else {}
        return cls(
            str(checkpoint.path),
            architecture,
            checkpoint.read,
            checkpoint.carried() | {name: checkpoint.read(name).clone() for name in trained_pair},
            checkpoint.tokenizer(),
            record.config.model.dropout,
            checkpoint=checkpoint,
            moments={moment: partial(checkpoint.read, kind=moment) for moment in MOMENTS},
            provenance=provenance_of(record),
        )

    @property
    def trained_length(self) -> int:
        """The longest input that it was trained on, or else that it accepts."""
        return min(self.provenance.trained_length or self.architecture.max_positions, self.architecture.max_positions)

    def encoder_names(self) -> list[str]:
        """Of the encoder's tensors and its head's."""
        names = shapes(self.architecture.encoder_only())
        return [name for name in names if self.has_head or not name.startswith("head.")]

    def resized(self, edits: Mapping[str, Callable[[Tensor], Tensor]], **sizes: Any) -> Self:
        """With some tensors, and their moments, edited as they are read. `sizes` are the architecture's new ones."""

        def edited(read: Weights) -> Weights:
            return lambda name: edits[name](read(name)) if name in edits else read(name)

        return replace(
            self,
            architecture=replace(self.architecture, **sizes),
            read=edited(self.read),
            moments={moment: edited(read) for moment, read in self.moments.items()},
        )


def cannot_reproduce(name: str, difference: str) -> UserError:
    return UserError(f"Can't reproduce {name} exactly: {difference}.")


def require_assumed(name: str, settings: Mapping[str, Any], assumed: Mapping[str, Any]) -> None:
    for key, value in assumed.items():
        if settings.get(key, value) != value:
            raise cannot_reproduce(name, f"it has {key}={settings[key]}, and we need {value}")
