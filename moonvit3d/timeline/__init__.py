"""Label a video over time by text."""

from moonvit3d.timeline.labelling import label_timeline
from moonvit3d.timeline.plot import plot_timeline
from moonvit3d.timeline.segments import Segment

__all__ = ["Segment", "label_timeline", "plot_timeline"]
