"""Rows to padded tensors. A step's rows are drawn at random; only their split into passes follows length.

Training a model on rows, and running it over them. Every rank holds the whole model and a share of the rows.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from megabpdec.distributed.context import DistContext, SharedError
from megabpdec.engine.hardware import choose_precision
from megabpdec.finetune.tasks.base import Row, TaskHead
from megabpdec.model.layers import DTYPES
from megabpdec.objectives.batch import NO_LABEL
from megabpdec.optim.lr_scheduler import rate_share
from megabpdec.utils.logging import Pace
from megabpdec.utils.resources import keep_freed_memory

# A CPU's time goes with the tokens, padding included, and one more pass costs about this many. A GPU would
# rather have few, large passes.
CPU_PADDING = 64
CPU_TOKENS = 2048  # beyond this, activations only fall out of the cache


def shuffled_steps(rows: int, batch: int, seed: int) -> Iterator[np.ndarray]:
    """Each step's row numbers, epoch after epoch. An epoch's last step may be short."""
    for epoch in count():
        order = np.random.default_rng([seed, epoch]).permutation(rows)
        yield from np.split(order, range(batch, rows, batch))


def passes(rows: Sequence[Row], chosen: Iterable[int], most_rows: int, device: torch.device) -> list[list[int]]:
    """The chosen rows in groups of like length, longest first."""
    groups: list[list[int]] = []
    width = padding = 0
    for index in sorted(chosen, key=lambda index: -len(rows[index].inputs.ids)):
        length = len(rows[index].inputs.ids)
        padding += width - length
        size = len(groups[-1]) + 1 if groups else most_rows + 1
        if size > most_rows or (device.type == "cpu" and (padding > CPU_PADDING or size * width > CPU_TOKENS)):
            groups.append([])
            width, padding = length, 0
        groups[-1].append(index)
    return groups


def padded(arrays: Iterable[np.ndarray], fill: int, device: torch.device) -> Tensor:
    return pad_sequence([torch.from_numpy(array) for array in arrays], batch_first=True, padding_value=fill).to(device)


FIRST_LOSS_SCALE = 1024.0  # fp16 skips a step for each halving from here, and these runs are short


def output_layer(model: nn.Module) -> nn.Linear:
    return [module for module in model.modules() if isinstance(module, nn.Linear)][-1]


@dataclass
class FinetuneTrainer:
    model: Any
    head: TaskHead
    pad_id: int
    reads_types: bool
    dist_ctx: DistContext

    def __post_init__(self) -> None:
        self.settings, self.device = self.head.settings, self.dist_ctx.device
        precision = self.settings.train.precision
        self.training_precision = choose_precision(precision, self.device)
        self.scoring_precision = "fp32" if precision == "auto" else precision  # scores mustn't depend on the hardware
        if self.device.type == "cpu" and self.dist_ctx.world_size == 1:
            keep_freed_memory()
        self.head.prepare(output_layer(self.model))

    def describe(self, trains: bool) -> str:
        training = f"training in {self.training_precision} with fused AdamW, " if trains else ""
        kernel = self.model.config._attn_implementation
        return f"On {self.device.type}, with {kernel} attention: {training}scoring in {self.scoring_precision}."

    def _forward(self, rows: Sequence[Row]) -> tuple[Tensor, Tensor]:
        """The logits, and which places hold tokens."""
        ids = padded((row.inputs.ids for row in rows), -1, self.device).long()
        is_token = ids >= 0
        inputs = {"input_ids": ids.where(is_token, self.pad_id), "attention_mask": is_token.long()}
        if self.reads_types:
            inputs["token_type_ids"] = padded((row.inputs.types for row in rows), 0, self.device).long()
        dtype = DTYPES[self.training_precision if self.model.training else self.scoring_precision]
        with torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32):
            return self.head.logits(self.model(**inputs)).float(), is_token

    @torch.no_grad()
    def predict(self, rows: Sequence[Row]) -> list[np.ndarray]:
        """Every row's logits, on every rank."""
        self.model.to(self.device).eval()
        groups = passes(rows, range(len(rows)), self.settings.train.micro_batch, self.device)
        groups = groups[self.dist_ctx.rank :: self.dist_ctx.world_size]
        pace = Pace("tokens scored", sum(len(rows[index].inputs.ids) for group in groups for index in group))
        found: dict[int, np.ndarray] = {}
        done = 0
        for group in groups:
            logits, is_token = self._forward([rows[index] for index in group])
            found |= zip(group, logits.cpu().numpy().copy(), strict=True)  # kept tensors fragment the heap
            pace.note(done := done + int(is_token.sum()))
        found = {index: logits for share in self.dist_ctx.all_gather_object(found) for index, logits in share.items()}
        return [found[index] for index in range(len(rows))]

    def train(self, rows: Sequence[Row], lr: float, seed: int) -> Iterator[tuple[int, float]]:
        """Yields the step and the mean loss after each epoch, and after the last step."""
        train, options = self.settings.train, self.settings.optimizer
        per_epoch = math.ceil(len(rows) / train.global_batch)
        steps = self.settings.steps(len(rows))
        self.model.to(self.device)
        optimizer, gradients = self._optimizer(), self._one_gradient_buffer()
        scaler = torch.amp.GradScaler(self.device.type, FIRST_LOSS_SCALE, enabled=self.training_precision == "fp16")
        torch.manual_seed(seed + (self.dist_ctx.rank << 20))  # dropout
        pace, losses = Pace("steps", steps), []

        for step, chosen in zip(range(1, steps + 1), shuffled_steps(len(rows), train.global_batch, seed), strict=False):
            gradients.zero_()
            loss = self._backward([rows[index] for index in chosen], scaler)
            if self.dist_ctx.world_size > 1:
                dist.all_reduce(gradients)
                dist.all_reduce(loss)
            losses.append(loss.item())
            if not math.isfinite(losses[-1]):
                raise SharedError(f"The loss is {losses[-1]} at step {step}. Lower optimizer.lr from {lr:g}.")
            scaler.unscale_(optimizer)
            if options.clip:
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), options.clip)
            for group in optimizer.param_groups:
                group["lr"] = lr * rate_share(step, steps, options.warmup)
            scaler.step(optimizer)
            scaler.update()
            pace.note(step, f", loss {np.mean(losses[-20:]):.4f}")
            if step % per_epoch == 0 or step == steps:
                yield step, float(np.mean(losses))
                losses.clear()
        self.model.zero_grad()  # frees the buffer

    def _backward(self, rows: Sequence[Row], scaler: torch.amp.GradScaler) -> Tensor:
        """This rank's part of the step's mean loss, whose gradient it adds."""
        self.model.train()
        weight = max(1, sum(map(self.head.weight, rows)))
        total = torch.zeros((), device=self.device)
        ours = range(self.dist_ctx.rank, len(rows), self.dist_ctx.world_size)
        for group in passes(rows, ours, self.settings.train.micro_batch, self.device):
            logits, is_token = self._forward([rows[index] for index in group])
            targets = padded((rows[index].target for index in group), NO_LABEL, self.device)
            loss = self.head.loss(logits, targets, is_token) / weight
            scaler.scale(loss).backward()
            total += loss.detach()
        return total

    def _optimizer(self) -> torch.optim.Optimizer:
        options, parameters = self.settings.optimizer, list(self.model.parameters())
        groups = [
            {"params": [weight for weight in parameters if weight.ndim > 1], "weight_decay": options.weight_decay},
            {"params": [weight for weight in parameters if weight.ndim <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, betas=options.betas, eps=options.eps, fused=True)

    def _one_gradient_buffer(self) -> Tensor:
        """So that one collective sums it, even if a rank had no rows or the model leaves a weight unused."""
        parameters = list(self.model.parameters())
        sizes = [weight.numel() for weight in parameters]
        buffer = torch.zeros(sum(sizes), device=self.device)
        for weight, part in zip(parameters, buffer.split(sizes), strict=True):
            weight.grad = part.view_as(weight)
        return buffer
