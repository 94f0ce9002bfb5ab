"""A config's architecture, found without its data where that can be done.

Every layout that a cluster allows, each with the settings that make it fastest.

A plan as one JSON value, and that value as text.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from megabpdec.config import Config
from megabpdec.config.loading import as_override
from megabpdec.data.blend import recorded_tokenizer
from megabpdec.data.tokenizer import load_tokenizer
from megabpdec.distributed.context import DistContext
from megabpdec.distributed.parallel_dims import check_parallel_dims
from megabpdec.distributed.placement import check_tensor_groups
from megabpdec.engine.memory import (
    GIB,
    GPU_MARGIN,
    GPU_RESERVE,
    Stage,
    footprint,
    max_micro_batch,
    needed,
    stages_of,
    usable,
)
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture, continued_architecture, new_architecture
from megabpdec.planner import cost_model as timing
from megabpdec.planner.cost_model import Cluster, Timing, step_time, traffic
from megabpdec.training.dataloader import MicroBatchSampler

USUAL_VOCABULARY = {"roberta": 50_265, "xlm-roberta": 250_002, "modernbert": 50_368}
BERT_VOCABULARY = 30_522
MOST_BLOCKS, MOST_WIDTH = 200, 1 << 20


def architecture_of(config: Config, vocab_size: int | None, advice: str = "") -> tuple[Architecture, str]:
    """With where its vocabulary's size came from. `advice` is for when the tokenizer can't be found."""
    model, data = config.model, config.data
    if model.init_from:
        from megabpdec.convert.sources import open_source  # it brings every format's reader

        source = open_source(config, DistContext()).architecture  # type: ignore[union-attr]
        source = replace(source, max_positions=max(model.max_positions or 0, source.max_positions))
        architecture = continued_architecture(config, source, model.init_from)
    else:
        architecture = new_architecture(config, BERT_VOCABULARY, pad_id=1)
    _check_limits(architecture)

    if vocab_size:
        origin = "from --vocab-size"
    elif model.init_from and not model.new_tokenizer:
        vocab_size, origin = architecture.vocab_size, f"from {model.init_from}"
    elif data.tokenizer or data.train:
        try:
            name = data.tokenizer or recorded_tokenizer(data)
            vocab_size, origin = load_tokenizer(name).vocab_size, f"from {name}"
        except UserError as error:
            raise UserError(f"{error}{advice}") from None
    else:
        vocab_size, origin = USUAL_VOCABULARY.get(architecture.export_as, BERT_VOCABULARY), "assumed; see --vocab-size"
    return replace(architecture, vocab_size=vocab_size), origin


def _check_limits(architecture: Architecture) -> None:
    if architecture.layers + architecture.decoder_layers > MOST_BLOCKS:
        raise UserError(f"The planner takes at most {MOST_BLOCKS} layers. Lower model.layers or decoder.layers.")
    for key in ("hidden", "mlp", "max_positions"):
        if getattr(architecture, key) > MOST_WIDTH:
            raise UserError(f"The planner takes a model.{key} of at most {MOST_WIDTH:,}. Lower it.")


MOST_STAGES = 32


class Candidate(NamedTuple):
    stages: list[Stage]
    rows: int
    timing: Timing


def search(config: Config, architecture: Architecture, cluster: Cluster, given: Collection[str]) -> list[Candidate]:
    """Fastest first. The settings named in `given` stay as the config has them."""
    precision = "bf16" if config.train.precision == "auto" else config.train.precision
    room, is_fixed = room_on(cluster), "train.micro_batch" in given and isinstance(config.train.micro_batch, int)
    allowed = _allowed(config, architecture, cluster, given)
    variants = [stages_of(variant, architecture, cluster.gpus, precision, on_gpu=True) for variant in allowed]
    candidates = [
        Candidate(stages, rows, step_time(stages, rows, cluster))
        for stages in variants
        for rows in _micro_batches(stages, room, is_fixed)
        if needed(stages, rows) <= room
    ]
    if not candidates:
        least = min(needed(stages, max(_micro_batches(stages, 0, is_fixed), default=1)) for stages in variants)
        fixed = [key for key in given if key in (*_choices(cluster), "parallel.sequence", "train.micro_batch")]
        raise UserError(
            f"No layout fits: the leanest needs {least / GIB:,.1f} GiB on a GPU, and {room / GIB:.1f} are usable. "
            f"Try {f'''leaving out {' and '.join(fixed)}, ''' if fixed else ''}more or larger GPUs, "
            "or a shorter data.seq_len."
        )
    best: dict[tuple[int, int, int], Candidate] = {}
    for candidate in sorted(candidates, key=lambda candidate: candidate.timing.seconds):
        parallel = candidate.stages[0].config.parallel
        # With one replica, ZeRO has nothing to share out.
        zero = parallel.zero if candidate.stages[0].data_ranks > 1 else 0
        best.setdefault((parallel.tensor, parallel.pipeline, zero), candidate)
    return list(best.values())


def room_on(cluster: Cluster) -> float:
    return usable(cluster.gpu.memory_gib * GIB, on_gpu=True)


def _choices(cluster: Cluster) -> dict[str, list[Any]]:
    return {
        "parallel.tensor": [size for size in range(1, cluster.gpus_per_node + 1) if cluster.gpus_per_node % size == 0],
        "parallel.pipeline": [size for size in range(1, MOST_STAGES + 1) if cluster.gpus % size == 0],
        "parallel.zero": [1, 2, 3],
        "parallel.offload": [False, True],
        "train.recompute": [False, True],
    }


def _allowed(config: Config, architecture: Architecture, cluster: Cluster, given: Collection[str]) -> list[Config]:
    settings = config.flat()
    choices = {key: [settings[key]] if key in given else values for key, values in _choices(cluster).items()}
    allowed, refusals = [], []
    for tensor, pipeline, zero, offload, recompute in product(*choices.values()):
        # Sequence parallelism saves memory, and sends next to nothing more.
        sequence = config.parallel.sequence if "parallel.sequence" in given else tensor > 1
        layout = {"tensor": tensor, "sequence": sequence, "pipeline": pipeline, "zero": zero, "offload": offload}
        variant = config.updated("parallel", **layout).updated("train", recompute=recompute)
        try:
            check_parallel_dims(variant.parallel, architecture, cluster.gpus)
            check_tensor_groups(tensor, ["any node"] * cluster.gpus_per_node)
            allowed.append(variant)
        except UserError as refusal:
            refusals.append(refusal)
    if not allowed:
        raise refusals[0]  # the plainest variant's
    return allowed


def _micro_batches(stages: list[Stage], room: float, is_fixed: bool) -> Iterator[int]:
    """The largest that fits, evened out as `train` does. A pipeline may be faster with a smaller one."""
    train, data_ranks = stages[0].config.train, stages[0].data_ranks
    if is_fixed and isinstance(train.micro_batch, int):
        most = train.micro_batch
    else:
        most = max_micro_batch(stages, room, math.ceil(train.global_batch / data_ranks))
    while most:
        rows = MicroBatchSampler.evenly(
            train.global_batch, 0, data_ranks, most, multiple=1, fixed_shapes=True
        ).micro_batch
        yield rows
        most = rows // 2 if len(stages) > 1 and not is_fixed else 0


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
