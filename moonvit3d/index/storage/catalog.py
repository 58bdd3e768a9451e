"""Which files an index holds, and in which parts. Reading it checks every part, and changes nothing."""

from collections import defaultdict
from pathlib import Path

from moonvit3d.index.storage.entries import Record
from moonvit3d.index.storage.header import Header, list_parts, open_part
from moonvit3d.index.storage.parts import DamagedPartError
from moonvit3d.index.storage.relocation import Relocation


class Catalog:
    """Paths are those that the files have now. The header's are brought up to date too, in memory.

    Attributes:
        records: By path.
        part_of: The name of the part that holds each path. Where several do, the first one counts.
        rows: The number of rows that count, by part.
        outdated: The parts that should be written again, each with the present path of every file that it keeps.
        damaged: The names of the parts that are damaged or missing.
        versions: The format versions of the parts.
    """

    def __init__(self, folder: Path, header: Header) -> None:
        self.records: dict[str, Record] = {}
        self.part_of: dict[str, str] = {}
        self.rows: dict[str, int] = {}
        self.outdated: dict[str, dict[str, str]] = {}
        self.damaged: list[str] = []
        self.versions: set[int] = set()

        stored, paths_by_location = {}, defaultdict[str | None, list[str]](list)
        for name in list_parts(folder, header.parts):
            try:
                part = open_part(folder, name, header)
            except DamagedPartError:
                self.damaged.append(name)
                continue
            files = {path: (entry.record, len(entry.rows.vectors)) for path, entry in part.entries().items()}
            stored[name] = files, part.value("location"), part.is_current
            paths_by_location[part.value("location")] += files
            self.versions.add(part.version)

        located = _locate(folder, header, paths_by_location)
        for name, (files, location, is_current) in stored.items():
            kept = self._add(name, files, located[location])
            if not is_current or location != str(folder) or len(kept) < len(files):
                self.outdated[name] = kept

    def _add(self, name: str, files: dict[str, tuple[Record, int]], located: dict[str, str]) -> dict[str, str]:
        kept, self.rows[name] = {}, 0
        for stored_path, (record, rows) in files.items():
            if (path := located[stored_path]) not in self.records:
                kept[stored_path], self.records[path], self.part_of[path] = path, record, name
                self.rows[name] += rows
        return kept


def _locate(folder: Path, header: Header, paths: dict[str | None, list[str]]) -> dict[str | None, dict[str, str]]:
    """By the location that a part was written at. Those differ if the first run after a move was stopped."""
    relocations = {location: Relocation(location, folder) for location in paths}
    moved = [now for old, own in paths.items() for path in own if (now := relocations[old].locate(path)) != path]
    header.relocate(folder, moved)
    return {old: relocations[old].locate_all(own, header.roots) for old, own in paths.items()}
