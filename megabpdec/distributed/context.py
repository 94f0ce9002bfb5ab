"""NCCL's errors that read like a full memory or a full disk, and are neither.

The processes of one job, and how they agree on small things and on failure.
"""

import errno
import os
import re
import resource
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from megabpdec.distributed.placement import device_type, find_place
from megabpdec.distributed.rendezvous import choose_gloo_interface, rendezvous
from megabpdec.errors import UserError, one_line, with_original
from megabpdec.utils.launcher import user_chose_threads

MIB = 1 << 20
REGISTERS_MEMORY = re.compile(r"\bibv_|NET/(IB|OFI)")  # InfiniBand, RoCE and EFA pin their buffers


def nccl_cause(text: str) -> str | None:
    """The cause and the remedy, given an error's text."""
    if "nccl" not in text.lower():
        return None
    if os.strerror(errno.ENOMEM) in text and REGISTERS_MEMORY.search(text):
        return _locked_memory()
    if "creating shared memory segment" in text or ("/dev/shm" in text and os.strerror(errno.ENOSPC) in text):
        return _shared_memory()
    return None


def _locked_memory() -> str:
    what = "NCCL couldn't lock memory for the network card"
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY:
        return f"{what}, though `ulimit -l` is unlimited. Check the card's driver, and the job's memory limit."
    return (
        f"{what}: `ulimit -l` is {limit // 1024} KiB here. Make it unlimited on every node: in limits.conf, "
        "by LimitMEMLOCK=infinity for slurmd, or by Docker's --ulimit memlock=-1."
    )


def _shared_memory() -> str:
    size = ""
    with suppress(OSError):
        usage = shutil.disk_usage("/dev/shm")
        size = f", which has {usage.free // MIB} MiB free of {usage.total // MIB}"
    return (
        f"NCCL couldn't get shared memory in /dev/shm{size}. Enlarge it, as with Docker's --shm-size=8g or "
        "--ipc=host, or remove what old jobs left there."
    )


T = TypeVar("T")


class SharedError(UserError):
    """A user's mistake that every rank knows of, so that only one need print it."""


@dataclass(frozen=True)
class DistContext:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    host_group: Any = None  # on gloo, so that agreeing never waits for a GPU
    gpu: int = 0
    nodes: tuple[str, ...] = ("",)  # the name of each rank's, where neighbours have adjacent ranks
    store: Any = None  # served by rank 0, or by the torchrun that started it

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", self.gpu) if device_type() == "cuda" else torch.device("cpu")

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's value. Raises instead if a rank has failed inside `together`."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        for other in values:
            if isinstance(other, SharedError):
                raise other from None
        return values

    def barrier(self) -> None:
        self.all_gather_object(None)

    def all_reduce_scalars(self, values: dict[str, float]) -> Callable[[], dict[str, float]]:
        """Returns at once, with a function that waits for the sums over all ranks, which must give the same keys."""
        totals = torch.tensor(list(values.values()), dtype=torch.float64)
        work = dist.all_reduce(totals, group=self.host_group, async_op=True) if self.world_size > 1 else None

        def wait() -> dict[str, float]:
            if work:
                work.wait()
            return dict(zip(values, totals.tolist(), strict=True))

        return wait

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """If the block fails on any rank, it fails on all. Inside, ranks may communicate only by `exchange`."""
        try:
            yield
        except SharedError:
            raise
        except (UserError, OSError) as error:
            self.all_gather_object(SharedError(str(error)))
        self.barrier()

    @contextmanager
    def one_rank_per_node_first(self) -> Iterator[None]:
        """For work that fills a cache, which the other ranks then find."""
        if self.local_rank > 0:
            self.barrier()
        yield
        if self.local_rank == 0:
            self.barrier()


@contextmanager
def init_distributed() -> Iterator[DistContext]:
    """Meet the ranks that `deepspeed`, `torchrun`, `srun` or `mpirun` started, or stand alone."""
    # Rank 0 holds three sockets for each rank. NCCL locks memory, and srun passes on the login node's soft limit.
    for kind in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):
        with suppress(ValueError, OSError):
            _, hard_limit = resource.getrlimit(kind)
            resource.setrlimit(kind, (hard_limit, hard_limit))
    try:
        meeting = rendezvous()
        place = find_place(meeting)
        choose_gloo_interface(meeting.store, place.rank, place.nodes)
    except dist.DistError as error:
        raise UserError(
            f"The ranks couldn't meet ({one_line(error)}). Check that all of them started, "
            "that MASTER_ADDR names the first one's node, and that MASTER_PORT is free there."
        ) from None
    meeting.store.set_timeout(dist.default_pg_timeout)

    gpu = torch.device("cuda", place.gpu) if device_type() == "cuda" else None
    if gpu:
        torch.cuda.set_device(gpu)
    if not user_chose_threads():
        torch.set_num_threads(place.threads)
    # DeepSpeed takes this for the GPU's number, and fails if Open MPI's variable differs.
    os.environ["LOCAL_RANK"] = str(place.gpu)
    os.environ.pop("OMPI_COMM_WORLD_LOCAL_RANK", None)

    size = meeting.task.size
    try:
        # With device_id, NCCL connects at once, and a barrier needn't guess this rank's GPU.
        backend = "nccl" if gpu else "gloo"
        dist.init_process_group(backend, store=meeting.store, rank=place.rank, world_size=size, device_id=gpu)
        host_group = dist.new_group(backend="gloo")
    except RuntimeError as error:
        cause = nccl_cause(str(error)) or (
            "The ranks met, but couldn't connect. Check that the nodes may use any port between them, and that "
            "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME, if set, name the interface that joins them."
        )
        raise UserError(f"On {meeting.node}: {with_original(cause, error)}") from None
    yield DistContext(place.rank, size, place.local_rank, host_group, place.gpu, place.nodes, meeting.store)
    # Not after an error: this could wait for ranks that are stuck in a collective.
    dist.destroy_process_group()
