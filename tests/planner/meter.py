"""Measures a real rank's memory and communication by intercepting PyTorch's operators, with none of our formulas."""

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
    argument, rounds = COLLECTIVES[name]  # any other collective fails the run
    ranks = dist.ProcessGroup.unbox(next(a for a in arguments if isinstance(a, torch.ScriptObject))).size()
    return rounds * (ranks - 1) / ranks * sum(tensor.nbytes for tensor in tree_leaves(arguments[argument]))


def with_fixed_shapes(build_sampler, *arguments, **options):
    """As on a GPU, where padding makes every micro-batch as large as it can be."""
    return replace(build_sampler(*arguments, **options), fixed_shapes=True)


def measure_steps(folder, constants, is_pipeline):
    """Call this in a rank before it starts. The rank then leaves its last step's measurements in `folder`."""
    from megabpdec.distributed.pipeline import StageModule
    from megabpdec.engine import memory
    from megabpdec.engine.engine import Engine
    from megabpdec.training.dataloader import MicroBatchSampler

    meter, measured, run_stage = Meter(), {}, StageModule.__call__

    def note_state():
        """The last call counts. Gradients exist then and activations don't: just before the step's last micro-batch,
        or in a pipeline just after it."""
        time.sleep(0.2)  # gloo's threads release a collective's tensors a moment after it has returned
        meter.forget_freed()
        measured.update(state=meter.live, activations=meter.peak - meter.live)

    def before_micro_batch(*arguments):
        note_state()
        return run_stage(*arguments)

    def before_step():
        meter.peak = meter.sent = 0

    def after_passes(engine):
        if is_pipeline:
            note_state()

    def after_step(engine):
        measured.update(peak=meter.peak, sent=meter.sent)
        Path(folder, f"{os.environ.get('RANK', 0)}.json").write_text(json.dumps(measured))

    def metered(method, before=lambda: None, after=lambda engine: None):
        def call(engine, *arguments, **options):
            before()
            with meter:
                result = method(engine, *arguments, **options)
            after(engine)
            return result

        return call

    MicroBatchSampler.evenly = partial(with_fixed_shapes, MicroBatchSampler.evenly)
    vars(memory).update(constants)
    Engine.__init__ = metered(Engine.__init__)
    Engine.forward_backward = metered(Engine.forward_backward, before_step, after_passes)
    Engine.reduce_gradients = metered(Engine.reduce_gradients)
    Engine.optimizer_step = metered(Engine.optimizer_step, after=after_step)
    if not is_pipeline:
        StageModule.__call__ = before_micro_batch
