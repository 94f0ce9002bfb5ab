"""Loads the model that `--model` names as a `transformers` model with a task's head, and saves the fine-tuned one."""

import copy
import hashlib
import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal

import tokenizers
import torch
import transformers

from megabpdec.checkpoint.manager import CheckpointManager, is_run_or_checkpoint, open_checkpoint
from megabpdec.config.fields import MAX_LENGTH
from megabpdec.convert.adapt import tokenizer_with_rows, with_new_rows
from megabpdec.convert.hf.checks import (
    build_config,
    missing_tensor,
    model_class_for,
    require_layers_used,
    wrong_shape,
)
from megabpdec.convert.hf.model import write_generative, write_hf
from megabpdec.convert.hf.reading import read_tokenizer
from megabpdec.convert.hf.weights import Tensors, choose_weights, list_model_tensors
from megabpdec.convert.megatron.files import is_megatron
from megabpdec.convert.pretrained import ModelCard, read_provenance, write_card
from megabpdec.convert.sources import open_model
from megabpdec.data.added_tokens import former_pieces
from megabpdec.data.hf_folder import USUAL_FILES, open_hf_folder
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.data.tokenizer_folders import CONFIG_FILE, read_optional
from megabpdec.data.tokenizer_saving import input_names
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError, first_line
from megabpdec.finetune import frozen, t5
from megabpdec.finetune.encoding import InputBuilder
from megabpdec.finetune.results import METADATA_FILE, checkpoint_checksum, read_finetune_json
from megabpdec.finetune.saved_model import save_model
from megabpdec.finetune.settings import DataSettings
from megabpdec.finetune.tasks.base import TaskHead
from megabpdec.finetune.tasks.classification import SequenceHead
from megabpdec.finetune.trainer import FinetuneTrainer, output_layer
from megabpdec.utils.files import checksum
from megabpdec.utils.logging import list_some

log = logging.getLogger(__name__)

MODEL_FILES = ("config.json", "tokenizer*.json", "model*.safetensors", "pytorch_model*.bin")
# A config.json may ask for other outputs, or name a kernel that `transformers` would download and run.
FORCED_CONFIG = {
    "_attn_implementation": None,
    "_experts_implementation": None,
    "return_dict": True,
    "output_attentions": False,
}
SPAN_LABELS = ["answer_start", "answer_end"]  # of a token classifier that answers questions
FROZEN_NOTE = (
    f"\n\nThis is not a `transformers` model. `{frozen.WEIGHTS_FILE}` holds the base model's encoder, unchanged, with "
    "a learnt mix of its layers and an output layer. Use it with `megabpdec evaluate`."
)


@dataclass(frozen=True)
class BaseModelFiles:
    """Where the model to fine-tune is, in the Hugging Face format."""

    name: str  # as the user gave it
    hf_path: str  # a folder or a Hugging Face name
    checkpoint: Path | None = None  # these three are set if the model was exported from a pretraining checkpoint
    step: int | None = None
    checkpoint_checksum: str | None = None

    @property
    def public_name(self) -> str:
        """The name without its path: that of the Hugging Face model, the run or the folder."""
        if not Path(self.name).exists():
            return self.name
        path = Path(self.name).resolve()
        run = path.parent.parent
        is_in_a_run = self.step is not None and CheckpointManager(run).path(self.step) == path
        return run.name if is_in_a_run else path.name

    @cached_property
    def checksum(self) -> str:
        if self.checkpoint_checksum:
            return self.checkpoint_checksum
        if not Path(self.hf_path).exists():
            return hashlib.sha256(self.name.encode()).hexdigest()
        folder = open_hf_folder(self.hf_path)
        files = sorted(folder.find(*MODEL_FILES))
        if folder.named_file or not folder.find(*USUAL_FILES):
            files.append(choose_weights(folder))
        return hashlib.sha256(" ".join(map(checksum, files)).encode()).hexdigest()


def is_hf_model(model: str) -> bool:
    path = Path(model)
    return (path / "config.json").is_file() or not (is_run_or_checkpoint(path) or is_megatron(path))


@contextmanager
def open_base_model(model: str, dist_ctx: DistContext, scratch: Path | None = None) -> Iterator[BaseModelFiles]:
    """Exports a checkpoint once, to a temporary folder in `scratch`, since its run may train on and prune it."""
    with tempfile.TemporaryDirectory(prefix="megabpdec-", dir=scratch) as temporary:
        folder = Path(temporary, "model")
        with dist_ctx.sync_errors():
            base = BaseModelFiles(model, model) if is_hf_model(model) else _export(model, folder, dist_ctx)
        yield base


def _export(model: str, folder: Path, dist_ctx: DistContext) -> BaseModelFiles:
    """The checkpoint is locked against pruning only until this returns."""
    base = BaseModelFiles(model, str(folder))
    if is_run_or_checkpoint(Path(model)):
        checkpoint = open_checkpoint(Path(model), None, dist_ctx)  # all ranks get the same one
        path, step = checkpoint.path.resolve(), checkpoint.metadata.progress.step
        base = replace(base, checkpoint=path, step=step, checkpoint_checksum=checkpoint_checksum(path))
    source = open_model(str(base.checkpoint or model))
    if t5.is_whole(source.architecture):
        write_generative(source, folder, "Seq2SeqLM", torch.float32)
    else:
        write_hf(source, folder, torch.float32)
    write_card(folder, ModelCard({}, ""), source.provenance)
    return base


class Backbone:
    """A Hugging Face encoder's config and tokenizer. Each `load_…` method reads its weights afresh."""

    def __init__(self, name: str, hf_path: str) -> None:
        transformers.logging.set_verbosity_error()  # this class checks what its loading reports would warn of
        transformers.logging.disable_progress_bar()
        self.name, self.folder = name, open_hf_folder(hf_path)
        self._log_once = cache(log.log)  # each trial loads the model again
        self.folder.require_no_adapter()
        self.config = build_config(self.folder.config, name)
        self.config.update(FORCED_CONFIG)
        self._encoder_class = t5.ENCODER_CLASS if t5.is_t5(self.config) else ""
        self._frozen_encoder: frozen.FrozenEncoder | None = None  # one for all the trials of a task
        auto_class = getattr(transformers, "AutoModel" + ("" if t5.has_decoder(self.config) else self._encoder_class))
        with self._explaining_errors(), torch.device("meta"):
            encoder = auto_class.from_config(copy.deepcopy(self.config), trust_remote_code=False)
        self._encoder_names, self._base_prefix = set(encoder.state_dict()), encoder.base_model_prefix
        self._check_config(encoder)
        self.num_parameters = sum(weight.numel() for weight in encoder.parameters())
        self.max_positions = _max_positions(encoder)
        self.provenance = read_provenance(self.folder, self.folder.config, self.max_positions)
        if self.provenance.trained_length == MAX_LENGTH:  # nothing limits the length, and no file states one
            self.provenance = self.provenance.model_copy(update={"trained_length": _configured_length(self.config)})
        self.folder.fetch(self.folder.find(METADATA_FILE))
        self.metadata = read_finetune_json(self.folder.path) or {}  # of the job that fine-tuned the model, if any
        lengths = (self.provenance.trained_length, self.metadata.get("most_trained"), self.max_positions)
        self.trained_length: int = min(filter(None, lengths))
        self.finetuned_length: int = self.metadata.get("seq_len", self.trained_length)
        self.tokenizer = self._load_tokenizer()
        # In a copy, a special token that is written in a text gives its id, as it does in `transformers`.
        self.backend = tokenizers.Tokenizer.from_str(self.tokenizer.backend.to_str())
        self._check_framing()
        rows = self.config.vocab_size
        self._pieces_of_new_tokens: list[list[int]] = []  # of those that were added without resizing the embeddings
        if self.tokenizer.vocab_size > rows:
            self._pieces_of_new_tokens = former_pieces(self.tokenizer, tokenizer_with_rows(name, self.tokenizer, rows))

    def _load_tokenizer(self) -> Tokenizer:
        tokenizer = read_tokenizer(self.folder)
        if not tokenizer:
            raise UserError(f"{self.name} holds no tokenizer. Save the model's tokenizer into that folder.")
        if "pad_token" not in tokenizer.roles:
            raise UserError(f"The tokenizer of {self.name} has no padding token. Choose a BERT-like encoder.")
        for assumption in tokenizer.assumptions:
            log.warning("%s", assumption)
        return tokenizer

    def _check_config(self, encoder: Any) -> None:
        if encoder.main_input_name != "input_ids" or not hasattr(self.config, "vocab_size"):
            raise UserError(
                f"{self.name} is a {self.config.model_type} model, not a text encoder. Choose one like BERT."
            )
        positions = str(self.folder.config.get("position_embedding_type"))
        if positions.startswith("relative_key") and not any("distance_embedding" in key for key in self._encoder_names):
            raise UserError(f"{self.name} has relative positions, which transformers 5 drops. Choose another encoder.")
        if self.folder.config.get("auto_map"):
            log.warning(
                f"The custom code of {self.name} is never run. It is read as a standard {self.config.model_type} model."
            )

    def _check_framing(self) -> None:
        """T5 and some masked LMs, such as EuroBERT, mark only the end of a text. Others that do aren't encoders."""
        single, pair = (self.backend.encode("a", second).special_tokens_mask for second in (None, "a"))
        marks_start = single[:1] == pair[:1] == [1]
        marks_only_end = single[:1] == [0] and single[-1:] == [1]
        if t5.is_t5(self.config):
            if single[-1:] != [1]:
                raise UserError(f"The tokenizer of {self.name} doesn't end a text with </s>. Save T5's own beside it.")
        elif not (marks_start or (marks_only_end and type(self.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING)):
            raise UserError("The model's tokenizer doesn't start a text with [CLS] or <s>. Choose a BERT-like encoder.")

    @cached_property
    def _tensors(self) -> Tensors:
        """The weights are downloaded here, after everything else about the model has been accepted."""
        return list_model_tensors(self.folder, self._base_prefix, self._encoder_names)

    @property
    def output_names(self) -> list[str]:
        return [self.config.id2label[index] for index in range(self.config.num_labels)]

    @property
    def is_frozen(self) -> bool:
        """Whether it is the output of `finetune` with model.frozen."""
        return any(name.startswith(frozen.CLASS_PREFIX) for name in self.config.architectures or [])

    def _hf_class(self, head: type[TaskHead]) -> str:
        """EuroBERT and T5's encoder have no class for question answering. A token classifier computes the same."""
        has_qa_class = type(self.config) in transformers.MODEL_FOR_QUESTION_ANSWERING_MAPPING
        has_qa_class &= t5.has_decoder(self.config) or not t5.is_t5(self.config)
        needs_stand_in = head.hf_class == "ForQuestionAnswering" and not has_qa_class
        return "ForTokenClassification" if needs_stand_in else head.hf_class

    def has_head(self, head: type[TaskHead]) -> bool:
        hf_class = head.hf_class if self.is_frozen else self._hf_class(head)
        if hf_class != head.hf_class and self.output_names != SPAN_LABELS:
            return False
        return any(name.endswith(hf_class) for name in self.config.architectures or [])

    def can_reuse_head(self, head: TaskHead, output_names: Sequence[str]) -> bool:
        """Whether the model was already fine-tuned with this kind of head and these outputs."""
        if self.is_frozen or head.settings.model.frozen or not self.has_head(type(head)):
            return False
        return list(output_names) == self.output_names if output_names else head.num_outputs == len(self.output_names)

    def require_positions(self, seq_len: int | None) -> None:
        if seq_len and seq_len > self.max_positions:
            raise UserError(f"{self.name} reads at most {self.max_positions} tokens. Lower data.seq_len to that.")

    def input_builder(self, data: DataSettings, default_len: int | None) -> InputBuilder:
        self.require_positions(data.seq_len)
        seq_len = data.seq_len or min(default_len or self.trained_length, self.trained_length)
        if seq_len > self.trained_length:
            log.warning(
                f"data.seq_len is {seq_len:,}, but {self.name} was trained on at most {self.trained_length:,} tokens. "
                "A longer text uses positions that it hasn't learnt, and may score worse."
            )
        else:
            log.info(f"data.seq_len is {seq_len:,}. {self.name} was trained at {self.trained_length:,}.")
        return InputBuilder(self.backend, seq_len, data.stride or seq_len // 3)

    def load_for_evaluation(self, head: TaskHead, dist_ctx: DistContext) -> FinetuneTrainer:
        if self._pieces_of_new_tokens:
            raise UserError(
                f"{self.name} has a vocabulary of {self.config.vocab_size:,}, but its tokenizer has "
                f"{self.tokenizer.vocab_size:,}. Save the tokenizer that it was fine-tuned with into that folder."
            )
        if self.is_frozen:
            return self._load_frozen(head, dist_ctx)
        model = self._load(self._hf_class(type(head)), self.config, "required")
        return self._trainer(model, head, dist_ctx, is_new_head=False)

    def _load_frozen(self, head: TaskHead, dist_ctx: DistContext) -> FinetuneTrainer:
        encoder = self._frozen(head)
        mix = frozen.LayerMix(encoder, encoder.model.config, None)
        for key, weight in mix.state_dict(prefix=frozen.TENSOR_PREFIX).items():
            if key not in self._tensors:
                raise missing_tensor(self.folder, key, self._tensors)
            if self._tensors[key].shape != weight.shape:
                raise wrong_shape(self.folder, key, self._tensors[key].shape, weight.shape)
            weight.copy_(self._tensors[key].read())
        return frozen.FrozenTrainer(encoder, mix, head, self._pad_id, self._uses_token_types(False), dist_ctx)

    def _frozen(self, head: TaskHead) -> frozen.FrozenEncoder:
        pools = isinstance(head, SequenceHead)
        if not self._frozen_encoder or self._frozen_encoder.pools != pools:
            torch.manual_seed(0)  # for a pooler that the files lack, so that every job saves the same
            self._frozen_encoder = frozen.FrozenEncoder(self.load_encoder(), pools)
        return self._frozen_encoder

    def load_encoder(self, dropout: float | None = None) -> Any:
        """The encoder without any head."""
        return self._with_new_tokens(self._load(self._encoder_class, self._config_with(dropout), "new"))

    def _config_with(self, dropout: float | None) -> Any:
        config = copy.deepcopy(self.config)
        if dropout is not None:
            rates = [key for key, value in config.to_dict().items() if "dropout" in key and type(value) in (int, float)]
            config.update(dict.fromkeys(rates, dropout))
        return config

    def _with_new_tokens(self, model: Any) -> Any:
        if self._pieces_of_new_tokens:
            table = model.get_input_embeddings().weight.detach()
            table = with_new_rows(table, self._pieces_of_new_tokens, first=len(table))
            model.resize_token_embeddings(len(table), mean_resizing=False).weight.data.copy_(table)
        return model

    def load_for_training(
        self, head: TaskHead, output_names: Sequence[str], seed: int, dist_ctx: DistContext
    ) -> FinetuneTrainer:
        """The output layer is initialised from `seed`, unless the model's own can be reused."""
        if head.settings.model.frozen:
            encoder = self._frozen(head)
            config = _with_outputs(copy.deepcopy(encoder.model.config), head, output_names)
            torch.manual_seed(seed)
            mix = frozen.LayerMix(encoder, config, head.settings.model.dropout)
            return frozen.FrozenTrainer(encoder, mix, head, self._pad_id, self._uses_token_types(True), dist_ctx)

        config, hf_class = self._config_with(head.settings.model.dropout), self._hf_class(type(head))
        if hf_class != head.hf_class:
            output_names = SPAN_LABELS
            self._log_once(logging.INFO, f"No QA class fits {self.name}, so a token classifier is trained.")
        config = _with_outputs(config, head, output_names)
        if t5.is_t5(config) and hf_class in t5.CLASSES_WITH_DECODER:
            t5.prepare_decoder(config, self._pad_id, end_id=self.backend.encode("a").ids[-1])
            config.architectures = [f"T5{hf_class}"]

        torch.manual_seed(seed)
        reuses_head = self.can_reuse_head(head, output_names)
        model = self._with_new_tokens(self._load(hf_class, config, "expected" if reuses_head else "new"))
        if not reuses_head:
            layer = output_layer(model)
            torch.nn.init.normal_(layer.weight, std=getattr(config, "initializer_range", 0.02))
            if layer.bias is not None:
                torch.nn.init.zeros_(layer.bias)
        return self._trainer(model, head, dist_ctx, is_new_head=not reuses_head)

    def save(self, trainer: FinetuneTrainer, folder: Path, task: str, seq_len: int) -> None:
        """This changes the model's output layer, so the trainer can't be used afterwards."""
        trainer.head.before_save(output_layer(trainer.model))
        if isinstance(trainer, frozen.FrozenTrainer):
            self.save_model(trainer, folder, task, seq_len, trainer.uses_token_types, "megabpdec", FROZEN_NOTE)
        else:
            self.save_model(trainer.model, folder, task, seq_len, trainer.uses_token_types)

    def save_model(
        self,
        model: Any,
        folder: Path,
        task: str,
        seq_len: int,
        uses_token_types: bool,
        library: str = "transformers",
        note: str = "",
    ) -> None:
        inputs, max_length = input_names(uses_token_types), max(seq_len, self.trained_length)
        try:
            save_model(model, folder)
            self.tokenizer.save(folder, model_max_length=max_length, model_input_names=inputs)
        except Exception as error:  # safetensors and tokenizers report a full disk with errors of their own
            raise UserError(f"Can't write the model in {folder.parent}: {error}") from None
        text = f"Fine-tuned with MegaBPDec for the task `{task}`, on inputs of up to {seq_len:,} tokens. "
        text += f"`{METADATA_FILE}` has its settings and its scores on the dev data.{note}"
        write_card(folder, ModelCard({"library_name": library, "tags": ["megabpdec"]}, text), self.provenance)

    def _load(self, hf_class: str, config: Any, stored_head: Literal["required", "expected", "new"]) -> Any:
        """Checks that the files hold the whole encoder, and says which other tensors they lack."""
        model_class = model_class_for(config, hf_class)
        # T5's decoder is left unread by a class that has none, and starts anew if the files have none.
        skips_decoder = t5.is_t5(config) and not (t5.has_decoder(self.config) and hf_class in t5.CLASSES_WITH_DECODER)

        def is_skipped(key: str) -> bool:
            return skips_decoder and bool(t5.DECODER_TENSOR.match(key))

        state_dict = {key: tensor.read().float() for key, tensor in self._tensors.items() if not is_skipped(key)}
        with self._explaining_errors():
            model, report = model_class.from_pretrained(
                None,
                config=config,
                state_dict=state_dict,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        prefix, base_names = f"{model.base_model_prefix}.", model.base_model.state_dict()
        encoder = (prefix, *{key.partition(".")[0] + "." for key in self._encoder_names})  # with a head, and bare
        unused = sorted(key for key in report["unexpected_keys"] if "pooler" not in key)
        require_layers_used(self.folder, [key.removeprefix(prefix) for key in unused], base_names)
        missing = [key for key in model.state_dict() if key in report["missing_keys"]]
        for key in missing:
            if stored_head == "required" or (key.startswith(encoder) and "pooler" not in key and not is_skipped(key)):
                raise missing_tensor(self.folder, key, self._tensors)
        for key, found, expected in sorted(report["mismatched_keys"]):
            if stored_head == "required" or key.startswith(encoder):
                raise wrong_shape(self.folder, key, found, expected)
            missing.append(key)
        dropped = [key for key in unused if stored_head != "new" or key.startswith(encoder)]
        if dropped:
            self._log_once(logging.WARNING, f"These tensors of {self.name} are not used: {list_some(dropped)}.")
        if missing and hf_class != self._encoder_class:  # a bare encoder lacks at most its pooler, which nothing reads
            level = logging.INFO if stored_head == "new" else logging.WARNING
            self._log_once(level, f"These tensors aren't in {self.name}, so they start anew: {list_some(missing)}.")
        return model

    def _trainer(self, model: Any, head: TaskHead, dist_ctx: DistContext, is_new_head: bool) -> FinetuneTrainer:
        return FinetuneTrainer(model, head, self._pad_id, self._uses_token_types(is_new_head), dist_ctx)

    @property
    def _pad_id(self) -> int:
        return self.tokenizer.id_of("pad_token")

    def _uses_token_types(self, is_new_head: bool) -> bool:
        # ALBERT was pretrained with token types, which its tokenizer class in transformers 5 leaves out by default.
        # So a new head heeds only what the files state.
        settings = read_optional(self.folder.path / CONFIG_FILE) if is_new_head else self.tokenizer.settings
        inputs = settings.get("model_input_names") or input_names(True)
        return getattr(self.config, "type_vocab_size", 0) > 1 and "token_type_ids" in inputs

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the libraries' errors share no base class
            advice = "give --model a run, or an encoder's folder or Hugging Face name"
            raise UserError(f"Can't load {self.name}: {advice}. ({first_line(error)})") from None


def _with_outputs(config: Any, head: TaskHead, output_names: Sequence[str]) -> Any:
    if output_names:
        config.id2label = dict(enumerate(output_names))
        config.label2id = {name: index for index, name in enumerate(output_names)}
    else:
        config.num_labels = head.num_outputs
    config.problem_type = head.problem_type
    return config


def _configured_length(config: Any) -> int:
    return getattr(config, "max_position_embeddings", None) or getattr(config, "n_positions", 512)


def _max_positions(encoder: Any) -> int:
    """The longest input that the model takes. RoBERTa and its kin number their positions from after the padding id."""
    if t5.is_t5(encoder.config) or not getattr(encoder.config, "position_biased_input", True):
        return MAX_LENGTH  # T5 and DeBERTa-v3 have only relative positions
    table = getattr(getattr(encoder, "embeddings", None), "position_embeddings", None)
    pad_id = getattr(table, "padding_idx", None)
    return _configured_length(encoder.config) - (0 if pad_id is None else pad_id + 1)
