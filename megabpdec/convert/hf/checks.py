"""What importing and fine-tuning both refuse in a Hugging Face model: configs, and tensors that don't fit them."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from megabpdec.data.hf_folder import HFConfig, HFFolder
from megabpdec.errors import UserError, one_line
from megabpdec.utils.logging import list_some


def build_config(config: HFConfig, name: str) -> Any:
    """The `transformers` config, in which the class's defaults are filled in."""
    from transformers import CONFIG_MAPPING, AutoConfig

    if config["model_type"] not in CONFIG_MAPPING:
        reason = "needs custom code, which is never run" if config.get("auto_map") else "transformers doesn't know"
        raise UserError(f"{name} has the model type {config['model_type']}, which {reason}. Choose another model.")
    if config.get("quantization_config"):
        raise UserError(f"{name} is quantized. Use the model that it was quantized from.")
    if config.get("local_rope_theta", 0) is None:  # transformers 4 reads this as the global theta, and 5 fails
        config = config | {"local_rope_theta": config.get("global_rope_theta", 160_000.0)}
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
    return UserError(
        f"In {folder.name}, {key} is {tuple(found)}, but {folder.config_file.name} implies {tuple(expected)}.{hint}"
    )


def missing_tensor(folder: HFFolder, key: str, stored: Iterable[str]) -> UserError:
    return UserError(
        f"{folder.name} lacks the tensor {key}. Check that its config ({_describe(folder.config)}) belongs to its "
        f"tensors, which are {list_some(stored, 2)}."
    )


def require_layers_used(folder: HFFolder, unused: Iterable[str], encoder_names: Iterable[str]) -> None:
    """Refuses unused tensors in the encoder's stack of layers, since its outputs would differ without them."""
    stacks = {found[1] for name in encoder_names if (found := re.match(r"(.*?\.)\d+\.", name))}
    in_layers = sorted(key for key in unused if key.startswith(tuple(stacks)))
    if in_layers:
        raise UserError(
            f"{folder.name} has more layers, or more tensors in them, than its config ({_describe(folder.config)}): "
            f"{list_some(in_layers)}. Correct the config. If they are an adapter's, such as LoRA's, merge it first. "
            "If they are quantization scales, use the model that this one was quantized from."
        )


def _describe(config: HFConfig) -> str:
    return ", ".join(f"{key}={value}" for key, value in config.items() if key.endswith(("model_type", "layers")))
