"""Results as a table, as JSON and as a plot."""

import json
import platform
import re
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
    figure.suptitle(title)
    any_measured = any(not row["out_of_memory"] for rows in series.values() for row in rows)
    for index, (label, key, unit) in enumerate(_COLUMNS):
        axes = figure.add_subplot(1, len(_COLUMNS), index + 1)
        for name, rows in series.items():
            draw_series(axes, rows, key, unit, name)
        axes.set(xscale="log", xlabel="frames", title=label)
        if key in ("seconds", "tokens") and any_measured:
            axes.set(yscale="log")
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
