"""The two ends of the model, which share the word embeddings."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megabpdec.model.architecture import Architecture
from megabpdec.model.parts import Dropout, Embedding, Site, activate, norm
from megabpdec.objectives.batch import NO_LABEL, Batch
from megabpdec_kernels.cross_entropy import Scores, linear_cross_entropy

Sums = dict[str, Tensor]  # scalars summed over a micro-batch's targets


class Embeddings(nn.Module):
    def __init__(self, architecture: Architecture, site: Site) -> None:
        super().__init__()
        hidden = architecture.hidden
        self.architecture = architecture
        self.words = Embedding(architecture.vocab_size, hidden)
        if not architecture.is_modern:
            self.positions = Embedding(architecture.position_offset + architecture.max_positions, hidden)
            self.types = Embedding(architecture.token_types, hidden)
        self.norm = norm(architecture, present=architecture.family != "megatron")
        self.dropout = Dropout(site, hidden)

    def forward(self, batch: Batch) -> Tensor:
        hidden = self.words(batch.input_ids)
        if not self.architecture.is_modern:
            positions = batch.positions + self.architecture.position_offset
            hidden = hidden + self.types(batch.token_types) + self.positions(positions)
        return self.dropout(self.norm(hidden), batch.dropout_keys)


class Vocabulary(nn.Linear):
    is_fused = False

    def forward(self, hidden: Tensor, labels: Tensor) -> Scores:  # type: ignore[override]
        return linear_cross_entropy(hidden, self.weight, self.bias, labels, labels != NO_LABEL, self.is_fused)


class Mix(nn.Module):
    def forward(self, encoded: Tensor, decoded: Tensor, from_decoder: Tensor) -> Tensor:
        return torch.lerp(encoded, decoded, from_decoder[:, None].to(encoded.dtype))


class Head(nn.Module):
    """Predicts the targets, and only them, from the encoder's and the decoder's rows for them."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.decoder_norm = norm(architecture, present=architecture.norm_first and architecture.decoder_layers > 0)
        self.mix = Mix()
        self.dense = nn.Linear(architecture.hidden, architecture.hidden, bias=not architecture.is_modern)
        self.norm = norm(architecture)
        self.vocabulary = Vocabulary(architecture.hidden, architecture.vocab_size)

    def transform(self, hidden: Tensor) -> Tensor:
        return self.norm(activate(self.dense(hidden), self.architecture.activation_in_head))

    def logits(self, hidden: Tensor) -> Tensor:
        """All of them, which training never holds. For a model that isn't sharded."""
        return F.linear(self.transform(hidden), self.vocabulary.weight, self.vocabulary.bias)

    def forward(self, encoded: Tensor, decoded: Tensor, batch: Batch) -> Sums:
        def score(hidden: Tensor) -> Scores:
            return self.vocabulary(self.transform(hidden), batch.labels)

        decoded = self.decoder_norm(decoded)
        if self.training:
            return {"loss": score(self.mix(encoded, decoded, batch.from_decoder)).total}
        with torch.no_grad():
            (total, losses, hits), of_encoder = score(decoded), score(encoded)
        return {
            "loss": total,
            "encoder_loss": of_encoder.total,
            "mask_loss": (losses * batch.masked).sum(),
            "mask_accuracy": (batch.masked & hits).sum(),
        }
