"""A page is passed around, so it shows no path of the user's, and no user name.

What a run's folder says of it, read while it may still be training.

The folders that a report is asked for: runs, studies, and the outputs of `finetune`.
"""

import getpass
import json
import math
import os
import re
import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from megabpdec.checkpoint.manager import CheckpointManager
from megabpdec.config.loading import parse_yaml
from megabpdec.errors import UserError
from megabpdec.finetune import results
from megabpdec.finetune.models import checkpoint_checksum
from megabpdec.study.record import is_study, read_record
from megabpdec.study.results import Results, tabulate
from megabpdec.training.run_dir import CONFIG, FIRST_VALIDATION, METRICS, STATUS, state_of
from megabpdec.utils.files import read_json

# From where an absolute path, or one that leaves the working folder, begins. It may hold spaces, so it takes the rest.
PATH = re.compile(r"""(?:^|(?<=[\s:=,'"(\[{/]))(?:~[^/\s]*|\.\.)?/.*""", re.DOTALL)
HOME = re.compile(r"(?:^|/)(?:home|Users)/([^/]+)")


class Redactor:
    """Keeps only a path's last name. Texts that differ still do, by a number."""

    def __init__(self) -> None:
        self._shown: dict[str, str] = {}
        self._uses: Counter[str] = Counter()
        self._users: set[str] = set()
        with suppress(KeyError, OSError):  # a container's user may have no name
            self._users.add(getpass.getuser())

    def __call__(self, text: str) -> str:
        """For a setting's value or a metric's name, which may hold a path."""
        short = PATH.sub(lambda path: f"…/{PurePosixPath(path[0]).name}", text)
        short = self._without_users(short, text) if "/" in text else text
        return text if short == text else self._distinct(text, short)

    def name(self, key: str, name: str) -> str:
        """For the folder whose path is `key`."""
        return self._distinct(f"folder {key}", self._without_users(name, key))

    def _without_users(self, short: str, whole: str) -> str:
        users = self._users | set(HOME.findall(whole))
        return "/".join("…" if part in users else part for part in short.split("/"))

    def _distinct(self, key: str, short: str) -> str:
        if key not in self._shown:
            self._uses[short] += 1
            self._shown[key] = short if self._uses[short] == 1 else f"{short} ({self._uses[short]})"
        return self._shown[key]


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


class Finetuned(NamedTuple):
    name: str
    task: str
    model: str
    scores: str


@dataclass
class Contents:
    names: list[str]
    runs: list[RunView] = field(default_factory=list)
    studies: list[Results] = field(default_factory=list)
    finetuned: list[Finetuned] = field(default_factory=list)


def gather(folders: Sequence[Path]) -> Contents:
    redact = Redactor()
    named = _short_names(folders, redact)
    contents, runs, tuned = Contents(list(named)), {}, []
    for name, folder in named.items():
        if is_study(folder):
            prefix, record = f"{name}/" * (len(named) > 1), read_record(folder)
            contents.studies.append(replace(tabulate(folder), name=redact(record.name)))
            for run in sorted(record.runs(folder), key=lambda run: record.variants.index(run.variant)):
                contents.runs.append(read_run(run.folder, prefix + run.name, prefix + run.variant.name, redact))
                runs[prefix + run.name] = run.folder
        elif is_run(folder):
            contents.runs.append(read_run(folder, name, name, redact))
            runs[name] = folder
        elif records := [*folder.glob(results.RECORD), *sorted(folder.glob(f"*/{results.RECORD}"))]:
            tuned += [(name, path.parent) for path in records]
        else:
            raise UserError(f"{folder} is not a run, a study or a fine-tuned model. Give a run.dir or an --output.")
    contents.finetuned = [_finetuned(name, folder, runs, redact) for name, folder in tuned]
    return contents


def _short_names(folders: Sequence[Path], redact: Redactor) -> dict[str, Path]:
    """Each folder's own name. Where two share one, the relative path that was typed, or else a number."""
    typed = {Path(os.path.abspath(folder)): folder for folder in folders}  # noqa: PTH100 (a link keeps its own name)
    uses = Counter(path.name for path in typed)
    names = {}
    for path, given in typed.items():
        shows_path = uses[path.name] > 1 and given.parts and not given.is_absolute() and ".." not in given.parts
        names[redact.name(str(path), str(given) if shows_path else path.name)] = path
    return names


def _finetuned(name: str, folder: Path, runs: Mapping[str, Path], redact: Redactor) -> Finetuned:
    record = results.read_record(folder) or {}
    result = results.Result.from_record(record)
    spread = {key: f" ± {value:.2f}" for key, value in result.spread.items()}
    scores = ", ".join(f"{key} {value:.2f}{spread.get(key, '')}" for key, value in result.scores.items())
    model = redact(result.model)
    if (step := record.get("step")) is not None:
        run = next((run for run, path in runs.items() if _began_at(record, CheckpointManager(path).path(step))), model)
        model = f"{run}, step {step:,}"
    return Finetuned(name, result.task, model, scores)


def _began_at(record: Mapping[str, Any], checkpoint: Path) -> bool:
    with suppress(FileNotFoundError):
        if record.get("model_checksum") == checkpoint_checksum(checkpoint):
            return True
    return record.get("checkpoint") == str(checkpoint.resolve())  # version 1's
