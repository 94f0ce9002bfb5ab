"""The arithmetic that each layer really does, in its forward pass. Embeddings only look rows up, and count as free."""

from typing import NamedTuple

from megabpdec.config import Config
from megabpdec.model.architecture import Architecture
from megabpdec.objectives.batch import Batch
from megabpdec.objectives.registry import row_shape

PASSES = 3  # the backward pass costs two forward passes


class Work(NamedTuple):
    """A pair is a query and a key that it sees."""

    tokens: float
    targets: float
    pairs: list[float]  # at each level of key limits
    target_pairs: float
    written_pairs: float  # among a decoder's own inputs


def forward_flops(architecture: Architecture, config: Config) -> dict[str, float]:
    """Expected for each token of a full row, by layer and in order."""
    inputs, targets, seen, hidden = row_shape(config)
    length = config.data.seq_len
    keys = [length * (seen + hidden * share) for share in (0, *config.decoder.shares)]
    pairs = [inputs * count for count in keys]
    return _by_layer(architecture, Work(inputs, targets, pairs, targets * keys[-1], targets**2 * length / 2))


def training_flops(architecture: Architecture, batch: Batch) -> float:
    """Needed by a batch that is still on the host. Filler and recomputation don't count."""
    pairs, target_pairs = batch.limits.numpy().sum(1).tolist(), int(batch.target_limits.numpy().sum())
    targets, written = batch.counts["targets"], batch.target_positions
    written_pairs = 0 if written is None else targets + int(written.numpy().sum())
    work = Work(batch.counts["inputs"], targets, pairs, target_pairs, written_pairs)
    return PASSES * sum(_by_layer(architecture, work).values())


def _by_layer(architecture: Architecture, work: Work) -> dict[str, float]:
    """A layer of the user's own is taken to cost what a block does."""
    tokens, targets, pairs, target_pairs, written_pairs = work
    hidden, kind = architecture.hidden, architecture.decoder_kind
    mlp = (3 if architecture.is_modern else 2) * hidden * architecture.mlp

    def attention(queries: float, keys: float, pairs: float) -> float:
        return 4 * hidden * ((queries + keys) * hidden + pairs)

    def on_tokens(level: int) -> float:
        return attention(tokens, tokens, pairs[level]) + 2 * tokens * mlp

    on_targets = attention(targets, tokens, target_pairs) + 2 * targets * mlp
    flops = {f"encoder.{index}": on_tokens(0) for index in range(architecture.layers)}
    if kind == "emd":
        flops[f"encoder.{architecture.layers - 1}"] = architecture.decoder_layers * on_targets
    for index in range(architecture.decoder_blocks):
        if kind == "cross":
            flops[f"decoder.{index}"] = attention(targets, targets, written_pairs) + on_targets
        else:
            is_last = kind == "bpdec" and index == architecture.decoder_layers - 1
            flops[f"decoder.{index}"] = on_targets if is_last else on_tokens(1 + index)
    return flops | {"head": 2 * targets * hidden * (hidden + architecture.vocab_size)}
