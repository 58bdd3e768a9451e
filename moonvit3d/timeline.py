"""Label a video over time by text, and plot the result."""

import math
import os
import textwrap
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from moonvit3d._utils.atomic import atomic_file
from moonvit3d._utils.checks import require_extra, require_number
from moonvit3d._utils.files import StrPath, check_png_output
from moonvit3d.inference.embedding import Embedding
from moonvit3d.inference.encoder import Encoder
from moonvit3d.media import Media, can_reopen, open_media, read_frames
from moonvit3d.sampling import Sampling, sampling_or_default, search_sampling

Doubles = NDArray[np.float64]

# Both were chosen by `benchmarks/timeline.py`, on other clips than those that it reports on.
MIN_SCORE = 1e-3
SMOOTHING = 1.0


@dataclass(frozen=True)
class Segment:
    """A stretch of a video with one label.

    Attributes:
        label: The text that fits best, or None if none of them fits.
        start_seconds: Where it starts.
        end_seconds: Where it ends.
        score: SigLIP's probability for the label, from its mean logit. Without a label, that of the best text.
    """

    label: str | None
    start_seconds: float
    end_seconds: float
    score: float


def find_segments(
    logits: Doubles, labels: list[str], starts: Doubles, ends: Doubles, *, min_score: float, smoothing: float
) -> list[Segment]:
    """`logits` is (groups, labels). "None of these" competes as one more label, whose score is always `min_score`."""
    seconds = ends - starts if ends[-1] > starts[0] else np.ones(len(starts))  # an image has no duration
    threshold = math.log(min_score / (1 - min_score)) if min_score else -math.inf
    evidence = np.column_stack([logits, np.full(len(logits), threshold)]) * seconds[:, None]
    chosen = _viterbi(evidence, smoothing)

    segments = []
    edges = [0, *(np.flatnonzero(np.diff(chosen)) + 1), len(chosen)]
    for first, stop in pairwise(edges):
        means = np.average(logits[first:stop], axis=0, weights=seconds[first:stop])
        label = labels[chosen[first]] if chosen[first] < len(labels) else None
        score = 1 / (1 + math.exp(-means.max()))  # the best path gives a stretch the label with the best mean
        segments.append(Segment(label, float(starts[first]), float(ends[stop - 1]), score))
    return segments


def _viterbi(evidence: Doubles, switch_cost: float) -> NDArray[np.intp]:
    """The label of each group that maximises the summed evidence, less `switch_cost` for each change of label."""
    totals = evidence.copy()  # of the best path that ends with each label at each group
    for group in range(1, len(totals)):
        before = totals[group - 1]
        totals[group] += np.maximum(before, before.max() - switch_cost)

    chosen: NDArray[np.intp] = totals.argmax(axis=1)
    for group in reversed(range(len(totals) - 1)):
        following = chosen[group + 1]
        if totals[group, following] >= totals[group].max() - switch_cost:
            chosen[group] = following
    return chosen


def label_timeline(
    video: "Media | Embedding",
    labels: Sequence[str],
    encoder: Encoder,
    sampling: Sampling | None = None,
    *,
    min_score: float = MIN_SCORE,
    smoothing: float = SMOOTHING,
    progress: bool = False,
) -> list[Segment]:
    """Say which of some texts describes each stretch of a video, if any does.

    Args:
        video: A video, or its `Embedding` from the same model.
        labels: The texts, such as ["a bird", "a street"].
        encoder: A SigLIP model.
        sampling: How to sample a video. By default, as for a new index.
        min_score: The probability below which no label fits. With 0, the best label is always given.
        smoothing: The cost of a change of label, in logits times seconds. With 0, each group stands alone.
        progress: Show a progress bar on stderr.

    Returns:
        Segments in order of time, without gaps. Neighbours differ in their label.

    Raises:
        MediaError: The video cannot be read.
        CheckpointError: The model was saved without its logit scale and bias.
        ValueError: An option is invalid, the model has no text encoder, or the embedding was made by another
            model or with another sampling.
    """
    check_options(video, labels, sampling, min_score=min_score, smoothing=smoothing)
    labels = list(dict.fromkeys(labels))
    identity = encoder.model.identity
    if encoder.model.text_encoder_files is None:
        raise ValueError(f"{identity} has no text encoder, which a timeline needs. SigLIP models have one.")
    if isinstance(video, Embedding) and video.model.fingerprint != identity.fingerprint:
        raise ValueError(f"The embedding was made by {video.model}, not by {identity}. Use that model.")

    scale, bias = encoder.model.text_encoder_files.scale_and_bias()
    texts = encoder.encode_text(labels)
    if isinstance(video, Embedding):
        embedding = video
    else:
        (embedding,) = encoder.encode(
            [video], search_sampling(sampling, encoder.config), tokens=False, progress=progress
        )
    logits = scale * (embedding.vectors @ texts.T).double().numpy() + bias  # (groups, labels)

    starts, ends = embedding.start_seconds.numpy(), _end_seconds(video, embedding, encoder.config.fps)
    return find_segments(logits, labels, starts, ends, min_score=min_score, smoothing=smoothing)


def check_options(
    video: "Media | Embedding",
    labels: Sequence[str],
    sampling: Sampling | None,
    *,
    min_score: float = MIN_SCORE,
    smoothing: float = SMOOTHING,
) -> None:
    """Refuses bad arguments of `label_timeline`. It needs no model, so a command can call it before loading one."""
    if isinstance(video, list | tuple):
        raise ValueError("A timeline is of one video. For frames in a list, pass Clip(frames).")
    if isinstance(labels, str) or not labels or not all(isinstance(text, str) and text.strip() for text in labels):
        raise ValueError(f'The labels must be a list of texts, such as ["a bird", "a street"], not {labels!r}.')
    if require_number("min_score", min_score, allow_zero=True) >= 1:
        raise ValueError(f"min_score is a probability, and must be below 1, not {min_score!r}.")
    require_number("smoothing", smoothing, allow_zero=True)
    if isinstance(video, Embedding) and not video.was_sampled_with(sampling_or_default(sampling)):
        raise ValueError(f"The embedding was made with {video.sampling}. To sample otherwise, pass the video.")
    if isinstance(video, str | os.PathLike):
        with open_media(video):
            pass


def _end_seconds(video: "Media | Embedding", embedding: Embedding, model_fps: float) -> Doubles:
    """The last sample's interval can run past the end of the video."""
    ends: Doubles = embedding.end_seconds.numpy()
    if isinstance(video, Embedding) or not can_reopen(video):
        return ends
    with open_media(video, quiet=True) as source:
        source.assume_fps(model_fps)
        return ends.clip(max=source.duration) if source.duration else ends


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
        ValueError: There are no segments, or `path` cannot be written, has another suffix or is the video.
    """
    require_extra("plot", "Plotting a timeline")
    from matplotlib.figure import Figure

    check_png_output(path, inputs=[video] if video else [])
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
    """The thumbnails are evenly spaced, and a line joins each to the moment that it shows."""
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
