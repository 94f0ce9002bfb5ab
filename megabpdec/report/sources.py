"""The folders that a report is asked for: runs, studies, and the outputs of `finetune`."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from megabpdec.checkpoint.history import History
from megabpdec.errors import UserError
from megabpdec.finetune import results
from megabpdec.finetune.start import checkpoint_checksum
from megabpdec.report.privacy import Redactor
from megabpdec.report.runs import RunView, is_run, read_run
from megabpdec.study.record import is_study, read_record
from megabpdec.study.results import Results, tabulate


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
        run = next((run for run, path in runs.items() if _began_at(record, History(path).path(step))), model)
        model = f"{run}, step {step:,}"
    return Finetuned(name, result.task, model, scores)


def _began_at(record: Mapping[str, Any], checkpoint: Path) -> bool:
    with suppress(FileNotFoundError):
        if record.get("model_checksum") == checkpoint_checksum(checkpoint):
            return True
    return record.get("checkpoint") == str(checkpoint.resolve())  # version 1's
