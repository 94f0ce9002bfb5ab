"""Choosing a run's checkpoints by step or by name (`best`, `last`), and averaging their weights."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from megabpdec.checkpoint.format import Checkpoint
from megabpdec.checkpoint.manager import CheckpointManager, is_checkpoint, is_run_or_checkpoint, open_checkpoint
from megabpdec.convert.pretrained import Pretrained
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError
from megabpdec.model.detection import DETECTOR
from megabpdec.model.init import in_decoder, pair_shapes

NUMBER = r"0*[1-9][0-9]{0,17}"


def parse_step(text: str) -> int | str:
    """The value of `--step`: a number, `best` or `last`."""
    if not re.fullmatch(f"{NUMBER}|best|last", text):
        remedy = "To average several, use --average." if re.search("[,:]", text) else "Give a step, `best` or `last`."
        raise UserError(f"--step can't be {text!r}. {remedy}")
    return int(text) if text.isdigit() else text


def best_steps(newest: Checkpoint) -> list[int]:
    """The steps that `checkpoint.keep_best` has kept, best first."""
    if not newest.metadata.progress.best:
        raise UserError(
            f"{newest.path} records no best checkpoint. That takes checkpoint.keep_best and validation during the run. "
            "Name steps instead."
        )
    return [step for step, _ in newest.metadata.progress.best]


def open_best(run: Path) -> Pretrained:
    _require_run(run, "--step best")
    step = best_steps(open_checkpoint(run, None, DistContext()))[0]
    return Pretrained.from_checkpoint(open_checkpoint(run, step, DistContext()))


def open_average(run: Path, choice: str) -> Pretrained:
    """The mean of the checkpoints that `--average` names. Each counts once, and is held against pruning."""
    _require_run(run, "--average")
    newest = cache(lambda: open_checkpoint(run, None, DistContext()))
    steps = {step for word in choice.split(",") for step in _steps_named(word.strip(), run, newest)}
    # The oldest first, since a run that is still training prunes those first.
    checkpoints = [open_checkpoint(run, step, DistContext()) for step in sorted(steps)]
    models = list(map(Pretrained.from_checkpoint, checkpoints))
    return averaged(models, f"the average of {run}") if len(models) > 1 else models[0]


def _require_run(path: Path, option: str) -> None:
    if is_checkpoint(path) or not is_run_or_checkpoint(path):
        raise UserError(f"{option} chooses among a run's checkpoints, and {path} isn't a run's folder.")


def _steps_named(word: str, run: Path, newest: Callable[[], Checkpoint]) -> list[int]:
    if re.fullmatch(NUMBER, word):
        return [int(word)]
    if word == "best":
        return best_steps(newest())
    last = re.fullmatch(f"last(?::({NUMBER}))?", word)
    if not last:
        raise UserError(
            f"--average can't have {word!r}. It takes steps, `best`, `last`, and `last:N` for the newest N "
            "checkpoints, with commas between them."
        )
    count, end = int(last[1] or 1), newest().metadata.progress.step
    kept = [step for step in CheckpointManager(run).steps() if step <= end]
    if count > len(kept):
        listed = ", ".join(map(str, reversed(kept)))
        raise UserError(f"--average {word} needs {count} checkpoints, and {run} has kept only {listed}.")
    return kept[:count]


def averaged(models: Sequence[Pretrained], name: str) -> Pretrained:
    """The mean of a run's `models`, oldest first, with the last one's settings. A tensor is averaged when read."""
    newest = models[-1]

    def read(tensor_name: str) -> Tensor:
        if in_decoder(tensor_name):  # decoders may differ, as long as none is exported
            _require_same(models, _decoder_facts)
        return _mean(model.read(tensor_name) for model in models)

    _require_same(models, _encoder_facts)
    heads = [key for key in newest.passthrough if key.startswith(("pair.", DETECTOR))]
    means = {key: _mean(model.passthrough[key] for model in models) for key in heads}
    checkpoints = tuple(model.checkpoint for model in models if model.checkpoint)
    return replace(
        newest, name=name, read=read, passthrough=newest.passthrough | means, optimizer_state={}, averaged=checkpoints
    )


def _encoder_facts(model: Pretrained) -> dict[str, object]:
    architecture = model.architecture
    free = ("export_as",) if architecture.has_position_table else ("export_as", "max_positions")
    return {f"model.{name}": value for name, value in architecture.settings().items() if name not in free} | {
        "objective.export_head": model.checkpoint and model.checkpoint.metadata.config.objective.export_head,
        "the tokenizer": model.tokenizer and model.tokenizer.fingerprint,
        "having a sentence-pair head": model.passthrough.keys() >= pair_shapes(architecture).keys(),
    }


def _decoder_facts(model: Pretrained) -> dict[str, object]:
    architecture = model.architecture.generator or model.architecture
    return {
        "decoder.layers": architecture.decoder_layers,
        "decoder.kind": model.checkpoint and model.checkpoint.metadata.config.decoder.kind,
        "having a norm after the decoder": architecture.has_decoder_norm,
    }


def _require_same(models: Sequence[Pretrained], facts_of: Callable[[Pretrained], dict[str, object]]) -> None:
    newest = facts_of(models[-1])
    for model in models:
        for what, value in facts_of(model).items():
            if value != newest[what]:
                raise UserError(
                    f"Can't average {model.name} and {models[-1].name}: they differ in {what} ({value} and "
                    f"{newest[what]}). Choose steps from one phase."
                )


def _mean(tensors: Iterator[Tensor]) -> Tensor:
    total, count = next(tensors).to(torch.float64, copy=True), 1
    for tensor in tensors:
        total += tensor
        count += 1
    return (total / count).float()
