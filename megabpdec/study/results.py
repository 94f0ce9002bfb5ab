"""A study's scores so far, as tables that compare each arm with the baseline, with confidence intervals over seeds."""

import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean, stdev

from safetensors import SafetensorError, safe_open
from scipy.special import stdtrit

from megabpdec.study.study_dir import PROBE, ArmVariant, StudyPlan, StudyRun, read_plan
from megabpdec.utils.files import VersionedJson
from megabpdec.utils.logging import in_units, table_lines

log = logging.getLogger(__name__)

CONFIDENCE = 0.95
BUDGET_TITLES = {"tokens": "equal tokens", "flops": "equal FLOPs"}
RESULTS_FORMAT = VersionedJson("results", 2)  # holds `StudyResults` field by field, and is never read back

ScoreGetter = Callable[[StudyRun], float | None]  # None if the run has no such score yet


@dataclass(frozen=True)
class Interval:
    """A mean with its Student's t confidence interval."""

    mean: float
    margin: float | None  # on each side; None if there is only one value
    count: int

    @property
    def excludes_zero(self) -> bool:
        return self.margin is not None and abs(self.mean) > self.margin


def confidence_interval(values: Collection[float]) -> Interval | None:
    count = len(values)
    if count < 2:
        return Interval(fmean(values), None, 1) if values else None
    t = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2))
    return Interval(fmean(values), t * stdev(values) / math.sqrt(count), count)


def paired_difference(by_seed: Mapping[int, float], baseline: Mapping[int, float]) -> Interval | None:
    """Paired by seed, since runs with the same seed start from the same weights and read the same samples."""
    return confidence_interval([value - baseline[seed] for seed, value in by_seed.items() if seed in baseline])


@dataclass(frozen=True)
class ScoreColumn:
    name: str
    is_loss: bool = False  # then lower is better

    def format(self, value: Interval | None, sign: str = "") -> str:
        if value is None:
            return "-"
        digits = 3 if self.is_loss else 2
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
    budget: str
    columns: list[ScoreColumn]
    rows: list[ScoreRow]  # the baseline's is first


@dataclass(frozen=True)
class StudyResults:
    name: str
    baseline: str
    seeds: list[int]
    runs: int
    finished: int
    tables: list[ScoreTable]
    parameters: dict[str, int]  # in each arm's export, once it has one

    @property
    def explanation(self) -> str:
        seeds = ", ".join(map(str, self.seeds))
        return (
            f"{self.finished} of {self.runs} runs are finished. Each cell has the mean over the seeds ({seeds}) ± its "
            f"{CONFIDENCE:.0%} confidence interval, then the difference from {self.baseline}, paired by seed. Between "
            f"equally good arms, about 1 difference in {1 / (1 - CONFIDENCE):.0f} looks significant by chance."
        )

    @property
    def parameters_sentence(self) -> str:
        counts = ", ".join(f"{count:,} for {arm}" for arm, count in self.parameters.items())
        return f"Parameters in the exported model: {counts}."


def collect_results(folder: Path) -> StudyResults:
    """One table for each budget and each kind of score: the fine-tuned tasks, and the probe."""
    plan = read_plan(folder)
    runs, tables = plan.runs(folder), []
    for kind, columns in {"Fine-tuned": _task_columns(plan), "Frozen probe": _probe_columns(plan)}.items():
        for budget, title in BUDGET_TITLES.items():
            variants = [variant for variant in plan.variants if budget in variant.budgets]
            if columns and variants:
                tables.append(ScoreTable(f"{kind}, at {title}", budget, list(columns), _rows(columns, variants, runs)))
    exports = {run.variant.arm: run.encoder_dir for run in runs if run.encoder_dir.is_dir()}
    parameters = {arm: count for arm, export in exports.items() if (count := _count_parameters(export))}
    finished = sum(not run.unscored for run in runs)
    return StudyResults(plan.name, plan.variants[0].arm, plan.seeds, len(runs), finished, tables, parameters)


def _task_columns(plan: StudyPlan) -> dict[ScoreColumn, ScoreGetter]:
    columns = {task: [task] for task in plan.tasks}
    if len(columns) > 1:
        columns["average"] = list(plan.tasks)
    return {ScoreColumn(name): partial(_mean_score, tasks, "score") for name, tasks in columns.items()}


def _probe_columns(plan: StudyPlan) -> dict[ScoreColumn, ScoreGetter]:
    return {
        ScoreColumn(f"{metric}, masks {mode}", metric == "loss"): partial(_mean_score, [PROBE], f"{metric}_{mode}")
        for metric in ("loss", "accuracy")
        for mode in ("hidden", "attended")
        if plan.probe
    }


def _mean_score(tasks: list[str], metric: str, run: StudyRun) -> float | None:
    scores = [run.scores(task) for task in tasks]
    return fmean(each[metric] for each in scores) if all(metric in each for each in scores) else None


def _rows(columns: dict[ScoreColumn, ScoreGetter], variants: list[ArmVariant], runs: list[StudyRun]) -> list[ScoreRow]:
    rows: list[ScoreRow] = []
    for variant in variants:
        its_runs, cells = [run for run in runs if run.variant == variant], {}
        for column, get_score in columns.items():
            by_seed = {run.seed: score for run in its_runs if (score := get_score(run)) is not None}
            difference = paired_difference(by_seed, rows[0].cells[column.name].by_seed) if rows else None
            cells[column.name] = ScoreCell(by_seed, confidence_interval(by_seed.values()), difference)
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
            text += f" ({column.format(cell.difference, '+')})" + (" *" if cell.difference.excludes_zero else "")
        if 0 < len(cell.by_seed) < len(results.seeds):
            text += f" [n={len(cell.by_seed)}]"
        return text

    yield f"{results.explanation} A * marks each significant difference: one whose interval excludes zero."
    for table in results.tables:
        yield f"\n## {table.title}\n"
        rows = []
        for row in table.rows:
            costs = [in_units(cost) if cost else "-" for cost in (row.tokens, row.flops)]
            rows.append([row.arm, *costs, *(format_cell(column, row.cells[column.name]) for column in table.columns)])
        yield from table_lines(["Arm", "Tokens", "FLOPs", *(column.name for column in table.columns)], rows)
    if results.parameters:
        yield f"\n{results.parameters_sentence}"
