"""Turns the scores of rows into the best moments."""

import math
from bisect import insort
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from moonvit3d._utils.memory import usable_cpus
from moonvit3d.errors import MediaError
from moonvit3d.index.filters import Filters
from moonvit3d.index.header import IndexHeader, list_parts
from moonvit3d.index.records import Floats, Record
from moonvit3d.index.scanning import OpenPart, open_scored, score_part
from moonvit3d.media import open_media
from moonvit3d.media.schedule import clock

# A neighbouring row joins a hit if it falls short of the hit's score by less than this share of the way to the
# median score. Text and picture queries score on very different scales, so no fixed margin serves both.
_MERGE_SHARE = 0.25
_MERGE_AT_LEAST = 0.01  # for an index that shows one thing throughout
_CUT_COSINE = 0.8  # consecutive rows that are less alike than this show different shots
_MAX_THREADS = 3  # each may be decoding a part, which takes about 50 MB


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


def time_range(hit: Hit) -> str:
    return f"{clock(hit.start_seconds)} - {clock(hit.end_seconds)}" if hit.end_seconds else "image"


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


def find_hits(folder: Path, header: IndexHeader, query: Floats, filters: Filters) -> tuple[list[Hit], list[Hit]]:
    """The best hits in files that are there, and the best in all files.

    Every row is scored. Then only the parts and files whose best score can still make the ranking are looked at.
    """
    paths = [folder / name for name in list_parts(folder, header.parts)]
    with ThreadPoolExecutor(min(usable_cpus(), _MAX_THREADS)) as pool:
        scored = zip(paths, pool.map(lambda path: score_part(path, header, query), paths), strict=True)
        parts = {path: scores for path, scores in scored if len(scores.values)}
    if not parts:
        return [], []
    # Of the whole index, so that a filter never changes the hits that it lets through.
    median = float(np.median(np.concatenate([scores.values for scores in parts.values()])))

    present, every, seen = _Ranking(filters), _Ranking(filters), set[str]()
    wanted = every if filters.missing else present
    for part_path, scores in sorted(parts.items(), key=lambda item: -item[1].values.max()):
        if scores.values.max() < wanted.floor:
            break
        with open_scored(part_path, header, query, scores) as part:
            for number, path, record in _best_files(part, filters, wanted):
                is_missing = record.is_missing(path)
                rankings = [every] if is_missing else [present, every]
                hits = _hits_in_file(part, number, path, record, median, every if is_missing else wanted, is_missing)
                for hit in [] if path in seen else islice(hits, filters.per_file):  # a copied part has it again
                    seen.add(path)
                    for ranking in rankings:
                        ranking.add(hit)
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
        if filters.allow_date(record) and filters.allow_path(path):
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
        end = min(end, _duration(path, record)) if end and last == rows[-1] else end
        best = float(part.start_seconds[peak])
        if best + record.middle_seconds < part.end_seconds[peak] - 1e-6:  # a short group ends before that frame
            best += record.middle_seconds
        yield Hit(path, start, max(start, end), score, best, missing=is_missing)


def _duration(path: str, record: Record) -> float:
    """The last sample's interval can run past the end of the video."""
    if record.duration is None:
        with suppress(MediaError), open_media(path, quiet=True) as source:
            return source.duration or math.inf
    return record.duration or math.inf
