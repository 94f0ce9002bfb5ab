"""What one iteration of the training loop asks of the device, the network and the other ranks."""

from typing import NamedTuple

import torch
import torch.distributed as dist

from tests.cuda.standin import record, start_trace, stop_trace

LAUNCHES = ("kernel", "product", "memset", "copy", "nccl")
REDUCTIONS = ("all_reduce", "reduce_scatter", "reduce")
GROUP_METHODS = ("all", "_all", "reduce", "_reduce", "broadcast", "gather", "scatter", "barrier", "send", "recv")
WARM_UP = 4  # steps, in which code is compiled and the allocators fill


class Counts(NamedTuple):
    launches: int
    synchronisations: int
    allocations: int  # from the driver, past PyTorch's caches
    blocking_cpu_collectives: int
    reduced_bytes: int  # given to NCCL to be summed
    reduced_early_bytes: int  # of those, before the backward pass's last kernel
    sent_bytes: int  # by this rank
    unoverlapped_bytes: int  # of those, after that kernel


class Counter:
    """Call it as each step begins. It traces one whole iteration, in every thread, and then returns its events."""

    def __init__(self):
        self._steps = 0
        _record_cpu_collectives()

    def __call__(self, weights):
        self._steps += 1
        if self._steps == 1:
            for weight in weights:
                weight.register_hook(lambda _: record("gradient"))
        if self._steps == 1 + WARM_UP:
            start_trace()
        return stop_trace() if self._steps == 2 + WARM_UP else None


def count(events):
    kinds = [event.kind for event in events]
    # The backward pass ends with the kernel that makes its last gradient. Copying that into a bucket isn't part of it.
    last_gradient = max(index for index, kind in enumerate(kinds) if kind == "gradient")
    end = max(index for index in range(last_gradient) if kinds[index] in ("kernel", "product"))
    early, late = ([event for event in part if event.kind == "nccl"] for part in (events[:end], events[end:]))
    return Counts(
        launches=sum(kind in LAUNCHES for kind in kinds),
        synchronisations=_synchronisations(events),
        allocations=kinds.count("allocation"),
        blocking_cpu_collectives=_blocking_cpu_collectives(events),
        reduced_bytes=sum(map(_reduced, early + late)),
        reduced_early_bytes=sum(map(_reduced, early)),
        sent_bytes=sum(map(_sent, early + late)),
        unoverlapped_bytes=sum(map(_sent, late)),
    )


def _synchronisations(events):
    """A copy to pageable memory waits for the device even if nobody asks it to."""
    following = [*(event.kind for event in events[1:]), None]
    return sum(
        event.kind == "sync" or (event.name == "device to pageable" and kind != "sync")
        for event, kind in zip(events, following, strict=True)
    )


def _blocking_cpu_collectives(events):
    """Those that are awaited with no backward pass since they were issued. Each leaves the device without work."""
    issued, blocking = set(), 0
    for event in events:
        if event.kind == "issued":
            issued.add(event.name)
        elif event.kind == "gradient":
            issued.clear()
        elif event.kind == "awaited" and event.name in issued:
            issued.remove(event.name)
            blocking += 1
    return blocking


def _reduced(call):
    name, ranks = call.name.split()
    return call.size if name in REDUCTIONS and int(ranks) > 1 else 0


def _sent(call):
    """On a ring, and on average over the ranks where a call has a root."""
    name, ranks = call.name.split()
    if name in ("send", "receive"):
        return call.size if name == "send" else 0
    return call.size * (2 if name == "all_reduce" else 1) * (int(ranks) - 1) // int(ranks)


def _record_cpu_collectives():
    """Every function of torch.distributed goes through these methods."""

    def issuing(method):
        def recorded(group, *arguments, **options):
            work = method(group, *arguments, **options)
            if work is not None and dist.get_backend(group) == "gloo":
                record("issued", str(id(work)))
            return work

        return recorded

    def awaiting(method):
        def recorded(work, *arguments, **options):
            record("awaited", str(id(work)))
            return method(work, *arguments, **options)

        return recorded

    for name in dir(dist.ProcessGroup):
        if name.startswith(GROUP_METHODS):
            setattr(dist.ProcessGroup, name, issuing(getattr(dist.ProcessGroup, name)))
    work = torch._C._distributed_c10d.Work
    work.wait, work.get_future = awaiting(work.wait), awaiting(work.get_future)
