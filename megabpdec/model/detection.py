"""Replaced-token detection (RTD): a generator fills in the masked tokens, and the encoder says which were replaced.

The generator is a whole masked LM, whose weights are named `generator.…`. It is on the first pipeline stage. The
encoder, which is then called the discriminator, has the generator's embedding tables: either plainly, as in ELECTRA,
or with their gradient stopped and tables of its own added, as in DeBERTa-v3.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megabpdec import _native
from megabpdec.model.architecture import Architecture
from megabpdec.model.decoders import Activations
from megabpdec.model.heads import Sums
from megabpdec.model.layers import Linear, SelectOrZero, activate, build_norm, name_hash, pick
from megabpdec.model.model import EMBEDDING_TABLES, Model, Sent
from megabpdec.objectives.batch import DISCRIMINATOR, NO_LABEL, Batch
from megabpdec_kernels.attention import Attend
from megabpdec_kernels.fusion import fuse
from megabpdec_kernels.sampling import best_candidates

GENERATOR, DETECTOR = "generator.", "detector."  # what the names of their weights begin with
# With the gradient stopped, the discriminator's table is the generator's plus this weight.
DELTAS = {table: table.removesuffix("weight") + "delta" for table in EMBEDDING_TABLES}


def generator_seed(seed: int) -> int:
    """Its layers have the names of the discriminator's, so they need another seed for their weights and dropout."""
    return name_hash(f"{seed}/generator")


class Sampler(nn.Module):
    """Draws a token for each target from the generator's softmax."""

    vocab_seeds: Tensor

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.best_candidates = best_candidates
        seeds = _native.site_seeds(0, name_hash("samples"), 1, vocab_size)  # the tokens' seeds have the run's seed
        self.register_buffer("vocab_seeds", torch.from_numpy(seeds), persistent=False)

    def forward(self, scores: Tensor, columns: Tensor) -> Tensor:
        """The sampled ids, given this rank's best candidates. Tensor parallelism compares the ranks' here."""
        return columns


class DetectorHead(nn.Module):
    """A logit for each token, which is positive if the token seems replaced."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.activation = architecture.activation
        self.select = SelectOrZero() if architecture.detector_adds_cls else None
        self.norm = build_norm(architecture, present=architecture.detector_adds_cls)
        self.dense = Linear(architecture.hidden, architecture.hidden)
        self.classifier = nn.Linear(architecture.hidden, 1)

    def forward(self, hidden: Tensor, cu_seqlens: Tensor, tokens: int) -> Tensor:
        """`tokens` counts those of all ranks, where sequence parallelism splits `hidden`."""
        if self.select:
            sequences = torch.searchsorted(cu_seqlens[1:], torch.arange(tokens, device=hidden.device), right=True)
            hidden = self.norm(hidden + self.select(hidden, pick(cu_seqlens, sequences)))
        logits = self.classifier(activate(self.dense(hidden), self.activation))[:, 0]
        return logits.to(torch.promote_types(logits.dtype, torch.float32))


class DetectionModel(Model):
    """The discriminator, which has a detector in place of the LM head, and owns its generator."""

    def _build_heads(self, attend: Attend, dropout: float, seed: int, recompute: bool) -> None:
        architecture = self.architecture
        assert architecture.generator and self.embeddings
        generator = Model(architecture.generator, attend, dropout, generator_seed(seed), recompute)
        self.generator: Model | None = generator
        self.sampler = Sampler(architecture.vocab_size)
        self.detector: DetectorHead | None = DetectorHead(architecture)
        self.head = self.pair = None
        for name, _ in list(self.embeddings.named_parameters(prefix="embeddings")):
            if name in EMBEDDING_TABLES and architecture.stops_gradient:
                self._stored_as[name] = DELTAS[name]
            elif name in EMBEDDING_TABLES:
                self._stored_as[name] = GENERATOR + name
                self.get_submodule(name.removesuffix(".weight")).weight = generator.get_parameter(name)

    def _layer_of(self, parameter_name: str) -> str:
        layer = {"generator": "embeddings", "detector": "head"}.get(parameter_name.partition(".")[0])
        return layer or super()._layer_of(parameter_name)

    def forward(self, batch: Batch, received: Sequence[Tensor] = ()) -> Sums | Sent:
        sums: Sums = {}
        weight = 1 if batch.term_weights is None else batch.term_weights[-1]
        if self.generator:
            sums, batch, is_replaced = self.generate(batch)
            generator_loss = sums.pop("loss")
        else:
            batch, (*received, is_replaced, generator_loss) = batch.for_discriminator or batch, received
        tokens = self.run_layers(batch, received)["tokens"]
        if not self.detector:
            # The generator's loss travels as a zero, which fits any precision and still brings its gradient back.
            extras = (is_replaced.to(tokens.dtype), (generator_loss - generator_loss.detach()).to(tokens.dtype))
            return Sent((tokens, *extras), sums)

        logits = self.detector(tokens, batch.cu_seqlens, len(batch.input_ids))
        is_token, is_replaced = batch.key_limits[0] > 0, is_replaced.detach().bool()  # padding sees no keys
        losses = F.binary_cross_entropy_with_logits(logits, is_replaced.to(logits.dtype), reduction="none")
        loss = (losses * is_token).sum()
        sums["loss"] = generator_loss + loss * weight
        sums[f"loss/{DISCRIMINATOR}"] = loss
        if self.training:
            return sums
        is_flagged = (logits > 0) & is_token
        counts = {"replaced": is_replaced, "flagged": is_flagged, "detected": is_flagged & is_replaced}
        return sums | {f"encoder_loss/{DISCRIMINATOR}": loss} | {name: each.sum() for name, each in counts.items()}

    def generate(self, batch: Batch) -> tuple[Sums, Batch, Tensor]:
        """The generator's sums, the discriminator's batch, and whether each of its tokens differs from the text."""
        assert self.generator and self.generator.head
        sampler, seeds = self.sampler, pick(batch.dropout_seeds, batch.target_indices)
        candidates: list[tuple[Tensor, Tensor]] = []

        def observe(logits: Tensor) -> None:
            first = sum(len(scores) for scores, _ in candidates)
            candidates.append(sampler.best_candidates(logits, seeds[first : first + len(logits)], sampler.vocab_seeds))

        activations = self.generator.run_layers(batch)
        sums = self.generator.head(activations["encoded"], activations["decoded"], batch, observe=observe)
        samples = sampler(*map(torch.cat, zip(*candidates, strict=True))).to(batch.input_ids.dtype)

        labels, batch = batch.labels, batch.for_discriminator or batch
        ids, spare = F.pad(batch.input_ids, (0, 1)), len(batch.input_ids)  # padding targets write to a spare place
        places = torch.where(labels == NO_LABEL, spare, batch.target_indices).long()
        is_replaced = torch.zeros_like(ids, dtype=torch.bool).scatter_(0, places, samples != labels)
        return sums, replace(batch, input_ids=ids.scatter_(0, places, samples)[:-1]), is_replaced[:-1]

    def _embed(self, batch: Batch) -> Activations:
        assert self.embeddings and self.generator and self.generator.embeddings
        inputs = batch.input_ids, batch.positions, batch.token_types
        with torch.no_grad():
            shared = self.generator.embeddings.look_up(*inputs) if self.architecture.stops_gradient else []
        return {"tokens": self.embeddings(*inputs, batch.dropout_seeds, shared)}

    def keep_layers(self, names: Collection[str]) -> None:
        super().keep_layers(names)
        if "embeddings" not in names:
            self.generator = None
        if "head" not in names:
            self.detector = None

    def input_shapes(self, batch: Batch, sequence_shards: int) -> list[tuple[int, ...]]:
        return [*super().input_shapes(batch, sequence_shards), (len(batch.input_ids),), ()]

    def apply_compile(self) -> None:
        super().apply_compile()
        if self.generator:
            self.generator.apply_compile()
            self.sampler.best_candidates = fuse(best_candidates)


def build_model(
    architecture: Architecture, attend: Attend, dropout: float = 0, seed: int = 0, recompute: bool = False
) -> Model:
    return (DetectionModel if architecture.generator else Model)(architecture, attend, dropout, seed, recompute)
