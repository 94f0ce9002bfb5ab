"""`HFClass`: how a `transformers` class names our tensors and our properties. classes.py lists the classes."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megabpdec.config.schema import DECODER_RULES, Activation
from megabpdec.convert.hf.weights import Tensors
from megabpdec.convert.pretrained import NameMap
from megabpdec.data.hf_folder import HFConfig
from megabpdec.model.architecture import Architecture
from megabpdec.model.families import FAMILIES, PROPERTIES

BUFFERS = (".position_ids", ".token_type_ids", ".inv_freq")  # older files hold these, and they aren't weights
DECODER_START = "decoder_start_token_id"
TANH_GELU: Activation = "gelu_pytorch_tanh"
# Ours, by each of their names in `transformers`.
ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys((TANH_GELU, "gelu_new", "gelu_fast", "gelu_python_tanh"), TANH_GELU),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "relu": "relu",
}

# The config.json keys that most classes have, by `Architecture`'s field.
SIZE_KEYS = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "mlp": "intermediate_size",
}
COMMON_KEYS = {
    "vocab_size": "vocab_size",
    "max_positions": "max_position_embeddings",
    "tie_embeddings": "tie_word_embeddings",
}


class HFClass:
    """One model type of `transformers`, with its …Model, …ForMaskedLM and other classes.

    A property that its config.json has no key for is fixed, at its value in the model type's row of FAMILIES.
    """

    model_type: str  # as in config.json, in FAMILIES and in the setting model.export_as
    class_prefix: str  # as in BertModel and BertForMaskedLM
    base_model_prefix: str  # of the bare encoder's tensors, in the files of a class with a head
    tensor_names: ClassVar[NameMap]  # an entry that begins `encoder.0.` is for a module that no other layer has
    other_tensor_names: ClassVar[dict[str, str]] = {}  # that a file may have, each with its usual name
    logit_bias_name: str | None = None  # set if the head holds that bias, and the output layer only a copy
    config_keys: ClassVar[dict[str, str]]  # by `Architecture`'s field, besides COMMON_KEYS
    dropout_keys: tuple[str, ...]  # an imported model's dropout is read from the first
    required_values: ClassVar[HFConfig] = {}  # a config with another value for one of these keys can't be imported
    constant_values: ClassVar[HFConfig] = {}  # every export has these, whatever its source had
    was_remote_code = False  # whether released models still name the code that this class replaced
    has_masked_lm = True  # whether there is a class …ForMaskedLM
    discriminator_class: str | None = None  # the one with a head that detects replaced tokens
    can_hide_keys = True  # whether a token with attention_mask=0 still gets its output, as BPDec's hidden keys do

    # The class that can `generate`, if there is one, and how its tensor names differ.
    causal_class: str | None = None
    causal_tensor_names: ClassVar[NameMap] = {}
    has_cross_attention = False  # whether the causal class can be the decoder of an EncoderDecoderModel
    # The class that is itself an encoder-decoder, if there is one.
    seq2seq_class: str | None = None

    @property
    def keys(self) -> dict[str, str]:
        return COMMON_KEYS | self.config_keys

    def to_config(self, architecture: Architecture) -> HFConfig:
        """The architecture's part of config.json. What the class can't express is left out or replaced."""
        return {key: value_of(architecture, field) for field, key in self.keys.items()} | self.constant_values

    def from_config(self, config: HFConfig) -> dict[str, Any]:
        """The fields of `Architecture` that a complete config decides. Raises ValueError for what we don't have."""
        return {field: config[key] for field, key in self.keys.items()}

    def causal_config(self, architecture: Architecture) -> HFConfig:
        """How the config of `causal_class` differs."""
        return {"is_decoder": True}

    def name_map(self, architecture: Architecture) -> NameMap:
        return self.tensor_names

    def decoder_name_map(self, architecture: Architecture) -> NameMap:
        """For the decoder of `seq2seq_class`, whose layers are then named as the encoder's would be."""
        raise NotImplementedError

    def usual_tensors(self, stored: Tensors, config: HFConfig) -> Tensors:
        """A file's weights, under the names that we write. Raises ValueError if we can't reproduce them."""
        weights = {key: tensor for key, tensor in stored.items() if not key.endswith(BUFFERS)}
        return {self.other_tensor_names.get(key, key): tensor for key, tensor in weights.items()}

    def layer_name(self, architecture: Architecture, index: int) -> str:
        """What follows the name map's `layer` in the names of an encoder layer's tensors."""
        return str(index)

    def architecture(self, fields: Mapping[str, Any]) -> Architecture:
        """The model that the class builds, given the result of `from_config`."""
        fixed = {name: getattr(FAMILIES[self.model_type], name) for name in PROPERTIES}
        values: dict[str, Any] = {**fixed, "decoder_layers": 0, **fields}
        return Architecture(export_as=self.model_type, **values)

    def has_tensor(self, name: str) -> bool:
        """Whether this class has a counterpart to one of our passthrough tensors, such as the pooler's weight."""
        return name.rpartition(".")[0] in self.tensor_names

    def bare_name(self, key: str) -> str:
        """A tensor's name in the class without a head."""
        return key.removeprefix(f"{self.base_model_prefix}.")

    def class_name(self, architecture: Architecture, has_head: bool = True) -> str:
        if not has_head:
            return f"{self.class_prefix}Model"
        with_pair_head = architecture.has_pair_head and self.has_tensor("pair.classifier.weight")
        return self.class_prefix + ("ForPreTraining" if with_pair_head else "ForMaskedLM")


def value_of(architecture: Architecture, field: str) -> Any:
    """A field's value, also where the field is None to follow another."""
    resolved = {"kv_heads": "num_kv_heads", "head_activation": "activation_in_head", "head_dim": "head_size"}
    return getattr(architecture, resolved.get(field, field))


def is_seq2seq(architecture: Architecture) -> bool:
    """Whether the model is an encoder-decoder, whose decoder is part of it and not only of its pretraining."""
    rules = DECODER_RULES.get(architecture.decoder_kind)
    return bool(rules and rules.is_seq2seq)
