"""Finds the images and videos under the given paths."""

import os
import re
from collections import deque
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from moonvit3d._utils.paths import StrPath, expand_home
from moonvit3d.media import READABLE_SUFFIXES

_ALSO_TEXT_SUFFIXES = (".ts", ".mts", ".mod")  # TypeScript, go.mod

# Thumbnails, snapshots and deleted files, as Synology, QNAP, Windows, macOS and Linux keep them.
_SYSTEM_FOLDER = re.compile(
    r"@(eaDir|Recycle|Recently-Snapshot|__thumb|Transcode|sharebin|tmp|SynoResource)|#(recycle|snapshot)|~snapshot"
    r"|\$RECYCLE\.BIN|RECYCLER|System Volume Information|__MACOSX|Network Trash Folder|lost\+found",
    re.IGNORECASE,
)


@dataclass
class Found:
    files: list[str] = field(default_factory=list)  # absolute
    excluded: set[str] = field(default_factory=set)  # files and folders; not those that are only hidden
    ignored: int = 0  # of other types
    failures: dict[str, str] = field(default_factory=dict)


def absolute(path: StrPath) -> Path:
    """Links stay as they are named."""
    return Path(os.path.abspath(expand_home(path)))  # noqa: PTH100


def lies_under(path: str, folders: Container[str]) -> bool:
    """Whether `path` is one of these, or is inside one."""
    return path in folders or any(str(parent) in folders for parent in PurePath(path).parents)


def check_globs(exclude: str | Iterable[str]) -> list[str]:
    patterns = [exclude] if isinstance(exclude, str) else list(exclude)
    if bad := [pattern for pattern in patterns if not isinstance(pattern, str) or not PurePath(pattern).parts]:
        raise ValueError(f"exclude takes globs, such as '*.gif' or 'drafts', not {bad[0]!r}.")
    return [str(absolute(glob)) if glob.startswith(("../", "~/")) else glob for glob in patterns]


def check_paths(paths: StrPath | Iterable[StrPath]) -> list[str]:
    roots = [absolute(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if absent := [root for root in roots if not root.exists()]:
        raise ValueError(f"{absent[0]}: no such file or folder. Check the path; the index was not changed.")
    return list(map(str, roots))


def discover(roots: Mapping[str, Sequence[str]], index_folder: Path) -> Found:
    """A file that is named is always tried. In folders, hidden entries and other suffixes are passed over.

    Links are followed, last, and whatever is reached twice counts once, so a file is known by its own name.
    """
    found, seen = Found(), set[str]()
    own_files = os.path.realpath(index_folder / "part-")
    waiting = deque((root, os.path.realpath(root), patterns) for root, patterns in roots.items())
    while waiting:
        path, real, patterns = waiting.popleft()
        if real in seen or (real.startswith(own_files) and real.endswith(".parquet")):
            continue
        if os.path.isdir(path):  # noqa: PTH112 (pathlib would double the time of an unchanged run)
            seen.add(real)
            entries = _list_folder(path, patterns, found)
            waiting.extendleft((e.path, f"{real}/{e.name}", patterns) for e in reversed(entries) if not e.is_symlink())
            waiting.extend((e.path, os.path.realpath(e), patterns) for e in entries if e.is_symlink())
        elif path not in roots and not _looks_like_media(Path(path)):
            found.ignored += 1
        elif (printable := os.fsencode(path).decode(errors="backslashreplace")) != path:
            found.failures[printable] = f"{printable}: the name is not UTF-8, which Parquet needs. Rename it."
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
