"""The `finetune` and `evaluate` jobs, for one task or all of GLUE. Every rank calls them, and gets the same result."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError
from megabpdec.finetune import results, tasks
from megabpdec.finetune.encoded import EncodedTask, check_tokenizer
from megabpdec.finetune.labels import read_for_evaluation, read_for_training
from megabpdec.finetune.models import Backbone, BaseModelFiles, is_hf_model, open_base_model
from megabpdec.finetune.results import Assessment, FinetuneResult, OutputFolders, lock_outputs, writing_output
from megabpdec.finetune.settings import FinetuneSettings, load_settings, warn_of_low_frozen_rate
from megabpdec.finetune.tasks import FinetuneTask, find_task, fixed_subset, read_splits, split_checksum
from megabpdec.finetune.tasks.base import Scores
from megabpdec.finetune.tasks.classification import RegressionHead
from megabpdec.finetune.tasks.skipping import labelled
from megabpdec.finetune.tasks.split_files import find_files, task_folder
from megabpdec.finetune.trainer import FinetuneTrainer, output_layer
from megabpdec.finetune.trials import Trials
from megabpdec.utils.files import atomic, require_vacant

log = logging.getLogger(__name__)

LOCAL = DistContext()  # a single process, with no launcher
SAMPLES_TO_RESCALE = 256  # a reused regression head is fitted to this many samples before training


def finetune(
    name: str,
    model: str,
    data: Path,
    output: Path | None,
    overrides: Sequence[str] = (),
    dist_ctx: DistContext = LOCAL,
    with_jackknife: bool = False,
) -> FinetuneResult:
    """Trains the task `name` at every learning rate with every seed. `output`, if given, gets the best model."""
    with dist_ctx.sync_errors():
        task = find_task(name)
        settings = _training_settings(task, overrides)
        tasks.warn_of_unused_settings(task.name, task.uses, overrides, trains=True)
    outputs = OutputFolders.of(output) if output else None
    with lock_outputs(dist_ctx, *outputs or ()), open_base_model(model, dist_ctx) as base:
        return _finetune_task(base, task, data, outputs, settings, dist_ctx, with_jackknife)


def _training_settings(task: FinetuneTask, overrides: Sequence[str]) -> FinetuneSettings:
    settings = load_settings(overrides, task.defaults)
    if settings.model.labels:
        raise UserError("model.labels is for `evaluate`. Training takes the labels from the task's files.")
    warn_of_low_frozen_rate(task.name, settings)
    return settings


def _finetune_task(
    base: BaseModelFiles,
    task: FinetuneTask,
    data: Path,
    outputs: OutputFolders | None,
    settings: FinetuneSettings,
    dist_ctx: DistContext,
    with_jackknife: bool = False,
) -> FinetuneResult:
    """The caller holds the lock on `outputs`."""
    with dist_ctx.sync_errors():
        files = find_files(task, data, ["train", "dev", "test"] if outputs else ["train", "dev"])
        head, splits, skipped = read_for_training(task, files, settings)
        backbone = Backbone(base.name, base.hf_path)
        check_tokenizer(backbone.backend, splits, files, settings.data)
        encoded = EncodedTask(task, head, splits, backbone.input_builder(settings.data, task.seq_len))
        settings.require_warmup_ends(len(encoded.samples["train"]), task.name)
        origin = origin_of(base, files) if outputs and dist_ctx.is_main else {}

    def new_trainer(seed: int) -> FinetuneTrainer:
        with dist_ctx.sync_errors():
            trainer = backbone.load_for_training(head, encoded.output_names, seed, dist_ctx)
        log.info(trainer.describe(trains=True))
        if isinstance(head, RegressionHead) and backbone.can_reuse_head(head, []):
            samples = fixed_subset(encoded.samples["train"], SAMPLES_TO_RESCALE)
            head.rescale(output_layer(trainer.model), samples, trainer.predict(samples))
        return trainer

    def assess(trainer: FinetuneTrainer) -> Assessment:
        return encoded.assess(encoded.predict(trainer, ("dev",)))

    trials = Trials(task.name, base.name, settings, encoded.samples["train"], new_trainer, assess)
    result, best = trials.run(with_jackknife)
    result = replace(result, skipped=skipped)

    if outputs:
        predictions = encoded.predict(best, ("dev", "test"))
        with writing_output(outputs.model, dist_ctx) as folder:
            if folder:
                backbone.save(best, folder, task.name, encoded.seq_len)
                results.write_finetune_json(folder, result, origin, encoded.seq_len, settings)
        encoded.write_predictions(outputs.predictions, predictions, dist_ctx)
        log.info(f"The model is in {outputs.model}, and its predictions are in {outputs.predictions}.")
    return result


def origin_of(base: BaseModelFiles, files: Mapping[str, Path]) -> dict[str, Any]:
    """Identifies the base model and the train and dev files by checksums, since finetune.json must hold no path."""
    checksums = {split: split_checksum(path) for split, path in files.items() if not split.startswith("test")}
    return {"model": base.public_name, "step": base.step, "model_checksum": base.checksum, "data_checksums": checksums}


def evaluate(
    name: str, model: str, data: Path, output: Path | None, overrides: Sequence[str] = (), dist_ctx: DistContext = LOCAL
) -> Scores:
    """Scores a fine-tuned model on the dev files. `output`, if given, gets predictions for the dev and test files."""
    with lock_outputs(dist_ctx, output):
        with dist_ctx.sync_errors():
            task = find_task(name)
            if not is_hf_model(model):
                raise UserError(f"{model} is not a fine-tuned model's folder. Make one with `megabpdec finetune`.")
            backbone = Backbone(model, model)
            settings = load_settings(overrides, _inherited_settings(task, backbone.metadata))
            tasks.warn_of_unused_settings(task.name, task.uses, overrides, trains=False)
            files = find_files(task, data, ["dev", "test"] if output else ["dev"])
            head, splits, skipped = read_for_evaluation(task, backbone, files, settings)
            check_tokenizer(backbone.backend, splits, files, settings.data)
            default_len = min(backbone.finetuned_length, task.seq_len or backbone.finetuned_length)
            encoded = EncodedTask(task, head, splits, backbone.input_builder(settings.data, default_len))
            trainer = backbone.load_for_evaluation(head, dist_ctx)

        log.info(trainer.describe(trains=False))
        predictions = encoded.predict(trainer, ("dev", "test"))
        if output:
            encoded.write_predictions(output, predictions, dist_ctx)
    scores = encoded.assess(predictions).as_json()
    return scores | {"skipped": sum(skipped.values())} if skipped else scores


def _inherited_settings(task: FinetuneTask, metadata: Mapping[str, Any]) -> dict[str, Any]:
    if not metadata or metadata["task"] != task.name:
        return {}
    rules = FinetuneSettings.change_rules()
    # A model from before these settings existed is scored by the rules of its time.
    earlier: dict[str, Any] = {"data.similar_labels": "merge", "data.max_lost": 1.0}
    if task.head is RegressionHead:
        earlier["data.placeholders"] = []
    stored = earlier | metadata["settings"]
    return {setting: stored[setting] for setting in rules if rules[setting].sticky and setting in stored}


def finetune_glue(
    model: str, data: Path, output: Path | None, overrides: Sequence[str] = (), dist_ctx: DistContext = LOCAL
) -> dict[str, FinetuneResult]:
    """Fine-tunes on each GLUE task, into a subfolder of `output`. A task that is already finished there is skipped."""
    with dist_ctx.sync_errors():
        glue = _glue_tasks_in(data)
        finished_before = filter(None, (results.read_finetune_json(output / task.name) for task in glue if output))
        if any(each.get("defaults", 1) < results.BEST_EPOCH_SINCE for each in finished_before):
            overrides = ["train.keep_epoch=last", *overrides]  # a job that an earlier release began goes on as it began
        settings = {task.name: _training_settings(task, overrides) for task in glue}
        for task in glue:
            tasks.warn_of_unused_settings(task.name, task.uses, overrides, trains=True)
            _preflight(task, data, settings[task.name])
    parents = OutputFolders.of(output) if output else ()
    outputs = {task.name: OutputFolders(*(parent / task.name for parent in parents)) for task in glue if parents}
    with lock_outputs(dist_ctx, *parents, may_exist=True), open_base_model(model, dist_ctx) as base:
        with dist_ctx.sync_errors():
            finished = {
                task.name: _finished_result(task, base, data, outputs[task.name], settings[task.name])
                for task in glue
                if outputs and dist_ctx.is_main
            }
        finished = dist_ctx.all_gather_object(finished)[0]
        by_task = {}
        for task in glue:
            result = finished.get(task.name)
            if result is None:
                with lock_outputs(dist_ctx, *outputs.get(task.name, ())):
                    result = _finetune_task(base, task, data, outputs.get(task.name), settings[task.name], dist_ctx)
            by_task[task.name] = result
        return by_task


def evaluate_glue(
    models: str, data: Path, output: Path | None, overrides: Sequence[str] = (), dist_ctx: DistContext = LOCAL
) -> dict[str, Scores]:
    """Scores each task's model in `models`, the output folder of `finetune_glue`."""
    with dist_ctx.sync_errors():
        glue = _glue_tasks_in(data)
        for task in glue:
            if not Path(models, task.name).is_dir():
                raise UserError(f"{models} has no model for {task.name}. Give --model the output of `finetune glue`.")
    scores = {}
    all_or_nothing = atomic(output) if output and dist_ctx.is_main else nullcontext(output)
    with lock_outputs(dist_ctx, output), all_or_nothing as parent:
        for task in glue:
            folder = parent / task.name if parent else None
            scores[task.name] = evaluate(task.name, str(Path(models, task.name)), data, folder, overrides, dist_ctx)
    return scores


def _glue_tasks_in(data: Path) -> list[FinetuneTask]:
    glue = [task for task in tasks.GLUE if data.is_dir() and task_folder(task, data)]
    if not glue:
        raise UserError(f"{data} holds no GLUE task. Give --data the folder that holds CoLA, SST-2 and the others.")
    missing = [task.name for task in tasks.GLUE if task not in glue]
    if missing:
        log.warning("%s has no folder for %s, so the average is over the other tasks.", data, ", ".join(missing))
    return glue


def _preflight(task: FinetuneTask, data: Path, settings: FinetuneSettings) -> None:
    """Finds a missing file or too long a warm-up now, rather than after the earlier tasks have trained for hours."""
    files = find_files(task, data, ["train", "dev"])
    if settings.optimizer.warmup > 1:
        examples = labelled(read_splits(task, {"train": files["train"]}, settings.data)["train"])
        settings.require_warmup_ends(len(fixed_subset(examples, settings.data.train_rows)), task.name)


def _finished_result(
    task: FinetuneTask, base: BaseModelFiles, data: Path, outputs: OutputFolders, settings: FinetuneSettings
) -> FinetuneResult | None:
    """The task's stored result, if it has one. A result from another model, data or settings is refused."""
    metadata = results.read_finetune_json(outputs.model)
    if metadata is None:
        require_vacant(outputs.model)
        require_vacant(outputs.predictions)
        return None
    if results.is_from_damaged_encoder(metadata, outputs.model):
        raise UserError(
            f"{outputs.model} is from an earlier release, which reset one of this encoder's layers by mistake. "
            "Choose another --output."
        )
    requested = settings.flat() | origin_of(base, find_files(task, data, ["train", "dev"]))
    del requested["model"]  # the same model may go by another name
    del requested["data.skip_bad"], requested["data.max_lost"]  # a later task may need them, and they change no score
    # Version 1 stored these paths in place of the checksums.
    requested |= {"model_path": base.name, "checkpoint": str(base.checkpoint) if base.checkpoint else None}
    requested["data"] = str(data.resolve())
    for name, stored in (metadata | {"model.frozen": False} | metadata["settings"]).items():  # older files lack it
        now = requested.get(name, stored)
        if now != stored or (name == "optimizer.warmup" and type(now) is not type(stored)):  # 1 is a step, 1.0 is all
            in_words = {"model_checksum": "from another model", "data_checksums": "on other train or dev files"}
            difference = in_words.get(name, f"with {name}={stored}")
            raise UserError(f"{outputs.model} was trained {difference}. Choose another --output, or remove it.")
    log.info("%s is finished already.", outputs.model)
    return replace(FinetuneResult.from_metadata(metadata), model=base.name)
