"""The table of optimizers, and the parameter groups that they update.

ZeRO flattens each parameter group, so an optimizer sees one flat fp32 shard per group, and never a whole matrix.
To add an optimizer, add an entry to `OPTIMIZERS`: checkpoints, ZeRO and the memory estimate read its state from there.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from megabpdec.config.schema import OptimizerConfig
from megabpdec.distributed.parallel_dims import NO_GROUP, ParallelDims, ParallelGroup
from megabpdec.distributed.replicas import Replicas
from megabpdec.distributed.tensor_parallel import tensor_shardings
from megabpdec.model.model import Task
from megabpdec.optim import muon
from megabpdec.optim.lamb import ShardedLamb
from megabpdec.optim.sharded import ParamGroup
from megabpdec.optim.stable_adamw import ShardedStableAdamW


class OptimizerSpec(NamedTuple):
    title: str  # for the log
    build: Callable[[list[ParamGroup], OptimizerConfig, torch.device], torch.optim.Optimizer]
    # Given a weight's name and number of dimensions: the entries of `optimizer.state` that are kept for the weight.
    # Each is an fp32 tensor of the weight's size, which starts at zero. Every optimizer also gets a `step` count.
    state: Callable[[str, int], tuple[str, ...]]
    temporaries: int = 0  # how many more tensors of a shard's size an update allocates
    # Given the whole weights' shapes and the ranks that share them: the fp32 elements that an update allocates beyond
    # `temporaries`. These are on the device, even if the optimizer is offloaded.
    workspace: Callable[[dict[str, torch.Size], int], float] = lambda shapes, ranks: 0

    def state_names(self, shapes: dict[str, torch.Size]) -> list[str]:
        """The name of every state that at least one of these weights has."""
        return list(dict.fromkeys(state for name, shape in shapes.items() for state in self.state(name, len(shape))))

    def lacks(self, earlier: "OptimizerSpec", shapes: dict[str, torch.Size]) -> list[str]:
        """The states that this optimizer keeps for some weight, and that the earlier one didn't keep for it."""
        weights = [(name, len(shape)) for name, shape in shapes.items()]
        return [state for weight in weights for state in self.state(*weight) if state not in earlier.state(*weight)]


def _adamw(groups: list[ParamGroup], config: OptimizerConfig, device: torch.device) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups, lr=config.lr, betas=config.betas, eps=config.eps, fused=True)


def _lamb(groups: list[ParamGroup], config: OptimizerConfig, device: torch.device) -> torch.optim.Optimizer:
    """Not apex's FusedLAMB, which would take a flat shard for one tensor."""
    return ShardedLamb(groups, device, lr=config.lr, betas=config.betas, eps=config.eps)


def _stable_adamw(groups: list[ParamGroup], config: OptimizerConfig, device: torch.device) -> torch.optim.Optimizer:
    return ShardedStableAdamW(groups, device, lr=config.lr, betas=config.betas, eps=config.eps)


def _muon(groups: list[ParamGroup], config: OptimizerConfig, device: torch.device) -> torch.optim.Optimizer:
    """Not DeepSpeed's Muon, which clips after orthogonalizing, and takes a tensor-parallel shard for a whole matrix."""
    settings = {"momentum": config.muon_momentum, "rms": config.muon_rms, "iterations": config.muon_iterations}
    return muon.ShardedMuon(groups, device, lr=config.lr, betas=config.betas, eps=config.eps, **settings)


def _adam_moments(name: str, ndim: int) -> tuple[str, ...]:
    return "exp_avg", "exp_avg_sq"


def _muon_state(name: str, ndim: int) -> tuple[str, ...]:
    return (muon.MOMENTUM,) if muon.uses_muon(name, ndim) else _adam_moments(name, ndim)


OPTIMIZERS = {
    "adamw": OptimizerSpec("PyTorch fused AdamW", _adamw, state=_adam_moments),
    "lamb": OptimizerSpec("LAMB", _lamb, state=_adam_moments, temporaries=1),
    "stable_adamw": OptimizerSpec("StableAdamW", _stable_adamw, state=_adam_moments, temporaries=2),
    "muon": OptimizerSpec("Muon with AdamW", _muon, state=_muon_state, workspace=muon.workspace_elements),
}


class _GroupKind(NamedTuple):
    """What all weights of a parameter group have in common."""

    is_matrix: bool
    is_tp_sharded: bool
    stages: tuple[int, ...]  # the pipeline stages that hold them
    state_names: tuple[str, ...]


def parameter_groups(
    task: Task,
    replicas: dict[str, Replicas],
    config: OptimizerConfig,
    parallel_dims: ParallelDims,
    sequence_parallel: bool,
) -> list[ParamGroup]:
    """Group this rank's weights. Replicated weights get groups of their own, so that all replicas flatten alike."""
    members: dict[_GroupKind, list[str]] = defaultdict(list)
    weights, shardings = dict(task.named_weights()), tensor_shardings(task)
    for name in replicas:  # in the whole model's order: two stages can come to their shared layers in different orders
        kind = _GroupKind(
            is_matrix=weights[name].ndim > 1,
            is_tp_sharded=parallel_dims.tensor.size > 1 and name in shardings,
            stages=replicas[name].stages,
            state_names=OPTIMIZERS[config.name].state(name, weights[name].ndim),
        )
        members[kind].append(name)

    groups, alone = [], ParallelGroup(0, [parallel_dims.dist_ctx.rank], NO_GROUP)
    for kind, names in sorted(members.items()):  # so that all ranks reduce their common groups in one order
        dp, tp = parallel_dims.data, parallel_dims.tensor if kind.is_tp_sharded else alone
        group = kind._asdict() | {
            "params": [weights[name] for name in names],
            "names": names,
            "shapes": [task.full_shapes[name] for name in names],  # of the whole weights
            "shardings": [shardings.get(name) for name in names],
            "weight_decay": config.weight_decay if kind.is_matrix else 0.0,
            "data_group": dp,
            "tensor_group": tp,
            "shard_groups": [each.group for each in (dp, tp) if each.size > 1],  # each rank has a part of a weight
            "replicas": replicas[names[0]].group,  # each of these ranks has a copy of this rank's shard
            # Whether the stage's first tensor-parallel rank computes the same gradient, from the same tokens.
            "has_duplicate_gradient": parallel_dims.tensor.index > 0 and not (kind.is_tp_sharded or sequence_parallel),
            # ZeRO fills in the rest.
            "dtype": None,  # that the model computes in
            "slices": [],  # where each weight lies in the flat shard
            "cuts": [],  # for each flattened weight: data rank r holds its elements from cuts[r] to cuts[r + 1], if any
        }
        groups.append(group)
    return groups


def create_state(optimizer: torch.optim.Optimizer, shards: Iterable[Tensor]) -> None:
    """Given each group's flat shard. An optimizer would create its state in step 1, too late to load a checkpoint."""
    for group, shard in zip(optimizer.param_groups, shards, strict=True):
        state = {name: torch.zeros_like(shard) for name in group["state_names"]}
        optimizer.state[shard] = {"step": torch.zeros((), device=shard.device)} | state


def set_step_count(optimizer: torch.optim.Optimizer, count: int) -> None:
    """Set the number of updates taken so far, which bias correction uses."""
    for state in optimizer.state.values():
        state["step"].fill_(count)
    for group in optimizer.param_groups:
        group["step"] = count  # where apex keeps it
