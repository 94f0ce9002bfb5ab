"""A list of tasks: checking it before any work is done, and scoring a model on one of them."""

import hashlib
import json
import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers

from megabpdec.config import Config
from megabpdec.embeddings import contrastive
from megabpdec.embeddings.embedder import TextEncoder
from megabpdec.embeddings.model import SentenceModel
from megabpdec.errors import UserError, error_context
from megabpdec.finetune.encoded import check_tokenizer
from megabpdec.finetune.job import finetune
from megabpdec.finetune.labels import read_for_training
from megabpdec.finetune.models import Backbone
from megabpdec.finetune.results import FINETUNE_DEFAULTS_VERSION, FinetuneResult
from megabpdec.finetune.settings import FinetuneSettings, inherited, load_settings, warn_of_low_frozen_rate
from megabpdec.finetune.tasks import (
    TASKS,
    canonical,
    fixed_subset,
    known_task,
    read_splits,
    split_checksum,
    warn_of_unused_settings,
)
from megabpdec.finetune.tasks.classification import SequenceHead
from megabpdec.finetune.tasks.skipping import check_bad_examples, labelled
from megabpdec.finetune.tasks.split_files import find_files
from megabpdec.finetune.trainer import require_precision
from megabpdec.model.architecture import Architecture
from megabpdec.model.families import NO_EXPORT
from megabpdec.scoring.evaluations import EVALUATIONS, evaluate_encoder
from megabpdec.scoring.mlm import has_masked_lm_class, open_masked_lm
from megabpdec.scoring.stored import UNTRAINED_TASKS, TaskPlan, kind_of

log = logging.getLogger(__name__)

SPLITS = ("train", "dev")
DATA_PATH = "data.path"  # among a task's settings: its own file or folder
TRAINED_TASKS = {**TASKS, contrastive.EMBED.name: contrastive.EMBED}
KINDS = [*TRAINED_TASKS, *UNTRAINED_TASKS]
FINETUNE_JOBS: dict[str, Callable[..., FinetuneResult]] = {name: partial(finetune, name) for name in TASKS}
FINETUNE_JOBS[contrastive.EMBED.name] = contrastive.finetune_embed


def with_plain_names(tasks: Mapping[str, Sequence[str]], for_training: Sequence[str] = ()) -> dict[str, list[str]]:
    """Each task's overrides, under its usual spelling. Those of a task that trains begin with `for_training`."""
    plain = {}
    for name, overrides in tasks.items():
        kind, slash, label = name.partition("/")
        if canonical(kind) == "glue":
            raise UserError("GLUE's tasks are scored one by one. List those that you want, such as sst2 and mrpc.")
        if slash and not re.fullmatch(r"[\w-]{1,40}", label):
            raise UserError(
                f"In the task {name[:100]}, name the data after the / with up to 40 letters, digits, _ and -."
            )
        kind = known_task(kind, KINDS)
        plain[kind + slash + label] = [
            *(() if kind in UNTRAINED_TASKS else inherited(for_training, overrides)),
            *overrides,
        ]
    if len(set(map(str.lower, plain))) < len(tasks):
        raise UserError("A task is listed twice. Remove one, or name each one's data, as in retrieval/scifact.")
    if for_training and all(kind_of(task) in UNTRAINED_TASKS for task in plain):
        log.warning("The `finetune` settings have no effect, since no task fine-tunes. Give each task its own.")
    return plain


def _without_data_path(overrides: Sequence[str]) -> list[str]:
    return [each for each in overrides if not each.startswith(f"{DATA_PATH}=")]


def settings_of(task: str, overrides: Sequence[str]) -> FinetuneSettings:
    defaults = TASKS[kind_of(task)].defaults if kind_of(task) in TASKS else {}
    with error_context(f"the task {task}"):
        return load_settings(_without_data_path(overrides), defaults)


def plan_task(
    task: str,
    overrides: Sequence[str],
    folders: Sequence[Path],
    backends: Collection[tokenizers.Tokenizer],
    checks_labels: bool = True,
) -> TaskPlan:
    """Finds and reads the task's files, so that no mistake in them shows only hours later."""
    kind, settings = kind_of(task), settings_of(task, overrides)
    paths = [each.partition("=")[2] for each in overrides if each.startswith(f"{DATA_PATH}=")]
    data = Path(paths[-1]).expanduser() if paths else _find_data(task, folders, settings)
    overrides, files = _without_data_path(overrides), _files_of(kind, data, settings)
    if kind in UNTRAINED_TASKS:
        warn_of_unused_settings(task, EVALUATIONS[kind].uses, overrides, trains=False)
        evaluation = EVALUATIONS[kind](files, settings)
        for backend in backends:
            evaluation.check_tokenizer(backend)
    elif kind in TASKS:
        _check_labelled_task(kind, files, settings, backends, checks_labels)
        warn_of_low_frozen_rate(task, settings)
    else:
        splits, _ = contrastive.read_examples(files, settings.data)
        contrastive.check_settings(splits["train"], settings)
        for backend in backends:
            contrastive.check_texts(backend, splits, files, settings.data)
    return TaskPlan(data=str(data.resolve()), overrides=overrides)


def _check_labelled_task(
    kind: str,
    files: Mapping[str, Path],
    settings: FinetuneSettings,
    backends: Collection[tokenizers.Tokenizer],
    checks_labels: bool,
) -> None:
    task = TASKS[kind]
    if checks_labels:
        splits = read_for_training(task, files, settings).splits
        for backend in backends:
            check_tokenizer(backend, splits, files, settings.data)
    else:
        splits = read_splits(task, files, settings.data)
        check_bad_examples(splits, settings.data)
    if settings.train.steps or issubclass(task.head, SequenceHead):  # otherwise the steps depend on the tokenizer
        settings.require_warmup_ends(len(fixed_subset(labelled(splits["train"]), settings.data.train_rows)), task.name)


def check_model(backbone: Backbone, tasks: Mapping[str, TaskPlan]) -> None:
    """Refuses a model that one of the tasks couldn't load. This also downloads it."""
    encoder = backbone.load_encoder()
    for task, plan in tasks.items():
        settings = settings_of(task, plan.overrides)
        with error_context(f"the task {task}"):
            backbone.require_positions(settings.data.seq_len)
            require_precision(backbone.config, settings.train.precision)
            if kind_of(task) == "mlm":
                open_masked_lm(backbone)
            elif kind_of(task) in EVALUATIONS:
                SentenceModel(encoder, TextEncoder(backbone, settings).spec, backbone.folder)


def check_run(config: Config, architecture: Architecture, tasks: Collection[str]) -> None:
    """Refuses, before a run trains, a task that its export won't be able to do."""
    is_discriminator = config.objective.detects
    lacks_class = architecture.export_as != NO_EXPORT and not has_masked_lm_class(architecture.export_as)
    for task in tasks:
        if kind_of(task) == "mlm" and (is_discriminator or lacks_class):
            export = "a discriminator (objective.kind=rtd)" if is_discriminator else f"a {architecture.export_as} model"
            raise UserError(
                f"The task {task} needs a masked-LM head, and the run exports {export}, which has none. "
                "List the tasks without it."
            )


def _files_of(kind: str, data: Path, settings: FinetuneSettings) -> dict[str, Path]:
    if kind in UNTRAINED_TASKS:
        return EVALUATIONS[kind].find_files(data, settings)
    return find_files(TRAINED_TASKS[kind], data, SPLITS)


def _find_data(task: str, folders: Sequence[Path], settings: FinetuneSettings) -> Path:
    """The first folder that is named after the task or holds one that is, or else the first with suitable files."""
    kind, _, label = task.partition("/")
    for folder in folders:
        if not folder.exists():
            raise UserError(f"The data {folder} doesn't exist. Give the folder that holds the tasks' folders.")
    for name in [canonical(label)] if label else [kind, *(["stsb"] if kind == "similarity" else [])]:
        for folder in folders:
            for path in [folder, *sorted(folder.glob("*/"))]:
                if canonical(path.absolute().name.partition(".")[0] if path.is_file() else path.resolve().name) == name:
                    return path
    for folder in () if label else folders:
        with suppress(UserError):
            if folder.is_file() == (kind == "mlm") and _files_of(kind, folder, settings):  # any folder holds some text
                return folder
    raise UserError(
        f"No data folder holds the task {task}. Add its folder, give the task a setting {DATA_PATH}, or leave it out."
    )


def recipe_of(task: str, plan: TaskPlan) -> str:
    """The hash of the settings that were given, and of the data."""
    settings, rules = settings_of(task, plan.overrides), FinetuneSettings.change_rules()
    given = (override.partition("=")[0] for override in plan.overrides)
    recipe = {name: settings.flat()[name] for name in given if not rules[name].in_study}
    if "optimizer.warmup" in recipe:  # version 1 hashed a number of steps as a float, and its scores must still count
        warmup = recipe["optimizer.warmup"]
        recipe["optimizer.warmup"] = "all" if warmup == 1 and isinstance(warmup, float) else float(warmup)
    files = _files_of(kind_of(task), Path(plan.data), settings)
    return short_hash(recipe | {split: split_checksum(path) for split, path in files.items()})


def short_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def score_task(task: str, model: str, plan: TaskPlan, defaults: Sequence[str] = ()) -> dict[str, Any]:
    """What a score file holds. `defaults` are overrides for a task that trains, which the plan's own replace."""
    kind, data = kind_of(task), Path(plan.data)
    if kind in UNTRAINED_TASKS:
        found = evaluate_encoder(kind, model, data, plan.overrides)
        facts = {"metric": EVALUATIONS[kind].metric, "jackknife": found.jackknife(), "settings": plan.overrides}
        return found.as_json() | facts
    overrides = [*defaults, *plan.overrides]
    result = FINETUNE_JOBS[kind](model, data, None, overrides, with_jackknife=True)
    metrics = list(TRAINED_TASKS[kind].ranked_by or result.scores)
    metric = metrics[0] if len(metrics) == 1 else f"the mean of {' and '.join(metrics)}"
    facts = {"metric": metric, "jackknife": result.jackknife, "settings": overrides}
    return result.as_json() | facts | {"defaults": FINETUNE_DEFAULTS_VERSION}
