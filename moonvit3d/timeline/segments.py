"""Turns each group's scores into labelled stretches of time."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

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
