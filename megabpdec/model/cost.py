"""The arithmetic that each layer really does."""

from megabpdec.config.schema import Config
from megabpdec.model.architecture import Architecture


def forward_flops(architecture: Architecture, config: Config) -> dict[str, float]:
    """For each token of a full row, by layer and in order. Embeddings only look rows up, and count as free."""
    hidden, objective = architecture.hidden, config.objective
    unseen = objective.rate * {"targets": 1, "mask": objective.mask_share, "none": 0}[objective.hide]
    mlp = (3 if architecture.is_modern else 2) * hidden * architecture.mlp

    def block(unmasked: float, queries: float = 1) -> float:
        keys = config.data.seq_len * (1 - unseen * (1 - unmasked))
        return 2 * (2 * hidden**2 + queries * (2 * hidden**2 + mlp + 2 * keys * hidden))

    flops = {f"encoder.{index}": block(unmasked=0) for index in range(architecture.layers)}
    for index, share in enumerate(config.decoder.shares):
        is_last = index == architecture.decoder_layers - 1
        flops[f"decoder.{index}"] = block(share, queries=objective.rate if is_last else 1)
    return flops | {"head": 2 * objective.rate * hidden * (hidden + architecture.vocab_size)}
