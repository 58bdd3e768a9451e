"""Time and memory against the number of frames. Each series runs in a process of its own, from few frames to many."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from moonvit3d.benchmark.isolation import PeakMemory, isolated
from moonvit3d.benchmark.results import Row
from moonvit3d.benchmark.workload import Workload
from moonvit3d.inference.planning import TYPICAL_EFFICIENCY, matmul_rate

_REPEAT_SECONDS, _MAX_REPEATS = 3.0, 7
_ERROR_BAR_SECONDS, _ERROR_BAR_REPEATS = 20.0, 3


class Timing(NamedTuple):
    seconds: list[float]  # one per repeat
    peak_memory_bytes: int  # resident, after loading; on a GPU, what torch allocated there


def _needs_repeat(seconds: list[float]) -> bool:
    total, repeats = sum(seconds), len(seconds)
    return (total < _REPEAT_SECONDS and repeats < _MAX_REPEATS) or (
        total < _ERROR_BAR_SECONDS and repeats < _ERROR_BAR_REPEATS
    )


def time_repeatedly(work: Callable[[], object], device: torch.device) -> Timing:
    """`work` must end by reading its result back, so that the device has finished."""
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    seconds: list[float] = []
    with PeakMemory() as resident:
        while _needs_repeat(seconds):
            start = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - start)
    return Timing(seconds, torch.cuda.max_memory_allocated(device) if on_gpu else resident.bytes)


def expected_seconds(workload: Workload, flops: int, limit_seconds: float = float("inf")) -> float:
    """About how long `time_repeatedly` takes over this much work."""
    once, repeats = flops / (TYPICAL_EFFICIENCY * matmul_rate(*workload.placement)), 1
    while _needs_repeat([once] * repeats):
        repeats += 1
    return once * repeats if once <= limit_seconds else 0


def _measure(workload: Workload, frame_counts: Sequence[int], limit_seconds: float) -> Iterator[Timing]:
    """Ends before the first point that the previous one's rate puts past the limit."""
    run, (device, dtype) = workload.runner(), workload.placement
    rate = TYPICAL_EFFICIENCY * matmul_rate(device, dtype)
    run(workload.clip(1))
    for frames in frame_counts:
        flops, work = workload.plan(frames).flops, partial(run, workload.clip(frames))
        if flops / rate > limit_seconds:
            return
        if device.type != "cpu":  # a GPU compiles its kernels now
            work()
        timing = time_repeatedly(work, device)
        seconds = statistics.median(timing.seconds)
        rate = flops / seconds if seconds > 0.1 else max(rate, flops / seconds)  # a short run is mostly overhead
        yield timing


def _counts(workload: Workload, frames: int) -> Row:
    planned, whole = workload.plan(frames), replace(workload, layers=None).plan(frames)
    counts = {name: getattr(planned, name) for name in ("frames", "groups", "tokens", "flops")}
    return counts | {"model_flops": whole.flops}


def measure_series(
    workload: Workload, frame_counts: Sequence[int], limit_seconds: float, limit_bytes: float
) -> Iterator[Row]:
    """A row for each rising count. One that passes a limit says which, and has a time predicted from its FLOPs."""
    counted, rate, limit = map(partial(_counts, workload), frame_counts), None, "memory"
    with suppress(MemoryError):
        for timing in isolated(partial(_measure, workload, frame_counts, limit_seconds), limit_bytes):
            row, seconds = next(counted), statistics.median(timing.seconds)
            rate = row["flops"] / seconds
            yield {
                **workload.setting,
                **row,
                "over_limit": None,
                "seconds": seconds,
                "all_seconds": timing.seconds,
                "frames_per_second": row["frames"] / seconds,
                "flops_per_second": rate,
                "peak_memory_bytes": timing.peak_memory_bytes,
            }
        limit = "time"
    for row in counted:
        yield {**workload.setting, **row, "over_limit": limit, "predicted_seconds": rate and row["flops"] / rate}
