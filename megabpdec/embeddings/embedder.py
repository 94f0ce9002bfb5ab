"""`Embedder` turns texts into vectors, and takes the steps of contrastive training."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megabpdec.distributed.context import DistContext
from megabpdec.embeddings.model import SentenceModel, similarities
from megabpdec.embeddings.spec import EmbeddingSpec, Role
from megabpdec.errors import UserError
from megabpdec.finetune.encoding import InputBuilder
from megabpdec.finetune.models import Backbone
from megabpdec.finetune.settings import FinetuneSettings
from megabpdec.finetune.trainer import MAX_GPU_TOKENS, BaseTrainer

log = logging.getLogger(__name__)


class Tokens(NamedTuple):
    ids: np.ndarray
    unpooled: int  # how many of them, from the start, the pooling leaves out


class ContrastiveSample(NamedTuple):
    query: Tokens
    documents: dict[int, Tokens]  # the positive and then the negatives, by a number that equal texts share
    matches: set[int]  # the numbers of the query's own text, and of every positive that it has in the training data


class TextEncoder:
    """Tokenizes texts for one embedding model, with its prompts and lengths. This needs no weights."""

    def __init__(self, backbone: Backbone, settings: FinetuneSettings) -> None:
        self.backbone, self.settings = backbone, settings
        self.seq_len = backbone.input_builder(settings.data, None).seq_len
        self.spec = EmbeddingSpec.read(backbone.folder, backbone.config.hidden_size, settings.embedding)
        if settings.data.seq_len:
            self.spec = self.spec.without_role_lengths()

    def describe(self, *roles: Role) -> str:
        prompts = (f"{role} prompt {self.spec.prompt(role)!r}" for role in roles if self.spec.prompt(role))
        prompted = ", ".join(prompts).replace("any prompt", "prompt") or "no prompt"
        return (
            f"Embedding with {' and '.join(self.spec.pooling)} pooling, {self.spec.similarity} similarity, {prompted}."
        )

    def __call__(self, texts: Sequence[str], role: Role) -> list[Tokens]:
        prompt, length = self.spec.prompt(role), self.spec.max_length(role) or self.seq_len
        builder = InputBuilder(self.backbone.backend, min(length, self.backbone.max_positions), stride=1)
        prompted = [prompt + text for text in ["", *texts]]
        examples = [(text.lower() if self.spec.lowercases else text,) for text in prompted]
        (of_prompt, _), *inputs = builder.truncated(examples)
        if len(of_prompt.ids) >= builder.seq_len:
            raise UserError(f"The prompt {prompt[:60]!r} leaves no room for a text. Raise data.seq_len.")
        unpooled = 0
        if prompt and not self.spec.pools_prompt:
            unpooled = len(of_prompt.ids) - (of_prompt.ids[-1] in self.backbone.tokenizer.special_ids)
        return [Tokens(each.ids, unpooled) for each, _ in inputs]


class Embedder(BaseTrainer):
    def __init__(self, texts: TextEncoder, dist_ctx: DistContext) -> None:
        backbone, settings = texts.backbone, texts.settings
        model = SentenceModel(backbone.load_encoder(settings.model.dropout), texts.spec, backbone.folder)
        super().__init__(model, settings, backbone.tokenizer.id_of("pad_token"), dist_ctx)
        self.tokenize = texts

    @torch.no_grad()
    def embed(self, texts: Sequence[Tokens]) -> Tensor:
        """The vectors, on the device. This rank computes them all."""
        return self._embed(texts, range(len(texts)), self._forward, is_training=False)

    @torch.no_grad()
    def embed_on_all_ranks(self, texts: Sequence[Tokens]) -> Tensor:
        """As `embed`, but the ranks share the work, and each gets the whole result."""
        with self.dist_ctx.sync_errors():
            vectors = self._embed(texts, self._share_of(texts), self._forward, is_training=False)
        return self._summed_over_ranks(vectors)

    def _forward_backward(self, batch: Sequence[ContrastiveSample], scaler: torch.amp.GradScaler) -> Tensor:
        """InfoNCE: each query must pick its positive from among all the documents of the global batch."""
        documents = {number: tokens for sample in batch for number, tokens in sample.documents.items()}
        columns = {number: column for column, number in enumerate(documents)}
        texts = [*(sample.query for sample in batch), *documents.values()]

        # The loss needs every vector before any backward pass. If the texts don't fit at once, they are run twice.
        local = self._share_of(texts)
        fits = len(batch) <= self.settings.train.micro_batch * self.dist_ctx.world_size
        fits &= sum(len(texts[index].ids) for index in local) <= MAX_GPU_TOKENS
        own = self._embed(texts, local, self._forward if fits else self._recomputed, is_training=True)
        vectors = self._summed_over_ranks(own.detach().clone()).requires_grad_()

        targets = [columns[next(iter(sample.documents))] for sample in batch]
        is_other_match = torch.zeros(len(batch), len(columns), dtype=torch.bool)
        for row, sample in enumerate(batch):
            is_other_match[row, [columns[number] for number in sample.matches & columns.keys()]] = True
        is_other_match[range(len(batch)), targets] = False
        logits = (
            similarities("cosine", vectors[: len(batch)], vectors[len(batch) :]) / self.settings.embedding.temperature
        )
        logits = logits.masked_fill(is_other_match.to(self.device), -torch.inf)
        loss = F.cross_entropy(logits, torch.tensor(targets, device=self.device))

        scaler.scale(loss).backward()
        if local:
            own.backward(vectors.grad)
        return loss.detach() / self.dist_ctx.world_size

    def _share_of(self, texts: Sequence[Tokens]) -> range:
        return range(self.dist_ctx.rank, len(texts), self.dist_ctx.world_size)

    def _summed_over_ranks(self, vectors: Tensor) -> Tensor:
        if self.dist_ctx.world_size > 1:
            dist.all_reduce(vectors)
        return vectors

    def _embed(
        self, texts: Sequence[Tokens], indices: range, forward: Callable[[list[Tokens]], Tensor], is_training: bool
    ) -> Tensor:
        """A row for each text. Those that aren't among `indices` are zero."""
        self.model.to(self.device).train(is_training)
        vectors = torch.zeros(len(texts), self.model.size, device=self.device)
        for group in self.micro_batches([len(text.ids) for text in texts], indices):
            vectors[group] = forward([texts[index] for index in group])
        if not is_training and not vectors.isfinite().all():
            raise UserError("The model's embeddings are not finite. Set train.precision=fp32, or lower optimizer.lr.")
        return vectors

    def _forward(self, texts: list[Tokens]) -> Tensor:
        unpooled = torch.tensor([text.unpooled for text in texts], device=self.device)
        with self.autocast():
            return self.model(**self.model_inputs(text.ids for text in texts), unpooled=unpooled)

    def _recomputed(self, texts: list[Tokens]) -> Tensor:
        """Activation checkpointing. It repeats the dropout masks of the devices of its tensor arguments only."""
        on_device = torch.empty(0, device=self.device)
        return checkpoint(lambda _: self._forward(texts), on_device, use_reentrant=False)
