"""Gathers sampled frames into groups, one at a time."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor

from moonvit3d.config import Grid, MoonViT3DConfig
from moonvit3d.media import Pixels, Source, sample_frames
from moonvit3d.preprocess.changes import Cells, cell_means, has_moved, is_cut, is_unchanged
from moonvit3d.preprocess.input_plan import InputPlan
from moonvit3d.preprocess.patches import cut_patches, resize_frame, resize_strips
from moonvit3d.sampling import Sampling

CutTest = Callable[[Cells, Cells], bool]


@dataclass(frozen=True, eq=False)
class Group:
    patches: Tensor | None  # uint8 (t * h * w, 3, P, P); None if it shows the same as the last group with patches
    grid: Grid
    start_seconds: float
    end_seconds: float


class Sample(NamedTuple):
    number: int
    pixels: Pixels
    cells: Cells | None


def read_groups(
    source: Source,
    input_plan: InputPlan,
    config: MoonViT3DConfig,
    sampling: Sampling,
    samples: range | None = None,
    pool: Executor | None = None,
) -> Iterator[Group]:
    """`samples` limits the work to a part of the schedule, which must begin where a group does.

    With a `pool`, the frames of a group are resized in parallel.
    """
    schedule, geometry = input_plan.schedule, input_plan.geometry
    if source.is_image:
        resized = resize_strips(source.strips(), geometry, config)
        yield Group(cut_patches([resized], geometry, config), (1, geometry.rows, geometry.columns), 0.0, 0.0)
        return
    resize = partial(resize_frame, geometry=geometry, config=config)
    frames = sample_frames(source, schedule, schedule.indices() if samples is None else samples)
    measured = (Sample(k, pixels, cell_means(pixels) if sampling.content_aware else None) for k, pixels in frames)
    for members, unchanged in select_groups(measured, input_plan.frames_per_group, sampling):
        patches = None
        if not unchanged:
            pixels = [member.pixels for member in members]
            patches = cut_patches(list(pool.map(resize, pixels) if pool else map(resize, pixels)), geometry, config)
        start, end = schedule.seconds(members[0].number), schedule.seconds(members[-1].number + 1)
        yield Group(patches, (len(members), geometry.rows, geometry.columns), start, end)


def group_starts(source: Source, input_plan: InputPlan, sampling: Sampling) -> Iterator[float]:
    """The start, in seconds, of each group of a video that would be encoded. Frames are decoded, but not resized."""
    schedule = input_plan.schedule
    measured = (
        Sample(k, pixels, cell_means(pixels)) for k, pixels in sample_frames(source, schedule, schedule.indices())
    )
    for members, unchanged in select_groups(measured, input_plan.frames_per_group, sampling):
        if not unchanged:
            yield schedule.seconds(members[0].number)


def select_groups(
    samples: Iterable[Sample], size: int, sampling: Sampling, cut_between: CutTest = is_cut
) -> Iterator[tuple[list[Sample], bool]]:
    """Each group, and whether it can be skipped."""

    def starts_group(members: list[Sample], sample: Sample) -> bool:
        first, last = members[0].cells, members[-1].cells
        if first is None or last is None or sample.cells is None:
            return False
        moved = sampling.split_at_motion and has_moved(first, sample.cells)  # since the first, or drift would add up
        return moved or (sampling.split_at_cuts and cut_between(last, sample.cells))

    last_encoded: list[Cells] = []  # not the last seen, or a slow drift would never be noticed
    for members in _gather(samples, size, starts_group):
        cells = [member.cells for member in members if member.cells is not None]
        unchanged = sampling.skip_unchanged and bool(last_encoded) and is_unchanged(cells, last_encoded)
        if not unchanged:
            last_encoded = cells
        yield members, unchanged


def _gather(
    samples: Iterable[Sample], size: int, starts_group: Callable[[list[Sample], Sample], bool]
) -> Iterator[list[Sample]]:
    """A full group leaves without waiting for the next frame. A short tail stays short."""
    members: list[Sample] = []
    for sample in samples:
        if members and starts_group(members, sample):
            yield members
            members = []
        members.append(sample)
        if len(members) == size:
            yield members
            members = []
    if members:
        yield members
