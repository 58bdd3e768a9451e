"""Writes to an index. Stopped at any point, the folder is a valid index, in which each file has its old or new rows.

That holds because a file's new rows go into the part that has its old ones, and a part is replaced in one step.
"""

import time
from collections import defaultdict
from itertools import count
from pathlib import Path

from moonvit3d.index.storage.catalog import Catalog
from moonvit3d.index.storage.entries import Entry
from moonvit3d.index.storage.header import Header
from moonvit3d.index.storage.parts import Part, part_name, write_part

PART_ROWS = 4096  # a part takes new files until it has this many rows
COMMIT_SECONDS = 10.0  # the most finished work that a kill can lose


class Store:
    """The caller holds the folder's lock. `catalog` follows what has been committed."""

    def __init__(self, folder: Path, header: Header) -> None:
        self.folder, self.header, self.catalog = folder, header, Catalog(folder, header)
        self._pending: dict[str, dict[str, Entry | None]] = defaultdict(dict)  # by part; None removes a file
        self._pending_rows: dict[str, int] = defaultdict(int)
        self._last_commit = time.monotonic()
        self._last_read: tuple[str, dict[str, Entry]] | None = None

    def repair(self) -> None:
        """Upgrades version 1, stores the present paths of an index that has moved, and drops copied rows."""
        self.header.write(self.folder)  # first, so that an earlier release refuses a half-upgraded index
        for name, kept in self.catalog.outdated.items():
            if kept or name in self.header.parts:
                entries = self._read(name)
                self._write(name, {path: entries[stored_path] for stored_path, path in kept.items()})
            else:
                (self.folder / name).unlink()
                del self.catalog.rows[name]
        self.catalog.outdated.clear()

    def get(self, path: str) -> Entry:
        """As it was last committed."""
        return self._read(self.catalog.part_of[path])[path]

    def put(self, path: str, entry: Entry, *, renamed_from: str | None = None) -> None:
        part_of = self.catalog.part_of
        name = part_of.get(path) or part_of.get(renamed_from or path) or self._part_with_room()
        self._pending[name][path] = entry
        self._pending_rows[name] += len(entry.rows.vectors)
        if renamed_from:
            self.remove(renamed_from)
        if sum(self._pending_rows.values()) >= PART_ROWS or time.monotonic() - self._last_commit > COMMIT_SECONDS:
            self.commit()

    def remove(self, path: str) -> None:
        if path in self.catalog.part_of:
            self._pending[self.catalog.part_of[path]][path] = None

    def commit(self) -> None:
        pending, self._pending, self._pending_rows = self._pending, defaultdict(dict), defaultdict(int)
        for name, changes in pending.items():
            entries = (self._read(name) if name in self.catalog.rows else {}) | changes
            self._write(name, {path: entry for path, entry in entries.items() if entry})
            for path, entry in changes.items():
                if entry:
                    self.catalog.records[path], self.catalog.part_of[path] = entry.record, name
                else:
                    del self.catalog.records[path], self.catalog.part_of[path]
        self._last_commit = time.monotonic()

    def save_header(self, *, damage_is_redone: bool = False) -> None:
        """A damaged part stays until its files have been redone, so that a run that is stopped does not forget them."""
        missing = [name for name in self.catalog.damaged if name in self.header.parts and not damage_is_redone]
        self.header.parts = sorted([*self.catalog.rows, *missing])
        self.header.write(self.folder)
        for name in self.catalog.damaged if damage_is_redone else []:
            (self.folder / name).unlink(missing_ok=True)

    def _part_with_room(self) -> str:
        """Parts are never deleted for being empty, since a search may be about to open them. They are filled again."""
        for name in map(part_name, count(1)):
            rows = self.catalog.rows.get(name, 0) + self._pending_rows.get(name, 0)
            if rows < PART_ROWS and name not in self.catalog.damaged:
                break
        return name

    def _read(self, name: str) -> dict[str, Entry]:
        if self._last_read is None or self._last_read[0] != name:
            self._last_read = name, Part(self.folder / name).entries()
        return self._last_read[1]

    def _write(self, name: str, entries: dict[str, Entry]) -> None:
        write_part(self.folder / name, self.header.settings, entries)
        self.catalog.rows[name] = sum(len(entry.rows.vectors) for entry in entries.values())
        self._last_read = None
