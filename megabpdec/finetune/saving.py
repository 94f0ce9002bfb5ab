"""A fine-tuned model's weights and config, which read the same in `transformers` 4.57 and 5, and hold no path."""

from pathlib import Path
from typing import Any

from megabpdec.files import make_readable, read_json, write_json

NOT_OURS = ("_name_or_path", "auto_map", "custom_pipelines")  # where the source was, and code that isn't copied


def save_model(model: Any, folder: Path) -> None:
    model.save_pretrained(folder)
    for path in folder.glob("*.safetensors"):
        make_readable(path)
    config = _without_paths(read_json(folder / "config.json"))
    config = {key: value for key, value in config.items() if key not in NOT_OURS}
    write_json(folder / "config.json", config | _for_transformers4(config))


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Scripts that made the source may have left theirs in it, under any key. A label is no path."""

    def has_path(value: Any) -> bool:
        if isinstance(value, list | dict):
            return any(map(has_path, value.values() if isinstance(value, dict) else value))
        return isinstance(value, str) and value.startswith(("/", "~/"))

    return {key: value for key, value in settings.items() if key == "id2label" or not has_path(value)}


def _for_transformers4(config: dict[str, Any]) -> dict[str, Any]:
    """It ignores `rope_parameters` and ModernBERT's `layer_types`, and would run with its defaults for them."""
    if not (rotary := config.get("rope_parameters")):
        return {}
    if config["model_type"] != "modernbert":
        return {"rope_theta": rotary["rope_theta"], **_scaling(rotary)} if "rope_theta" in rotary else {}
    is_global = [kind == "full_attention" for kind in config["layer_types"]]
    layers, full, sliding = range(len(is_global)), rotary["full_attention"], rotary["sliding_attention"]
    period = next((n + 1 for n in layers if is_global == [layer % (n + 1) == 0 for layer in layers]), None)
    is_scaled_alike = all(is_global) or _scaling(full) == _scaling(sliding)
    return {
        # Where version 4 can't build this model, null makes it fail rather than build another.
        "global_attn_every_n_layers": period if is_scaled_alike else None,
        "global_rope_theta": full["rope_theta"],
        "local_rope_theta": sliding["rope_theta"],
        **(_scaling(full) if is_scaled_alike else {}),
    }


def _scaling(rotary: dict[str, Any]) -> dict[str, Any]:
    scaling = {key: value for key, value in rotary.items() if key != "rope_theta"}
    return {} if rotary.get("rope_type", "default") == "default" else {"rope_scaling": scaling}
