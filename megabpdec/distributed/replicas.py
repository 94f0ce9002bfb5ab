"""Weights that several tensor-parallel ranks or pipeline stages hold, and the reduction of their gradients.

Every tensor-parallel rank holds the weights that aren't sharded, such as norms. Every pipeline stage holds the weights
that its layers use, so several hold a shared layer, and the first and the last hold tied word embeddings.
"""

from functools import cache
from typing import NamedTuple

import torch
import torch.distributed as dist

from megabpdec.distributed.parallel_dims import ParallelDims, ParallelGroup, new_group_along
from megabpdec.distributed.tensor_parallel import tensor_shardings
from megabpdec.model.model import Task


class Replicas(NamedTuple):
    """Who holds one of this rank's weights."""

    stages: tuple[int, ...]
    group: ParallelGroup | None  # the ranks that have the same shard as this one. None if no other has


def find_replicas(task: Task, layers_by_stage: list[list[str]], dims: ParallelDims) -> dict[str, Replicas]:
    """The replicas of each weight of this rank's stage, in the whole model's order.

    This creates process groups, so every rank must call it, before `task` is cut down to one stage.
    """

    @cache
    def replicas_on(stages: tuple[int, ...], spans_tensor_ranks: bool) -> Replicas:
        if len(stages) == 1:
            return Replicas(stages, dims.tensor if spans_tensor_ranks else None)
        ranks = dims.mesh[list(stages)].movedim(0, 1)  # [data, stages, tensor]
        if spans_tensor_ranks:
            ranks = ranks.flatten(1)
        return Replicas(stages, new_group_along(ranks, 1, dims.dist_ctx.rank))

    found, shardings = {}, tensor_shardings(task)
    for name, users in task.layers_using.items():
        stages = tuple(stage for stage, layers in enumerate(layers_by_stage) if set(users) & set(layers))
        found[name] = replicas_on(stages, spans_tensor_ranks=dims.tensor.size > 1 and name not in shardings)
    return {name: replicas for name, replicas in found.items() if dims.pipeline.index in replicas.stages}


def all_reduce_replicas(optimizer: torch.optim.Optimizer, device: torch.device) -> None:
    """Sum each parameter group's gradient over its replicas.

    A replica that computed the same gradient as another adds zeros. It can't just keep its own: each was summed in
    another data-parallel group and rounded differently, so the replicas would drift apart.
    """
    for group in optimizer.param_groups:
        if group["replicas"] is None:
            continue
        for shard in group["params"]:
            gradient = shard.grad.to(device)
            if group["has_duplicate_gradient"]:
                gradient.zero_()
            dist.all_reduce(gradient, group=group["replicas"].group)
            shard.grad.copy_(gradient)
