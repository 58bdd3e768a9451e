"""Turns the scores of rows into the best moments that the filters allow."""

import math
from bisect import insort
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, time
from itertools import islice
from numbers import Real

import numpy as np

from moonvit3d._utils.checks import require_choice, require_int
from moonvit3d._utils.files import StrPath
from moonvit3d._utils.memory import usable_cpus
from moonvit3d.errors import MediaError
from moonvit3d.index.header import IndexHeader
from moonvit3d.index.locations import absolute, under_any
from moonvit3d.index.parts import Floats, Record
from moonvit3d.index.scanning import OpenPart, open_scored, score_part
from moonvit3d.media import open_media

# A neighbouring row joins a hit if its score is lower by at most this share of the gap between the hit's score and
# the median. Text and picture queries score on very different scales, so no fixed margin serves both.
_MERGE_SHARE = 0.25
_MERGE_AT_LEAST = 0.01  # the smallest margin, for an index whose rows all score alike
_CUT_COSINE = 0.8  # consecutive rows that are less alike than this show different shots
_MAX_THREADS = 3  # each may be decoding a part, which takes about 50 MB

When = datetime | date | str


@dataclass(frozen=True)
class Hit:
    """A moment of a video, or an image, whose times are all 0.

    Attributes:
        path: Where the file is now, or where it was last seen.
        start_seconds: Where the moment starts.
        end_seconds: Where it ends, which is never after the video does.
        score: The cosine of its best row.
        best_seconds: The time of that row's frame, or of its middle frame. By default, the middle of the hit.
        probability: SigLIP's, that the text describes that row. None for a search by example.
        missing: Whether the file is absent, or has another size than when it was indexed.
    """

    path: str
    start_seconds: float
    end_seconds: float
    score: float
    best_seconds: float = math.nan
    probability: float | None = None
    missing: bool = False

    def __post_init__(self) -> None:
        if math.isnan(self.best_seconds):
            object.__setattr__(self, "best_seconds", (self.start_seconds + self.end_seconds) / 2)


@dataclass
class Filters:
    """The options of `Index.search`, which describes them."""

    top: int
    under: StrPath | None = None
    kind: str | None = None
    min_score: float | None = None
    per_file: int | None = None
    after: When | None = None
    before: When | None = None
    missing: bool = False

    def __post_init__(self) -> None:
        require_int("top", self.top)
        require_choice("kind", self.kind, ("image", "video", None))
        require_choice("missing", self.missing, (True, False))
        if self.per_file is not None:
            require_int("per_file", self.per_file)
        if self.min_score is not None and not (isinstance(self.min_score, Real) and -1 <= self.min_score <= 1):
            raise ValueError(f"min_score is a cosine, from -1 to 1, not {self.min_score!r}.")
        self._is_under = None if self.under is None else under_any([str(absolute(self.under))])
        self._after = None if self.after is None else _to_datetime("after", self.after)
        self._before = None if self.before is None else _to_datetime("before", self.before)
        if self._after and self._before and _seconds(self._after) >= _seconds(self._before):
            raise ValueError("after must be earlier than before.")

    def allow(self, path: str, record: Record) -> bool:
        is_too_early = self._after is not None and _is_from_before(record, self._after)
        is_too_late = self._before is not None and not _is_from_before(record, self._before)
        return not (is_too_early or is_too_late) and (self._is_under is None or self._is_under(path))


def _to_datetime(name: str, when: When) -> datetime:
    """A date stands for its midnight."""
    try:
        parsed = datetime.fromisoformat(when) if isinstance(when, str) else when
        moment = parsed if isinstance(parsed, datetime) else datetime.combine(parsed, time())
        _seconds(moment)  # refuses a year that the system cannot count in seconds
    except (ValueError, TypeError, OverflowError):
        raise ValueError(f"{name} must be a date, such as 2024-06-30 or 2024-06-30T18:00, not {when!r}.") from None
    return moment


def _seconds(moment: datetime) -> float:
    try:
        return moment.timestamp()
    except OSError:  # Windows knows no local time before 1970, so the time zone of 1971 is used
        return moment.replace(tzinfo=datetime(1971, 1, 1).astimezone().tzinfo).timestamp()


def _is_from_before(record: Record, limit: datetime) -> bool:
    """A limit without a zone is a time on the camera's clock, or in our own zone if the file gives only UTC."""
    with suppress(ValueError, OverflowError, OSError):
        captured = datetime.fromisoformat(record.captured)
        if limit.tzinfo is None and not record.captured.endswith("Z"):
            return captured.replace(tzinfo=None) < limit
        return _seconds(captured) < _seconds(limit)
    return record.stamp.modified_ns / 1e9 < _seconds(limit)


class _Ranking:
    """The best hits so far, best first."""

    def __init__(self, filters: Filters) -> None:
        self.hits: list[Hit] = []
        self.floor = -math.inf if filters.min_score is None else filters.min_score  # no lower score can enter
        self._top = filters.top

    def add(self, hit: Hit) -> None:
        insort(self.hits, hit, key=lambda each: (-each.score, each.path, each.start_seconds))
        del self.hits[self._top :]
        if len(self.hits) == self._top:
            self.floor = self.hits[-1].score


def find_hits(header: IndexHeader, query: Floats, filters: Filters) -> tuple[list[Hit], list[Hit]]:
    """The best hits in files that are there, and the best in all files.

    Every row is scored. Then only the parts and files whose best score can still make the ranking are looked at.
    """
    paths = header.part_paths()
    with ThreadPoolExecutor(min(usable_cpus(), _MAX_THREADS)) as pool:
        scored = zip(paths, pool.map(lambda path: score_part(path, header, query), paths), strict=True)
        parts = {path: scores for path, scores in scored if len(scores.values)}
    if not parts:
        return [], []
    # The median is of the whole index, so that a filter never changes the hits that it lets through.
    median = float(np.median(np.concatenate([scores.values for scores in parts.values()])))

    present, every, seen = _Ranking(filters), _Ranking(filters), set[str]()
    wanted = every if filters.missing else present
    for part_path, scores in sorted(parts.items(), key=lambda item: -item[1].values.max()):
        if scores.values.max() < wanted.floor:
            break
        with open_scored(part_path, header, query, scores) as part:
            for number, path, record in _best_files(part, filters, wanted):
                if path in seen:  # a copy of a part holds the file again
                    continue
                is_missing = record.is_missing(path)
                hits = _hits_in_file(part, number, path, record, median, every if is_missing else wanted, is_missing)
                for hit in islice(hits, filters.per_file):
                    seen.add(path)
                    every.add(hit)
                    if not is_missing:
                        present.add(hit)
    return present.hits, every.hits


def _best_files(part: OpenPart, filters: Filters, ranking: _Ranking) -> Iterator[tuple[int, str, Record]]:
    """The files that the filters allow, best first, for as long as they can make the ranking."""
    best = np.maximum.reduceat(part.scores, part.edges[:-1])
    numbers = np.argsort(-best, kind="stable")
    if filters.kind:
        numbers = numbers[(part.end_seconds[part.edges[numbers]] == 0) == (filters.kind == "image")]
    for number in numbers.tolist():
        if best[number] < ranking.floor:
            return
        stored_path, record = part.file(number)
        path = part.relocation.locate(stored_path, size=record.size)
        if filters.allow(path, record):
            yield number, path, record


def _hits_in_file(
    part: OpenPart, number: int, path: str, record: Record, median: float, ranking: _Ranking, is_missing: bool
) -> Iterator[Hit]:
    """Best first. A hit grows from its best row over the neighbours that score nearly as well."""
    scores, rows = part.scores, range(part.edges[number], part.edges[number + 1])
    taken = set[int]()

    def continues_a_shot(inside: int, outside: int) -> bool:
        return outside in taken and float(part.vector(inside) @ part.vector(outside)) >= _CUT_COSINE

    for peak in (rows.start + np.argsort(-scores[rows.start : rows.stop], kind="stable")).tolist():
        if (score := float(scores[peak])) < ranking.floor:
            return
        if peak in taken:
            continue
        floor, first, last = score - max(_MERGE_SHARE * (score - median), _MERGE_AT_LEAST), peak, peak
        while first - 1 in rows and first - 1 not in taken and scores[first - 1] >= floor:
            first -= 1
        while last + 1 in rows and last + 1 not in taken and scores[last + 1] >= floor:
            last += 1
        taken.update(range(first, last + 1))
        if continues_a_shot(first, first - 1) or continues_a_shot(last, last + 1):
            continue  # these rows are only the weaker rest of a better hit's shot

        start, end = float(part.start_seconds[first]), float(part.end_seconds[last])
        if end and last == rows[-1]:  # the last sample's interval can run past the end of the video
            end = min(end, _duration(path, record))
        best = float(part.start_seconds[peak])
        if best + record.middle_seconds < part.end_seconds[peak] - 1e-6:  # a short group ends before that frame
            best += record.middle_seconds
        yield Hit(path, start, max(start, end), score, best, missing=is_missing)


def _duration(path: str, record: Record) -> float:
    if record.duration is None:
        with suppress(MediaError), open_media(path, quiet=True) as source:
            return source.duration or math.inf
    return record.duration or math.inf
