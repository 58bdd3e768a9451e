"""The benchmark's results as figures."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from moonvit3d._utils.figures import MARKERS, STYLES, figure_with_legend, log_axis, save_figure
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
    """Time, memory, FLOPs and tokens against frames. What all series share is the title, and the rest the legend."""
    series: dict[tuple[Any, ...], list[Row]] = defaultdict(list)
    for number, rows in enumerate(runs, start=1):
        for row in rows:
            series[(*(row[name] for name in SETTING), number)].append(row)
    firsts = [rows[0] for rows in series.values()]
    varying = [name for name in SETTING if name == "attention" or len({row[name] for row in firsts}) > 1]
    labels = [describe_setting(row, varying) for row in firsts]
    labels = [
        f"{each}, run {key[-1]}" if labels.count(each) > 1 else each for each, key in zip(labels, series, strict=True)
    ]

    handles, styles, markers = [], list[dict[str, Any]](), dict[str, str]()
    for label, first in zip(labels, firsts, strict=True):
        variant = label.replace(describe_setting(first, ["attention"]), "")
        marker = markers.setdefault(variant, MARKERS[len(markers) % len(MARKERS)])
        styles.append(_STYLES[first["attention"]] | {"marker": marker})
        handles.append(Line2D([], [], label=label, **styles[-1]))
    if any(row["over_limit"] for rows in runs for row in rows):
        handles.append(Line2D([], [], color="0.4", linestyle="--", label="over a limit: predicted from FLOPs"))

    figure = figure_with_legend(6.6, handles)
    panels = figure.subplots(2, 2).flatten()
    for rows, style in zip(series.values(), styles, strict=True):
        _draw_series(panels, sorted(rows, key=lambda row: row["frames"]), style)
    for axes, (title, key, _) in zip(panels, _PANELS, strict=True):
        axes.set_title(title, fontsize="medium")
        _scale_axes(axes, [row["frames"] for rows in runs for row in rows], from_zero=key == "peak_memory_bytes")
    save_figure(figure, path, describe_setting(firsts[0], [name for name in SETTING if name not in varying]))


def _draw_series(panels: Any, rows: list[Row], style: dict[str, Any]) -> None:
    measured = [row for row in rows if not row["over_limit"]]
    for axes, (_, key, unit) in zip(panels, _PANELS, strict=True):
        known = [row for row in rows if key in row]
        axes.plot([row["frames"] for row in known], [row[key] / unit for row in known], **style)
    for row in measured:  # from the fastest repeat to the slowest
        below, above = row["seconds"] - min(row["all_seconds"]), max(row["all_seconds"]) - row["seconds"]
        panels[0].errorbar(row["frames"], row["seconds"], [[below], [above]], color=style["color"], capsize=5, zorder=1)

    predicted = [(row["frames"], row["predicted_seconds"]) for row in rows if row.get("predicted_seconds")]
    if predicted:
        points = [(measured[-1]["frames"], measured[-1]["seconds"]), *predicted]
        panels[0].plot(*zip(*points, strict=True), color=style["color"], linewidth=1.2, linestyle="--")


def draw_video(path: Path, title: str, rows: Sequence[Row]) -> None:
    """The rows of `benchmark --video`: cost over the cost of one frame."""
    figure, frames = Figure(figsize=(7, 4.5), layout="constrained"), [row["frames"] for row in rows]
    axes = figure.add_subplot(ylabel="time over the time of one frame")
    for key, label, style in (
        ("exact_over_one_frame", "exact", "frame"),
        ("over_one_frame", "skip_unchanged", "group"),
    ):
        axes.plot(frames, [row[key] for row in rows], label=label, marker="o", **_STYLES[style])
    _scale_axes(axes, frames)
    axes.legend()
    save_figure(figure, path, title)


def _scale_axes(axes: Any, frame_counts: Sequence[int], *, from_zero: bool = False) -> None:
    """Logarithmic, with a tick at each count, labelled where there is room. With `from_zero`, y is linear."""
    counts = sorted(set(frame_counts))
    width_per_digit = math.log(counts[-1] / counts[0]) / 30  # a panel is at least 30 digits wide
    labels, taken_from = [], math.inf
    for count in reversed(counts):
        reach = width_per_digit * (len(f"{count:,}") + 0.5) / 2
        has_room = math.log(count) + reach <= taken_from
        labels.append(f"{count:,}" if has_room else "")
        taken_from = math.log(count) - reach if has_room else taken_from
    if not any(len(line.get_xdata()) for line in axes.lines):  # nothing was measured
        axes.set(ylim=(1, 10))
    axes.set(xlim=(counts[0] / 1.3, counts[-1] * 1.3), xscale="log", xlabel="frames")
    axes.set_xticks(counts, labels[::-1])
    axes.minorticks_off()
    if from_zero:
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.yaxis.set_major_formatter("{x:,.10g}")
    else:
        axes.set_yscale("log")
        log_axis(axes.yaxis)
