"""Starting torch.distributed, and `DistContext`: this process's rank, the world size, and small host collectives."""

import errno
import os
import re
import resource
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from megabpdec.distributed.placement import device_type, find_placement
from megabpdec.distributed.rendezvous import choose_gloo_interface, rendezvous
from megabpdec.errors import UserError, one_line, raise_shared_error, sync_errors, with_original
from megabpdec.utils.launcher import user_chose_threads

REGISTERS_MEMORY = re.compile(r"\bibv_|NET/(IB|OFI)")  # InfiniBand, RoCE and EFA pin their buffers
T = TypeVar("T")


@dataclass(frozen=True)
class DistContext:
    """The defaults describe a process on its own, which needs no process group."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    host_group: Any = None  # all ranks, on gloo, so that its collectives never wait for a GPU
    gpu: int = 0  # its index among those that this process sees
    nodes: tuple[str, ...] = ("",)  # the node of each rank; a node's ranks are adjacent
    store: Any = None  # the rendezvous store, served by rank 0 or by the torchrun that started it

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", self.gpu) if device_type() == "cuda" else torch.device("cpu")

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's value. Raises instead if a rank has failed inside `sync_errors`."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        raise_shared_error(values)
        return values

    def barrier(self) -> None:
        self.all_gather_object(None)

    def all_reduce_scalars(self, values: dict[str, float]) -> Callable[[], dict[str, float]]:
        """Start summing over all ranks, which must pass the same names. Returns a function that waits for the sums."""
        totals = torch.tensor(list(values.values()), dtype=torch.float64)
        work = dist.all_reduce(totals, group=self.host_group, async_op=True) if self.world_size > 1 else None

        def wait() -> dict[str, float]:
            if work:
                work.wait()
            return dict(zip(values, totals.tolist(), strict=True))

        return wait

    def sync_errors(self) -> AbstractContextManager[None]:
        """If the block fails on any rank, it fails on all. The only collective allowed in it is `all_gather_object`."""
        return sync_errors(self.all_gather_object)

    @contextmanager
    def one_rank_per_node_first(self) -> Iterator[None]:
        """Local rank 0 runs the block before the other ranks do, for example to fill a cache for them."""
        if self.local_rank > 0:
            self.barrier()
        yield
        if self.local_rank == 0:
            self.barrier()


@contextmanager
def init_distributed() -> Iterator[DistContext]:
    """Join the ranks that `deepspeed`, `torchrun`, `srun` or `mpirun` started, or run as the only rank."""
    # Rank 0 holds three sockets for each rank. NCCL locks memory, and srun passes on the login node's soft limit.
    for kind in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):
        with suppress(ValueError, OSError):
            _, hard_limit = resource.getrlimit(kind)
            resource.setrlimit(kind, (hard_limit, hard_limit))
    try:
        joined = rendezvous()
        placement = find_placement(joined)
        choose_gloo_interface(joined.store, placement.rank, placement.nodes)
    except dist.DistError as error:
        raise UserError(
            f"The ranks couldn't find one another ({one_line(error)}). Check that all of them started, "
            "that MASTER_ADDR names rank 0's node, and that MASTER_PORT is free there."
        ) from None
    joined.store.set_timeout(dist.default_pg_timeout)

    gpu = torch.device("cuda", placement.gpu) if device_type() == "cuda" else None
    if gpu:
        torch.cuda.set_device(gpu)
    if not user_chose_threads():
        torch.set_num_threads(placement.threads)
    # DeepSpeed takes LOCAL_RANK for the GPU's index, and fails if Open MPI's variable differs from it.
    os.environ["LOCAL_RANK"] = str(placement.gpu)
    os.environ.pop("OMPI_COMM_WORLD_LOCAL_RANK", None)

    rank, world_size, store = placement.rank, joined.task.world_size, joined.store
    try:
        # With device_id, NCCL connects at once, and a barrier needn't guess this rank's GPU.
        backend = "nccl" if gpu else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, device_id=gpu)
        host_group = dist.new_group(backend="gloo")
    except RuntimeError as error:
        cause = nccl_cause(str(error)) or (
            "The ranks found one another, but couldn't connect. Check that the nodes may use any port between them, "
            "and that NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME, if set, name the interface that joins them."
        )
        raise UserError(f"On {joined.node}: {with_original(cause, error)}") from None
    yield DistContext(rank, world_size, placement.local_rank, host_group, placement.gpu, placement.nodes, store)
    # Not after an error: this could wait for ranks that are stuck in a collective.
    dist.destroy_process_group()


def nccl_cause(text: str) -> str | None:
    """The cause and the remedy, if `text` is an NCCL error that only looks like a full memory or a full disk."""
    if "nccl" not in text.lower():
        return None
    if os.strerror(errno.ENOMEM) in text and REGISTERS_MEMORY.search(text):
        what = "NCCL couldn't lock memory for the network card"
        limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        if limit == resource.RLIM_INFINITY:
            return f"{what}, though `ulimit -l` is unlimited. Check the card's driver, and the job's memory limit."
        return (
            f"{what}: `ulimit -l` is {limit // 1024} KiB here. Make it unlimited on every node: in limits.conf, "
            "by LimitMEMLOCK=infinity for slurmd, or by Docker's --ulimit memlock=-1."
        )
    if "creating shared memory segment" in text or ("/dev/shm" in text and os.strerror(errno.ENOSPC) in text):
        what = "NCCL couldn't get shared memory in /dev/shm"
        with suppress(OSError):
            usage = shutil.disk_usage("/dev/shm")
            what += f", which has {usage.free // 2**20} MiB free of {usage.total // 2**20}"
        return f"{what}. Enlarge it, as with Docker's --shm-size=8g or --ipc=host, or remove what old jobs left there."
    return None
