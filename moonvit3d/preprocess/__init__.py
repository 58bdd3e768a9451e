"""Frames to groups of patches: sizes and token counts, grouping, packing."""

from moonvit3d.preprocess.grouping import Group, group_starts, read_groups
from moonvit3d.preprocess.input_plan import InputPlan, MediaPlaceholder, plan_input
from moonvit3d.preprocess.packing import Packed, pack
from moonvit3d.preprocess.patches import normalise

__all__ = [
    "Group",
    "InputPlan",
    "MediaPlaceholder",
    "Packed",
    "group_starts",
    "normalise",
    "pack",
    "plan_input",
    "read_groups",
]
