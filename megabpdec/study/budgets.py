"""How long each arm trains so that it spends what the base config does, and what the whole study costs."""

from collections.abc import Iterator
from typing import Any

from megabpdec.config import Config
from megabpdec.model.cost import PASSES, forward_flops
from megabpdec.planner.sizes import architecture_of
from megabpdec.study.record import Variant
from megabpdec.study.spec import Budget, Study, about
from megabpdec.study.tasks import task_settings
from megabpdec.tables import in_units, table_lines

SAME_LENGTH = 0.02  # lengths this close share one run


def plan_variants(study: Study) -> list[Variant]:
    base = study.config()
    allowance = {budget: cost * base.train.steps for budget, cost in _step_cost(base).items()}
    variants = []
    for arm in study.arms:
        config = study.config(arm)
        with about(f"the arm {arm}"):
            cost = _step_cost(config)
        lengths: dict[int, list[Budget]] = {}
        for budget in sorted(study.equal, key=lambda budget: budget != "tokens"):
            wanted = max(1, round(allowance[budget] / cost[budget]))
            known = (base.train.steps, *lengths) if budget == "flops" else ()
            steps = next((other for other in known if abs(other / wanted - 1) <= SAME_LENGTH), wanted)
            lengths.setdefault(steps, []).append(budget)
        variants += [
            Variant(
                arm=arm,
                steps=steps,
                most_tokens=steps * int(cost["tokens"]),
                flops_per_token=cost["flops"] / cost["tokens"],
                budgets=budgets,
            )
            for steps, budgets in lengths.items()
        ]
    return variants


def _step_cost(config: Config) -> dict[Budget, float]:
    architecture, _ = architecture_of(config, None)
    tokens = config.train.global_batch * config.data.seq_len
    return {"tokens": tokens, "flops": tokens * PASSES * sum(forward_flops(architecture, config).values())}


def cost_of(study: Study, tflops: float | None) -> dict[str, Any]:
    """Of the whole study, whatever part of it is done."""
    variants, seeds = plan_variants(study), len(study.seeds)
    trials = sum(len(task.optimizer.lr) * len(task.run.seed) for task in task_settings(study).values())
    flops = seeds * sum(variant.most_tokens * variant.flops_per_token for variant in variants)
    return {
        "variants": [variant.model_dump() for variant in variants],
        "seeds": study.seeds,
        "vocabulary": architecture_of(study.config(), None)[0].vocab_size,
        "pretrainings": seeds * len(variants),
        "finetunings": seeds * len(variants) * trials,
        "most_tokens": seeds * sum(variant.most_tokens for variant in variants),
        "flops": flops,
        "device_hours": flops / (tflops * 1e12) / 3600 if tflops else None,
    }


def cost_lines(cost: dict[str, Any]) -> Iterator[str]:
    rows = [
        [
            variant.arm,
            ", ".join(variant.budgets),
            f"{variant.steps:,}",
            in_units(variant.most_tokens),
            in_units(variant.most_tokens * variant.flops_per_token),
        ]
        for variant in map(Variant.model_validate, cost["variants"])
    ]
    yield from table_lines(["Arm", "Equal in", "Steps", "Tokens a run", "FLOPs a run"], rows)
    yield (
        f"\nWith {len(cost['seeds'])} seed(s): {cost['pretrainings']:,} pretrainings, on "
        f"{in_units(cost['most_tokens'])} tokens and {in_units(cost['flops'])} FLOPs if every row is full."
    )
    if hours := cost["device_hours"]:
        yield f"At --tflops, that is {hours:,.1f} device-hours."
    yield f"{cost['finetunings']:,} fine-tunings come on top. FLOPs are for a vocabulary of {cost['vocabulary']:,}."
