"""Saving a fine-tuned `transformers` model, with a config that can be published."""

from pathlib import Path
from typing import Any

from megabpdec.utils.files import make_readable, read_json, write_json

UNSAVED_CONFIG = ("_name_or_path", "auto_map", "custom_pipelines")  # the source's path, and code that isn't copied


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
    is_global = [kind == "full_attention" for kind in config["layer_types"]]
    layers, full, sliding = range(len(is_global)), rope["full_attention"], rope["sliding_attention"]
    period = next((n + 1 for n in layers if is_global == [layer % (n + 1) == 0 for layer in layers]), None)
    is_scaled_alike = all(is_global) or _rope_scaling(full) == _rope_scaling(sliding)
    return {
        # Where version 4 can't build this model, null makes it fail rather than build another.
        "global_attn_every_n_layers": period if is_scaled_alike else None,
        "global_rope_theta": full["rope_theta"],
        "local_rope_theta": sliding["rope_theta"],
        **(_rope_scaling(full) if is_scaled_alike else {}),
    }


def _rope_scaling(rope: dict[str, Any]) -> dict[str, Any]:
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    return {} if rope.get("rope_type", "default") == "default" else {"rope_scaling": scaling}
