"""Gathers sampled frames into groups, one at a time."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor

from moonvit3d.config import Grid, MoonViT3DConfig
from moonvit3d.media.schedule import sample_frames
from moonvit3d.media.source import Pixels, Source, letterbox
from moonvit3d.preprocess.changes import Signature, frame_signature, has_moved, is_cut, is_unchanged, mark_grid
from moonvit3d.preprocess.input_plan import InputPlan
from moonvit3d.preprocess.patches import cut_patches, resize_frame, resize_strips
from moonvit3d.sampling import Sampling

_EARLY_MARGIN = 2  # the decoder leaves twice the size, so that the model's own filter does the last halving


@dataclass(frozen=True, eq=False)
class Group:
    patches: Tensor | None  # uint8 (t * h * w, 3, P, P); None if it shows the same as the last group with patches
    grid: Grid
    start_seconds: float
    end_seconds: float


class _SampledFrame(NamedTuple):
    number: int  # in the schedule
    pixels: Pixels
    signature: Signature | None  # where the groups depend on the pixels


_Members = list[_SampledFrame]  # the frames of one group


def read_groups(
    source: Source,
    input_plan: InputPlan,
    config: MoonViT3DConfig,
    sampling: Sampling,
    samples: Sequence[int] | None = None,
    pool: Executor | None = None,
    shrink_early: bool = False,
) -> Iterator[Group]:
    """`samples` limits the work to a part of the schedule. If it is a range, both ends move back to a group's start.

    With a `pool`, the frames of a group are resized in parallel. With `shrink_early`, the decoder does part of the
    resizing, which is faster and no longer gives Pillow's exact bytes.
    """
    schedule, geometry = input_plan.schedule, input_plan.geometry
    if source.is_image:
        resized = resize_strips(source.strips(geometry[:2] if shrink_early else None), geometry, config)
        yield Group(cut_patches([resized], geometry, config), (1, geometry.rows, geometry.columns), 0.0, 0.0)
        return
    if isinstance(samples, range) and samples.step == 1:
        samples = range(input_plan.group_start(samples.start), input_plan.group_start(samples.stop))
    resize = partial(resize_frame, geometry=geometry, config=config)
    frames = _read_frames(source, input_plan, sampling, samples, shrink_early)
    for members, unchanged in _mark_unchanged(_gather(frames, input_plan, sampling), sampling):
        patches = None
        if not unchanged:
            pixels = [member.pixels for member in members]
            patches = cut_patches(list(pool.map(resize, pixels) if pool else map(resize, pixels)), geometry, config)
        start, end = schedule.seconds(members[0].number), schedule.seconds(members[-1].number + 1)
        yield Group(patches, (len(members), geometry.rows, geometry.columns), start, end)


def group_starts(source: Source, input_plan: InputPlan, sampling: Sampling) -> Iterator[float]:
    """The start, in seconds, of each group of a video that would be encoded. Frames are decoded, but not resized."""
    frames = _read_frames(source, input_plan, sampling, samples=None, shrink_early=False)
    for members, unchanged in _mark_unchanged(_gather(frames, input_plan, sampling), sampling):
        if not unchanged:
            yield input_plan.schedule.seconds(members[0].number)


def _read_frames(
    source: Source, input_plan: InputPlan, sampling: Sampling, samples: Sequence[int] | None, shrink_early: bool
) -> Iterator[_SampledFrame]:
    schedule, model_size, size = input_plan.schedule, input_plan.geometry[:2], (source.width, source.height)
    width, height = (_EARLY_MARGIN * max(pair) for pair in zip(model_size, mark_grid(*size), strict=True))
    last = None
    for number, decoded in sample_frames(source, schedule, samples, (width, height) if shrink_early else None):
        if decoded is not last:
            last, pixels = decoded, letterbox(decoded, *size)
            signature = frame_signature(pixels, model_size, size) if sampling.content_aware else None
        yield _SampledFrame(number, pixels, signature)


def _gather(frames: Iterable[_SampledFrame], input_plan: InputPlan, sampling: Sampling) -> Iterator[_Members]:
    """A full group leaves without waiting for the next frame. A short tail stays short."""
    held, members = set(input_plan.schedule.held), _Members()
    for frame in frames:
        if members and (held & {frame.number, members[-1].number} or _splits_off(members, frame, sampling)):
            yield members
            members = []
        members.append(frame)
        if len(members) == input_plan.frames_per_group:
            yield members
            members = []
    if members:
        yield members


def _splits_off(members: _Members, frame: _SampledFrame, sampling: Sampling) -> bool:
    first, last, new = members[0].signature, members[-1].signature, frame.signature
    if first is None or last is None or new is None:
        return False
    moved = sampling.split_at_motion and has_moved(first.marks, new.marks)  # against the first, to catch slow drift
    return moved or (sampling.split_at_cuts and is_cut(last.marks, new.marks))


def _mark_unchanged(groups: Iterable[_Members], sampling: Sampling) -> Iterator[tuple[_Members, bool]]:
    """Each group, and whether it can be skipped."""
    last_encoded: list[Signature] = []  # not the last seen, or a slow drift would never be noticed
    for members in groups:
        signatures = [member.signature for member in members if member.signature is not None]
        unchanged = sampling.skip_unchanged and bool(last_encoded) and is_unchanged(signatures, last_encoded)
        if not unchanged:
            last_encoded = signatures
        yield members, unchanged
