"""Local files, and the suffixes that suggest media."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from moonvit3d._utils.paths import expand_home
from moonvit3d.errors import MediaError

_IMAGES = """
    jpg jpeg jpe jfif jif pjpeg pjp mpo png apng gif webp avif avifs heic heif hif bmp tif tiff
    jp2 j2k j2c jpc jpf jpx ppm pgm pbm pnm qoi jxl
"""
_VIDEOS = """
    mp4 m4v f4v mov qt 3gp 3gpp 3g2 3gp2 ismv lrv mj2 heics heifs mkv mk3d webm avi divx xvid wmv asf dvr-ms wtv flv
    mpg mpeg mpe m1v m2v mpv m2p vob vro mod tod ts mts m2t m2ts trp ogv ogm mxf gxf dv dif rm rmvb nut ivf y4m
    h264 264 avc h265 265 hevc h266 266 vvc obu mjpeg mjpg
"""
# For choosing files from a folder. Reading itself goes by content. JPEG XL is here to be refused by name, not skipped.
READABLE_SUFFIXES = frozenset(f".{suffix}" for suffix in (_IMAGES + _VIDEOS).split())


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
