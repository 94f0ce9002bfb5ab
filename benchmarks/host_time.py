"""What a step of `bpdec-base` costs the host, on the stand-in CUDA of tests/cuda: no GPU is needed.

    make install-cuda
    python benchmarks/host_time.py
    python benchmarks/host_time.py --sides ours --profile

Our sides are the real `train` command on 2 devices: bf16, compiled, micro-batches of 32 x 512. `transformers` is its
compiled BERT-base on one device, with the same micro-batch. The stand-in computes nothing and moves no data, so a
step's time is all the host's, without the driver's share. Sides take turns, and each figure is that of the worse rank.
"""

import argparse
import cProfile
import io
import os
import pstats
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing
from itertools import count, pairwise
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT))  # last, so that the other commit's package comes first in its ranks

from tests.cuda.base_model import RANKS, base_settings, make_text  # noqa: E402

SIDES = {
    "ours": {},
    "other": {},
    "accumulating": {"micro_batches": 8},
    "zero2": {"zero": 2},
    "transformers": {"ranks": 1},
}
STEPS_IN_A_TURN, PROFILE_LINES = 5, 45
PATIENT = ["run.timeout_minutes=1000", "run.patience_minutes=1000"]  # a side stands still during the others' turns


class Side:
    """Running ranks, which take steps when they are asked to."""

    def __init__(self, name, text, folder, package=None):
        folder.mkdir()
        ranks, self._log = SIDES[name].get("ranks", RANKS), folder / "log"
        settings = [*base_settings(text, **SIDES[name]), *PATIENT, f"run.dir={folder}/run"]
        with socket.create_server(("127.0.0.1", 0)) as probe:
            rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "WORLD_SIZE": ranks}
        shared = (
            os.environ | rendezvous | {"STANDIN_FOLDER": folder, "CUDA_VISIBLE_DEVICES": "0,1", "OMP_NUM_THREADS": 1}
        )
        shared["PYTHONPATH"] = package or ROOT
        self._connections, self._processes = [], []
        for rank in range(ranks):
            ours, theirs = Pipe()
            command = [ROOT / "tests/cuda/with_cuda.sh", sys.executable, __file__, "--rank", str(theirs.fileno())]
            with theirs, self._log.open("a") as log:
                process = subprocess.Popen(
                    [*command, name, str(package or ROOT), *settings],
                    env={key: str(value) for key, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()},
                    pass_fds=[theirs.fileno()],
                    stdout=log,
                    stderr=log,
                )
            self._connections.append(ours)
            self._processes.append(process)

    def ask(self, task):
        """Each rank's answer."""
        try:
            for connection in self._connections:
                connection.send(task)
            return [connection.recv() for connection in self._connections]
        except (EOFError, ConnectionError):
            sys.exit(f"A rank has ended:\n{self._log.read_text()}")

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()


# A rank's tasks. Each is a generator that is advanced as a step begins.


def warm_up(weights):
    from tests.cuda.counts import WARM_UP

    for _ in range(WARM_UP):
        yield


def time_steps(weights):
    yield  # during the pause, the loader and the other rank have got ahead
    clocks = [(time.perf_counter(), time.process_time())]
    for _ in range(STEPS_IN_A_TURN):
        yield
        clocks.append((time.perf_counter(), time.process_time()))
    return [(after[0] - before[0], after[1] - before[1]) for before, after in pairwise(clocks)]


def profile_steps(weights):
    import torch

    with torch.autograd.set_multithreading_enabled(False), cProfile.Profile() as profile:  # it sees only this thread
        for _ in range(STEPS_IN_A_TURN):
            yield
    statistics = pstats.Stats(profile, stream=(text := io.StringIO())).strip_dirs()
    for order in ("tottime", "cumtime"):
        statistics.sort_stats(order).print_stats(PROFILE_LINES)
    return text.getvalue()


def count_step(weights):
    """The last task, since its hooks would slow the others."""
    from tests.cuda import counts

    counter = counts.Counter()
    while not (events := counter(weights)):
        yield
    names = [f"{event.kind} {event.name}" for event in events if event.kind in (*counts.LAUNCHES, "sync")]
    return counts.count(events)._asdict(), names


def serve(connection, weights):
    tasks = {task.__name__: task for task in (warm_up, time_steps, profile_steps, count_step)}
    while True:
        connection.send((yield from tasks[connection.recv()](weights)))


def be_a_rank(descriptor, name, package, *settings):
    import megabpdec
    from megabpdec.cli import main as command
    from tests.cuda.probes import before_each_step, skip_attention_check, skip_tile_timing

    assert Path(megabpdec.__file__).is_relative_to(package), f"{megabpdec.__file__} is not the code to be measured"
    connection, weights = Connection(int(descriptor)), []
    server = serve(connection, weights)
    if name == "transformers":
        return train_peer(settings, server, weights)

    def advance(engine):
        if not weights:
            weights.extend(engine.parameters.values())
        next(server)

    skip_attention_check()
    skip_tile_timing()
    before_each_step(advance)
    sys.argv = ["megabpdec", "train", "bpdec-base", *settings]
    return command()


def train_peer(settings, server, weights):
    import torch

    from megabpdec.bench.hf_baseline import HFTrainer
    from megabpdec.bench.workload import Workload
    from megabpdec.distributed.context import init_distributed

    torch.backends.cuda.enable_cudnn_sdp(False)  # the stand-in has no cuDNN, so SDPA takes FlashAttention
    with init_distributed() as dist_ctx:
        workload = Workload("bpdec-base", list(settings), Path(os.environ["STANDIN_FOLDER"]), dist_ctx)
        peer = HFTrainer(workload, workload.run(), compiled=True)
        weights.extend(peer.model.parameters())
        for step in count(1):
            next(server)
            peer.step(step)


def install(commit, folder):
    """The package as it was at a commit, with its extensions built."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], stdout=subprocess.PIPE, check=True).stdout
    (folder / "source").mkdir()
    subprocess.run(["tar", "-x", "-C", folder / "source"], input=archive, check=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--target", folder / "package", folder / "source"], check=True)
    return folder / "package"


def print_table(labels, times, counts):
    columns = ["Side", "Launches", "Synchronisations", "Blocking CPU collectives", "Gradient bytes issued early"]
    columns += ["Sent, MB", "Unoverlapped, MB", "Host, ms: median (best)", "CPU time, ms"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    medians = {name: median(wall for wall, _ in steps) for name, steps in times.items()}
    for name, ranks in counts.items():
        worst = {key: max(rank[key] for rank in ranks) for key in ranks[0]}
        early = [rank["reduced_early_bytes"] / rank["reduced_bytes"] for rank in ranks if rank["reduced_bytes"]]
        cells = [labels[name], f"{worst['launches']:,}", worst["synchronisations"], worst["blocking_cpu_collectives"]]
        cells += [f"{min(early):.1%}" if early else ""]
        cells += [f"{worst[key] / 1e6:.1f}" for key in ("sent_bytes", "unoverlapped_bytes")]
        cells += [f"{1e3 * medians[name]:.1f} ({1e3 * min(times[name])[0]:.1f})"]
        cells += [f"{1e3 * median(cpu for _, cpu in times[name]):.1f}"]
        print(f"| {' | '.join(map(str, cells))} |")
    if {"ours", "other"} <= medians.keys():
        print(f"\nThe host's time is {medians['ours'] / medians['other']:.2f} of that of {labels['other']}.")


def print_profile(label, profile, names):
    readable = subprocess.run(["c++filt"], input="\n".join(names), stdout=subprocess.PIPE, text=True, check=True)
    print(f"\n{label}: one step's launches and synchronisations")
    for name, number in Counter(line[:200] for line in readable.stdout.splitlines()).most_common():
        print(f"{number:6}  {name}")
    print(f"\n{label}: {STEPS_IN_A_TURN} steps of rank 0 under cProfile\n{profile}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=[name for name in SIDES if name != "other"])
    parser.add_argument(
        "--commit", default="HEAD", help="what the side `other` runs; tests/cuda/probes.py must fit its code"
    )
    parser.add_argument("--turns", type=int, default=50)
    parser.add_argument("--profile", action="store_true", help="also list the launches, and where the time goes")
    options = parser.parse_args()
    labels = {"ours": "This checkout", "other": options.commit, "accumulating": "8 micro-batches", "zero2": "ZeRO 2"}
    labels["transformers"] = "`transformers`, one device"

    with tempfile.TemporaryDirectory() as scratch, ExitStack() as running:
        folder, sides = Path(scratch), {}
        text = make_text(folder)
        for name in options.sides:
            print(f"Starting {labels[name]}", file=sys.stderr)
            package = install(options.commit, folder) if name == "other" else None
            sides[name] = running.enter_context(closing(Side(name, text, folder / name, package)))
            sides[name].ask("warm_up")
        times = {name: [] for name in sides}
        for _ in range(options.turns):
            for name, side in sides.items():
                times[name] += max(side.ask("time_steps"), key=lambda steps: sum(wall for wall, _ in steps))
        profiles = {name: side.ask("profile_steps")[0] for name, side in sides.items() if options.profile}
        counted = {name: side.ask("count_step") for name, side in sides.items()}
    print_table(labels, times, {name: [counts for counts, _ in ranks] for name, ranks in counted.items()})
    for name, profile in profiles.items():
        print_profile(labels[name], profile, counted[name][0][1])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        be_a_rank(*sys.argv[2:])
    else:
        main()
