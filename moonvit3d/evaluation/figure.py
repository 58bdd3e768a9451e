"""Accuracy against frames, tokens and time."""

from collections import defaultdict
from itertools import cycle
from typing import Any

from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from moonvit3d._utils.figures import MARKERS, STYLES, figure_with_legend, log_axis, save_figure
from moonvit3d._utils.files import StrPath
from moonvit3d.evaluation.results import SWEPT_OPTIONS, Evaluation, MethodResult

_PANELS = "frames_per_clip", "tokens_per_clip", "seconds_per_clip"


def draw_evaluation(path: StrPath, result: Evaluation) -> None:
    """Draw the first score with its interval. A line joins the methods that differ only in the first swept option.

    Args:
        path: A PNG, PDF or SVG file.
        result: From `evaluate`.
    """
    along = next((name for name in (*SWEPT_OPTIONS, "fps") if any(f" {name}=" in m.name for m in result.methods)), None)
    series: dict[str, list[MethodResult]] = defaultdict(list)
    for method in result.methods:
        series[", ".join(part for part in method.name.split(", ") if not part.startswith(f"{along}="))].append(method)
    styles: list[dict[str, Any]] = [
        style | {"marker": marker} for _, style, marker in zip(series, cycle(STYLES), cycle(MARKERS))
    ]
    figure = figure_with_legend(
        3.5, [Line2D([], [], label=name, **style) for name, style in zip(series, styles, strict=True)]
    )

    metric, panels = next(iter(result.methods[0].scores)), figure.subplots(1, len(_PANELS), sharey=True)
    panels[0].set_ylabel(f"{metric}, %, with 95% intervals")
    for axes, key in zip(panels, _PANELS, strict=True):
        for methods, style in zip(series.values(), styles, strict=True):
            points = sorted((getattr(each, key), *(100 * x for x in each.scores[metric])) for each in methods)
            _draw_series(axes, points, style)
        axes.set(xlabel=key.replace("_", " "), xscale="log")
        log_axis(axes.xaxis)
    panels[0].xaxis.set_major_locator(LogLocator(base=2, numticks=7))
    save_figure(figure, path, f"{result.model}: {result.protocol}")


def _draw_series(axes: Any, points: list[tuple[float, ...]], style: dict[str, Any]) -> None:
    cost, value, low, high = zip(*points, strict=True)
    axes.plot(cost, value, **style)
    axes.vlines(cost, low, high, color=style["color"], linewidth=0.8, zorder=1)
    axes.plot(cost * 2, low + high, "_", color=style["color"], markersize=style["markersize"], zorder=1)
