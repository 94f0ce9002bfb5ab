"""One run on two hosts, made of network namespaces, with no launcher to clean up when the cable is pulled."""

import ctypes
import os
import subprocess
import time
from contextlib import ExitStack
from functools import partial

import pytest

from tests.cluster.cluster import PATH, missing_for_cluster
from tests.cluster.conftest import require
from tests.jobs import assert_identical
from tests.sabotage import STEP, at, each

pytestmark = pytest.mark.slow

TIMEOUT = 8  # seconds
ADDRESSES = {"alder": "10.0.0.1", "birch": "10.0.0.2"}
# Each host also has a network that leads nowhere, as Docker's bridge does, and that comes first.
BOOT = """
hostname "$0" && mount --bind "$1" /etc/hosts && ip link set lo up
ip link add bridge0 type veth peer name unplugged && ip address add 172.17.0.1/16 dev bridge0
ip link set bridge0 up && ip link set unplugged up
echo ready && exec cat
"""


def ip(host, *arguments):
    subprocess.run(["nsenter", f"--target={host}", "--net", "ip", *arguments], env={"PATH": PATH}, check=True)


@pytest.fixture
def hosts(tmp_path):
    """For each, a process that holds its namespaces until its input ends."""
    require(missing_for_cluster())
    with ExitStack() as running:
        pids = []
        for name in ADDRESSES:
            known = ADDRESSES | {"localhost": "127.0.0.1", name: "127.0.1.1"}  # as Debian's installer writes it
            (tmp_path / name).write_text("".join(f"{address} {host}\n" for host, address in known.items()))
            boot = ["unshare", "--net", "--uts", "--mount", "sh", "-ec", BOOT, name, tmp_path / name]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = running.enter_context(subprocess.Popen(boot, env={"PATH": PATH}, **pipes))
            assert process.stdout.readline() == b"ready\n"
            pids.append(process.pid)
        ip(pids[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", str(pids[1]))
        for pid, address in zip(pids, ADDRESSES.values(), strict=True):
            ip(pid, "address", "add", f"{address}/24", "dev", "cable")
            ip(pid, "link", "set", "cable", "up")
        yield pids


def move_to_host(hosts):
    """Ranks 0 and 1 to the first, 2 and 3 to the second."""
    host = hosts[int(os.environ["RANK"]) // 2]
    for kind in ("net", "uts", "mnt"):
        namespace = os.open(f"/proc/{host}/ns/{kind}", os.O_RDONLY)
        assert ctypes.CDLL(None).setns(namespace, 0) == 0
        os.close(namespace)


def cut(host, note, *_):
    ip(host, "link", "set", "cable", "down")
    note.write_text(str(time.monotonic()))


def test_a_cut_link_ends_every_rank_and_the_same_command_resumes(hosts, trainings, tmp_path):
    settings = f"run.timeout_minutes={TIMEOUT / 60} checkpoint.every=3 checkpoint.background=false"
    train = partial(trainings.start, settings, 4, tmp_path / "run", environment={"MASTER_ADDR": "alder"})
    move = partial(move_to_host, hosts)

    broken = train(before=each(move, at(STEP, partial(cut, hosts[1], tmp_path / "cut"), call=6, rank=3))).finish(60)
    assert broken.codes == [1] * 4 and not broken.left_behind and "Traceback" not in broken.stderr, broken.stderr
    assert time.monotonic() - float((tmp_path / "cut").read_text()) < TIMEOUT
    errors = [line.removeprefix("error: ") for line in broken.stderr.splitlines() if line.startswith("error: ")]
    assert len(errors) == 2, broken.stderr  # one on each side
    on_birch, on_alder = sorted(errors)
    assert on_birch.startswith("Rank 0 ") and " on alder) can't be reached from birch" in on_birch
    assert " on birch)" in on_alder and "can't be reached from alder" in on_alder
    for error in errors:
        assert "the network between them is down" in error and error in (tmp_path / "run/train.log").read_text()

    ip(hosts[1], "link", "set", "cable", "up")
    resumed = trainings.run(settings, 4, tmp_path / "run", environment={"MASTER_ADDR": "alder"}, before=move)
    assert "step 3" in resumed.outcome.check().stderr
    assert_identical(resumed, trainings.once("", 4))
