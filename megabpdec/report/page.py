"""Draws a report's charts as SVG, and fills in the template `page.html`.

The page has no script, and the template escapes everything but the charts. So no text of the user's goes into a chart:
titles and the legend are the template's.
"""

import io
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogFormatter, PercentFormatter

from megabpdec import __version__
from megabpdec.report.runs import MAX_POINTS, RunSummary, read_folders
from megabpdec.study.results import ScoreColumn, ScoreTable
from megabpdec.utils.files import atomic, require_replaceable
from megabpdec.utils.logging import in_units

# Okabe and Ito's palette, which most colour-blind readers can tell apart, without the yellow.
COLOURS = ["#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#444444"]
DASHES = ["solid", "dashed", "dotted"]
CHART_STYLE = {
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#999999",
    "axes.grid": True,
    "grid.color": "#ececec",
}
MAX_MARKERS = 30  # a curve with more points is drawn as a plain line
TITLES = {
    "valid_export_loss": "Validation loss of the exported model",
    "loss": "Training loss",
    "valid_loss": "Validation loss of the training model, with its decoder if it has one",
    "valid_encoder_loss": "Validation loss, predicting from the encoder's output",
    "valid_mask_loss": "Validation loss at mask tokens",
    "valid_mask_accuracy": "Validation accuracy at mask tokens",
    "lr": "Learning rate",
    "batch_size": "Global batch size, in samples",
    "grad_norm": "Gradient norm, before clipping",
    "tokens_per_s": "Tokens per second",
    "mfu": "Model FLOPs utilisation (MFU)",
}
UNCHARTED = {"tflops", "data_wait", "phase"}
# The metrics in the table of each run's latest values, with their headings and formats.
LATEST = {
    "valid_export_loss": ("Exported model's loss", "{:.3f}"),
    "loss": ("Training loss", "{:.3f}"),
    "valid_loss": ("Validation loss", "{:.3f}"),
    "valid_encoder_loss": ("Encoder's loss", "{:.3f}"),
    "valid_mask_accuracy": ("Mask accuracy", "{:.1%}"),
    "tokens_per_s": ("Tokens per second", "{:,.0f}"),
}
OPENING = "<!doctype html>\n<!-- Written by MegaBPDec"  # marks a file that a later report may overwrite


class LineStyle(NamedTuple):
    number: int  # the template's checkboxes hide lines by it
    colour: str
    dash: str


def write_report(folders: Sequence[Path], output: Path) -> dict[str, Any]:
    require_replaceable(output, OPENING, "isn't a report")
    contents = read_folders(folders)
    styles = {
        group: LineStyle(number, COLOURS[number % len(COLOURS)], DASHES[number // len(COLOURS) % len(DASHES)])
        for number, group in enumerate(dict.fromkeys(run.group for run in contents.runs))
    }
    logged = {name for run in contents.runs for name, curve in run.curves.items() if np.isfinite(curve.values).any()}
    titles = {f"score/{task}": f"{task}: {each.measure}" for run in contents.runs for task, each in run.tasks.items()}
    titles |= TITLES
    metrics = [*(name for name in titles if name in logged), *sorted(logged - titles.keys() - UNCHARTED)]
    with matplotlib.style.context(CHART_STYLE, after_reset=True):
        charts = {metric: _draw_chart(metric, contents.runs, styles) for metric in metrics}
    source = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    strict = jinja2.StrictUndefined
    page = jinja2.Template(source, autoescape=True, undefined=strict, trim_blocks=True, lstrip_blocks=True).render(
        contents=contents,
        styles=styles,
        charts=charts,
        titles=titles,
        settings=_compare_settings(contents.runs),
        latest={metric: LATEST[metric] for metric in LATEST if any(metric in run.curves for run in contents.runs)},
        is_finite=math.isfinite,
        in_units=in_units,
        extent=_extent,
        max_points=MAX_POINTS,
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
    )
    with atomic(output) as temporary:
        temporary.write_text(f"{OPENING} {__version__} -->\n{page}\n", encoding="utf-8", errors="replace")
    return {"output": str(output), "runs": len(contents.runs), "charts": len(charts)}


def _draw_chart(metric: str, runs: Sequence[RunSummary], styles: Mapping[str, LineStyle]) -> str:
    figure = Figure(figsize=(4.6, 2.9))
    axes = figure.add_axes((0.14, 0.16, 0.83, 0.8))
    for index, run in enumerate(runs):
        if metric in run.curves:
            curve = run.curves[metric]
            style, marker = styles[run.group], "o" if len(curve.values) <= MAX_MARKERS else ""
            (line,) = axes.plot(curve.tokens, curve.values, color=style.colour, linestyle=style.dash, marker=marker)
            line.set(gid=f"line{style.number}-{index}", alpha=0.85, markersize=2.5, linewidth=1.1)
            for number, phase in enumerate(run.phases):
                if phase.first_token:
                    border = axes.axvline(phase.first_token, color=style.colour, linewidth=0.6, alpha=0.5)
                    border.set(gid=f"line{style.number}-{index}-phase{number}")
    axes.set_xlabel("tokens")
    axes.set_xlim(0, 1.02 * max(1, *(run.tokens for run in runs)))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    values = np.concatenate([run.curves[metric].values for run in runs if metric in run.curves])
    if metric == "grad_norm" and np.nanmax(values) > 20 * np.nanmin(values) > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(LogFormatter())
    elif metric == "mfu" or (metric.startswith("valid_") and "accuracy" in metric):
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        axes.yaxis.set_major_formatter(EngFormatter(sep="") if metric == "tokens_per_s" else "{x:g}")
    if metric in ("lr", "batch_size", "tokens_per_s", "mfu"):
        axes.set_ylim(0, 1.08 * np.nanmax(values) or 1)
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def _compare_settings(runs: Sequence[RunSummary]) -> tuple[list[str], dict[str, list[str]], dict[str, str]]:
    """Returns the groups of runs, each group's value of the settings that differ, and the settings that all share."""
    groups: dict[str, list[dict[str, str]]] = {}
    for run in runs:
        if run.settings:
            groups.setdefault(run.group, []).append(run.settings)
    values = {
        name: [", ".join(dict.fromkeys(settings.get(name, "-") for settings in group)) for group in groups.values()]
        for name in dict.fromkeys(name for run in runs for name in run.settings)
    }
    differing = {name: by_group for name, by_group in values.items() if len(set(by_group)) > 1}
    return list(groups), differing, {name: by_group[0] for name, by_group in values.items() if name not in differing}


def _extent(table: ScoreTable, column: ScoreColumn) -> float:
    """How far from zero a column's intervals go, so that its bars share one scale."""
    differences = [row.cells[column.name].difference for row in table.rows]
    return max((abs(each.mean) + (each.margin or 0) for each in differences if each), default=0) or 1
