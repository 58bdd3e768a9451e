"""Decides on pixels, before the model runs, whether anything changed or moved, and whether there was a cut."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from einops import rearrange, reduce
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image

from moonvit3d.media.source import Pixels, over_white

Cells = NDArray[np.int16]  # (rows, columns, 3): the mean colour of each small square of a frame


class Signature(NamedTuple):
    """A frame at three scales. Camera noise averages out in a cell, and the more so the larger the cell is."""

    marks: Cells  # 8x8 pixels as recorded, so that a 16x16 mark covers a whole cell however far the frame is shrunk
    details: Cells  # 4x4 pixels at the model's resolution
    lighting: Cells  # 32x32 pixels at the model's resolution


_CHANGE_LEVELS = (24, 24, 6)  # of 255, in any channel of any cell, for each scale
_SMALL_FRAME_PIXELS = 320  # below this, the cells for marks are half the size
_MOTION_LEVELS = 12
_MOTION_SHARE = 0.02  # of the cells

_THUMBNAIL = (32, 24)
_BLOCK = 4  # thumbnail pixels
_REACH = 6  # how far a block may have moved between two samples: a fifth of the frame
_CUT_LEVELS = 13  # mean difference from a block's best match
_BLANK_LEVELS = 4
_BLACK_LEVEL = 16


def mark_grid(width: int, height: int) -> tuple[int, int]:
    """The columns and rows of `Signature.marks`. A frame must not be shrunk below this before it is measured."""
    cell = 8 if max(width, height) >= _SMALL_FRAME_PIXELS else 4
    return math.ceil(width / cell), math.ceil(height / cell)


def frame_signature(
    pixels: Pixels, model_size: tuple[int, int], recorded_size: tuple[int, int] | None = None
) -> Signature:
    """Sizes are (width, height). `recorded_size` is for a frame that the decoder has scaled already."""
    frame = Image.fromarray(over_white(pixels))
    grids = mark_grid(*recorded_size or frame.size), (math.ceil(model_size[0] / 4), math.ceil(model_size[1] / 4))
    marks, details = (frame.resize(grid, Image.Resampling.BOX, reducing_gap=1) for grid in grids)
    return Signature(*(np.asarray(cells, np.int16) for cells in (marks, details, details.reduce(8))))


def is_unchanged(group: Sequence[Signature], reference: Sequence[Signature]) -> bool:
    """Compares frame by frame. Groups of different lengths match only if all their frames look the same."""
    pairs = zip(group, reference, strict=True) if len(group) == len(reference) else product(group, reference)
    return all(
        ours is theirs or (ours.shape == theirs.shape and np.abs(ours - theirs).max() <= levels)
        for pair in pairs
        for ours, theirs, levels in zip(*pair, _CHANGE_LEVELS, strict=True)
    )


def has_moved(first: Cells, later: Cells) -> bool:
    """True if so much has changed in place that the mean of the two frames would blur it."""
    return first.shape != later.shape or bool((np.abs(first - later).max(2) > _MOTION_LEVELS).mean() > _MOTION_SHARE)


def is_cut(before: Cells, after: Cells) -> bool:
    """True if not even a quarter of one frame can be found nearby in the other.

    Samples are far apart in time, so within a shot much can move. Plain differences would take that for a cut.
    """
    if before.shape != after.shape:
        return True
    lit = np.maximum(before, after).max(2) > _BLACK_LEVEL
    if not lit.any():
        return False
    rows, columns = (slice(found[0], found[-1] + 1) for found in (np.flatnonzero(lit.any(side)) for side in (1, 0)))
    before, after = before[rows, columns], after[rows, columns]  # black bars would match across any cut
    a, b = (
        np.asarray(Image.fromarray(cells.astype(np.uint8)).resize(_THUMBNAIL, Image.Resampling.BOX), np.float32)
        for cells in (before, after)
    )
    both = rearrange(np.stack([a, b]), "two (h bh) (w bw) c -> (h w) (two bh bw) c", bh=_BLOCK, bw=_BLOCK)
    has_texture = np.ptp(both, axis=1).max(1) > _BLANK_LEVELS  # a plain background would match across a cut too
    if has_texture.mean() < 0.25:
        return False
    return any(np.quantile(_mismatch(x, y)[has_texture], 0.25) > _CUT_LEVELS for x, y in ((a, b), (b, a)))


def _mismatch(source: NDArray[np.float32], target: NDArray[np.float32]) -> NDArray[np.float32]:
    """For each block of `target`, its mean difference from the best match in `source`."""
    padded = np.pad(source, ((_REACH, _REACH), (_REACH, _REACH), (0, 0)), mode="edge")
    differences = np.abs(sliding_window_view(padded, target.shape)[:, :, 0] - target)  # one per shift
    per_shift = reduce(differences, "dy dx (h bh) (w bw) c -> (dy dx) (h w)", "mean", bh=_BLOCK, bw=_BLOCK)
    best: NDArray[np.float32] = per_shift.min(0)
    return best
