"""The optimizer that updates ZeRO's flat shards, and its groups of parameters."""

from collections import defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megabpdec.config import Config
from megabpdec.distributed.parallel_dims import ParallelDims
from megabpdec.distributed.tensor_parallel import split_of
from megabpdec.model.model import WORDS, Model
from megabpdec.optim.lamb import ShardedLamb

MOMENTS = ("exp_avg", "exp_avg_sq")

Group = dict[str, Any]


class Kind(NamedTuple):
    is_matrix: bool
    is_split: bool  # by tensor parallelism
    is_tied: bool  # between pipeline stages


def parameter_groups(model: Model, config: Config, parallel_dims: ParallelDims) -> list[Group]:
    """ZeRO flattens each group. Weights that have copies get their own, so all holders flatten them alike."""
    members: dict[Kind, dict[str, Tensor]] = defaultdict(dict)
    for name, parameter in model.named_weights():
        kind = Kind(
            is_matrix=parameter.ndim > 1,
            is_split=parallel_dims.tensor.size > 1 and split_of(name, model.architecture) is not None,
            is_tied=parallel_dims.pipeline.size > 1 and name == WORDS,
        )
        members[kind][name] = parameter
    return [_group(kind, members[kind], config, parallel_dims) for kind in sorted(members)]


def _group(kind: Kind, members: dict[str, Tensor], config: Config, parallel_dims: ParallelDims) -> Group:
    is_replicated = parallel_dims.tensor.size > 1 and not kind.is_split
    spread_over = [parallel_dims.data, parallel_dims.tensor] if kind.is_split else [parallel_dims.data]
    return {
        "params": list(members.values()),
        "names": list(members),
        "weight_decay": config.optimizer.weight_decay if kind.is_matrix else 0.0,
        "is_matrix": kind.is_matrix,
        "is_split": kind.is_split,
        "copies": parallel_dims.embedding_group if kind.is_tied else parallel_dims.tensor if is_replicated else None,
        # Each end of a pipeline sees one use of the word embeddings, and each sequence-parallel rank its own tokens.
        "copies_are_partial": kind.is_tied or config.parallel.sequence,
        "sharers": [axis.group for axis in spread_over if axis.size > 1],
    }


def build_optimizer(groups: list[Group], config: Config, device: torch.device) -> tuple[torch.optim.Optimizer, str]:
    """The optimizer, and what to call it."""
    settings: dict[str, Any] = config.optimizer.model_dump(include={"lr", "betas", "eps"})
    if config.optimizer.name == "lamb":  # never apex's FusedLAMB: it would take a flat shard for one tensor
        return ShardedLamb(groups, device, **settings), "LAMB"
    # Stages 1 and 2 leave clipping and skipping to the optimizer's kernel, and only PyTorch's does both.
    takes_apex = config.parallel.zero == 3 and device.type == "cuda" and not config.parallel.offload
    if takes_apex and (apex := _apex_adam(groups, settings)):
        return apex, "apex FusedAdam"
    return torch.optim.AdamW(groups, fused=True, **settings), "PyTorch fused AdamW"


def _apex_adam(groups: list[Group], settings: dict[str, Any]) -> torch.optim.Optimizer | None:
    with suppress(ImportError, RuntimeError):  # the second: apex built without its CUDA extensions
        from apex.optimizers import FusedAdam

        return FusedAdam(groups, adam_w_mode=True, **settings)
    return None


def create_state(optimizer: torch.optim.Optimizer, shards: list[Tensor]) -> None:
    """Optimizers make their state in the first step, too late for a checkpoint to fill it."""
    for shard in shards:
        step = torch.zeros((), device=shard.device)
        optimizer.state[shard] = {"step": step} | {moment: torch.zeros_like(shard) for moment in MOMENTS}


def set_updates(optimizer: torch.optim.Optimizer, count: int) -> None:
    """Set the step count that Adam's bias correction uses."""
    for state in optimizer.state.values():
        state["step"].fill_(count)
    for group in optimizer.param_groups:
        group["step"] = count  # where apex keeps it


def sync_copies(optimizer: torch.optim.Optimizer, device: torch.device) -> None:
    """Gives all copies of a weight one gradient, to the bit: the sum of their parts, or else the first copy's.

    Even whole gradients differ, since each copy's was summed in another process group and rounded differently.
    """
    for group in optimizer.param_groups:
        if copies := group["copies"]:
            for shard in group["params"]:
                gradient = shard.grad.to(device)
                if group["copies_are_partial"]:
                    dist.all_reduce(gradient, group=copies.group)
                else:
                    dist.broadcast(gradient, copies.ranks[0], copies.group)
                shard.grad.copy_(gradient)
