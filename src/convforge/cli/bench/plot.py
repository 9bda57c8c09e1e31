"""Draw a benchmark: the speed-up of each case, and how near it comes to the hardware's limits."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from .report import Report

_PLAIN = FuncFormatter(lambda value, _: f"{value:g}")


def require_format(path: Path) -> None:
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"plot is {str(path)!r}; expected a name that ends in .png, .svg or .pdf")


def _speedups(axes: Axes, report: Report) -> None:
    families = report.families
    scores = list(dict.fromkeys(name for outcome in report.held for name in outcome.speedups))
    for i, score in enumerate(scores):
        rows = {family: row + (i - (len(scores) - 1) / 2) * 0.7 / len(scores) for row, family in enumerate(families)}
        x, y = np.transpose([(o.speedups[score], rows[o.family]) for o in report.held if score in o.speedups])
        axes.scatter(x, y, s=14, alpha=0.55, linewidths=0, label=score)
        x, y = np.transpose([(f["speedups"][score], rows[n]) for n, f in families.items() if score in f["speedups"]])
        axes.scatter(x, y, marker="|", s=160, color="black")
    axes.axvline(1, color="grey", linewidth=1, zorder=0)
    axes.set_xscale("log", base=2)
    axes.set_yticks(range(len(families)), list(families))
    axes.set(xlabel="speed-up; a bar is the geometric mean", ylim=(len(families) - 0.5, -0.5))
    axes.legend()


def _roofline(axes: Axes, report: Report) -> None:
    """Work that multiplies nothing is drawn at one operation for each byte."""
    flops, rate = report.ceilings
    for family in report.families:
        own = [
            (o.flops or o.bytes, o.bytes, next(iter(o.microseconds.values())))
            for o in report.held
            if o.family == family
        ]
        work, moved, microseconds = np.transpose(own)
        axes.scatter(work / moved, work / microseconds / 1e6, s=16, linewidths=0)
    axes.legend(axes.collections, list(report.families))
    axes.set(xscale="log", yscale="log", xlabel="operations for each byte", ylabel="TFLOP/s of convforge")
    span = np.sort([*np.geomspace(*axes.get_xlim(), 2), flops / rate])
    axes.plot(span, np.minimum(span * rate, flops) / 1e12, color="grey", linewidth=1, zorder=0)
    axes.yaxis.set_major_formatter(_PLAIN)
    axes.yaxis.set_minor_formatter(NullFormatter())


def draw(report: Report, path: Path) -> None:
    with matplotlib.rc_context({"text.parse_math": False}):  # a dollar in a name stays a dollar
        figure = Figure((11, 4.6), dpi=110, layout="constrained")
        figure.suptitle(f"convforge on {report.device}")
        for axes, fill in zip(figure.subplots(1, 2), (_speedups, _roofline), strict=True):
            fill(axes, report)
            axes.xaxis.set_major_formatter(_PLAIN)
            axes.xaxis.set_minor_formatter(NullFormatter())
        figure.savefig(path)
