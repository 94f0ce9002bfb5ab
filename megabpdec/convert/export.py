"""The `export` and `import` jobs. Each opens a model, writes it, loads the result and compares their outputs.

Each returns the facts that its command prints. The output folder appears only if the comparison passes.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from megabpdec.convert.adapt import with_added_tokens, with_extended_tokenizer, with_original_tokenizer
from megabpdec.convert.average import open_average, open_best
from megabpdec.convert.hf.base import is_seq2seq
from megabpdec.convert.hf.extra_heads import detector_of
from megabpdec.convert.hf.fit import with_fitting_class
from megabpdec.convert.hf.model import GenerativeTask, generative_task, write_decoder, write_generative, write_hf
from megabpdec.convert.megatron.checkpoint import MegatronLayout, write_megatron
from megabpdec.convert.model_card import (
    converted_card,
    encoder_card,
    encoder_notes,
    generative_card,
    generative_notes,
    generator_card,
    generator_notes,
)
from megabpdec.convert.pretrained import GENERATOR_FOLDER, Pretrained, write_card
from megabpdec.convert.sources import exported_generator, open_model
from megabpdec.convert.verify import compare_encoders, compare_generative, measure_export
from megabpdec.data.added_tokens import extends
from megabpdec.data.tokenizer import Tokenizer, load_tokenizer
from megabpdec.data.tokenizer_saving import ignores_prefix_space
from megabpdec.errors import UserError
from megabpdec.model.detection import DETECTOR
from megabpdec.model.init import pair_shapes, parameter_count, shapes
from megabpdec.model.layers import DTYPES
from megabpdec.utils.files import atomic, require_vacant

log = logging.getLogger(__name__)

PREFIX_SPACE_NOTE = (
    "To tag words with `is_split_into_words=True`, put a space before each word: `transformers` 5 ignores "
    "`add_prefix_space` for this tokenizer."
)


def export(
    source: Path,
    output: Path,
    step: int | str | None = None,
    with_decoder: bool = False,
    dtype: str = "fp32",
    as_encoder: bool = False,
    average: str | None = None,
    with_generator: bool = False,
) -> dict[str, Any]:
    """Exports to Hugging Face's format: as a model that can generate if the run trained one, or else as an encoder."""
    model = _open_for_export(source, output, step, average)
    generator = _generator_of(model, source) if with_generator else None
    if with_decoder and not (model.checkpoint and (generator or model).architecture.decoder_layers):
        if model.architecture.generator and model.architecture.generator.decoder_layers:
            raise UserError(f"The decoder of {source} is its generator's. Add --with-generator.")
        raise UserError(f"{source} has no decoder from its pretraining. Leave out --with-decoder.")
    task = _task_of(model)
    if as_encoder and not task:
        log.warning("--as-encoder has no effect: %s can only be exported as an encoder.", source)
    with atomic(output) as folder:
        if task and not as_encoder:
            facts = _export_generative(model, folder, task, DTYPES[dtype])
        else:
            facts = _export_encoder(model, folder, DTYPES[dtype])
        if generator:
            facts |= _export_generator(generator, model, folder / GENERATOR_FOLDER, DTYPES[dtype])
        if with_decoder:
            assert model.checkpoint
            beside = folder / GENERATOR_FOLDER if generator else folder
            write_decoder(generator or model, model.checkpoint, beside, DTYPES[dtype])
    return {"output": str(output)} | facts


def _generator_of(model: Pretrained, source: Path) -> Pretrained:
    if not model.architecture.generator:
        raise UserError(f"--with-generator is for a run of objective.kind=rtd, and {source} isn't one.")
    generator = model.generator()
    return replace(generator, architecture=with_fitting_class(generator.architecture))


def _export_generator(generator: Pretrained, model: Pretrained, folder: Path, dtype: torch.dtype) -> dict[str, Any]:
    """`model` is its discriminator."""
    class_name = write_hf(generator, folder, dtype)
    write_card(folder, generator_card(generator, model, class_name), generator.provenance)
    facts = _verify_encoder(generator, folder, dtype, class_name)
    note = " ".join(generator_notes(model))
    facts |= {"note": note} if note else {}
    return {f"generator_{name}": value for name, value in facts.items() if name != "compared"}


def export_megatron(
    source: Path,
    output: Path,
    step: int | str | None,
    layout: MegatronLayout,
    dtype: str = "fp32",
    average: str | None = None,
) -> dict[str, Any]:
    model = _open_for_export(source, output, step, average)
    if model.provenance.modules:
        log.warning("A Megatron checkpoint can't hold sentence-transformers' modules. To keep them, use --format hf.")
    pair_head = {name: tensor for name, tensor in model.passthrough.items() if name in pair_shapes(model.architecture)}
    model = replace(model, passthrough=pair_head, provenance=model.provenance.model_copy(update={"modules": {}}))
    with atomic(output) as folder:
        write_megatron(model, folder, layout, DTYPES[dtype])
        write_card(folder, converted_card(model, "megatron.core.models.bert.bert_model.BertModel"), model.provenance)
        return {"output": str(output)} | _verify_encoder(model, folder, DTYPES[dtype], "megatron.core's BertModel")


def import_model(
    source: str, output: Path, tokenizer: str | None = None, megatron_arguments: Sequence[str] = ()
) -> dict[str, Any]:
    """Converts a Hugging Face model or a Megatron checkpoint to a Hugging Face folder in fp32."""
    require_vacant(output)
    given = load_tokenizer(tokenizer) if tokenizer else None
    model = with_added_tokens(open_model(source, megatron_arguments=megatron_arguments))
    if given:
        model = _with_given_tokenizer(model, given)
    for assumption in model.tokenizer.assumptions if model.tokenizer else ():
        log.warning("%s", assumption)
    task = None if model.checkpoint else _task_of(model)
    with atomic(output) as folder:
        if task:
            return {"output": str(output)} | _export_generative(model, folder, task, torch.float32)
        facts = _export_encoder(model, folder, torch.float32)
        if generator := exported_generator(model):
            of_generator = _export_encoder(open_model(generator), folder / GENERATOR_FOLDER, torch.float32)
            facts["generator_class"] = of_generator["class"]
        return {"output": str(output)} | facts


def _task_of(model: Pretrained) -> GenerativeTask | None:
    if not model.checkpoint:
        return "Seq2SeqLM" if is_seq2seq(model.architecture) else None
    config = model.checkpoint.metadata.config
    return generative_task(model.architecture, config.objective, config.decoder.rules.is_seq2seq)


def _with_given_tokenizer(model: Pretrained, tokenizer: Tokenizer) -> Pretrained:
    own = model.tokenizer
    if own and extends(tokenizer, own):
        return with_extended_tokenizer(model, tokenizer)
    if own and (own.fingerprint, own.rules, own.roles) == (tokenizer.fingerprint, tokenizer.rules, tokenizer.roles):
        log.warning("--tokenizer isn't needed: %s already has that tokenizer.", model.name)
    return with_original_tokenizer(model, tokenizer, user_confirmed=True)


def _open_for_export(source: Path, output: Path, step: int | str | None, average: str | None) -> Pretrained:
    require_vacant(output)
    if not source.exists():
        raise UserError(f"{source} doesn't exist. For a model on the Hub, use `megabpdec import`.")
    if average is not None:
        return open_average(source, average)
    if step == "best":
        return open_best(source)
    return with_added_tokens(open_model(str(source), step if isinstance(step, int) else None))


def _export_encoder(model: Pretrained, folder: Path, dtype: torch.dtype) -> dict[str, Any]:
    class_name = write_hf(model, folder, dtype)
    _warn_if_no_tokenizer(model)
    facts = _verify_encoder(model, folder, dtype, class_name)
    if model.checkpoint and model.tokenizer:
        metadata = model.checkpoint.metadata
        losses = measure_export(folder, metadata, model.tokenizer)
        card = encoder_card(model, metadata, class_name, losses)
        if losses:
            facts["measured_on"] = "validation data" if losses.on_validation_data else "training data"
            facts["loss_with_masks_attended"] = round(losses.masks_attended.loss, 4)
        if losses and losses.masks_hidden:
            facts["loss_with_masks_hidden"] = round(losses.masks_hidden.loss, 4)
    else:
        card = converted_card(model, class_name)
    if model.tokenizer and ignores_prefix_space(model.tokenizer.backend):
        card = card._replace(body=f"{card.body}\n\n{PREFIX_SPACE_NOTE}")
    write_card(folder, card, model.provenance)
    return facts


def _export_generative(model: Pretrained, folder: Path, task: GenerativeTask, dtype: torch.dtype) -> dict[str, Any]:
    class_name = write_generative(model, folder, task, dtype)
    if not model.checkpoint:
        _warn_if_no_tokenizer(model)
        write_card(folder, converted_card(model, class_name), model.provenance)
        facts = {"class": class_name, "parameters": parameter_count(model.architecture)}
        return facts | compare_encoders(model, open_model(str(folder)), dtype)
    metadata = model.checkpoint.metadata
    write_card(folder, generative_card(model, metadata, class_name, task), model.provenance)
    facts = {**_step_facts(model), "class": class_name, **compare_generative(model, folder, task, dtype)}
    note = " ".join(generative_notes(model))
    return facts | {"note": note} if note else facts


def _warn_if_no_tokenizer(model: Pretrained) -> None:
    if not model.tokenizer:
        log.warning("%s has no tokenizer. `megabpdec import --tokenizer` adds one.", model.name)


def _verify_encoder(model: Pretrained, folder: Path, dtype: torch.dtype, class_name: str) -> dict[str, Any]:
    """Compares the model with what was written to `folder`, and describes the result."""
    facts = _step_facts(model)
    facts["class"] = class_name
    facts["parameters"] = sum(shapes(model.architecture.encoder_only())[name].numel() for name in model.encoder_names())
    carried = {name.split(".")[1] for name in model.passthrough if not name.startswith(DETECTOR)}
    carried |= {"detector"} if detector_of(model) and not model.checkpoint else set()
    if carried and not model.architecture.has_pair_head:
        facts["carried"] = ", ".join(sorted(carried))
    facts |= compare_encoders(model, open_model(str(folder)), dtype)
    note = " ".join(encoder_notes(model) if model.checkpoint else [])
    return facts | {"note": note} if note else facts


def _step_facts(model: Pretrained) -> dict[str, Any]:
    if model.averaged:
        return {"averaged_steps": model.averaged_steps}
    return {"step": model.checkpoint.metadata.progress.step} if model.checkpoint else {}
