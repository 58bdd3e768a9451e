"""Turns the scores of rows into moments."""

import math
import os
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime, time
from functools import lru_cache
from itertools import islice
from numbers import Real
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from moonvit3d._utils.checks import require_choice, require_int
from moonvit3d.errors import MediaError, MediaWarning
from moonvit3d.index.cache import ScoredPart
from moonvit3d.index.locations import Relocation, composed
from moonvit3d.index.parts import Floats
from moonvit3d.media import open_media
from moonvit3d.media.schedule import clock

When = datetime | date | str

# A neighbouring group joins a hit if it falls short of the hit's score by less than this share of the way to the
# median score. Text and picture queries score on very different scales, so no fixed margin serves both.
_MERGE_SHARE = 0.25
_MERGE_AT_LEAST = 0.01  # for an index that shows one thing throughout


@dataclass(frozen=True)
class Hit:
    """A moment of a video, or an image, whose times are all 0.

    Attributes:
        path: Where the file is now.
        start_seconds: Where the moment starts.
        end_seconds: Where it ends, which is never after the video does.
        score: The cosine of its best group.
        best_seconds: The middle of that group. By default, the middle of the hit.
        probability: SigLIP's, that the text describes that group. None for a search by example.
    """

    path: str
    start_seconds: float
    end_seconds: float
    score: float
    best_seconds: float = math.nan
    probability: float | None = None

    def __post_init__(self) -> None:
        if math.isnan(self.best_seconds):
            object.__setattr__(self, "best_seconds", (self.start_seconds + self.end_seconds) / 2)


def time_range(hit: Hit) -> str:
    return f"{clock(hit.start_seconds)} - {clock(hit.end_seconds)}" if hit.end_seconds else "image"


@dataclass(frozen=True)
class Filters:
    top: int = 10
    under: str | None = None  # absolute
    kind: str | None = None
    min_score: float | None = None
    per_file: int | None = None
    after: float = -math.inf  # in seconds since 1970
    before: float = math.inf

    def __post_init__(self) -> None:
        require_int("top", self.top)
        require_choice("kind", self.kind, ("image", "video", None))
        if self.per_file is not None:
            require_int("per_file", self.per_file)
        if self.min_score is not None and not (isinstance(self.min_score, Real) and -1 <= self.min_score <= 1):
            raise ValueError(f"min_score is a cosine, from -1 to 1, not {self.min_score!r}.")
        if self.after >= self.before:
            raise ValueError("after must be earlier than before.")


def timestamp(name: str, when: When) -> float:
    """A date stands for its midnight, and a time without a zone is local."""
    try:
        when = datetime.fromisoformat(when) if isinstance(when, str) else when
        return (when if isinstance(when, datetime) else datetime.combine(when, time())).timestamp()
    except (ValueError, TypeError, OverflowError):
        raise ValueError(f"{name} must be a date, such as 2024-06-30 or 2024-06-30T18:00, not {when!r}.") from None


def select_hits(folder: Path, parts: list[ScoredPart], filters: Filters) -> list[Hit]:
    """Best first. The median is that of the whole index, so a filter never changes the hits that it lets through."""
    has_rows = any(len(part.scores) for part in parts)
    return list(islice(_hits(folder, parts, filters), filters.top)) if has_rows else []


def _best_first(scores: Floats, candidates: NDArray[np.intp]) -> Iterator[int]:
    """Sorts only as far as it is read."""
    count = 1024
    while len(candidates):
        own = scores[candidates]
        is_next = own >= np.partition(own, -min(count, len(own)))[-min(count, len(own))]
        yield from candidates[is_next][np.argsort(-own[is_next], kind="stable")].tolist()
        candidates, count = candidates[~is_next], 8 * count


def _hits(folder: Path, parts: list[ScoredPart], filters: Filters) -> Iterator[Hit]:
    scores = np.concatenate([part.scores for part in parts])
    offsets, median = np.cumsum([0, *(len(part.scores) for part in parts)]), float(np.median(scores))
    relocations = {part.location: Relocation(part.location, folder) for part in parts}
    inside = [_files_under(part, relocations[part.location], filters.under) for part in parts]
    if filters.under and not any(each.any() for each in inside) and not Path(filters.under).exists():
        raise ValueError(f"{filters.under}: no such folder, and the index has no files there. Check `under`.")
    allowed = (own & _allowed_files(part, filters) for part, own in zip(parts, inside, strict=True))
    is_free = np.concatenate([own.repeat(np.diff(part.edges)) for part, own in zip(parts, allowed, strict=True)])
    candidates = np.flatnonzero(is_free & (scores >= (-math.inf if filters.min_score is None else filters.min_score)))

    owners, counts = dict[str, int](), Counter[str]()
    paths_of = lru_cache(32)(lambda number: parts[number].paths())
    for row in _best_first(scores, candidates):
        if not is_free[row]:
            continue
        number = int(np.searchsorted(offsets, row, "right")) - 1
        part, peak, free = parts[number], int(row - offsets[number]), is_free[offsets[number] :]
        file = int(np.searchsorted(part.edges, peak, "right")) - 1
        rows = range(part.edges[file], part.edges[file + 1])
        path = relocations[part.location].locate(paths_of(number)[file])
        if owners.setdefault(path, number) != number or counts[path] == filters.per_file:  # a copied part, or enough
            free[rows.start : rows.stop] = False
            continue

        floor = scores[row] - max(_MERGE_SHARE * (scores[row] - median), _MERGE_AT_LEAST)
        first = last = peak
        while first - 1 in rows and free[first - 1] and part.scores[first - 1] >= floor:
            first -= 1
        while last + 1 in rows and free[last + 1] and part.scores[last + 1] >= floor:
            last += 1
        free[first : last + 1] = False
        counts[path] += 1

        limit = _duration(path, part.durations[file]) if last == rows[-1] and part.end_seconds[last] else math.inf
        start, end = float(part.start_seconds[first]), min(float(part.end_seconds[last]), limit)
        best = (part.start_seconds[peak] + min(part.end_seconds[peak], limit)) / 2
        yield Hit(path, start, max(start, end), float(scores[row]), max(start, float(best)))


def _allowed_files(part: ScoredPart, filters: Filters) -> NDArray[np.bool_]:
    allowed = (filters.after <= part.dates) & (part.dates < filters.before)
    if filters.kind:
        allowed &= (part.end_seconds[part.edges[:-1]] == 0) == (filters.kind == "image")
    return allowed


def _files_under(part: ScoredPart, relocation: Relocation, under: str | None) -> NDArray[np.bool_]:
    if under is None:
        return np.ones(len(part.dates), bool)
    prefixes = tuple({composed(each).rstrip("/") + "/" for each in (under, os.path.realpath(under))})
    return np.array([f"{composed(relocation.locate(path))}/".startswith(prefixes) for path in part.paths()], bool)


def _duration(path: str, stored: float) -> float:
    """The last sample's interval can run past the end of the video. Version 1 did not store that end."""
    if not math.isnan(stored):
        return float(stored)
    try:
        with warnings.catch_warnings(action="ignore", category=MediaWarning), open_media(path) as source:
            return source.duration or math.inf
    except MediaError:
        return math.inf
