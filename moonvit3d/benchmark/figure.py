"""The benchmark's results as figures."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes

from moonvit3d._utils.figures import MARKERS, STYLES, draw_intervals, figure_with_legend, log_axis, save_figure
from moonvit3d.benchmark.results import SETTING, Row, describe_setting

_STYLES = dict(zip(("frame", "group", "full"), STYLES, strict=True))
# Title, key, and the unit that the value is divided by.
_PANELS = (
    ("Time, s", "seconds", 1),
    ("Peak memory, MB", "peak_memory_bytes", 1e6),
    ("GFLOP of the whole model", "model_flops", 1e9),
    ("Tokens for the language model", "tokens", 1),
)


def draw_scaling(path: Path, runs: Sequence[Sequence[Row]]) -> None:
    """Time, memory, FLOPs and tokens against frames. The title has what all series share, and the legend the rest."""
    every_row = [row for rows in runs for row in rows]
    varying = [name for name in SETTING if name == "attention" or len({row[name] for row in every_row}) > 1]
    series: dict[str, list[Row]] = defaultdict(list)
    for number, rows in enumerate(runs, start=1):
        earlier = set(series)
        for row in rows:
            label = describe_setting(row, varying)
            series[f"{label}, run {number}" if label in earlier else label].append(row)

    styles, markers = {}, dict[str, str]()  # the colour shows the attention, and the marker everything else
    for label, (first, *_) in series.items():
        variant = label.replace(describe_setting(first, ["attention"]), "")
        marker = markers.setdefault(variant, MARKERS[len(markers) % len(MARKERS)])
        styles[label] = _STYLES[first["attention"]] | {"marker": marker}
    if any(row["over_limit"] for row in every_row):
        styles["over a limit: predicted from FLOPs"] = {"color": "0.4", "linestyle": "--"}

    figure = figure_with_legend(6.6, styles)
    for axes, (title, key, unit) in zip(figure.subplots(2, 2).flat, _PANELS, strict=True):
        for label, rows in series.items():
            known = [row for row in rows if key in row]
            axes.plot([row["frames"] for row in known], [row[key] / unit for row in known], **styles[label])
            if key == "seconds":
                _draw_repeats_and_predictions(axes, rows, styles[label]["color"])
        axes.set_title(title, fontsize="medium")
        _scale_axes(axes, every_row, from_zero=key == "peak_memory_bytes")
    save_figure(figure, path, describe_setting(every_row[0], [name for name in SETTING if name not in varying]))


def _draw_repeats_and_predictions(axes: Axes, rows: list[Row], color: str) -> None:
    measured = [row for row in rows if not row["over_limit"]]
    draw_intervals(axes, [(row["frames"], min(row["all_seconds"]), max(row["all_seconds"])) for row in measured], color)
    if predicted := [(row["frames"], row["predicted_seconds"]) for row in rows if row.get("predicted_seconds")]:
        points = [(measured[-1]["frames"], measured[-1]["seconds"]), *predicted]
        axes.plot(*zip(*points, strict=True), color=color, linewidth=1.2, linestyle="--")


def draw_video(path: Path, title: str, rows: Sequence[Row]) -> None:
    """The rows of `benchmark --video`: cost over the cost of one frame."""
    styles = {"exact": STYLES[0], "skip_unchanged": STYLES[1]}
    figure = figure_with_legend(4.5, styles)
    axes = figure.add_subplot(ylabel="time over the time of one frame")
    for key, style in zip(("exact_over_one_frame", "over_one_frame"), styles.values(), strict=True):
        axes.plot([row["frames"] for row in rows], [row[key] for row in rows], **style)
    _scale_axes(axes, rows)
    save_figure(figure, path, title)


def _scale_axes(axes: Axes, rows: Sequence[Row], *, from_zero: bool = False) -> None:
    """Both axes are logarithmic, unless y starts from zero."""
    if math.isinf(axes.dataLim.y0):  # nothing was measured
        axes.set(ylim=(1, 10))
    frames = [row["frames"] for row in rows]
    axes.set(xlim=(min(frames) / 1.3, max(frames) * 1.3), xscale="log", xlabel="frames")
    log_axis(axes.xaxis, counts_frames=True)
    if from_zero:
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.yaxis.set_major_formatter("{x:,.10g}")
    else:
        axes.set_yscale("log")
        log_axis(axes.yaxis)
