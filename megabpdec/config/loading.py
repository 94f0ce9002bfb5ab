"""Loading a config: presets, YAML files, `extends`, `key=value` overrides, and the settings that a run has stored.

Every value is text until the schema gives it a type. YAML's own guesses are the usual cause of misread settings:
`1e-4` becomes a string, `no` a boolean, `010` eight and `2026-01-02` a date.
"""

import json
import re
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from difflib import SequenceMatcher
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import BaseConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLWarning
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.reader import ReaderError

from megabpdec.config.names import PHASE_NAME, flatten_settings, split_phase
from megabpdec.config.phases import overlaid, phase_names, with_divided_budgets, with_phases
from megabpdec.config.schema import (
    GROWN_SETTINGS,
    PROPERTY_SETTINGS,
    SHAPE_SETTINGS,
    Config,
    DecoderConfig,
    ObjectiveConfig,
)
from megabpdec.config.validation import validated
from megabpdec.errors import UserError
from megabpdec.utils.text import decode

T = TypeVar("T")
FlatSettings = dict[str, Any]  # by dotted name

PRESETS = Path(str(resources.files("megabpdec.presets")))
DEFAULTS = Config().flat()
SECTIONS = dict(Config().sections())
RESOLVED = "config.resolved.yaml"
MAX_BYTES = 1 << 20
MAX_DEPTH = 8
MAX_CARD_DEPTH = 32
NULLS = ("", "~", "null", "Null", "NULL")


def preset_names() -> list[str]:
    return _names_in(PRESETS)


def load_config(name: str, overrides: Sequence[str] = ()) -> Config:
    """`name` is a preset or a file. Overrides beat it, and it beats whatever it `extends`."""
    presets, files = _read_with_parents(name, Path(), depth=0)
    from_command = dict(pair for override in overrides for pair in _override_settings(override))
    _check_phases_exist(from_command, overlaid(*presets, *files))
    *layers, from_command = map(dict, with_divided_budgets([*presets, *files, from_command]))
    presets, files = layers[: len(presets)], layers[len(presets) :]
    from_user = overlaid(*files, from_command)
    settings = overlaid(_preset_settings(presets, from_user), *files, from_command)
    if settings.get("run.dir") is None:
        settings["run.dir"] = _default_run_dir(Path(name).expanduser())
    # Lowering checkpoint.keep deletes checkpoints, so on a resume only the command line may do that.
    given = from_user.keys() - {"checkpoint.keep"} | from_command.keys()
    return with_phases(settings, given)


def _override_settings(text: str) -> Iterable[tuple[str, Any]]:
    if not text.startswith("phases={"):
        return [parse_override(text)]
    phases = parse_yaml(text.removeprefix("phases="), "The value of phases")
    return [(known_setting(name, DEFAULTS), value) for name, value in flatten_settings({"phases": phases}).items()]


def _check_phases_exist(from_command: FlatSettings, from_files: FlatSettings) -> None:
    """Or a typing error would add a phase."""
    names = phase_names(from_files)
    for name in phase_names(from_command) if names and "phases" not in from_command else ():
        if name not in names:
            raise UserError(f"There is no phase {name}. The phases are {', '.join(names)}. Add new ones in a file.")


def _preset_settings(presets: list[FlatSettings], from_user: FlatSettings) -> FlatSettings:
    """Merges the presets, and leaves out what they say about another model than the one that is asked for."""
    merged = overlaid(*presets)
    changed = {name for name, value in from_user.items() if name in merged and value != merged[name]}
    dropped: Collection[str] = ()
    if (merged | from_user).get("model.init_from"):
        # The shape is that model's. Only a later run's own preset may change a property, such as RoPE's theta.
        later = [preset for preset in presets if preset.get("model.init_from")]
        kept = {name for name in PROPERTY_SETTINGS if any(f"model.{name}" in preset for preset in later)}
        if _is_true((merged | from_user).get("model.grow")):
            kept |= set(GROWN_SETTINGS) - ({"mlp"} if "model.hidden" in changed else set())
        dropped = set(SHAPE_SETTINGS) - kept
    elif "model.family" in changed:
        dropped = ("mlp", "export_as", *PROPERTY_SETTINGS)
    elif "model.hidden" in changed:
        dropped = ("mlp",)
    was_rtd, is_rtd = (each.get("objective.kind") == "rtd" for each in (merged, merged | from_user))
    if was_rtd != is_rtd:  # these describe a generator in one case, and the encoder in the other
        dropped = {
            *dropped,
            *(name for name in merged if name.startswith(("decoder.", "objective.hide", "objective.mask_"))),
        }
    for size in ("layers", "hidden"):  # a generator's follow from the encoder's, or from the one that is continued
        if (merged | from_user).get("model.init_from") or f"model.{size}" in changed:
            dropped = {*dropped, f"generator.{size}"}
    return {name: value for name, value in merged.items() if name.removeprefix("model.") not in dropped}


def _is_true(value: Any) -> bool:
    return validated(Config, {"model.grow": value or False, "model.init_from": "any"}).model.grow


def _read_with_parents(name: str, beside: Path, depth: int) -> tuple[list[FlatSettings], list[FlatSettings]]:
    """Follows `extends`. Returns the settings of each preset and of each of the user's files, parents first."""
    if depth > MAX_DEPTH:
        raise UserError(f"{name} is more than {MAX_DEPTH} `extends` deep. Do the files extend each other?")
    path = find_yaml(name, PRESETS, beside, "preset")
    content = read_yaml(path, "sections such as `data:` and `model:`")
    parent = content.pop("extends", None)
    if not isinstance(parent, str | None):
        raise UserError(f"{path}: `extends` takes one preset or file.")
    presets, files = _read_with_parents(parent, path.parent, depth + 1) if parent else ([], [])
    own = {}
    for setting, value in flatten_settings(content, str(path)).items():
        is_empty_section = value is None and split_phase(setting)[1] in SECTIONS
        is_stale = setting == "run.dir" and path.name == RESOLVED  # earlier releases stored it, and this may be a copy
        if not is_empty_section and not is_stale:
            own[known_setting(setting, DEFAULTS, f" in {path}")] = value
    return ([*presets, own], files) if name in preset_names() else (presets, [*files, own])


def _default_run_dir(config: Path) -> str:
    """Given the resolved config inside a run's folder, `train` resumes that run."""
    if config.name == RESOLVED and any(config.with_name(name).exists() for name in ("status.json", "checkpoints")):
        return str(config.parent)
    return f"runs/{config.stem}"


def parse_override(text: str, known: Collection[str] = DEFAULTS) -> tuple[str, Any]:
    setting, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"`{text}` is not an override. Write key=value, such as train.steps=1000.")
    if not value:  # most likely a shell variable that isn't set
        raise UserError(f"`{text}` has no value. To unset it, write {setting}=null.")
    if value.startswith(("[", "{")):
        return known_setting(setting, known), parse_yaml(value, f"The value of {setting}")
    return known_setting(setting, known), None if value in NULLS else value


MIN_SIMILARITY = 0.75  # lets two letters of four be swapped
# What Megatron-LM, torchtitan and transformers call our settings.
USUAL_NAMES = {
    "data.seq_len": "seq_length max_seq_length max_length sequence_length",
    "model.family": "model_type",
    "model.layers": "num_layers n_layers num_hidden_layers",
    "model.hidden": "hidden_size dim d_model",
    "model.heads": "num_heads n_heads num_attention_heads",
    "model.mlp": "ffn_hidden_size intermediate_size hidden_dim",
    "model.max_positions": "max_position_embeddings",
    "model.norm": "normalization norm_type",
    "model.norm_eps": "layer_norm_eps rms_norm_eps norm_epsilon",
    "model.activation": "hidden_act hidden_activation",
    "model.gated_mlp": "swiglu geglu",
    "model.lm_head_bias": "classifier_bias",
    "model.logit_bias": "decoder_bias",
    "model.kv_heads": "num_key_value_heads num_query_groups n_kv_heads",
    "model.positions": "position_embedding_type",
    "model.rope_theta": "global_rope_theta rotary_base rope_base rope_parameters theta",
    "model.window": "local_attention sliding_window window_size attention_window",
    "model.layer_types": "global_attn_every_n_layers sliding_window_pattern",
    "model.token_types": "type_vocab_size",
    "model.head_activation": "classifier_activation",
    "model.tie_embeddings": "tie_word_embeddings untie_embeddings_and_output_weights",
    "model.layer_groups": "num_hidden_groups",
    "model.layers_per_group": "inner_group_num",
    "model.dropout": "hidden_dropout_prob attention_probs_dropout_prob attention_dropout embedding_dropout mlp_dropout",
    "objective.rate": "mask_prob mlm_probability",
    "train.steps": "train_iters max_steps",
    "train.tokens": "max_tokens train_tokens max_duration",
    "train.epochs": "num_train_epochs max_epochs",
    "train.batch_rampup": "rampup_batch_size batch_size_warmup_tokens",
    "train.global_batch": "batch_size global_batch_size",
    "train.micro_batch": "micro_batch_size local_batch_size per_device_train_batch_size gradient_accumulation_steps",
    "train.recompute": "activation_checkpointing gradient_checkpointing recompute_activations",
    "train.validate_every": "eval_interval eval_steps",
    "optimizer.lr": "learning_rate",
    "optimizer.warmup": "warmup_steps warmup_ratio lr_warmup_iters",
    "optimizer.clip": "clip_grad max_grad_norm max_norm",
    "parallel.tensor": "tp tensor_model_parallel_size tensor_parallel_degree",
    "parallel.pipeline": "pp pipeline_model_parallel_size pipeline_parallel_degree",
    "checkpoint.every": "save_interval save_steps",
    "run.dir": "output_dir",
}


def did_you_mean(name: str, known: Collection[str]) -> str:
    """A sentence for an error if `name` is a near miss (a typo, a wrong section, another library's name), or none."""
    name = name[:100].lower().replace("-", "_")
    last = name.rpartition(".")[2]

    def similarity(candidate: str) -> tuple[float, float]:
        ours = candidate.lower().replace("-", "_")
        if last in (ours.replace(".", "_"), *USUAL_NAMES.get(candidate, "").split()):
            return 1, 1
        # The last parts decide, since all the settings of a section look alike as a whole.
        return SequenceMatcher(None, last, ours.rpartition(".")[2]).ratio(), SequenceMatcher(None, name, ours).ratio()

    near = [candidate for candidate in known if similarity(candidate)[0] >= MIN_SIMILARITY]
    return f" Did you mean {max(near, key=similarity)}?" if near else ""


def known_setting(setting: str, known: Collection[str], where: str = "") -> str:
    prefix, name = split_phase(setting)
    if setting in known or (known is DEFAULTS and re.fullmatch(rf"phases(\.{PHASE_NAME})?", setting)):
        return setting
    if prefix and known is DEFAULTS:
        if name.partition(".")[0] == "phases":
            raise UserError(f"{prefix[:-1]}{where} has phases of its own. List all the phases side by side.")
        return prefix + known_setting(name, known, f" in {prefix[:-1]}{where}")
    in_section = [name for name in known if name.startswith(f"{setting}.")]
    hint = f" That is a section, with settings such as {in_section[0]}." if in_section else did_you_mean(setting, known)
    listing = f" The settings are {'listed in docs/config.md' if known is DEFAULTS else ', '.join(known)}."
    raise UserError(f"Unknown setting {setting}{where}.{hint or listing}")


def choose(table: Mapping[str, T], name: str, setting: str) -> T:
    """Looks up a setting's value in a table of variants, such as the model families or the optimizers."""
    if name not in table:
        hint = did_you_mean(name, table)
        raise UserError(f"{setting} can't be {name[:100]!r}.{hint} The choices are {', '.join(table)}.")
    return table[name]


def find_yaml(name: str, shipped: Path, beside: Path, kind: str) -> Path:
    """The file of that name in the package's folder `shipped`, or else `name` as a path relative to `beside`."""
    names = _names_in(shipped)
    path = shipped / f"{name}.yaml" if name in names else beside / Path(name).expanduser()
    if not path.exists() or path.is_dir():
        hint = did_you_mean(name.removesuffix(".yaml"), names)
        raise UserError(f"{path} is neither a file nor a {kind}.{hint} The choices are {', '.join(names)}.")
    return path


def _names_in(folder: Path) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.yaml"))


def read_yaml(path: Path, expected: str) -> dict[str, Any]:
    with path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES:,} bytes, so it isn't a config.")
    content = parse_yaml("".join(decode([raw])), str(path)) or {}
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold {expected}.")
    return content


def parse_yaml(text: str, origin: str, is_config: bool = True) -> Any:
    """Lists, dicts, strings and None. Unlike a config, a model card may repeat a key and be deeply nested."""
    reader, max_depth = YAML(typ="base", pure=True), MAX_DEPTH if is_config else MAX_CARD_DEPTH
    reader.Constructor, reader.max_depth, reader.allow_duplicate_keys = _TextOrNull, max_depth + 1, not is_config
    try:
        with warnings.catch_warnings(action="ignore", category=YAMLWarning):  # of a reused anchor, which YAML allows
            return reader.load(text)
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(f"{origin}, line {line} is not UTF-8 text. Save it as UTF-8.") from None
    except (AssertionError, OverflowError, TypeError) as error:  # a bad %YAML version or escape, or a list as a key
        raise UserError(f"{origin} is not valid YAML: {error}.") from None
    except MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = f"nested more than {max_depth} deep" if isinstance(error, MaxDepthExceededError) else error.problem
        raise UserError(f"{origin}{where} is not valid YAML: {problem[:200]}.") from None


class _TextOrNull(BaseConstructor):
    def construct_scalar(self, node: Any) -> Any:
        return None if not node.style and node.value in NULLS else node.value

    def construct_document(self, node: Any) -> Any:
        _expanded_size(node, {})
        return super().construct_document(node)


def _expanded_size(node: Node, sizes: dict[Node, int]) -> int:
    """Refuses aliases that expand without bound, which the library doesn't. `sizes` holds the nodes seen so far."""
    if isinstance(node, ScalarNode):
        return 1 + len(node.value)
    if node not in sizes:
        sizes[node] = MAX_BYTES + 1  # what a node that contains itself will find
        size = 1
        for entry in node.value:
            size += sum(_expanded_size(part, sizes) for part in (entry if isinstance(node, MappingNode) else [entry]))
            if size > MAX_BYTES:
                problem = f"its aliases expand to more than {MAX_BYTES:,} characters"
                raise MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        sizes[node] = size
    return sizes[node]


def as_override(setting: str, value: Any) -> str:
    return f"{setting}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"


def as_overrides(config: Config) -> list[str]:
    """The overrides that turn an empty config into this one, except `run.dir`. Given defaults are included."""
    objective, decoder = ObjectiveConfig(kind=config.objective.kind), DecoderConfig(kind=config.decoder.kind)
    defaults = Config().model_copy(update={"objective": objective, "decoder": decoder}).flat()  # some follow the kind
    defaults |= {setting: DEFAULTS[setting] for setting in ("objective.kind", "decoder.kind")}
    settings, given = config.flat(), config.given
    stated = {name: settings[name] for name in settings if defaults.get(name, ...) != settings[name] or name in given}
    return [as_override(name, value) for name, value in stated.items() if name != "run.dir"]


def with_stored(config: Config, stored: Mapping[str, Any], settings: Collection[str]) -> Config:
    """`config` with the stored values of `settings`. Equal values are taken too, to keep version 1's 1.0 one step."""
    now = config.flat()
    taken = [name for name in now.keys() & stored.keys() if name in settings or _same(stored[name], now[name])]
    merged = now | {name: stored[name] for name in taken}
    for prefix in (f"phases.{phase}." for phase in config.phases):  # a phase has only the settings that it states
        own = {name: merged.pop(name) for name in now if name.startswith(prefix)}
        merged |= {name: value for name, value in own.items() if name not in settings}
        merged |= {name: value for name, value in stored.items() if name.startswith(prefix) and name in settings}
    return validated(Config, merged).with_given(config.given)


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """For each setting that both have and that differs, a description of the change."""
    changed = [name for name in new if name in old and not _same(old[name], new[name])]
    return {name: f"{name} (was {old[name]}, now {new[name]})" for name in changed}


def _same(old: Any, new: Any) -> bool:
    if isinstance(old, dict):  # order counts, since a mixture assigns samples by it
        return bool(old == new) and list(old) == list(new)
    return bool(old == new) and (type(old), type(new), old) != (float, int, 1)  # the whole run, and now one step
