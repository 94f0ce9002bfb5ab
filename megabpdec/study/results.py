"""Means over seeds, with Student's t intervals.

A study's scores so far, as tables: one for each budget and kind of score.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from scipy.special import stdtrit

from megabpdec.study.record import PROBE, Record, StudyRun, Variant, read_record
from megabpdec.utils.files import VersionedJson
from megabpdec.utils.logging import in_units, table_lines

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Interval:
    mean: float
    margin: float | None  # on each side; one value gives none
    count: int

    @property
    def excludes_zero(self) -> bool:
        return self.margin is not None and abs(self.mean) > self.margin


def interval(values: Collection[float]) -> Interval | None:
    if (count := len(values)) < 2:
        return Interval(fmean(values), None, 1) if values else None
    t = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2))
    return Interval(fmean(values), t * stdev(values) / math.sqrt(count), count)


def difference(values: Mapping[int, float], baseline: Mapping[int, float]) -> Interval | None:
    """Paired by seed, since arms with one seed start from the same weights and read the same rows."""
    return interval([value - baseline[seed] for seed, value in values.items() if seed in baseline])


SERVING = "serving.json"
SERVING_FORMAT, RESULTS_FORMAT = VersionedJson("serving", 1), VersionedJson("results", 1)
BUDGETS = {"tokens": "equal tokens", "flops": "equal FLOPs"}
SERVING_HEAD = ["Arm", "Parameters", "Milliseconds", "Ratio to the baseline", "Its range"]


@dataclass(frozen=True)
class Column:
    name: str
    is_loss: bool = False  # so lower is better

    def shown(self, value: Interval | None, sign: str = "") -> str:
        if value is None:
            return "-"
        digits = 3 if self.is_loss else 2
        return f"{value.mean:{sign}.{digits}f}" + ("" if value.margin is None else f" ± {value.margin:.{digits}f}")


@dataclass(frozen=True)
class Cell:
    by_seed: dict[int, float]
    score: Interval | None
    difference: Interval | None  # from the baseline


@dataclass(frozen=True)
class Row:
    arm: str
    steps: int
    tokens: float | None  # the mean over its finished runs
    flops: float | None
    cells: dict[str, Cell]


@dataclass(frozen=True)
class Table:
    title: str
    budget: str
    columns: list[Column]
    rows: list[Row]


@dataclass(frozen=True)
class Results:
    name: str
    baseline: str
    seeds: list[int]
    runs: int
    finished: int
    tables: list[Table]
    serving: dict[str, Any] | None

    @property
    def explanation(self) -> str:
        seeds = ", ".join(map(str, self.seeds))
        return (
            f"{self.finished} of {self.runs} runs are finished. Each score is the mean over the seeds ({seeds}) "
            f"± its {CONFIDENCE:.0%} interval, then the difference from {self.baseline}, paired by seed. "
            f"Where arms are truly equal, about 1 such interval in {1 / (1 - CONFIDENCE):.0f} still excludes zero."
        )

    @property
    def serving_method(self) -> str:
        method = "One pass over {rows} rows of {length} tokens, in fp32 on {device}: the median of {turns} turns."
        return method.format(**self.serving) if self.serving else ""

    @property
    def serving_rows(self) -> list[list[str]]:
        cells = ["{arm}", "{parameters:,}", "{milliseconds:.2f}", "{ratio:.2f}", "{lowest:.2f} to {highest:.2f}"]
        return [[cell.format(**arm) for cell in cells] for arm in (self.serving["arms"] if self.serving else [])]


Reader = Callable[[StudyRun], float | None]


def tabulate(folder: Path) -> Results:
    record = read_record(folder)
    runs = record.runs(folder)
    tables = [
        _table(f"{kind}, at {words}", budget, readers, variants, runs)
        for kind, readers in _columns(record).items()
        for budget, words in BUDGETS.items()
        if readers and (variants := [variant for variant in record.variants if budget in variant.budgets])
    ]
    finished = sum(not run.unscored for run in runs)
    return Results(record.name, record.variants[0].arm, record.seeds, len(runs), finished, tables, serving_of(folder))


def served_runs(folder: Path) -> dict[str, StudyRun]:
    """Each arm's first run. Its other runs' encoders differ only in the values of their weights."""
    firsts: dict[str, StudyRun] = {}
    for run in read_record(folder).runs(folder):
        firsts.setdefault(run.variant.arm, run)
    return firsts


def serving_of(folder: Path) -> dict[str, Any] | None:
    """None unless it was measured on the arms that the study has now."""
    serving = SERVING_FORMAT.read(folder / SERVING) if (folder / SERVING).is_file() else {}
    return serving if serving.get("runs") == [run.name for run in served_runs(folder).values()] else None


def _columns(record: Record) -> dict[str, dict[Column, Reader]]:
    def reader(measure: str, key: str) -> Reader:
        return lambda run: run.scores(measure).get(key)

    def average(run: StudyRun) -> float | None:
        scores = [scores["score"] for task in record.tasks if (scores := run.scores(task))]
        return fmean(scores) if len(scores) == len(record.tasks) else None

    tasks = {Column(task): reader(task, "score") for task in record.tasks}
    probes = {
        Column(f"{metric}, masks {keys}", metric == "loss"): reader(PROBE, f"{metric}_{keys}")
        for metric in ("loss", "accuracy")
        for keys in ("hidden", "attended")
        if record.probe
    }
    return {"Fine-tuned": tasks | ({Column("average"): average} if len(tasks) > 1 else {}), "Frozen probe": probes}


def _table(
    title: str, budget: str, readers: dict[Column, Reader], variants: list[Variant], runs: list[StudyRun]
) -> Table:
    rows: list[Row] = []
    for variant in variants:
        own, cells = [run for run in runs if run.variant == variant], {}
        for column, read in readers.items():
            by_seed = {run.seed: value for run in own if (value := read(run)) is not None}
            change = difference(by_seed, rows[0].cells[column.name].by_seed) if rows else None
            cells[column.name] = Cell(by_seed, interval(by_seed.values()), change)
        seen = [run.tokens for run in own if run.is_trained]
        tokens = fmean(seen) if seen else None
        rows.append(Row(variant.arm, variant.steps, tokens, tokens and tokens * variant.flops_per_token, cells))
    return Table(title, budget, list(readers), rows)


def result_lines(results: Results) -> Iterator[str]:
    def shown(column: Column, cell: Cell) -> str:
        text = column.shown(cell.score)
        if change := cell.difference:
            text += f" ({column.shown(change, '+')}){' *' * change.excludes_zero}"
        return text + (f" [n={len(cell.by_seed)}]" if 0 < len(cell.by_seed) < len(results.seeds) else "")

    yield f"{results.explanation} A * marks those that do here."
    for table in results.tables:
        yield f"\n## {table.title}\n"
        rows = [
            [
                row.arm,
                *(in_units(spent) if spent else "-" for spent in (row.tokens, row.flops)),
                *(shown(column, row.cells[column.name]) for column in table.columns),
            ]
            for row in table.rows
        ]
        yield from table_lines(["Arm", "Tokens", "FLOPs", *(column.name for column in table.columns)], rows)
    if results.serving:
        yield f"\n## Serving\n\n{results.serving_method}\n"
        yield from table_lines(SERVING_HEAD, results.serving_rows)
