"""Reads what a report shows from the folders of runs, studies and fine-tuned models. A run may still be training."""

import getpass
import json
import math
import os
import re
import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from megabpdec.config.loading import parse_yaml
from megabpdec.config.names import flatten_settings
from megabpdec.errors import UserError
from megabpdec.scoring.stored import RunScores, describe_score
from megabpdec.study.results import StudyResults, collect_results
from megabpdec.study.study_dir import is_study, read_plan
from megabpdec.training.run_dir import CONFIG, FIRST_VALIDATION, METRICS, STATUS, read_phases, state_of
from megabpdec.utils.files import read_json
from megabpdec.utils.text import read_text

MAX_POINTS = 250  # in one curve
# An absolute path, or one that leaves the working folder. A path may hold spaces, so this takes the rest of the text.
PATH = re.compile(r"""(?:^|(?<=[\s:=,'"(\[{/]))(?:~[^/\s]*|\.\.)?/.*""", re.DOTALL)
HOME = re.compile(r"(?:^|/)(?:home|Users)/([^/]+)")


class Curve(NamedTuple):
    tokens: np.ndarray
    values: np.ndarray  # NaN where the run logged null
    last: float  # the latest value, not averaged


class PhaseSummary(NamedTuple):
    name: str
    steps: range
    first_token: int | None  # the tokens before it, once it has begun


class TaskScore(NamedTuple):
    step: int
    score: float
    measure: str  # the metric, and how much data it is from


@dataclass(frozen=True)
class RunSummary:
    name: str
    group: str  # shared by runs that differ only in their seed
    state: str
    step: int
    tokens: int
    settings: dict[str, str]
    curves: dict[str, Curve]  # by metric
    last_step: str  # of the whole run. Empty if it is unknown
    phases: list[PhaseSummary]  # empty for a run without phases
    tasks: dict[str, TaskScore]  # the latest scores of its checkpoints


class FinetunedSummary(NamedTuple):
    name: str
    task: str
    base_model: str
    scores: str
    counts: str  # how much data they are from


@dataclass
class ReportContents:
    names: list[str]  # of the folders that the user gave
    runs: list[RunSummary] = field(default_factory=list)
    studies: list[StudyResults] = field(default_factory=list)
    finetuned: list[FinetunedSummary] = field(default_factory=list)


class Redactor:
    """Removes paths and user names, since a report gets passed around.

    Only a path's last part is kept. Texts that would then look alike get a number, such as "wiki (2)".
    """

    def __init__(self) -> None:
        self._shown: dict[str, str] = {}
        self._uses: Counter[str] = Counter()
        self._users: set[str] = set()
        with suppress(KeyError, OSError):  # a container's user may have no name
            self._users.add(getpass.getuser())

    def __call__(self, text: str) -> str:
        """Redacts a setting's value or a metric's name."""
        short = PATH.sub(lambda path: f"…/{PurePosixPath(path[0]).name}", text)
        short = self._without_users(short, text) if "/" in text else text
        return text if short == text else self._distinct(text, short)

    def folder_name(self, path: str, name: str) -> str:
        """Redacts the short name of the folder at `path`."""
        return self._distinct(f"folder {path}", self._without_users(name, path))

    def _without_users(self, short: str, whole: str) -> str:
        users = self._users | set(HOME.findall(whole))
        return "/".join("…" if part in users else part for part in short.split("/"))

    def _distinct(self, key: str, short: str) -> str:
        if key not in self._shown:
            self._uses[short] += 1
            self._shown[key] = short if self._uses[short] == 1 else f"{short} ({self._uses[short]})"
        return self._shown[key]


def read_folders(folders: Sequence[Path]) -> ReportContents:
    redact = Redactor()
    named = _short_names(folders, redact)
    contents, run_dirs, others = ReportContents(list(named)), {}, {}
    for name, folder in named.items():
        if is_study(folder):
            plan, prefix = read_plan(folder), f"{name}/" if len(named) > 1 else ""
            contents.studies.append(replace(collect_results(folder), name=redact(plan.name)))
            for run in (run for variant in plan.variants for run in plan.runs(folder) if run.variant == variant):
                contents.runs.append(_read_run(run.folder, prefix + run.name, prefix + run.variant.name, redact))
                run_dirs[prefix + run.name] = run.folder
        elif (folder / CONFIG).is_file() or (folder / STATUS).is_file():
            contents.runs.append(_read_run(folder, name, name, redact))
            run_dirs[name] = folder
        else:
            others[name] = folder
    for name, folder in others.items():  # last, since a fine-tuned model may come from any of the runs
        contents.finetuned += _read_finetuned(name, folder, run_dirs, redact)
    return contents


def _short_names(folders: Sequence[Path], redact: Redactor) -> dict[str, Path]:
    """Names each folder by its last part. Two that share it go by the relative path that was typed, or a number."""
    typed = {Path(os.path.abspath(folder)): folder for folder in folders}  # noqa: PTH100 (a link keeps its own name)
    uses = Counter(path.name for path in typed)
    names = {}
    for path, given in typed.items():
        shows_path = uses[path.name] > 1 and given.parts and not given.is_absolute() and ".." not in given.parts
        names[redact.folder_name(str(path), str(given) if shows_path else path.name)] = path
    return names


def _read_run(folder: Path, name: str, group: str, redact: Redactor) -> RunSummary:
    steps = read_phases(folder)
    borders = {each.start - 1 for each in steps.values()}
    curves, tokens_at = _read_curves(folder / METRICS, borders) if (folder / METRICS).is_file() else ({}, {})
    phases = [PhaseSummary(name, each, tokens_at.get(each.start - 1)) for name, each in steps.items() if name]
    step, tokens = (int(curves.pop(key).last) if key in curves else 0 for key in ("step", "tokens"))
    for metric, value in _read_first_validation(folder / FIRST_VALIDATION).items():
        later = curves.get(metric, Curve(np.empty(0), np.empty(0), value))
        curves[metric] = Curve(np.append(0, later.tokens), np.append(value, later.values), later.last)
    scored = {f"score/{task}": scores for task, scores in RunScores.read(folder).by_task().items() if scores}
    curves = {redact(metric): curve for metric, curve in curves.items()}
    for metric, scores in scored.items():
        at, values = (np.array([each[key] for each in scores]) for key in ("trained_tokens", "score"))
        curves[metric] = Curve(at, values, values[-1])
    latest = {metric.removeprefix("score/"): scores[-1] for metric, scores in scored.items()}
    tasks = {task: TaskScore(each["step"], each["score"], describe_score(each)) for task, each in latest.items()}
    settings = _read_settings(folder / CONFIG, redact)
    last_step = f"{max(each.stop for each in steps.values()) - 1:,}" if steps else settings.get("train.steps", "")
    return RunSummary(name, group, _state(folder), step, tokens, settings, curves, last_step, phases, tasks)


def _state(folder: Path) -> str:
    """A job that crashed still has the state `running`, so that state is shown with the time of the last step."""
    state = state_of(folder)
    if state != "running":
        return state
    written = max(path.stat().st_mtime for path in (folder / STATUS, folder / METRICS) if path.is_file())
    return time.strftime("unfinished, last active %Y-%m-%d %H:%M", time.localtime(written))


def _read_first_validation(path: Path) -> dict[str, float]:
    metrics = read_json(path) if path.is_file() else {}
    return {name: value for name, value in metrics.items() if name.startswith("valid_") and type(value) in (int, float)}


def _read_settings(path: Path, redact: Redactor) -> dict[str, str]:
    """Reads the settings as text and without the schema, so that runs of other versions can be shown."""
    sections = parse_yaml(read_text(path), str(path)) if path.is_file() else {}
    if not isinstance(sections, dict) or not all(isinstance(section, dict) for section in sections.values()):
        raise UserError(f"{path} should hold sections such as `data:` and `model:`. Restore it, or remove it.")
    settings = flatten_settings(sections, str(path))
    return {name: _as_text(value, redact) for name, value in settings.items() if name != "run.dir"}


def _as_text(value: Any, redact: Redactor) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_as_text(item, redact) for item in value)}]"
    if isinstance(value, dict):
        entries = (f"{_as_text(key, redact)}: {_as_text(item, redact)}" for key, item in value.items())
        return "{" + ", ".join(entries) + "}"
    return "null" if value is None else redact(str(value))


def _read_curves(path: Path, steps: Collection[int]) -> tuple[dict[str, Curve], dict[int, int]]:
    """Also gives the tokens up to each of these steps."""
    tokens_at = {0: 0}
    points: dict[str, array[float]] = defaultdict(lambda: array("d"))
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):  # the run is still writing this line
                break
            try:
                metrics = json.loads(line)
                for name, value in (metrics | {"step": int(metrics["step"]), "tokens": int(metrics["tokens"])}).items():
                    points[name].extend((metrics["tokens"], math.nan if value is None else value))
                if metrics["step"] in steps:
                    tokens_at[metrics["step"]] = int(metrics["tokens"])
            except (ValueError, TypeError, KeyError, OverflowError):
                raise UserError(f"{path}, line {number}, doesn't hold a step's metrics. Remove that line.") from None
    return {name: _downsample(*np.reshape(pairs, (-1, 2)).T) for name, pairs in points.items()}, tokens_at


def _downsample(tokens: np.ndarray, values: np.ndarray) -> Curve:
    """Averages neighbouring steps, which keeps the page small for a run of any length."""
    starts = np.arange(0, len(values), math.ceil(len(values) / MAX_POINTS))
    is_known = np.isfinite(values)
    with np.errstate(invalid="ignore"):
        means = np.add.reduceat(np.where(is_known, values, 0), starts) / np.add.reduceat(is_known, starts, dtype=int)
    return Curve(np.add.reduceat(tokens, starts) / np.diff([*starts, len(tokens)]), means, float(values[-1]))


def _read_finetuned(name: str, folder: Path, run_dirs: Mapping[str, Path], redact: Redactor) -> list[FinetunedSummary]:
    """One model's folder, or the output of `finetune glue`, which holds a folder for each task."""
    # These import PyTorch, which a report on runs and studies doesn't need.
    from megabpdec.checkpoint.manager import CheckpointManager
    from megabpdec.finetune.results import METADATA_FILE, FinetuneResult, is_finetuned_from, read_finetune_json

    summaries = []
    for path in [*folder.glob(METADATA_FILE), *sorted(folder.glob(f"*/{METADATA_FILE}"))]:
        metadata = read_finetune_json(path.parent) or {}
        result, step = FinetuneResult.from_metadata(metadata), metadata.get("step")
        spread = {metric: f" ± {value:.2f}" for metric, value in result.spread.items()}
        shown = {
            metric: value for metric, value in result.scores.items() if "/" not in metric or metric.startswith("f1/")
        }
        scores = [f"{metric} {value:.2f}{spread.get(metric, '')}" for metric, value in shown.items()]
        counts = [f"{name} {count:,}" for name, count in result.counts.items()]
        base = redact(result.model)
        if step is not None:  # if the base model is one of this report's runs, it gets that run's name
            checkpoints = {run: CheckpointManager(run_dir).path(step) for run, run_dir in run_dirs.items()}
            base = next((run for run in checkpoints if is_finetuned_from(metadata, checkpoints[run])), base)
            base += f", step {step:,}"
        base += ", frozen" if "layer_weights" in metadata else ""
        summaries.append(FinetunedSummary(name, result.task, base, ", ".join(scores), ", ".join(counts) or "-"))
    if not summaries:
        raise UserError(f"{folder} is not a run, a study or a fine-tuned model. Give a run.dir or an --output.")
    return summaries
