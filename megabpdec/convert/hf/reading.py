"""Reading a Hugging Face model as a `Pretrained`, if our implementation reproduces it exactly."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from megabpdec.convert.hf.checks import missing_tensor, require_layers_used, wrong_shape
from megabpdec.convert.hf.config import complete_config, from_hf_config, plain_settings
from megabpdec.convert.hf.fit import hf_class_of
from megabpdec.convert.hf.names import LOGIT_BIAS, hf_names, part_sizes
from megabpdec.convert.hf.sentence_modules import read_module_tensors, read_modules
from megabpdec.convert.hf.weights import Tensors, list_model_tensors
from megabpdec.convert.pretrained import EXTRA_CONFIG_KEY, Pretrained, cannot_reproduce, read_provenance
from megabpdec.data.hf_folder import TOKENIZER_FILES, VOCABULARY_FILES, HFFolder, open_hf_folder
from megabpdec.data.tokenizer import Tokenizer, load_tokenizer
from megabpdec.model.architecture import Architecture
from megabpdec.model.init import pair_shapes, shapes
from megabpdec.model.model import OUTPUT_MATRIX, WORD_EMBEDDINGS
from megabpdec.utils.logging import list_some

log = logging.getLogger(__name__)

BUFFERS = (".position_ids", ".token_type_ids", ".inv_freq")  # older files hold these, and they aren't weights


def read_hf(name: str) -> Pretrained:
    """Opens a folder, or a model on the Hub. Its weights are downloaded last, once all else has been accepted."""
    folder = open_hf_folder(name)
    folder.require_no_adapter()
    config = complete_config(folder.config, name)
    architecture = from_hf_config(config, name)
    modules = read_modules(folder)
    provenance = read_provenance(folder, config, architecture.max_positions)
    tokenizer = read_tokenizer(folder)

    stored = _list_tensors(folder, architecture)
    stored_names = _match_tensors(folder, stored, architecture)

    def read(ours: str) -> Tensor:
        return torch.cat([stored[key].read().float() for key in stored_names[ours]])

    pair_head = {ours: read(ours) for ours in pair_shapes(architecture) if ours in stored_names}
    return Pretrained(
        name,
        architecture,
        read,
        passthrough=pair_head | read_module_tensors(folder, modules),
        tokenizer=tokenizer,
        dropout=config[hf_class_of(architecture).dropout_keys[0]],
        has_head=stored_names.keys() >= shapes(architecture).keys(),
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


def _list_tensors(folder: HFFolder, architecture: Architecture) -> Tensors:
    """The stored tensors, by their names in the class with a head. Of two that are tied, only one is kept."""
    hf_class = hf_class_of(architecture)
    prefix = f"{hf_class.base_model_prefix}."
    names = [key for keys in _wanted_names(architecture).values() for key in keys]
    encoder_names = {key.removeprefix(prefix) for key in names if key.startswith(prefix)}
    stored = list_model_tensors(folder, hf_class.base_model_prefix, encoder_names)
    stored = {hf_class.other_tensor_names.get(key, key): tensor for key, tensor in stored.items()}
    stored = {prefix + key if key in encoder_names else key: tensor for key, tensor in stored.items()}
    stored = _without_copies(folder, stored, architecture)

    output_layer = hf_names(OUTPUT_MATRIX, architecture) + hf_names(LOGIT_BIAS, architecture)
    is_classifier = "classifier.weight" in stored and stored.keys().isdisjoint(output_layer)
    task_head = {key for key in stored if is_classifier and not key.startswith(prefix)}  # it may have LM-head names
    unused = {hf_class.bare_name(key) for key in (stored.keys() - names) | task_head if not key.endswith(BUFFERS)}
    require_layers_used(folder, unused, encoder_names)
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


def _wanted_names(architecture: Architecture) -> dict[str, list[str]]:
    """For each of our tensors that the model's class can hold, its names there."""
    pair_head = filter(hf_class_of(architecture).has_tensor, pair_shapes(architecture))
    return {ours: hf_names(ours, architecture) for ours in [*shapes(architecture), *pair_head]}


def _match_tensors(folder: HFFolder, stored: Tensors, architecture: Architecture) -> dict[str, list[str]]:
    """For each of our tensors that the files hold, its names in `stored`. Only the heads may be missing."""
    names, all_shapes = _wanted_names(architecture), shapes(architecture) | pair_shapes(architecture)
    found = {ours: keys for ours, keys in names.items() if all(key in stored for key in keys)}
    optional = ("pair.",) if any(ours.startswith("head.") for ours in found) else ("pair.", "head.")
    for ours, keys in names.items():
        rows, *other_sizes = all_shapes[ours]
        for key, part_rows in zip(keys, part_sizes(ours, rows, len(keys), architecture), strict=True):
            expected = (part_rows, *other_sizes)
            if key not in stored and not ours.startswith(optional):
                raise missing_tensor(folder, key, stored)
            if key in stored and stored[key].shape != expected:
                raise wrong_shape(folder, key, stored[key].shape, expected)
    return found
