"""Reading a Hugging Face model as a `Pretrained`, if our implementation reproduces it exactly."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from megabpdec.convert.hf.base import is_seq2seq
from megabpdec.convert.hf.checks import missing_tensor, require_layers_used, wrong_shape
from megabpdec.convert.hf.config import complete_config, from_hf_config, plain_settings
from megabpdec.convert.hf.extra_heads import DETECTOR_FILE, LM_HEAD_FILE, detector_shapes, read_extra_head
from megabpdec.convert.hf.fit import hf_class_of
from megabpdec.convert.hf.names import LOGIT_BIAS, hf_names, part_sizes
from megabpdec.convert.hf.sentence_modules import read_module_tensors, read_modules
from megabpdec.convert.hf.weights import Tensors, list_model_tensors
from megabpdec.convert.pretrained import EXTRA_CONFIG_KEY, Pretrained, cannot_reproduce, read_provenance
from megabpdec.data.hf_folder import TOKENIZER_FILES, VOCABULARY_FILES, HFConfig, HFFolder, open_hf_folder
from megabpdec.data.tokenizer import Tokenizer, load_tokenizer
from megabpdec.model.architecture import Architecture
from megabpdec.model.detection import DETECTOR
from megabpdec.model.init import in_decoder, pair_shapes, shapes
from megabpdec.model.model import OUTPUT_MATRIX, WORD_EMBEDDINGS
from megabpdec.utils.logging import list_some

log = logging.getLogger(__name__)

StoredNames = dict[str, list[str]]  # for each of our tensors, the names of its parts in a model's files


def read_hf(name: str) -> Pretrained:
    """Opens a folder, or a model on the Hub. Its weights are downloaded last, once all else has been accepted."""
    folder = open_hf_folder(name)
    folder.require_no_adapter()
    config = complete_config(folder.config, name)
    architecture = from_hf_config(config, name)
    modules = read_modules(folder)
    provenance = read_provenance(folder, config, architecture.max_positions)
    tokenizer = read_tokenizer(folder)

    stored = _list_tensors(folder, architecture, config)
    if is_seq2seq(architecture) and (modules or not _holds_decoder(stored, architecture)):
        architecture = architecture.encoder_only()
    names = _wanted_names(architecture)
    is_discriminator = any(names[ours][0] in stored for ours in names if ours.startswith(DETECTOR))
    if is_discriminator:  # it is never trained with an LM head, so one in its files belongs to other weights
        names = {ours: keys for ours, keys in names.items() if not ours.startswith("head.")}
    stored = _without_unused(folder, stored, names, architecture)
    lm_head = read_extra_head(folder, LM_HEAD_FILE)
    extra_heads = (lm_head or {}) | (read_extra_head(folder, DETECTOR_FILE) or {})
    stored |= extra_heads
    stored_names = _match_tensors(folder, stored, names | {ours: [ours] for ours in extra_heads}, architecture)
    hf_class = hf_class_of(architecture)
    is_masked_lm = hf_class.has_masked_lm or lm_head is not None

    def read(ours: str) -> Tensor:
        return torch.cat([stored[key].read().float() for key in stored_names[ours]])

    heads = {ours: read(ours) for ours in _passthrough_shapes(architecture) if ours in stored_names}
    return Pretrained(
        name,
        architecture,
        read,
        passthrough=heads | read_module_tensors(folder, modules),
        tokenizer=tokenizer,
        dropout=config[hf_class.dropout_keys[0]],
        has_head=is_masked_lm and stored_names.keys() >= shapes(architecture).keys(),
        max_vocab_padding=config.get(EXTRA_CONFIG_KEY, {}).get("most_padding", 0),
        hf_folder=folder,
        hf_tensors={key: stored[key] for keys in stored_names.values() for key in keys},
        provenance=provenance.model_copy(update={"modules": modules, "hf_settings": plain_settings(config)}),
    )


def read_tokenizer(folder: HFFolder) -> Tokenizer | None:
    """The model's own tokenizer, if its folder has one."""
    if not folder.find(*VOCABULARY_FILES):
        return None
    folder.fetch(folder.find(*TOKENIZER_FILES))
    tokenizer = load_tokenizer(str(folder.path), keep_framing=True)
    return replace(tokenizer, name=folder.name) if folder.is_from_hub else tokenizer


def _list_tensors(folder: HFFolder, architecture: Architecture, config: HFConfig) -> Tensors:
    """The stored tensors, by their names in the class with a head. Of two that are tied, only one is kept."""
    hf_class = hf_class_of(architecture)
    prefix, bare_names = f"{hf_class.base_model_prefix}.", _bare_names(architecture)
    stored = list_model_tensors(folder, hf_class.base_model_prefix, bare_names)
    try:
        stored = hf_class.usual_tensors(stored, config)
    except ValueError as error:
        raise cannot_reproduce(folder.name, str(error)) from None
    stored = {prefix + key if key in bare_names else key: tensor for key, tensor in stored.items()}
    return _without_copies(folder, stored, architecture)


def _bare_names(architecture: Architecture) -> set[str]:
    """The names of the tensors of the class without a head."""
    prefix = f"{hf_class_of(architecture).base_model_prefix}."
    names = (key for keys in _wanted_names(architecture).values() for key in keys)
    return {key.removeprefix(prefix) for key in names if key.startswith(prefix)}


def _holds_decoder(stored: Tensors, architecture: Architecture) -> bool:
    """Whether the files of an encoder-decoder's class have a decoder, and the output matrix that it needs."""
    is_stored = {ours: keys[0] in stored for ours, keys in _wanted_names(architecture).items()}
    return any(is_stored[ours] for ours in is_stored if in_decoder(ours)) and is_stored.get(OUTPUT_MATRIX, True)


def _without_unused(folder: HFFolder, stored: Tensors, names: StoredNames, architecture: Architecture) -> Tensors:
    """Removes a fine-tuned head. Warns of tensors that aren't among `names`, and refuses any in the layers."""
    hf_class = hf_class_of(architecture)
    prefix, wanted = f"{hf_class.base_model_prefix}.", {key for keys in names.values() for key in keys}
    output_layer = hf_names(OUTPUT_MATRIX, architecture) + hf_names(LOGIT_BIAS, architecture)
    is_classifier = "classifier.weight" in stored and stored.keys().isdisjoint(output_layer)
    task_head = {key for key in stored if is_classifier and not key.startswith(prefix)}  # it may have LM-head names
    unused = set(map(hf_class.bare_name, (stored.keys() - wanted) | task_head))
    require_layers_used(folder, unused, _bare_names(architecture))
    if unused:
        log.warning("These tensors of %s are not used: %s.", folder.name, list_some(sorted(unused)))
    return {key: tensor for key, tensor in stored.items() if key not in task_head}


def _without_copies(folder: HFFolder, stored: Tensors, architecture: Architecture) -> Tensors:
    """Removes the output layer's copies of the head's bias and, if they are tied, of the word embeddings."""
    stored, output_layer = dict(stored), hf_class_of(architecture).tensor_names["head.vocabulary"]
    output_bias = stored.pop(f"{output_layer}.bias", None)
    if output_bias:
        [bias_name] = hf_names(LOGIT_BIAS, architecture)
        in_head, in_output = stored.get(bias_name, output_bias).read(), output_bias.read()
        if in_head.any() and not in_output.any():  # as in the released ALBERT v2
            log.warning(
                f"In {folder.name}, {output_layer}.bias is all zeros, so the trained {bias_name} is used instead. "
                "transformers reads the zeros, so its logits for that model differ from ours by this bias."
            )
        else:
            if in_head.any() and architecture.tie_embeddings and not torch.equal(in_head, in_output):
                log.warning(f"In {folder.name}, {bias_name} isn't used: transformers reads {output_layer}.bias.")
            stored[bias_name] = output_bias
    if architecture.tie_embeddings and f"{output_layer}.weight" in stored:
        output_matrix = stored.pop(f"{output_layer}.weight")
        embeddings = stored.setdefault(hf_names(WORD_EMBEDDINGS, architecture)[0], output_matrix)
        if not torch.equal(output_matrix.read(), embeddings.read()):
            difference = "its output matrix differs from its word embeddings, although its config ties them"
            raise cannot_reproduce(folder.name, f"{difference}. To keep both, set tie_word_embeddings to false there")
    return stored


def _passthrough_shapes(architecture: Architecture) -> dict[str, torch.Size]:
    return pair_shapes(architecture) | detector_shapes(architecture)


def _wanted_names(architecture: Architecture) -> StoredNames:
    """For each of our tensors that the model's class can hold, its names there."""
    heads = filter(hf_class_of(architecture).has_tensor, _passthrough_shapes(architecture))
    return {ours: hf_names(ours, architecture) for ours in [*shapes(architecture), *heads]}


def _match_tensors(folder: HFFolder, stored: Tensors, names: StoredNames, architecture: Architecture) -> StoredNames:
    """The entries of `names` that the files hold. Only the heads may be missing."""
    all_shapes = shapes(architecture) | _passthrough_shapes(architecture)
    names = {ours: keys for ours, keys in names.items() if ours in all_shapes}
    found = {ours: keys for ours, keys in names.items() if all(key in stored for key in keys)}
    absent = (head for head in ("head.", DETECTOR) if not any(ours.startswith(head) for ours in found))
    optional = ("pair.", f"{DETECTOR}norm.", *absent)
    for ours, keys in names.items():
        rows, *other_sizes = all_shapes[ours]
        for key, part_rows in zip(keys, part_sizes(ours, rows, len(keys), architecture), strict=True):
            expected = (part_rows, *other_sizes)
            if key not in stored and not ours.startswith(optional):
                raise missing_tensor(folder, key, stored)
            if key in stored and stored[key].shape != expected:
                raise wrong_shape(folder, key, stored[key].shape, expected)
    return found
