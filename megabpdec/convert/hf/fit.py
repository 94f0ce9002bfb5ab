"""Which `transformers` class can load an architecture. It doesn't import `transformers`, so `train` can ask at once.

A class fits if the config.json that we write for it reads back as the same architecture.
"""

import logging
from dataclasses import replace
from functools import cache
from typing import Any

from megabpdec.convert.hf.base import HFClass, value_of
from megabpdec.convert.hf.classes import HF_CLASSES
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture
from megabpdec.model.families import FAMILIES, NO_EXPORT, PROPERTIES

log = logging.getLogger(__name__)


def check_exportable(architecture: Architecture, class_is_given: bool) -> Architecture:
    """Refuses a new run that can't be exported. If `model.export_as` wasn't given, any class that fits may be used."""
    if architecture.export_as == NO_EXPORT:
        return architecture
    hf_class = HF_CLASSES.get(architecture.export_as)
    if hf_class and not _misfits(architecture, hf_class):
        return architecture
    other = _fitting_class(architecture)
    if other and not class_is_given:
        log.info(
            "This model will be exported as %s, the class that has its properties.", other.class_name(architecture)
        )
        return replace(architecture, export_as=other.model_type)
    remedy = f"model.export_as={other.model_type}" if other else f"model.export_as={NO_EXPORT} to train with no export"
    change = "Change that"
    offset = _read_back(architecture, hf_class).position_offset if hf_class else 0
    if offset and architecture.position_offset not in (0, offset):
        change = (
            f"Use a tokenizer whose padding has the id {offset - 1}, such as one from `megabpdec tokenizer --kind bpe`"
        )
    raise UserError(f"This model couldn't be exported: {_explain(architecture)}. {change}, or set {remedy}.")


def hf_class_of(architecture: Architecture) -> HFClass:
    """The class to export to. A run that asked for no export gets one all the same if one fits."""
    hf_class = HF_CLASSES.get(architecture.export_as) or _fitting_class(architecture)
    if not hf_class:
        raise UserError(f"No transformers class can load this model: {_explain(architecture)}.")
    return hf_class


def with_fitting_class(generator: Architecture) -> Architecture:
    """A generator has its discriminator's class in `export_as`, which may not fit it if it is narrower."""
    classes = (HF_CLASSES[name] for name in (generator.export_as, "electra", *HF_CLASSES) if name in HF_CLASSES)
    hf_class = next((hf_class for hf_class in classes if not _misfits(generator, hf_class)), None)
    if not hf_class:
        raise UserError(
            f"No transformers class can load the generator: {_explain(generator)}. Leave out --with-generator."
        )
    return replace(generator, export_as=hf_class.model_type)


def differences(ours: Architecture, theirs: Architecture) -> list[str]:
    """Each property that differs, as in `model.norm=rms_norm (it has layer_norm)`."""
    if ours.window // 2 == theirs.window // 2:  # an odd window sees the same keys as the even one below it
        theirs = replace(theirs, window=ours.window)

    def is_cause(name: str) -> bool:
        """False for a field that differs only because another does, as `layer_types` may because of `window`."""
        pairs = ((ours, theirs), (theirs, ours))
        return all(replace(one, **{name: getattr(other, name)}) != one for one, other in pairs)

    names = [name for name in PROPERTIES if getattr(ours, name) != getattr(theirs, name)]
    found = [
        f"model.{name}={_as_typed(value_of(ours, name))} (it has {_as_typed(value_of(theirs, name))})"
        for name in list(filter(is_cause, names)) or names
    ]
    if ours.position_offset != theirs.position_offset:
        found.append(f"positions that start at {ours.position_offset} (it has {theirs.position_offset})")
    return found


def _misfits(architecture: Architecture, hf_class: HFClass) -> list[str]:
    return differences(architecture, _read_back(architecture, hf_class))


def _read_back(architecture: Architecture, hf_class: HFClass) -> Architecture:
    return hf_class.architecture(hf_class.from_config(hf_class.to_config(architecture)))


@cache
def _fitting_class(architecture: Architecture) -> HFClass | None:
    return next((hf_class for hf_class in HF_CLASSES.values() if not _misfits(architecture, hf_class)), None)


def _explain(architecture: Architecture) -> str:
    """Why the chosen class doesn't fit, or else the family's."""
    of_family = (hf_type for hf_type, family in FAMILIES.items() if family.name == architecture.family)
    hf_class = next((HF_CLASSES[name] for name in (architecture.export_as, *of_family) if name in HF_CLASSES), None)
    if not hf_class:
        return f"the {architecture.family} family has no class in HF_CLASSES (megabpdec/convert/hf/classes.py)"
    return f"{hf_class.class_name(architecture)} can't have {' or '.join(_misfits(architecture, hf_class))}"


def _as_typed(value: Any) -> str:
    return (",".join(value) or "[]") if isinstance(value, tuple) else str(value).lower()
