"""Everything about an input that can be settled before its frames are decoded."""

import math
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

from moonvit3d.config import Grid, MoonViT3DConfig
from moonvit3d.errors import MediaError
from moonvit3d.media import Schedule, Source
from moonvit3d.media.schedule import by_clock, make_schedule, require_length
from moonvit3d.preprocess import cost
from moonvit3d.preprocess.sizes import Geometry, fit_budget, fit_frame
from moonvit3d.sampling import Sampling

MAX_GROUP_PATCHES = 2**17  # twice K3's largest group
_BISECTIONS = 16


@dataclass(frozen=True)
class InputPlan:
    schedule: Schedule
    geometry: Geometry
    max_patches: int
    frames_per_group: int

    def grids(self) -> Counter[Grid]:
        """How many groups of each shape there are, when none is skipped or split."""
        size = self.geometry.rows, self.geometry.columns
        lengths = _group_lengths(self.schedule, self.frames_per_group)
        return Counter({(frames, *size): count for frames, count in lengths.items()})

    def first_samples(self) -> list[int]:
        """The first sample of each of those groups."""
        return [first for stretch in pairwise(self._edges) for first in range(*stretch, self.frames_per_group)]

    def group_start(self, sample: int) -> int:
        """The first sample of the group that holds this one. The end of the schedule maps to itself."""
        edge = self._edges[bisect_right(self._edges, sample) - 1]
        return sample - (sample - edge) % self.frames_per_group

    @cached_property
    def _edges(self) -> list[int]:
        return _stretch_edges(self.schedule)

    def flops(self, config: MoonViT3DConfig, frames_apart: bool = False) -> int:
        return sum(count * cost.group_flops(config, grid, frames_apart) for grid, count in self.grids().items())


def _stretch_edges(schedule: Schedule) -> list[int]:
    """The samples at which a group must start. A held frame is a group of its own, so the others keep their times."""
    return sorted({0, *schedule.held, *(sample + 1 for sample in schedule.held), schedule.samples or 0})


def _group_lengths(schedule: Schedule, per_group: int) -> Counter[int]:
    """How many groups have each number of frames."""
    lengths = Counter[int]()
    for first, stop in pairwise(_stretch_edges(schedule)):
        whole, tail = divmod(stop - first, per_group)
        lengths += Counter({per_group: whole, tail: int(tail > 0)})
    return lengths


def _slowed(source: Source, schedule: Schedule, groups: int, per_group: int) -> Schedule:
    """The same range by the clock, at a rate that gives at most so many groups."""
    span, fastest = schedule.span, schedule.fps
    assert span and fastest
    if not schedule.held:
        return replace(schedule, samples=groups * per_group, fps=groups * per_group / span)
    fitting = 1 / span  # one sample
    for _ in range(_BISECTIONS):
        middle = math.sqrt(fitting * fastest)
        fits = _group_lengths(by_clock(source, schedule.start, span, middle), per_group).total() <= groups
        fitting, fastest = (middle, fastest) if fits else (fitting, middle)
    return by_clock(source, schedule.start, span, fitting)


def _patch_limit(source: Source, config: MoonViT3DConfig, schedule: Schedule) -> int:
    """Moonshot's rule: the frames share the video's limit, and none gets more than a frame's own."""
    if source.is_image:
        return config.max_image_patches
    if config.max_video_patches is None or schedule.samples is None:
        return config.max_frame_patches
    return max(1, min(round(config.max_video_patches / schedule.samples), config.max_frame_patches))


def plan_input(source: Source, config: MoonViT3DConfig, sampling: Sampling) -> InputPlan:
    per_group = sampling.frames_per_group or config.frames_per_group
    if per_group > 1 and config.frames_per_group == 1:
        raise ValueError(
            f"frames_per_group is {per_group}, but this model was trained on single frames. Leave it unset."
        )

    schedule = make_schedule(source, sampling, config.fps)
    is_too_long = source.duration is not None and (schedule.samples or 0) > (config.max_video_frames or math.inf)
    if is_too_long and not sampling.num_frames:
        sampling = replace(sampling, fps=None, num_frames=config.max_video_frames)
        schedule = make_schedule(source, sampling, config.fps)
    max_patches = sampling.max_patches or _patch_limit(source, config, schedule)

    if sampling.max_tokens is not None:
        require_length(source, "max_tokens")
        groups = _group_lengths(schedule, per_group).total()
        choice = fit_budget(config, source, groups, max_patches, sampling.max_tokens)
        max_patches = choice.max_patches
        if choice.groups < groups:
            if sampling.num_frames or sampling.keyframes_only:
                fewer = replace(sampling, fps=None, num_frames=choice.groups * per_group)
                schedule = make_schedule(source, fewer, config.fps)
            else:
                schedule = _slowed(source, schedule, choice.groups, per_group)

    geometry = fit_frame(config, source.width, source.height, max_patches)
    patches = max(_group_lengths(schedule, per_group), default=per_group) * geometry.rows * geometry.columns
    if patches > MAX_GROUP_PATCHES:
        raise MediaError(
            f"{source.name}: a group would have {patches:,} patches, over the limit of {MAX_GROUP_PATCHES:,}. "
            "Lower max_patches."
        )
    return InputPlan(schedule, geometry, max_patches, per_group)


@dataclass(frozen=True)
class MediaPlaceholder:
    """What a prompt needs to know of one image or video."""

    start_seconds: list[float]  # of each group
    end_seconds: float  # of the last group; 0 for an image
    tokens_per_group: list[int]

    @classmethod
    def of(cls, groups: Any, which: slice = slice(None)) -> Self:
        """Of an `Embedding`, or of those groups of a `Packed` that belong to one input."""
        starts, ends = groups.start_seconds[which].tolist(), groups.end_seconds[which].tolist()
        return cls(starts, ends[-1], groups.tokens_per_group[which].tolist())

    @classmethod
    def planned(cls, input_plan: InputPlan, config: MoonViT3DConfig, *, one_frame_per_group: bool = False) -> Self:
        """Before decoding. `one_frame_per_group` assumes the most groups that splitting can give."""
        schedule, samples = input_plan.schedule, input_plan.schedule.samples or 0
        firsts = range(samples) if one_frame_per_group else input_plan.first_samples()
        starts = [schedule.seconds(sample) for sample in firsts]
        tokens = config.count_tokens(input_plan.geometry.rows, input_plan.geometry.columns)
        return cls(starts, schedule.seconds(samples), [tokens] * len(starts))

    @property
    def is_image(self) -> bool:
        return self.end_seconds == 0
