"""The folder of an index. Stopped at any point it is a valid index, in which each file has its old rows or its new.

That holds because renaming a part into place is the only commit, and a file's new rows go into the part with its old.
"""

import json
import math
import re
import time
import zlib
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from moonvit3d._utils.atomic import atomic_file
from moonvit3d.index import cache
from moonvit3d.index.locations import Relocation, check_globs, composed, folders_of
from moonvit3d.index.parts import DECODING_ERRORS, FORMAT_VERSION, Entry, IndexSettings, Part, Record, write_part

PART_ROWS = 4096  # no part is given more files once it has this many rows
COMMIT_SECONDS = 10.0  # the most finished work that a kill can lose
HEADERS = ("part-000000.parquet", "part-000000-spare.parquet")
_MERGED_PARTS = 4  # this many of about one size become one
_FREE_MERGE_ROWS = 1024  # a larger merge waits for a run that adds a quarter as much
_STORED = ("parts", "last_part", "roots", "exclusions", "failures", "missing")


class DamagedPartError(ValueError):
    def __init__(self, path: Path, state: str = "is damaged") -> None:
        super().__init__(f"{path}: {state}. Run `moonvit3d index -o {path.parent}`, which saves what it can.")


@dataclass
class IndexHeader:
    """What concerns the whole index. It is stored twice, in two parts without rows."""

    settings: IndexSettings
    parts: list[str] = field(default_factory=list)  # names, so that a deleted part is noticed
    last_part: int = 0  # no number is used twice, since a search may be about to open the earlier part
    roots: list[str] = field(default_factory=list)  # the paths that runs were given
    exclusions: dict[str, bool] = field(default_factory=dict)  # glob -> whether it removes rows that exist
    failures: dict[str, str] = field(default_factory=dict)  # path -> cause
    missing: list[str] = field(default_factory=list)  # files whose whole folder vanished
    location: str | None = None  # where the index was when these paths were right
    # As it was read:
    version: int = FORMAT_VERSION
    damaged: list[str] = field(default_factory=list)
    is_lost: bool = False  # both copies are damaged, and the settings come from another part

    def relocate(self, folder: Path, moved_files: Collection[str]) -> None:
        """Brings the paths up to date, given the present paths of the files that moved with the index."""
        relocation = Relocation(self.location, folder)
        places = {*moved_files, *(parent for path in moved_files for parent in folders_of(path))}
        roots = {root: relocation.locate_root(root, places) for root in self.roots}
        for old, new in ((composed(old.lower()), composed(new.lower())) for old, new in roots.items()):
            inside = {glob: removes for glob, removes in self.exclusions.items() if glob.startswith(f"{old}/")}
            self.exclusions |= {new + glob.removeprefix(old): removes for glob, removes in inside.items()}
        self.roots, self.location = list(dict.fromkeys(roots.values())), str(folder)
        now = relocation.locate_all([*self.failures, *self.missing], self.roots)
        self.failures = {now[path]: cause.replace(path, now[path]) for path, cause in self.failures.items()}
        self.missing = [now[path] for path in self.missing]


def read_header(folder: Path) -> IndexHeader | None:
    """None if there is no index."""
    found, damaged = dict[str, IndexHeader | None](), list[str]()
    for name in HEADERS:
        with suppress(FileNotFoundError, NotADirectoryError):
            found[name] = _to_header(part := _open_own(folder / name))
            damaged += [name] if part.has_checksum and not part.is_intact else []
    if header := next(filter(None, found.values()), None):
        expected = HEADERS if header.version == FORMAT_VERSION and found.get(HEADERS[0]) is None else found
        header.damaged = [name for name in expected if found.get(name) is None or name in damaged]
        return header

    names = sorted(list_parts(folder, []), key=lambda name: -(folder / name).stat().st_mtime_ns)
    for name in names:
        if header := _to_header(_open_own(folder / name)):
            exclusions = dict.fromkeys(header.exclusions, False)  # they may have been lifted since
            header = replace(header, exclusions=exclusions, damaged=list(found) or [HEADERS[0]], is_lost=True)
            for values in _old_header_copies(folder / HEADERS[0]):
                header.roots += [root for root in values["roots"] if root not in header.roots]
                header.exclusions |= values["exclusions"]
            return header
    if found or names:
        raise ValueError(f"{folder}: every part of it is damaged. Restore it, or index into another folder.")
    return None


def require_header(folder: Path) -> IndexHeader:
    if (header := read_header(folder)) is None:
        raise ValueError(f"{folder}: holds no index. Build one with `moonvit3d index`.")
    return header


def _open_own(path: Path) -> Part:
    if (part := Part(path)).is_foreign and not (path.parent / HEADERS[1]).exists():
        raise ValueError(f"{path}: is not part of a moonvit3d index. Use a folder of the index's own.")
    return part


def _to_header(part: Part) -> IndexHeader | None:
    """None if its metadata cannot be trusted."""
    with suppress(*DECODING_ERRORS):
        if part.version == 2 and part.content[4:19] == b"moonvit3d.arrow":
            is_sound = part.old_copy().schema.metadata.items() <= part.metadata.items()
        else:
            is_sound = part.is_old or part.is_metadata_intact()
        if not is_sound:
            return None
        settings, location = part.settings(), part.value("location")
        if (source := settings.model.source) and Path(source).is_absolute() and not Path(source).exists():
            source = Relocation(location, part.path.parent).locate(source)
        stored = {name: value for name in _STORED if (value := part.value(name))}
        if part.version == 2:
            stored |= _split_old_roots(stored.get("roots", {}))
        settings = replace(settings, model=replace(settings.model, source=source))
        return IndexHeader(settings, **stored, location=location, version=part.version)
    return None


def _split_old_roots(roots: dict[str, list[str]]) -> dict[str, Any]:
    """Version 2 has exclusions for each root, which left earlier rows in place."""
    globs = check_globs("exclude", [glob for own in roots.values() for glob in own])
    return {"roots": list(roots), "exclusions": dict.fromkeys(globs, False)}


def _old_header_copies(path: Path) -> list[dict[str, Any]]:
    """What can be read of the two copies of the roots in a damaged header of version 2."""
    copies = []
    for is_copy in (False, True):
        with suppress(*DECODING_ERRORS):
            metadata = Part(path).old_copy().schema.metadata if is_copy else Part(path).metadata
            copies.append(_split_old_roots(json.loads(metadata[b"roots"])))
    return copies


def list_parts(folder: Path, listed: list[str]) -> list[str]:
    """The names in `listed`, and then any other parts that may hold rows, an original before its copy."""
    others = {path.name for path in folder.glob("part-*.parquet")} - {*HEADERS, *listed}
    return [*listed, *sorted(others, key=lambda name: (len(name), name))]


def open_part(folder: Path, name: str, header: IndexHeader) -> tuple[Part, str | None]:
    """A part, which must belong with the others, and the location that it was written at."""
    part = Part(folder / name)
    if part.is_foreign and name not in header.parts:
        raise ValueError(f"{part.path}: is not part of a moonvit3d index. Use a folder of the index's own.")
    if (own := _to_header(part) if not part.is_intact else IndexHeader(part.settings())) is None:
        return part, header.location
    if own.settings.key != header.settings.key and (name not in header.parts or part.is_intact):
        raise ValueError(f"{part.path}: was built by {own.settings}, unlike the other parts. Move it out.")
    return part, part.value("location")


class Store:
    """Opening one checks every part and changes nothing. To write, hold the folder's lock and `repair` first.

    Attributes:
        records: The committed files, by the paths that they have now. The header's paths are updated too.
        part_of: The name of the part that holds each. Where several do, the first one counts.
        rows: The number of rows that count, by part.
        damaged: The names of the parts that are damaged or missing.
        lost: The files that those parts name, and that have no rows left.
        version: The oldest format version of any part.
    """

    def __init__(self, folder: Path, header: IndexHeader) -> None:
        self.folder, self.header = folder, header
        self.records: dict[str, Record] = {}
        self.part_of: dict[str, str] = {}
        self.rows: dict[str, int] = {}
        self.damaged, self.version = list(header.damaged), header.version
        self._outdated: dict[str, dict[str, str]] = {}  # parts to write again: stored path -> present path
        self._incomplete: list[str] = []
        self._pending: dict[str | None, dict[str, Entry | None]] = defaultdict(dict)  # by part; None removes a file
        self._pending_rows = self._added_rows = 0
        self._last_commit = time.monotonic()
        self._last_read: tuple[str, dict[str, Entry]] | None = None
        self._saved = None if header.damaged or header.version < FORMAT_VERSION else asdict(header)
        self._read_catalog()

    def _read_catalog(self) -> None:
        header, stored = self.header, {}
        paths_at, named = defaultdict[str | None, list[str]](list), list[tuple[str | None, str]]()
        for name in list_parts(self.folder, header.parts):
            header.last_part = max(header.last_part, *map(int, re.findall(r"^part-(\d+)\.", name)), 0)
            try:
                part, location = open_part(self.folder, name, header)
            except FileNotFoundError:
                self.damaged += [name] if name in header.parts else []
                continue
            if part.is_intact:
                files = part.records()
            else:
                entries, is_whole = part.read(header.settings)
                files = {path: (entry.record, len(entry.rows.vectors)) for path, entry in entries.items()}
                self.damaged += [] if is_whole and not part.has_checksum else [name]
                self._incomplete += [] if is_whole else [name]
                named += [(location, path) for path in part.named_files()]
            stored[name] = files, location, part.is_intact
            paths_at[location] += files
            self.version = min(self.version, part.version or FORMAT_VERSION)

        # The locations differ if the first run after a move was stopped.
        relocations = {location: Relocation(location, self.folder) for location in paths_at}
        moved = [now for at, own in paths_at.items() for path in own if (now := relocations[at].locate(path)) != path]
        header.relocate(self.folder, moved)
        located = {at: relocations[at].locate_all(own, header.roots) for at, own in paths_at.items()}
        for name, (files, location, is_intact) in stored.items():
            kept, self.rows[name] = {}, 0
            for stored_path, (record, rows) in files.items():
                if (path := located[location][stored_path]) not in self.records:
                    kept[stored_path], self.records[path], self.part_of[path] = path, record, name
                    self.rows[name] += rows
            if not (is_intact and kept) or location != str(self.folder) or len(kept) < len(files):
                self._outdated[name] = kept
        self.lost = sorted({relocations[at].locate(path) for at, path in named} - self.records.keys())

    def repair(self) -> list[Path]:
        """Upgrades old parts, stores present paths, drops copied rows and salvages. Gives what was set aside."""
        unreadable = [name for name in self.header.damaged if self.header.is_lost and (self.folder / name).exists()]
        aside = [self._set_aside(name) for name in unreadable + self._incomplete]
        self.save_header()  # first, so that an earlier release refuses a half-upgraded index
        for name, kept in self._outdated.items():
            entries = self._read(name)
            self._write(name, {path: entries[stored_path] for stored_path, path in kept.items()})
        return aside

    def _set_aside(self, name: str) -> Path:
        """Beside the index, since Polars reads every file in its folder."""
        content = (self.folder / name).read_bytes()
        path = Path(f"{self.folder}.damaged", f"{zlib.crc32(content):08x}-{name}")
        with atomic_file(path) as staged:
            staged.write_bytes(content)
        return path

    def get(self, path: str) -> Entry:
        """As it was last committed."""
        return self._read(self.part_of[path])[path]

    def put(self, path: str, entry: Entry, *, renamed_from: str | None = None) -> None:
        self._pending[self.part_of.get(path) or self.part_of.get(renamed_from or path)][path] = entry
        self._pending_rows += len(entry.rows.vectors)
        if renamed_from:
            self.remove(renamed_from)
        if self._pending_rows >= PART_ROWS or time.monotonic() - self._last_commit > COMMIT_SECONDS:
            self.commit()

    def remove(self, path: str) -> None:
        if path in self.part_of:
            self._pending[self.part_of[path]][path] = None

    def commit(self) -> None:
        """New files go into a new part, so the cost follows what is added. Parts that only lose files come last."""
        pending, self._pending, self._pending_rows = self._pending, defaultdict(dict), 0
        for held_by, changes in sorted(pending.items(), key=lambda item: not any(item[1].values())):
            if held_by is None:
                self.header.last_part += 1
            name = held_by or f"part-{self.header.last_part:06d}.parquet"
            entries = (self._read(name) if held_by else {}) | changes
            self._write(name, {path: entry for path, entry in entries.items() if entry})
            self._added_rows += 0 if held_by else self.rows[name]
            for path in [path for path, entry in changes.items() if entry is None]:
                del self.records[path], self.part_of[path]
        while None in pending and self._merge_small_parts():
            pass
        self._last_commit = time.monotonic()

    def _merge_small_parts(self) -> bool:
        """Each row is so written a few times in all. Until the others are deleted, their rows are there twice."""
        tiers = defaultdict(list)
        for name, rows in sorted(self.rows.items()):
            tiers[int(math.log(max(rows, 1), _MERGED_PARTS))].append(name)
        most_rows = min(PART_ROWS, max(_FREE_MERGE_ROWS, _MERGED_PARTS * self._added_rows))
        for names in (tier[:_MERGED_PARTS] for tier in tiers.values() if len(tier) >= _MERGED_PARTS):
            if sum(self.rows[name] for name in names) <= most_rows:
                self._write(names[0], {path: entry for name in names for path, entry in self._read(name).items()})
                self._delete(names[1:])
                return True
        return False

    def save_header(self) -> None:
        header = self.header
        header.parts = sorted(self.rows)
        if asdict(header) != self._saved or not all((self.folder / name).exists() for name in HEADERS):
            for name in HEADERS if header.version < FORMAT_VERSION else reversed(HEADERS):
                write_part(self.folder / name, header.settings, {}, **{key: getattr(header, key) for key in _STORED})
            self._saved = asdict(header)

    def _read(self, name: str) -> dict[str, Entry]:
        if self._last_read is None or self._last_read[0] != name:
            entries, is_whole = Part(self.folder / name).read(self.header.settings)
            if not is_whole and name not in self._incomplete:
                raise DamagedPartError(self.folder / name)
            self._last_read = name, entries
        return self._last_read[1]

    def _write(self, name: str, entries: dict[str, Entry]) -> None:
        if not entries:
            self._delete([name])
            return
        write_part(self.folder / name, self.header.settings, entries, exclusions=self.header.exclusions)
        cache.forget(self.folder / name)
        self.rows[name], self._last_read = sum(len(entry.rows.vectors) for entry in entries.values()), None
        for path, entry in entries.items():
            self.records[path], self.part_of[path] = entry.record, name

    def _delete(self, names: list[str]) -> None:
        for name in names:
            del self.rows[name]
        self.save_header()
        for name in names:
            (self.folder / name).unlink()
            cache.forget(self.folder / name)
