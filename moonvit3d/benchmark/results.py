"""Results as rows, one for each point: in a printed table, in CSV and in JSON."""

import csv
import json
import platform
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from moonvit3d._utils.atomic import atomic_file
from moonvit3d.benchmark.workload import Workload
from moonvit3d.errors import CheckpointError

Row = dict[str, Any]

FORMAT_VERSION = 3
MODEL_SETTING = "model", "random_weights", "layers", "projector_dropped"
SETTING = *MODEL_SETTING, "size", "attention", "backend", "precision", "keep_output", "hardware"
_COUNTS = "frames", "groups", "tokens", "flops", "model_flops"  # the FLOPs that ran, and the whole model's
_MEASURES = "seconds", "min_seconds", "max_seconds", "frames_per_second", "flops_per_second", "peak_memory_bytes"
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
    """The device's name, the CPU's threads and instruction set, and the versions of Python and torch."""
    cpu_name = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):  # Linux on x86-64 has a better name
        cpu_name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu_name,
        "cpu_threads": torch.get_num_threads(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "python": platform.python_version(),
        "torch": version("torch"),
    }


def hardware_name(machine: Mapping[str, Any]) -> str:
    return f"{machine['device']} ({machine['cpu_threads']} threads, {machine['cpu_capability']})"


def describe_setting(row: Row, names: Sequence[str] = SETTING) -> str:
    """These parts of a series' setting, in words."""
    words = row | {
        "random_weights": "random weights" if row["random_weights"] else "",
        "layers": "" if row["layers"] == "all" else f"{row['layers']} layers",
        "projector_dropped": "no projector" if row["projector_dropped"] else "",
        "attention": {"frame": "per frame", "group": "groups of 4", "full": "full attention"}[row["attention"]],
        "backend": "moonvit3d" if row["backend"] == "auto" else row["backend"],
        "keep_output": "output kept" if row["keep_output"] else "",
    }
    return ", ".join(filter(None, (words.get(name) for name in names)))


def table_row(row: Row) -> str:
    """A line to print under `TABLE_HEADER`."""
    if row["over_limit"]:
        predicted = f"; {row['predicted_seconds']:,.0f} s by its FLOPs" if row["predicted_seconds"] else ""
        return f"{row['frames']:>8,}    over the {row['over_limit']} limit{predicted}"
    values = (row[key] / unit for _, key, unit in _COLUMNS)
    return f"{row['frames']:>8,}" + "".join(f"{v:>11,.0f}" if v >= 100 else f"{v:>11.3g}" for v in values)


def write_json(path: Path, results: Mapping[str, Any]) -> None:
    with atomic_file(path) as staged:
        staged.write_text(json.dumps({"format_version": FORMAT_VERSION, **results}, indent=1) + "\n")


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    with atomic_file(path) as staged, staged.open("w", newline="", encoding="utf-8") as file:
        columns = [*SETTING, *_COUNTS, "over_limit", *_MEASURES, "predicted_seconds"]
        table = csv.DictWriter(file, columns, extrasaction="ignore")
        table.writeheader()
        for row in rows:
            repeats = row.get("all_seconds", [])
            table.writerow(row | {"min_seconds": min(repeats, default=None), "max_seconds": max(repeats, default=None)})


def read_rows(path: Path) -> list[Row]:
    """The rows of a benchmark's JSON file, of any release, each with the name of the hardware."""
    try:
        saved = json.loads(path.read_bytes())
        if saved["format_version"] > FORMAT_VERSION:
            raise ValueError("it is from a later release of moonvit3d")
        if "video" in saved:
            raise ValueError("it is from --video, which has another figure")
        rows = saved["rows"] if saved["format_version"] > 1 else _version_1_rows(saved)
        rows = rows if saved["format_version"] > 2 else _version_2_rows(rows)
        rows = [row | {"hardware": hardware_name(saved["hardware"])} for row in rows]
        for row in rows:
            table_row(row), describe_setting(row)  # fails here, with a clear message, if a key is missing
    except (ValueError, KeyError, TypeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path}: is no result of `moonvit3d benchmark` that can be drawn ({cause}).") from error
    return rows


def _version_2_rows(rows: Sequence[Row]) -> list[Row]:
    """Version 2 never dropped the projector. It lacks the whole model's FLOPs, which are counted from the config."""
    upgraded: list[Row] = [row | {"projector_dropped": False} for row in rows]
    with suppress(CheckpointError):
        for row in upgraded:
            width, height = map(int, row["size"].split("x"))
            whole = Workload(model=row["model"], width=width, height=height, attention=row["attention"])
            row["model_flops"] = row["flops"] if row["layers"] == "all" else whole.plan(row["frames"]).flops
    return upgraded


def _version_1_rows(saved: Mapping[str, Any]) -> list[Row]:
    """Version 1 held one series, and stored its setting once, under "workload"."""
    workload, rows = saved["workload"], saved["rows"]
    setting = workload | {
        "layers": "all",
        "size": f"{workload['width']}x{workload['height']}",
        "attention": "frame" if any(row["groups"] == row["frames"] > 1 for row in rows) else "group",
        "precision": workload.get("quantize") or workload["dtype"].removeprefix("torch."),
    }
    rate = next((row["flops_per_second"] for row in reversed(rows) if not row["out_of_memory"]), None)
    for row in rows:
        row["over_limit"] = "memory" if row["out_of_memory"] else None
        row["predicted_seconds"] = row["flops"] / rate if rate and row["out_of_memory"] else None
    return [setting | row for row in rows]
