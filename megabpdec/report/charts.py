"""One metric of several runs, as SVG. No name of the user's is drawn: titles and the legend are the page's."""

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogFormatter, PercentFormatter

from megabpdec.report.runs import RunView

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
