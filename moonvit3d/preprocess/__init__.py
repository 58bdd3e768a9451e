"""Frames to groups of patches: sizes and token counts, grouping, packing."""

from moonvit3d.preprocess.grouping import Group, read_groups
from moonvit3d.preprocess.layout import Layout, make_layout
from moonvit3d.preprocess.packing import Packed, pack
from moonvit3d.preprocess.patches import normalise

__all__ = ["Group", "Layout", "Packed", "make_layout", "normalise", "pack", "read_groups"]
