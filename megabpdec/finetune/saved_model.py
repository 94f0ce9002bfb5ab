"""Saving a fine-tuned `transformers` model, with a config that can be published."""

from pathlib import Path
from typing import Any

from megabpdec.convert.hf.classes import NEEDS_VERSION_5, modernbert_version_4_config
from megabpdec.utils.files import make_readable, read_json, write_json

# The source's path, code that isn't copied, and the name of the source's weights file.
UNSAVED_CONFIG = ("_name_or_path", "auto_map", "custom_pipelines", "transformers_weights")


def save_model(model: Any, folder: Path) -> None:
    """The saved config holds no path, and means the same in `transformers` 4.57 and 5."""
    model.save_pretrained(folder)
    for path in folder.glob("*.safetensors"):
        make_readable(path)
    config = {
        key: value
        for key, value in read_json(folder / "config.json").items()
        # The scripts that made the base model may have left their paths under any key. A label is never a path.
        if key not in UNSAVED_CONFIG and (key == "id2label" or not _holds_path(value))
    }
    write_json(folder / "config.json", config | _transformers4_rope(config))


def _holds_path(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_holds_path, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and value.startswith(("/", "~/"))


def _transformers4_rope(config: dict[str, Any]) -> dict[str, Any]:
    """Restates RoPE for transformers 4, which silently ignores `rope_parameters` and ModernBERT's `layer_types`."""
    rope = config.get("rope_parameters")
    if not rope:
        return {}
    if config["model_type"] != "modernbert":
        return {"rope_theta": rope["rope_theta"], **_rope_scaling(rope)} if "rope_theta" in rope else {}
    scaling = _rope_scaling(rope["full_attention"])
    if "sliding_attention" in config["layer_types"] and scaling != _rope_scaling(rope["sliding_attention"]):
        scaling = {"global_attn_every_n_layers": NEEDS_VERSION_5}  # version 4 fails, rather than build another model
    return modernbert_version_4_config(config) | scaling


def _rope_scaling(rope: dict[str, Any]) -> dict[str, Any]:
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    return {} if rope.get("rope_type", "default") == "default" else {"rope_scaling": scaling}
