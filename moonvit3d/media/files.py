"""Opens local files, and finds the images and videos in folders."""

import os
import re
import stat
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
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

# A proxy is a camera's small copy of a video. It has the same name, except for GoPro's and Insta360's prefixes.
_PROXY_NAME = re.compile(r"g[lxhs](\w{6})|(pro_)?(?:lrv|vid)_(\d+_\d+)_\d\d_(\d+)")
_ORIGINAL_SUFFIXES = (".mp4", ".mov", ".insv")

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
    system_folders: set[str] = field(default_factory=set)
    passed_over: Counter[str] = field(default_factory=Counter)  # files of other types, by lower-case suffix
    failures: dict[str, str] = field(default_factory=dict)


def find_media(roots: Collection[str], is_left_out: Callable[[str, str], bool] = lambda path, real: False) -> Found:
    """A file that is named is always tried. In folders, hidden entries, other suffixes and proxies are passed over.

    A file that is reached twice counts once. Links are followed last, so that it is listed under its own name.
    """
    found, seen, named, proxies = Found(), set[str](), set(roots), set[str]()
    waiting = deque((root, os.path.realpath(root)) for root in roots)
    while waiting:
        path, real = waiting.popleft()
        if real in seen or is_left_out(path, real):
            continue
        try:
            is_folder, is_reachable = stat.S_ISDIR(os.stat(path).st_mode), True  # noqa: PTH116 (pathlib is slow)
        except OSError:
            is_folder = is_reachable = False

        if is_folder:
            seen.add(real)
            entries = _list_folder(path, found)
            proxies |= _proxies(entries)
            for entry in (each for each in reversed(entries) if not each.is_symlink()):
                inside = f"{real.rstrip(os.sep)}{os.sep}{entry.name}"
                # A junction on Windows is a link that passes for a folder.
                waiting.appendleft((entry.path, os.path.realpath(entry) if entry.is_dir() else inside))
            waiting.extend((e.path, os.path.realpath(e)) for e in entries if e.is_symlink())
        elif path in proxies and path not in named:
            found.passed_over[".lrv"] += 1
        elif _looks_like_media(path, suffix := os.path.splitext(path)[1].lower()) or path in named:  # noqa: PTH122
            seen.update([real] if is_reachable else [])
            found.files.append(path)
        elif is_reachable:
            found.passed_over[suffix] += 1
    return found


def _list_folder(folder: str, found: Found) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as listing:
            entries = sorted((entry for entry in listing if not entry.name.startswith(".")), key=lambda e: e.name)
    except OSError as error:
        found.failures[folder] = f"{folder}: cannot be listed ({error.strerror}). Check its permissions."
        return []

    found.system_folders.update(entry.path for entry in entries if _SYSTEM_FOLDER.fullmatch(entry.name))
    return [entry for entry in entries if entry.path not in found.system_folders]


def _proxies(entries: list[os.DirEntry[str]]) -> set[str]:
    """The `.LRV` files among these whose originals are there too."""

    def recording(name: str) -> object:
        stem = name.lower().rpartition(".")[0]
        return match.groups() if (match := _PROXY_NAME.fullmatch(stem)) else stem

    originals = {recording(entry.name) for entry in entries if entry.name.lower().endswith(_ORIGINAL_SUFFIXES)}
    return {each.path for each in entries if each.name.lower().endswith(".lrv") and recording(each.name) in originals}


def _looks_like_media(path: str, suffix: str) -> bool:
    if suffix in _SHARED_SUFFIXES:
        with suppress(MediaError, OSError), open_path(path) as file:  # one that cannot be read fails later
            return b"\0" in file.read(1024)
    return suffix in READABLE_SUFFIXES
