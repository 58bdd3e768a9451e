"""Finds the images and videos in folders."""

import os
import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from moonvit3d.media.files import READABLE_SUFFIXES

_ALSO_TEXT_SUFFIXES = (".ts", ".mts", ".mod")  # TypeScript, go.mod

# Thumbnails, snapshots and deleted files, as Synology, QNAP, Windows, macOS and Linux keep them.
_SYSTEM_FOLDER = re.compile(
    r"@(eaDir|Recycle|Recently-Snapshot|__thumb|Transcode|sharebin|tmp|SynoResource)|#(recycle|snapshot)|~snapshot"
    r"|\$RECYCLE\.BIN|RECYCLER|System Volume Information|__MACOSX|Network Trash Folder|lost\+found",
    re.IGNORECASE,
)


@dataclass
class Found:
    files: list[str] = field(default_factory=list)  # each begins with its root
    excluded: set[str] = field(default_factory=set)  # files and folders; not those that are only hidden
    ignored: int = 0  # of other types
    failures: dict[str, str] = field(default_factory=dict)


def find_media(
    roots: Mapping[str, Sequence[str]],
    *,
    is_hidden: Callable[[str], bool] = lambda real_path: False,
    refusal: Callable[[str], tuple[str, str] | None] = lambda path: None,
) -> Found:
    """A file that is named is always tried. In folders, hidden entries and other suffixes are passed over.

    Links are followed, last, and whatever is reached twice counts once, so a file is known by its own name.

    Args:
        roots: Files and folders, each with the globs to exclude under it.
        is_hidden: Whether to pass over an entry without counting it.
        refusal: For a file that is a failure, its name and the cause.
    """
    found, seen = Found(), set[str]()
    waiting = deque((root, os.path.realpath(root), patterns) for root, patterns in roots.items())
    while waiting:
        path, real, patterns = waiting.popleft()
        if real in seen or is_hidden(real):
            continue
        if os.path.isdir(path):  # noqa: PTH112 (pathlib would double the time of an unchanged run)
            seen.add(real)
            entries = _list_folder(path, patterns, found)
            waiting.extendleft((e.path, f"{real}/{e.name}", patterns) for e in reversed(entries) if not e.is_symlink())
            waiting.extend((e.path, os.path.realpath(e), patterns) for e in entries if e.is_symlink())
        elif path not in roots and not _looks_like_media(Path(path)):
            found.ignored += 1
        elif failure := refusal(path):
            found.failures.update([failure])
        else:
            seen.add(real)
            found.files.append(path)
    return found


def _list_folder(folder: str, patterns: Sequence[str], found: Found) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as listing:
            entries = sorted((entry for entry in listing if not entry.name.startswith(".")), key=lambda e: e.name)
    except OSError as error:
        found.failures[folder] = f"{folder}: cannot be listed ({error.strerror}). Check its permissions."
        return []

    for entry in entries:
        if _SYSTEM_FOLDER.fullmatch(entry.name) or any(PurePath(entry.path.lower()).match(p.lower()) for p in patterns):
            found.excluded.add(entry.path)
    return [entry for entry in entries if entry.path not in found.excluded]


def _looks_like_media(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in _ALSO_TEXT_SUFFIXES and path.is_file() and os.access(path, os.R_OK):
        with path.open("rb") as file:
            return b"\0" in file.read(1024)
    return suffix in READABLE_SUFFIXES
