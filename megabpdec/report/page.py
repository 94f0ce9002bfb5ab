"""One metric of several runs, as SVG. No name of the user's is drawn: titles and the legend are the page's.

The `report` job. The page has no script, and its template escapes everything but our own charts.
"""

import io
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogFormatter, PercentFormatter

from megabpdec import __version__
from megabpdec.report.runs import MOST_POINTS, RunView, gather
from megabpdec.study.results import SERVING_HEAD, Column, Table
from megabpdec.utils.files import atomic, require_replaceable
from megabpdec.utils.logging import in_units

# Okabe and Ito's, which most colour-blind readers can tell apart, without the yellow.
COLOURS = ["#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#444444"]
DASHES = ["solid", "dashed", "dotted"]
STYLE = {
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#999999",
    "axes.grid": True,
    "grid.color": "#ececec",
}
FEW_POINTS = 30
TITLES = {
    "valid_export_loss": "Validation loss of the export, as stock tools run it",
    "loss": "Training loss",
    "valid_loss": "Validation loss, from the decoder if there is one",
    "valid_encoder_loss": "Validation loss, from the encoder",
    "valid_mask_loss": "Validation loss at mask tokens",
    "valid_mask_accuracy": "Validation accuracy at mask tokens",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm, before clipping",
    "tokens_per_s": "Tokens a second",
    "mfu": "Share of the device's peak",
}
UNSHOWN = {"tflops", "data_wait"}


class Pen(NamedTuple):
    number: int
    colour: str
    dash: str


class Chart(NamedTuple):
    title: str
    metric: str
    svg: str


def pens_for(runs: Sequence[RunView]) -> dict[str, Pen]:
    return {
        group: Pen(number, COLOURS[number % len(COLOURS)], DASHES[number // len(COLOURS) % len(DASHES)])
        for number, group in enumerate(dict.fromkeys(run.group for run in runs))
    }


def charts_of(runs: Sequence[RunView], pens: Mapping[str, Pen]) -> Iterator[Chart]:
    """The usual metrics, then any others that a run has logged."""
    logged = {name for run in runs for name, curve in run.curves.items() if np.isfinite(curve.values).any()}
    for metric in [*filter(logged.__contains__, TITLES), *sorted(logged - TITLES.keys() - UNSHOWN)]:
        with matplotlib.style.context(STYLE, after_reset=True):
            yield Chart(TITLES.get(metric, metric), metric, _draw(metric, runs, pens))


def _draw(metric: str, runs: Sequence[RunView], pens: Mapping[str, Pen]) -> str:
    figure = Figure(figsize=(4.6, 2.9))
    axes = figure.add_axes((0.14, 0.16, 0.83, 0.8))
    for index, run in enumerate(runs):
        if curve := run.curves.get(metric):
            pen, marker = pens[run.group], "o" if len(curve.values) <= FEW_POINTS else ""
            (line,) = axes.plot(curve.tokens, curve.values, color=pen.colour, linestyle=pen.dash, marker=marker)
            line.set(gid=f"pen{pen.number}-{index}", alpha=0.85, markersize=2.5, linewidth=1.1)
    axes.set_xlabel("tokens")
    axes.set_xlim(0, 1.02 * max(1, *(run.tokens for run in runs)))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    values = np.concatenate([run.curves[metric].values for run in runs if metric in run.curves])
    if metric == "grad_norm" and np.nanmax(values) > 20 * np.nanmin(values) > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(LogFormatter())
    elif metric == "mfu" or "accuracy" in metric:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        axes.yaxis.set_major_formatter(EngFormatter(sep="") if metric == "tokens_per_s" else "{x:g}")
    if metric in ("lr", "tokens_per_s", "mfu"):
        axes.set_ylim(0, 1.08 * np.nanmax(values) or 1)
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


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
