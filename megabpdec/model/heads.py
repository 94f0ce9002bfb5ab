"""The heads, which compute the losses: the LM head, and the sentence-pair head for NSP and SOP."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megabpdec.model.architecture import Architecture
from megabpdec.model.layers import Linear, Select, activate, build_norm, pick
from megabpdec.objectives.batch import NO_LABEL, Batch
from megabpdec_kernels.cross_entropy import Observe, Scores, SoftTargets, linear_cross_entropy

# Named sums over a micro-batch's targets. "loss" is the weighted total, which is the one to differentiate.
Sums = dict[str, Tensor]

EXTRA = "extra_"  # the weights of a head that isn't exported are `head.extra_<its name>.*`


class OutputLayer(nn.Linear):
    """The projection onto the vocabulary and the cross-entropy, in chunks so that the logits never exist at once."""

    is_fused = False

    def forward(  # type: ignore[override]
        self, hidden: Tensor, labels: Tensor, weights: Tensor, soft: SoftTargets | None, observe: Observe | None
    ) -> Scores:
        return linear_cross_entropy(
            hidden, self.weight, self.bias, labels, weights, self.is_fused, soft=soft, observe=observe
        )


class Mix(nn.Module):
    """BPDec's random mix (`decoder.mix`). It is a module so that sequence parallelism can replace it."""

    def forward(self, encoded: Tensor, decoded: Tensor, from_decoder: Tensor) -> Tensor:
        return torch.lerp(encoded, decoded, from_decoder[:, None].to(encoded.dtype))


class LMHead(nn.Module):
    """Predicts the targets, and no other tokens, from the encoder's and the decoder's outputs for them.

    The exported head holds a mixture's other heads, and passes each of them its own targets.
    """

    def __init__(self, architecture: Architecture, follows_decoder: bool) -> None:
        super().__init__()
        hidden, width, bias = architecture.hidden, architecture.output_width, architecture.lm_head_bias
        self.activation, self.scale = (
            architecture.activation_in_head,
            width**-0.5 if architecture.scale_logits else None,
        )
        has_decoder_norm = architecture.pre_norm and follows_decoder and architecture.has_decoder_norm
        self.decoder_norm = build_norm(architecture, present=has_decoder_norm)
        self.mix = Mix()
        kind, middle = architecture.lm_head, architecture.lm_head_size
        self.dense = None if kind == "none" else Linear(hidden, middle or width, bias)
        self.second_dense = Linear(middle, width, bias) if kind == "two_layer" else None
        self.norm = build_norm(architecture, present=kind == "dense_norm", width=width)
        self.vocabulary = OutputLayer(width, architecture.vocab_size, architecture.logit_bias)
        self.select = Select()
        for name in architecture.lm_heads[1:]:
            self.add_module(EXTRA + name, LMHead(architecture.encoder_only(), follows_decoder=False))

    @property
    def heads(self) -> list["LMHead"]:
        """This head and the extra ones, in the order of `Architecture.lm_heads`."""
        return [self, *(child for child in self.children() if isinstance(child, LMHead))]

    def forward(
        self,
        encoded: Tensor | None,
        decoded: Tensor,
        batch: Batch,
        soft: SoftTargets | None = None,
        observe: Observe | None = None,
    ) -> Sums:
        """`encoded` is None in an encoder-decoder, whose encoder has no output for the targets.

        `observe` is shown the logits that the loss is of. It is only for a model with one head.
        """
        decoded = self.decoder_norm(decoded)
        if self.training and encoded is not None:  # validation scores the decoder and the encoder separately
            encoded, decoded = None, self.mix(encoded, decoded, batch.from_decoder)
        if not batch.group_sizes or batch.group_indices is None:
            return self._score(encoded, decoded, batch, soft, observe)

        sums: Sums = {}
        taught = 0  # the teacher's rows that earlier groups took
        for group, padded in zip(
            batch.group_sizes, batch.group_indices.split([*batch.group_sizes.values()]), strict=True
        ):
            indices, group_soft = padded.clamp(min=0), None
            if soft and group.is_distilled:
                group_soft = soft._replace(hidden=soft.hidden[taught : taught + len(indices)])
                taught += len(indices)
            assert batch.target_terms is not None
            targets = replace(
                batch,
                labels=pick(batch.labels, indices).masked_fill_(padded < 0, NO_LABEL),
                masked=pick(batch.masked, indices),
                target_terms=pick(batch.target_terms, indices),
            )
            inputs = (None if encoded is None else self.select(encoded, indices), self.select(decoded, indices))
            for name, value in self.heads[group.head]._score(*inputs, targets, group_soft).items():
                sums[name] = sums[name] + value if name in sums else value
        return sums

    def _score(
        self,
        encoded: Tensor | None,
        decoded: Tensor,
        batch: Batch,
        soft: SoftTargets | None,
        observe: Observe | None = None,
    ) -> Sums:
        weights = batch.labels != NO_LABEL
        if batch.term_weights is not None:
            terms = batch.target_terms
            weights = weights * (batch.term_weights[0] if terms is None else pick(batch.term_weights, terms))

        def score(hidden: Tensor, observe: Observe | None = None) -> Scores:
            return self.vocabulary(self.transform(hidden), batch.labels, weights, soft, observe)

        if self.training:
            total, losses, _, divergences = score(decoded, observe)
            sums = {"loss": total} | _sum_by_objective("loss", losses, batch)
            return sums if divergences is None else sums | _sum_by_objective("kl_divergence", divergences, batch)
        with torch.no_grad():
            total, losses, is_correct, _ = score(decoded, observe)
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
        return self.norm(hidden) * self.scale if self.scale else self.norm(hidden)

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
