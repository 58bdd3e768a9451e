"""Decides what the language model is shown of each input, so that the prompt fits its context."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

from moonvit3d.config import MoonViT3DConfig
from moonvit3d.inference.embedding import Embedding
from moonvit3d.media import Source, can_reopen, open_media
from moonvit3d.preprocess import InputPlan, MediaPlaceholder, group_starts, plan_input
from moonvit3d.sampling import Sampling, resolve_sampling, sampling_or_default, shows_single_frames
from moonvit3d.vlm.conversations import Attachment, attachments
from moonvit3d.vlm.prompts import Message, substitute
from moonvit3d.vlm.selection import MOST_FRAMES, FrameChooser, Span, named_times

USUAL_ANSWER_TOKENS = 128
_REMEMBERED_VIDEOS = 64
_UNKNOWN = MediaPlaceholder([0.0], 0.0, [0])


class View(NamedTuple):
    """How one input is shown."""

    sampling: Sampling
    placeholder: MediaPlaceholder
    input_plan: InputPlan | None = None  # None for what is encoded already, or can be read only once
    samples: tuple[int, ...] | None = None  # the frames that were chosen, if any were

    @property
    def tokens(self) -> int:
        return sum(self.placeholder.tokens_per_group)

    def of_frames(self, samples: Sequence[int]) -> "View":
        """Only these frames of a view that has one group for each frame."""
        whole = self.placeholder
        starts, tokens = [whole.start_seconds[sample] for sample in samples], whole.tokens_per_group[: len(samples)]
        sampling = replace(self.sampling, frames_per_group=1, split_at_motion=False, skip_unchanged=False)
        return View(sampling, MediaPlaceholder(starts, whole.end_seconds, tokens), self.input_plan, tuple(samples))


Views = dict[Attachment, View]
Placeholders = dict[Attachment, MediaPlaceholder]


@dataclass(frozen=True)
class Planner:
    """What `Fit` needs to know of one VLM."""

    config: MoonViT3DConfig
    sampling: Sampling  # the VLM's own, over which a caller's is laid
    context_length: int | None
    count_tokens: Callable[[Sequence[Message]], int]  # each try is measured, since every group brings a timestamp
    chooser: FrameChooser
    decoder: str = "pyav"
    known_groups: dict[object, list[float]] = field(default_factory=dict)  # their starts, kept for follow-ups

    def usual_room(self, messages: Sequence[Message]) -> int:
        """The tokens to leave for an answer whose length is not known."""
        return 0 if messages[-1].role == "assistant" else min(USUAL_ANSWER_TOKENS, (self.context_length or 0) // 4)

    def fit(
        self, conversations: list[list[Message]], sampling: Sampling | None, answer_tokens: int, progress: bool = False
    ) -> "Fit":
        """The most detailed views that leave `answer_tokens` of the context.

        A VLM with `single_frames` is shown every frame that differs, or else the frames that the question is about.
        Any other VLM, and any that is given a budget, gets pooled groups, and a lower budget if those are too long. All
        the conversations have the same media, and the first one's questions choose the frames.
        """
        asked, inputs = sampling_or_default(sampling), attachments(conversations[0])
        if inputs and all(isinstance(m.media, Embedding) and not m.media.was_sampled_with(asked) for m in inputs):
            warnings.warn(f"{asked} has no effect on an Embedding. Pass the video or image itself.", stacklevel=4)
        asked = asked.over(self.sampling)
        resolved, fit = resolve_sampling(asked, self.config), Fit(self, conversations, answer_tokens)
        with ExitStack() as stack:
            for each in inputs:
                is_encoded = isinstance(each.media, Embedding)
                placeholder = MediaPlaceholder.of(each.media) if is_encoded else _UNKNOWN
                fit.views[each] = View(each.sampling.over(resolved), placeholder)
                if not is_encoded and can_reopen(each.media):  # the others cannot be planned
                    fit.sources[each] = stack.enter_context(open_media(each.media, self.decoder))
            pooled = replace(resolved, split_at_motion=asked.split_at_motion)
            views = fit.frame_by_frame(pooled, progress) if shows_single_frames(asked, self.config) else None
            fit.views |= views or fit.within_budget(pooled)
        return fit

    def length(self, conversations: list[list[Message]], placeholders: Placeholders) -> int:
        return max(self.count_tokens(substitute(messages, placeholders)) for messages in conversations)

    def check_length(self, conversations: list[list[Message]], placeholders: Placeholders, answer_tokens: int) -> None:
        """For the media as they turned out, since an `Embedding` or a pipe cannot be made to fit."""
        limit = math.inf if self.context_length is None else self.context_length - answer_tokens
        if (length := self.length(conversations, placeholders)) > limit:
            raise ValueError(
                f"The prompt is {length:,} tokens, and the language model has room for {limit:,} beside its answer. "
                "Shorten the text, pass the media as files, or encode them with Sampling(max_tokens=...)."
            )


class Fit:
    """The media of one prompt, and the ways to fit them into the context. `views` holds the result."""

    def __init__(self, planner: Planner, conversations: list[list[Message]], answer_tokens: int) -> None:
        self.planner, self.conversations, self.answer_tokens = planner, conversations, answer_tokens
        self._limit = math.inf if planner.context_length is None else planner.context_length - answer_tokens
        self.views: Views = {}
        self.sources: dict[Attachment, Source] = {}  # of the inputs that can be planned
        self.notes: list[str] = []  # of what was coarsened

    @property
    def looked_at(self) -> dict[int, list[float]]:
        """The times of the chosen frames, by the place of their video among the inputs."""
        return {place: view.placeholder.start_seconds for place, view in enumerate(self.views.values()) if view.samples}

    def frame_by_frame(self, sampling: Sampling, progress: bool) -> Views | None:
        """Pools only near-identical frames, in the shortest videos first. None if moving frames have to be pooled."""
        views, split = self._plan(sampling), replace(sampling, max_tokens=None, split_at_motion=True)
        # Each video as if every frame moved. One of unknown length plans no tokens, and is left as it is.
        videos = self._plan(split, [each for each in views if not self.sources[each].is_image and views[each].tokens])
        room = max(0, min(self._limit, sampling.max_tokens or math.inf))  # for one video's visual tokens
        may_choose = sampling.max_tokens is None and not any(each.sampling.num_frames for each in videos.values())
        timed = [each for each in videos if may_choose and self._named_times(videos[each])]
        if not timed and self._fits(views | videos) and all(each.tokens <= room for each in videos.values()):
            return views | videos  # nothing need be decoded

        if may_choose:  # each video is sure of its share of the room, whatever the shorter ones take
            views |= self._reserve(videos, views)[1]
        too_long = dict(videos)
        for video in sorted(videos, key=lambda each: videos[each].tokens):
            counted = None if video in timed else self._count_groups(video, videos[video], int(room))
            if counted and self._fits(views | {video: counted}):
                views[video] = counted
                del too_long[video]
        if not may_choose:
            return views if self._fits(views) and len(too_long) < len(videos) else None

        most, reserved = self._reserve(too_long, views)
        if not self._fits(views | reserved):
            return None
        for video, view in too_long.items():
            assert view.input_plan
            opened = self.sources[video], video.key, view.input_plan.schedule
            samples = self.planner.chooser.choose(opened, self._questions, self._named_times(view), most, progress)
            views[video] = view.of_frames(samples)
        return views if self._fits(views) else None

    def within_budget(self, sampling: Sampling) -> Views:
        """Lowers `max_tokens`, with a warning, until the prompt fits. The longest inputs shrink first."""
        views = first = self._plan(sampling)
        if not views or self._fits(views):
            return views

        limit, text_tokens = int(self._limit), self.length({})
        while (length := self.length(views)) > limit:
            largest = max(view.tokens for view in views.values())
            budget = min(largest - 1, largest * (limit - text_tokens) // max(1, length - text_tokens))
            try:
                views = self._plan(replace(sampling, max_tokens=budget, split_at_cuts=False, split_at_motion=False))
            except ValueError as error:
                raise ValueError(
                    f"The language model has room for {limit:,} tokens of prompt, and {text_tokens:,} are taken "
                    "before the media. Shorten the text, or lower max_new_tokens or max_patches."
                ) from error

        shrunk = [self.sources[each].name for each in views if views[each].placeholder != first[each].placeholder]
        dropped = "".join(f" and without {name}" for name in sampling.to_dict() if name.startswith("split_at"))
        self.notes.append(
            f"{', '.join(shrunk)}: the prompt would be {self.length(first):,} tokens and the language model has room "
            f"for {limit:,}, so it is sampled with max_tokens={budget}{dropped}."
        )
        warnings.warn(self.notes[-1], stacklevel=5)
        return views

    def _reserve(self, videos: Views, others: Views) -> tuple[int, Views]:
        """How many frames each video has room for, and its last that many, which have the longest timestamps."""
        counts = {each: len(view.placeholder.start_seconds) for each, view in videos.items()}
        for most in range(MOST_FRAMES, 0, -1):
            views = {each: view.of_frames(range(counts[each])[-most:]) for each, view in videos.items()}
            if self._fits(others | views):
                break
        return most, views

    @property
    def _questions(self) -> list[str]:
        turns = (message.parts for message in self.conversations[0] if message.role == "user")
        return [text for parts in turns if (text := " ".join(p for p in parts if isinstance(p, str)).strip())]

    def _named_times(self, view: View) -> list[Span]:
        """Of the last question. In a finished conversation, every answer needs its frames, so all must name one."""
        asked = self._questions if self.conversations[0][-1].role == "assistant" else self._questions[-1:]
        spans = [named_times(each, view.placeholder.start_seconds[0], view.placeholder.end_seconds) for each in asked]
        return [span for own in spans for span in own] if all(spans) else []

    def _count_groups(self, video: Attachment, view: View, room: int) -> View | None:
        """Decodes the video to find its true groups. None if they need more than `room` tokens."""
        assert view.input_plan
        group_tokens, known = view.placeholder.tokens_per_group[0], self.planner.known_groups
        most = room // group_tokens
        if view.input_plan.grids().total() > most and not view.sampling.skip_unchanged:
            return None
        too_many = (self.planner.context_length or room) // group_tokens + 1  # for any prompt, so decoding stops there
        if (starts := known.get(key := (video.key, view.sampling, too_many))) is None:
            starts = list(islice(group_starts(self.sources[video], view.input_plan, view.sampling), too_many))
            if len(known) >= _REMEMBERED_VIDEOS:
                known.clear()
            known[key] = starts
        counted = replace(view.placeholder, start_seconds=starts, tokens_per_group=[group_tokens] * len(starts))
        return view._replace(placeholder=counted) if len(starts) <= most else None

    def _plan(self, sampling: Sampling, inputs: list[Attachment] | None = None) -> Views:
        config, views = self.planner.config, {}
        for each in self.sources if inputs is None else inputs:
            own = each.sampling.over(sampling)
            plan = plan_input(self.sources[each], config, own)
            views[each] = View(own, MediaPlaceholder.planned(plan, config, one_frame_per_group=own.splits_groups), plan)
        return views

    def length(self, changes: Views) -> int:
        """The tokens of the longest prompt, with these views in place of the present ones."""
        placeholders = {each: view.placeholder for each, view in (self.views | changes).items()}
        return self.planner.length(self.conversations, placeholders)

    def _fits(self, changes: Views) -> bool:
        return self.length(changes) <= self._limit
