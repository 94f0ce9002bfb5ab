"""A model spread over the ranks, with its optimizer. From outside, every layout looks the same."""

import math
import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from megabpdec.config import Config
from megabpdec.distributed.context import SharedError
from megabpdec.distributed.parallel_dims import ParallelDims
from megabpdec.distributed.pipeline import Pipeline, StageModule, partition_layers
from megabpdec.distributed.tensor_parallel import join_shards, split_model, split_of, take_shard
from megabpdec.engine.distributed_optimizer import DistributedOptimizer
from megabpdec.model.flops import forward_flops
from megabpdec.model.init import shapes
from megabpdec.model.model import WORDS, Model
from megabpdec.objectives.batch import Batch

if TYPE_CHECKING:
    from megabpdec.engine.deepspeed_backend import DeepSpeedBackend


class Engine:
    def __init__(
        self, model: Model, config: Config, parallel_dims: ParallelDims, dtype: torch.dtype, micro_batches: int
    ) -> None:
        self.parallel_dims, self._architecture, device = (
            parallel_dims,
            model.architecture,
            parallel_dims.dist_ctx.device,
        )
        shares_tokens = config.parallel.sequence and parallel_dims.tensor.size > 1
        self.stages = partition_layers(forward_flops(model.architecture, config), parallel_dims.pipeline.size)
        model.keep_layers(self.stages[parallel_dims.pipeline.index])
        split_model(model, parallel_dims.tensor, shares_tokens)
        self._runner = StageModule(model, parallel_dims.tensor.size if shares_tokens else 1, dtype, device)
        self._pipeline = Pipeline(parallel_dims.pipeline, device, self._runner.empty_input)
        self.zero: DistributedOptimizer | DeepSpeedBackend
        if config.parallel.zero == 3:
            from megabpdec.engine import deepspeed_backend as zero3  # DeepSpeed takes seconds to import

            self.zero = zero3.DeepSpeedBackend(self._runner, config, parallel_dims, dtype, micro_batches)
        else:
            self.zero = DistributedOptimizer(self._runner, config, parallel_dims, dtype)
        self.parameters = dict(model.named_weights())

    def start_counting(self, batches: list[Batch]) -> Callable[[], dict[str, float]]:
        """Returns at once, with a function that waits for the counts of all ranks' batches."""
        mine = {name: math.fsum(batch.counts[name] for batch in batches) for name in batches[0].counts}
        return self.parallel_dims.dist_ctx.all_reduce_scalars(
            mine if self.parallel_dims.speaks_for_replica else dict.fromkeys(mine, 0.0)
        )

    def train(self, batches: list[Batch], lr: float, counts: dict[str, float] | None = None) -> dict[str, Any]:
        """One step on this rank's micro-batches: the whole step's `tokens`, `loss` and `grad_norm`.

        All but `tokens` are tensors on the device, which may still be working on them.
        """
        counts, terms = counts or self.start_counting(batches)(), batches[0].terms
        targets, factors = max(1, counts["targets"]), terms.factors(counts)
        if len(factors) > 1:  # as multiples of a target's mean weight, which keeps them within half precision's range
            is_pinned = self.parallel_dims.dist_ctx.device.type == "cuda"
            weights = torch.tensor([factor * targets for factor in factors.values()], pin_memory=is_pinned)
            batches = [replace(batch, term_weights=weights) for batch in batches]
        # ZeRO averages over the data ranks; we want the mean over the step's targets.
        self._runner.begin(loss_weight=self.parallel_dims.data.size / targets)
        for group in self.zero.optimizer.param_groups:
            group["lr"] = lr
        self._pipeline.train(batches, self.zero.module, self.zero.backward)
        grad_norm = self.zero.step()

        sums = dict(zip(factors, self._sums([f"loss/{name}" for name in factors]), strict=True))
        metrics = {"loss": sum(factor * sums[name] for name, factor in factors.items())}
        if len(factors) > 1:
            metrics |= {f"loss_{name}": sums[name] / (counts[f"targets/{name}"] or math.nan) for name in factors}
        return metrics | {"grad_norm": grad_norm, "tokens": counts["tokens"]}

    @torch.no_grad()
    def evaluate(self, batches: list[Batch], names: list[str]) -> dict[str, float]:
        """The named sums of the head, and the counts to divide them by, over all ranks' batches."""
        self._runner.begin()
        self.zero.module.eval()
        self._pipeline.evaluate(batches, self.zero.module)
        self.zero.module.train()
        return dict(zip(names, self._sums(names).tolist(), strict=True)) | self.start_counting(batches)()

    def load(self, read: Callable[[str], Tensor], moment: str | None = None) -> None:
        """Set every weight, or one moment of each, from whole tensors."""
        for name, parameter in self.parameters.items():
            shard = take_shard(read(name), split_of(name, self._architecture), self.parallel_dims.tensor)
            self.zero.write(parameter, shard.float(), moment)

    def gather(self, moment: str | None = None) -> dict[str, Tensor]:
        """A copy of every weight, or of one moment of each, whole and in the main memory of just one of the ranks.

        Gathering the weights stops the run if ranks that should hold the same one don't, to the bit.
        """
        parallel_dims, whole_shapes = self.parallel_dims, shapes(self._architecture)
        loads = [0] * (parallel_dims.data.size * parallel_dims.tensor.size)
        mine, checksums = {}, {}
        for name in sorted(self.parameters, key=lambda name: -whole_shapes[name].numel()):
            parameter, split = self.parameters[name], split_of(name, self._architecture)
            shard = self.zero.read(parameter, moment)
            if moment is None and parallel_dims.dist_ctx.world_size > 1:
                copies = [copy for copy in (shard, self.zero.working_copy(parameter)) if copy is not None]
                checksums[name, parallel_dims.tensor.index if split else 0] = list(map(_checksum, copies))
            if name == WORDS and parallel_dims.pipeline.index > 0:  # the first stage has it too
                continue
            owner = loads.index(min(loads))
            loads[owner] += whole_shapes[name].numel()
            if owner // parallel_dims.tensor.size == parallel_dims.data.index:
                whole = join_shards(shard, whole_shapes[name], split, parallel_dims.tensor)
                if owner % parallel_dims.tensor.size == parallel_dims.tensor.index:
                    mine[name] = whole.cpu()
        if moment is None:
            self._check_copies(checksums)
        return mine

    def before_each_micro_batch(self, call: Callable[[], None]) -> None:
        self._runner.register_forward_pre_hook(lambda *_: call())

    def _check_copies(self, mine: dict[tuple[str, int], list[int]]) -> None:
        first_seen: dict[tuple[str, int], tuple[int, list[int]]] = {}
        for rank, theirs in enumerate(self.parallel_dims.dist_ctx.all_gather_object(mine)):
            for key, checksums in theirs.items():
                first_rank, expected = first_seen.setdefault(key, (rank, checksums))
                if checksums != expected:
                    raise SharedError(
                        f"The copies of {key[0]} on ranks {first_rank} and {rank} have drifted apart, so this step "
                        "was not saved. Check the hardware, then run the same command to resume from the last save."
                    )

    def _sums(self, names: list[str]) -> Tensor:
        """Over all ranks, on the device."""
        dist_ctx, mine = self.parallel_dims.dist_ctx, self._runner.sums if self.parallel_dims.speaks_for_replica else {}
        zero = torch.zeros((), dtype=torch.float64, device=dist_ctx.device)
        sums = torch.stack([mine.get(name, zero) for name in names])
        if dist_ctx.world_size > 1:
            dist.all_reduce(sums)
        return sums


def _checksum(tensor: Tensor) -> int:
    """Of the sums of each row's and each column's bits, so that a matrix needn't leave its device."""
    bits = torch.atleast_2d(tensor.detach()).view(torch.int32 if tensor.itemsize == 4 else torch.int16)
    sums = [bits.sum(dimension, dtype=bits.dtype).flatten() for dimension in (0, -1)]
    return zlib.crc32(torch.cat(sums).cpu().numpy().data)
