"""Part 0, which has no rows. It holds what concerns the whole index."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from moonvit3d.index.settings import Settings
from moonvit3d.index.storage.parts import DamagedPartError, ForeignPartError, Part, part_name, write_part
from moonvit3d.index.storage.relocation import Relocation

HEADER = part_name(0)
_STORED = ("parts", "roots", "failures", "crashed")


@dataclass
class Header:
    settings: Settings
    parts: list[str] = field(default_factory=list)  # names, so that a deleted part is noticed
    roots: dict[str, list[str]] = field(default_factory=dict)  # each path that a run was given, with its exclusions
    failures: dict[str, str] = field(default_factory=dict)  # path -> cause
    crashed: list[str] = field(default_factory=list)  # those of the failures that crashed their decoder
    location: str | None = None  # where the index was when these paths were right

    def relocate(self, folder: Path, moved_files: Collection[str]) -> None:
        """Brings the paths up to date, given the present paths of the files that moved with the index."""
        relocation = Relocation(self.location, folder)
        places = {*moved_files, *(str(parent) for path in moved_files for parent in Path(path).parents)}
        self.roots = {relocation.locate_root(root, places): exclude for root, exclude in self.roots.items()}
        now = relocation.locate_all([*self.failures, *self.crashed], self.roots)
        self.failures = {now[path]: cause.replace(path, now[path]) for path, cause in self.failures.items()}
        self.crashed, self.location = [now[path] for path in self.crashed], str(folder)

    def write(self, folder: Path) -> None:
        write_part(folder / HEADER, self.settings, {}, **{name: getattr(self, name) for name in _STORED})


def read_header(folder: Path) -> Header | None:
    """None if there is no index. Without part 0, any part gives the settings."""
    damage = None
    for name in list_parts(folder, [HEADER] if (folder / HEADER).exists() else []):
        try:
            return _from_part(Part(folder / name))
        except DamagedPartError as error:
            damage = damage or error
    if damage:
        raise ValueError(f"{folder}: every part of it is damaged. Delete them, and index again.") from damage
    return None


def require_header(folder: Path) -> Header:
    if (header := read_header(folder)) is None:
        raise ValueError(f"{folder}: holds no index. Build one with `moonvit3d index`.")
    return header


def _from_part(part: Part) -> Header:
    location, model = part.value("location"), part.settings.model
    if model.source and Path(model.source).is_absolute() and not Path(model.source).exists():
        model = replace(model, source=Relocation(location, part.path.parent).locate(model.source))
    stored = {name: value for name in _STORED if (value := part.value(name))}
    return Header(replace(part.settings, model=model), location=location, **stored)


def list_parts(folder: Path, listed: list[str]) -> list[str]:
    """The names in `listed`, and then any other parts that hold rows, an original before its copy."""
    others = {path.name for path in folder.glob("part-*.parquet")} - {HEADER, *listed}
    return [*listed, *sorted(others, key=lambda name: (len(name), name))]


def open_part(folder: Path, name: str, header: Header) -> Part:
    """A part, which must belong with the others."""
    try:
        part = Part(folder / name)
    except ForeignPartError:
        if name not in header.parts:
            raise
        raise DamagedPartError(folder / name, "was written again by another program") from None
    if not part.settings.match(header.settings):
        raise ValueError(f"{part.path}: was built by {part.settings}, unlike the other parts. Move it out.")
    return part
