"""Opens local files, and finds the images and videos in folders."""

import os
import re
import stat
import unicodedata
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import BinaryIO

from moonvit3d._utils.files import expand_home
from moonvit3d.errors import MediaError

_IMAGES = """
    jpg jpeg jpe jfif jif pjpeg pjp mpo insp png apng gif webp avif avifs heic heif hif bmp tif tiff
    jp2 j2k j2c jpc jpf jpx ppm pgm pbm pnm qoi jxl
"""
_CAMERA_RAW = "3fr arw cr2 cr3 crw dcr dng erf fff gpr iiq kdc mef mos mrw nef nrw orf pef raf rw2 rwl sr2 srf srw x3f"
_VIDEOS = """
    mp4 m4v f4v mov qt 3gp 3gpp 3g2 3gp2 ismv insv lrv mj2 heics heifs mkv mk3d webm avi divx xvid wmv asf dvr-ms wtv
    flv mpg mpeg mpe m1v m2v mpv m2p vob vro mod tod ts mts m2t m2ts trp ogv ogm mxf gxf dv dif rm rmvb nut ivf y4m dav
    h264 264 avc h265 265 hevc h266 266 vvc obu mjpeg mjpg
"""
# For choosing files from a folder. Reading itself goes by content. JPEG XL is here to be refused by name, not skipped.
READABLE_SUFFIXES = frozenset(f".{suffix}" for suffix in f"{_IMAGES} {_CAMERA_RAW} {_VIDEOS}".split())
_SHARED_SUFFIXES = (".ts", ".mts", ".mod")  # also those of text: TypeScript, go.mod

# Thumbnails, snapshots and deleted files, as Synology, QNAP, Windows, macOS and Linux keep them.
_SYSTEM_FOLDER = re.compile(
    r"@(eaDir|Recycle|Recently-Snapshot|__thumb|Transcode|sharebin|tmp|SynoResource)|#(recycle|snapshot)|~snapshot"
    r"|\$RECYCLE\.BIN|RECYCLER|System Volume Information|__MACOSX|Network Trash Folder|lost\+found",
    re.IGNORECASE,
)


def open_path(name: str) -> BinaryIO:
    if re.match(r"[A-Za-z][\w+.-]+://", name):
        raise MediaError(f"{name}: is a URL, and only local files are read. Download it first.")
    if "\0" in name:
        raise MediaError(f"{name[:80]!r}: is not a path. Pass a file's content as bytes.")

    try:
        path = expand_home(name)
        if path.is_dir():
            raise MediaError(
                f"{name}: is a folder. Pass an image or video file, or, for a folder of frames, "
                "Clip(sorted_image_paths, fps=...)."
            )
        if path.exists() and not path.is_file():
            raise MediaError(f"{name}: is a pipe or device. Pass an image or video file.")
        return path.open("rb")
    except OSError as error:
        raise MediaError(f"{name}: cannot be opened ({error.strerror}). Check the path.") from error


@contextmanager
def translating_os_errors(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MediaError(f"{name}: cannot be read ({error.strerror or error}). Check its drive.") from error


@dataclass
class Found:
    files: list[str] = field(default_factory=list)  # each begins with its root
    excluded: set[str] = field(default_factory=set)  # files and folders; not those that are only hidden
    unreachable: set[str] = field(default_factory=set)  # dead links, and whatever cannot be listed or examined
    passed_over: Counter[str] = field(default_factory=Counter)  # files of other types, by lower-case suffix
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
        try:
            is_folder = stat.S_ISDIR(os.stat(path).st_mode)  # noqa: PTH116 (pathlib would double an unchanged run)
        except OSError:
            found.unreachable.add(path)
            is_folder = False

        if is_folder:
            seen.add(real)
            entries = _list_folder(path, patterns, found)
            waiting.extendleft((e.path, f"{real}/{e.name}", patterns) for e in reversed(entries) if not e.is_symlink())
            waiting.extend((e.path, os.path.realpath(e), patterns) for e in entries if e.is_symlink())
        elif path not in roots and not _looks_like_media(file := Path(path)):
            found.passed_over.update([] if path in found.unreachable else [file.suffix.lower()])
        elif failure := refusal(path):
            found.failures.update([failure])
        else:
            seen.update([] if path in found.unreachable else [real])
            found.files.append(path)
    return found


def matches_any(path: str, globs: Sequence[str]) -> bool:
    """Whether a glob matches the end of this path, in any case and any Unicode normal form."""
    return any(PurePath(_folded(path)).match(_folded(glob)) for glob in globs)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name.lower())


def _list_folder(folder: str, patterns: Sequence[str], found: Found) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as listing:
            entries = sorted((entry for entry in listing if not entry.name.startswith(".")), key=lambda e: e.name)
    except OSError as error:
        found.unreachable.add(folder)
        found.failures[folder] = f"{folder}: cannot be listed ({error.strerror}). Check its permissions."
        return []

    found.excluded.update(e.path for e in entries if _SYSTEM_FOLDER.fullmatch(e.name) or matches_any(e.path, patterns))
    return [entry for entry in entries if entry.path not in found.excluded]


def _looks_like_media(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in _SHARED_SUFFIXES:
        with suppress(MediaError, OSError), open_path(str(path)) as file:  # one that cannot be read fails later
            return b"\0" in file.read(1024)
    return suffix in READABLE_SUFFIXES
