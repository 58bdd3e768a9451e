"""A decoded PIL image, read as upright 8-bit sRGB in horizontal strips, so that it is never copied whole."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

from moonvit3d.errors import MediaError
from moonvit3d.media.colour import ADOBE_RGB, to_srgb
from moonvit3d.media.headers.images import Header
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


@contextmanager
def translating_errors(
    name: str,
    problem: str = "the image is truncated or damaged",
    remedy: str = "Get a whole copy, or save it again as PNG.",
) -> Iterator[None]:
    """For calls into decoders only: around our own code, it would report a bug as a damaged file."""
    try:
        yield
    except MediaError:
        raise
    except Image.DecompressionBombError as error:
        raise MediaError(f"{name}: is over the decoder's limit on pixels ({error}). Scale it down.") from error
    except MemoryError as error:
        raise MediaError(f"{name}: decoding it passes the limit on memory. Scale it down.") from error
    except Exception as error:
        raise MediaError(f"{name}: {problem} ({error}). {remedy}") from error


def shown_size(size: tuple[int, int], header: Header) -> tuple[int, int]:
    """The width and height on screen of an image that is stored at `size`."""
    left, top, right, bottom = header.margins.box(*size)
    return upright((right - left, bottom - top), header)


def upright(size: tuple[int, int], header: Header) -> tuple[int, int]:
    return (size[1], size[0]) if header.exif.orientation in (5, 6, 7, 8) else size


class Picture:
    def __init__(self, name: str, image: Image.Image, header: Header) -> None:
        self._name, self._image, self._header = name, image, header
        self.width, self.height = shown_size(image.size, header)

        # A profile comes before colour tags, except in HDR, which a profile can only approximate.
        tags, profile = header.colour_tags or (ADOBE_RGB if header.exif.is_adobe_rgb else None), header.icc_profile
        self._tags = tags if tags and tags.needs_conversion and (tags.is_hdr or not profile) else None
        self._profile = None if self._tags else profile

    def strips(self) -> Iterator[Strip]:
        rows = max(1, _STRIP_PIXELS // self.width)
        for top in range(0, self.height, rows):
            with translating_errors(self._name):
                strip = self._to_rgb(self._upright_rows(top, min(top + rows, self.height)))
            if self._tags:
                strip = Image.fromarray(to_srgb(np.asarray(strip), self._tags))
            yield Strip(strip, top, self.height)

    def to_array(self) -> Pixels:
        pixels = np.empty((self.height, self.width, 4 if self._image.has_transparency_data else 3), np.uint8)
        for strip, top, _ in self.strips():
            pixels[top : top + strip.height] = np.asarray(strip)
        return pixels

    def _upright_rows(self, top: int, bottom: int) -> Image.Image:
        transposition, from_far_end = _UPRIGHT.get(self._header.exif.orientation or 1, (None, False))
        if from_far_end:
            top, bottom = self.height - bottom, self.height - top
        left, upper = upright((0, top), self._header)
        right, lower = upright((self.width, bottom), self._header)

        x, y, _, _ = self._header.margins.box(*self._image.size)
        strip = self._image.crop((x + left, y + upper, x + right, y + lower))
        return strip if transposition is None else strip.transpose(transposition)

    def _to_rgb(self, strip: Image.Image) -> Image.Image:
        rgba = strip.convert("RGBA") if strip.has_transparency_data else None
        if strip.mode.startswith("I"):  # 16-bit grey, which `convert` would clip at 255
            colour = Image.fromarray((np.asarray(strip) / 257).round().astype(np.uint8))
        elif strip.mode == "LA":
            colour = strip.getchannel(0)
        else:
            colour = strip if strip.mode in ("L", "CMYK", "RGB") else (rgba or strip).convert("RGB")

        if self._profile and (transform := _transform_to_srgb(self._profile, colour.mode)):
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
