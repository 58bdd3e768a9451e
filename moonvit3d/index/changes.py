"""Compares the files on disk with the records of an index: by size and modification time, and then by content."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from moonvit3d._utils.console import progress_bar
from moonvit3d.index.locations import folders_of
from moonvit3d.index.parts import Entry, Record, Stamp
from moonvit3d.index.store import Store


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


@dataclass
class Changes:
    # Stamps are taken before reading, so a file that changes meanwhile is done again by the next run.
    to_check: dict[str, Stamp] = field(default_factory=dict)  # new, changed, or without a hash
    gone: set[str] = field(default_factory=set)  # known to be deleted
    missing: set[str] = field(default_factory=set)  # absent, but perhaps only unplugged
    unchanged: int = 0
    failures: dict[str, str] = field(default_factory=dict)
    # From `reuse_rows`:
    reused: int = 0
    to_embed: dict[str, Record] = field(default_factory=dict)  # without a hash, if none was needed yet
    copies: dict[str, dict[str, Stamp]] = field(default_factory=dict)  # of the files in `to_embed`


def find_changes(records: Mapping[str, Record], found: Iterable[str], were_missing: Collection[str]) -> Changes:
    changes, absent, present = Changes(), set[str](), set[str]()
    for path, record in records.items():
        try:
            stamp = stamp_of(path)
        except (FileNotFoundError, NotADirectoryError):
            absent.add(path)
            continue
        except OSError:  # out of reach for now, which is no reason to lose its rows
            changes.unchanged += 1
            continue
        present.add(path)
        if stamp == record.stamp and record.sha256:
            changes.unchanged += 1
        else:
            changes.to_check[path] = stamp
    changes.gone = _known_to_be_gone(absent, present, set(were_missing))
    changes.missing = absent - changes.gone

    new = [path for path in found if path not in records]
    seen = {os.path.realpath(path) for path in records if path not in absent} if new else set()
    for path in new:
        if (real := os.path.realpath(path)) not in seen:  # a link to a file that is known by another name
            seen.add(real)
            try:
                changes.to_check[path] = stamp_of(path)
            except OSError as error:
                changes.failures[path] = f"{path}: cannot be opened ({error.strerror}). Check that it is no dead link."
    return changes


def _known_to_be_gone(absent: set[str], present: set[str], were_missing: set[str]) -> set[str]:
    """A file's folder must be there, which only another indexed file in it proves: a mount point may hold strays.

    A stray gets indexed in its turn, so a file that was missing before needs a witness that came back.
    """
    if not absent:
        return set()
    there, back = (
        {folder for path in paths for folder in folders_of(path)} for paths in (present, present & were_missing)
    )
    return {
        path
        for path in absent
        if next(folders_of(path)) in (back if path in were_missing else there) and not os.path.lexists(path)
    }


def reuse_rows(store: Store, changes: Changes, *, progress: bool) -> None:
    """Gives each touched, moved or copied file the rows of its content, and leaves the rest in `to_embed`.

    Only a file with the size of another is read here, so a first run starts to embed at once.
    """
    sizes = Counter(stamp.size for stamp in changes.to_check.values())
    sizes.update(record.stamp.size for record in store.records.values())
    to_hash, hashes = {path: stamp.size for path, stamp in changes.to_check.items() if sizes[stamp.size] > 1}, {}
    with progress_bar("Comparing", sum(to_hash.values()), show=progress and bool(to_hash)) as advance:
        for path, size in to_hash.items():
            hashes[path] = sha256_of(path)
            advance(size)

    records, sources = dict(store.records), _find_sources(store.records, changes, hashes)
    may_be_renamed, done = changes.gone | _moved_with_their_folder(changes.missing, set(sources.values())), set()
    # Part by part, so that each is read and written about once. A renamed file comes after its copies.
    for source, paths in _by_source(sources, store.part_of):
        if store.records.get(source) != records[source]:  # it has been given other rows meanwhile
            continue
        record, rows = store.get(source)
        for path in paths:
            is_rename = source in may_be_renamed and path == paths[-1]
            entry = Entry(record._replace(stamp=changes.to_check[path], sha256=hashes.get(path)), rows)
            store.put(path, entry, renamed_from=source if is_rename else None)
            changes.unchanged += source == path
            changes.reused += source != path
        done.update(paths)
        if source in may_be_renamed:
            changes.gone.discard(source)
            changes.missing.discard(source)
    store.commit()

    originals: dict[str, str] = {}  # hash -> the first new file that has it
    for path, stamp in changes.to_check.items():
        if path not in done:
            if (sha256 := hashes.get(path)) and originals.setdefault(sha256, path) != path:
                changes.copies.setdefault(originals[sha256], {})[path] = stamp
            else:
                changes.to_embed[path] = Record(stamp, sha256)


def _find_sources(records: Mapping[str, Record], changes: Changes, hashes: Mapping[str, str | None]) -> dict[str, str]:
    """The committed file with each one's content: itself, else one that is absent, which makes it a move, else any."""
    absent = changes.gone | changes.missing
    by_hash, moved = {record.sha256: path for path, record in records.items() if record.sha256}, defaultdict(list)
    for path in sorted(absent, key=lambda path: (path in changes.gone, path)):
        # Version 1 has no hashes, but a move keeps the name, the size and the time.
        moved[records[path].sha256 or (PurePath(path).name, records[path].stamp)].append(path)

    sources = {}
    for path, stamp in changes.to_check.items():
        own, sha256 = records.get(path), hashes.get(path)
        if own and (own.sha256 == sha256 if own.sha256 else own.stamp == stamp):
            sources[path] = path
        elif sha256 and moved.get(sha256):
            sources[path] = moved[sha256].pop()
        elif sha256 in by_hash:
            sources[path] = by_hash[sha256]
        elif len(namesakes := moved.get((PurePath(path).name, stamp), [])) == 1:
            sources[path] = namesakes[0]
    return sources


def _moved_with_their_folder(missing: set[str], found_elsewhere: set[str]) -> set[str]:
    """A copy of a few files from an unplugged drive is no move."""
    folder_of = {path: next(folders_of(path)) for path in missing}
    files, found = Counter(folder_of.values()), Counter(folder_of[path] for path in missing & found_elsewhere)
    return {path for path in missing & found_elsewhere if 2 * found[folder_of[path]] > files[folder_of[path]]}


def _by_source(sources: Mapping[str, str], part_of: Mapping[str, str]) -> list[tuple[str, list[str]]]:
    paths = defaultdict(list)
    for path, source in sources.items():
        paths[source].append(path)
    return sorted(paths.items(), key=lambda item: part_of[item[0]])
