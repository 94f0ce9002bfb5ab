"""Fault injection: hooks that a test passes as a job's `before`, to make something go wrong inside a rank."""

import itertools
import os
import pkgutil
import resource
import time
from functools import partial, partialmethod

import psutil

from megabpdec.engine.distributed_optimizer import LossScaler

STEP = "megabpdec.engine.engine:Engine.forward_backward"
WRITE = "megabpdec.checkpoint.writer:CheckpointWriter.write"


def at(target, action, call=1, rank=None):
    """Runs `action` just before the Nth call of `module:function`, with that call's arguments, on one rank or all."""
    return partial(_wrap, target, action, call, rank)


def each(*hooks):
    return partial(_call_each, hooks)


def send(number):
    return partial(_send, number)


def sleep(seconds):
    return partial(doze, seconds)


def doze(seconds, *_):
    time.sleep(seconds)


def cap_memory():
    """Limits the process to 1 GiB more than it has now."""
    size = psutil.Process().memory_info().data + (1 << 30)
    resource.setrlimit(resource.RLIMIT_DATA, (size, size))


def first_loss_scale(scale):
    return partial(_set_first_loss_scale, scale)


def _set_first_loss_scale(scale):
    LossScaler.__init__ = partialmethod(LossScaler.__init__, cur_scale=scale)


def _send(number, *_):
    os.kill(os.getpid(), number)


def _call_each(hooks):
    for hook in hooks:
        hook()


def _wrap(target, action, call, rank):
    if rank not in (None, int(os.environ.get("RANK", 0))):
        return
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    original, calls = pkgutil.resolve_name(target), itertools.count(1)

    def wrapped(*arguments, **options):
        if next(calls) == call:
            action(*arguments)
        return original(*arguments, **options)

    setattr(pkgutil.resolve_name(f"{module}:{owner}"), name, wrapped)
