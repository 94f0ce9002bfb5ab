"""A model spread over the ranks, with its optimizer. From outside, every layout looks the same."""

import math
import zlib
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from megabpdec.config import Config
from megabpdec.model.cost import forward_flops
from megabpdec.model.network import Model
from megabpdec.model.weights import shapes
from megabpdec.objectives.batch import Batch
from megabpdec.parallel.layout import Layout
from megabpdec.parallel.runner import Runner
from megabpdec.parallel.sharding import join_shards, split_of, take_shard
from megabpdec.parallel.stages import balance
from megabpdec.parallel.tensor import add_gradients_over_tokens, split_model
from megabpdec.parallel.world import SharedError
from megabpdec.parallel.zero import Zero


class Engine:
    def __init__(self, model: Model, config: Config, layout: Layout, dtype: torch.dtype, micro_batches: int) -> None:
        self.layout, self._architecture = layout, model.architecture
        shares_tokens = config.parallel.sequence and layout.tensor.size > 1
        self.stages = balance(forward_flops(model.architecture, config), layout.pipeline.size)
        model.keep_layers(self.stages[layout.pipeline.index])
        split_model(model, layout.tensor, shares_tokens)
        self._runner = Runner(model, token_shares=layout.tensor.size if shares_tokens else 1)
        self.zero = Zero(self._runner, config, layout, dtype, micro_batches)
        if shares_tokens:
            add_gradients_over_tokens(model, layout.tensor)
        self.parameters = dict(model.named_weights())

    def train(self, batches: list[Batch], lr: float) -> dict[str, float]:
        """One step on this rank's micro-batches: the whole step's `loss`, `grad_norm` and `tokens`."""
        counts, terms = self._counts(batches), batches[0].terms
        targets, factors = max(1, counts["targets"]), terms.factors(counts)
        if len(factors) > 1:  # as multiples of a target's mean weight, which keeps them within half precision's range
            weights = torch.tensor([factor * targets for factor in factors.values()])
            batches = [replace(batch, term_weights=weights) for batch in batches]
        # DeepSpeed averages over micro-batches and data ranks; we want the mean over the step's targets.
        self._runner.begin(batches, loss_weight=len(batches) * self.layout.data.size / targets)
        for group in self.zero.optimizer.param_groups:
            group["lr"] = lr
        grad_norm = self.zero.train(len(batches))

        sums = self._sums([f"loss/{name}" for name in factors])
        loss = sum(factor * sums[f"loss/{name}"] for name, factor in factors.items())
        means = {f"loss_{name}": sums[f"loss/{name}"] / (counts[f"targets/{name}"] or math.nan) for name in factors}
        return {"loss": loss, **(means if len(means) > 1 else {}), "grad_norm": grad_norm, "tokens": counts["tokens"]}

    def evaluate(self, batches: list[Batch], names: list[str]) -> dict[str, float]:
        """The named sums of the head, and the counts to divide them by, over all ranks' batches."""
        self._runner.begin(batches)
        self.zero.evaluate(len(batches))
        return self._sums(names) | self._counts(batches)

    def load(self, read: Callable[[str], Tensor], moment: str | None = None) -> None:
        """Set every weight, or one moment of each, from whole tensors."""
        for name, parameter in self.parameters.items():
            shard = take_shard(read(name), split_of(name, self._architecture), self.layout.tensor)
            self.zero.write(parameter, shard.float(), moment)

    def gather(self, moment: str | None = None) -> dict[str, Tensor]:
        """A copy of every weight, or of one moment of each, whole and in the main memory of just one of the ranks.

        Gathering the weights stops the run if ranks that should hold the same one don't, to the bit.
        """
        layout, whole_shapes = self.layout, shapes(self._architecture)
        loads = [0] * (layout.data.size * layout.tensor.size)
        mine, checksums = {}, {}
        for name in sorted(self.parameters, key=lambda name: -whole_shapes[name].numel()):
            parameter, split = self.parameters[name], split_of(name, self._architecture)
            shard = self.zero.read(parameter, moment)
            if moment is None and layout.world.size > 1:
                copies = [copy for copy in (shard, self.zero.working_copy(parameter)) if copy is not None]
                checksums[name, layout.tensor.index if split else 0] = list(map(_checksum, copies))
            if getattr(parameter, "ds_pipe_replicated", False):
                continue
            owner = loads.index(min(loads))
            loads[owner] += whole_shapes[name].numel()
            if owner // layout.tensor.size == layout.data.index:
                whole = join_shards(shard, whole_shapes[name], split, layout.tensor)
                if owner % layout.tensor.size == layout.tensor.index:
                    mine[name] = whole.cpu()
        if moment is None:
            self._check_copies(checksums)
        return mine

    def before_each_micro_batch(self, call: Callable[[], None]) -> None:
        self._runner.register_forward_pre_hook(lambda *_: call())

    def _check_copies(self, mine: dict[tuple[str, int], list[int]]) -> None:
        first_seen: dict[tuple[str, int], tuple[int, list[int]]] = {}
        for rank, theirs in enumerate(self.layout.world.exchange(mine)):
            for key, checksums in theirs.items():
                first_rank, expected = first_seen.setdefault(key, (rank, checksums))
                if checksums != expected:
                    raise SharedError(
                        f"The copies of {key[0]} on ranks {first_rank} and {rank} have drifted apart, so this step "
                        "was not saved. Check the hardware, then run the same command to resume from the last save."
                    )

    def _counts(self, batches: list[Batch]) -> dict[str, float]:
        return self._add_replicas({name: math.fsum(b.counts[name] for b in batches) for name in batches[0].counts})

    def _sums(self, names: list[str]) -> dict[str, float]:
        return self._add_replicas({name: float(self._runner.sums.get(name, 0)) for name in names})

    def _add_replicas(self, values: dict[str, float]) -> dict[str, float]:
        return self.layout.world.add_up(values if self.layout.speaks_for_replica else dict.fromkeys(values, 0.0))


def _checksum(tensor: Tensor) -> int:
    """Of the sums of each row's and each column's bits, so that a matrix needn't leave its device."""
    bits = torch.atleast_2d(tensor.detach()).view(torch.int32 if tensor.itemsize == 4 else torch.int16)
    sums = [bits.sum(dimension, dtype=bits.dtype).flatten() for dimension in (0, -1)]
    return zlib.crc32(torch.cat(sums).cpu().numpy().data)
