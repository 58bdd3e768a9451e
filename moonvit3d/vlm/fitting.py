"""Chooses the sampling of each input of a prompt, so that the prompt fits the language model's context."""

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from moonvit3d.inference.embedding import Embedding
from moonvit3d.media import Source, can_reopen, open_media
from moonvit3d.model import MoonViT3D
from moonvit3d.preprocess import InputPlan, group_starts, plan_input
from moonvit3d.sampling import Sampling, resolve_sampling
from moonvit3d.vlm.conversations import Attachment
from moonvit3d.vlm.prompt_formats import MediaPlaceholder

# SmolVLM was trained at 1024, where a frame is more than twice the work.
CPU_FRAME_PATCHES = 448

PromptLength = Callable[[Mapping[Attachment, MediaPlaceholder]], int]


@dataclass(frozen=True)
class Fit:
    """A prompt's planned size.

    Attributes:
        samplings: The sampling of each input, but for those that are encoded already or cannot be planned.
        placeholders: The planned placeholder of each input.
        prompt_tokens: The length of the longest prompt.
        encoder_flops: The work of encoding the inputs.
    """

    samplings: dict[Attachment, Sampling]
    placeholders: dict[Attachment, MediaPlaceholder]
    prompt_tokens: int
    encoder_flops: int

    @property
    def is_upper_bound(self) -> bool:
        """Whether the pixels may make the prompt shorter, or the work less."""
        return any(each.content_aware or each.reuse_patches for each in self.samplings.values())


def with_cpu_patch_limit(model: MoonViT3D, sampling: Sampling, *, is_image: bool) -> Sampling:
    """Apply the lower default resolution that video has on a CPU with an inflated tower, unless it was trained here.

    Args:
        model: The encoder's model.
        sampling: What the caller asked for.
        is_image: Images keep their resolution.

    Returns:
        The sampling to use.
    """
    config = model.config
    slow = model.device.type == "cpu" and config.resize == "stretch" and config.max_frame_patches > CPU_FRAME_PATCHES
    if slow and not is_image and sampling.max_patches is None and config.trained_on_groups is None:
        return replace(sampling, max_patches=CPU_FRAME_PATCHES)
    return sampling


def fit_to_context(
    model: MoonViT3D,
    inputs: list[Attachment],
    sampling: Sampling,
    prompt_length: PromptLength,
    limit: int | None,
    *,
    knows_only_frames: bool = False,
    decoder: str = "pyav",
) -> Fit:
    """Choose the most detailed sampling with which the prompt fits.

    Moving frames stay apart if the VLM needs that and there is room. Otherwise frames are pooled, and if that is
    too long as well, one token budget for all inputs is lowered, with a warning. The longest shrink first.
    Each try is measured by tokenizing, since every group brings a timestamp as well as its visual tokens.

    Args:
        model: The encoder's model.
        inputs: The prompt's media.
        sampling: What the caller asked for.
        prompt_length: Gives the prompt's length with these placeholders.
        limit: The most tokens that the prompt may have, or None.
        knows_only_frames: Whether the VLM never learned from groups. An explicit `frames_per_group` overrides it.
        decoder: The one that will decode the inputs.

    Returns:
        The first plan that fits.

    Raises:
        ValueError: No budget is small enough.
        MediaError: An input cannot be opened.
    """
    sampling = resolve_sampling(sampling, model)
    unknown = MediaPlaceholder([0.0], 0.0, [0])  # a stream that can be read only once is checked after it is encoded
    fixed = {each: MediaPlaceholder.of(each.media) if isinstance(each.media, Embedding) else unknown for each in inputs}
    with ExitStack() as stack:
        sources = {
            each: stack.enter_context(open_media(each.media, decoder))
            for each in inputs
            if not isinstance(each.media, Embedding) and can_reopen(each.media)
        }
        prompt = _Prompt(model, sources, fixed, prompt_length, math.inf if limit is None else limit)
        if knows_only_frames and sampling.frames_per_group is None:
            split = replace(sampling, max_tokens=None, split_at_motion=True)  # it misreads a group with motion
            return prompt.split_videos(sampling, split) or prompt.within_budget(sampling)
        return prompt.within_budget(sampling)


class _Planned(NamedTuple):
    sampling: Sampling
    input_plan: InputPlan
    placeholder: MediaPlaceholder

    @property
    def tokens(self) -> int:
        return sum(self.placeholder.tokens_per_group)


@dataclass(frozen=True)
class _Prompt:
    """The open inputs of one prompt, and the ways to fit them into `limit` tokens."""

    model: MoonViT3D
    sources: dict[Attachment, Source]
    fixed: dict[Attachment, MediaPlaceholder]  # of every input; empty for those in `sources`
    length: PromptLength
    limit: float

    def split_videos(self, sampling: Sampling, split: Sampling) -> Fit | None:
        """Give `split` to each video that has room for it, the shortest first. None if no video has."""
        planned = {each: self._plan(each, sampling) for each in self.sources}
        # A video of unknown length plans no tokens, so nothing says that it has room.
        videos = [each for each, source in self.sources.items() if not source.is_image and planned[each].tokens]
        bounds = {each: self._plan(each, split) for each in videos}
        room = max(0, min(self.limit, sampling.max_tokens or math.inf))  # for one video's visual tokens
        fit = self._fit(planned | bounds)
        if fit.prompt_tokens <= self.limit and all(bound.tokens <= room for bound in bounds.values()):
            return fit  # even if every frame moves, so nothing need be decoded

        best = None
        for video in sorted(bounds, key=lambda each: bounds[each].tokens):
            counted = self._count_groups(video, bounds[video], int(room))
            if counted and (fit := self._fit(planned | {video: counted})).prompt_tokens <= self.limit:
                planned[video], best = counted, fit
        return best

    def within_budget(self, sampling: Sampling) -> Fit:
        """Lower `max_tokens` until the prompt fits, if it does not as it is."""
        fit = first = self._fit({each: self._plan(each, sampling) for each in self.sources})
        if not self.sources or fit.prompt_tokens <= self.limit:
            return fit

        limit, text_tokens = int(self.limit), self.length(self.fixed)
        while fit.prompt_tokens > limit:
            largest = max(sum(fit.placeholders[each].tokens_per_group) for each in self.sources)
            budget = min(largest - 1, largest * (limit - text_tokens) // max(1, fit.prompt_tokens - text_tokens))
            try:
                tried = replace(sampling, max_tokens=budget, split_at_cuts=False, split_at_motion=False)
                fit = self._fit({each: self._plan(each, tried) for each in self.sources})
            except ValueError as error:
                raise ValueError(
                    f"The language model has room for {limit:,} tokens of prompt, and {text_tokens:,} are taken "
                    "before the media. Shorten the text, or lower max_new_tokens or max_patches."
                ) from error

        shrunk = [each.name for key, each in self.sources.items() if fit.placeholders[key] != first.placeholders[key]]
        dropped = "".join(f" and without {name}" for name in sampling.to_dict() if name.startswith("split_at"))
        warnings.warn(
            f"{', '.join(shrunk)}: the prompt would be {first.prompt_tokens:,} tokens and the language model has room "
            f"for {limit:,}, so it is sampled with max_tokens={budget}{dropped}.",
            stacklevel=7,
        )
        return fit

    def _count_groups(self, video: Attachment, bound: _Planned, room: int) -> _Planned | None:
        """Decode the video to find its true groups. None as soon as they need more than `room` tokens."""
        group_tokens = bound.placeholder.tokens_per_group[0]
        most = room // group_tokens
        if bound.input_plan.grids().total() > most and not bound.sampling.skip_unchanged:
            return None
        starts = list(islice(group_starts(self.sources[video], bound.input_plan, bound.sampling), most + 1))
        counted = replace(bound.placeholder, start_seconds=starts, tokens_per_group=[group_tokens] * len(starts))
        return bound._replace(placeholder=counted) if len(starts) <= most else None

    def _plan(self, each: Attachment, sampling: Sampling) -> _Planned:
        source, config = self.sources[each], self.model.config
        sampling = with_cpu_patch_limit(self.model, sampling, is_image=source.is_image)
        input_plan = plan_input(source, config, sampling)
        placeholder = MediaPlaceholder.planned(input_plan, config, one_frame_per_group=sampling.splits_groups)
        return _Planned(sampling, input_plan, placeholder)

    def _fit(self, planned: Mapping[Attachment, _Planned]) -> Fit:
        placeholders = self.fixed | {each: plan.placeholder for each, plan in planned.items()}
        flops = sum(
            plan.input_plan.flops(self.model.config, plan.sampling.method.frames_apart) for plan in planned.values()
        )
        samplings = {each: plan.sampling for each, plan in planned.items()}
        return Fit(samplings, placeholders, self.length(placeholders), flops)
