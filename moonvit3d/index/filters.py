"""Which files, and how many hits, a search may give."""

import os
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, time
from functools import cached_property
from numbers import Real

from moonvit3d._utils.checks import require_choice, require_int
from moonvit3d.index.locations import composed
from moonvit3d.index.records import Record

When = datetime | date | str


@dataclass(frozen=True)
class Filters:
    """`Index.search` describes the fields."""

    top: int
    under: str | None  # absolute
    kind: str | None
    min_score: float | None
    per_file: int | None
    after: datetime | None
    before: datetime | None
    missing: bool

    def __post_init__(self) -> None:
        require_int("top", self.top)
        require_choice("kind", self.kind, ("image", "video", None))
        require_choice("missing", self.missing, (True, False))
        if self.per_file is not None:
            require_int("per_file", self.per_file)
        if self.min_score is not None and not (isinstance(self.min_score, Real) and -1 <= self.min_score <= 1):
            raise ValueError(f"min_score is a cosine, from -1 to 1, not {self.min_score!r}.")
        if self.after and self.before and _seconds(self.after) >= _seconds(self.before):
            raise ValueError("after must be earlier than before.")

    @cached_property
    def _folders(self) -> tuple[str, ...]:
        names = (self.under, os.path.realpath(self.under)) if self.under else ()
        return tuple(os.path.normcase(composed(name)).rstrip(os.sep) + os.sep for name in names)

    def allow_path(self, path: str) -> bool:
        return not self.under or os.path.normcase(composed(path) + os.sep).startswith(self._folders)

    def allow_date(self, record: Record) -> bool:
        is_too_early = self.after is not None and _is_from_before(record, self.after)
        return not is_too_early and (self.before is None or _is_from_before(record, self.before))


def to_datetime(name: str, when: When | None) -> datetime | None:
    """A date stands for its midnight."""
    if when is None:
        return None
    try:
        parsed = datetime.fromisoformat(when) if isinstance(when, str) else when
        moment = parsed if isinstance(parsed, datetime) else datetime.combine(parsed, time())
        _seconds(moment)  # refuses a year that the system cannot count in seconds
    except (ValueError, TypeError, OverflowError):
        raise ValueError(f"{name} must be a date, such as 2024-06-30 or 2024-06-30T18:00, not {when!r}.") from None
    return moment


def _seconds(moment: datetime) -> float:
    """Windows knows no local time before 1970, so that of 1971 stands in."""
    try:
        return moment.timestamp()
    except OSError:
        return moment.replace(tzinfo=datetime(1971, 1, 1).astimezone().tzinfo).timestamp()


def _is_from_before(record: Record, limit: datetime) -> bool:
    """A limit without a zone is a time on the camera's clock. Where the file does not give that, ours stands in."""
    with suppress(ValueError, OverflowError, OSError):
        captured = datetime.fromisoformat(record.captured)
        if limit.tzinfo is None and not record.captured.endswith("Z"):
            return captured.replace(tzinfo=None) < limit
        return _seconds(captured) < _seconds(limit)
    return record.stamp.modified_ns / 1e9 < _seconds(limit)
