"""Growing a model (`model.grow`): the weights of a deeper or wider one that computes what a smaller one does.

The hidden state is repeated as often as it fits, and padded with the value that a norm turns into zero. The weights
that read it are split among the copies, plus noise that sums to zero over them, so that the copies get different
gradients. New heads, MLP units and layers start with outputs of zero.
"""

import logging
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megabpdec.config import Config
from megabpdec.config.schema import ModelConfig
from megabpdec.convert.hf.base import is_seq2seq
from megabpdec.convert.hf.extra_heads import as_discriminator
from megabpdec.convert.pretrained import Pretrained
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture, continued_encoder
from megabpdec.model.decoders import decoder_of
from megabpdec.model.detection import DETECTOR
from megabpdec.model.init import EMBEDDING_TABLES, Weights, random_weights, shapes
from megabpdec.model.layers import split_parts
from megabpdec.model.model import OUTPUT_MATRIX

log = logging.getLogger(__name__)

NEW = -1  # in place of the old feature that a feature copies


def grown_architecture(model: ModelConfig, small: Architecture) -> Architecture:
    """`small` with the sizes that `model.grow` asks for. Those that aren't given keep their proportions."""
    if not model.grow:
        return small
    source, hidden = model.init_from, model.hidden or small.hidden
    heads, per_group = model.heads or small.heads * hidden // small.hidden, small.heads // small.num_kv_heads
    kv_heads = model.kv_heads or (small.num_kv_heads if heads % per_group else heads // per_group)
    mlp = model.mlp or small.mlp * hidden // small.hidden
    large = replace(small, layers=model.layers or small.layers, hidden=hidden, heads=heads, kv_heads=kv_heads, mlp=mlp)

    def require_no_less(what: str, new: int, old: int, remedy: str) -> None:
        if new < old:
            raise UserError(f"model.grow can't shrink a model: {what} is {new}, and {source} has {old}. {remedy}.")

    for name in ("layers", "hidden", "heads", "mlp"):
        require_no_less(f"model.{name}", getattr(large, name), getattr(small, name), f"Raise model.{name}")
    if not (model.heads or small.head_dim) and hidden % small.head_size:
        raise UserError(
            f"model.hidden={hidden} isn't a multiple of {small.head_size}, the head size of {source}. Change it, or "
            "set model.heads."
        )
    require_no_less("model.kv_heads", kv_heads, small.num_kv_heads, "Raise model.kv_heads")
    require_no_less("the head size", large.head_size, small.head_size, "Lower model.heads, or raise model.hidden")
    require_no_less("the number of heads per key head", heads // kv_heads, per_group, "Lower model.kv_heads")
    if small.conv_kernel and (hidden > small.hidden or small.layers == 1 < large.layers):
        raise UserError(
            f"model.grow can't widen the convolution of {source}, or add layers to one that it ends in. "
            "Raise only model.mlp or, from two layers on, model.layers."
        )
    if hidden > small.hidden and small.scale_logits and small.tie_embeddings and small.lm_head == "two_layer":
        raise UserError(f"model.grow can't keep the scale of the logits of {source} at another model.hidden.")
    if large != small:
        _check_init_with(model, small, large)
    return large


def _check_init_with(model: ModelConfig, small: Architecture, large: Architecture) -> None:
    if "optimizer" in model.init_with:
        raise UserError("A grown model's weights have no optimizer state. Remove `optimizer` from model.init_with.")
    decoder = decoder_of(small)
    reads_rescaled = large.hidden > small.hidden and small.tie_embeddings and small.lm_head == "none"
    if is_seq2seq(small):  # it always grows with its decoder
        return
    if "decoder" in model.init_with and (decoder.is_custom or not decoder.has_blocks or reads_rescaled):
        raise UserError(
            f"The decoder of {model.init_from} can't grow with its encoder. Remove `decoder` from model.init_with."
        )


def grown(model: Pretrained, config: Config) -> Pretrained:
    """The model at the sizes that `model.grow` asks for. Each tensor is made when it is read."""
    small, large = model.architecture, grown_architecture(config.model, model.architecture)
    if large == small:
        if config.model.grow:
            log.warning("model.grow has no effect: no size is larger than that of %s.", model.name)
        return model
    continued_encoder(config.model, config.data.seq_len, large)  # refuses sizes that don't fit together
    if small.layer_groups and large.layers > small.layers:
        log.warning("%s shares its layers, so running them more often changes what it computes.", model.name)
    if small.has_rope and large.head_size % small.head_size:
        log.warning(
            "RoPE has other frequencies at a head size of %d than at %d, so the grown model attends differently from "
            "%s. To avoid that, keep the head size or multiply it.",
            *(large.head_size, small.head_size, model.name),
        )
    keeps_decoder, seed = "decoder" in config.model.init_with or is_seq2seq(small), config.run.seed
    widen = _Widening(small, large, random_weights(large if keeps_decoder else large.encoder_only(), seed))
    widen_head = _Widening(small, large, random_weights(as_discriminator(large, adds_cls=True), seed))
    heads = (name for name in model.passthrough if name.startswith(("pair.", DETECTOR)))
    passthrough, provenance = {name: widen_head(name, model.passthrough[name]) for name in heads}, model.provenance
    if large.hidden == small.hidden:
        passthrough = model.passthrough
    elif provenance.modules:
        log.warning("The sentence-transformers modules of %s are for its hidden size, and are left out.", model.name)
        provenance = provenance.model_copy(update={"modules": {}})
    deeper = _deepened(model.read, small, large)
    return replace(
        model,
        architecture=large,
        read=lambda name: widen(name, deeper(name)),
        passthrough=passthrough,
        optimizer_state={},
        hf_folder=None,
        provenance=provenance,
    )


def _deepened(read: Weights, small: Architecture, large: Architecture) -> Weights:
    """Adds layers on top, at the old width. They repeat the old layers in turn, with output projections of zero."""
    top = small.layers - 1

    def read_deeper(name: str) -> Tensor:
        if not name.startswith("encoder."):
            return read(name)
        _, index, inner = name.split(".", 2)
        layer, (module, _, parameter) = int(index), inner.rpartition(".")
        identity = torch.full((small.hidden,), float(parameter == "weight"))  # as a norm's gain or bias
        if small.layer_groups:  # the weights are named after other layers. Only a norm that layer 0 lacks can be new
            sharing = (old for old in range(small.layers) if small.weight_set(old) == large.weight_set(layer))
            stored = [each for old in sharing if (each := f"encoder.{old}.{inner}") in shapes(small.encoder_only())]
            return read(stored[0]) if stored else identity
        # A post-LN layer normalises its input, so the last norm's gain and bias must wait for the new last layer.
        if not small.pre_norm and module.endswith("norm") and (layer > top or (layer, module) == (top, "mlp_norm")):
            return read(f"encoder.{top}.{inner}") if (layer, module) == (large.layers - 1, "mlp_norm") else identity
        if module == "attention_norm" and layer % small.layers == 0 and not small.first_attention_norm:
            return identity
        copy = read(f"encoder.{layer % small.layers}.{inner}")
        return torch.zeros_like(copy) if layer > top and module.endswith(".output") else copy

    return read_deeper


class _Features(NamedTuple):
    """How the features of one activation in the large model follow from those in the small one."""

    sources: Tensor  # for each feature, the old one that it copies, or NEW
    fill: Literal["mean", "zero", "fresh"] = "fresh"  # the NEW features: the old ones' mean, zero, or unrelated values

    @property
    def is_fresh(self) -> Tensor:
        return (self.sources == NEW) & (self.fill == "fresh")

    def rows_for(self, weight: Tensor) -> Tensor:
        """Widens a weight or a bias that computes these features. The rows of fresh ones are left at zero."""
        filler = weight.mean(0, keepdim=True) if self.fill == "mean" else torch.zeros_like(weight[:1])
        return torch.cat([weight, filler])[self.sources]

    def columns_for(self, weight: Tensor, noise: Tensor) -> Tensor:
        """Widens a weight that reads these features. The columns of equal features sum to the old one, or to zero."""
        groups = self.sources % (weight.shape[1] + 1)  # the NEW features are the last group
        sums = F.pad(weight, (0, 1)).index_add_(1, groups, noise, alpha=-1)
        return sums[:, groups].div_(groups.bincount()[groups]).add_(noise).masked_fill_(self.is_fresh, 0)


def _placed(places: Tensor, size: int) -> _Features:
    """The old features go to `places`, and the others are fresh."""
    return _Features(torch.full((size,), NEW).index_put_((places,), torch.arange(len(places))))


def _head_features(small: Architecture, large: Architecture, old_per_group: int, per_group: int) -> _Features:
    """Each head stays in its key head's group, and each pair of its features at the nearest RoPE frequency."""
    old, new = small.head_size, large.head_size
    within = torch.arange(old)
    if small.has_rope:
        first_half = (within[: old // 2] * new + old // 2) // old
        within = torch.cat([first_half, first_half + new // 2])
    heads = _head_places(small, old_per_group, per_group)
    return _placed((heads[:, None] * new + within).flatten(), large.num_kv_heads * per_group * new)


def _head_places(small: Architecture, old_per_group: int, per_group: int) -> Tensor:
    return (torch.arange(small.num_kv_heads)[:, None] * per_group + torch.arange(old_per_group)).flatten()


class _Widening:
    """Turns a tensor of the small model's width into one of the large model's. `fresh` gives its random values."""

    def __init__(self, small: Architecture, large: Architecture, fresh: Weights) -> None:
        self.small, self.large, self.fresh = small, large, fresh
        features, self.copies = torch.arange(large.hidden), large.hidden // small.hidden
        self.is_copy = features < self.copies * small.hidden
        # No weight can give the mean of an activation function's outputs. More copies have nearly that mean.
        activated = _Features(features % small.hidden)
        hidden = _Features(activated.sources.where(self.is_copy, NEW), "mean" if small.norm == "layer_norm" else "zero")
        per_group = small.heads // small.num_kv_heads, large.heads // large.num_kv_heads
        queries, heads = _head_features(small, large, *per_group), _placed(_head_places(small, *per_group), large.heads)
        keys = _head_features(small, large, 1, 1)
        units, pooled = _placed(torch.arange(small.mlp), large.mlp), _placed(features[: small.hidden], large.hidden)
        embedded, predicted = ([], []) if small.embedding_size else ([hidden], [activated])
        self.hidden = hidden
        # By the end of a table's name: the features of its columns.
        self.tables = dict.fromkeys(EMBEDDING_TABLES, None if small.embedding_size else hidden)
        self.tables |= {"relative.embeddings.table.weight": hidden, "relative.head_bias.weight": heads}
        # By the end of a module's name: the features that each part of its rows computes, and those that it reads.
        self.modules: dict[str, tuple[list[_Features], _Features | None]] = {
            "relative.embeddings.norm": ([hidden], None),
            "relative.query": ([queries], hidden),
            "relative.key": ([queries._replace(fill="zero")], hidden),
            "embeddings.norm": (embedded, None),
            "embeddings.projection": ([hidden], None),
            "attention.qkv": ([queries, keys, keys], hidden),
            "attention.output": ([hidden], queries),
            "mlp.up": ([units] * (1 + small.gated_mlp), hidden),
            "mlp.output": ([hidden], units),
            ".conv": ([], None),  # a model that has one keeps its width
            "head.dense": ([] if small.lm_head == "two_layer" else predicted, hidden),
            "head.second_dense": (predicted, None),
            "head.norm": (predicted, None),
            "head.vocabulary": ([], hidden if small.lm_head == "none" else next(iter(predicted), None)),
            "pair.pooler": ([pooled], hidden),
            "pair.classifier": ([], pooled),
            "detector.dense": ([pooled], hidden),
            "detector.classifier": ([], pooled),
            "norm": ([hidden], None),
        }

    def __call__(self, name: str, tensor: Tensor) -> Tensor:
        if name.startswith("head."):  # a mixture's other LM heads are inside the exported one, and grow as it does
            name = ".".join(["head", *name.split(".")[-2:]])
        tensor = tensor.double()  # so that ranks with different numbers of threads round alike
        table = next((end for end in self.tables if name.endswith(end)), None)
        if not table:
            tensor = self._widen(name, tensor)
        elif features := self.tables[table]:
            tensor = features.rows_for(tensor.T).T
        return tensor.float().contiguous()

    def _widen(self, name: str, tensor: Tensor) -> Tensor:
        small, large, (module, _, parameter) = self.small, self.large, name.rpartition(".")
        rows, columns = next(sides for end, sides in self.modules.items() if module.endswith(end))
        fresh, is_qkv = self.fresh(name).double(), module.endswith(".qkv")
        parts = split_parts(tensor, (small.heads // small.num_kv_heads, 1, 1) if is_qkv else (1,) * (len(rows) or 1), 0)
        if small.scale_attention and (is_qkv or module.endswith("relative.query")):  # by the root of the head size
            parts = (parts[0] * (large.head_size / small.head_size) ** 0.5, *parts[1:])
        if rows:
            tensor = torch.cat([features.rows_for(part) for features, part in zip(rows, parts, strict=True)])
        if name.endswith("norm.weight") and rows and rows[0] is self.hidden:
            # The padding lowers the variance. Its own gains must not be zero, or it would get no gradient.
            tensor = tensor.where(self.is_copy, parts[0].mean()) * self.is_copy.double().mean().sqrt()
        if columns and parameter == "weight":
            tensor = columns.columns_for(tensor, fresh)
        if rows:
            is_fresh = [features.is_fresh for features in rows]
            if is_qkv:  # the new features of an old key head stay zero, which keeps its scores
                is_fresh[1][: small.num_kv_heads * large.head_size] = False
            tensor[torch.cat(is_fresh)] = fresh[torch.cat(is_fresh)]
        if module == self._last_before_tied_output():
            # Tied embeddings are repeated too, and would count each copy in full. A norm's output can be divided
            # among the copies. An activation function's can't, so there all but the first are zero.
            is_first = torch.arange(large.hidden) < small.hidden
            shares = self.is_copy.double() / self.copies if module.endswith("norm") else is_first
            tensor = (tensor.movedim(0, -1) * shares).movedim(-1, 0)
        if small.scale_logits and (module == self._last_before_tied_output() or name == OUTPUT_MATRIX):
            tensor = tensor * (large.output_width / small.output_width) ** 0.5
        return tensor

    def _last_before_tied_output(self) -> str | None:
        large = self.large
        if not large.tie_embeddings or large.embedding_size:
            return None
        last = "encoder_end.norm" if large.pre_norm else f"encoder.{large.owner_of_weights(large.layers - 1)}.mlp_norm"
        if is_seq2seq(large):
            last = "head.decoder_norm" if large.pre_norm else f"decoder.{large.decoder_layers - 1}.mlp_norm"
        return {"dense_norm": "head.norm", "two_layer": "head.second_dense", "none": last}[large.lm_head]
