"""Decides what the language model is shown of each input, so that the prompt fits its context."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

from moonvit3d.config import MoonViT3DConfig
from moonvit3d.inference.embedding import Embedding
from moonvit3d.media import Source, can_reopen, open_media
from moonvit3d.preprocess import InputPlan, MediaPlaceholder, group_starts, plan_input
from moonvit3d.sampling import Sampling, resolve_sampling, shows_single_frames
from moonvit3d.vlm.conversations import Attachment, attachments, substitute
from moonvit3d.vlm.prompts import Message
from moonvit3d.vlm.selection import MOST_FRAMES, FrameChooser, named_times

USUAL_ANSWER_TOKENS = 128
_REMEMBERED_VIDEOS = 64
_NOTHING = MediaPlaceholder([0.0], 0.0, [0])

Placeholders = Mapping[Attachment, MediaPlaceholder]


class View(NamedTuple):
    """How one input is shown."""

    sampling: Sampling
    placeholder: MediaPlaceholder
    input_plan: InputPlan | None = None  # None for what is encoded already, or can be read only once
    samples: tuple[int, ...] | None = None  # where frames were chosen, which

    @property
    def tokens(self) -> int:
        return sum(self.placeholder.tokens_per_group)


@dataclass(frozen=True)
class Fit:
    views: dict[Attachment, View]
    prompt_tokens: int  # of the longest prompt
    notes: tuple[str, ...] = ()  # of what was coarsened

    @property
    def looked_at(self) -> dict[int, list[float]]:
        """The times of the chosen frames, by the place of their video among the inputs."""
        return {place: view.placeholder.start_seconds for place, view in enumerate(self.views.values()) if view.samples}


@dataclass(frozen=True)
class Planner:
    """Fits the media of prompts into one VLM."""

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
        self, conversations: list[list[Message]], sampling: Sampling, answer_tokens: int, progress: bool = False
    ) -> Fit:
        """The most detailed views that leave `answer_tokens` of the context. What it coarsens gets a warning.

        A VLM with `single_frames` is shown every frame that differs, or else the frames that the question is about.
        Any other VLM, and any that is given a budget, gets pooled groups, and a lower budget if those are too long. All
        the conversations have the same media, and the first one's questions choose the frames.
        """
        sampling, inputs = sampling.over(self.sampling), attachments(conversations[0])
        by_frames, resolved = shows_single_frames(sampling, self.config), resolve_sampling(sampling, self.config)
        sampling = replace(resolved, split_at_motion=sampling.split_at_motion)  # for groups that have to be pooled
        fixed = {  # what is encoded already, or can be read only once, cannot be planned
            each: View(
                each.sampling.over(resolved),
                MediaPlaceholder.of(each.media) if isinstance(each.media, Embedding) else _NOTHING,
            )
            for each in inputs
        }
        with ExitStack() as stack:
            sources = {
                each: stack.enter_context(open_media(each.media, self.decoder))
                for each in inputs
                if not isinstance(each.media, Embedding) and can_reopen(each.media)
            }
            limit = math.inf if self.context_length is None else self.context_length - answer_tokens
            prompt, fit = _Prompt(self, conversations, sources, fixed, limit), None
            if by_frames:
                fit = prompt.frame_by_frame(sampling, progress)
            fit = fit or prompt.within_budget(sampling)
        for note in fit.notes:
            warnings.warn(note, stacklevel=5)
        return fit

    def length(self, conversations: list[list[Message]], placeholders: Placeholders) -> int:
        return max(self.count_tokens(substitute(messages, placeholders)) for messages in conversations)

    def check_length(self, conversations: list[list[Message]], placeholders: Placeholders, answer_tokens: int) -> None:
        """For the media as they turned out, which `fit` cannot know of an `Embedding` or a pipe."""
        if self.context_length is None:
            return
        if (length := self.length(conversations, placeholders)) > (limit := self.context_length - answer_tokens):
            raise ValueError(
                f"The prompt is {length:,} tokens, and the language model has room for {limit:,} beside its answer. "
                "Shorten the text, pass the media as files, or encode them with Sampling(max_tokens=...)."
            )


@dataclass(frozen=True)
class _Prompt:
    """The open inputs of one prompt, and the ways to fit them into `limit` tokens."""

    planner: Planner
    conversations: list[list[Message]]
    sources: dict[Attachment, Source]
    fixed: dict[Attachment, View]  # of every input; empty for those in `sources`
    limit: float

    def frame_by_frame(self, sampling: Sampling, progress: bool) -> Fit | None:
        """Pools only near-identical frames, in the shortest videos first. None where groups have to be pooled."""
        split = replace(sampling, max_tokens=None, split_at_motion=True)
        views = {each: self._plan(each, sampling) for each in self.sources}
        # A video of unknown length plans no tokens, so nothing says that it has room.
        bounds = {
            each: self._plan(each, split) for each in views if not self.sources[each].is_image and views[each].tokens
        }
        room = max(0, min(self.limit, sampling.max_tokens or math.inf))  # for one video's visual tokens
        may_choose = sampling.max_tokens is None and not any(each.sampling.num_frames for each in bounds.values())
        too_long = dict(bounds)
        timed = [each for each in bounds if may_choose and self._named_times(bounds[each])]
        fit = self._fit(views | bounds)
        if not timed and fit.prompt_tokens <= self.limit and all(bound.tokens <= room for bound in bounds.values()):
            return fit  # even if every frame moves, so nothing need be decoded

        if may_choose:  # each video is sure of its share of the room, whatever the shorter ones take
            views |= self._reserve(bounds, views)[1]
        for video in sorted(bounds, key=lambda each: bounds[each].tokens):
            counted = None if video in timed else self._count_groups(video, bounds[video], int(room))
            if counted and self._fit(views | {video: counted}).prompt_tokens <= self.limit:
                views[video] = counted
                del too_long[video]
        if may_choose:
            views |= self._choose(too_long, views, progress)
        fit = self._fit(views)
        return fit if fit.prompt_tokens <= self.limit and (may_choose or len(too_long) < len(bounds)) else None

    def within_budget(self, sampling: Sampling) -> Fit:
        """Lower `max_tokens` until the prompt fits, if it does not as it is. The longest inputs shrink first."""
        fit = first = self._fit({each: self._plan(each, sampling) for each in self.sources})
        if not self.sources or fit.prompt_tokens <= self.limit:
            return fit

        limit, text_tokens = int(self.limit), self._fit({}).prompt_tokens
        while fit.prompt_tokens > limit:
            largest = max(fit.views[each].tokens for each in self.sources)
            budget = min(largest - 1, largest * (limit - text_tokens) // max(1, fit.prompt_tokens - text_tokens))
            try:
                tried = replace(sampling, max_tokens=budget, split_at_cuts=False, split_at_motion=False)
                fit = self._fit({each: self._plan(each, tried) for each in self.sources})
            except ValueError as error:
                raise ValueError(
                    f"The language model has room for {limit:,} tokens of prompt, and {text_tokens:,} are taken "
                    "before the media. Shorten the text, or lower max_new_tokens or max_patches."
                ) from error

        shrunk = [
            each.name
            for key, each in self.sources.items()
            if fit.views[key].placeholder != first.views[key].placeholder
        ]
        dropped = "".join(f" and without {name}" for name in sampling.to_dict() if name.startswith("split_at"))
        note = (
            f"{', '.join(shrunk)}: the prompt would be {first.prompt_tokens:,} tokens and the language model has room "
            f"for {limit:,}, so it is sampled with max_tokens={budget}{dropped}."
        )
        return replace(fit, notes=(note,))

    def _reserve(
        self, videos: Mapping[Attachment, View], others: Mapping[Attachment, View]
    ) -> tuple[int, dict[Attachment, View]]:
        """How many frames each video has room for, and views that stand in for its choice: its longest timestamps."""
        for most in range(MOST_FRAMES, 0, -1):
            samples = {each: range(len(bound.placeholder.start_seconds))[-most:] for each, bound in videos.items()}
            views = {each: self._frames(bound, samples[each]) for each, bound in videos.items()}
            if self._fit({**others, **views}).prompt_tokens <= self.limit:
                break
        return most, views

    def _choose(
        self, videos: Mapping[Attachment, View], others: Mapping[Attachment, View], progress: bool
    ) -> dict[Attachment, View]:
        most, views = self._reserve(videos, others)
        if self._fit({**others, **views}).prompt_tokens > self.limit:
            return views  # not even one frame fits, so nothing need be ranked
        for each, bound in videos.items():
            assert bound.input_plan
            video, spans = (self.sources[each], each.key, bound.input_plan.schedule), self._named_times(bound)
            views[each] = self._frames(
                bound, self.planner.chooser.choose(*video, self._questions, spans, most, progress)
            )
        return views

    @property
    def _questions(self) -> list[str]:
        turns = (message.parts for message in self.conversations[0] if message.role == "user")
        return [text for parts in turns if (text := " ".join(p for p in parts if isinstance(p, str)).strip())]

    def _named_times(self, bound: View) -> list[tuple[float, float]]:
        """Of the last question. In a finished conversation, every answer needs its frames, so all must name one."""
        asked = self._questions if self.conversations[0][-1].role == "assistant" else self._questions[-1:]
        spans = [named_times(each, bound.placeholder.start_seconds[0], bound.placeholder.end_seconds) for each in asked]
        return [span for own in spans for span in own] if all(spans) else []

    def _frames(self, bound: View, samples: Sequence[int]) -> View:
        whole = bound.placeholder
        starts, tokens = [whole.start_seconds[sample] for sample in samples], whole.tokens_per_group[: len(samples)]
        sampling = replace(bound.sampling, frames_per_group=1, split_at_motion=False, skip_unchanged=False)
        placeholder = replace(whole, start_seconds=starts, tokens_per_group=tokens)
        return View(sampling, placeholder, bound.input_plan, tuple(samples))

    def _count_groups(self, video: Attachment, bound: View, room: int) -> View | None:
        """Decode the video to find its true groups. None as soon as they need more than `room` tokens."""
        assert bound.input_plan
        group_tokens, known = bound.placeholder.tokens_per_group[0], self.planner.known_groups
        most = room // group_tokens
        if bound.input_plan.grids().total() > most and not bound.sampling.skip_unchanged:
            return None
        ever = (self.planner.context_length or room) // group_tokens + 1  # more never fit
        if (starts := known.get(key := (video.key, bound.sampling, ever))) is None:
            starts = list(islice(group_starts(self.sources[video], bound.input_plan, bound.sampling), ever))
            if len(known) >= _REMEMBERED_VIDEOS:
                known.clear()
            known[key] = starts
        counted = replace(bound.placeholder, start_seconds=starts, tokens_per_group=[group_tokens] * len(starts))
        return bound._replace(placeholder=counted) if len(starts) <= most else None

    def _plan(self, each: Attachment, sampling: Sampling) -> View:
        config, sampling = self.planner.config, each.sampling.over(sampling)
        input_plan = plan_input(self.sources[each], config, sampling)
        placeholder = MediaPlaceholder.planned(input_plan, config, one_frame_per_group=sampling.splits_groups)
        return View(sampling, placeholder, input_plan)

    def _fit(self, views: Mapping[Attachment, View]) -> Fit:
        views = self.fixed | dict(views)
        placeholders = {each: view.placeholder for each, view in views.items()}
        return Fit(views, self.planner.length(self.conversations, placeholders))
