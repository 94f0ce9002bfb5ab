"""What a job starts from. A run moves on and prunes its checkpoints, so one of them is exported, once.

A fine-tuned model's weights and config, which read the same in `transformers` 4.57 and 5, and hold no path.

One of our runs or a Hugging Face model, as a stock `transformers` model with a task's head.
"""

import copy
import hashlib
import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from megabpdec.checkpoint.format import CHECKSUMS
from megabpdec.checkpoint.manager import CheckpointManager, is_ours, open_checkpoint
from megabpdec.convert.hf.files import download
from megabpdec.convert.hf.model import write_hf
from megabpdec.convert.pretrained import Card, read_provenance, write_card
from megabpdec.convert.sources import open_model
from megabpdec.data.tokenizer import input_names, write_tokenizer
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError, first_line
from megabpdec.finetune.encoding import Encoder
from megabpdec.finetune.results import read_record
from megabpdec.finetune.settings import DataSettings
from megabpdec.finetune.tasks.base import TaskHead
from megabpdec.finetune.trainer import FinetuneTrainer, output_layer
from megabpdec.utils.files import checksum, make_readable, read_json, write_json

log = logging.getLogger(__name__)


MODEL_FILES = ("config.json", "tokenizer*.json", "model*.safetensors", "pytorch_model*.bin")


@dataclass(frozen=True)
class Start:
    name: str  # as the user gave it
    folder: str  # or Hugging Face name, for `transformers`
    checkpoint: Path | None = None  # these three if it is ours
    step: int | None = None
    checkpoint_checksum: str | None = None

    @cached_property
    def identity(self) -> dict[str, Any]:
        """For the record, which is published with the model."""
        return {"model": self._public_name(), "step": self.step, "model_checksum": self._checksum()}

    def _public_name(self) -> str:
        if not Path(self.name).exists():
            return self.name
        path = Path(self.name).resolve()
        run = path.parent.parent
        return (run if self.step is not None and CheckpointManager(run).path(self.step) == path else path).name

    def _checksum(self) -> str:
        if self.checkpoint_checksum:
            return self.checkpoint_checksum
        files = sorted(path for pattern in MODEL_FILES for path in Path(self.folder).glob(pattern))
        return hashlib.sha256(" ".join([*map(checksum, files)] or [self.name]).encode()).hexdigest()


def checkpoint_checksum(checkpoint: Path) -> str:
    return checksum(checkpoint / CHECKSUMS)


def is_stock(model: str) -> bool:
    path = Path(model)
    if not path.exists() and model.startswith(("/", ".", "~")):
        raise UserError(f"{model} doesn't exist. Give --model a run, a model's folder or a Hugging Face name.")
    return not path.exists() or (path / "config.json").is_file()


@contextmanager
def open_start(model: str, dist_ctx: DistContext) -> Iterator[Start]:
    with tempfile.TemporaryDirectory(prefix="megabpdec-") as scratch:
        with dist_ctx.sync_errors():
            start = Start(model, model) if is_stock(model) else _exported(model, Path(scratch, "model"), dist_ctx)
        yield start


def _exported(model: str, folder: Path, dist_ctx: DistContext) -> Start:
    """Once this returns, the checkpoint is no longer held, and its run may prune it."""
    start = Start(model, str(folder))
    if is_ours(Path(model)):
        checkpoint = open_checkpoint(Path(model), None, dist_ctx)  # the ranks agree on which
        path, step = checkpoint.path.resolve(), checkpoint.record.progress.step
        start = replace(start, checkpoint=path, step=step, checkpoint_checksum=checkpoint_checksum(path))
    source = open_model(str(start.checkpoint or model))
    write_hf(source, folder, torch.float32)
    write_card(folder, Card({}, ""), source.provenance)
    return start


NOT_OURS = ("_name_or_path", "auto_map", "custom_pipelines")  # where the source was, and code that isn't copied


def save_model(model: Any, folder: Path) -> None:
    model.save_pretrained(folder)
    for path in folder.glob("*.safetensors"):
        make_readable(path)
    config = _without_paths(read_json(folder / "config.json"))
    config = {key: value for key, value in config.items() if key not in NOT_OURS}
    write_json(folder / "config.json", config | _for_transformers4(config))


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Scripts that made the source may have left theirs in it, under any key. A label is no path."""

    def has_path(value: Any) -> bool:
        if isinstance(value, list | dict):
            return any(map(has_path, value.values() if isinstance(value, dict) else value))
        return isinstance(value, str) and value.startswith(("/", "~/"))

    return {key: value for key, value in settings.items() if key == "id2label" or not has_path(value)}


def _for_transformers4(config: dict[str, Any]) -> dict[str, Any]:
    """It ignores `rope_parameters` and ModernBERT's `layer_types`, and would run with its defaults for them."""
    if not (rotary := config.get("rope_parameters")):
        return {}
    if config["model_type"] != "modernbert":
        return {"rope_theta": rotary["rope_theta"], **_scaling(rotary)} if "rope_theta" in rotary else {}
    is_global = [kind == "full_attention" for kind in config["layer_types"]]
    layers, full, sliding = range(len(is_global)), rotary["full_attention"], rotary["sliding_attention"]
    period = next((n + 1 for n in layers if is_global == [layer % (n + 1) == 0 for layer in layers]), None)
    is_scaled_alike = all(is_global) or _scaling(full) == _scaling(sliding)
    return {
        # Where version 4 can't build this model, null makes it fail rather than build another.
        "global_attn_every_n_layers": period if is_scaled_alike else None,
        "global_rope_theta": full["rope_theta"],
        "local_rope_theta": sliding["rope_theta"],
        **(_scaling(full) if is_scaled_alike else {}),
    }


def _scaling(rotary: dict[str, Any]) -> dict[str, Any]:
    scaling = {key: value for key, value in rotary.items() if key != "rope_theta"}
    return {} if rotary.get("rope_type", "default") == "default" else {"rope_scaling": scaling}


# A config.json may ask for other outputs, or name a kernel that `transformers` would download and run.
PINNED = {
    "_attn_implementation": None,
    "_experts_implementation": None,
    "return_dict": True,
    "output_attentions": False,
}


class Backbone:
    def __init__(self, name: str, folder: str) -> None:
        transformers.logging.set_verbosity_error()  # what its reports would say is checked here
        transformers.logging.disable_progress_bar()
        self.name, self.folder = name, folder
        with self._loading():
            self.config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            self.config.update(PINNED)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.positions = _positions(self.config)
        self.provenance = read_provenance(Path(folder) if Path(folder).is_dir() else download(folder), self.positions)
        record = read_record(Path(folder)) or {}
        lengths = (self.provenance.trained_length, record.get("most_trained"), self.positions)
        self.trained_length: int = min(filter(None, lengths))
        self.tuned_length: int = record.get("seq_len", self.trained_length)
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):  # what it builds when the files are missing
            raise UserError(f"{name} holds no tokenizer. Save the model's own into that folder.")
        if self.tokenizer.pad_token_id is None or not self.tokenizer.is_fast:
            raise UserError(f"{name} has no fast tokenizer with a padding token. Choose a BERT-like encoder.")
        if len(self.tokenizer) > self.config.vocab_size:
            sizes = f"{len(self.tokenizer):,} entries, and its embeddings {self.config.vocab_size:,}"
            raise UserError(f"The tokenizer in {name} has {sizes}. Save the model's own into that folder.")
        self.backend = tokenizers.Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        self.backend.no_truncation()
        self.backend.no_padding()

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the libraries' errors share no base
            raise UserError(
                f"Can't load {self.name}: give --model a run, or an encoder's folder or Hugging Face name. "
                f"({first_line(error)})"
            ) from None

    @property
    def labels(self) -> list[str]:
        return [self.config.id2label[index] for index in range(self.config.num_labels)]

    def has_head(self, head: type[TaskHead]) -> bool:
        return any(name.endswith(head.stock_class) for name in self.config.architectures or [])

    def keeps_head(self, head: TaskHead, names: Sequence[str]) -> bool:
        """Whether its own has the outputs that are wanted."""
        is_alike = list(names) == self.labels if names else head.outputs == len(self.labels)
        return self.has_head(type(head)) and is_alike

    def encoder(self, data: DataSettings, usual_len: int | None) -> Encoder:
        if data.seq_len and data.seq_len > self.positions:
            raise UserError(f"{self.name} reads at most {self.positions} tokens. Lower data.seq_len to that.")
        seq_len = data.seq_len or min(usual_len or self.trained_length, self.trained_length)
        log.info(f"data.seq_len is {seq_len:,}. {self.name} was trained at {self.trained_length:,}.")
        return Encoder(self.backend, seq_len, data.stride or seq_len // 3)

    def trained(self, head: TaskHead, dist_ctx: DistContext) -> FinetuneTrainer:
        model, missing = self._load(head, self.config)
        if missing:
            raise UserError(f"{self.name} lacks the tensor {missing[0]}. Fine-tune it with `megabpdec finetune`.")
        return self._learner(model, head, dist_ctx)

    def untrained(self, head: TaskHead, names: Sequence[str], seed: int, dist_ctx: DistContext) -> FinetuneTrainer:
        """`names` are those of the new head's outputs. A head that has the same ones already is kept."""
        config = copy.deepcopy(self.config)
        if names:
            config.id2label = dict(enumerate(names))
            config.label2id = {name: index for index, name in enumerate(names)}
        else:
            config.num_labels = head.outputs
        config.problem_type = head.problem_type
        if (dropout := head.settings.model.dropout) is not None:
            config.update({key: dropout for key, value in config.to_dict().items() if _is_dropout(key, value)})

        torch.manual_seed(seed)
        model, missing = self._load(head, config)
        if lost := [key for key in missing if key.startswith(f"{model.base_model_prefix}.") and "pooler" not in key]:
            raise UserError(f"{self.name} lacks the tensor {lost[0]}, or has it in another shape. Copy it again.")
        if not self.keeps_head(head, names):
            last = output_layer(model)
            torch.nn.init.normal_(last.weight, std=getattr(config, "initializer_range", 0.02))
            if last.bias is not None:
                torch.nn.init.zeros_(last.bias)
        return self._learner(model, head, dist_ctx)

    def save(self, learner: FinetuneTrainer, folder: Path, seq_len: int) -> None:
        """The learner can't be used after this."""
        learner.head.finish(output_layer(learner.model))
        roles = {role: text for role, text in self.tokenizer.special_tokens_map.items() if isinstance(text, str)}
        inputs, limit = input_names(learner.reads_types), max(seq_len, self.trained_length)
        try:
            save_model(learner.model, folder)
            write_tokenizer(self.backend, folder, **roles, model_max_length=limit, model_input_names=inputs)
        except Exception as error:  # safetensors and tokenizers report a full disk with errors of their own
            raise UserError(f"Can't write the model in {folder.parent}: {error}") from None

    def _load(self, head: TaskHead, config: Any) -> tuple[Any, list[str]]:
        """The model, and the tensors that its files didn't fill."""
        with self._loading():
            model, report = getattr(transformers, f"AutoModel{head.stock_class}").from_pretrained(
                self.folder,
                config=config,
                dtype=torch.float32,
                trust_remote_code=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        if any("distance_embedding" in key for key in report["unexpected_keys"]):
            raise UserError(f"{self.name} has relative positions, which transformers 5 drops. Choose another encoder.")
        return model, sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])])

    def _learner(self, model: Any, head: TaskHead, dist_ctx: DistContext) -> FinetuneTrainer:
        has_types = getattr(self.config, "type_vocab_size", 0) > 1
        reads_types = has_types and "token_type_ids" in self.tokenizer.model_input_names
        return FinetuneTrainer(model, head, self.tokenizer.pad_token_id, reads_types, dist_ctx)


def _is_dropout(key: str, value: Any) -> bool:
    return "dropout" in key and type(value) in (int, float)


def _positions(config: Any) -> int:
    """RoBERTa and its kin number positions from after the padding id."""
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(copy.deepcopy(config), trust_remote_code=False)
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return getattr(config, "max_position_embeddings", 512) - (0 if padding is None else padding + 1)
