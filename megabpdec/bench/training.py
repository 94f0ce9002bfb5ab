"""Whole steps (data, forward, backward, optimizer), on the same sequences, counting only real tokens."""

from functools import partial
from statistics import fmean, median

from megabpdec.bench.peer import Peer
from megabpdec.bench.results import Row
from megabpdec.bench.timing import WARM_UPS, Side, Work, compare
from megabpdec.bench.workload import Workload
from megabpdec.training.speed import matmul_rate

OUR_SIDES = {"ours": (), "bert": ("decoder.layers=0", "decoder.unmask=null", "objective.hide=none")}
ENDLESS = range(1, 1 << 40)


def measure(workload: Workload) -> list[Row]:
    histories: dict[str, list[dict[str, float]]] = {}
    peers: dict[str, Peer] = {}

    def ours(name: str) -> Work:
        steps, history = workload.trainer(workload.run(*OUR_SIDES[name])).steps(ENDLESS), histories.setdefault(name, [])

        def step() -> float:
            history.append(next(steps))
            return history[-1]["tokens"]

        return step

    def theirs(name: str) -> Work:
        peers[name] = Peer(workload, workload.run(), compiled=name == "compiled")
        return peers[name].step

    sides = [
        Side(name, partial(ours if name in OUR_SIDES else theirs, name), name in OUR_SIDES) for name in workload.sides
    ]
    best_before = matmul_rate(workload.device, workload.dtype)
    rows = compare(sides, workload.turns, workload.device)
    matmul_tflops = max(best_before, matmul_rate(workload.device, workload.dtype)) / 1e12
    for row in (row for row in rows if row["status"] == "ok"):
        if peer := peers.get(row["side"]):
            row["padding"] = 1 - peer.tokens / peer.slots
            continue
        history = histories[row["side"]][WARM_UPS:]
        tflops = median(step["tflops"] for step in history)
        row |= {"tflops": tflops, "matmul_tflops": matmul_tflops, "matmul_share": tflops / matmul_tflops}
        row["data_wait"] = fmean(step["data_wait"] for step in history)
    return rows
