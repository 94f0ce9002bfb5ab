"""The decoder kinds (DECODERS) and their layers. A decoder follows the encoder during pretraining.

To add a kind, subclass `Decoder` and add it to DECODERS. The pipeline stages, the FLOP count and the memory estimate
all follow from that class.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megabpdec.config.loading import choose
from megabpdec.config.schema import Config, DecoderConfig, ModelConfig, ObjectiveConfig, is_custom
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture, AttentionSpec, generator_for
from megabpdec.model.attention import Attention, AttentionContext, AttentionContexts, TransformerBlock
from megabpdec.model.convolution import Convolution
from megabpdec.model.families import FAMILIES
from megabpdec.model.layers import Dropout, DropoutSite, Embedding, Select, build_norm, name_hash, next_seeds, pick
from megabpdec.objectives.batch import Batch
from megabpdec.objectives.registry import OBJECTIVES, lm_heads
from megabpdec.utils.plugins import blamed_on, import_named
from megabpdec_kernels.attention import Attend

# What passes from layer to layer, by name. A decoder kind may add names of its own to these:
#   "tokens"   [tokens, hidden]   the hidden state of every input token
#   "encoded"  [targets, hidden]  the encoder's output for each target
#   "decoded"  [targets, hidden]  the decoder's hidden state for each target
Activations = dict[str, Tensor]
Extent = Literal["tokens", "targets"]  # what a tensor has one vector for


class Layer(nn.Module):
    """The unit that pipeline stages are made of."""

    recomputes = False  # activation checkpointing

    def advance(self, activations: Activations, contexts: AttentionContexts) -> Activations:
        """Chooses the inputs of `forward`, calls it through `run`, and names its result."""
        raise NotImplementedError

    def run(self, *inputs: Any) -> Tensor:
        if self.recomputes and self.training:
            return checkpoint(self, *inputs, use_reentrant=False, preserve_rng_state=False)
        return self(*inputs)


class TransformerLayer(TransformerBlock, Layer):
    """Self-attention among all tokens."""

    level = 0  # of the key limits

    def advance(self, activations: Activations, contexts: AttentionContexts) -> Activations:
        context = contexts.for_tokens(self.attention.spec, self.level)
        return activations | {"tokens": self.run(activations["tokens"], context)}


class ConvolutionLayer(TransformerLayer):
    """The encoder's first layer, with DeBERTa-v2's convolution beside it."""

    def __init__(self, architecture: Architecture, site: DropoutSite, attend: Attend) -> None:
        super().__init__(architecture, site, attend, encoder_layer=0)
        self.conv = Convolution(architecture, site / "conv")

    def advance(self, activations: Activations, contexts: AttentionContexts) -> Activations:
        # Outside `run`, since a compiled look-up would add its gradients with atomics.
        outputs, context = super().advance(activations, contexts)["tokens"], contexts.for_tokens(self.attention.spec, 0)
        return activations | {"tokens": self.conv(activations["tokens"], outputs, context)}


class EncoderEnd(nn.Module):
    """The modules that `Decoder.end_encoder` uses. They belong to the stage of the encoder's last layer."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.norm = build_norm(architecture, present=architecture.pre_norm)
        self.select = Select()


class BlockPass(NamedTuple):
    """One pass through a transformer block, for counting FLOPs, memory and communication."""

    queries: Extent = "tokens"
    keys: Extent = "tokens"
    level: int = 0  # of the key limits, if the queries are tokens
    has_mlp: bool = True
    is_local: bool = False  # whether it attends within the sliding window
    is_cross: bool = False  # whether it is cross-attention, which uses no positions


class Decoder:
    """A decoder kind. By default it reads every token's encoder output. Its last layer must produce "decoded"."""

    has_blocks = True  # whether `decoder.layers` counts layers that follow the encoder
    is_custom = False
    unmasks_gradually = False  # whether this is BPDec's method
    starts_as_identity = False  # over a trained encoder: see init.with_fresh_decoder

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.num_blocks = architecture.decoder_layers if self.has_blocks else 0

    def build_encoder_layer(self, index: int, site: DropoutSite, attend: Attend) -> Layer:
        if index == 0 and self.architecture.conv_kernel:
            return ConvolutionLayer(self.architecture, site, attend)
        return TransformerLayer(self.architecture, site, attend, encoder_layer=index)

    def build_layer(self, index: int, site: DropoutSite, attend: Attend) -> Layer:
        raise NotImplementedError

    def embed(self, embeddings: nn.Module, batch: Batch) -> Activations:
        return {"tokens": embeddings(batch.input_ids, batch.positions, batch.token_types, batch.dropout_seeds)}

    def end_encoder(self, end: EncoderEnd, activations: Activations, batch: Batch) -> Activations:
        tokens = end.norm(activations["tokens"])
        encoded = end.select(tokens, batch.target_indices)
        if not self.num_blocks:
            return {"encoded": encoded, "decoded": encoded}
        return activations | {"tokens": tokens, "encoded": encoded}

    def stage_inputs(self, part: str) -> dict[str, Extent]:
        """What a pipeline stage receives if it begins in `part`: "encoder", "decoder" or "head"."""
        if part == "encoder":
            return {"tokens": "tokens"}
        if part == "decoder":
            return {"tokens": "tokens", "encoded": "targets"}
        return {"decoded": "targets", "encoded": "targets"}

    def decoder_passes(self, index: int) -> list[BlockPass]:
        return [BlockPass(level=1 + index)]

    def passes_by_layer(self) -> dict[str, list[BlockPass]]:
        """Every layer's name, in order, with the work that it does."""
        layers, is_local = self.architecture.layers, self.architecture.is_local
        encoder = {f"encoder.{index}": [BlockPass(is_local=is_local(index))] for index in range(layers)}
        return encoder | {f"decoder.{index}": self.decoder_passes(index) for index in range(self.num_blocks)}


class BPDecDecoder(Decoder):
    """More transformer layers, each of which unmasks its share of the hidden keys (`decoder.unmask`)."""

    unmasks_gradually = True
    starts_as_identity = True

    def build_layer(self, index: int, site: DropoutSite, attend: Attend) -> Layer:
        if index == self.num_blocks - 1:
            return TargetLayer(self.architecture, site, attend)
        layer = TransformerLayer(self.architecture, site, attend)
        layer.level = 1 + index
        return layer

    def decoder_passes(self, index: int) -> list[BlockPass]:
        return [BlockPass(queries="targets")] if index == self.num_blocks - 1 else super().decoder_passes(index)


class TargetLayer(TransformerBlock, Layer):
    """BPDec's last layer. It computes only the targets, since no loss depends on the other tokens' outputs."""

    def advance(self, activations: Activations, contexts: AttentionContexts) -> Activations:
        decoded = self.run(activations["tokens"], contexts.for_targets(self.attention.spec))
        return {"encoded": activations["encoded"], "decoded": decoded}


class EMDDecoder(Decoder):
    """DeBERTa's enhanced mask decoder. It has no layers of its own, and reuses the encoder's last."""

    has_blocks = False

    def build_encoder_layer(self, index: int, site: DropoutSite, attend: Attend) -> Layer:
        if index == self.architecture.layers - 1:
            return EMDLayer(self.architecture, site, attend, index)
        return super().build_encoder_layer(index, site, attend)

    def end_encoder(self, end: EncoderEnd, activations: Activations, batch: Batch) -> Activations:
        return {name: end.norm(activations[name]) for name in ("decoded", "encoded")}

    def passes_by_layer(self) -> dict[str, list[BlockPass]]:
        last = self.architecture.layers - 1
        each = BlockPass(queries="targets", is_local=self.architecture.is_local(last))
        return super().passes_by_layer() | {f"encoder.{last}": [each] * self.architecture.decoder_layers}


class EMDLayer(TransformerBlock, Layer):
    """The targets, with absolute positions added, go through this layer `decoder.layers` times."""

    def __init__(self, architecture: Architecture, site: DropoutSite, attend: Attend, encoder_layer: int) -> None:
        super().__init__(architecture, site, attend, encoder_layer)
        self.num_passes = architecture.decoder_layers
        self.decoder_positions = Embedding(architecture.max_positions, architecture.hidden)

    def advance(self, activations: Activations, contexts: AttentionContexts) -> Activations:
        batch, tokens = contexts.batch, activations["tokens"]
        context = contexts.for_targets(self.attention.spec)
        decoded = self.select(tokens, batch.target_indices) + self.decoder_positions(context.query_positions.gather())
        seeds = context.dropout_seeds
        for _ in range(self.num_passes):
            seeds = next_seeds(seeds)
            decoded = self.run(decoded, context._replace(query_indices=None, dropout_seeds=seeds), tokens)
        # Most training steps give the encoder's own output no weight, so they skip computing it.
        needs_encoded = not self.training or batch.hands_over or batch.pair_labels is not None
        return {"decoded": decoded, "encoded": self.run(tokens, context) if needs_encoded else decoded}


class CrossDecoder(Decoder):
    """The decoder of an encoder-decoder such as T5. It has inputs of its own, and there is no "encoded"."""

    def build_layer(self, index: int, site: DropoutSite, attend: Attend) -> Layer:
        return CrossAttentionLayer(self.architecture, site, attend)

    def embed(self, embeddings: nn.Module, batch: Batch) -> Activations:
        activations, ids = super().embed(embeddings, batch), batch.target_ids
        assert ids is not None
        token_types = torch.zeros_like(ids)
        decoded = embeddings(ids, batch.target_positions, token_types, batch.target_dropout_seeds)
        return activations | {"decoded": decoded}

    def end_encoder(self, end: EncoderEnd, activations: Activations, batch: Batch) -> Activations:
        return activations | {"tokens": end.norm(activations["tokens"])}

    def stage_inputs(self, part: str) -> dict[str, Extent]:
        return {"decoded": "targets"} if part == "head" else {"tokens": "tokens", "decoded": "targets"}

    def decoder_passes(self, index: int) -> list[BlockPass]:
        return [BlockPass(queries="targets", keys="targets", has_mlp=False), BlockPass("targets", is_cross=True)]


class CrossAttentionLayer(TransformerBlock, Layer):
    """Causal self-attention, cross-attention to the encoder's output, then the MLP."""

    def __init__(self, architecture: Architecture, site: DropoutSite, attend: Attend) -> None:
        super().__init__(architecture, site, attend)
        self.cross_attention_norm = build_norm(architecture)
        self.cross_attention = Attention(architecture, site / "cross_attention", attend, AttentionSpec())

    def forward(self, hidden: Tensor, causal: AttentionContext, cross: AttentionContext, source: Tensor) -> Tensor:  # type: ignore[override]
        hidden = self.sublayer(self.attention, self.attention_norm, hidden, hidden, causal)
        hidden = self.sublayer(self.cross_attention, self.cross_attention_norm, hidden, hidden, cross, source)
        return self.sublayer(self.mlp, self.mlp_norm, hidden, hidden, causal)

    def advance(self, activations: Activations, contexts: AttentionContexts) -> Activations:
        causal, cross = contexts.for_seq2seq(self.attention.spec)
        return activations | {"decoded": self.run(activations["decoded"], causal, cross, activations["tokens"])}


class CustomDecoder(Decoder):
    """Layers of the user's class, named as `decoder.kind=module:name`. Each is assumed to cost what a block does."""

    is_custom = True

    def build_layer(self, index: int, site: DropoutSite, attend: Attend) -> Layer:
        return CustomLayer(self.architecture, site, attend, level=1 + index)


class NoDecoder(Decoder):
    """A discriminator's: its head reads the encoder's output for every token."""

    def end_encoder(self, end: EncoderEnd, activations: Activations, batch: Batch) -> Activations:
        return {"tokens": end.norm(activations["tokens"])}

    def stage_inputs(self, part: str) -> dict[str, Extent]:
        return {"tokens": "tokens"}


CUSTOM_KIND = "own"  # how checkpoints store any `module:name`
DECODERS = {"bpdec": BPDecDecoder, "emd": EMDDecoder, "cross": CrossDecoder, CUSTOM_KIND: CustomDecoder}


def decoder_of(architecture: Architecture) -> Decoder:
    if architecture.generator:
        return NoDecoder(architecture)
    return choose(DECODERS, architecture.decoder_kind, "decoder.kind")(architecture)


def choose_decoder_kind(kind: str) -> str:
    """The name in DECODERS that this value of `decoder.kind` selects."""
    built_in = {name: name for name in DECODERS if name != CUSTOM_KIND}
    return CUSTOM_KIND if is_custom(kind) else choose(built_in, kind, "decoder.kind")


def for_pretraining(encoder: Architecture, model: ModelConfig, config: Config) -> Architecture:
    """Gives `encoder` the decoder and the heads of this run, or its generator. `model` says where it comes from."""
    if not config.objective.detects:
        return _with_decoder(replace(encoder, generator=None), model, config.decoder, config.objective)
    generator = _with_decoder(generator_for(encoder, model, config.generator), model, config.decoder, config.objective)
    return replace(
        encoder.encoder_only(),
        generator=generator,
        stops_gradient=config.generator.sharing == "gdes",
        detector_adds_cls=any(row.detector_adds_cls for row in FAMILIES.values() if row.name == encoder.family),
    )


def _with_decoder(
    encoder: Architecture, model: ModelConfig, decoder: DecoderConfig, objective: ObjectiveConfig
) -> Architecture:
    for part in objective.components.values():
        if encoder.window and part.kind in OBJECTIVES and OBJECTIVES[part.kind].shuffles_keys:
            raise UserError(
                f"objective.kind={part.kind} shuffles the keys, so it can't be used with sliding windows. "
                "Set model.window=0."
            )
    heads = lm_heads(objective)
    if len(heads) > 1 and encoder.lm_head == "none" and encoder.tie_embeddings and not encoder.logit_bias:
        raise UserError(
            "objective.mixture has several LM heads, but this model's head is only its word embeddings. "
            "Set model.tie_embeddings=false, or use one head."
        )
    kind = choose_decoder_kind(decoder.kind)
    if kind == "emd" and encoder.conv_kernel and encoder.layers == 1:
        raise UserError("decoder.kind=emd reuses the last layer, which can't be the one with model.conv_kernel.")
    if kind == CUSTOM_KIND and encoder.head_dim:
        raise UserError("A custom decoder's heads have the size model.hidden / model.heads, but this model's don't.")
    if model.init_from and "decoder" not in model.init_with:
        starts_as_identity = DECODERS[kind].starts_as_identity and decoder.layers > 0
        encoder = replace(encoder, has_decoder_norm=not (starts_as_identity and encoder.pre_norm))
    custom_decoder = import_named(decoder.kind, "decoder.kind") if kind == CUSTOM_KIND else None
    with_decoder = replace(encoder, decoder_layers=decoder.layers, decoder_kind=kind, custom_decoder=custom_decoder)
    return replace(with_decoder, has_pair_head=objective.pair != "none", lm_heads=heads)


# The rest of this file runs the user's class for CustomDecoder.
USE_OUR_DROPOUT = "Call `tools.dropout` instead, which gives the same mask on every layout and after a resume"


class CustomLayer(Layer):
    """Wraps the user's module. It is never sharded: every tensor-parallel rank runs it on every token."""

    def __init__(self, architecture: Architecture, site: DropoutSite, attend: Attend, level: int) -> None:
        super().__init__()
        self.attend, self.spec = attend, architecture.attention_spec(None)
        self.level, self.is_last = level, level == architecture.decoder_layers
        self.own = build_custom_module(architecture, site.name, site.seed)  # checkpoints store the name `own`
        self.weight_dropout = Dropout(site / "weights", architecture.max_positions, architecture.heads)
        self.hidden_dropout = Dropout(site / "rows", architecture.hidden)
        self.select = Select()

    def forward(self, hidden: Tensor, context: AttentionContext) -> Tensor:
        return self.own(hidden, LayerTools(self, context))

    def advance(self, activations: Activations, contexts: AttentionContexts) -> Activations:
        tokens = activations["tokens"]
        get_rng_state = torch.get_rng_state if tokens.is_cpu else torch.cuda.get_rng_state
        rng_state = get_rng_state()
        output = self.run(tokens, contexts.for_tokens(self.spec, self.level))
        if not torch.equal(get_rng_state(), rng_state):
            raise UserError(f"{type(self.own).__name__} draws from PyTorch's generator. {USE_OUR_DROPOUT}.")
        if not torch.is_tensor(output) or output.shape != tokens.shape:
            raise UserError(f"{type(self.own).__name__} must return one tensor, of its input's shape.")
        if self.is_last:
            return {"encoded": activations["encoded"], "decoded": self.select(output, contexts.batch.target_indices)}
        return activations | {"tokens": output}


class LayerTools:
    """The second argument of a custom decoder layer. Its input holds packed sequences, each of them reordered."""

    def __init__(self, layer: CustomLayer, context: AttentionContext) -> None:
        self.positions = context.query_positions.gather()  # where each token was written in its sequence
        self._layer, self._context, self._seeds = layer, context, context.dropout_seeds

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attention within each sequence, under this layer's key limits. All are [tokens, heads, head size]."""
        context = self._context
        key, value = pick(key, context.key_indices), pick(value, context.key_indices)
        query, key = context.apply_rope(query, key)
        seeds = self._layer.weight_dropout.seeds(self._next_seeds())
        return self._layer.attend(query, key, value, context.varlen, seeds)

    def dropout(self, values: Tensor) -> Tensor:
        """Dropout at the rate `model.dropout`, with the same mask on every layout. `values` is [tokens, hidden]."""
        return self._layer.hidden_dropout(values, self._next_seeds())

    def _next_seeds(self) -> Tensor:
        self._seeds = next_seeds(self._seeds)
        return self._seeds


def build_custom_module(architecture: Architecture, layer_name: str, seed: int) -> nn.Module:
    """Calls the user's constructor, which draws the initial weights from a seed that depends on the layer's name."""
    build: Callable[..., nn.Module] | None = architecture.custom_decoder
    if build is None:
        raise UserError("This run has a custom decoder, whose code isn't in checkpoints. Pass its class as `decoder`.")
    title = f"{build.__module__}:{getattr(build, '__name__', build)}"
    with blamed_on(title), torch.device("cpu"), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(name_hash(f"{seed}/{layer_name}"))
        module = build(architecture.hidden, architecture.heads)
    if fault := _find_fault(module):
        raise UserError(f"{title} can't be a decoder layer: {fault}.")
    return module


def _find_fault(layer: object) -> str | None:
    """Each of these faults would silently make a run depend on its parallel layout or on its restarts."""
    if not isinstance(layer, nn.Module):
        return "it is not a torch.nn.Module"
    parameters = dict(layer.named_parameters())
    for name in layer.state_dict():
        if name not in parameters:
            return f"{name} is a buffer or a tied weight, which checkpoints don't hold. Use persistent=False"
    for name, parameter in parameters.items():
        if not parameter.requires_grad:
            return f"{name} is frozen. Make it a buffer with persistent=False"
    for module in layer.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd) and module.p:
            return f"nn.Dropout draws from PyTorch's generator. {USE_OUR_DROPOUT}"
        if isinstance(module, nn.MultiheadAttention | nn.RNNBase):
            return f"{type(module).__name__} would see other sequences and hidden keys. Call `tools.attend` instead"
    return None
