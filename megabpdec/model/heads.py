"""The heads, which compute the losses: the LM head, and the sentence-pair head for NSP and SOP."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megabpdec.model.architecture import Architecture
from megabpdec.model.layers import Linear, activate, build_norm, pick
from megabpdec.objectives.batch import NO_LABEL, Batch
from megabpdec_kernels.cross_entropy import Scores, linear_cross_entropy

# Named sums over a micro-batch's targets. "loss" is the weighted total, which is the one to differentiate.
Sums = dict[str, Tensor]


class OutputLayer(nn.Linear):
    """The projection onto the vocabulary and the cross-entropy, in chunks so that the logits never exist at once."""

    is_fused = False

    def forward(self, hidden: Tensor, labels: Tensor, weights: Tensor) -> Scores:  # type: ignore[override]
        return linear_cross_entropy(hidden, self.weight, self.bias, labels, weights, self.is_fused)


class Mix(nn.Module):
    """BPDec's random mix (`decoder.mix`). It is a module so that sequence parallelism can replace it."""

    def forward(self, encoded: Tensor, decoded: Tensor, from_decoder: Tensor) -> Tensor:
        return torch.lerp(encoded, decoded, from_decoder[:, None].to(encoded.dtype))


class LMHead(nn.Module):
    """Predicts the targets, and no other tokens, from the encoder's and the decoder's outputs for them."""

    def __init__(self, architecture: Architecture, follows_decoder: bool) -> None:
        super().__init__()
        hidden, width, bias = architecture.hidden, architecture.output_width, architecture.lm_head_bias
        self.activation = architecture.activation_in_head
        has_decoder_norm = architecture.pre_norm and follows_decoder and architecture.has_decoder_norm
        self.decoder_norm = build_norm(architecture, present=has_decoder_norm)
        self.mix = Mix()
        kind, middle = architecture.lm_head, architecture.lm_head_size
        self.dense = None if kind == "none" else Linear(hidden, middle or width, bias)
        self.second_dense = Linear(middle, width, bias) if kind == "two_layer" else None
        self.norm = build_norm(architecture, present=kind == "dense_norm", width=width)
        self.vocabulary = OutputLayer(width, architecture.vocab_size, architecture.logit_bias)

    def forward(self, encoded: Tensor | None, decoded: Tensor, batch: Batch) -> Sums:
        """`encoded` is None in an encoder-decoder, whose encoder has no output for the targets."""
        weights = batch.labels != NO_LABEL
        if batch.term_weights is not None:
            terms = batch.target_terms
            weights = weights * (batch.term_weights[0] if terms is None else pick(batch.term_weights, terms))

        def score(hidden: Tensor) -> Scores:
            return self.vocabulary(self.transform(hidden), batch.labels, weights)

        decoded = self.decoder_norm(decoded)
        if self.training:
            total, losses, _ = score(decoded if encoded is None else self.mix(encoded, decoded, batch.from_decoder))
            return {"loss": total} | _sum_by_objective("loss", losses, batch)
        with torch.no_grad():  # validation scores the decoder and the encoder separately, without the mix
            total, losses, is_correct = score(decoded)
            encoder_losses = losses * torch.nan if encoded is None else score(encoded).losses
        assert is_correct is not None
        return {
            "loss": total,
            **_sum_by_objective("loss", losses, batch),
            **_sum_by_objective("encoder_loss", encoder_losses, batch),
            "mask_loss": (losses * batch.masked).sum(),
            "mask_accuracy": (batch.masked & is_correct).sum(),
        }

    def transform(self, hidden: Tensor) -> Tensor:
        for dense in (self.dense, self.second_dense):
            if dense is not None:
                hidden = activate(dense(hidden), self.activation)
        return self.norm(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        """The full logits, for inference on a model that isn't sharded."""
        return F.linear(self.transform(hidden), self.vocabulary.weight, self.vocabulary.bias)


class PairHead(nn.Module):
    """Predicts from the encoder's output for [CLS] whether the second segment follows the first."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.pooler = nn.Linear(architecture.hidden, architecture.hidden)
        self.classifier = nn.Linear(architecture.hidden, 2)

    def forward(self, encoded: Tensor, batch: Batch, sums: Sums) -> Sums:
        """Returns the LM head's `sums` with this head's added."""
        assert batch.pair_labels is not None
        logits = self.classifier(self.pooler(encoded).tanh())
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        loss = F.cross_entropy(logits, batch.pair_labels, ignore_index=NO_LABEL, reduction="sum")
        return sums | {
            "loss": sums["loss"] + loss * (1 if batch.term_weights is None else batch.term_weights[-1]),
            f"loss/{batch.terms.pair}": loss,
            "pair_accuracy": (logits.argmax(1) == batch.pair_labels).sum(),
        }


def _sum_by_objective(name: str, losses: Tensor, batch: Batch) -> Sums:
    terms = batch.target_terms
    return {
        f"{name}/{objective}": (losses if terms is None else losses * (terms == index)).sum()
        for index, objective in enumerate(batch.terms.objectives)
    }
