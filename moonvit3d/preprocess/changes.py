"""Decides on pixels, before the model runs, whether anything changed or moved, and whether there was a cut."""

from collections.abc import Sequence
from itertools import product

import numpy as np
from einops import rearrange, reduce
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image

from moonvit3d.media import Pixels, over_white

Cells = NDArray[np.int16]  # (rows, columns, 3): the mean colour of each small square of a frame

_CELL_PIXELS = 8  # a 16x16 mark always covers a whole cell, and compression noise mostly averages out inside one
_SMALL_FRAME_PIXELS = 320  # below this, cells are half the size
_CHANGE_LEVELS = 12  # of 255, in any channel of any cell
_MOTION_SHARE = 0.02  # of the cells

_THUMBNAIL = (32, 24)
_BLOCK = 4  # thumbnail pixels
_REACH = 6  # how far a block may have moved between two samples: a fifth of the frame
_CUT_LEVELS = 13  # mean difference from a block's best match
_BLANK_LEVELS = 4
_BLACK_LEVEL = 16


def cell_means(pixels: Pixels) -> Cells:
    cell = _CELL_PIXELS if max(pixels.shape) >= _SMALL_FRAME_PIXELS else _CELL_PIXELS // 2
    return np.asarray(Image.fromarray(over_white(pixels)).reduce(cell), dtype=np.int16)


def is_unchanged(group: Sequence[Cells], reference: Sequence[Cells]) -> bool:
    """Frame by frame. Groups of different lengths match only if both are still."""
    pairs = zip(group, reference, strict=True) if len(group) == len(reference) else product(group, reference)
    return all(np.abs(ours - theirs).max() <= _CHANGE_LEVELS for ours, theirs in pairs)


def has_moved(first: Cells, later: Cells) -> bool:
    """True if so much has changed in place that the mean of the two frames would blur it."""
    return bool((np.abs(first - later).max(2) > _CHANGE_LEVELS).mean() > _MOTION_SHARE)


def is_cut(before: Cells, after: Cells) -> bool:
    """True if not even a quarter of one frame can be found nearby in the other.

    Samples are far apart in time, so within a shot much can move. Plain differences would take that for a cut.
    """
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
    has_texture = np.ptp(both, axis=1).max(1) > _BLANK_LEVELS  # and so would a plain background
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
