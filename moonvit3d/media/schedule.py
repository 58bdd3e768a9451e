"""Chooses the times at which an input is sampled. `plan` and the encoder share this, which is why they agree."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, groupby, tee

import numpy as np

from moonvit3d.errors import MediaError
from moonvit3d.media.source import EXACT_TOLERANCE, MAX_SAMPLES, Pixels, Shortcuts, Source
from moonvit3d.sampling import Sampling

_MAX_TICKS = 2**53  # floats count exactly up to here


@dataclass(frozen=True)
class Schedule:
    """Sample k stands for the time from `seconds(k)` to `seconds(k + 1)`.

    With `fps`, samples lie on ticks that are `1 / fps` apart. If several ticks show one held frame, only the first is
    a sample, and it lasts until the frame is replaced. Without `fps`, samples lie at `edges`.
    """

    samples: int | None  # None for an iterable of unknown length
    span: float | None  # the length of the sampled range, in seconds
    tolerance: float
    fps: float | None = None
    start: float = 0.0
    edges: tuple[float, ...] = ()  # the times of the chosen frames, and then the end of the range
    keyframes_only: bool = False
    held: tuple[int, ...] = ()  # the samples that show a held frame
    skipped: tuple[int, ...] = (0,)  # entry k is how many ticks the first k held frames leave out together

    def seconds(self, sample: int) -> float:
        if self.fps is None:
            return self.edges[sample]
        return self.start + (sample + self.skipped[bisect_left(self.held, sample)]) / self.fps


def sample_frames(
    source: Source, schedule: Schedule, samples: Iterable[int] | None = None, least_size: tuple[int, int] | None = None
) -> Iterator[tuple[int, Pixels]]:
    """Each of these samples, by default all, with its frame. A frame may still have transparency."""
    if samples is None:
        samples = count() if schedule.samples is None else range(schedule.samples)
    numbers, to_look_up = tee(samples)
    times, pixels = (schedule.seconds(sample) + schedule.tolerance for sample in to_look_up), None
    for pixels in source.frames_at(times, Shortcuts(least_size, schedule.keyframes_only)):
        yield next(numbers), pixels
    if pixels is None:
        raise MediaError(f"{source.name}: ended before start_seconds ({schedule.start:g}). Start earlier.")


def make_schedule(source: Source, sampling: Sampling, default_fps: float) -> Schedule:
    if source.is_image:
        return Schedule(samples=1, span=0.0, tolerance=0.0, edges=(0.0, 0.0))
    source.assume_fps(default_fps)
    start, duration = sampling.start_seconds or 0.0, source.duration
    if duration is not None and start > 0 and start >= duration - source.tolerance:
        raise MediaError(f"{source.name}: start_seconds is {start:g}, but it ends at {duration:.3f} s. Start earlier.")
    fps = sampling.fps or source.own_fps or default_fps
    if sampling.num_frames is not None or sampling.keyframes_only:
        require_length(source, "num_frames" if sampling.num_frames else "keyframes_only")
        return _by_index(source, sampling, fps)

    end = min(math.inf if duration is None else duration, sampling.end_seconds or math.inf)
    if end == math.inf:
        return Schedule(samples=None, span=None, tolerance=source.tolerance, fps=fps, start=start)
    schedule = by_clock(source, start, end - start, fps) if (end - start) * fps < _MAX_TICKS else None
    if schedule is None or (schedule.samples or 0) > MAX_SAMPLES:
        raise MediaError(
            f"{source.name}: {end - start:,.0f} s at {fps:g} fps is over the limit of {MAX_SAMPLES:,} sampled frames. "
            "Lower fps, or set end_seconds. If it is not really that long, its timestamps are damaged: re-encode it."
        )
    return schedule


def by_clock(source: Source, start: float, span: float, fps: float) -> Schedule:
    ticks = range(max(1, math.ceil((span - source.tolerance) * fps)))

    def first_tick_to_show(seconds: float) -> int:
        """It uses the same arithmetic as `sample_frames`, so that both break a tie the same way."""
        return bisect_left(ticks, seconds, key=lambda tick: start + tick / fps + source.tolerance)

    held, skipped = [], [0]
    for first, stop in (map(first_tick_to_show, hold) for hold in source.holds):
        if stop - first > 1:
            held.append(first - skipped[-1])
            skipped.append(skipped[-1] + stop - first - 1)
    samples = len(ticks) - skipped[-1]
    return Schedule(samples, span, source.tolerance, fps, start, held=tuple(held), skipped=tuple(skipped))


def require_length(source: Source, purpose: str) -> None:
    if source.duration is None:
        raise MediaError(f"{source.name}: {purpose} needs its length, and an iterable has none. Pass a list or array.")


def _by_index(source: Source, sampling: Sampling, fps: float) -> Schedule:
    """Evenly from the first frame of the range to its last, rounding halves to even as Moonshot does."""
    assert source.duration is not None
    start, end = sampling.start_seconds or 0.0, min(sampling.end_seconds or math.inf, source.duration)
    times, wanted = source.frame_times(sampling.keyframes_only), sampling.num_frames
    if wanted is None:  # in some codecs every frame is a key frame, so keep the first of each sampling interval
        times = [next(same) for _, same in groupby(times, lambda seconds: int((seconds + source.tolerance) * fps))]
        wanted = len(times)
    first = max(0, bisect_right(times, start + source.tolerance) - 1)
    last = max(first, bisect_left(times, end - source.tolerance) - 1)
    samples = min(wanted, last - first + 1)
    if samples > MAX_SAMPLES:
        raise MediaError(f"{source.name}: {samples:,} frames is over the limit of {MAX_SAMPLES:,}. Lower num_frames.")
    chosen = first + np.linspace(0, last - first, samples).round().astype(int)
    edges = (*(float(times[index]) for index in chosen), end)
    return Schedule(samples, end - start, EXACT_TOLERANCE, edges=edges, keyframes_only=sampling.keyframes_only)


def clock(seconds: float) -> str:
    """HH:MM:SS.mmm"""
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02d}:{minutes % 60:02d}:{milliseconds / 1000:06.3f}"
