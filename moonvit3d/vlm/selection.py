"""Chooses the frames of a video for a question: those that match it best, inside any time that it names."""

import logging
import re
import threading
from bisect import bisect_right
from collections.abc import Hashable, Sequence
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
from moonvit3d.inference.pipeline import embed_all
from moonvit3d.media import Schedule, Source
from moonvit3d.sampling import Sampling, resolve_sampling

logger = logging.getLogger(__name__)
RANKED_FRAMES = 4
SCENE_FRAMES = 16
MOST_FRAMES = RANKED_FRAMES + SCENE_FRAMES
_MOMENT_FRAMES, _RANGE_FRAMES = 3, 8
_RANKING_FPS = 1.0
_SAME_SCENE = 0.85  # cosine
_CLEAR_MATCH = 0.055  # a text's best cosine over its median; with SigLIP 2, requests for a summary stay below 0.05
_MAX_SCENE_CANDIDATES = 2048
_RANKINGS_BYTES = 2**28
_LOADING = threading.Lock()

_CLOCK = r"(?<![\d:])(?:\d{1,2}:)?\d{1,3}:[0-5]\d(?:\.\d+)?(?![\d:])(?!\s*[ap]\.?m\b)"
_UNIT = r"(?:hours?|hrs?|min(?:ute)?s?|sec(?:ond)?s?)\b"
_AMOUNT = rf"(?<![\d.])\d+(?:\.\d+)?[\s-]*{_UNIT}"
_END = r"\s*(?:[,.?!]|$)"
_SPOKEN = rf"{_AMOUNT}(?:\s*(?:and\s+)?{_AMOUNT}){{0,2}}(?:(?:(?<=minute)|(?<=minutes))\s+[0-5]?\d(?={_END}))?"
_TIME = rf"(?:{_CLOCK}|{_SPOKEN})"
_TO, _INTO = r"\s*(?:to|until|through|[-\u2013])\s*", rf"\s+in(?:to\b|{_END})"
_NO_DURATION = r"(?!-|\s+(?:long|each|apart|per|intervals?)\b)"
_AFTER, _BEFORE = ("after", "since", "later than", "from"), ("before", "until", "earlier than", "up to", "by")
# A number with a unit needs words that make it a position: "for 5 seconds" and "by 5 seconds" are durations.
_TIMES = re.compile(
    rf"(?:between\s+(?P<a>{_CLOCK}|{_AMOUNT}(?:\s*{_AMOUNT})*|\d+)\s+and\s*"
    rf"|(?:from\s+)?(?P<b>{_CLOCK}|(?<=from\s)(?:{_SPOKEN}|\d+)|\d+(?={_TO}{_SPOKEN}{_INTO})){_TO})(?P<end>{_TIME})"
    rf"|(?P<side>first|final|(?<=the\s)last|(?<=its\s)last)\s+(?P<length>{_SPOKEN})"
    rf"|\b(?P<word>at|around|near|after|before|since|until|(?:later|earlier)\sthan|(?:up\sto|by)(?=\s+{_CLOCK})"
    rf"|from(?=\s+{_TIME}\s+on))\s+(?:the\s+(?={_TIME}\s+(?:mark|point)))?(?P<time>{_TIME}){_NO_DURATION}"
    rf"|(?P<moment>{_CLOCK}|{_SPOKEN}(?={_INTO}))"
)
Span = tuple[float, float]  # in seconds; for a single moment, start equals end
Video = tuple[Source, Hashable, Schedule]  # the second stands for its content


class FrameChooser:
    """Ranks a video once, with a search model that it loads when a question first needs it. None spreads evenly."""

    def __init__(self, search_model: Encoder | StrPath | None = DEFAULT_MODEL, **load_options: Any) -> None:
        self._model, self._load_options = search_model, load_options
        load_options.pop("revision", None)  # that is the VLM's
        self._rankings = EmbeddingCache(_RANKINGS_BYTES)

    def on_cpu(self) -> "FrameChooser":
        """The same choice without a GPU. A search model that is loaded on one is loaded again from its source."""
        model = self._model
        if isinstance(model, Encoder) and model.model.device.type != "cpu":
            model = model.model.identity.source
        elif str(self._load_options.get("device")) == "cpu":
            return self
        return FrameChooser(model, **self._load_options | {"device": "cpu"})

    def load(self) -> Encoder | None:
        with _LOADING:
            if (name := self._model) is None or isinstance(name, Encoder):
                return name
            if not expand_home(name).is_dir() and _needs_download(str(name), self._load_options):
                logger.warning("Downloading the search model %s, to choose the frames of long videos.", name)
            encoder = Encoder.from_pretrained(name, quantize="auto", **self._load_options)
            encoder.encode_text("a")  # refuses a model without a text encoder before a video is ranked
            self._model = encoder
            return encoder

    def choose(self, video: Video, questions: list[str], spans: list[Span], limit: int, progress: bool) -> list[int]:
        """Up to `limit` sample indices, in increasing order, from inside `spans` if there are any.

        The best matches for the last question come first, and the previous question's follow. If no frame stands out
        as a match, distinct scenes are added.
        """
        schedule = video[2]
        times = [schedule.seconds(sample) for sample in range(schedule.samples or 0)]

        def sample_at(seconds: float) -> int:
            return max(0, bisect_right(times, seconds + schedule.tolerance) - 1)

        inside: Sequence[int] = range(len(times))
        if spans:
            ranges = ((sample_at(a), sample_at(b) + (_MOMENT_FRAMES if a == b else 1)) for a, b in spans)
            inside = sorted({sample for first, end in ranges for sample in inside[first:end]})
            limit = min(limit, _RANGE_FRAMES * len(spans))
        if len(inside) <= limit or (encoder := self.load()) is None:
            return _evenly(inside, min(limit, SCENE_FRAMES))

        ranking = self._rank(encoder, video, range(inside[0], inside[-1] + 1), progress)
        rows = torch.searchsorted(ranking.start_seconds, torch.tensor([times[k] + 1e-3 for k in inside]).double()) - 1
        first_sample = dict(zip(reversed(rows.tolist()), reversed(inside), strict=True))  # of each row that is inside
        samples, vectors = sorted(first_sample.values()), ranking.vectors[sorted(first_sample)]
        cosines = list(encoder.encode_text(questions[:-3:-1]) @ vectors.T) if questions else []
        chosen = [int(row) for each in cosines for row in each.argsort(descending=True, stable=True)[:RANKED_FRAMES]]
        if not cosines or cosines[0].max() - cosines[0].median() < _CLEAR_MATCH:  # else they would only distract
            chosen[RANKED_FRAMES:RANKED_FRAMES] = _distinct_scenes(vectors, SCENE_FRAMES)
        return sorted(samples[row] for row in list(dict.fromkeys(chosen))[:limit])

    def _rank(self, encoder: Encoder, video: Video, samples: range, progress: bool) -> Embedding:
        source, key, schedule = video
        start, end = schedule.seconds(samples.start), schedule.seconds(samples.stop)
        fps = min(_RANKING_FPS, schedule.fps or len(samples) / (end - start))
        times = Sampling(fps=fps, start_seconds=start, end_seconds=end, keyframes_only=schedule.keyframes_only)
        sampling = resolve_sampling(replace(times, frames_per_group=1, skip_unchanged=True), encoder.config)
        if ranking := self._rankings.get((key, sampling)):
            return ranking
        with progress_bar("Ranking frames", 1, show=progress) as advance:
            jobs = [search_job(source, sampling, encoder.config)]
            (ranking,) = embed_all(encoder.model, jobs, advance=advance, count_inputs=True)
        self._rankings.put((key, sampling), ranking)
        return ranking


def _needs_download(name: str, options: dict[str, Any]) -> bool:
    try:
        cached = try_to_load_from_cache(name, "model.safetensors", options.get("cache_dir"))
    except ValueError:  # no hub id, as loading will say
        return False
    return not (isinstance(cached, str) or options.get("local_files_only"))


def named_times(question: str, start: float, end: float) -> list[Span]:
    """The moments and ranges of a video that an English question names, by a clock time or a number with its unit."""
    spans, after, before = [], list[float](), list[float]()
    for match in _TIMES.finditer(question.lower()[:2000]):
        if match["end"]:
            unit = re.search("[a-z]*$", match["end"])
            first = match["a"] or match["b"]
            spans.append((_seconds(first + unit[0] if unit and first.isdigit() else first), _seconds(match["end"])))
        elif match["side"]:
            length = _seconds(match["length"])
            spans.append((start, start + length) if match["side"] == "first" else (max(start, end - length), end))
        else:
            seconds = _seconds(match["time"] or match["moment"])
            if match["word"] in _AFTER + _BEFORE and seconds <= end:
                (after if match["word"] in _AFTER else before).append(seconds)
            else:
                spans.append((seconds, seconds))
    if after and before and after[0] < before[0]:
        spans.append((after.pop(0), before.pop(0)))
    spans += [(start, each) for each in before] + [(each, end) for each in after]
    return [(max(start, first), min(last, end)) for first, last in spans if first <= min(last, end) and last >= start]


def _seconds(text: str) -> float:
    if ":" in text or text.isdigit():
        return sum(float(part) * 60**place for place, part in enumerate(reversed(text.split(":"))))
    amounts = re.findall(r"([\d.]+)[\s-]*([hm]?)", text)
    return sum(float(number) * {"h": 3600, "m": 60, "": 1}[unit] for number, unit in amounts)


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
