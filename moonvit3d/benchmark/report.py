"""Results as a table, as JSON and as a plot."""

import json
import math
import platform
import re
import textwrap
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from moonvit3d._utils.atomic import atomic_file

Row = Mapping[str, Any]

# Title, key, and the unit that the value is divided by.
_COLUMNS = (
    ("seconds", "seconds", 1),
    ("frames/s", "frames_per_second", 1),
    ("tokens", "tokens", 1),
    ("GFLOP/s", "flops_per_second", 1e9),
    ("peak MB", "peak_memory_bytes", 1e6),
)
TABLE_HEADER = f"{'frames':>8}" + "".join(f"{title:>11}" for title, _, _ in _COLUMNS)


def hardware(device: torch.device) -> dict[str, Any]:
    """Describe the machine.

    Args:
        device: The device that was measured.

    Returns:
        Its name, the CPU's threads and instruction set, and the versions of Python and torch.
    """
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else cpu[1]
        if cpu
        else platform.machine(),
        "cpu_threads": torch.get_num_threads(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "python": platform.python_version(),
        "torch": version("torch"),
    }


def table_row(row: Row) -> str:
    """Format one result.

    Args:
        row: From `describe`.

    Returns:
        A line to print under `TABLE_HEADER`.
    """
    if row["out_of_memory"]:
        return f"{row['frames']:>8,}    out of memory"
    values = (row[key] / unit for _, key, unit in _COLUMNS)
    return f"{row['frames']:>8,}" + "".join(f"{v:>11,.0f}" if v >= 100 else f"{v:>11.3g}" for v in values)


def write_json(path: Path, results: Mapping[str, Any]) -> None:
    """Write results atomically, with a format version.

    Args:
        path: The file.
        results: Plain values.

    Raises:
        OSError: The file cannot be written.
    """
    with atomic_file(path) as staged:
        staged.write_text(json.dumps({"format_version": 1, **results}, indent=1) + "\n")


def write_plot(path: Path, title: str, series: Mapping[str, Sequence[Row]]) -> None:
    """Plot one panel per column of the table, with one line per series.

    Args:
        path: The PNG file.
        title: The figure's title.
        series: Rows by the name of their line.

    Raises:
        OSError: The file cannot be written.
    """
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3 * len(_COLUMNS), 3.3), layout="constrained")
    figure.suptitle(title, parse_math=False)
    any_measured = any(not row["out_of_memory"] for rows in series.values() for row in rows)
    for index, (label, key, unit) in enumerate(_COLUMNS):
        axes = figure.add_subplot(1, len(_COLUMNS), index + 1)
        for name, rows in series.items():
            draw_series(axes, rows, key, unit, name)
        axes.set(title=label)
        _label_frames(axes, [row["frames"] for rows in series.values() for row in rows])
        if key in ("seconds", "tokens") and any_measured:
            axes.set(yscale="log")
            _label_log_axis(axes.yaxis)
        else:
            axes.set_ylim(0, 1.1 * axes.get_ylim()[1])  # a flat line would lie on the frame
    if len(series) > 1:
        figure.axes[0].legend()
    with atomic_file(path) as staged:
        figure.savefig(staged, format="png", dpi=100)


def draw_series(axes: Any, rows: Sequence[Row], key: str, unit: float, name: str) -> None:
    """Draw one line. A dotted line marks the first frame count at which memory ran out.

    Args:
        axes: matplotlib's axes.
        rows: From `describe`.
        key: The value to draw against the frame count.
        unit: Divides that value.
        name: The line's label.
    """
    measured = [row for row in rows if not row["out_of_memory"]]
    (line,) = axes.plot([row["frames"] for row in measured], [row[key] / unit for row in measured], "o-", label=name)
    if failed := [row["frames"] for row in rows if row["out_of_memory"]]:
        axes.axvline(min(failed), color=line.get_color(), linestyle=":", label=f"{name}: out of memory")
    axes.grid(alpha=0.3)


def write_video_plot(path: Path, title: str, rows: Sequence[Row]) -> None:
    """The rows of `benchmark --video`: cost over the cost of one frame, exactly and with both savings."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    figure.suptitle(textwrap.fill(title, 80), fontsize="medium", parse_math=False)
    axes = figure.add_subplot()
    draw_series(axes, rows, "exact_over_one_frame", 1, "exact")
    draw_series(axes, rows, "over_one_frame", 1, "skip_unchanged and reuse_patches")
    axes.set(yscale="log", ylabel="time over the time of one frame")
    _label_log_axis(axes.yaxis)
    _label_frames(axes, [row["frames"] for row in rows])
    axes.legend()
    with atomic_file(path) as staged:
        figure.savefig(staged, format="png", dpi=100)


def _label_frames(axes: Any, frame_counts: Sequence[int]) -> None:
    """A log axis with a tick at each measured count, labelled wherever there is room."""
    counts = sorted(set(frame_counts))
    width_per_digit = math.log(counts[-1] / counts[0]) / 20  # a panel is at least 20 digits wide
    labels, taken_from = [], math.inf
    for count in reversed(counts):
        reach = width_per_digit * (len(f"{count:,}") + 0.5) / 2
        has_room = math.log(count) + reach <= taken_from
        labels.append(f"{count:,}" if has_room else "")
        taken_from = math.log(count) - reach if has_room else taken_from
    axes.set(xscale="log", xlabel="frames")
    axes.set_xticks(counts, labels[::-1])
    axes.set_xticks([], minor=True)


def _label_log_axis(axis: Any) -> None:
    """Plain numbers, where matplotlib would write 2 x 10^0."""
    from matplotlib import ticker

    low, high = axis.get_view_interval()
    if high < 10 * low:
        axis.set_major_locator(ticker.MaxNLocator(5, steps=(1, 2, 5, 10)))
    else:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
    axis.set_major_formatter("{x:,.10g}")
    axis.set_minor_locator(ticker.NullLocator())
