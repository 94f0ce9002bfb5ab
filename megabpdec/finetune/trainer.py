"""The fine-tuning loop and inference, with plain data parallelism: every rank holds the whole `transformers` model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from megabpdec.distributed.context import DistContext
from megabpdec.engine.hardware import choose_precision
from megabpdec.errors import SharedError, UserError
from megabpdec.finetune import t5
from megabpdec.finetune.settings import FinetuneSettings
from megabpdec.finetune.tasks.base import TaskHead, TaskSample
from megabpdec.model.layers import DTYPES
from megabpdec.objectives.batch import NO_LABEL
from megabpdec.optim.lr_scheduler import linear_lr_factor
from megabpdec.utils.logging import ProgressBar
from megabpdec.utils.resources import keep_freed_memory

INITIAL_LOSS_SCALE = 1024.0  # low, since fp16 skips a step for each halving of it, and these runs are short
# Limits on a micro-batch. A CPU's time grows with the tokens, padding included. A GPU prefers large ones.
MAX_CPU_PADDING = 64  # one more forward pass costs about as much as this many tokens
MAX_CPU_TOKENS = 2048  # beyond this, activations fall out of the cache
MAX_GPU_TOKENS = 32 * 512  # so that 32 texts of 8,192 tokens need little more memory than 32 of BERT's length


class ModelRunner:
    """Runs a model on padded micro-batches, in the precision that the settings ask for."""

    def __init__(self, model: Any, settings: FinetuneSettings, pad_id: int, dist_ctx: DistContext) -> None:
        self.model, self.settings, self.pad_id, self.dist_ctx = model, settings, pad_id, dist_ctx
        self.device, precision = dist_ctx.device, settings.train.precision
        self.training_precision = choose_precision(precision, self.device)
        require_precision(model.config, precision)
        if self.training_precision == "fp16" and t5.is_t5(model.config):  # `auto`, on a GPU without bf16
            self.training_precision = "fp32"
        self.scoring_precision = "fp32" if precision == "auto" else precision  # scores mustn't depend on the hardware
        if self.device.type == "cpu" and dist_ctx.world_size == 1:
            keep_freed_memory()

    def describe(self, trains: bool) -> str:
        training = f"training in {self.training_precision} with fused AdamW, " if trains else ""
        kernel = self.model.config._attn_implementation
        return f"On {self.device.type}, with {kernel} attention: {training}scoring in {self.scoring_precision}."

    def pad(self, arrays: Iterable[np.ndarray], value: int) -> Tensor:
        tensors = [torch.from_numpy(array) for array in arrays]
        return pad_sequence(tensors, batch_first=True, padding_value=value).to(self.device)

    def micro_batches(self, lengths: Sequence[int], indices: Iterable[int]) -> list[list[int]]:
        return micro_batches(lengths, indices, self.settings.train.micro_batch, self.device)

    def model_inputs(self, sequences: Iterable[np.ndarray]) -> dict[str, Tensor]:
        ids = self.pad(sequences, -1).long()
        return {"input_ids": ids.where(ids >= 0, self.pad_id), "attention_mask": (ids >= 0).long()}

    @property
    def precision(self) -> str:
        return self.training_precision if self.model.training else self.scoring_precision

    def autocast(self) -> torch.autocast:
        dtype = DTYPES[self.precision]
        return torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32)


class BaseTrainer(ModelRunner, ABC):
    """The loop and the optimizer. A subclass says how a batch gives gradients."""

    def train(self, samples: Sequence[Any], lr: float, seed: int) -> Iterator[tuple[int, float]]:
        """Yields the step and the epoch's mean loss after each epoch, the last of which may be cut short."""
        batch_size, total_steps = self.settings.train.global_batch, self.settings.total_steps(len(samples))
        steps_per_epoch = math.ceil(len(samples) / batch_size)
        batches = shuffled_batches(len(samples), batch_size, seed)
        self.model.to(self.device)
        optimizer, gradients = self._build_optimizer(), self._flatten_gradients()
        scaler = torch.amp.GradScaler(self.device.type, INITIAL_LOSS_SCALE, enabled=self.training_precision == "fp16")
        torch.manual_seed(seed + (self.dist_ctx.rank << 20))  # each rank draws its own dropout

        for steps_done in range(0, total_steps, steps_per_epoch):
            losses = []
            with ProgressBar("Fine-tuning", total_steps, "steps", steps_done, self.dist_ctx.is_main) as progress:
                for step in range(steps_done + 1, min(steps_done + steps_per_epoch, total_steps) + 1):
                    gradients.zero_()
                    loss = self._forward_backward([samples[index] for index in next(batches)], scaler)
                    if self.dist_ctx.world_size > 1:
                        dist.all_reduce(gradients)
                        dist.all_reduce(loss)
                    losses.append(loss.item())
                    if not math.isfinite(losses[-1]):
                        raise SharedError(f"The loss is {losses[-1]} at step {step}. Lower optimizer.lr from {lr:g}.")
                    step_lr = lr * linear_lr_factor(step, total_steps, self.settings.optimizer.warmup)
                    self._optimizer_step(optimizer, scaler, step_lr)
                    progress.update(step, f"loss {np.mean(losses[-20:]):.4f}")
            yield step, float(np.mean(losses))
        self.model.zero_grad()  # frees the flat buffer

    def layer_weights(self) -> list[float]:
        """Each layer's share in the mix over a frozen encoder. Empty for any other model."""
        return []

    @abstractmethod
    def _forward_backward(self, batch: Sequence[Any], scaler: torch.amp.GradScaler) -> Tensor:
        """Gradient accumulation over this rank's part of the global batch. Returns its share of the mean loss."""

    def _optimizer_step(self, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler, lr: float) -> None:
        scaler.unscale_(optimizer)
        if self.settings.optimizer.clip:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.settings.optimizer.clip)
        for group in optimizer.param_groups:
            group["lr"] = lr
        scaler.step(optimizer)
        scaler.update()

    def _build_optimizer(self) -> torch.optim.Optimizer:
        options, parameters = self.settings.optimizer, list(self.model.parameters())
        groups = [
            {"params": [weight for weight in parameters if weight.ndim > 1], "weight_decay": options.weight_decay},
            {"params": [weight for weight in parameters if weight.ndim <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, betas=options.betas, eps=options.eps, fused=True)

    def _flatten_gradients(self) -> Tensor:
        """Puts all gradients in one buffer, so one all-reduce serves even if a rank had no samples in a step."""
        parameters = list(self.model.parameters())
        sizes = [weight.numel() for weight in parameters]
        buffer = torch.zeros(sum(sizes), device=self.device)
        for weight, part in zip(parameters, buffer.split(sizes), strict=True):
            weight.grad = part.view_as(weight)
        return buffer


class FinetuneTrainer(BaseTrainer):
    """For a model with a task's head."""

    def __init__(self, model: Any, head: TaskHead, pad_id: int, uses_token_types: bool, dist_ctx: DistContext) -> None:
        super().__init__(model, head.settings, pad_id, dist_ctx)
        self.head, self.uses_token_types = head, uses_token_types
        head.after_load(output_layer(model))

    @torch.no_grad()
    def predict(self, samples: Sequence[TaskSample]) -> list[np.ndarray]:
        """Every sample's logits. The ranks share the work, and each gets the whole result."""
        self.model.to(self.device).eval()
        groups = self._micro_batches_of(samples, range(len(samples)))
        local = groups[self.dist_ctx.rank :: self.dist_ctx.world_size]
        total_tokens = sum(len(samples[index].inputs.ids) for indices in local for index in indices)
        by_index: dict[int, np.ndarray] = {}
        tokens_done = 0
        with ProgressBar("Predicting", total_tokens, "tokens", visible=self.dist_ctx.is_main) as progress:
            for indices in local:
                logits, is_token = self._forward([samples[index] for index in indices])
                by_index |= zip(indices, logits.cpu().numpy().copy(), strict=True)  # kept tensors fragment the heap
                tokens_done += int(is_token.sum())
                progress.update(tokens_done)
        for from_rank in self.dist_ctx.all_gather_object(by_index):
            by_index |= from_rank
        return [by_index[index] for index in range(len(samples))]

    def _forward_backward(self, batch: Sequence[TaskSample], scaler: torch.amp.GradScaler) -> Tensor:
        self.model.train()
        loss_terms = max(1, sum(map(self.head.loss_terms, batch)))
        total = torch.zeros((), device=self.device)
        local = range(self.dist_ctx.rank, len(batch), self.dist_ctx.world_size)
        for indices in self._micro_batches_of(batch, local):
            logits, is_token = self._forward([batch[index] for index in indices])
            targets = self.pad((batch[index].target for index in indices), NO_LABEL)
            loss = self.head.loss_sum(logits, targets, is_token) / loss_terms
            scaler.scale(loss).backward()
            total += loss.detach()
        return total

    def _micro_batches_of(self, samples: Sequence[TaskSample], indices: range) -> list[list[int]]:
        """T5's classifier needs the same number of </s> in each sample of a pass, and a text may hold that token."""
        lengths, config = [len(sample.inputs.ids) for sample in samples], self.model.config
        if not t5.has_decoder(config):
            return self.micro_batches(lengths, indices)
        by_ends: dict[int, list[int]] = {}
        for index in indices:
            by_ends.setdefault(int(np.isin(samples[index].inputs.ids, config.eos_token_id).sum()), []).append(index)
        return [group for alike in by_ends.values() for group in self.micro_batches(lengths, alike)]

    def _forward(self, samples: Sequence[TaskSample]) -> tuple[Tensor, Tensor]:
        """Returns the logits, and a mask that is False at padding."""
        inputs = self.model_inputs([sample.inputs.ids for sample in samples])
        if self.uses_token_types:
            inputs["token_type_ids"] = self.pad((sample.inputs.token_types for sample in samples), 0).long()
        return self._logits(samples, inputs), inputs["attention_mask"].bool()

    def _logits(self, samples: Sequence[TaskSample], inputs: dict[str, Tensor]) -> Tensor:
        with self.autocast():
            return self.head.logits(self.model(**inputs)).float()


def require_precision(config: Any, precision: str) -> None:
    if precision == "fp16" and t5.is_t5(config):
        raise UserError("T5's activations overflow fp16. Set train.precision to auto, bf16 or fp32.")


def output_layer(model: Any) -> nn.Linear:
    """The head's last layer. Some classes, such as CamemBERT's, list their head before their encoder."""
    base = getattr(model, "base_model", model)
    encoder = set() if base is model else set(base.modules())
    return [module for module in model.modules() if isinstance(module, nn.Linear) and module not in encoder][-1]


def shuffled_batches(num_samples: int, batch_size: int, seed: int) -> Iterator[np.ndarray]:
    """The sample indices of each global batch, epoch after epoch. An epoch's last batch may be short."""
    for epoch in count():
        order = np.random.default_rng([seed, epoch]).permutation(num_samples)
        yield from np.split(order, range(batch_size, num_samples, batch_size))


def micro_batches(
    lengths: Sequence[int], indices: Iterable[int], max_size: int, device: torch.device
) -> list[list[int]]:
    """Groups `indices` into micro-batches of samples of similar length, longest first, so that little is padding."""
    max_padding, max_tokens = (MAX_CPU_PADDING, MAX_CPU_TOKENS) if device.type == "cpu" else (math.inf, MAX_GPU_TOKENS)
    groups: list[list[int]] = []
    width = padding = 0
    for index in sorted(indices, key=lambda index: -lengths[index]):
        length = lengths[index]
        padding += width - length
        size = len(groups[-1]) + 1 if groups else 1
        if not groups or size > max_size or padding > max_padding or size * width > max_tokens:
            groups.append([])
            width, padding = length, 0
        groups[-1].append(index)
    return groups
