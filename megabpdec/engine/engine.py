"""A model spread over the ranks, with its optimizer. From outside, every parallel layout looks the same.

`Trainer.train_step` in training/trainer.py calls the parts of a training step, in the order in which they stand here.
"""

import math
import zlib
from collections.abc import Callable
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from megabpdec.config.schema import OptimizerConfig, ParallelConfig
from megabpdec.distributed.parallel_dims import ParallelDims
from megabpdec.distributed.pipeline import PipelineSchedule, StageModule, partition_layers
from megabpdec.distributed.replicas import find_replicas
from megabpdec.distributed.tensor_parallel import apply_tensor_parallel, gather_shards, take_shard, tensor_shardings
from megabpdec.engine.distributed_optimizer import DistributedOptimizer, LossScaler
from megabpdec.errors import SharedError
from megabpdec.model.init import Weights
from megabpdec.model.model import Task
from megabpdec.objectives.batch import Batch, LossTerms
from megabpdec.optim.build import OPTIMIZERS, parameter_groups, set_step_count

if TYPE_CHECKING:
    from megabpdec.engine.deepspeed_backend import DeepSpeedBackend


class Engine:
    def __init__(
        self,
        model: Task,
        layer_flops: dict[str, float],
        parallel_dims: ParallelDims,
        parallel: ParallelConfig,
        optimizer: OptimizerConfig,
        dtype: torch.dtype,
        num_micro_batches: int,
    ) -> None:
        """Cuts `model` down to this rank's part, and allocates it. The weights are zero until `load_weights`."""
        self.model, self.parallel_dims, self._dist_ctx = model, parallel_dims, parallel_dims.dist_ctx
        self._shardings = tensor_shardings(model)
        self._optimizer_spec = OPTIMIZERS[optimizer.name]
        self.optimizer_state_names = self._optimizer_spec.state_names(model.full_shapes)

        # Pipeline parallelism, then tensor and sequence parallelism.
        self.stages = partition_layers(layer_flops, parallel_dims.pipeline.size)
        self._replicas = find_replicas(model, self.stages, parallel_dims)
        model.keep_layers(self.stages[parallel_dims.pipeline.index])
        apply_tensor_parallel(model, parallel_dims.tensor, parallel.sequence)
        sequence_shards = parallel_dims.tensor.size if parallel.sequence else 1
        self._stage = StageModule(model, sequence_shards, dtype, self._dist_ctx.device)
        self._schedule = PipelineSchedule(parallel_dims.pipeline, self._dist_ctx.device, self._stage.empty_input)

        # Data parallelism, with ZeRO.
        self.parameters = dict(model.named_weights())
        groups = parameter_groups(model, self._replicas, optimizer, parallel_dims, parallel.sequence)
        self.backend: DistributedOptimizer | DeepSpeedBackend
        if parallel.zero == 3:
            from megabpdec.engine import deepspeed_backend  # DeepSpeed takes seconds to import

            self.backend = deepspeed_backend.DeepSpeedBackend(
                self._stage, groups, parallel_dims, parallel, optimizer, dtype, num_micro_batches
            )
        else:
            self.backend = DistributedOptimizer(self._stage, groups, parallel_dims, parallel, optimizer, dtype)
        self.optimizer_title = self.backend.optimizer_title

    def all_reduce_counts(self, batches: list[Batch]) -> Callable[[], dict[str, float]]:
        """Start summing the counts of tokens and targets over all ranks. Returns a function that waits for the sums."""
        counts = {name: math.fsum(batch.counts[name] for batch in batches) for name in batches[0].counts}
        if not self.parallel_dims.reports_loss:  # another rank counts the same batches
            counts = dict.fromkeys(counts, 0.0)
        return self._dist_ctx.all_reduce_scalars(counts)

    def forward_backward(self, batches: list[Batch], counts: dict[str, float]) -> None:
        """Gradient accumulation over this rank's micro-batches, on the 1F1B schedule if there is a pipeline.

        The loss is a mean over the targets of the global batch, which `counts` counts.
        """
        targets, factors = max(1, counts["targets"]), batches[0].terms.factors(counts)
        if len(factors) > 1:  # as multiples of a target's mean weight, which keeps them within half precision's range
            on_gpu = self._dist_ctx.device.type == "cuda"
            weights = torch.tensor([factor * targets for factor in factors.values()], pin_memory=on_gpu)
            batches = [replace(batch, term_weights=weights) for batch in batches]
        self._stage.reset(loss_weight=self.parallel_dims.data.size / targets)  # ZeRO divides by the data ranks
        self._schedule.forward_backward(batches, self.backend.module, self.backend.backward)

    def reduce_gradients(self) -> None:
        """Wait for the reduce-scatters that the backward pass began, and all-reduce replicated weights' gradients."""
        self.backend.reduce_gradients()

    def optimizer_step(self, lr: float) -> Tensor:
        """Clip the gradients, update the weights, and all-gather them.

        Returns the gradient norm before clipping, on the device. If that isn't finite, the update was skipped.
        """
        for group in self.backend.optimizer.param_groups:
            group["lr"] = lr
        return self.backend.step()

    def all_reduce_losses(self, terms: LossTerms, counts: dict[str, float]) -> dict[str, Any]:
        """The global batch's `loss`, and `loss_<term>` if it has several terms, as tensors on the device.

        With a teacher, `loss` is made of `cross_entropy` and `kl_divergence`, and each term's is its cross-entropy.
        """
        factors = terms.factors(counts)
        names = [f"loss/{name}" for name in factors]
        if terms.distilled:
            names += ["loss", *(f"kl_divergence/{name}" for name in terms.distilled)]
        sums = dict(zip(names, self._all_reduce_sums(names), strict=True))
        losses = {"loss": sum(factor * sums[f"loss/{name}"] for name, factor in factors.items())}
        if terms.distilled:
            share = sum(factors[name] * counts[f"targets/{name}"] for name in terms.distilled)
            divergence = sum(factors[name] * sums[f"kl_divergence/{name}"] for name in terms.distilled)
            losses = {
                "loss": sums["loss"] / max(1, counts["targets"]),
                "cross_entropy": losses["loss"],
                "kl_divergence": divergence / (share or math.nan),
            }
        if len(factors) > 1:
            for name in factors:
                losses[f"loss_{name}"] = sums[f"loss/{name}"] / (counts[f"targets/{name}"] or math.nan)
        return losses

    @torch.no_grad()
    def evaluate(self, batches: list[Batch], names: list[str]) -> dict[str, float]:
        """The model's named sums, and the counts to divide them by, over all ranks' batches."""
        self._stage.reset()
        self.backend.module.eval()
        self._schedule.forward_only(batches, self.backend.module)
        self.backend.module.train()
        sums = dict(zip(names, self._all_reduce_sums(names).tolist(), strict=True))
        return sums | self.all_reduce_counts(batches)()

    def register_micro_batch_hook(self, hook: Callable[[], None]) -> None:
        """`hook` is called before each micro-batch's forward pass."""
        self._stage.register_forward_pre_hook(lambda *_: hook())

    def load_weights(self, read: Weights) -> None:
        """`read` gives full tensors, of which this rank keeps its shards."""
        self._load(read, state=None)

    def load_optimizer_state(self, readers: dict[str, Weights], updates: int, loss_scaler: dict[str, float]) -> None:
        """`readers` has an entry for each of `optimizer_state_names`, or is empty to start from zeros."""
        if readers:
            for state in self.optimizer_state_names:
                self._load(readers[state], state)
        set_step_count(self.backend.optimizer, updates)
        for name in loss_scaler.keys() & self.loss_scaler.keys():
            setattr(self.backend.scaler, name, loss_scaler[name])

    def gather_weights(self) -> dict[str, Tensor]:
        """This rank's share of a checkpoint: each weight is copied, in full, to the CPU memory of exactly one rank."""
        return self._gather(state=None)

    def gather_optimizer_state(self, state: str) -> dict[str, Tensor]:
        """The named state of each weight that has it, on the rank to which `gather_weights` gives the weight."""
        return self._gather(state)

    @property
    def loss_scaler(self) -> dict[str, float]:
        """The state of fp16's loss scaler, or nothing in another precision."""
        scaler = self.backend.scaler
        return {field.name: getattr(scaler, field.name) for field in fields(LossScaler)} if scaler else {}

    def close(self) -> None:
        """Ends training. Once the engine and its model are dropped, `gc.collect()` frees their memory."""
        self.backend.close()

    def _all_reduce_sums(self, names: list[str]) -> Tensor:
        local = self._stage.sums if self.parallel_dims.tensor.index == 0 else {}  # no two stages have the same sum
        zero = torch.zeros((), dtype=torch.float64, device=self._dist_ctx.device)
        sums = torch.stack([local.get(name, zero) for name in names])
        if self._dist_ctx.world_size > 1:
            dist.all_reduce(sums)
        return sums

    def _has(self, name: str, state: str | None) -> bool:
        """Whether the optimizer keeps this state for the weight. Here and below, None stands for the weight itself."""
        return state is None or state in self._optimizer_spec.state(name, len(self.model.full_shapes[name]))

    def _load(self, read: Weights, state: str | None) -> None:
        for name, parameter in self.parameters.items():
            if self._has(name, state):
                shard = take_shard(read(name), self._shardings.get(name), self.parallel_dims.tensor)
                self.backend.write(parameter, shard.float(), state)

    def _gather(self, state: str | None) -> dict[str, Tensor]:
        dp, tp = self.parallel_dims.data, self.parallel_dims.tensor
        loads = [0] * (dp.size * tp.size)  # the elements given to each rank of this stage so far
        tensors, checksums = {}, {}
        for name in sorted(self.parameters, key=lambda name: -self.model.full_shapes[name].numel()):
            parameter, sharding, shape = self.parameters[name], self._shardings.get(name), self.model.full_shapes[name]
            writer = None  # of the stages that share a weight, the first writes it
            if self._replicas[name].stages[0] == self.parallel_dims.pipeline.index:
                writer = loads.index(min(loads))
                loads[writer] += shape.numel()
            if not self._has(name, state):
                continue
            shard = self.backend.read(parameter, state)
            if state is None and self._dist_ctx.world_size > 1:
                # Under ZeRO 1 and 2, each data-parallel rank also has its own copy to compute with.
                copies = [shard, parameter] if isinstance(self.backend, DistributedOptimizer) else [shard]
                checksums[name, tp.index if sharding else 0] = [_checksum(copy) for copy in copies]
            if writer is not None and writer // tp.size == dp.index:
                full = gather_shards(shard, shape, sharding, tp)
                if writer % tp.size == tp.index:
                    tensors[name] = full.cpu()
        if state is None:
            self._check_replicas_agree(checksums)
        return tensors

    def _check_replicas_agree(self, local: dict[tuple[str, int], list[int]]) -> None:
        """The consistency check: `local` has checksums by weight and shard, on which all their holders must agree."""
        first_seen: dict[tuple[str, int], tuple[int, list[int]]] = {}
        for rank, of_rank in enumerate(self._dist_ctx.all_gather_object(local)):
            for (name, shard_index), checksums in of_rank.items():
                first_rank, expected = first_seen.setdefault((name, shard_index), (rank, checksums))
                if checksums != expected:
                    raise SharedError(
                        f"The copies of {name} on ranks {first_rank} and {rank} have drifted apart, so this step "
                        "was not saved. Check the hardware, then run the same command to resume from the last save."
                    )


def _checksum(tensor: Tensor) -> int:
    """A CRC of the sums of each row's and each column's bits, so that the matrix needn't leave its device."""
    bits = torch.atleast_2d(tensor.detach()).view(torch.int32 if tensor.itemsize == 4 else torch.int16)
    sums = [bits.sum(dimension, dtype=bits.dtype).flatten() for dimension in (0, -1)]
    return zlib.crc32(torch.cat(sums).cpu().numpy().data)
