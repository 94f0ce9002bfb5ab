"""The folders that a report is asked for: runs, studies, and the outputs of `finetune`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from megabpdec.errors import UserError
from megabpdec.finetune import results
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
    named = _short_names(folders)
    contents = Contents(list(named))
    for name, folder in named.items():
        if is_study(folder):
            prefix, record = f"{name}/" * (len(named) > 1), read_record(folder)
            contents.studies.append(tabulate(folder))
            contents.runs += [
                read_run(run.folder, prefix + run.name, prefix + run.variant.name)
                for run in sorted(record.runs(folder), key=lambda run: record.variants.index(run.variant))
            ]
        elif is_run(folder):
            contents.runs.append(read_run(folder, name, name))
        elif records := [*folder.glob(results.RECORD), *sorted(folder.glob(f"*/{results.RECORD}"))]:
            contents.finetuned += [_finetuned(name, path.parent) for path in records]
        else:
            raise UserError(f"{folder} is not a run, a study or a fine-tuned model. Give a run.dir or an --output.")
    return contents


def _short_names(folders: Sequence[Path]) -> dict[str, Path]:
    """Each folder's path below the one that holds them all."""
    whole = [Path(os.path.abspath(folder)) for folder in folders]  # noqa: PTH100 (a link keeps its own name)
    common = os.path.commonpath([path.parent for path in whole])
    return {str(path.relative_to(common)): path for path in whole}


def _finetuned(name: str, folder: Path) -> Finetuned:
    result = results.Result.from_record(results.read_record(folder) or {})
    spread = {key: f" ± {value:.2f}" for key, value in result.spread.items()}
    scores = ", ".join(f"{key} {value:.2f}{spread.get(key, '')}" for key, value in result.scores.items())
    return Finetuned(name, result.task, result.model, scores)
