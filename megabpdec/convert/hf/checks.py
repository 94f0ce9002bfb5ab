"""What importing and fine-tuning both refuse in a Hugging Face model: configs, and tensors that don't fit them."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from megabpdec.data.hf_folder import HFConfig, HFFolder
from megabpdec.errors import UserError, one_line

UNQUANTIZE = "Use the model that it was quantized from."


def build_config(config: HFConfig, name: str) -> Any:
    """The `transformers` config, in which the class's defaults are filled in."""
    from transformers import CONFIG_MAPPING, AutoConfig

    if config["model_type"] not in CONFIG_MAPPING:
        reason = "needs custom code, which is never run" if config.get("auto_map") else "transformers doesn't know"
        raise UserError(f"{name} has the model type {config['model_type']}, which {reason}. Choose another model.")
    if config.get("quantization_config"):
        raise UserError(f"{name} is quantized (its config has a quantization_config). {UNQUANTIZE}")
    try:
        return AutoConfig.for_model(**config)
    except Exception as error:  # its validation errors have no common base class
        raise UserError(f"transformers refuses the config of {name}: {one_line(error)}") from None


def model_class_for(config: Any, head: str) -> Any:
    """The class that AutoModel<head> stands for, such as BertForMaskedLM for the head `ForMaskedLM`."""
    import transformers

    classes = getattr(transformers, f"AutoModel{head}")._model_mapping
    if type(config) not in classes:
        raise UserError(
            f"transformers has no class {head} for a {config.model_type} model. Choose a BERT-like encoder."
        )
    return classes[type(config)]


def wrong_shape(folder: HFFolder, key: str, found: Sequence[int], expected: Sequence[int]) -> UserError:
    wrong_sizes = set(expected) - set(found)
    sizes = {setting: value for setting, value in folder.config.items() if type(value) is int}
    sizes["id2label"] = len(folder.config.get("id2label") or ())
    blamed = [setting for setting, size in sizes.items() if size in wrong_sizes and not setting.endswith("_id")]
    hint = f" Check {', '.join(blamed)}." if blamed else ""
    if 0 in found:
        hint = " ZeRO 3 and FSDP leave such empty tensors. Gather the weights before saving them."
    return UserError(
        f"In {folder.name}, {key} is {tuple(found)}, but {folder.config_file.name} implies {tuple(expected)}.{hint}"
    )


def missing_tensor(folder: HFFolder, key: str, stored: Collection[str]) -> UserError:
    """Explains why the tensor `key` is not among the `stored` names, as far as they show it."""
    layer = re.search(r"\w+\.\d+\.", key)
    if not any(name.endswith(".".join(key.split(".")[-2:])) for name in stored):
        hint = f" Its tensors have names such as {list_some(stored, 2)}. Check that the config is this model's."
    elif layer and not any(layer[0] in name for name in stored):
        hint = f"{_layer_count(folder)} Correct that."
    else:
        hint = " Save the whole model with `save_pretrained`."
    return UserError(f"{folder.name} lacks the tensor {key}.{hint}")


def _layer_count(folder: HFFolder) -> str:
    settings = [f"{setting}={value}" for setting, value in folder.config.items() if setting.endswith("layers")]
    return f" Its {folder.config_file.name} has {', '.join(settings) or 'no num_hidden_layers'}."


def require_layers_used(folder: HFFolder, unused: Iterable[str], encoder_names: Collection[str]) -> None:
    """Refuses tensors inside the encoder's layers that the model has no place for, since they affect its outputs.

    The names are those of the bare encoder.
    """
    layers = {found.groups() for name in encoder_names if (found := re.match(r"(.*?\.)(\d+)\.", name))}
    stacks = tuple(stack for stack, _ in layers)
    in_layers = sorted(key for key in unused if key.startswith(stacks))
    additions = [key for key in in_layers if key.startswith(tuple(f"{stack}{index}." for stack, index in layers))]
    if any("lora_" in key for key in additions):
        raise UserError(
            f"{folder.name} holds a LoRA adapter's tensors. Merge them into the weights with `merge_and_unload()`, "
            "and save the result with `save_pretrained`."
        )
    if additions:
        raise UserError(
            f"The layers of {folder.name} have tensors that a {folder.config['model_type']} model doesn't: "
            f"{list_some(additions)}. Its outputs would differ without them, so use a model with standard layers."
        )
    if in_layers:
        raise UserError(
            f"{folder.name} has tensors of more layers than its config, such as {in_layers[-1]}.{_layer_count(folder)} "
            "Correct that or, to drop the other layers, load the model in transformers and save it again."
        )


def list_some(names: Iterable[str], limit: int = 4) -> str:
    listed = list(names)
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit} more" if len(listed) > limit else "")
