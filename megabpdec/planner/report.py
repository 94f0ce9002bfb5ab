"""A plan as one JSON value, and that value as text."""

from collections.abc import Collection, Iterator
from typing import Any

from megabpdec.config import Config
from megabpdec.config.overrides import as_override
from megabpdec.parallel.memory import footprint, stages_of
from megabpdec.parallel.room import GIB, GPU_MARGIN, GPU_RESERVE
from megabpdec.planner import timing
from megabpdec.planner.search import Candidate, room_on, search
from megabpdec.planner.sizes import architecture_of
from megabpdec.planner.timing import Cluster
from megabpdec.planner.traffic import traffic

Facts = dict[str, Any]

CHOSEN = ("parallel.", "train.recompute")  # by prefix


def make_plan(config: Config, given: Collection[str], cluster: Cluster, vocab_size: int | None, top: int) -> Facts:
    architecture, origin = architecture_of(config, vocab_size, " To plan without it, give --vocab-size.")
    candidates = search(config, architecture, cluster, given)
    precision = candidates[0].stages[0].precision
    [whole] = stages_of(config.updated("parallel", tensor=1, pipeline=1), architecture, 1, precision, on_gpu=True)
    return {
        "parameters": whole.elements,
        "vocab_size": architecture.vocab_size,
        "vocab_size_origin": origin,
        "precision": precision,
        "steps": config.train.steps,
        "global_batch": config.train.global_batch,
        "seq_len": config.data.seq_len,
        "gpu": cluster.gpu.called,
        "gpus": cluster.gpus,
        "gpus_per_node": cluster.gpus_per_node,
        "usable_bytes": round(room_on(cluster)),
        "layouts_that_fit": len(candidates),
        "layouts": [_layout(candidate, config, given) for candidate in candidates[:top]],
        "assumptions": [
            f"Of {cluster.gpu.memory_gib:g} GiB, {GPU_RESERVE / GIB:g} go to CUDA and NCCL, "
            f"and {GPU_MARGIN:.0%} of the rest is kept free.",
            *timing.assumptions(cluster, precision),
        ],
    }


def plan_lines(plan: Facts) -> Iterator[str]:
    nodes, usable = plan["gpus"] // plan["gpus_per_node"], plan["usable_bytes"] / GIB
    yield "model    {parameters:,} parameters, vocabulary {vocab_size:,} ({vocab_size_origin})".format_map(plan)
    yield "run      {steps:,} steps of {global_batch:,} x {seq_len:,} tokens, {precision}".format_map(plan)
    yield f"cluster  {nodes} x {plan['gpus_per_node']} {plan['gpu']}, {usable:.1f} GiB usable on each\n"
    rows = [{"#": str(number)} | _cells(layout) for number, layout in enumerate(plan["layouts"], 1)]
    widths = [max(len(title), *(len(row[title]) for row in rows)) for title in rows[0]]
    for cells in (rows[0], *(row.values() for row in rows)):
        yield "  ".join(map(str.rjust, cells, widths))
    yield f"\nOverrides, for {len(rows)} of the {plan['layouts_that_fit']} layouts that fit:"
    for row, layout in zip(rows, plan["layouts"], strict=True):
        yield f"{row['#']:>{widths[0]}}  {' '.join(layout['overrides'])}"
    yield "\nMemory is the fullest GPU's, and sent is the busiest one's in a step."
    yield "* An estimate, never measured on a GPU. It assumes:"
    yield from (f"- {assumption}" for assumption in plan["assumptions"])


def _layout(candidate: Candidate, config: Config, given: Collection[str]) -> Facts:
    stages, rows, (seconds, bubble) = candidate
    chosen, before = stages[0].config, config.flat()
    footprints = [footprint(stage, rows) for stage in stages]
    fullest = max(footprints, key=lambda each: each.peak)
    busiest = max((traffic(stage, rows) for stage in stages), key=sum)
    memory = {name: getattr(fullest, name) for name in ("state", "activations", "update", "peak")}
    memory["host"] = max(each.host for each in footprints)
    overrides = [
        as_override(key, value)
        for key, value in chosen.flat().items()
        if key.startswith(CHOSEN) and (value != before[key] or key in given)
    ]
    return {
        "data": stages[0].data_ranks,
        **chosen.parallel.model_dump(),
        "recompute": chosen.train.recompute,
        "micro_batch": rows,
        "micro_batches": stages[0].micro_batches(rows),
        "memory_bytes": {name: round(size) for name, size in memory.items()},
        "sent_bytes": {name: round(size) for name, size in busiest._asdict().items()},
        "bubble": bubble,
        "estimated_tokens_per_s": stages[0].tokens(config.train.global_batch) / seconds,
        "estimated_days": config.train.steps * seconds / 86_400,
        "overrides": [*overrides, f"train.micro_batch={rows}"],
    }


def _cells(layout: Facts) -> dict[str, str]:
    memory = layout["memory_bytes"]
    return {name: str(layout[name]) for name in ("data", "tensor", "pipeline", "zero")} | {
        "rows": f"{layout['micro_batches']} x {layout['micro_batch']}",
        "state GiB": f"{memory['state'] / GIB:.1f}",
        "peak GiB": f"{memory['peak'] / GIB:.1f}",
        "sent GiB": f"{sum(layout['sent_bytes'].values()) / GIB:,.1f}",
        "bubble": f"{layout['bubble']:.0%}",
        "tokens/s*": f"{_rounded(layout['estimated_tokens_per_s']):,.0f}",
        "days*": f"{_rounded(layout['estimated_days']):,g}",
    }


def _rounded(estimate: float) -> float:
    return float(f"{estimate:.2g}")
