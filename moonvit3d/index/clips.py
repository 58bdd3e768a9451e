"""Writes each hit as a file of its own."""

import warnings
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from PIL import Image

from moonvit3d._utils.atomic import atomic_file
from moonvit3d._utils.console import printable
from moonvit3d._utils.files import StrPath, check_output_file, expand_home
from moonvit3d.errors import MediaError, MediaWarning
from moonvit3d.index.hits import Hit
from moonvit3d.media import read_frames

_MAX_STEM_BYTES = 200  # of the 255 that a name may have


def check_clips_folder(folder: StrPath) -> None:
    check_output_file(Path(folder) / "001.mp4")


def write_clips(hits: Sequence[Hit], folder: StrPath) -> list[Path]:
    """Write each video hit as an H.264 MP4 with its sound, and each image as a JPEG, upright and in sRGB.

    A hit whose file cannot be read is left out, with a `MediaWarning`.

    Args:
        hits: From a search.
        folder: Where to write. It is created if need be. A name is the hit's rank, its file's name and its start.

    Returns:
        The files that were written, in the order of the hits.

    Raises:
        ValueError: The folder cannot be written to, or a name is that of one of the hits' own files.
    """
    check_clips_folder(folder)
    outputs = [expand_home(folder) / _name(rank, hit) for rank, hit in enumerate(hits, 1)]
    for output in filter(Path.exists, outputs):
        check_output_file(output, inputs={hit.path for hit in hits})

    written = []
    for hit, output in zip(hits, outputs, strict=True):
        try:
            _write(hit, output)
            written.append(output)
        except MediaError as error:
            warnings.warn(f"{error} {output.name} was not written.", MediaWarning, stacklevel=2)
    return written


def _name(rank: int, hit: Hit) -> str:
    stem = printable(Path(hit.path).stem).replace("\\", "_").encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
    return f"{rank:03d}-{stem}-{hit.start_seconds:.1f}s.mp4" if hit.end_seconds else f"{rank:03d}-{stem}.jpg"


def _write(hit: Hit, output: Path) -> None:
    if hit.end_seconds:
        from moonvit3d.media.writing import write_clip  # only videos need av

        write_clip(hit.path, hit.start_seconds, hit.end_seconds, output)
        return
    with closing(read_frames(hit.path)) as frames, atomic_file(output) as staged:
        Image.fromarray(next(frames).pixels).save(staged, "JPEG", quality=95)
