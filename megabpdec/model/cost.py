"""The arithmetic that each layer really does, in its forward pass. Embeddings only look rows up, and count as free."""

from megabpdec.config.schema import Config
from megabpdec.model.architecture import Architecture
from megabpdec.objectives.batch import Batch

PASSES = 3  # the backward pass costs two forward passes


def forward_flops(architecture: Architecture, config: Config) -> dict[str, float]:
    """Expected for each token of a full row, by layer and in order."""
    objective = config.objective
    unseen = objective.rate * {"targets": 1, "mask": objective.mask_share, "none": 0}[objective.hide]
    keys = [config.data.seq_len * (1 - unseen * (1 - share)) for share in (0, *config.decoder.shares)]
    return _by_layer(architecture, 1, objective.rate, keys, objective.rate * keys[-1])


def training_flops(architecture: Architecture, batch: Batch) -> float:
    """Needed by a batch that is still on the host. Filler and recomputation don't count."""
    pairs, target_pairs = batch.limits.numpy().sum(1).tolist(), int(batch.target_limits.numpy().sum())
    layers = _by_layer(architecture, batch.counts["tokens"], batch.counts["targets"], pairs, target_pairs)
    return PASSES * sum(layers.values())


def _by_layer(
    architecture: Architecture, tokens: float, targets: float, pairs: list[float], target_pairs: float
) -> dict[str, float]:
    """`pairs` counts each query with each key that it sees: in the encoder, then in each decoder layer."""
    hidden = architecture.hidden
    mlp = (3 if architecture.is_modern else 2) * hidden * architecture.mlp

    def block(queries: float, pairs: float) -> float:
        return 2 * (tokens * 2 * hidden**2 + queries * (2 * hidden**2 + mlp) + 2 * pairs * hidden)

    flops = {f"encoder.{index}": block(tokens, pairs[0]) for index in range(architecture.layers)}
    for index in range(architecture.decoder_layers):
        is_last = index == architecture.decoder_layers - 1
        flops[f"decoder.{index}"] = block(targets, target_pairs) if is_last else block(tokens, pairs[1 + index])
    return flops | {"head": 2 * targets * hidden * (hidden + architecture.vocab_size)}
