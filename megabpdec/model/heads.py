"""The two ends of the model, which share the word embeddings."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megabpdec.model.architecture import Architecture
from megabpdec.model.layers import Dropout, DropoutSite, Embedding, Linear, activate, norm, pick
from megabpdec.objectives.batch import NO_LABEL, Batch
from megabpdec_kernels.cross_entropy import Scores, linear_cross_entropy

# Over a micro-batch's targets. `loss` is the one to differentiate, with each term at its weight.
Sums = dict[str, Tensor]


class Embeddings(nn.Module):
    def __init__(self, architecture: Architecture, site: DropoutSite) -> None:
        super().__init__()
        hidden = architecture.hidden
        self.architecture = architecture
        self.words = Embedding(architecture.vocab_size, hidden)
        if not architecture.is_modern:
            self.positions = Embedding(architecture.position_offset + architecture.max_positions, hidden)
            self.types = Embedding(architecture.token_types, hidden)
        self.norm = norm(architecture, present=architecture.family != "megatron")
        self.dropout = Dropout(site, hidden)

    def forward(self, ids: Tensor, positions: Tensor, types: Tensor, dropout_keys: Tensor) -> Tensor:
        parts, architecture = [self.words(ids)], self.architecture
        if not architecture.is_modern:
            types = types.clamp(max=architecture.token_types - 1)  # RoBERTa has one type for both parts of a pair
            parts += [self.types(types), self.positions(positions + architecture.position_offset)]
        return self.combine(parts, dropout_keys)

    def combine(self, parts: list[Tensor], dropout_keys: Tensor) -> Tensor:
        return self.dropout(self.norm(sum(parts[1:], parts[0])), dropout_keys)


class OutputLayer(nn.Linear):
    is_fused = False

    def forward(self, hidden: Tensor, labels: Tensor, weights: Tensor) -> Scores:  # type: ignore[override]
        return linear_cross_entropy(hidden, self.weight, self.bias, labels, weights, self.is_fused)


class Mix(nn.Module):
    def forward(self, encoded: Tensor, decoded: Tensor, from_decoder: Tensor) -> Tensor:
        return torch.lerp(encoded, decoded, from_decoder[:, None].to(encoded.dtype))


class LMHead(nn.Module):
    """Predicts the targets, and only them, from the encoder's and the decoder's rows for them."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        has_norm = architecture.norm_first and architecture.decoder_blocks > 0 and architecture.has_decoder_norm
        self.decoder_norm = norm(architecture, present=has_norm)
        self.mix = Mix()
        self.dense = Linear(architecture.hidden, architecture.hidden, bias=not architecture.is_modern)
        self.norm = norm(architecture)
        self.vocabulary = OutputLayer(architecture.hidden, architecture.vocab_size)

    def transform(self, hidden: Tensor) -> Tensor:
        return self.norm(activate(self.dense(hidden), self.architecture.activation_in_head))

    def logits(self, hidden: Tensor) -> Tensor:
        """All of them, which training never holds. For a model that isn't sharded."""
        return F.linear(self.transform(hidden), self.vocabulary.weight, self.vocabulary.bias)

    def forward(self, encoded: Tensor, decoded: Tensor, batch: Batch) -> Sums:
        weights = batch.labels != NO_LABEL
        if (by_term := batch.term_weights) is not None:
            weights = weights * (by_term[0] if batch.target_terms is None else pick(by_term, batch.target_terms))

        def score(hidden: Tensor) -> Scores:
            return self.vocabulary(self.transform(hidden), batch.labels, weights)

        decoded = self.decoder_norm(decoded)
        if self.training:
            total, losses, _ = score(self.mix(encoded, decoded, batch.from_decoder))
            return {"loss": total} | _by_objective("loss", losses, batch)
        with torch.no_grad():
            total, losses, hits = score(decoded)
            assert hits is not None
            has_own_inputs = batch.target_ids is not None  # the encoder then has no row for a target
            of_encoder = losses * torch.nan if has_own_inputs else score(encoded).losses
        return {
            "loss": total,
            **_by_objective("loss", losses, batch),
            **_by_objective("encoder_loss", of_encoder, batch),
            "mask_loss": (losses * batch.masked).sum(),
            "mask_accuracy": (batch.masked & hits).sum(),
        }


class PairHead(nn.Module):
    """Tells from the encoder's [CLS] whether B follows A."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.pooler = nn.Linear(architecture.hidden, architecture.hidden)
        self.classifier = nn.Linear(architecture.hidden, 2)

    def forward(self, encoded: Tensor, batch: Batch, sums: Sums) -> Sums:
        """Adds its own to the other head's sums."""
        assert batch.pair_labels is not None
        logits = self.classifier(self.pooler(encoded).tanh())
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        loss = F.cross_entropy(logits, batch.pair_labels, ignore_index=NO_LABEL, reduction="sum")
        return sums | {
            "loss": sums["loss"] + loss * (1 if batch.term_weights is None else batch.term_weights[-1]),
            f"loss/{batch.terms.pair}": loss,
            "pair_accuracy": (logits.argmax(1) == batch.pair_labels).sum(),
        }


def _by_objective(name: str, losses: Tensor, batch: Batch) -> Sums:
    terms = batch.target_terms
    return {
        f"{name}/{objective}": (losses if terms is None else losses * (terms == index)).sum()
        for index, objective in enumerate(batch.terms.objectives)
    }
