"""Time and memory against the number of frames. Each series runs in a process of its own, from few frames to many."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch

from moonvit3d._utils.console import progress_bar
from moonvit3d.benchmark import results
from moonvit3d.benchmark.isolation import PeakMemory, isolated
from moonvit3d.benchmark.results import Row
from moonvit3d.benchmark.workload import Workload
from moonvit3d.inference.planning import TYPICAL_EFFICIENCY, matmul_rate

_REPEAT_SECONDS, _MAX_REPEATS = 3.0, 7
_ERROR_BAR_SECONDS, _ERROR_BAR_REPEATS = 20.0, 3


def _needs_repeat(seconds: list[float]) -> bool:
    total, repeats = sum(seconds), len(seconds)
    return (total < _REPEAT_SECONDS and repeats < _MAX_REPEATS) or (
        total < _ERROR_BAR_SECONDS and repeats < _ERROR_BAR_REPEATS
    )


def time_repeatedly(work: Callable[[], object], device: torch.device) -> Row:
    """The median time and the peak memory. `work` must read its result back, so that the device has finished."""
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    seconds: list[float] = []
    with PeakMemory() as resident:
        while _needs_repeat(seconds):
            start = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated(device) if on_gpu else resident.bytes
    return {"seconds": statistics.median(seconds), "all_seconds": seconds, "peak_memory_bytes": peak}


def expected_seconds(workload: Workload, flops: int, limit_seconds: float = float("inf")) -> float:
    """About how long `time_repeatedly` takes over this much work."""
    once, repeats = flops / (TYPICAL_EFFICIENCY * matmul_rate(*workload.placement, workload.quantize)), 1
    while _needs_repeat([once] * repeats):
        repeats += 1
    return once * repeats if once <= limit_seconds else 0


def _counts(workload: Workload, frames: int) -> Row:
    planned, whole = workload.plan(frames), replace(workload, layers=None).plan(frames)
    counts = {name: getattr(planned, name) for name in ("frames", "groups", "tokens", "flops")}
    return workload.setting | counts | {"model_flops": whole.flops}


def _measure(workload: Workload, rows: Sequence[Row], limit_seconds: float) -> Iterator[Row]:
    """Adds the measurements to each row. It stops at the first that the speed so far puts past the limit."""
    run, (device, dtype) = workload.runner(), workload.placement
    rate = TYPICAL_EFFICIENCY * matmul_rate(device, dtype, workload.quantize)
    run(workload.clip(1))
    for row in rows:
        if row["flops"] / rate > limit_seconds:
            return
        work = partial(run, workload.clip(row["frames"]))
        if device.type != "cpu":  # a GPU compiles its kernels now
            work()
        row |= time_repeatedly(work, device) | {"over_limit": None}
        row |= {f"{name}_per_second": row[name] / row["seconds"] for name in ("frames", "flops")}
        if row["seconds"] > 0.1 or row["flops_per_second"] > rate:  # a shorter run is mostly overhead
            rate = row["flops_per_second"]
        yield row


def measure_series(
    workload: Workload, frame_counts: Sequence[int], limit_seconds: float, limit_bytes: float
) -> Iterator[Row]:
    """A row for each count, in increasing order. One that passes a limit has a time predicted from its FLOPs."""
    rows, rate, limit = [_counts(workload, frames) for frames in frame_counts], None, "memory"
    with suppress(MemoryError):
        for row in isolated(partial(_measure, workload, rows, limit_seconds), limit_bytes):
            rows, rate = rows[1:], row["flops_per_second"]
            yield row
        limit = "time"
    for row in rows:
        yield row | {"over_limit": limit, "predicted_seconds": rate and row["flops"] / rate}


def measure_scaling(
    workloads: Sequence[Workload], counts: Sequence[int], limit_seconds: float, limit_bytes: float, output: Path
) -> None:
    """Prints each row, and saves all rows so far, so that a run that is cut short can still be drawn."""
    expected = [[expected_seconds(each, each.plan(n).flops, limit_seconds) for n in counts] for each in workloads]
    machine, total, rows = results.hardware(workloads[0].placement[0]), sum(map(sum, expected)), []
    print(f"Expect about {timedelta(seconds=round(total))} on {results.hardware_name(machine)}, plus loading.")
    with progress_bar("Measuring", total, show=True) as advance:
        for workload, steps in zip(workloads, expected, strict=True):
            print(f"\n{results.describe_setting(workload.setting)}\n{results.TABLE_HEADER}", flush=True)
            for row, step in zip(measure_series(workload, counts, limit_seconds, limit_bytes), steps, strict=True):
                rows.append(row)
                results.write_json(output, {"hardware": machine, "rows": rows})
                print(results.table_row(row), flush=True)
                advance(step)
