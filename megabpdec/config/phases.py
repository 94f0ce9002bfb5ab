"""Phases: from one config to an ordinary config for each phase.

A phase has the settings of the phase before it, except for those that it states. The first follows the config's own
sections. A phase's settings go by names such as `phases.long.data.seq_len`.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, dropwhile, pairwise
from typing import Any, NamedTuple

from megabpdec.config.names import split_phase
from megabpdec.config.schema import BUDGET_SETTINGS, XLNET_DEFAULTS, Config, alternatives_to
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
# The settings whose defaults follow from those that begin with this name.
IMPLIED_BY = {
    "objective.": ["objective.mixture"],
    "objective.kind": [f"objective.{name}" for name in XLNET_DEFAULTS],
    "decoder.kind": ["decoder.mix"],
}
RULES, DEFAULTS = Config.change_rules(), Config().flat()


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


def with_divided_budgets(layers: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """The layers, with a budget for the whole run turned into one for each phase, in proportion to those they had.

    A budget that the same layer gives to a phase of an earlier layer is meant as it stands, and isn't scaled.
    """
    result: list[Mapping[str, Any]] = []
    start_phase = overlaid(*layers).get("run.start_phase")
    for layer in layers:
        total = {name: layer[name] for name in BUDGET_SETTINGS if layer.get(name) is not None}
        earlier = [f"phases.{name}." for name in phase_names(overlaid(*result))] if "phases" not in layer else []
        fixed = {prefix + name for prefix in earlier for name in BUDGET_SETTINGS} & layer.keys()
        others = {name: value for name, value in layer.items() if name not in (*total, *fixed)}
        merged = overlaid(*result, others)
        names = phase_names(merged)
        if total and names:
            names = names[names.index(start_phase) :] if start_phase in names else names
            parts = _divided(validated(Config, total).train.budget, [_budget_of(name, merged) for name in names])
            divided = {f"phases.{name}.train.{part.unit}": part.value for name, part in zip(names, parts, strict=True)}
            layer = others | overlaid(divided, {name: layer[name] for name in fixed})
        result.append(layer)
    return result


def _budget_of(phase: str, settings: Mapping[str, Any]) -> Amount:
    stated = {name: settings.get(f"phases.{phase}.{name}") for name in BUDGET_SETTINGS}
    with in_phase(phase):
        if all(value is None for value in stated.values()):
            raise UserError("there is no budget. Give the phase its own train.tokens, train.epochs or train.steps.")
        return validated(Config, stated).train.budget


def with_phases(settings: Mapping[str, Any], given: Collection[str]) -> Config:
    """Validates every phase. The result states all that they need, so that its dump gives the same phases again."""
    given = {*given, *(other for name in given for other in alternatives_to(name))}
    result = {name: value for name, value in settings.items() if not name.startswith("phases.")}
    names = phase_names(settings)
    if result.get("run.start_phase") not in (None, *names):
        raise UserError(f"run.start_phase must be one of the phases ({', '.join(names) or 'there are none'}).")
    before = validated(Config, result).flat()
    for index, phase in enumerate(_resolve(settings, given)):
        values = phase.config.flat()
        stated = {name: values[name] for name in phase.stated}
        # Some values follow from others, such as a mixture's rates from `objective.rate`. In a dump they no longer do.
        inherited = _following(before, stated, is_first=index == 0)
        stated |= {name: value for name, value in values.items() if value != inherited[name]}
        needed = [name for name, value in stated.items() if value is not None or not alternatives_to(name)]
        result |= {f"phases.{phase.name}.{name}": stated[name] for name in needed}
        before = values
    return validated(Config, result).with_given(given | _following_from(given, names))


def _following_from(given: Collection[str], phases: list[str]) -> set[str]:
    """The settings that follow from given ones, which a resumed run must therefore not keep."""
    found = set()
    for cause, effects in IMPLIED_BY.items():
        is_given = [any(name.startswith(f"phases.{phase}.{cause}") for name in given) for phase in phases]
        affected = phases[is_given.index(True) :] if any(is_given) else []
        found |= {f"phases.{phase}.{name}" for phase in affected for name in effects}
    return found


def origin_of(setting: str, phase: str, config: Config) -> str:
    """The name under which `config` states the value that the setting has in this phase."""
    section, name = setting.split(".")
    names = list(config.phases)
    so_far = names[: names.index(phase) + 1] if phase else []
    stating = [each for each in so_far if name in config.phases[each].get(section, {})]
    return f"phases.{stating[-1]}.{setting}" if stating else setting


def _resolve(settings: Mapping[str, Any], given: Collection[str]) -> list[PhaseConfig]:
    current = {name: value for name, value in settings.items() if not name.startswith("phases.")}
    given_so_far, phases = set(given), list[PhaseConfig]()
    for phase in phase_names(settings):
        prefix = f"phases.{phase}."
        stated = {name.removeprefix(prefix): value for name, value in settings.items() if name.startswith(prefix)}
        given_so_far |= {name for name in stated if prefix + name in given}
        if phases and phase == current.get("run.start_phase"):  # a branch goes on, and doesn't begin these again
            begun = ("objective.initial_rate", "objective.rate_steps", "optimizer.warmup")
            stated = {name: None for name in begun if current.get(name, DEFAULTS[name])} | stated
        _budget_of(phase, settings)
        with in_phase(phase):
            for name in stated:
                if not RULES[name].by_phase:
                    raise UserError(f"{name} can't differ between phases. Move it out of `phases`.")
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
