"""Hits as files: a contact sheet of them all, or a clip of each."""

import math
import warnings
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

from moonvit3d._utils.atomic import atomic_file
from moonvit3d._utils.console import printable
from moonvit3d._utils.files import StrPath, check_output_file, check_png_output, expand_home
from moonvit3d.errors import MediaError, MediaWarning
from moonvit3d.index.hits import Hit
from moonvit3d.media import read_frames
from moonvit3d.media.schedule import clock
from moonvit3d.sampling import Sampling

_MAX_STEM_BYTES = 200  # of the 255 that a name may have
_MAX_HITS = 200  # 1,310 by 12,306 pixels, which take 65 MB
_PICTURE = (320, 200)
_CAPTION_HEIGHT, _GAP, _COLUMNS = 40, 6, 4


def time_range(hit: Hit) -> str:
    return f"{clock(hit.start_seconds)} - {clock(hit.end_seconds)}" if hit.end_seconds else "image"


def _path_of(hit: Hit) -> str:
    if hit.missing:  # what is at its path now is not what was scored
        raise MediaError(f"{hit.path}: is missing, or has changed since it was indexed.")
    return hit.path


def _tile(rank: int, hit: Hit) -> Image.Image:
    tile = Image.new("RGB", (_PICTURE[0], _PICTURE[1] + _CAPTION_HEIGHT), "black")
    draw = ImageDraw.Draw(tile)
    try:
        with closing(read_frames(_path_of(hit), Sampling(start_seconds=hit.best_seconds))) as frames:
            tile.paste(ImageOps.pad(Image.fromarray(next(frames).pixels), _PICTURE))
    except MediaError:
        draw.text((8, _PICTURE[1] // 2), "cannot be shown: moved, changed or too short", fill="grey", font_size=13)
    caption = f"{rank}. {printable(Path(hit.path).name)}\n{time_range(hit)}   score {hit.score:.3f}"
    draw.text((4, _PICTURE[1] + 3), caption, fill="white", font_size=13)
    return tile


def draw_sheet(hits: Sequence[Hit], path: StrPath) -> None:
    """Write a PNG that shows each hit at its `best_seconds`, with its name, times and score.

    Args:
        hits: At most 200.
        path: The file to write.

    Raises:
        ValueError: There are too many hits, or `path` cannot be written, has another suffix or is one of their files.
    """
    if len(hits) > _MAX_HITS:
        raise ValueError(f"A sheet holds at most {_MAX_HITS} hits, not {len(hits):,}. Ask for fewer (--top).")
    check_png_output(path, inputs=[hit.path for hit in hits])

    columns = max(1, min(_COLUMNS, len(hits)))
    width, height = _PICTURE[0] + _GAP, _PICTURE[1] + _CAPTION_HEIGHT + _GAP
    sheet = Image.new("RGB", (columns * width + _GAP, math.ceil(len(hits) / columns) * height + _GAP), "white")
    for index, hit in enumerate(hits):
        sheet.paste(_tile(index + 1, hit), (_GAP + index % columns * width, _GAP + index // columns * height))
    with atomic_file(path) as staged:
        sheet.save(staged, "PNG")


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
    outputs = [expand_home(folder) / _name(rank, hit) for rank, hit in enumerate(hits, 1)]
    for output in outputs:
        check_output_file(output, inputs={hit.path for hit in hits} if output.exists() else ())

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

        write_clip(_path_of(hit), hit.start_seconds, hit.end_seconds, output)
        return
    with closing(read_frames(_path_of(hit))) as frames, atomic_file(output) as staged:
        Image.fromarray(next(frames).pixels).save(staged, "JPEG", quality=95)
