"""Chooses which frames of a long video a question is about: those at a time that it names, or those that match it."""

import logging
import re
import threading
from bisect import bisect_right
from collections.abc import Hashable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from torch import Tensor

from moonvit3d._utils.console import progress_bar
from moonvit3d._utils.files import StrPath, expand_home
from moonvit3d.config import DEFAULT_MODEL
from moonvit3d.inference.cache import EmbeddingCache
from moonvit3d.inference.embedding import Embedding
from moonvit3d.inference.encoder import Encoder
from moonvit3d.inference.jobs import search_job
from moonvit3d.inference.pipeline import embed_each
from moonvit3d.media import Schedule, Source
from moonvit3d.sampling import Sampling, resolve_sampling

logger = logging.getLogger(__name__)
RANKED_FRAMES = 4
SCENE_FRAMES = 2  # beside the ranked ones; more distract a small model
SUMMARY_FRAMES = 16
_MOMENT_FRAMES, _RANGE_FRAMES = 3, 8
_RANKING_FPS = 1.0
_SAME_SCENE = 0.85  # cosine
_MAX_SCENE_CANDIDATES = 2048
_RANKINGS_BYTES = 2**28
_LOADING = threading.Lock()

_CLOCK = r"(?<![\d:])(?:\d{1,2}:)?\d{1,3}:[0-5]\d(?:\.\d+)?(?![\d:])(?!\s*[ap]\.?m\b)"
_AMOUNT = r"\d+(?:\.\d+)?[\s-]*(?:h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)(?![a-z])"
_SPOKEN = rf"{_AMOUNT}(?:\s*{_AMOUNT}){{0,2}}"
_TIME = rf"(?:{_CLOCK}|{_SPOKEN})"
_TIMES = re.compile(
    rf"(?:between\s+(?P<a>{_TIME}|\d+)\s+and|(?P<b>{_TIME}|(?<![\d:.])\d+)\s*(?:to|until|through|[-\u2013]))"
    rf"\s*(?P<end>{_TIME})"
    rf"|(?P<side>first|last|final)\s+(?P<length>{_SPOKEN}|minute|second)"
    rf"|\b(?P<word>at|around|near|after|before)\s+(?:the\s+)?(?P<time>{_TIME})|(?P<clock>{_CLOCK})"
    r"|at\s+the\s+(?:very\s+)?(?P<edge>start|beginning|end)(?!\s+of\s+(?!(?:the|this)\s+(?:video|clip|recording)))"
)
_SUMMARY = re.compile(r"summar|overview|overall|whole (video|clip|recording)|(video|clip|recording) about")
_REFERS_BACK = re.compile(r"\b(he|she|it|they|him|her|them|his|its|their)\b")
_GENERAL_WORDS = """
    a about all an and are brief briefly can clip could describe detail details do does else explain footage give going
    happen happened happening happens in is it me more of on one please recording s see sentence short show shown shows
    tell that the there this to us video was what you
"""


class FrameChooser:
    """Ranks a video once, with a search model that it loads when a question first needs it. None spreads evenly."""

    def __init__(self, search_model: Encoder | StrPath | None = DEFAULT_MODEL, **load_options: Any) -> None:
        self._model, self._load_options = search_model, load_options
        self._rankings = EmbeddingCache(_RANKINGS_BYTES)

    def load(self) -> Encoder | None:
        """The search model."""
        with _LOADING:
            if (name := self._model) is None or isinstance(name, Encoder):
                return name
            if isinstance(name, str) and not expand_home(name).is_dir() and not _is_cached(name, self._load_options):
                logger.warning("Downloading the search model %s, to choose the frames of long videos.", name)
            encoder = Encoder.from_pretrained(name, quantize="auto", **self._load_options)
            encoder.encode_text("a")  # refuses a model without a text encoder before a video is ranked
            self._model = encoder
            return encoder

    def choose(
        self, source: Source, key: Hashable, schedule: Schedule, questions: Sequence[str], most: int, progress: bool
    ) -> list[int]:
        """Rising numbers of at most `most` samples. `key` stands for the content, and the latest question is last."""
        times = [schedule.seconds(sample) for sample in range(schedule.samples or 0)]
        start, end = times[0], schedule.seconds(len(times))
        question = _deciding_question(questions, start, end)

        def sample_at(seconds: float) -> int:
            return max(0, bisect_right(times, seconds + schedule.tolerance) - 1)

        if spans := named_times(question, start, end):
            chosen: list[int] = []
            for first, last in ((sample_at(a), sample_at(b)) for a, b in spans):
                moment = range(first, min(len(times), first + _MOMENT_FRAMES))
                chosen += moment if first == last else _evenly(range(first, last + 1), _RANGE_FRAMES)
            return _evenly(sorted(set(chosen)), most)
        if (encoder := self.load()) is None:
            return _evenly(range(len(times)), min(most, SUMMARY_FRAMES))

        ranking = self._rank(encoder, source, key, schedule, progress)
        if _is_general(question):
            rows = _distinct_scenes(ranking.vectors, SUMMARY_FRAMES)
        else:
            scores = ranking.vectors @ encoder.encode_text(question)[0]
            rows = scores.argsort(descending=True, stable=True)[:RANKED_FRAMES].tolist()
            rows += _distinct_scenes(ranking.vectors, SCENE_FRAMES)
        return sorted(list(dict.fromkeys(sample_at(ranking.start_seconds[row].item()) for row in rows))[:most])

    def _rank(self, encoder: Encoder, source: Source, key: Hashable, schedule: Schedule, progress: bool) -> Embedding:
        start, end = schedule.seconds(0), schedule.seconds(schedule.samples or 0)
        fps = min(_RANKING_FPS, (schedule.samples or 1) / (end - start))
        times = Sampling(fps=fps, start_seconds=start, end_seconds=end, keyframes_only=schedule.keyframes_only)
        sampling = resolve_sampling(replace(times, frames_per_group=1, skip_unchanged=True), encoder.config)
        if ranking := self._rankings.get((key, sampling)):
            return ranking
        with progress_bar("Ranking frames", 1, show=progress) as advance:
            jobs = [search_job(source, sampling, encoder.config)]
            with closing(embed_each(encoder.model, jobs, advance=advance, count_inputs=True)) as results:
                ranking, error, _ = next(results)
        if ranking is None:
            raise error or AssertionError
        self._rankings.put((key, sampling), ranking)
        return ranking


def _is_cached(name: str, options: dict[str, Any]) -> bool:
    try:
        return isinstance(try_to_load_from_cache(name, "model.safetensors", options.get("cache_dir")), str)
    except ValueError:  # no hub id, as loading will say
        return True


def named_times(question: str, start: float, end: float) -> list[tuple[float, float]]:
    """The moments and ranges of a video that an English question names, in seconds. A moment starts where it ends."""
    spans = []
    for match in _TIMES.finditer(question.lower()[:2000]):
        if match["end"]:
            unit = re.search("[a-z]*$", match["end"])
            first = match["a"] or match["b"]
            spans.append((_seconds(first + unit[0] if unit and first.isdigit() else first), _seconds(match["end"])))
        elif match["side"]:
            length = _seconds(match["length"] if match["length"][0].isdigit() else f"1 {match['length']}")
            spans.append((start, start + length) if match["side"] == "first" else (max(start, end - length), end))
        elif match["edge"]:
            spans.append((max(start, end - 2), end) if match["edge"] == "end" else (start, start))
        else:
            seconds = _seconds(match["time"] or match["clock"])
            open_ended = {"after": (seconds, end), "before": (start, seconds)} if seconds <= end else {}
            spans.append(open_ended.get(match["word"], (seconds, seconds)))
    return [(max(start, first), min(last, end)) for first, last in spans if first <= min(last, end) and last >= start]


def _seconds(text: str) -> float:
    if ":" in text or text.isdigit():
        return sum(float(part) * 60**place for place, part in enumerate(reversed(text.split(":"))))
    return sum(
        float(number) * {"h": 3600, "m": 60, "s": 1}[unit]
        for number, unit in re.findall(r"([\d.]+)[\s-]*([hms])", text)
    )


def _is_general(question: str) -> bool:
    """Whether it names nothing that a frame could match."""
    words = set(re.findall(r"\w+", question.lower()))
    return bool(_SUMMARY.search(question.lower())) or words <= set(_GENERAL_WORDS.split())


def _deciding_question(questions: Sequence[str], start: float, end: float) -> str:
    """A follow-up such as "What colour is it?" or "Tell me more" is about the frames of the question before it."""
    for question in reversed(questions[1:]):
        refers_back = _REFERS_BACK.search(question.lower()) or _is_general(question)
        if named_times(question, start, end) or _SUMMARY.search(question.lower()) or not refers_back:
            return question
    return questions[0] if questions else ""


def _distinct_scenes(vectors: Tensor, most: int) -> list[int]:
    """Greedy coverage: each next row is the one that brings the most others nearer to a chosen one."""
    rows = _evenly(range(len(vectors)), _MAX_SCENE_CANDIDATES)
    cosines = (vectors[rows] @ vectors[rows].T).clamp(max=_SAME_SCENE)
    covered, chosen = torch.full((len(rows),), -1.0), list[int]()
    while len(chosen) < most and covered.min() < _SAME_SCENE - 1e-6:
        best = int((cosines - covered).clamp(min=0).sum(1).argmax())
        covered = covered.maximum(cosines[best])
        chosen.append(rows[best])
    return chosen


def _evenly(items: Sequence[int], most: int) -> list[int]:
    """The middles of equal stretches."""
    count = min(most, len(items))
    return [items[(2 * step + 1) * len(items) // (2 * count)] for step in range(count)]
