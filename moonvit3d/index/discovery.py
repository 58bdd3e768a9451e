"""Finds the images and videos under the given paths."""

import os
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from moonvit3d._utils.paths import StrPath, expand_home

_IMAGES = "jpg jpeg jpe jfif png apng gif webp avif heic heif hif bmp tif tiff mpo jp2 ppm pgm qoi"
_VIDEOS = (
    "mp4 m4v mov qt mkv webm avi wmv asf flv mpg mpeg m2v vob ts mts m2ts 3gp 3g2 ogv mxf dv y4m h264 264 hevc h265"
)
_SUFFIXES = {f".{suffix}" for suffix in f"{_IMAGES} {_VIDEOS}".split()}


@dataclass
class Found:
    roots: list[Path]
    files: list[str] = field(default_factory=list)  # absolute
    ignored: int = 0  # of other types
    failures: dict[str, str] = field(default_factory=dict)


def _looks_like_media(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in (".ts", ".mts") and path.is_file() and os.access(path, os.R_OK):  # also TypeScript's suffixes
        with path.open("rb") as file:
            return b"\0" in file.read(1024)
    return suffix in _SUFFIXES


def discover(paths: Iterable[StrPath]) -> Found:
    """A file that is named is always tried. In folders, hidden entries and other suffixes are passed over.

    Links are followed, last, and whatever is reached twice counts once, so a file is known by its own name.
    """
    roots = [Path(os.path.abspath(expand_home(path))) for path in paths]  # noqa: PTH100 (keeps links as named)
    if absent := [root for root in roots if not root.exists()]:
        raise ValueError(f"{absent[0]}: no such file or folder. Check the path; the index was not changed.")
    found, seen, waiting = Found(roots), set(), deque(roots)
    named = set(roots)
    while waiting:
        path = waiting.popleft()
        if (real := os.path.realpath(path)) in seen:
            continue
        if path.is_dir():
            seen.add(real)
            try:
                entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
            except OSError as error:
                found.failures[str(path)] = f"{path}: cannot be listed ({error.strerror}). Check its permissions."
                continue
            waiting.extendleft(entry for entry in reversed(entries) if not entry.is_symlink())
            waiting.extend(entry for entry in entries if entry.is_symlink())
        elif path not in named and not _looks_like_media(path):
            found.ignored += 1
        elif (printable := os.fsencode(path).decode(errors="backslashreplace")) != str(path):
            found.failures[printable] = f"{printable}: the name is not UTF-8, which Parquet needs. Rename it."
        else:
            seen.add(real)
            found.files.append(str(path))
    return found
