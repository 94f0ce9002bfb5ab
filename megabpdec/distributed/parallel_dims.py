"""How ranks are arranged: tensor neighbours are adjacent, then come data replicas, then pipeline stages."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megabpdec.config.schema import ParallelConfig
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture

NO_GROUP = "no process group"  # not None, which PyTorch would take for all ranks


class ParallelGroup(NamedTuple):
    """This rank's place along one direction of the layout."""

    index: int  # type: ignore[assignment]
    ranks: list[int]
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
    embedding_group: ParallelGroup | None  # the first and last stage, which both hold the word embeddings

    @property
    def speaks_for_replica(self) -> bool:
        """True on one rank of each data replica: one that holds the loss."""
        return self.tensor.index == 0 and self.pipeline.index == self.pipeline.size - 1


def build_mesh(dist_ctx: DistContext, config: ParallelConfig) -> ParallelDims:
    grid = torch.arange(dist_ctx.world_size).view(config.pipeline, -1, config.tensor)

    def axis(ranks: torch.Tensor, dimension: int, always_grouped: bool = False) -> Any:
        if ranks.shape[dimension] == 1 and not always_grouped:  # a group for each rank would take minutes on hundreds
            return ParallelGroup(0, [dist_ctx.rank], NO_GROUP)
        lines = ranks.movedim(dimension, -1).flatten(0, 1).tolist()
        groups = [dist.new_group(line) for line in lines]  # every rank takes part in making each
        mine = (
            ParallelGroup(line.index(dist_ctx.rank), line, groups[i])
            for i, line in enumerate(lines)
            if dist_ctx.rank in line
        )
        return next(mine, None)

    embedding_group = axis(grid[[0, -1]], 0) if config.pipeline > 1 else None
    return ParallelDims(
        dist_ctx,
        tensor=axis(grid, 2),
        data=axis(grid, 1, always_grouped=True),
        pipeline=axis(grid, 0),
        embedding_group=embedding_group,
    )


def check_parallel_dims(config: ParallelConfig, architecture: Architecture, ranks: int) -> None:
    if not (problem := _problem(config, architecture, ranks)):
        return
    candidates = (
        config.model_copy(update={"tensor": tensor, "pipeline": pipeline, "zero": 1 if pipeline > 1 else config.zero})
        for tensor in range(1, min(config.tensor, ranks) + 1)
        for pipeline in range(1, min(config.pipeline, ranks) + 1)
    )
    best = max(
        (candidate for candidate in candidates if not _problem(candidate, architecture, ranks)),
        key=lambda candidate: (candidate.tensor * candidate.pipeline, candidate.tensor),
    )
    raise UserError(
        f"{problem}. This would work on {ranks} rank{'s' * (ranks > 1)}: "
        f"parallel.tensor={best.tensor} parallel.pipeline={best.pipeline} parallel.zero={best.zero}"
    )


def _problem(config: ParallelConfig, architecture: Architecture, ranks: int) -> str | None:
    blocks = architecture.layers + architecture.decoder_blocks
    if architecture.heads % config.tensor:
        return f"The model's {architecture.heads} heads can't be divided among parallel.tensor={config.tensor} ranks"
    if config.tensor > min(architecture.mlp, architecture.vocab_size):
        return f"parallel.tensor={config.tensor} is more than the MLP's width or the vocabulary"
    if config.pipeline > blocks:
        return f"parallel.pipeline={config.pipeline} is more stages than the model's {blocks} layers"
    if config.pipeline > 1 and config.zero > 1:
        return f"A pipeline can't be combined with parallel.zero={config.zero}"
    if ranks % (needed := config.tensor * config.pipeline):
        return (
            f"parallel.tensor={config.tensor} and parallel.pipeline={config.pipeline} "
            f"need a multiple of {needed} ranks, but the job has {ranks}"
        )
    return None
