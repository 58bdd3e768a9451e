"""The style of our figures. Series differ in lightness, fill and marker, so they can be told apart in grey."""

import math
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from moonvit3d._utils.atomic import atomic_file
from moonvit3d._utils.files import StrPath

STYLES: tuple[dict[str, Any], ...] = (  # where lines coincide, a smaller marker lies on a larger one
    {"color": "#e69f00", "linewidth": 1.2, "marker": "o", "markerfacecolor": "white", "markersize": 9, "zorder": 2},
    {"color": "#002b5c", "linewidth": 1.2, "marker": "o", "markersize": 6, "zorder": 3},
    {"color": "#c23b22", "linewidth": 1.2, "marker": "o", "markersize": 4.5, "zorder": 4},
)
MARKERS = "os^DvPX*<>h"


def figure_with_legend(height_inches: float, styles: Mapping[str, Mapping[str, Any]]) -> Figure:
    """An empty figure with this much height for its panels, above a legend that has each style under its label."""
    handles = [Line2D([], [], label=label, **style) for label, style in styles.items()]
    columns = max(1, min(3, 105 // (max(map(len, styles)) + 8)))
    figure = Figure(figsize=(9, height_inches + 0.22 * math.ceil(len(handles) / columns)), layout="constrained")
    for text in figure.legend(handles=handles, loc="outside lower center", ncols=columns, frameon=False).get_texts():
        text.set_parse_math(False)
    return figure


def draw_intervals(axes: Axes, intervals: Iterable[tuple[float, float, float]], color: str) -> None:
    """A vertical bar for each (x, low, high)."""
    for x, low, high in intervals:
        axes.errorbar(x, low, [[0.0], [high - low]], fmt="none", color=color, linewidth=0.8, capsize=4, zorder=1)


def log_axis(axis: Axis, *, counts_frames: bool = False) -> None:
    """Ticks at round numbers on a logarithmic axis, written plainly where matplotlib would write 2 x 10^0."""
    low, high = axis.get_view_interval()
    if counts_frames:
        axis.set_major_locator(ticker.LogLocator(base=4 if high > 64 * low else 2, numticks=9))
    elif high < 5 * low:
        axis.set_major_locator(ticker.MaxNLocator(5, steps=(1, 2, 5, 10)))
    else:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
    axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter("{x:,.10g}")


def save_figure(figure: Figure, path: StrPath, title: str) -> None:
    """In the format of the path's suffix."""
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    figure.suptitle(textwrap.fill(title, round(11 * figure.get_figwidth())), fontsize="medium", parse_math=False)
    with atomic_file(path) as staged:
        figure.savefig(staged, format=Path(path).suffix[1:], dpi=120)
