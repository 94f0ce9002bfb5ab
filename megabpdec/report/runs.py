"""What a run's folder says of it, read while it may still be training."""

import json
import math
import time
from array import array
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megabpdec.config.yaml_text import parse_yaml
from megabpdec.errors import UserError
from megabpdec.files import read_json
from megabpdec.report.privacy import Redactor
from megabpdec.training.status import CONFIG, FIRST_VALIDATION, METRICS, STATUS, state_of

MOST_POINTS = 250


class Curve(NamedTuple):
    tokens: np.ndarray
    values: np.ndarray  # NaN where the run logged null
    last: float


@dataclass(frozen=True)
class RunView:
    name: str
    group: str  # runs that differ only in their seed share one
    state: str
    step: int
    tokens: int
    settings: dict[str, str]
    curves: dict[str, Curve]


def is_run(folder: Path) -> bool:
    return (folder / CONFIG).is_file() or (folder / STATUS).is_file()


def read_run(folder: Path, name: str, group: str, redact: Redactor) -> RunView:
    curves = _read_curves(folder / METRICS) if (folder / METRICS).is_file() else {}
    step, tokens = (int(curves.pop(key).last) if key in curves else 0 for key in ("step", "tokens"))
    for metric, value in _read_step_0(folder / FIRST_VALIDATION).items():
        later = curves.get(metric, Curve(np.empty(0), np.empty(0), value))
        curves[metric] = Curve(np.append(0, later.tokens), np.append(value, later.values), later.last)
    curves = {redact(metric): curve for metric, curve in curves.items()}
    return RunView(name, group, _state(folder), step, tokens, _read_settings(folder / CONFIG, redact), curves)


def _state(folder: Path) -> str:
    """A job that crashes leaves `running`, and only the time of its last step tells."""
    if (state := state_of(folder)) != "running":
        return state
    written = max(path.stat().st_mtime for path in (folder / STATUS, folder / METRICS) if path.is_file())
    return time.strftime("unfinished, last active %Y-%m-%d %H:%M", time.localtime(written))


def _read_step_0(path: Path) -> dict[str, float]:
    metrics = read_json(path) if path.is_file() else {}
    return {name: value for name, value in metrics.items() if name.startswith("valid_") and type(value) in (int, float)}


def _read_settings(path: Path, redact: Redactor) -> dict[str, str]:
    """As text and without the schema, so that runs of other versions can be shown."""
    sections = parse_yaml(path.read_bytes(), str(path)) if path.is_file() else {}
    if not isinstance(sections, dict) or not all(isinstance(keys, dict) for keys in sections.values()):
        raise UserError(f"{path} should hold sections such as `data:` and `model:`. Restore it, or remove it.")
    flat = {f"{section}.{key}": value for section, keys in sections.items() for key, value in keys.items()}
    return {key: _text(value, redact) for key, value in flat.items() if key != "run.dir"}


def _text(value: Any, redact: Redactor) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_text(item, redact) for item in value)}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_text(key, redact)}: {_text(item, redact)}" for key, item in value.items()) + "}"
    return "null" if value is None else redact(str(value))


def _read_curves(path: Path) -> dict[str, Curve]:
    points: dict[str, array[float]] = defaultdict(lambda: array("d"))
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):  # it is being written
                break
            try:
                metrics = json.loads(line)
                for name, value in (metrics | {"step": int(metrics["step"]), "tokens": int(metrics["tokens"])}).items():
                    points[name].extend((metrics["tokens"], math.nan if value is None else value))
            except (ValueError, TypeError, KeyError, OverflowError):
                raise UserError(f"{path}, line {number}, doesn't hold a step's metrics. Remove that line.") from None
    return {name: _thinned(*np.reshape(pairs, (-1, 2)).T) for name, pairs in points.items()}


def _thinned(tokens: np.ndarray, values: np.ndarray) -> Curve:
    """The means of neighbouring steps, which keeps the page small for a run of any length."""
    starts = np.arange(0, len(values), math.ceil(len(values) / MOST_POINTS))
    is_known = np.isfinite(values)
    with np.errstate(invalid="ignore"):
        means = np.add.reduceat(np.where(is_known, values, 0), starts) / np.add.reduceat(is_known, starts, dtype=int)
    return Curve(np.add.reduceat(tokens, starts) / np.diff([*starts, len(tokens)]), means, float(values[-1]))
