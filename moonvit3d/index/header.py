"""What concerns a whole index, and which parts belong to it. The header is stored twice, in two parts without rows."""

import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from moonvit3d.index.locations import Relocation, as_glob, folders_of, is_absolute
from moonvit3d.index.parts import FORMAT_VERSION, IndexSettings, Part, write_part
from moonvit3d.index.versions import load_part

MAIN, SPARE = HEADERS = ("part-000000.parquet", "part-000000-spare.parquet")
_STORED = ("parts", "last_part", "roots", "exclusions", "failures")


@dataclass
class IndexHeader:
    folder: Path
    settings: IndexSettings
    parts: list[str] = field(default_factory=list)  # names, so that a deleted part is noticed
    last_part: int = 0  # no number is used twice, since a search may be about to open the earlier part
    roots: list[str] = field(default_factory=list)  # the paths that runs were given
    exclusions: dict[str, bool] = field(default_factory=dict)  # glob -> whether it removes rows that exist
    failures: dict[str, str] = field(default_factory=dict)  # path -> cause
    location: str | None = None  # where the index was when these paths were right
    # As it was read:
    version: int = FORMAT_VERSION
    damaged: list[str] = field(default_factory=list)
    is_lost: bool = False  # both copies are damaged, and the settings come from another part

    def write(self) -> None:
        """A new index gets its main copy first, since a spare alone counts as damage. Later, the spare goes first."""
        for name in (SPARE, MAIN) if (self.folder / SPARE).exists() else (MAIN, SPARE):
            write_part(self.folder / name, self.settings, {}, **{key: getattr(self, key) for key in _STORED})

    def part_paths(self) -> list[Path]:
        """The listed parts, and then any others that may hold rows, an original before its copy."""
        others = {path.name for path in self.folder.glob("part-*.parquet")} - {*HEADERS, *self.parts}
        return [self.folder / name for name in (*self.parts, *sorted(others, key=lambda name: (len(name), name)))]

    def open_part(self, path: Path) -> Part:
        """Refuses a part of another index."""
        part = _load_own(path, is_known=path.name in self.parts)
        if part.settings is None:  # then its own location is unknown too
            part.relocation = Relocation(self.location, self.folder)
        elif not part.settings.agrees_with(self.settings) and (part.is_intact or path.name not in self.parts):
            raise ValueError(f"{path}: was built by {part.settings}, unlike the other parts. Move it out.")
        return part

    def relocate(self, moved_files: Collection[str]) -> None:
        """Bring the paths up to date, given the present paths of the files that moved with the index.

        A root has moved if its files have. That a folder of its name is beside the index proves nothing.
        """
        relocation, roots = Relocation(self.location, self.folder), []
        places = {*moved_files, *(parent for path in moved_files for parent in folders_of(path))}
        for root in self.roots:
            beside = relocation.beside_index(root)
            roots.append(beside if beside in places else root)
            old, new = as_glob(root), as_glob(roots[-1])
            inside = {glob: removes for glob, removes in self.exclusions.items() if glob.startswith(f"{old}/")}
            self.exclusions |= {new + glob.removeprefix(old): removes for glob, removes in inside.items()}
        self.roots, self.location = list(dict.fromkeys(roots)), str(self.folder)
        now = {path: relocation.locate(path, self.roots) for path in self.failures}
        self.failures = {now[path]: cause.replace(path, now[path]) for path, cause in self.failures.items()}


def read_header(folder: Path) -> IndexHeader | None:
    """None if there is no index."""
    copies = {}
    for name in HEADERS:
        with suppress(FileNotFoundError, NotADirectoryError):
            copies[name] = _load_own(folder / name, is_known=(folder / SPARE).exists())
    damaged = [name for name, part in copies.items() if part.fails_checksum or not part.settings]
    damaged += [] if MAIN in copies else [MAIN]
    if header := next(filter(None, map(_to_header, copies.values())), None):
        return replace(header, damaged=damaged)

    # Every other part has the settings too, and the exclusions of the time when it was written.
    others = [path for path in folder.glob("part-*.parquet") if path.name not in HEADERS]
    for path in sorted(others, key=os.path.getmtime, reverse=True):
        if header := _to_header(_load_own(path, is_known=SPARE in copies)):
            header.exclusions = dict.fromkeys(header.exclusions, False)  # they may have been lifted since
            for values in (values for part in copies.values() for values in part.doubtful_values()):
                header.roots = list(dict.fromkeys(header.roots + values["roots"]))
                header.exclusions |= values["exclusions"]
            return replace(header, damaged=damaged, is_lost=True)
    if copies or others:
        raise ValueError(f"{folder}: every part of it is damaged. Restore it, or index into another folder.")
    return None


def require_header(folder: Path) -> IndexHeader:
    if (header := read_header(folder)) is None:
        raise ValueError(f"{folder}: holds no index. Build one with `moonvit3d index`.")
    return header


def was_merged_away(path: Path) -> bool:
    """For a part that could not be found. A build takes a part out of the header before it deletes it."""
    return not os.path.lexists(path) and path.name not in require_header(path.parent).parts


def _load_own(path: Path, *, is_known: bool) -> Part:
    """Parquet without our metadata is someone else's, unless the index is known to have a part of that name."""
    if (part := load_part(path)).is_foreign and not is_known:
        raise ValueError(f"{path}: is not part of a moonvit3d index. Give the index a folder of its own.")
    return part


def _to_header(part: Part) -> IndexHeader | None:
    if (settings := part.settings) is None:
        return None
    source = settings.model.source
    if source and is_absolute(source) and not (Path(source).is_absolute() and Path(source).exists()):
        settings = replace(settings, model=replace(settings.model, source=part.relocation.locate(source)))
    stored = {name: part.values[name] for name in (*_STORED, "location") if name in part.values}
    return IndexHeader(part.path.parent, settings, **stored, version=part.version)
