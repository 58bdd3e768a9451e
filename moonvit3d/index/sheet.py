"""Hits as text, and as a contact sheet."""

import math
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

from moonvit3d._utils.atomic import atomic_file
from moonvit3d._utils.paths import StrPath, check_output_file
from moonvit3d.errors import MediaError
from moonvit3d.index.searching import Hit
from moonvit3d.media import read_frames
from moonvit3d.media.schedule import clock
from moonvit3d.sampling import Sampling

_PICTURE = (320, 200)
_CAPTION_HEIGHT, _GAP, _COLUMNS = 40, 6, 4


def time_range(hit: Hit) -> str:
    return f"{clock(hit.start_seconds)} - {clock(hit.end_seconds)}" if hit.end_seconds else "image"


def _tile(rank: int, hit: Hit) -> Image.Image:
    tile = Image.new("RGB", (_PICTURE[0], _PICTURE[1] + _CAPTION_HEIGHT), "black")
    draw = ImageDraw.Draw(tile)
    try:
        # A hit can end a sample interval after its video does, so the frame is taken from before the middle.
        seconds = hit.start_seconds + 0.375 * (hit.end_seconds - hit.start_seconds)
        with closing(read_frames(hit.path, Sampling(start_seconds=seconds, fps=1))) as frames:
            tile.paste(ImageOps.pad(Image.fromarray(next(frames).pixels), _PICTURE))
    except MediaError:
        draw.text((8, _PICTURE[1] // 2), "cannot be shown: moved, changed or too short", fill="grey", font_size=13)
    caption = f"{rank}. {Path(hit.path).name}\n{time_range(hit)}   score {hit.score:.3f}"
    draw.text((4, _PICTURE[1] + 3), caption, fill="white", font_size=13)
    return tile


def draw_sheet(hits: Sequence[Hit], path: StrPath) -> None:
    check_output_file(path, inputs=[hit.path for hit in hits])
    columns = max(1, min(_COLUMNS, len(hits)))
    width, height = _PICTURE[0] + _GAP, _PICTURE[1] + _CAPTION_HEIGHT + _GAP
    sheet = Image.new("RGB", (columns * width + _GAP, math.ceil(len(hits) / columns) * height + _GAP), "white")
    for index, hit in enumerate(hits):
        sheet.paste(_tile(index + 1, hit), (_GAP + index % columns * width, _GAP + index // columns * height))
    with atomic_file(path) as staged:
        sheet.save(staged, "PNG")
