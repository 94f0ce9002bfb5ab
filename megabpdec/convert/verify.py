"""Checking a conversion by running its source and its result on the same random tokens.

Also the exported model's masked-LM loss, which `transformers` computes from the exported files for the model card.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megabpdec.api import TrainedModel
from megabpdec.checkpoint.format import CheckpointMetadata
from megabpdec.convert.hf.base import is_seq2seq
from megabpdec.convert.hf.checks import build_config, model_class_for
from megabpdec.convert.hf.classes import HF_CLASSES
from megabpdec.convert.hf.extra_heads import (
    as_discriminator,
    detector_of,
    discriminator_class_of,
    stored_lm_head,
)
from megabpdec.convert.hf.fit import hf_class_of
from megabpdec.convert.hf.model import GenerativeTask
from megabpdec.convert.hf.names import with_bias_copy
from megabpdec.convert.pretrained import Pretrained
from megabpdec.data import blend
from megabpdec.data.blend import VALIDATION_SEED, BlendedDataset
from megabpdec.data.hf_folder import HFConfig
from megabpdec.data.packing import PackingSpec
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture
from megabpdec.model.detection import DETECTOR, DetectorHead
from megabpdec.model.init import in_decoder, parameter_count, random_weights, shapes
from megabpdec.model.model import OUTPUT_MATRIX, Model
from megabpdec.objectives.batch import NO_LABEL, Batch, Capacity, LossTerms
from megabpdec.objectives.builder import Objective
from megabpdec.objectives.custom import Example
from megabpdec.objectives.preview import SequenceDict, unpack_sequences
from megabpdec.objectives.registry import ObjectiveSpec
from megabpdec.utils.files import read_json
from megabpdec_kernels.attention.torch_attention import torch_attention

log = logging.getLogger(__name__)

CHECK_LENGTH, MAX_CHECK_LENGTH = 512, 4096  # a wider window raises the first, so that it hides some keys
DECODER_LENGTH = 160  # of an encoder-decoder's text: more than the distance of T5's last bucket
COMPARED_LOGITS = 32  # logits are compared at about this many tokens
TOLERANCE = 2e-3  # relative to the largest output; it allows for the two forms of GELU

LOSS_BUDGET = 2e11  # parameters x tokens: about ten seconds on a laptop, whatever the model's size
MIN_LOSS_TOKENS, MAX_LOSS_TOKENS = 2048, 32768
TOKENS_PER_BATCH, TARGETS_PER_CHUNK = 1024, 128

# "encoder": the last hidden states. "logit" and "detector": the logits of those heads, if the model has them.
Outputs = dict[str, Tensor]


def compare_encoders(source: Pretrained, result: Pretrained, dtype: torch.dtype) -> dict[str, Any]:
    """Raises if the outputs differ, and otherwise says by how much.

    `transformers` runs each model that it can load. Our model runs the others, and also the result if `transformers`
    ran the source, so that the comparison always involves our code.
    """
    for layer in range(source.architecture.layers):  # these may change the outputs only for long inputs
        if source.architecture.attention_spec(layer) != result.architecture.attention_spec(layer):
            raise _not_reproduced(source.name, f"has another window or RoPE theta in layer {layer}")
    if is_seq2seq(source.architecture) and not is_seq2seq(result.architecture):
        source = replace(source, architecture=source.architecture.encoder_only())
    runners = {"transformers": _hf_outputs, "megabpdec": _our_outputs}
    source_runner = "transformers" if source.hf_folder else "megabpdec"
    result_runners = ["transformers"] if result.hf_folder else []
    if source.hf_folder or not result.hf_folder:
        result_runners.append("megabpdec")

    architecture, generator = source.architecture, torch.Generator().manual_seed(0)
    length = _check_length(architecture)
    ids = torch.randint(architecture.vocab_size, (length,), generator=generator)
    is_padding = ids == architecture.position_offset - 1  # RoBERTa gives its pad token no position, so avoid it
    ids[is_padding] = architecture.position_offset % architecture.vocab_size
    token_types = torch.randint(max(1, architecture.token_types), (length,), generator=generator)

    run_source = partial(_hf_outputs, is_source=True) if source.hf_folder else _our_outputs
    expected = run_source(source, ids, token_types)
    rounded = expected if dtype == torch.float32 else run_source(_rounded(source, dtype), ids, token_types)
    results = [runners[runner](result, ids, token_types) for runner in result_runners]
    facts: dict[str, Any] = {"compared": f"the source in {source_runner}, the result in {' and '.join(result_runners)}"}
    for kind, values in expected.items():
        unpadded = torch.stack([outputs[kind][:, : values.shape[1]] for outputs in results])
        facts[f"largest_{kind}_difference"] = _checked_difference(source.name, kind, values, rounded[kind], unpadded)
    return facts


@torch.no_grad()
def compare_generative(model: Pretrained, folder: Path, task: GenerativeTask, dtype: torch.dtype) -> dict[str, Any]:
    """As `compare_encoders`, for a checkpoint that was exported to `folder` as a causal LM or an encoder-decoder."""
    assert model.checkpoint and model.tokenizer
    exported = model.encoder_names()
    if task == "Seq2SeqLM":
        exported += filter(in_decoder, model.checkpoint.metadata.writers)
    ours = TrainedModel(model.checkpoint, weights={name: model.read(name) for name in exported})
    hf_model = load_in_transformers(folder, task)
    ordinary_ids = torch.tensor(sorted(set(range(model.tokenizer.vocab_size)) - model.tokenizer.special_ids))
    length = _check_length(model.architecture)
    ids = ordinary_ids[torch.randint(len(ordinary_ids), (length,), generator=torch.Generator().manual_seed(0))]
    if task == "CausalLM":
        is_compared = torch.arange(length) % max(1, length // COMPARED_LOGITS) == 0
        example = Example(ids, ids.where(is_compared, NO_LABEL), torch.arange(length))
        found = hf_model(ids[None]).logits[0, is_compared]
    else:
        labels = _decoder_ids(ids)
        decoder_ids = torch.cat([torch.tensor([model.tokenizer.start_id]), labels[:-1]])
        example = Example(ids, labels)
        found = hf_model(ids[None], decoder_input_ids=decoder_ids[None]).logits[0]
    expected = rounded = ours.logits(example, from_decoder=task != "CausalLM")
    if dtype != torch.float32:
        for weight in ours.parameters():
            weight.data = weight.to(dtype).float()
        rounded = ours.logits(example, from_decoder=task != "CausalLM")
    difference = _checked_difference(model.name, "logit", expected, rounded, found)
    return {"compared": "the source in megabpdec, the result in transformers", "largest_logit_difference": difference}


def _decoder_ids(ids: Tensor) -> Tensor:
    return ids.flip(0)[:DECODER_LENGTH]


def _check_length(architecture: Architecture) -> int:
    return min(max(CHECK_LENGTH, architecture.window), MAX_CHECK_LENGTH, architecture.max_positions)


def _rounded(model: Pretrained, dtype: torch.dtype) -> Pretrained:
    def rounding(read: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *name: read(*name).to(dtype).float()

    hf_tensors = {key: tensor._replace(read=rounding(tensor.read)) for key, tensor in model.hf_tensors.items()}
    passthrough = model.passthrough | {name: each.to(dtype).float() for name, each in detector_of(model).items()}
    return replace(model, read=rounding(model.read), hf_tensors=hf_tensors, passthrough=passthrough)


def _checked_difference(source: str, kind: str, expected: Tensor, rounded: Tensor, found: Tensor) -> float:
    """How far `found` is from `expected`. It must match `rounded`: the source's outputs with weights as written."""
    if not expected.isfinite().all():
        raise UserError(f"The outputs of {source} aren't finite. Convert an earlier checkpoint.")
    if not rounded.isfinite().all():
        raise UserError(f"The weights of {source} overflow fp16. Choose --dtype bf16 or fp32.")
    error = (found - rounded).abs().max()
    if not error <= TOLERANCE * rounded.abs().max():
        raise _not_reproduced(source, f"gives {kind} outputs that differ by {error:.3g}")
    return float(f"{(found - expected).abs().max():.2g}")


def _not_reproduced(source: str, difference: str) -> UserError:
    return UserError(
        f"After conversion, {source} {difference}, so nothing was written. "
        "Either the model uses a feature that its settings don't show, or this is a bug in MegaBPDec."
    )


def load_in_transformers(folder: Path, task: str = "MaskedLM") -> Any:
    """Loads a folder that we wrote with AutoModelFor<task>, as its users will."""
    return _from_pretrained(task, folder, read_json(folder / "config.json"))


def _from_pretrained(task: str, folder: Path | None, config: HFConfig, **options: Any) -> Any:
    """Loads in fp32, without remote code, and without warnings about unused heads."""
    from transformers.utils import logging

    hf_class = HF_CLASSES.get(config["model_type"])
    if task == "MaskedLM" and hf_class and not hf_class.has_masked_lm:
        head = stored_lm_head(folder) if folder else options["state_dict"]
        return EncoderWithHead(_from_pretrained("TextEncoding", folder, config, **options), head).eval()
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        hf_config = build_config(config | {"return_dict": True}, "the model")
        model_class = model_class_for(hf_config, f"For{task}")
        options |= {"dtype": torch.float32, "attn_implementation": "sdpa" if model_class._supports_sdpa else "eager"}
        return model_class.from_pretrained(folder, config=hf_config, **options).eval()
    finally:
        logging.set_verbosity(verbosity)


def hf_logits(hf_model: Any, hidden: Tensor) -> Tensor:
    """Runs the model's head on `hidden`, by putting that in place of the encoder's output for a single token."""

    def substitute(module: nn.Module, inputs: Any, output: Any) -> None:
        output.last_hidden_state = hidden[None]

    with hf_model.base_model.register_forward_hook(substitute):
        ones = torch.ones(1, 1, dtype=torch.long, device=hidden.device)
        return hf_model(ones, attention_mask=ones).logits[0]


@torch.no_grad()
def _hf_outputs(model: Pretrained, ids: Tensor, token_types: Tensor, is_source: bool = False) -> Outputs:
    assert model.hf_folder
    architecture, hf_class = model.architecture, hf_class_of(model.architecture)
    holds_detector = discriminator_class_of(model) is not None
    task = "Seq2SeqLM" if is_seq2seq(architecture) else "PreTraining" if holds_detector else "MaskedLM"
    if is_source:  # `transformers` may not be able to open its folder
        state_dict = {key: tensor.read().float() for key, tensor in model.hf_tensors.items()}
        state_dict = with_bias_copy(state_dict, architecture)
        if not hf_class.has_masked_lm:
            state_dict = {hf_class.bare_name(key): tensor for key, tensor in state_dict.items()}
        as_read = hf_class.constant_values | {"tie_word_embeddings": architecture.tie_embeddings}
        hf_model = _from_pretrained(task, None, model.hf_folder.config | as_read, state_dict=state_dict)
    else:
        hf_model = load_in_transformers(model.hf_folder.path, task)
    if is_seq2seq(architecture):
        output = hf_model(ids[None], decoder_input_ids=_decoder_ids(ids)[None], use_cache=False)
        return {"encoder": output.encoder_last_hidden_state[0], "logit": output.logits[0]}
    inputs = {"token_type_ids": token_types[None]} if architecture.token_types else {}
    hidden = hf_model.base_model(ids[None], attention_mask=torch.ones_like(ids[None]), **inputs).last_hidden_state[0]
    if holds_detector:
        return {"encoder": hidden, "detector": hf_logits(hf_model, hidden)[:, None]}
    return _outputs(model, hidden, partial(hf_logits, hf_model))


@torch.no_grad()
def _our_outputs(model: Pretrained, ids: Tensor, token_types: Tensor) -> Outputs:
    if is_seq2seq(model.architecture):
        return _our_seq2seq_outputs(model, ids)
    architecture, stored = model.architecture.encoder_only(), model.encoder_names()
    fresh = random_weights(architecture, seed=0)  # for the head of a bare encoder
    network = Model(architecture, torch_attention).eval()
    weights = {name: model.read(name) if name in stored else fresh(name) for name in shapes(architecture)}
    network.assign({name: nn.Parameter(weight) for name, weight in weights.items()})
    assert network.head
    return _outputs(model, network.run_layers(_single_sequence_batch(ids, token_types))["decoded"], network.head.logits)


def _our_seq2seq_outputs(model: Pretrained, ids: Tensor) -> Outputs:
    network, decoder_ids = Model(model.architecture, torch_attention).eval(), _decoder_ids(ids)
    network.assign({name: nn.Parameter(model.read(name)) for name in shapes(model.architecture)})
    batch, length = _single_sequence_batch(ids, torch.zeros_like(ids)), len(decoder_ids)
    batch = replace(
        batch,
        target_ids=decoder_ids,
        target_indices=batch.target_indices[:length],
        target_positions=batch.positions[:length].int(),
        target_dropout_seeds=batch.dropout_seeds[:length],
        target_key_limits=batch.target_key_limits[:length],
        target_cu_seqlens=batch.cu_seqlens.clamp(max=length),
    )
    activations, head = network.run_layers(batch), network.head
    assert head
    return {"encoder": activations["tokens"], "logit": head.logits(head.decoder_norm(activations["decoded"]))}


def _outputs(model: Pretrained, hidden: Tensor, head: Callable[[Tensor], Tensor]) -> Outputs:
    if detector := detector_of(model):
        module = DetectorHead(as_discriminator(model.architecture, adds_cls=f"{DETECTOR}norm.weight" in detector))
        module.load_state_dict({name.removeprefix(DETECTOR): weight for name, weight in detector.items()})
        return {"encoder": hidden, "detector": module(hidden, torch.tensor([0, len(hidden)]), len(hidden))[:, None]}
    sampled = hidden[:: max(1, len(hidden) // COMPARED_LOGITS)]
    vocab_size = model.architecture.vocab_size  # the files may have padding rows
    return {"encoder": hidden, "logit": head(sampled)[:, :vocab_size]} if model.has_head else {"encoder": hidden}


def _single_sequence_batch(ids: Tensor, token_types: Tensor) -> Batch:
    """A batch in which every token attends to all the others, and is a target."""
    length = len(ids)
    indices, cu_seqlens = torch.arange(length), torch.tensor([0, length], dtype=torch.int32)
    key_limits = torch.full((length,), length, dtype=torch.int32)
    return Batch(
        input_ids=ids,
        positions=indices,
        token_types=token_types,
        dropout_seeds=torch.ones_like(key_limits),
        key_limits=key_limits[None],
        target_indices=indices,
        target_key_limits=key_limits,
        labels=ids,
        from_decoder=torch.zeros(length),
        masked=torch.zeros(length, dtype=torch.bool),
        cu_seqlens=cu_seqlens,
        target_cu_seqlens=cu_seqlens,
        max_seqlen=length,
        terms=LossTerms(()),
        counts={},
    )


class MaskedLMScores(NamedTuple):
    loss: float  # on all targets
    mask_loss: float  # on the targets whose input is the mask token
    mask_accuracy: float


class ExportLosses(NamedTuple):
    on_validation_data: bool  # False if the run had none, so that training data was used
    targets: int
    masks_attended: MaskedLMScores  # with the attention mask that a tokenizer gives
    masks_hidden: MaskedLMScores | None  # with attention_mask=0 at mask tokens, if the class can predict those


def measure_export(folder: Path, metadata: CheckpointMetadata, tokenizer: Tokenizer) -> ExportLosses | None:
    """The exported model's losses on the run's data, or None if the run wasn't a masked LM or its data is gone."""
    config = metadata.config
    if not config.objective.is_masked_lm:
        return None
    spec = ObjectiveSpec.of(config)
    parameters = parameter_count(metadata.architecture.encoder_only())
    max_samples = max(1, int(np.clip(LOSS_BUDGET / parameters, MIN_LOSS_TOKENS, MAX_LOSS_TOKENS) / config.data.seq_len))
    try:
        dataset, is_validation = _run_dataset(metadata, tokenizer, spec.packing())
        samples = dataset.read(np.arange(min(config.train.validate_rows, dataset.size, max_samples)))
    except (UserError, OSError) as error:
        log.warning("The model card will have no loss, because the run's data can't be read: %s", error)
        return None
    batch = Objective.for_validation(spec, tokenizer)(samples, Capacity())
    if not batch.counts["masks"]:
        log.warning("The model card will have no loss, because the objective masked nothing.")
        return None

    hf_model, sequences, mask_id = load_in_transformers(folder), unpack_sequences(batch), tokenizer.id_of("mask_token")
    attended = _score(hf_model, sequences, mask_id, hide_masks=False)
    can_hide = hf_class_of(metadata.architecture).can_hide_keys
    hidden = _score(hf_model, sequences, mask_id, hide_masks=True) if can_hide else None
    return ExportLosses(is_validation, batch.counts["targets"], attended, hidden)


def _run_dataset(metadata: CheckpointMetadata, tokenizer: Tokenizer, spec: PackingSpec) -> tuple[BlendedDataset, bool]:
    """The run's validation dataset and True, or else its training dataset and False."""
    validation = blend.build_validation_dataset(metadata.config.data, tokenizer, spec)
    if validation and metadata.valid_data is not None:
        dataset, identity = validation, metadata.valid_data
    else:  # format version 1 identified only the training data, and allowed data.valid to overlap it
        dataset = blend.build_training_dataset(metadata.config.data, tokenizer, VALIDATION_SEED, spec)
        identity = metadata.data
        blend.check_validation_overlap(dataset, validation)
    if not dataset.matches(identity):
        raise UserError("its files have changed since the run.")
    return validation or dataset, validation is not None


@torch.no_grad()
def _score(hf_model: Any, sequences: list[SequenceDict], mask_id: int, hide_masks: bool) -> MaskedLMScores:
    chunks = []
    for batch in _equal_length_batches(sequences):
        fields = ("input_ids", "token_type_ids", "labels")
        ids, token_types, labels = (torch.tensor([sequence[field] for sequence in batch]) for field in fields)
        is_mask, is_target = ids == mask_id, labels != NO_LABEL
        inputs = {"input_ids": ids, "attention_mask": (~is_mask).long() if hide_masks else torch.ones_like(ids)}
        if getattr(hf_model.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = token_types
        hidden = hf_model.base_model(**inputs).last_hidden_state
        at_targets = (values[is_target].split(TARGETS_PER_CHUNK) for values in (hidden, labels, is_mask))
        for states, answers, masked in zip(*at_targets, strict=True):
            logits = hf_logits(hf_model, states)
            chunks.append((F.cross_entropy(logits, answers, reduction="none"), logits.argmax(-1) == answers, masked))
    losses, is_correct, is_mask = (torch.cat(values) for values in zip(*chunks, strict=True))
    accuracy = is_correct[is_mask].float().mean().item()
    return MaskedLMScores(losses.mean().item(), losses[is_mask].mean().item(), accuracy)


def _equal_length_batches(sequences: list[SequenceDict]) -> Iterator[list[SequenceDict]]:
    """Groups the sequences by length, so that no batch needs padding."""
    for length, grouped in groupby(sorted(sequences, key=lambda s: len(s["labels"])), lambda s: len(s["labels"])):
        group, batch_size = list(grouped), max(1, TOKENS_PER_BATCH // length)
        yield from (group[start : start + batch_size] for start in range(0, len(group), batch_size))


class EncoderWithHead(nn.Module):
    """Stands in for the masked-LM class that T5 lacks. `head` has the output matrix, unless that is tied."""

    def __init__(self, encoder: Any, head: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.base_model, self.config = encoder, encoder.config
        self.scale = self.config.d_model**-0.5 if self.config.scale_decoder_outputs else 1.0
        embeddings = encoder.get_input_embeddings().weight
        self.matrix = nn.Parameter(head[OUTPUT_MATRIX]) if OUTPUT_MATRIX in head else embeddings

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        from transformers.modeling_outputs import MaskedLMOutput

        hidden = self.base_model(*args, **kwargs).last_hidden_state
        logits: Any = F.linear(hidden * self.scale, self.matrix)
        return MaskedLMOutput(logits=logits)
