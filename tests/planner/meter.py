"""Measuring a real rank from beneath PyTorch's operators. Nothing here knows the planner's formulas."""

import json
import os
import time
import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# The argument that holds the whole tensor, and how many times it goes round the ring.
COLLECTIVES = {"allreduce_": (0, 2), "_allgather_base_": (0, 1), "_reduce_scatter_base_": (1, 1), "broadcast_": (0, 1)}


class Meter(TorchDispatchMode):
    """Follows every storage from the operator that makes it until it is freed, and adds up what is sent."""

    def __init__(self):
        super().__init__()
        self.sizes, self.freed = {}, []
        self.live = self.peak = self.sent = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        self.forget_freed()
        for tensor in [result] if torch.is_tensor(result) else filter(torch.is_tensor, tree_leaves(result)):
            storage = tensor.untyped_storage()
            if not tensor.is_meta and id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.live += storage.nbytes()
                weakref.finalize(storage, self.freed.append, id(storage))  # perhaps on one of gloo's threads
        self.peak = max(self.peak, self.live)
        if operator.namespace == "c10d":
            self.sent += bytes_sent(operator.__name__.partition(".")[0], arguments)
        return result

    def forget_freed(self):
        while self.freed:
            self.live -= self.sizes.pop(self.freed.pop())


def bytes_sent(name, arguments):
    if name in ("recv_", "barrier"):
        return 0
    if name == "send":
        return arguments[0][0].nbytes
    place, rounds = COLLECTIVES[name]  # any other collective fails the run
    ranks = dist.ProcessGroup.unbox(next(a for a in arguments if isinstance(a, torch.ScriptObject))).size()
    return rounds * (ranks - 1) / ranks * sum(tensor.nbytes for tensor in tree_leaves(arguments[place]))


def with_full_rows(deal, *arguments, **options):
    """As on a GPU, where filler makes every micro-batch as large as it can be."""
    return replace(deal(*arguments, **options), fixed_shapes=True)


def measure_steps(folder, constants, is_pipeline):
    """Run in a rank before it starts. Leaves the figures of its last step in `folder`."""
    from megabpdec.distributed.pipeline import StageModule
    from megabpdec.engine import memory
    from megabpdec.engine.distributed_optimizer import DistributedOptimizer
    from megabpdec.engine.engine import Engine
    from megabpdec.training.dataloader import MicroBatchSampler

    meter, figures = Meter(), {}
    build, train = Engine.__init__, Engine.train

    def metered_build(*arguments):
        with meter:
            build(*arguments)

    def between_passes(method):
        def noting(*arguments):
            time.sleep(0.2)  # gloo's threads let go of a collective's tensors a moment after it has returned
            meter.forget_freed()
            figures.update(state=meter.live, activations=meter.peak - meter.live)
            return method(*arguments)

        return noting

    def metered_train(*arguments):
        meter.peak = meter.sent = 0
        with meter:
            result = train(*arguments)
        figures.update(peak=meter.peak, sent=meter.sent)
        Path(folder, f"{os.environ.get('RANK', 0)}.json").write_text(json.dumps(figures))
        return result

    MicroBatchSampler.evenly = partial(with_full_rows, MicroBatchSampler.evenly)
    vars(memory).update(constants)
    Engine.__init__, Engine.train = metered_build, metered_train
    # The last note counts, when gradients exist and no activations do: before the step's last micro-batch, or in a
    # pipeline after it.
    if is_pipeline:
        DistributedOptimizer.step = between_passes(DistributedOptimizer.step)
    else:
        StageModule.__call__ = between_passes(StageModule.__call__)
