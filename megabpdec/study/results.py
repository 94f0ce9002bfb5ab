"""A study's scores so far, as tables that compare each arm or model with the baseline, with confidence intervals."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

from safetensors import SafetensorError, safe_open

from megabpdec.finetune.settings import is_frozen
from megabpdec.scoring.intervals import (
    CONFIDENCE,
    Estimate,
    Interval,
    average,
    confidence_interval,
    estimate_of,
    paired_difference,
)
from megabpdec.scoring.stored import UNTRAINED_TASKS, decimals, describe_score, is_loss, kind_of
from megabpdec.study.study_dir import PROBE, ArmVariant, FixedModel, StudyPlan, StudyRun, read_plan
from megabpdec.utils.files import VersionedJson
from megabpdec.utils.logging import in_units, table_lines

log = logging.getLogger(__name__)

BUDGET_TITLES = {"tokens": "equal tokens", "flops": "equal FLOPs"}
RESULTS_FORMAT = VersionedJson("results", 2)  # holds `StudyResults` field by field, and is never read back
FINDINGS = {
    "better": "better on {}",
    "worse": "worse on {}",
    "noise": "within noise on {}",
    "can't tell": "too few seeds or examples to tell on {}",
}

ScoreGetter = Callable[[StudyRun], Estimate | None]  # None if the run has no such score yet


@dataclass(frozen=True)
class ScoreColumn:
    name: str
    is_loss: bool = False  # then lower is better

    def format(self, value: Interval | None, sign: str = "") -> str:
        if value is None:
            return "-"
        digits = decimals(self.is_loss)
        return f"{value.mean:{sign}.{digits}f}" + ("" if value.margin is None else f" ± {value.margin:.{digits}f}")


@dataclass(frozen=True)
class ScoreCell:
    by_seed: dict[int, float]
    score: Interval | None
    difference: Interval | None  # from the baseline


@dataclass(frozen=True)
class ScoreRow:
    arm: str
    steps: int
    tokens: float | None  # the mean over the arm's finished runs
    flops: float | None
    cells: dict[str, ScoreCell]


@dataclass(frozen=True)
class ScoreTable:
    title: str
    budget: str  # empty if no model was pretrained by the study
    columns: list[ScoreColumn]
    rows: list[ScoreRow]  # the baseline's is first

    @property
    def findings(self) -> list[str]:
        """A sentence for each row but the baseline's."""
        sentences = []
        for row in self.rows[1:]:
            differences = {column: row.cells[column.name].difference for column in self.columns}
            verdicts = {column.name: each.verdict(column.is_loss) for column, each in differences.items() if each}
            parts = [
                phrase.format(", ".join(name for name in verdicts if verdicts[name] == verdict))
                for verdict, phrase in FINDINGS.items()
                if verdict in verdicts.values()
            ]
            if parts:
                sentences.append(f"{row.arm} against {self.rows[0].arm}: {'; '.join(parts)}.")
        return sentences


@dataclass(frozen=True)
class StudyResults:
    name: str
    baseline: str
    seeds: list[int]
    runs: int
    finished: int
    tables: list[ScoreTable]
    parameters: dict[str, int]  # in each arm's export, once it has one
    measures: dict[str, str]  # by column: its metric, and how much data that is from

    @property
    def explanation(self) -> str:
        seeds = ", ".join(map(str, self.seeds))
        return (
            f"{self.finished} of {self.runs} runs are finished. Each cell has the mean over the seeds ({seeds}) ± its "
            f"{CONFIDENCE:.0%} confidence interval, then the paired difference from {self.baseline}. A difference "
            "whose interval includes zero is noise: this data can't tell the two models apart. Between equally "
            f"good models, about 1 difference in {1 / (1 - CONFIDENCE):.0f} still looks real."
        )

    @property
    def parameters_sentence(self) -> str:
        counts = ", ".join(f"{count:,} for {arm}" for arm, count in self.parameters.items())
        return f"Parameters in the exported model: {counts}."


def collect_results(folder: Path) -> StudyResults:
    """One table for each budget and each kind of score: the tasks, and the probe."""
    plan = read_plan(folder)
    runs, tables = plan.runs(folder), []
    all_train = not any(kind_of(task) in UNTRAINED_TASKS for task in plan.tasks)
    any_frozen = any(is_frozen(task.overrides) for task in plan.tasks.values())
    kinds = {
        "Fine-tuned" if all_train and not any_frozen else "Tasks": _task_columns(plan),
        "Frozen probe": _probe_columns(plan),
    }
    for kind, columns in kinds.items():
        models = [] if kind == "Frozen probe" else plan.models
        for budget, title in BUDGET_TITLES.items():
            variants = [variant for variant in plan.variants if budget in variant.budgets]
            if columns and variants:
                rows = _rows(columns, [*variants, *models], runs)
                tables.append(ScoreTable(f"{kind}, at {title}", budget, list(columns), rows))
        if columns and not plan.variants:
            tables.append(ScoreTable(kind, "", list(columns), _rows(columns, [*models], runs)))
    exports = {
        run.variant.arm: run.encoder_dir
        for run in runs
        if isinstance(run.variant, ArmVariant) and run.encoder_dir.is_dir()
    }
    parameters = {arm: count for arm, export in exports.items() if (count := _count_parameters(export))}
    finished, baseline = sum(not run.unscored for run in runs), tables[0].rows[0].arm
    return StudyResults(plan.name, baseline, plan.seeds, len(runs), finished, tables, parameters, _measures(plan, runs))


def _averaged(plan: StudyPlan) -> list[str]:
    """The tasks of the column `average`, if there is one."""
    tasks = [task for task in plan.tasks if not is_loss(task)]
    return tasks if len(tasks) > 1 else []


def _task_columns(plan: StudyPlan) -> dict[ScoreColumn, ScoreGetter]:
    columns = {task: [task] for task in plan.tasks} | {"average": _averaged(plan)}
    return {
        ScoreColumn(name, is_loss(name)): partial(_mean_score, tasks, "score")
        for name, tasks in columns.items()
        if tasks
    }


def _probe_columns(plan: StudyPlan) -> dict[ScoreColumn, ScoreGetter]:
    return {
        ScoreColumn(f"{metric}, masks {mode}", metric == "loss"): partial(_mean_score, [PROBE], f"{metric}_{mode}")
        for metric in ("loss", "accuracy")
        for mode in ("hidden", "attended")
        if plan.probe
    }


def _mean_score(tasks: list[str], metric: str, run: StudyRun) -> Estimate | None:
    scores = [run.scores(task) for task in tasks]
    return average([estimate_of(each, metric) for each in scores]) if all(metric in each for each in scores) else None


def _measures(plan: StudyPlan, runs: list[StudyRun]) -> dict[str, str]:
    measures = {}
    for task in plan.tasks:
        stored = [scores for run in runs if (scores := run.scores(task))]
        parts = [describe_score(stored[0])] if stored else []
        if is_loss(task):
            parts.append("lower is better")
        if len({scores.get("tokens") for scores in stored}) > 1:
            parts.append("the models' tokenizers differ, so this compares them only roughly")
        if not all("jackknife" in scores for scores in stored):
            parts.append("the intervals cover only the seeds, and not the choice of examples")
        measures[task] = "; ".join(filter(None, parts))
    if _averaged(plan):
        measures["average"] = f"the mean of {', '.join(_averaged(plan))}"
    targets = [scores["targets"] for run in runs if plan.probe and "targets" in (scores := run.scores(PROBE))]
    if targets:
        measures[PROBE] = f"on {targets[0]:,} masked tokens; the intervals cover only the seeds"
    return {name: text for name, text in measures.items() if text}


def _rows(
    columns: dict[ScoreColumn, ScoreGetter], variants: list[ArmVariant | FixedModel], runs: list[StudyRun]
) -> list[ScoreRow]:
    rows: list[ScoreRow] = []
    baseline: dict[ScoreColumn, dict[int, Estimate]] = {}
    for variant in variants:
        its_runs, cells = [run for run in runs if run.variant == variant], {}
        for column, get_score in columns.items():
            by_seed = {run.seed: score for run in its_runs if (score := get_score(run)) is not None}
            difference = paired_difference(by_seed, baseline[column]) if rows else None
            baseline.setdefault(column, by_seed)
            scores = {seed: float(estimate[0]) for seed, estimate in by_seed.items()}
            cells[column.name] = ScoreCell(scores, confidence_interval(by_seed.values()), difference)
        if isinstance(variant, FixedModel):
            rows.append(ScoreRow(variant.label, 0, None, None, cells))
            continue
        token_counts = [run.tokens for run in its_runs if run.is_trained]
        tokens = fmean(token_counts) if token_counts else None
        rows.append(ScoreRow(variant.arm, variant.steps, tokens, tokens and tokens * variant.flops_per_token, cells))
    return rows


def _count_parameters(export: Path) -> int:
    """Reads only the files' headers. Returns 0 for a damaged export, which mustn't hold up the scores."""
    count = 0
    for path in export.glob("model*.safetensors"):
        try:
            with safe_open(path, "numpy") as file:
                count += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
        except SafetensorError:
            log.warning("%s is damaged. Remove %s, which is exported again when needed.", path, export)
            return 0
    return count


def result_lines(results: StudyResults) -> Iterator[str]:
    """The results as Markdown."""

    def format_cell(column: ScoreColumn, cell: ScoreCell) -> str:
        text = column.format(cell.score)
        if cell.difference:
            text += f" ({column.format(cell.difference, '+')}, {cell.difference.verdict(column.is_loss)})"
        if 0 < len(cell.by_seed) < len(results.seeds):
            text += f" [n={len(cell.by_seed)}]"
        return text

    yield results.explanation
    for table in results.tables:
        cells = [[format_cell(column, row.cells[column.name]) for column in table.columns] for row in table.rows]
        names = [column.name for column in table.columns]
        if table.budget:
            yield f"\n## {table.title}\n"
            costs = [[in_units(cost) if cost else "-" for cost in (row.tokens, row.flops)] for row in table.rows]
            rows = [[row.arm, *spent, *scores] for row, spent, scores in zip(table.rows, costs, cells, strict=True)]
            yield from table_lines(["Arm", "Tokens", "FLOPs", *names], rows)
        else:  # a comparison has few models, so it is narrower with a column for each
            yield ""
            yield from table_lines(["Task", *(row.arm for row in table.rows)], zip(names, *cells, strict=True))
        if table.findings:
            yield ""
            yield from (f"- {sentence}" for sentence in table.findings)
    if results.measures:
        yield "\nThe scores:\n"
        yield from (f"- {name}: {text}." for name, text in results.measures.items())
    if results.parameters:
        yield f"\n{results.parameters_sentence}"
