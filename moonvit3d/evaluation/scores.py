"""Accuracy and recall, with their intervals."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_Z = 1.96


class Accuracy(NamedTuple):
    """A share from 0 to 1, and its 95% interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{100 * self.value:.1f} ({100 * self.low:.0f} to {100 * self.high:.0f})"


def score_vectors(
    kind: str, clip_vectors: Tensor, text_vectors: Tensor, matches: Collection[tuple[int, int]]
) -> dict[str, Accuracy]:
    """With "label" each clip ranks the texts, and with "caption" each text ranks the clips.

    `matches` are (clip, text) pairs. Where a query has several, any is right.
    """
    return score_matrix(kind, clip_vectors @ text_vectors.T, matches)


def score_matrix(kind: str, scores: Tensor, matches: Collection[tuple[int, int]]) -> dict[str, Accuracy]:
    """As `score_vectors`, from the scores of (clips, texts)."""
    clips, texts = torch.tensor(sorted(set(matches))).T
    is_match = torch.zeros_like(scores, dtype=torch.bool).index_put_((clips, texts), torch.tensor(True))
    if kind == "label":
        ranks = _ranks(scores, is_match)
        return {f"top-{k}": _share(ranks < k, range(len(ranks))) for k in (1, 5)}
    ranks = _ranks(scores.T, is_match.T)[texts]
    return {f"recall@{k}": _share(ranks < k, clips.tolist()) for k in (1, 5, 10)}


def _ranks(scores: Tensor, is_match: Tensor) -> Tensor:
    """For each row, how many wrong columns score as high as its best right one. So a tie counts as a miss."""
    best = scores.masked_fill(~is_match, -torch.inf).amax(1, keepdim=True)
    return ((scores >= best) & ~is_match).sum(1)


def _share(hits: Tensor, clips: Sequence[int]) -> Accuracy:
    """With Wilson's interval. Captions of one clip are correlated, so it uses the effective sample size."""
    share = hits.double().mean().item()
    variance = (torch.tensor(clips).bincount(hits.double() - share) ** 2).sum().item() / len(hits) ** 2
    size = min(len(hits), share * (1 - share) / variance) if variance > 1e-12 else len(set(clips))
    centre = (share + _Z**2 / (2 * size)) / (1 + _Z**2 / size)
    reach = _Z * math.sqrt(share * (1 - share) / size + _Z**2 / (4 * size**2)) / (1 + _Z**2 / size)
    return Accuracy(share, max(0, centre - reach), min(1, centre + reach))
