"""Phases: from one config to an ordinary config for each phase.

A phase has the settings of the phase before it, except for those that it states. The first follows the config's own
sections. A phase's settings go by names such as `phases.long.data.seq_len`.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate, dropwhile, pairwise
from typing import Any, NamedTuple

from megabpdec.config.schema import BUDGET_SETTINGS, Config, alternatives_to, split_phase
from megabpdec.config.units import Amount
from megabpdec.config.validation import validated
from megabpdec.errors import UserError

# A learning rate schedule, or a change of the masking rate, spans phases until one of them states any of its settings.
SCHEDULE_SETTINGS = {
    f"optimizer.{name}" for name in ("lr", "schedule", "warmup", "cooldown", "cooldown_shape", "final_lr")
}
MASKING_SETTINGS = {f"objective.{name}" for name in ("kind", "rate", "initial_rate", "rate_steps", "mixture")}
# What a later phase doesn't inherit if it states any of the first settings. It always states a budget.
NOT_INHERITED: list[tuple[Collection[str], dict[str, Any]]] = [
    (SCHEDULE_SETTINGS, {"optimizer.warmup": 0}),
    (MASKING_SETTINGS, {"objective.initial_rate": None, "objective.rate_steps": None}),
    (BUDGET_SETTINGS, {"train.initial_batch": 0}),
    (("decoder.kind", "decoder.layers"), {"decoder.unmask": None}),
]
RULES = Config.change_rules()


class PhaseConfig(NamedTuple):
    name: str  # empty in a run without phases
    config: Config  # which has no phases itself
    stated: Collection[str] = ()  # the settings that the phase states


def phases_of(config: Config) -> list[PhaseConfig]:
    """The phases that a run of `config` goes through. Without phases, that is one."""
    if not config.phases:
        return [PhaseConfig("", config)]
    phases = _resolve(config.flat(), config.given)
    return list(dropwhile(lambda phase: config.run.start_phase not in (None, phase.name), phases))


@contextmanager
def in_phase(name: str) -> Iterator[None]:
    """Adds the phase's name to an error."""
    try:
        yield
    except UserError as error:
        if not name or str(error).startswith("In the phase "):
            raise
        raise type(error)(f"In the phase {name}: {error}") from None


def phase_names(settings: Collection[str]) -> list[str]:
    return list(dict.fromkeys(name.split(".")[1] for name in settings if name.startswith("phases.")))


def overlaid(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merges layers of settings, of which later ones win. `phases=null` and `phases.NAME=null` remove phases."""
    merged: dict[str, Any] = {}
    for layer in layers:
        removed = [name for name in layer if name.partition(".")[0] == "phases" and not split_phase(name)[0]]
        for name in removed:
            if layer[name]:
                raise UserError(f"Give each setting of {name} by its name, as in phases.long.data.seq_len=8192.")
            merged = {other: value for other, value in merged.items() if not other.startswith(f"{name}.")}
        layer = {name: value for name, value in layer.items() if name not in removed}
        if phase_names(layer) and not phase_names(merged):  # the phases' own budgets replace an earlier one
            merged |= dict.fromkeys(BUDGET_SETTINGS)
        merged |= {other: None for name in layer if layer[name] is not None for other in alternatives_to(name)}
        merged |= layer
    return merged


def with_phases(settings: Mapping[str, Any], given: Collection[str]) -> Config:
    """Validates every phase. The result states all that they need, so that its dump gives the same phases again."""
    given = {*given, *(other for name in given for other in alternatives_to(name))}
    own = {name: value for name, value in settings.items() if not name.startswith("phases.")}
    names, start_phase = phase_names(settings), own.get("run.start_phase")
    if start_phase not in (None, *names):
        raise UserError(f"run.start_phase must be one of the phases ({', '.join(names) or 'there are none'}).")
    if not names:
        return validated(Config, own).with_given(given)
    phases = _resolve(settings, given)
    total = validated(Config, own)
    budgets = [phase.config.train.budget for phase in phases]
    if any(own.get(name) is not None for name in BUDGET_SETTINGS):
        first = names.index(start_phase) if start_phase else 0
        budgets[first:] = _divided(total.train.budget, budgets[first:])
        if given.intersection(BUDGET_SETTINGS):
            given |= {f"phases.{name}.{setting}" for name in names for setting in BUDGET_SETTINGS}

    result, before = own | dict.fromkeys(BUDGET_SETTINGS), total.flat()
    changed = set[str]()  # the sections in which the user has given a setting, in this phase or an earlier one
    for index, (phase, budget) in enumerate(zip(phases, budgets, strict=True)):
        values = phase.config.flat()
        stated = {name: values[name] for name in phase.stated}
        # Some values follow from others, such as a mixture's rates from `objective.rate`. In a dump they no longer do.
        inherited = _following(before, stated, is_first=index == 0)
        implied = [name for name in values if values[name] != inherited[name] and RULES[name].by_phase]
        stated |= {name: values[name] for name in implied}
        for name in [name for name in stated if alternatives_to(name)]:
            if name in BUDGET_SETTINGS or stated[name] is None:
                del stated[name]
        stated[f"train.{budget.unit}"] = budget.value
        result |= {f"phases.{phase.name}.{name}": value for name, value in stated.items()}
        changed |= {name.partition(".")[0] for name in phase.stated if f"phases.{phase.name}.{name}" in given}
        given |= {f"phases.{phase.name}.{name}" for name in implied if name.partition(".")[0] in changed}
        before = values
    return validated(Config, result).with_given(given)


def _resolve(settings: Mapping[str, Any], given: Collection[str]) -> list[PhaseConfig]:
    current = {name: value for name, value in settings.items() if not name.startswith("phases.")}
    given_so_far, phases = set(given), list[PhaseConfig]()
    for phase in phase_names(settings):
        prefix = f"phases.{phase}."
        stated = {name.removeprefix(prefix): value for name, value in settings.items() if name.startswith(prefix)}
        given_so_far |= {name for name in stated if prefix + name in given}
        with in_phase(phase):
            for name in stated:
                if not RULES[name].by_phase:
                    raise UserError(f"{name} can't differ between phases. Move it out of `phases`.")
            if all(stated.get(name) is None for name in BUDGET_SETTINGS):
                raise UserError("there is no budget. Give the phase its own train.tokens, train.epochs or train.steps.")
            current = _following(current, stated, is_first=not phases)
            config = validated(Config, current)
            phases.append(PhaseConfig(phase, config.with_given(given_so_far), stated))
    return phases


def _following(before: Mapping[str, Any], stated: Mapping[str, Any], is_first: bool) -> dict[str, Any]:
    resets = [values for names, values in NOT_INHERITED if not is_first and not stated.keys().isdisjoint(names)]
    return overlaid(before, *resets, stated)


def _divided(total: Amount, budgets: list[Amount]) -> list[Amount]:
    """`total`, in proportion to `budgets`."""
    if len({budget.unit for budget in budgets}) > 1:
        raise UserError(
            f"train.{total.unit} can't be divided among phases whose own budgets are in different units. "
            f"Remove it, or give a phase's budget, as in phases.NAME.train.{total.unit}."
        )
    ends = [0, *accumulate(budget.value for budget in budgets)]
    borders = [total.value * (end / ends[-1]) for end in ends]
    if total.unit == "epochs":
        return [Amount(end - start, total.unit) for start, end in pairwise(borders)]
    parts = [end - start for start, end in pairwise(map(round, borders))]
    if min(parts) < 1:
        raise UserError(f"train.{total.unit}={total.value} leaves a phase with nothing. Raise it, or remove the phase.")
    return [Amount(part, total.unit) for part in parts]
