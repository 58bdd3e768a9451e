"""Draws a timeline."""

import textwrap
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from moonvit3d._utils.atomic import atomic_file
from moonvit3d._utils.checks import require_extra
from moonvit3d._utils.files import StrPath, check_output_file
from moonvit3d.media import read_frames
from moonvit3d.sampling import Sampling
from moonvit3d.timeline.segments import Segment

NO_LABEL = "(none of these)"
_THUMBNAILS, _THUMBNAIL_SIZE = 10, (160, 110)


def plot_timeline(segments: Sequence[Segment], path: StrPath, *, video: StrPath | None = None) -> None:
    """Write a PNG with a row of bars for each label that occurs.

    Args:
        segments: From `label_timeline`.
        path: The file to write.
        video: The video's file. With it, the ten longest segments get a thumbnail each.

    Raises:
        ImportError: The `plot` extra is not installed.
        MediaError: The video cannot be read.
        ValueError: There are no segments, or `path` cannot be written or is the video.
    """
    require_extra("plot", "Plotting a timeline")
    from matplotlib.figure import Figure

    check_output_file(path, inputs=[video] if video else [])
    if not segments:
        raise ValueError("There are no segments to plot. Pass the result of label_timeline.")
    labels = sorted(dict.fromkeys(segment.label for segment in segments), key=lambda label: label is None)
    colours = {label: "lightgrey" if label is None else f"C{row % 10}" for row, label in enumerate(labels)}

    heights = [1.3 if video else 0.01, 0.6 + 0.35 * len(labels)]  # inches
    figure = Figure(figsize=(14, sum(heights)), layout="constrained")
    strip, bars = figure.subplots(2, height_ratios=heights)
    strip.set_axis_off()
    for row, label in enumerate(labels):
        spans = [(s.start_seconds, s.end_seconds - s.start_seconds) for s in segments if s.label == label]
        bars.broken_barh(spans, (row - 0.4, 0.8), color=colours[label])
    names = [textwrap.fill(label or NO_LABEL, 32, max_lines=2) for label in labels]
    bars.set_yticks(range(len(labels)), names, parse_math=False)
    bars.set(xlabel="seconds", xmargin=0, ylim=(len(labels) - 0.5, -0.5))
    bars.grid(axis="x", alpha=0.3)

    if video:
        _draw_thumbnails(strip, bars, segments, colours, video)
    with atomic_file(path) as staged:
        figure.savefig(staged, format="png", dpi=100)


def _draw_thumbnails(
    strip: Any, bars: Any, segments: Sequence[Segment], colours: dict[str | None, str], video: StrPath
) -> None:
    """Evenly spaced, each with a line to the moment that it shows."""
    longest = sorted(segments, key=lambda segment: segment.start_seconds - segment.end_seconds)[:_THUMBNAILS]
    for place, segment in enumerate(sorted(longest, key=lambda segment: segment.start_seconds)):
        # From a little before the middle, since the last segment can end after the video does.
        seconds = segment.start_seconds + 0.4 * (segment.end_seconds - segment.start_seconds)
        with closing(read_frames(video, Sampling(start_seconds=seconds))) as frames:
            picture = ImageOps.pad(Image.fromarray(next(frames).pixels), _THUMBNAIL_SIZE)

        centre, width = (place + 0.5) / len(longest), 0.95 / _THUMBNAILS
        axes = strip.inset_axes((centre - width / 2, 0.25, width, 0.75), xticks=[], yticks=[])
        axes.imshow(np.asarray(picture))
        axes.spines[:].set(color=colours[segment.label], linewidth=3)
        line = {"arrowstyle": "-", "color": colours[segment.label]}
        moment = {"xy": (seconds, 1), "xycoords": bars.get_xaxis_transform()}
        axes.annotate("", **moment, xytext=(0.5, 0), textcoords="axes fraction", arrowprops=line).set_in_layout(False)
