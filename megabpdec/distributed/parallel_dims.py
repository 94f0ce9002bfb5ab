"""The process groups of data, tensor and pipeline parallelism, and which sizes of them a model allows.

Ranks are in Megatron's order: a tensor-parallel group is adjacent, then come data-parallel replicas, then stages.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megabpdec.config.schema import ParallelConfig
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture
from megabpdec.model.decoders import decoder_of

NO_GROUP = "no process group"  # not None, which PyTorch would take for all ranks


class ParallelGroup(NamedTuple):
    """A process group, and this rank's index in it."""

    index: int  # type: ignore[assignment]
    ranks: list[int]  # global ranks
    group: Any

    @property
    def size(self) -> int:
        return len(self.ranks)


@dataclass(frozen=True)
class ParallelDims:
    dist_ctx: DistContext
    tensor: ParallelGroup
    data: ParallelGroup
    pipeline: ParallelGroup
    mesh: torch.Tensor  # every rank, as [pipeline, data, tensor]

    @property
    def reports_loss(self) -> bool:
        """True on one rank of each data-parallel replica: the first tensor-parallel rank of its last stage."""
        return self.tensor.index == 0 and self.pipeline.index == self.pipeline.size - 1


def build_mesh(dist_ctx: DistContext, config: ParallelConfig) -> ParallelDims:
    """Create the process groups. Data parallelism takes the ranks that the other two leave."""
    mesh = torch.arange(dist_ctx.world_size).view(config.pipeline, -1, config.tensor)
    rank = dist_ctx.rank
    alone = ParallelGroup(0, [rank], NO_GROUP)  # creating a group for each of hundreds of ranks takes minutes
    tensor = new_group_along(mesh, 2, rank) if config.tensor > 1 else alone
    data = new_group_along(mesh, 1, rank)  # even of one rank, since DeepSpeed needs it
    pipeline = new_group_along(mesh, 0, rank) if config.pipeline > 1 else alone
    return ParallelDims(dist_ctx, tensor, data, pipeline, mesh)


def new_group_along(ranks: torch.Tensor, dimension: int, rank: int) -> Any:
    """The group of `rank`, or None if it isn't among `ranks`. Every rank takes part in creating every group."""
    own = None
    for members in ranks.movedim(dimension, -1).flatten(0, -2).tolist():
        group = dist.new_group(members)
        if rank in members:
            own = ParallelGroup(members.index(rank), members, group)
    return own


def check_parallel_dims(config: ParallelConfig, architecture: Architecture, world_size: int) -> None:
    """Refuse an impossible parallel layout, and suggest the largest one within it that works."""
    problem = _problem(config, architecture, world_size)
    if not problem:
        return
    candidates = (
        config.model_copy(update={"tensor": tensor, "pipeline": pipeline, "zero": 1 if pipeline > 1 else config.zero})
        for tensor in range(1, min(config.tensor, world_size) + 1)
        for pipeline in range(1, min(config.pipeline, world_size) + 1)
    )
    best = max(
        (candidate for candidate in candidates if not _problem(candidate, architecture, world_size)),
        key=lambda candidate: (candidate.tensor * candidate.pipeline, candidate.tensor),
    )
    raise UserError(
        f"{problem}. This would work on {world_size} {'rank' if world_size == 1 else 'ranks'}: "
        f"parallel.tensor={best.tensor} parallel.pipeline={best.pipeline} parallel.zero={best.zero}"
    )


def teacher_shards(teacher: Architecture, tensor_ranks: int) -> int:
    """Among how many ranks a teacher is split. If its sizes don't allow that, each rank runs all of it."""
    return 1 if _problem(ParallelConfig(tensor=tensor_ranks), teacher, tensor_ranks) else tensor_ranks


def _problem(config: ParallelConfig, architecture: Architecture, world_size: int) -> str | None:
    layers, model_ranks = architecture.layers + decoder_of(architecture).num_blocks, config.tensor * config.pipeline
    if architecture.heads % config.tensor:
        return f"The model's {architecture.heads} heads can't be divided among parallel.tensor={config.tensor} ranks"
    if architecture.num_kv_heads * architecture.head_size % config.tensor:
        width = f"model.kv_heads={architecture.num_kv_heads} times the head size of {architecture.head_size}"
        return f"The keys' width ({width}) can't be divided among parallel.tensor={config.tensor} ranks"
    if config.tensor > min(architecture.mlp, architecture.vocab_size):
        return f"parallel.tensor={config.tensor} is more than the MLP's width or the vocabulary"
    if architecture.generator and (
        problem := _problem(ParallelConfig(tensor=config.tensor), architecture.generator, config.tensor)
    ):
        return f"In the generator, {problem[0].lower()}{problem[1:]}"
    if config.pipeline > layers:
        return f"parallel.pipeline={config.pipeline} is more stages than the model's {layers} layers"
    if config.pipeline > 1 and config.zero > 1:
        return f"A pipeline can't be combined with parallel.zero={config.zero}"
    if world_size % model_ranks:
        return (
            f"parallel.tensor={config.tensor} and parallel.pipeline={config.pipeline} "
            f"need a multiple of {model_ranks} ranks, but the job has {world_size}"
        )
    return None
