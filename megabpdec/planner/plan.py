"""Searches the parallel layouts that a cluster allows, and reports those that fit in memory, fastest first."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

from megabpdec.config import Config
from megabpdec.config.loading import as_override
from megabpdec.config.names import split_phase
from megabpdec.config.phases import in_phase, phases_of
from megabpdec.config.units import Unit
from megabpdec.convert.adapt import choose_tokenizer, with_inherited_decoder
from megabpdec.convert.grow import grown_architecture
from megabpdec.convert.hf.fit import check_exportable
from megabpdec.convert.pretrained import Pretrained
from megabpdec.data.blend import build_training_dataset, load_data_tokenizer
from megabpdec.data.tokenizer import Tokenizer, load_tokenizer
from megabpdec.distributed.context import DistContext
from megabpdec.distributed.parallel_dims import check_parallel_dims
from megabpdec.distributed.placement import check_tensor_groups
from megabpdec.engine import memory
from megabpdec.engine.memory import GIB, Stage, footprint, max_micro_batch, memory_budget, peak_memory
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture, continued_encoder, new_encoder
from megabpdec.model.decoders import for_pretraining
from megabpdec.model.families import FAMILIES, choose_hf_type
from megabpdec.objectives.registry import ObjectiveSpec
from megabpdec.planner.cost_model import Cluster, StepTime, assumptions, step_time, traffic
from megabpdec.training.architectures import following_architecture, with_positions_for
from megabpdec.training.dataloader import MicroBatchSampler
from megabpdec.training.generator import with_generator
from megabpdec.training.out_of_memory import stages_of
from megabpdec.training.teacher import with_teacher
from megabpdec.training.timeline import batch_sizes
from megabpdec.utils.logging import table_lines

# Past these, the search would take too long.
MAX_PLANNED_LAYERS, MAX_PLANNED_WIDTH, MAX_STAGES = 200, 1 << 20, 32
Json = dict[str, Any]


class Candidate(NamedTuple):
    config: Config  # with the layout's settings
    stages: list[Stage]
    micro_batch_size: int
    time: StepTime


def make_plan(config: Config, given: Collection[str], cluster: Cluster, vocab_size: int | None, top: int) -> Json:
    """The plan, as `--json` prints it. The search leaves the settings named in `given` as they are."""
    if config.model.init_with and not Path(str(config.model.init_from)).expanduser().exists():
        raise UserError(
            f"The model's shape comes from the run {config.model.init_from}, which doesn't exist. To plan ahead, give "
            "that run's config, with this phase's data.seq_len and train.global_batch."
        )
    phases = phases_of(config)
    first = phases[0].config
    architecture, origin = architecture_of(first, vocab_size, " To plan without it, give --vocab-size.")
    check_exportable(architecture, class_is_given=config.model.export_as is not None)
    if architecture.has_position_table and not (config.model.max_positions or config.model.init_from):
        architecture = with_positions_for(architecture, phases)
    plans: dict[str, Json] = {}
    for before, phase in pairwise([None, *phases]):
        assert phase
        with in_phase(phase.name):
            if before:
                architecture = following_architecture(architecture, before.config, phase.config)
                architecture = with_teacher(replace(architecture, teacher=None), phase.config)
            prefix = f"phases.{phase.name}." if phase.name else ""
            fixed = [name for scope, name in map(split_phase, given) if scope in ("", prefix)]
            plan = _plan_phase(phase.config, fixed, architecture, cluster, top, bool(prefix))
        for layout in plan["layouts"]:
            layout["overrides"] = [prefix + override for override in layout["overrides"]]
        plans[phase.name] = plan | {"vocab_size_origin": origin}
    if not config.phases:
        return plans[""]
    fastest = [plan["layouts"][0] for plan in plans.values()]
    return {
        "phases": [{"name": name} | plan for name, plan in plans.items()],
        "steps": sum(plan["steps"] for plan in plans.values()),
        "estimated_days": sum(layout["estimated_days"] for layout in fastest),
        "overrides": [override for layout in fastest for override in layout["overrides"]],
    }


def _plan_phase(
    config: Config, given: Collection[str], architecture: Architecture, cluster: Cluster, top: int, states_all: bool
) -> Json:
    """With `states_all`, a layout's overrides leave nothing to be inherited from the layout of the phase before."""
    samples_per = cache(partial(_samples_per, config))
    batch, spent = batch_sizes(config, samples_per), config.train.budget
    steps = int(spent.value) if spent.unit == "steps" else batch.steps_for(spent.value * samples_per(spent.unit))
    precision = "bf16" if config.train.precision == "auto" else config.train.precision
    budget = memory_budget(cluster.gpu.memory_gib * GIB, on_gpu=True)
    candidates = _search(config, given, architecture, cluster, precision, budget)
    [unsharded] = stages_of(config.updated("parallel", tensor=1, pipeline=1), architecture, 1, precision, on_gpu=True)
    return {
        "parameters": unsharded.elements,
        "vocab_size": architecture.vocab_size,
        "precision": precision,
        "steps": steps,
        "global_batch": config.train.global_batch,
        "seq_len": config.data.seq_len,
        "gpu": cluster.gpu.name,
        "gpus": cluster.gpus,
        "gpus_per_node": cluster.gpus_per_node,
        "usable_bytes": round(budget),
        "layouts_that_fit": len(candidates),
        "layouts": [
            _describe(candidate, config, config.flat() if states_all else given, batch.samples(steps))
            for candidate in candidates[:top]
        ],
        "assumptions": [
            f"Of a GPU's {cluster.gpu.memory_gib:g} GiB, CUDA and NCCL take {memory.GPU_RESERVE / GIB:g}, "
            f"and {memory.GPU_MARGIN:.0%} of the rest is kept free.",
            *assumptions(cluster, precision),
        ],
    }


def _samples_per(config: Config, unit: Unit) -> float:
    """A plan takes samples to be full, so that it needs the data only to count epochs."""
    if unit == "tokens":
        return 1 / config.data.seq_len
    return build_training_dataset(
        config.data, load_data_tokenizer(config.data), 0, ObjectiveSpec.of(config).packing()
    ).size


def architecture_of(config: Config, vocab_size: int | None, advice: str = "") -> tuple[Architecture, str]:
    """Also says where the vocabulary size came from. `advice` ends the error if the tokenizer can't be loaded."""
    model, data = config.model, config.data
    source = None
    if model.init_from:
        from megabpdec.convert.sources import open_init_from  # slow: it imports every format's reader

        source = open_init_from(model, DistContext())
    if source:
        source = with_generator(source, config, DistContext())
        config = with_inherited_decoder(config, source.architecture)
        max_positions = max(model.max_positions or 0, source.architecture.max_positions)
        start = grown_architecture(model, replace(source.architecture, max_positions=max_positions))
        encoder = continued_encoder(model, data.seq_len, start)
    else:
        encoder = new_encoder(model, data.seq_len, vocab_size=0, pad_id=1)  # the vocabulary size is set below
    architecture = for_pretraining(encoder, model, config)
    if architecture.layers + architecture.decoder_layers > MAX_PLANNED_LAYERS:
        raise UserError(f"The planner takes at most {MAX_PLANNED_LAYERS} layers. Lower model.layers or decoder.layers.")
    for name in ("hidden", "mlp", "max_positions", "embedding_size", "lm_head_size"):
        if getattr(architecture, name) > MAX_PLANNED_WIDTH:
            raise UserError(f"The planner takes a model.{name} of at most {MAX_PLANNED_WIDTH:,}. Lower it.")

    if vocab_size:
        origin = "from --vocab-size"
    elif source and not model.new_tokenizer:
        vocab_size, origin = architecture.vocab_size, f"from {model.init_from}"
        tokenizer = _tokenizer(config, source, advice) if source.tokenizer else None
        if tokenizer and tokenizer.vocab_size > vocab_size:  # the run will add rows
            vocab_size, origin = tokenizer.vocab_size, f"from {tokenizer.name}"
    elif data.tokenizer or data.train:
        tokenizer = _tokenizer(config, source, advice)
        vocab_size, origin = tokenizer.vocab_size, f"from {tokenizer.name}"
    else:
        vocab_size = architecture.vocab_size if source else FAMILIES[choose_hf_type(model)].usual_vocab_size
        origin = "assumed; see --vocab-size"
    return with_teacher(replace(architecture, vocab_size=vocab_size), config), origin


def _tokenizer(config: Config, source: Pretrained | None, advice: str) -> Tokenizer:
    try:
        data = config.data  # a plan needs no data.train, and reads it only to find the tokenizer
        return load_tokenizer(data.tokenizer) if data.tokenizer else choose_tokenizer(config, source)
    except UserError as error:
        raise UserError(f"{error}{advice}") from None


def _search(
    config: Config, given: Collection[str], architecture: Architecture, cluster: Cluster, precision: str, budget: float
) -> list[Candidate]:
    """The fastest candidate for each tensor-parallel size, pipeline-parallel size and ZeRO stage, fastest first."""
    requested = config.train.micro_batch
    fixed_size = requested if "train.micro_batch" in given and isinstance(requested, int) else None
    candidates, least_needed = [], math.inf
    for variant in _variants(config, given, architecture, cluster):
        stages = stages_of(variant, architecture, cluster.gpus, precision, on_gpu=True)
        for size in _micro_batch_sizes(stages, budget, fixed_size):
            required = peak_memory(stages, size)
            least_needed = min(least_needed, required)
            if required <= budget:
                candidates.append(Candidate(variant, stages, size, step_time(stages, size, cluster)))
    if not candidates:
        fixed = [name for name in given if name in (*_choices(cluster), "parallel.sequence", "train.micro_batch")]
        leaving_out = f"leaving out {' and '.join(fixed)}, " if fixed else ""
        raise UserError(
            f"No layout fits: the smallest needs {least_needed / GIB:,.1f} GiB on a GPU, and {budget / GIB:.1f} are "
            f"usable. Try {leaving_out}more or larger GPUs, or a shorter data.seq_len."
        )
    best: dict[tuple[int, int, int], Candidate] = {}
    for candidate in sorted(candidates, key=lambda candidate: candidate.time.seconds):
        parallel = candidate.config.parallel
        zero = parallel.zero if candidate.stages[0].dp_size > 1 else 0  # on one replica, ZeRO shards nothing
        best.setdefault((parallel.tensor, parallel.pipeline, zero), candidate)
    return list(best.values())


def _choices(cluster: Cluster) -> dict[str, list[Any]]:
    return {
        "parallel.tensor": [size for size in range(1, cluster.gpus_per_node + 1) if cluster.gpus_per_node % size == 0],
        "parallel.pipeline": [size for size in range(1, MAX_STAGES + 1) if cluster.gpus % size == 0],
        "parallel.zero": [1, 2, 3],
        "parallel.offload": [False, True],
        "train.recompute": [False, True],
    }


def _variants(config: Config, given: Collection[str], architecture: Architecture, cluster: Cluster) -> list[Config]:
    """The config with each combination of choices that `train` would accept."""
    settings = config.flat()
    choices = [[settings[name]] if name in given else values for name, values in _choices(cluster).items()]
    variants, refusals = [], []
    for tensor, pipeline, zero, offload, recompute in product(*choices):
        # Sequence parallelism saves memory, and adds almost no communication.
        sequence = config.parallel.sequence if "parallel.sequence" in given else tensor > 1
        layout = {"tensor": tensor, "sequence": sequence, "pipeline": pipeline, "zero": zero, "offload": offload}
        variant = config.updated("parallel", **layout).updated("train", recompute=recompute)
        try:
            check_parallel_dims(variant.parallel, architecture, cluster.gpus)
            check_tensor_groups(tensor, ["any node"] * cluster.gpus_per_node)
            variants.append(variant)
        except UserError as refusal:
            refusals.append(refusal)
    if not variants:
        raise refusals[0]  # that of the simplest layout
    return variants


def _micro_batch_sizes(stages: list[Stage], budget: float, fixed_size: int | None) -> Iterator[int]:
    """The sizes to try: the largest that fits (or 1), and for a pipeline its halves too, which shrink the bubble."""
    batch_size, ranks = stages[0].train.global_batch, stages[0].dp_size
    limit = fixed_size or max_micro_batch(stages, budget, math.ceil(batch_size / ranks)) or 1
    while limit:
        size = MicroBatchSampler.evenly(batch_size, 0, ranks, limit, 1, True).micro_batch  # as `train` evens it out
        yield size
        limit = size // 2 if len(stages) > 1 and not fixed_size else 0


def _describe(candidate: Candidate, config: Config, given: Collection[str], samples: int) -> Json:
    chosen, stages, size, (seconds, bubble) = candidate
    footprints = [footprint(stage, size) for stage in stages]
    fullest = max(footprints, key=lambda each: each.peak)
    busiest = max((traffic(stage, size) for stage in stages), key=sum)
    sizes = {name: getattr(fullest, name) for name in ("state", "activations", "update", "peak")}
    sizes["host"] = max(each.host for each in footprints)
    before = config.flat()
    overrides = [
        as_override(name, value)
        for name, value in chosen.flat().items()
        if name.startswith(("parallel.", "train.recompute")) and (value != before[name] or name in given)
    ]
    return {
        "data": stages[0].dp_size,
        **chosen.parallel.model_dump(),
        "recompute": chosen.train.recompute,
        "micro_batch": size,
        "micro_batches": stages[0].num_micro_batches(size),
        "memory_bytes": {name: round(value) for name, value in sizes.items()},
        "sent_bytes": {name: round(value) for name, value in busiest._asdict().items()},
        "bubble": bubble,
        "estimated_tokens_per_s": stages[0].count("tokens", config.train.global_batch) / seconds,
        "estimated_days": samples / config.train.global_batch * seconds / 86_400,
        "overrides": [*overrides, f"train.micro_batch={size}"],
    }


def plan_lines(plan: Json) -> Iterator[str]:
    phases = plan.get("phases", [plan])
    for phase in phases:
        if "name" in phase:
            yield f"phase    {phase['name']}"
        yield from _phase_lines(phase)
    if "phases" in plan:
        days = float(f"{plan['estimated_days']:.2g}")
        yield f"With each phase's first layout, the run's {plan['steps']:,} steps take {days:,g} days*.\n"
    yield "DP, TP and PP are the data-, tensor- and pipeline-parallel sizes."
    yield "Micro-batches: how many a rank runs in a step x their size."
    yield "State (weights, gradients, optimizer) and peak are on the fullest GPU. Sent is by the busiest, in one step."
    yield "* An estimate, never measured on a GPU. It assumes:"
    yield from (f"- {assumption}" for assumption in phases[0]["assumptions"])


def _phase_lines(plan: Json) -> Iterator[str]:
    nodes, usable = plan["gpus"] // plan["gpus_per_node"], plan["usable_bytes"] / GIB
    yield "model    {parameters:,} parameters, vocabulary {vocab_size:,} ({vocab_size_origin})".format_map(plan)
    yield "run      {steps:,} steps of {global_batch:,} samples x {seq_len:,} tokens, {precision}".format_map(plan)
    yield f"cluster  {nodes} x {plan['gpus_per_node']} {plan['gpu']}, {usable:.1f} GiB usable on each GPU\n"
    rows = [[number, *_table_row(layout)] for number, layout in enumerate(plan["layouts"], 1)]
    head = "#,DP,TP,PP,ZeRO,micro-batches,state GiB,peak GiB,sent GiB,bubble,tokens/s*,days*"
    yield from table_lines(head.split(","), rows)
    yield f"\nSettings to add to `megabpdec train`, for {len(rows)} of the {plan['layouts_that_fit']} layouts that fit:"
    for number, layout in enumerate(plan["layouts"], 1):
        yield f"{number}  {' '.join(layout['overrides'])}"
    yield ""


def _table_row(layout: Json) -> list[object]:
    sizes = [layout["memory_bytes"]["state"], layout["memory_bytes"]["peak"], sum(layout["sent_bytes"].values())]
    speed, days = (float(f"{layout[name]:.2g}") for name in ("estimated_tokens_per_s", "estimated_days"))
    return [
        *(layout[name] for name in ("data", "tensor", "pipeline", "zero")),
        f"{layout['micro_batches']} x {layout['micro_batch']}",
        *(f"{size / GIB:,.1f}" for size in sizes),
        *(f"{layout['bubble']:.0%}", f"{speed:,.0f}", f"{days:,g}"),
    ]
