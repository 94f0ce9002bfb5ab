"""Reading what earlier releases stored, as they meant it. The values here describe past runs, so they never change."""

from collections.abc import Mapping
from typing import Any

from megabpdec.config.names import flatten_settings, nest_settings
from megabpdec.config.schema import PROPERTY_SETTINGS

# What runs of format version 1 did before these settings existed. They keep it, whatever the defaults have become.
IMPLIED_IN_VERSION_1 = {"data.split_by": "end", "objective.handover": 0}

_BERT = {
    "norm": "layer_norm",
    "pre_norm": False,
    "norm_eps": 1e-12,
    "embedding_norm": True,
    "first_attention_norm": True,
    "activation": "gelu",
    "gated_mlp": False,
    **dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "lm_head_bias", "logit_bias"), True),
    "kv_heads": None,
    "positions": "learned",
    "rope_theta": 10_000.0,
    "window": 0,
    "token_types": 2,
    "embedding_size": 0,
    "lm_head": "dense_norm",
    "head_activation": None,
    "tie_embeddings": True,
    "layer_groups": 0,
}
_ROBERTA = _BERT | {"norm_eps": 1e-5, "token_types": 1}
# The families' properties up to format version 2, by `export_as`. Those left out have no effect on these models.
FAMILIES_IN_VERSION_2: dict[str, dict[str, Any]] = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "megatron-bert": _BERT | {"pre_norm": True, "norm_eps": 1e-5, "embedding_norm": False},
    "modernbert": {
        **_BERT,
        **dict.fromkeys(("first_attention_norm", "attention_bias", "mlp_bias", "norm_bias", "lm_head_bias"), False),
        "pre_norm": True,
        "norm_eps": 1e-5,
        "gated_mlp": True,
        "positions": "rope",
        "token_types": 0,
    },
}


def from_version_1(settings: Mapping[str, Any]) -> dict[str, Any]:
    missing = {name: value for name, value in IMPLIED_IN_VERSION_1.items() if name not in settings}
    return missing | _with_integer_steps(dict(settings))


def _with_integer_steps(value: Any, setting: str = "") -> Any:
    """Version 1 stored a number of steps as a float, so its 1.0 is one step and not the whole run."""
    if isinstance(value, dict):
        return {name: _with_integer_steps(inner, name) for name, inner in value.items()}
    counts_steps = setting.rpartition(".")[2] in ("warmup", "cooldown", "rate_steps")
    return int(value) if counts_steps and isinstance(value, float) and value >= 1 else value


def checkpoint_from_version_1(old: dict[str, Any]) -> dict[str, Any]:
    return old | {"config": nest_settings(from_version_1(flatten_settings(old["config"])))}


def checkpoint_from_version_2(old: dict[str, Any]) -> dict[str, Any]:
    """Version 2 stored only the properties that could differ within a family."""
    architecture = FAMILIES_IN_VERSION_2.get(old["architecture"]["export_as"], {}) | old["architecture"]
    architecture.pop("rope_theta", None)  # every version stores it as `rotary_base`
    if architecture["export_as"] == "modernbert":
        architecture["token_types"] = 0  # it stored 2, but had none
    source = old.get("source", {})
    return old | {"architecture": architecture, "source": source | {"hf_settings": source.get("classifier", {})}}


def checkpoint_from_version_3(old: dict[str, Any]) -> dict[str, Any]:
    """A run had one phase, and its config counted steps."""
    return old | {"recipe": old["config"]}


def checkpoint_from_version_4(old: dict[str, Any]) -> dict[str, Any]:
    """Its config has no section `score`, whose defaults score nothing."""
    return old


def checkpoint_from_version_5(old: dict[str, Any]) -> dict[str, Any]:
    """It has no generator and no relative positions, and the defaults of the settings for those say so."""
    return old


def arm_from_version_1(old: dict[str, Any]) -> dict[str, Any]:
    return {"settings": from_version_1(old["settings"])}


def arm_from_version_2(old: dict[str, Any]) -> dict[str, Any]:
    """No arm could set a property then. That is recorded, so that setting one now counts as a change."""
    settings = {f"model.{name}": None for name in PROPERTY_SETTINGS} | old["settings"]
    family = {} if settings["model.init_from"] else FAMILIES_IN_VERSION_2[settings["model.export_as"]]
    return {"settings": settings, "family": family}


def arm_from_version_3(old: dict[str, Any]) -> dict[str, Any]:
    """Records what arms did before these settings existed, so that setting one now counts as a change."""
    of_objective = {"head": None, "distill": True}
    implied: dict[str, Any] = {f"objective.{name}": value for name, value in of_objective.items()}
    implied |= {"distill.teacher": None, "model.grow": False, "optimizer.cooldown_shape": "linear"}
    mixture = {name: each | of_objective for name, each in old["settings"]["objective.mixture"].items()}
    return old | {"settings": implied | old["settings"] | {"objective.mixture": mixture}}


def arm_from_version_4(old: dict[str, Any]) -> dict[str, Any]:
    """Records that arms couldn't set the newer properties, so that setting one now counts as a change."""
    return old | {"settings": {f"model.{name}": None for name in PROPERTY_SETTINGS} | old["settings"]}
