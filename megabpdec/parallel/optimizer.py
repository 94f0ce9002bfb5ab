"""The optimizer that ZeRO wraps, and its groups of parameters."""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megabpdec.config import Config
from megabpdec.model.network import WORDS, Model
from megabpdec.model.weights import shapes
from megabpdec.parallel.lamb import ShardedLamb
from megabpdec.parallel.layout import Layout
from megabpdec.parallel.sharding import split_of

MOMENTS = ("exp_avg", "exp_avg_sq")

Group = dict[str, Any]


class Kind(NamedTuple):
    is_matrix: bool
    is_split: bool  # by tensor parallelism
    is_tied: bool  # between pipeline stages


def parameter_groups(model: Model, weight_decay: float, layout: Layout) -> list[Group]:
    """The same groups on every rank, some of them empty on a pipeline stage.

    ZeRO flattens each group. Weights that have copies get their own, so all holders flatten them alike.
    """
    kinds = {
        name: Kind(
            is_matrix=len(shape) > 1,
            is_split=layout.tensor.size > 1 and split_of(name, model.architecture) is not None,
            is_tied=layout.pipeline.size > 1 and name == WORDS,
        )
        for name, shape in shapes(model.architecture).items()
    }
    groups = {kind: _empty_group(kind, weight_decay, layout) for kind in sorted(set(kinds.values()))}
    for name, parameter in model.named_weights():
        kind = kinds[name]
        groups[kind]["params"].append(parameter)
        # By these marks, DeepSpeed counts each weight once in the gradient norm.
        is_second_copy = kind.is_tied and layout.pipeline.index > 0
        vars(parameter).update(tensor_model_parallel=kind.is_split, ds_pipe_replicated=is_second_copy)
    return list(groups.values())


def _empty_group(kind: Kind, weight_decay: float, layout: Layout) -> Group:
    is_replicated = layout.tensor.size > 1 and not kind.is_split
    return {
        "params": [],
        "weight_decay": weight_decay if kind.is_matrix else 0.0,
        "is_matrix": kind.is_matrix,
        "copies": layout.ends if kind.is_tied else layout.tensor if is_replicated else None,
        "sharers": [layout.data.group, layout.tensor.group] if kind.is_split else [layout.data.group],
    }


def build_optimizer(groups: list[Group], config: Config, device: torch.device) -> tuple[torch.optim.Optimizer, str]:
    """The optimizer, and what to call it."""
    settings: dict[str, Any] = config.optimizer.model_dump(include={"lr", "betas", "eps"})
    optimizer: torch.optim.Optimizer
    if config.optimizer.name == "lamb":  # never apex's FusedLAMB: it would take a flat shard for one tensor
        optimizer, name = ShardedLamb(groups, device, **settings), "LAMB"
    elif device.type == "cuda" and not config.parallel.offload and (apex := _apex_adam(groups, settings)):
        optimizer, name = apex, "apex FusedAdam"
    else:
        optimizer, name = torch.optim.AdamW(groups, fused=True, **settings), "PyTorch fused AdamW"
    optimizer.register_step_pre_hook(partial(_align_copies, device))
    return optimizer, name


def _apex_adam(groups: list[Group], settings: dict[str, Any]) -> torch.optim.Optimizer | None:
    with suppress(ImportError, RuntimeError):  # the second: apex built without its CUDA extensions
        from apex.optimizers import FusedAdam

        return FusedAdam(groups, adam_w_mode=True, **settings)
    return None


def _align_copies(device: torch.device, optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Copies of a weight average their gradients in different process groups, whose sums round differently.

    Taking the first copy's gradient keeps them equal to the bit.
    """
    for group in optimizer.param_groups:
        if copies := group["copies"]:
            for shard in group["params"]:
                gradient = shard.grad.to(device)
                dist.broadcast(gradient, copies.ranks[0], copies.group)
                shard.grad.copy_(gradient)
