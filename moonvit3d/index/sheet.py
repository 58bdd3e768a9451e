"""Draws hits as a contact sheet."""

import math
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

from moonvit3d._utils.atomic import atomic_file
from moonvit3d._utils.console import printable
from moonvit3d._utils.files import StrPath, check_output_file
from moonvit3d.errors import MediaError
from moonvit3d.index.hits import Hit, time_range
from moonvit3d.media import read_frames
from moonvit3d.sampling import Sampling

_MAX_HITS = 200  # 1,310 by 12,306 pixels, which take 65 MB
_PICTURE = (320, 200)
_CAPTION_HEIGHT, _GAP, _COLUMNS = 40, 6, 4


def _tile(rank: int, hit: Hit) -> Image.Image:
    tile = Image.new("RGB", (_PICTURE[0], _PICTURE[1] + _CAPTION_HEIGHT), "black")
    draw = ImageDraw.Draw(tile)
    try:
        with closing(read_frames(hit.path, Sampling(start_seconds=hit.best_seconds))) as frames:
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
        ValueError: There are too many hits, or `path` cannot be written or is one of their files.
    """
    if len(hits) > _MAX_HITS:
        raise ValueError(f"A sheet holds at most {_MAX_HITS} hits, not {len(hits):,}. Ask for fewer (--top).")
    check_output_file(path, inputs=[hit.path for hit in hits])

    columns = max(1, min(_COLUMNS, len(hits)))
    width, height = _PICTURE[0] + _GAP, _PICTURE[1] + _CAPTION_HEIGHT + _GAP
    sheet = Image.new("RGB", (columns * width + _GAP, math.ceil(len(hits) / columns) * height + _GAP), "white")
    for index, hit in enumerate(hits):
        sheet.paste(_tile(index + 1, hit), (_GAP + index % columns * width, _GAP + index // columns * height))
    with atomic_file(path) as staged:
        sheet.save(staged, "PNG")
