"""Shows a decoded video frame as a player would: cropped, upright, with square pixels, in sRGB."""

import struct

import av
import numpy as np
from av.video.frame import VideoFrame
from av.video.reformatter import Colorspace, VideoReformatter
from PIL import Image

from moonvit3d.errors import MediaError
from moonvit3d.media.colour import ColourTags, to_srgb
from moonvit3d.media.decoding import Decoded
from moonvit3d.media.headers.boxes import Margins
from moonvit3d.media.source import Pixels, Source, check_size

# H.273 matrix coefficients.
_USUAL_MATRICES = (0, 1, 2, 4, 5, 6, 7, 9)  # those that swscale converts
_CONSTANT_LUMINANCE, _ICTCP = 10, 14
_YCGCO = (8, 16, 17)


class Display:
    """All frames get the first frame's orientation. Those of the same size also get its crop and pixel aspect."""

    def __init__(self, source: Source, first: VideoFrame, pixel_aspect: float, margins: Margins) -> None:
        self._name = source.name
        self._reformatter = VideoReformatter()
        self._peak_nits = _peak_nits(first)
        self.has_alpha = any(component.is_alpha for component in first.format.components)

        # The matrix, not `frame.rotation`, which reports a mirror as 180 degrees. A stored (x, y) is shown at
        # (a x + c y, b x + d y).
        matrix = first.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        self._transposed = abs(b) > abs(a)
        down, across = (b, c) if self._transposed else (d, a)
        self._steps = (-1 if down < 0 else 1, -1 if across < 0 else 1)

        self._stored_size, self._pixel_aspect, self._margins = (first.width, first.height), pixel_aspect, margins
        self.is_cropped = margins.box(*self._stored_size) != (0, 0, *self._stored_size)
        if self._matrix_for(first) is Colorspace.ITU601:
            source.warn(f"its colour matrix is tagged {first.colorspace}, which is unusable. It is read as BT.601.")

    def size_of(self, decoded: Decoded) -> tuple[int, int]:
        """Width and height on screen."""
        _, (left, top, right, bottom) = self._layout(decoded)
        return (bottom - top, right - left) if self._transposed else (right - left, bottom - top)

    def _layout(self, decoded: Decoded) -> tuple[tuple[int, int], tuple[int, int, int, int]]:
        """The size with square pixels, and the box of it that is shown, both before turning."""
        size = decoded.frame.width, decoded.frame.height
        is_as_first = size == self._stored_size
        aspect, margins = (self._pixel_aspect, self._margins) if is_as_first else (decoded.pixel_aspect, Margins())
        left, top, right, bottom = margins.box(*size)
        left, width = round(left * aspect), max(1, round((right - left) * aspect))
        scaled_size = max(left + width, round(size[0] * aspect)), size[1]
        check_size(self._name, *scaled_size)
        return scaled_size, (left, top, left + width, bottom)

    def show(self, decoded: Decoded, least_size: tuple[int, int] | None = None) -> Pixels:
        """With `least_size`, a large frame is shrunk, which makes all that follows cheaper."""
        frame, (size, box) = decoded.frame, self._layout(decoded)
        tags = ColourTags(frame.color_primaries, frame.color_trc, self._peak_nits)
        formats = ("rgb48le", "rgba64le") if tags.is_hdr else ("rgb24", "rgba")
        matrix = self._matrix_for(frame)
        try:
            rgb = self._reformatter.reformat(
                frame,
                *size,
                format=formats[self.has_alpha],
                src_colorspace=matrix,
                dst_colorspace=matrix,
                interpolation="BICUBIC",
                threads=1,
            )
        except av.FFmpegError as error:
            raise MediaError(
                f"{self._name}: its pixel format, {frame.format.name}, cannot be converted to RGB "
                f"({error.strerror}). Re-encode it."
            ) from error

        cropped = rgb.to_ndarray()[box[1] : box[3], box[0] : box[2]]
        pixels = to_srgb(cropped, tags) if tags.needs_conversion else np.asarray(cropped, dtype=np.uint8)
        if least_size:
            pixels = _shrink(pixels, *least_size[:: -1 if self._transposed else 1])
        return (pixels.swapaxes(0, 1) if self._transposed else pixels)[:: self._steps[0], :: self._steps[1]]

    def _matrix_for(self, frame: VideoFrame) -> Colorspace | None:
        """The matrix to use in place of the tagged one, if swscale does not know that."""
        if frame.colorspace in _USUAL_MATRICES:
            return None
        if frame.colorspace == _CONSTANT_LUMINANCE:
            return Colorspace.BT2020  # differs only in saturated colours

        is_ictcp = frame.colorspace == _ICTCP and ColourTags(frame.color_primaries, frame.color_trc).is_hdr
        if is_ictcp or frame.colorspace in _YCGCO:
            raise MediaError(
                f"{self._name}: its colour matrix is {'ICtCp' if is_ictcp else 'YCgCo'}, which is not supported. "
                "Re-encode it as BT.709, or correct the tag if it is wrong."
            )
        return Colorspace.ITU601


def _shrink(pixels: Pixels, least_width: int, least_height: int) -> Pixels:
    """Averages whole blocks. Scaling in swscale is a little faster, but changes embeddings ten times as much."""
    height, width = pixels.shape[:2]
    most = max(1, min(width // least_width, height // least_height))
    factor = next(each for each in range(most, 0, -1) if width % each == height % each == 0)
    return pixels if factor == 1 else np.asarray(Image.fromarray(pixels).reduce(factor))


def _peak_nits(frame: VideoFrame) -> float:
    """The content's peak, else the mastering display's, else 0. The layouts are those of FFmpeg's structs."""
    if (level := frame.side_data.get("CONTENT_LIGHT_LEVEL")) and (nits := struct.unpack_from("I", bytes(level))[0]):
        return float(nits)

    if mastering := frame.side_data.get("MASTERING_DISPLAY_METADATA"):
        numerator, denominator, _, has_luminance = struct.unpack_from("4i", bytes(mastering), 72)
        if has_luminance and denominator:
            return float(numerator / denominator)
    return 0.0
