"""Finding the launcher, and each rank's number, GPU and threads."""

import os
import socket
import sys
from functools import partial
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megabpdec.distributed import placement
from megabpdec.distributed.placement import RankResources, gpu_problem, place
from megabpdec.utils import resources as cgroups
from megabpdec.utils import resources as cores
from megabpdec.utils.launcher import first_node, mpi_task, srun_task
from tests.jobs import command

STEP = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}


@pytest.fixture(autouse=True)
def system(tmp_path, monkeypatch):
    """Write here what /sys would hold."""
    monkeypatch.setattr(cores, "SYS", tmp_path)
    monkeypatch.setattr(cgroups, "GROUPS", tmp_path / "fs/cgroup")
    monkeypatch.setattr(cgroups, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.delenv("SLURM_CPUS_ON_NODE", raising=False)

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("variables", "task"),
    [
        (STEP, (1, 2)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, None),  # a batch script itself
        (STEP | {"SLURM_PTY_PORT": "1"}, (1, 2)),  # started from an interactive shell
        (STEP | {"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "8"}, (5, 8)),
        (STEP | {"PMI_RANK": "5", "PMI_SIZE": "8", "MPI_LOCALRANKID": "1"}, (5, 8)),
    ],
)
def test_the_innermost_launcher_counts(monkeypatch, variables, task):
    monkeypatch.setattr(os, "environ", variables)
    assert (srun_task() or mpi_task()) == task


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a,b[1-2]", "a"), ("gpu[007,010-012],x", "gpu007"), ("r[2-3]-n[08,10].ib,y", "r2-n08.ib")],
)
def test_the_first_node(nodes, first):
    assert first_node(nodes) == first


@given(st.lists(st.sampled_from("abcd"), min_size=1, max_size=16), st.data())
def test_any_order_of_tasks_gives_ranks_node_by_node(nodes, data):
    first = nodes.index(data.draw(st.sampled_from(nodes)))
    resources = [RankResources(node, [0], [], is_first=task == first) for task, node in enumerate(nodes)]
    places = [place(resources, task) for task in range(len(resources))]
    by_rank = places[0].nodes
    assert sorted(p.rank for p in places) == list(range(len(resources))) and places[first].rank == 0
    assert len(list(groupby(by_rank))) == len(set(nodes))
    for node, p in zip(nodes, places, strict=True):
        assert (by_rank[p.rank], p.local_rank) == (node, p.rank - by_rank.index(node))
    if len(list(groupby(nodes))) == len(set(nodes)) and first == 0:  # as torchrun and deepspeed number them
        assert [p.rank for p in places] == list(range(len(resources)))


@pytest.mark.parametrize(
    ("visible", "chosen"),
    [(["wxyz"] * 4, [0, 1, 2, 3]), (["w", "x", "y", "z"], [0, 0, 0, 0]), (["wx", "yz", "wx", "yz"], [0, 0, 1, 1])],
)
def test_each_rank_gets_its_own_gpu_whichever_it_sees(visible, chosen):
    resources = [RankResources("node", [0], list(gpus)) for gpus in visible]
    assert [place(resources, task).gpu for task in range(4)] == chosen and not gpu_problem(resources)


def test_a_node_that_has_lost_its_gpus():
    assert "A rank on b sees no GPU" in gpu_problem([RankResources("a", [0], ["x"]), RankResources("b", [0], [])])


@pytest.mark.parametrize(
    ("allowed", "threads"),
    [
        ([range(12)] * 4, [3, 3, 3, 3]),
        ([range(2), range(2, 12)], [2, 10]),
        ([range(6), range(6), range(6), range(6, 12)], [2, 2, 2, 6]),
        ([range(2)] * 3, [1, 1, 1]),
    ],
)
def test_cores_are_shared_among_a_nodes_ranks(allowed, threads):
    resources = [
        *(RankResources("here", list(mine), []) for mine in allowed),
        RankResources("elsewhere", list(range(12)), []),
    ]
    assert [place(resources, task).threads for task in range(len(allowed))] == threads


def test_cores_that_are_seen_but_not_granted(system, monkeypatch):
    share = partial(cores.fair_share, range(64), [range(64)] * 2)
    system("own", "0::/job/step\n2:cpu,cpuacct:/")
    system("fs/cgroup/cpu.max", "max 100000")
    system("fs/cgroup/cpu/cpu.cfs_quota_us", -1)
    system("fs/cgroup/cpu/cpu.cfs_period_us", 100000)
    assert share() == 32
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "16")
    assert share() == 8
    system("fs/cgroup/cpu/cpu.cfs_quota_us", 1000000)
    assert share() == 5
    system("fs/cgroup/job/cpu.max", "450000 100000")
    assert share() == 2


def test_hardware_threads_count_once(system, monkeypatch):
    monkeypatch.setattr(cores, "available_cores", lambda: {0, 1, 2, 10, 11})
    for core, siblings in {0: "0-1", 1: "0-1", 2: "2,10", 10: "2,10", 11: "3,11"}.items():
        system(f"devices/system/cpu/cpu{core}/topology/thread_siblings_list", siblings)
    assert cores.physical_cores() == {0, 2, 3}


def see_six_cores():
    del os.environ["OMP_NUM_THREADS"]
    placement.physical_cores, cores._allowance = lambda: set(range(6)), lambda: 6


def test_the_share_reaches_pytorch(trainings):
    assert "threads per rank: 3" in trainings.run("train.steps=1", 2, before=see_six_cores).outcome.check().stderr


def see_one_gpu():
    placement.visible_gpus = lambda: ["x"]


def test_more_ranks_than_gpus():
    outcome = command("train", "tiny", ranks=3, before=see_one_gpu)
    assert (
        outcome.codes == [1, 0, 0] and outcome.stderr.count("share 1 GPU.") == 1 and "Traceback" not in outcome.stderr
    )


def be_a_node_alone():
    socket.gethostname = lambda: f"node{os.environ['RANK']}"


def test_a_tensor_group_across_nodes_is_refused(trainings):
    run = trainings.run("parallel.tensor=2", 2, before=be_a_node_alone)
    assert "or set parallel.tensor=1" in run.outcome.error() and not any(run.folder.iterdir())


def lose_mpi4py():
    sys.modules["mpi4py"] = None


def test_unconnected_copies_of_a_run_are_refused():
    variables = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}
    assert "pip install mpi4py" in command("train", "tiny", environment=variables, before=lose_mpi4py).error()
    assert "mpi4py can't join them" in command("train", "tiny", environment=variables).error()


def test_a_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(taken.getsockname()[1])}
        outcome = command("train", "tiny", environment=address | {"RANK": "0", "WORLD_SIZE": "2"})
    assert "that MASTER_PORT is free" in outcome.error()
