"""The files in an index, and changes to them. Wherever it is stopped, each file has its old rows or its new ones.

That holds because renaming a part into place is the only commit, and new rows go into the part that has the old ones.
"""

import math
import os
import re
import time
from collections import defaultdict
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

from moonvit3d._utils.atomic import atomic_file
from moonvit3d._utils.files import when_free
from moonvit3d.index.header import HEADERS, IndexHeader, was_merged_away
from moonvit3d.index.locations import Relocation, lies_under
from moonvit3d.index.parts import FORMAT_VERSION, Entry, Record, crc32, write_part
from moonvit3d.index.versions import load_part

PART_ROWS = 4096  # no part is given more files once it has this many rows
COMMIT_SECONDS = 10.0  # the most finished work that a kill can lose
_MERGED_PARTS = 4  # this many of about one size become one
_FREE_MERGE_ROWS = 1024  # a merge of more rows waits for a run that adds at least a quarter as many


class _Checked(NamedTuple):
    """What a part was found to hold, under the paths that it stores."""

    files: dict[str, tuple[Record, int]]  # those that verify, each with its number of rows
    lost: set[str]  # those that do not verify
    relocation: Relocation
    is_current: bool  # it is intact, in today's format, and was written where it is now


class Store:
    """Opening one checks every part and changes nothing. To write, hold the folder's lock and `repair` first."""

    def __init__(self, header: IndexHeader) -> None:
        self.folder, self.header = header.folder, header
        self.records: dict[str, Record] = {}  # the committed files, by the paths that they have now
        self.part_of: dict[str, str] = {}  # the name of the part that holds each file. If several do, the first
        self.rows: dict[str, int] = {}  # by part, leaving out those of files that an earlier part holds
        self.damaged = list(header.damaged)  # the names of the parts that are damaged or missing
        self.version = header.version  # the oldest of any part
        self._to_rewrite: dict[str, dict[str, str]] = {}  # by part: stored path -> present path
        self._incomplete: list[str] = []  # parts with rows that do not verify
        self._pending: dict[str | None, dict[str, Entry | None]] = defaultdict(dict)  # by part; None removes a file
        self._pending_rows = self._added_rows = 0
        self._last_commit = time.monotonic()
        self._last_read: tuple[str, dict[str, Entry]] | None = None
        self._saved = None if header.damaged or header.version < FORMAT_VERSION else deepcopy(header)

        paths = header.part_paths()
        numbers = [int(match[1]) for path in paths if (match := re.match(r"part-(\d+)\.", path.name))]
        header.last_part = max([header.last_part, *numbers])
        parts = {path.name: part for path in paths if (part := self._check(path))}
        moved = [
            now
            for part in parts.values()
            for path, (record, _) in part.files.items()
            if (now := part.relocation.locate(path, size=record.size)) != path
        ]
        old_roots = header.roots
        header.relocate(moved)
        for name, part in parts.items():
            self._add(name, part)
        # A root that has moved stays listed under its old path too while files are missing there, to be pruned.
        left = [root for root in old_roots if root not in header.roots and not os.path.lexists(root)]
        header.roots += [root for root in left if any(lies_under(path, {root}) for path in self.records)]
        named = {part.relocation.locate(path, header.roots) for part in parts.values() for path in part.lost}
        self.lost = sorted(named - self.records.keys())  # files whose rows were all damaged

    def _check(self, path: Path) -> _Checked | None:
        try:
            part = self.header.open_part(path)
        except FileNotFoundError:
            if was_merged_away(path):
                raise
            self.damaged.append(path.name)
            return None
        self.version = min(self.version, part.version if part.settings else FORMAT_VERSION)
        if part.is_intact:
            is_current = part.version == FORMAT_VERSION and part.values.get("location") == str(self.folder)
            return _Checked(part.records(), set(), part.relocation, is_current)
        entries, is_whole = part.read(self.header.settings)
        self.damaged += [path.name] if part.fails_checksum or not is_whole else []
        self._incomplete += [] if is_whole else [path.name]
        files = {name: (entry.record, len(entry.rows.vectors)) for name, entry in entries.items()}
        return _Checked(files, set(part.named_files()) - files.keys(), part.relocation, is_current=False)

    def _add(self, name: str, part: _Checked) -> None:
        kept, self.rows[name] = {}, 0
        for stored_path, (record, rows) in part.files.items():
            if (path := part.relocation.locate(stored_path, self.header.roots, record.size)) not in self.records:
                kept[stored_path], self.records[path], self.part_of[path] = path, record, name
                self.rows[name] += rows
        if not (part.is_current and kept and len(kept) == len(part.files)):
            self._to_rewrite[name] = kept

    def repair(self) -> list[Path]:
        """Write again each part that is old, moved, copied or damaged. Gives the copies that were set aside."""
        unreadable = [name for name in self.header.damaged if self.header.is_lost and (self.folder / name).exists()]
        aside = [self._set_aside(name) for name in unreadable + self._incomplete]
        self.save_header()  # first, so that an earlier release refuses a half-upgraded index
        for name, kept in self._to_rewrite.items():
            entries = self._read(name)
            self._write(name, {path: entries[stored_path] for stored_path, path in kept.items()})
        return aside

    def _set_aside(self, name: str) -> Path:
        """Copy a part to a folder beside the index, since Polars reads every file inside it."""
        content = (self.folder / name).read_bytes()
        path = Path(f"{self.folder}.damaged", f"{crc32([content]):08x}-{name}")
        with atomic_file(path) as staged:
            staged.write_bytes(content)
        return path

    def get(self, path: str) -> Entry:
        """As it was last committed."""
        return self._read(self.part_of[path])[path]

    def put(self, path: str, entry: Entry, *, renamed_from: str | None = None) -> None:
        """With `renamed_from`, a new path takes the place of that one in a single commit."""
        self._pending[self.part_of.get(renamed_from or path)][path] = entry
        self._pending_rows += len(entry.rows.vectors)
        if renamed_from:
            self.remove(renamed_from)
        if self._pending_rows >= PART_ROWS or time.monotonic() - self._last_commit > COMMIT_SECONDS:
            self.commit()

    def remove(self, path: str) -> None:
        self._pending[self.part_of[path]][path] = None

    def commit(self) -> None:
        """New files go into a new part, so the cost follows what is added."""
        pending, self._pending, self._pending_rows = self._pending, defaultdict(dict), 0
        for held_by, changes in pending.items():
            if held_by is None:
                self.header.last_part += 1
            name = held_by or f"part-{self.header.last_part:06d}.parquet"
            entries = (self._read(name) if held_by else {}) | changes
            self._write(name, {path: entry for path, entry in entries.items() if entry})
            self._added_rows += 0 if held_by else self.rows[name]
            for path in [path for path, entry in changes.items() if entry is None]:
                del self.records[path], self.part_of[path]
        while None in pending and self._merge_small_parts():  # only after a part was added
            pass
        self._last_commit = time.monotonic()

    def _merge_small_parts(self) -> bool:
        """Merge parts of like size, so that each row is written only a few times in all. False if there are none."""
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
        self.header.parts = sorted(self.rows)
        if self.header != self._saved or not all((self.folder / name).exists() for name in HEADERS):
            self.header.write()
            self._saved = deepcopy(self.header)

    def _read(self, name: str) -> dict[str, Entry]:
        if self._last_read is None or self._last_read[0] != name:
            part, settings = load_part(self.folder / name), self.header.settings
            self._last_read = name, part.read(settings)[0] if name in self._incomplete else part.read_all(settings)
        return self._last_read[1]

    def _write(self, name: str, entries: dict[str, Entry]) -> None:
        if not entries:
            self._delete([name])
            return
        write_part(self.folder / name, self.header.settings, entries, exclusions=self.header.exclusions)
        self.rows[name], self._last_read = sum(len(entry.rows.vectors) for entry in entries.values()), None
        for path, entry in entries.items():
            self.records[path], self.part_of[path] = entry.record, name

    def _delete(self, names: list[str]) -> None:
        for name in names:
            del self.rows[name]
        self.save_header()
        for name in names:
            when_free((self.folder / name).unlink)
