"""The `report` job. The page has no script, and its template escapes everything but our own charts."""

import math
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jinja2

from megabpdec import __version__
from megabpdec.files import atomic, require_replaceable
from megabpdec.report.charts import charts_of, pens_for
from megabpdec.report.runs import MOST_POINTS, RunView
from megabpdec.report.sources import gather
from megabpdec.study.results import SERVING_HEAD, Column, Table
from megabpdec.tables import in_units

OPENING = "<!doctype html>\n<!-- Written by MegaBPDec"
LATEST = {
    "valid_export_loss": ("Export's loss", ".3f"),
    "loss": ("Loss", ".3f"),
    "valid_loss": ("Validation", ".3f"),
    "valid_encoder_loss": ("From the encoder", ".3f"),
    "valid_mask_accuracy": ("Masks right", ".1%"),
    "tokens_per_s": ("Tokens a second", ",.0f"),
}


def write_report(folders: Sequence[Path], output: Path) -> dict[str, Any]:
    require_replaceable(output, OPENING, "isn't a report")
    contents = gather(folders)
    pens = pens_for(contents.runs)
    charts = list(charts_of(contents.runs, pens))
    groups, differing, shared = compare_settings(contents.runs)
    summarised = [metric for metric in LATEST if any(metric in run.curves for run in contents.runs)]
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["in_units"] = in_units
    page = templates.get_template("page.html").render(
        contents=contents,
        pens=pens,
        charts=charts,
        groups=groups,
        differing=differing,
        shared=shared,
        latest_head=[LATEST[metric][0] for metric in summarised],
        latest=partial(_latest, metrics=summarised),
        reach=_reach,
        serving_head=SERVING_HEAD,
        most_points=MOST_POINTS,
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
    )
    with atomic(output) as draft:
        draft.write_text(f"{OPENING} {__version__} -->\n{page}\n", encoding="utf-8", errors="replace")
    return {"output": str(output), "runs": len(contents.runs), "charts": len(charts)}


def compare_settings(runs: Sequence[RunView]) -> tuple[list[str], dict[str, list[str]], dict[str, str]]:
    """The groups, each group's value of the keys that differ, and the one value of each other key."""
    groups: dict[str, list[dict[str, str]]] = {}
    for run in runs:
        if run.settings:
            groups.setdefault(run.group, []).append(run.settings)
    values = {
        key: [", ".join(dict.fromkeys(each.get(key, "-") for each in group)) for group in groups.values()]
        for key in dict.fromkeys(key for run in runs for key in run.settings)
    }
    differing = {key: found for key, found in values.items() if len(set(found)) > 1}
    return list(groups), differing, {key: found[0] for key, found in values.items() if key not in differing}


def _latest(run: RunView, metrics: Sequence[str]) -> list[str]:
    values = {metric: curve.last for metric, curve in run.curves.items() if math.isfinite(curve.last)}
    return [format(values[metric], LATEST[metric][1]) if metric in values else "-" for metric in metrics]


def _reach(table: Table, column: Column) -> float:
    """How far from zero a column's intervals go, so that its bars share one scale."""
    changes = [change for row in table.rows if (change := row.cells[column.name].difference)]
    return max((abs(change.mean) + (change.margin or 0) for change in changes), default=0) or 1
