"""A decoded PIL image, read as upright 8-bit sRGB in horizontal strips, so that it is never copied whole."""

import io
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

from moonvit3d.errors import MediaError
from moonvit3d.media.colour import to_srgb
from moonvit3d.media.headers.metadata import Metadata
from moonvit3d.media.source import Pixels, Strip

_STRIP_PIXELS = 2**19  # 2 MB in Pillow, which stays in the cache while it is converted and resized

# By EXIF orientation: the transposition that makes the image upright, and whether the upright image's first rows
# come from the far end of the stored one.
_UPRIGHT = {
    2: (Image.Transpose.FLIP_LEFT_RIGHT, False),
    3: (Image.Transpose.ROTATE_180, True),
    4: (Image.Transpose.FLIP_TOP_BOTTOM, True),
    5: (Image.Transpose.TRANSPOSE, False),
    6: (Image.Transpose.ROTATE_270, False),
    7: (Image.Transpose.TRANSVERSE, True),
    8: (Image.Transpose.ROTATE_90, True),
}


def shown_size(size: tuple[int, int], metadata: Metadata) -> tuple[int, int]:
    """The width and height on screen of an image that is stored at `size`."""
    left, top, right, bottom = metadata.margins.box(*size)
    return _upright((right - left, bottom - top), metadata.orientation)


def _upright(size: tuple[int, int], orientation: int | None) -> tuple[int, int]:
    return (size[1], size[0]) if orientation in (5, 6, 7, 8) else size


def check_mode(name: str, image: Image.Image) -> None:
    if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):  # Pillow widens 16-bit PGM
        raise MediaError(f"{name}: has 32-bit pixels, whose range is unknown. Convert it to 8 or 16 bits.")


class Picture:
    def __init__(self, image: Image.Image, metadata: Metadata) -> None:
        self._image, self._orientation = image, metadata.orientation or 1
        self._origin = metadata.margins.box(*image.size)[:2]
        self.width, self.height = shown_size(image.size, metadata)

        # A profile comes before colour tags, except in HDR, which a profile can only approximate.
        tags, self._profile = metadata.colour_tags, metadata.icc_profile
        self._tags = tags if tags and tags.needs_conversion and (tags.is_hdr or not self._profile) else None

    def strips(self) -> Iterator[Strip]:
        rows = max(1, _STRIP_PIXELS // self.width)
        for top in range(0, self.height, rows):
            yield Strip(self._to_srgb(self._upright_rows(top, min(top + rows, self.height))), top, self.height)

    def to_array(self) -> Pixels:
        pixels = np.empty((self.height, self.width, 4 if self._image.has_transparency_data else 3), np.uint8)
        for strip, top, _ in self.strips():
            pixels[top : top + strip.height] = np.asarray(strip)
        return pixels

    def _upright_rows(self, top: int, bottom: int) -> Image.Image:
        transposition, from_far_end = _UPRIGHT.get(self._orientation, (None, False))
        if from_far_end:
            top, bottom = self.height - bottom, self.height - top
        left, upper = _upright((0, top), self._orientation)
        right, lower = _upright((self.width, bottom), self._orientation)

        x, y = self._origin
        strip = self._image.crop((x + left, y + upper, x + right, y + lower))
        return strip if transposition is None else strip.transpose(transposition)

    def _to_srgb(self, strip: Image.Image) -> Image.Image:
        rgba = strip.convert("RGBA") if strip.has_transparency_data else None
        if strip.mode.startswith("I"):  # 16-bit grey, which `convert` would clip at 255
            colour = Image.fromarray((np.asarray(strip) / 257).round().astype(np.uint8))
        elif strip.mode == "LA":
            colour = strip.getchannel(0)
        else:
            colour = strip if strip.mode in ("L", "CMYK", "RGB") else (rgba or strip).convert("RGB")

        if self._tags:
            colour = Image.fromarray(to_srgb(np.asarray(colour.convert("RGB")), self._tags))
        elif self._profile and (transform := _transform_to_srgb(self._profile, colour.mode)):
            colour = transform.apply(colour)

        rgb = colour if colour.mode == "RGB" else colour.convert("RGB")
        if rgba:
            rgb.putalpha(rgba.getchannel("A"))
        return rgb


@lru_cache(maxsize=8)
def _transform_to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where there is nothing to convert. There are many sRGB profiles, so one is known by what it does."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None  # viewers, too, show a picture as sRGB if its profile is broken or meant for other channels
    if mode != "RGB":
        return transform
    lattice = (np.indices((18, 18, 18)).reshape(3, 1, -1).T * 15).astype(np.uint8)  # (colours, 1, 3)
    converted = np.asarray(transform.apply(Image.fromarray(lattice)), np.int16)
    return None if np.abs(converted - lattice).max() <= 1 else transform
