"""Turns the scores of rows into moments."""

import math
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from numbers import Real

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from moonvit3d._utils.checks import require_choice, require_int
from moonvit3d.errors import MediaError, MediaWarning
from moonvit3d.index.scan import ScoredPart
from moonvit3d.media import open_media
from moonvit3d.media.schedule import clock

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
    """

    path: str
    start_seconds: float
    end_seconds: float
    score: float
    best_seconds: float = math.nan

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

    def __post_init__(self) -> None:
        require_int("top", self.top)
        require_choice("kind", self.kind, ("image", "video", None))
        if self.per_file is not None:
            require_int("per_file", self.per_file)
        if self.min_score is not None and not (isinstance(self.min_score, Real) and -1 <= self.min_score <= 1):
            raise ValueError(f"min_score is a cosine, from -1 to 1, not {self.min_score!r}.")


def select_hits(parts: list[ScoredPart], filters: Filters) -> list[Hit]:
    """Best first. The median is that of the whole index, so a filter never changes the hits that it lets through."""
    return list(islice(_hits(parts, filters), filters.top)) if any(len(part.scores) for part in parts) else []


def _hits(parts: list[ScoredPart], filters: Filters) -> Iterator[Hit]:
    scores = np.concatenate([part.scores for part in parts])
    offsets, median = np.cumsum([0, *(len(part.scores) for part in parts)]), float(np.median(scores))
    is_free = np.concatenate([_allowed_files(part, filters).repeat(np.diff(part.edges)) for part in parts])
    candidates = np.flatnonzero(is_free & (scores >= (-math.inf if filters.min_score is None else filters.min_score)))

    owners, counts = dict[str, int](), Counter[str]()
    for row in candidates[np.argsort(-scores[candidates], kind="stable")]:
        if not is_free[row]:
            continue
        number = int(np.searchsorted(offsets, row, "right")) - 1
        part, peak, free = parts[number], int(row - offsets[number]), is_free[offsets[number] :]
        file = int(np.searchsorted(part.edges, peak, "right")) - 1
        rows = range(part.edges[file], part.edges[file + 1])
        path = part.relocation.locate(part.paths[file].as_py())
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
    allowed = np.ones(len(part.paths), bool)
    if filters.kind:
        allowed &= (part.end_seconds[part.edges[:-1]] == 0) == (filters.kind == "image")
    if filters.under and len(allowed):
        paths = part.paths
        if part.relocation.has_moved:
            paths = pa.array(map(part.relocation.locate, paths.to_pylist()))
        inside = pc.starts_with(paths, filters.under.rstrip("/") + "/")
        allowed &= np.asarray(pc.or_(inside, pc.equal(paths, filters.under)))
    return allowed


def _duration(path: str, stored: float) -> float:
    """The last sample's interval can run past the end of the video. Version 1 did not store that end."""
    if not math.isnan(stored):
        return float(stored)
    try:
        with warnings.catch_warnings(action="ignore", category=MediaWarning), open_media(path) as source:
            return source.duration or math.inf
    except MediaError:
        return math.inf
