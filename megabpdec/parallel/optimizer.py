"""The optimizer that ZeRO wraps, and its groups of parameters."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from megabpdec.config import Config
from megabpdec.model.network import WORDS, Model
from megabpdec.model.weights import shapes
from megabpdec.parallel.lamb import ShardedLamb
from megabpdec.parallel.layout import Layout
from megabpdec.parallel.sharding import split_of

MOMENTS = ("exp_avg", "exp_avg_sq")


def build_optimizer(model: Model, config: Config, layout: Layout) -> tuple[torch.optim.Optimizer, str]:
    """The optimizer, and what to call it."""
    groups = _groups(model, config.optimizer.weight_decay, layout)
    settings: dict[str, Any] = config.optimizer.model_dump(include={"lr", "betas", "eps"})
    device = layout.world.device
    optimizer: torch.optim.Optimizer
    if config.optimizer.name == "lamb":  # never apex's FusedLAMB: it would take a flat shard for one tensor
        optimizer, name = ShardedLamb(groups, device, **settings), "LAMB"
    elif device.type == "cuda" and not config.parallel.offload and (apex := _apex_adam(groups, settings)):
        optimizer, name = apex, "apex FusedAdam"
    else:
        optimizer, name = torch.optim.AdamW(groups, fused=True, **settings), "PyTorch fused AdamW"
    optimizer.register_step_pre_hook(partial(_align_copies, device))
    return optimizer, name


def _apex_adam(groups: list[dict[str, Any]], settings: dict[str, Any]) -> torch.optim.Optimizer | None:
    with suppress(ImportError, RuntimeError):  # the second: apex built without its CUDA extensions
        from apex.optimizers import FusedAdam

        return FusedAdam(groups, adam_w_mode=True, **settings)
    return None


def _groups(model: Model, weight_decay: float, layout: Layout) -> list[dict[str, Any]]:
    """ZeRO flattens each group. Weights that have copies get their own, so all holders flatten them alike."""
    groups: dict[tuple[bool, bool, bool], dict[str, Any]] = {}
    for name, parameter in model.named_weights():
        is_matrix = len(shapes(model.architecture)[name]) > 1
        is_split = layout.tensor.size > 1 and split_of(name, model.architecture) is not None
        is_tied = name == WORDS and layout.ends is not None
        copies = layout.ends if is_tied else None if is_split or layout.tensor.size == 1 else layout.tensor
        group = {
            "params": [],
            "weight_decay": weight_decay if is_matrix else 0.0,
            "is_matrix": is_matrix,
            "copies": copies,
            "sharers": [layout.data.group, layout.tensor.group] if is_split else [layout.data.group],
        }
        groups.setdefault((is_matrix, is_split, is_tied), group)["params"].append(parameter)
        # DeepSpeed counts a weight once in the gradient norm by these marks.
        vars(parameter).update(tensor_model_parallel=is_split, ds_pipe_replicated=is_tied and not model.embeddings)
    # In one order on every stage, so that collectives between stages pair up.
    return [groups[key] for key in sorted(groups)]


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
