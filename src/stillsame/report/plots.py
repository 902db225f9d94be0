"""The two pictures of the HTML report, as SVG that takes its colours from the page.

No name from a model is drawn, so nothing here can be read as markup or mathematics.
"""

from __future__ import annotations

import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from stillsame.report.exhibit import LayerGap, Sample
from stillsame.wording import scientific

# Stand-ins, each replaced by one of the page's variables.
_INK, _LINE, _BAND, _FAULT = "#010101", "#020202", "#030303", "#040404"
_VARIABLES = {_INK: "ink", _LINE: "line", _BAND: "band", _FAULT: "differs"}
_STYLE = {
    **dict.fromkeys(("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "legend.frameon"), False),
    "svg.fonttype": "none",
    "svg.hashsalt": "stillsame",
}
_FLOOR = 1e-17
_MOST_MARKERS = 200
_MOST_CELLS = (96, 192)


def gaps_by_layer(layers: list[LayerGap], fault: int | None) -> str:
    gaps, rounding = (
        np.array([math.nan if value is None else min(max(value, _FLOOR), 10) for value in values])
        for values in ([layer.gap for layer in layers], [layer.rounding for layer in layers])
    )
    numbers = np.arange(1, len(layers) + 1)
    with _axes(3.2) as axes:
        if not np.isnan(rounding).all():
            label = "the model's own rounding"
            edges = np.arange(len(layers) + 1) + 0.5
            axes.stairs(rounding, edges, baseline=_FLOOR, fill=True, color=_BAND, linewidth=0, label=label)
        marker = "." if len(layers) <= _MOST_MARKERS else ""
        axes.plot(numbers, gaps, marker=marker, color=_LINE, linewidth=1, label="gap between the two")
        if fault is not None:
            axes.axvline(fault + 1, color=_FAULT, linestyle="--", linewidth=1)
            axes.plot(fault + 1, gaps[fault], "D", color=_FAULT, label="first divergence")
        axes.set(
            yscale="log",
            ylim=(_FLOOR / 3, 30),
            xlabel="layer calls, in the order they ran",
            ylabel="relative gap",
        )
        axes.set_yticks([_FLOOR, 1e-12, 1e-9, 1e-6, 1e-3, 1], ["equal", "1e-12", "1e-9", "1e-6", "1e-3", "1"])
        axes.minorticks_off()
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend(ncols=3, loc="lower left", bbox_to_anchor=(0, 1))
        return _svg(axes)


def error_map(sample: Sample) -> str:
    with np.errstate(all="ignore"):
        a, b = (np.atleast_2d(x).astype(np.result_type(x, np.float64)) for x in (sample.a, sample.b))
        error = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a - b)).reshape(-1, a.shape[-1])
    finite = np.isfinite(error)
    error = np.where(finite, error, max(error[finite].max(initial=0), 1e-300))
    rows, columns = error.shape
    for axis, most in enumerate(_MOST_CELLS):  # by the largest, so that one bad element still shows
        error = np.maximum.reduceat(
            error, np.arange(0, error.shape[axis], math.ceil(error.shape[axis] / most)), axis
        )
    with _axes(2.8) as axes:
        extent = (-0.5, columns - 0.5, rows - 0.5, -0.5)
        image = axes.imshow(error, cmap="cividis", vmin=0, aspect="auto", interpolation="none", extent=extent)
        axes.set(xlabel="last axis", ylabel="other axes, flattened")
        for axis_line in (axes.xaxis, axes.yaxis):
            axis_line.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.figure.colorbar(image, label="absolute error", format=FuncFormatter(lambda v, _: scientific(v)))
        return _svg(axes)


@contextmanager
def _axes(height: float) -> Iterator[Axes]:
    # Not pyplot, which keeps figures and picks a back end for the user's process.
    with matplotlib.style.context(["default", _STYLE]):
        yield Figure(figsize=(9, height), layout="constrained").subplots()


def _svg(axes: Axes) -> str:
    text = io.StringIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(
        text, format="svg", transparent=True, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
    )
    svg = text.getvalue()[text.getvalue().index("<svg") :]
    svg = re.sub(r"<style.*?</style>", "", svg, flags=re.DOTALL)  # it would apply to the whole page
    return re.sub("|".join(_VARIABLES), lambda match: f"var(--{_VARIABLES[match[0]]})", svg)
