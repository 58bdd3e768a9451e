"""HDR and wide-gamut pixels to sRGB, by their H.273 colour tags. Videos and stills share this, so they match."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]

_SRGB, PQ, HLG = 13, 16, 18  # transfer characteristics
_BT709, _BT2020 = 1, 9  # colour primaries
_ADOBE = -1  # H.273 has no code for Adobe RGB's primaries or curve
_P3 = ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06))
_CHROMATICITIES = {
    _BT709: ((0.64, 0.33), (0.3, 0.6), (0.15, 0.06)),
    _BT2020: ((0.708, 0.292), (0.17, 0.797), (0.131, 0.046)),
    _ADOBE: ((0.64, 0.33), (0.21, 0.71), (0.15, 0.06)),
    11: _P3,  # DCI-P3, whose white is shown as white
    12: _P3,  # Display P3
}
_D65 = (0.3127, 0.329)

_UNIT_NITS = 100  # linear light is counted in these, as in FFmpeg's tone map
_USUAL_PEAK_NITS, _PQ_PEAK_NITS = 1000, 10_000
_KNEE = 0.8  # where the roll-off for an unstated peak begins, in linear output
_LEVELS = 2**16
_CHUNK_PIXELS = 2**15  # the float copies stay in the cache


class ColourTags(NamedTuple):
    primaries: int
    transfer: int
    peak_nits: float = 0.0  # the brightest pixel, else the mastering display's peak; 0 if neither is stated

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (PQ, HLG)

    @property
    def needs_conversion(self) -> bool:
        return self.is_hdr or (self.primaries in _CHROMATICITIES and self.primaries != _BT709)


ADOBE_RGB = ColourTags(_ADOBE, _ADOBE)


def to_srgb(pixels: NDArray[Any], tags: ColourTags) -> NDArray[np.uint8]:
    """From uint8 or uint16 (H, W, 3 or 4) to uint8 of the same shape. Alpha is kept."""
    top = np.iinfo(pixels.dtype).max
    to_linear, from_linear = _decoding_table(tags.transfer, top), _encoding_table(tags.transfer in (_SRGB, _ADOBE))
    matrix = _gamut_matrix(tags.primaries if tags.primaries in _CHROMATICITIES else _BT2020)

    result = np.empty(pixels.shape, np.uint8)
    rows = max(1, _CHUNK_PIXELS // pixels.shape[1])
    for start in range(0, len(pixels), rows):
        planes = pixels[start : start + rows, :, :3].transpose(2, 0, 1)  # (3, rows, W)
        light = np.einsum("oi,ihw->ohw", matrix, to_linear.take(planes))
        if tags.is_hdr:
            brightest = np.maximum(light.max(axis=0), 1e-6)  # one gain for all three channels keeps the hue
            light *= _tone_curve(brightest, tags) / brightest

        levels = (light.clip(0, 1) * (_LEVELS - 1) + 0.5).astype(np.int32)
        for channel in range(3):
            result[start : start + rows, :, channel] = from_linear.take(levels[channel])

    result[..., 3:] = pixels[..., 3:] // (top // 255)
    return result


def _hable(light: Any) -> Any:
    return (light * (0.15 * light + 0.05) + 0.004) / (light * (0.15 * light + 0.5) + 0.06) - 0.02 / 0.3


def _tone_curve(light: Floats, tags: ColourTags) -> Any:
    """Hable's curve, with the peak at 1."""
    is_stated = tags.transfer == PQ and _UNIT_NITS <= tags.peak_nits <= _PQ_PEAK_NITS
    white = _hable((tags.peak_nits if is_stated else _USUAL_PEAK_NITS) / _UNIT_NITS)
    mapped = _hable(light) / white
    if is_stated or tags.transfer == HLG:
        return mapped

    # PQ may go far above the usual peak. FFmpeg clips that; here it shares the range above the knee.
    excess = np.maximum(mapped - _KNEE, 0)
    compression = 1 / (1 - _KNEE) - 1 / (_hable(_PQ_PEAK_NITS / _UNIT_NITS) / white - _KNEE)
    return mapped - excess + excess / (1 + compression * excess)


@cache
def _decoding_table(transfer: int, top: int) -> Floats:
    """Linear light for each code value from 0 to `top`."""
    signal = np.linspace(0, 1, top + 1)
    if transfer == PQ:  # SMPTE ST 2084
        root = signal ** (1 / 78.84375)
        light = (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
        light *= _PQ_PEAK_NITS / _UNIT_NITS
    elif transfer == HLG:  # BT.2100, with the display's gamma applied to each channel, as in FFmpeg
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        light = scene**1.2 * _USUAL_PEAK_NITS / _UNIT_NITS
    elif transfer == _SRGB:
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    elif transfer == _ADOBE:
        light = signal ** (563 / 256)
    else:  # BT.1886
        light = signal**2.4
    return light.astype(np.float32)


@cache
def _encoding_table(is_srgb: bool) -> NDArray[np.uint8]:
    """A code value for each level of light. Video gets BT.1886, like the ordinary video that is passed through."""
    light = np.linspace(0, 1, _LEVELS)
    signal = light ** (1 / 2.4)
    if is_srgb:
        signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * signal - 0.055)
    return np.round(255 * signal).astype(np.uint8)


@cache
def _gamut_matrix(primaries: int) -> Floats:
    """From linear RGB with these primaries to linear BT.709."""
    return np.linalg.solve(_to_xyz(_BT709), _to_xyz(primaries)).astype(np.float32)


def _to_xyz(primaries: int) -> Floats:
    *colours, white = (np.array([x, y, 1 - x - y]) / y for x, y in (*_CHROMATICITIES[primaries], _D65))
    columns = np.stack(colours, axis=1)
    return np.asarray(columns * np.linalg.solve(columns, white))
