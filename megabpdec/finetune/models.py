"""One of our runs or a Hugging Face model, as a stock `transformers` model with a task's head."""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from megabpdec.convert.provenance import read_provenance
from megabpdec.convert.stock_files import download
from megabpdec.data.tokenizer import input_names, write_tokenizer
from megabpdec.errors import UserError, first_line
from megabpdec.finetune.encoding import Encoder
from megabpdec.finetune.head import Head
from megabpdec.finetune.loop import Learner, output_layer
from megabpdec.finetune.results import read_record
from megabpdec.finetune.saving import save_model
from megabpdec.finetune.settings import DataSettings
from megabpdec.parallel.world import World

log = logging.getLogger(__name__)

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

    def has_head(self, head: type[Head]) -> bool:
        return any(name.endswith(head.stock_class) for name in self.config.architectures or [])

    def keeps_head(self, head: Head, names: Sequence[str]) -> bool:
        """Whether its own has the outputs that are wanted."""
        is_alike = list(names) == self.labels if names else head.outputs == len(self.labels)
        return self.has_head(type(head)) and is_alike

    def encoder(self, data: DataSettings, usual_len: int | None) -> Encoder:
        if data.seq_len and data.seq_len > self.positions:
            raise UserError(f"{self.name} reads at most {self.positions} tokens. Lower data.seq_len to that.")
        seq_len = data.seq_len or min(usual_len or self.trained_length, self.trained_length)
        log.info(f"data.seq_len is {seq_len:,}. {self.name} was trained at {self.trained_length:,}.")
        return Encoder(self.backend, seq_len, data.stride or seq_len // 3)

    def trained(self, head: Head, world: World) -> Learner:
        model, missing = self._load(head, self.config)
        if missing:
            raise UserError(f"{self.name} lacks the tensor {missing[0]}. Fine-tune it with `megabpdec finetune`.")
        return self._learner(model, head, world)

    def untrained(self, head: Head, names: Sequence[str], seed: int, world: World) -> Learner:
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
        return self._learner(model, head, world)

    def save(self, learner: Learner, folder: Path, seq_len: int) -> None:
        """The learner can't be used after this."""
        learner.head.finish(output_layer(learner.model))
        roles = {role: text for role, text in self.tokenizer.special_tokens_map.items() if isinstance(text, str)}
        inputs, limit = input_names(learner.reads_types), max(seq_len, self.trained_length)
        try:
            save_model(learner.model, folder)
            write_tokenizer(self.backend, folder, **roles, model_max_length=limit, model_input_names=inputs)
        except Exception as error:  # safetensors and tokenizers report a full disk with errors of their own
            raise UserError(f"Can't write the model in {folder.parent}: {error}") from None

    def _load(self, head: Head, config: Any) -> tuple[Any, list[str]]:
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

    def _learner(self, model: Any, head: Head, world: World) -> Learner:
        has_types = getattr(self.config, "type_vocab_size", 0) > 1
        reads_types = has_types and "token_type_ids" in self.tokenizer.model_input_names
        return Learner(model, head, self.tokenizer.pad_token_id, reads_types, world)


def _is_dropout(key: str, value: Any) -> bool:
    return "dropout" in key and type(value) in (int, float)


def _positions(config: Any) -> int:
    """RoBERTa and its kin number positions from after the padding id."""
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(copy.deepcopy(config), trust_remote_code=False)
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return getattr(config, "max_position_embeddings", 512) - (0 if padding is None else padding + 1)
