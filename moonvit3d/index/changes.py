"""Compares the files on disk with the records of an index: by size and modification time, and then by content."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC
from pathlib import Path, PurePath

from moonvit3d._utils.console import progress_bar
from moonvit3d.errors import MediaError
from moonvit3d.index.records import Entry, Record, Stamp
from moonvit3d.index.store import Store
from moonvit3d.media import Source, open_media


def stamp_of(path: str) -> Stamp:
    status = os.stat(path)  # noqa: PTH116 (pathlib would double a run with nothing to do)
    return Stamp(status.st_size, status.st_mtime_ns)


def sha256_of(path: str) -> str | None:
    """None for what cannot be read, which is reported when its turn to be embedded comes."""
    with suppress(OSError):
        if Path(path).is_file():  # a pipe would block
            with Path(path).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def described(record: Record, source: Source, fallback: str) -> Record:
    """With the file's duration and date. A date ends in Z if the file does not say what the camera's clock showed."""
    captured = source.captured.isoformat() if source.captured else ""
    if source.captured and source.captured.tzinfo is UTC:
        captured = captured.replace("+00:00", "Z")
    return record._replace(duration=source.duration, captured=captured or fallback, outdated_date=False)


def dated(record: Record, path: str, *, is_copy: bool = True) -> Record:
    """The record for a file with this content. A move or a copy that left its sidecar behind keeps the date."""
    with suppress(MediaError), open_media(path, quiet=True) as source:
        return described(record, source, record.captured if is_copy else "")
    return record


@dataclass
class Changes:
    # Stamps are taken before reading, so a file that changes meanwhile is done again by the next run.
    to_check: dict[str, Stamp] = field(default_factory=dict)  # new or changed, or with a record that lacks something
    missing: set[str] = field(default_factory=set)
    failures: dict[str, str] = field(default_factory=dict)


def find_changes(records: Mapping[str, Record], found: Iterable[str], is_given: Callable[[str], bool]) -> Changes:
    """A file that has changed outside the paths given keeps its rows, since another volume may be mounted there."""
    changes, present = Changes(), []
    for path, record in records.items():
        try:
            stamp = stamp_of(path)
        except OSError as error:  # any other error does not show that the file is absent
            changes.missing.update([path] if isinstance(error, FileNotFoundError | NotADirectoryError) else [])
            continue
        present.append(path)
        if stamp != record.stamp and record.size is not None and not is_given(path):
            changes.missing.update([path] if stamp.size != record.size else [])
        elif stamp != record.stamp or not record.sha256 or record.outdated_rows or record.outdated_date:
            changes.to_check[path] = stamp

    new = [path for path in found if path not in records]
    seen = set(map(os.path.realpath, present)) if new else set()
    for path in new:
        if (real := os.path.realpath(path)) not in seen:  # a link to a file that is known by another name
            seen.add(real)
            try:
                changes.to_check[path] = stamp_of(path)
            except OSError as error:
                changes.failures[path] = f"{path}: cannot be opened ({error.strerror}). Check that it is no dead link."
    return changes


def reuse_rows(store: Store, changes: Changes, *, progress: bool) -> tuple[set[str], dict[str, Record]]:
    """Give each touched, moved or copied file the rows of its content. A missing file hands them over, and is gone.

    Returns the files that got another file's rows, and those whose content has none, each with a bare record.
    """
    records, hashes = dict(store.records), _hashes(store.records, changes.to_check, progress)
    sources, takers = _find_sources(records, changes, hashes), defaultdict(list)
    for path, source in sources.items():
        takers[source].append(path)
    reused, unknown = set[str](), {path: Record(stamp, hashes.get(path)) for path, stamp in changes.to_check.items()}

    # A file that is itself about to get other rows gives its own away first. Otherwise the order is by part, so
    # that each is read and written about once.
    for source in sorted(takers, key=lambda path: (sources.get(path, path) == path, store.part_of[path])):
        if store.records[source].sha256 != records[source].sha256:
            continue
        (record, rows), paths = store.get(source), takers[source]
        for path in paths:
            own = record._replace(stamp=changes.to_check[path], sha256=hashes.get(path))
            is_rename = source in changes.missing and path not in records and path == paths[-1]
            if path != source or own != record or own.outdated_date:
                entry = Entry(dated(own, path, is_copy=path != source), rows)
                store.put(path, entry, renamed_from=source if is_rename else None)
            del unknown[path]
        reused.update(path for path in paths if path != source)
    store.commit()

    handed_over = changes.missing & {sources[path] for path in reused}
    changes.missing -= handed_over
    for path in handed_over & store.records.keys():  # renamed onto a known path, so the rows are in another part now
        store.remove(path)
    store.commit()
    return reused, unknown


def with_content_of(files: Iterable[str], records: Mapping[str, Record]) -> set[str]:
    """The paths of those records whose content is in one of these files."""
    sizes, contents = {record.size for record in records.values()}, set[object]()
    for path in files:
        with suppress(OSError):
            if (stamp := stamp_of(path)).size in sizes:
                contents |= {sha256_of(path), (PurePath(path).name, stamp)}
    return {path for path, record in records.items() if _content(path, record) in contents}


def _content(path: str, record: Record) -> object:
    """A file without a hash is known by its name, size and time, which a move keeps."""
    return record.sha256 or (PurePath(path).name, record.stamp)


def _hashes(records: Mapping[str, Record], stamps: Mapping[str, Stamp], progress: bool) -> dict[str, str | None]:
    """Only a file with the size of another is read, so a first run starts to embed at once."""
    hashes = {path: own.sha256 for path, stamp in stamps.items() if (own := records.get(path)) and own.stamp == stamp}
    sizes = Counter(stamp.size for stamp in (*stamps.values(), *(record.stamp for record in records.values())))
    to_read = {path: stamp.size for path, stamp in stamps.items() if sizes[stamp.size] > 1 and not hashes.get(path)}
    with progress_bar("Comparing", sum(to_read.values()), show=progress and bool(to_read)) as advance:
        for path, size in to_read.items():
            hashes[path] = sha256_of(path)
            advance(size)
    return hashes


def _find_sources(records: Mapping[str, Record], changes: Changes, hashes: Mapping[str, str | None]) -> dict[str, str]:
    """For each file, a committed one with its content: itself, else one that is missing, else any."""
    current = {record.sha256 for record in records.values() if record.sha256 and not record.outdated_rows}
    usable = {path: own for path, own in records.items() if not (own.outdated_rows and own.sha256 in current)}
    by_hash, missing = {record.sha256: path for path, record in usable.items() if record.sha256}, defaultdict(list)
    for path in sorted(changes.missing & usable.keys()):
        missing[_content(path, usable[path])].append(path)

    sources = {}
    for path, stamp in changes.to_check.items():
        own, sha256 = usable.get(path), hashes.get(path)
        if own and (own.sha256 == sha256 if own.sha256 else own.stamp == stamp):
            sources[path] = path
        elif sha256 and missing.get(sha256):
            sources[path] = missing[sha256].pop()
        elif sha256 in by_hash:
            sources[path] = by_hash[sha256]
        elif len(namesakes := missing.get((PurePath(path).name, stamp), [])) == 1:
            sources[path] = namesakes[0]
    return sources
