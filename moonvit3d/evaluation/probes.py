"""Classifiers on frozen vectors. Each gives a score for every class, (queries, classes)."""

import torch
import torch.nn.functional as F
from torch import Tensor

NEIGHBOURS, TEMPERATURE = 20, 0.07  # DINO's
_QUERIES_PER_BLOCK = 256
_PENALTIES = (10.0, 1.0, 0.1, 0.01, 1e-3, 1e-4)  # scikit-learn's 1 / C
_FALLBACK_PENALTY = 0.01  # where no class has a clip to spare
_VALIDATION_STRIDE = 5


def knn_scores(vectors: Tensor, examples: Tensor, queries: Tensor, classes: int) -> Tensor:
    """DINO's weighted k-NN: the 20 nearest examples vote with exp(cosine / 0.07). A clip never votes for itself.

    `examples` holds (clip, class) rows and `queries` holds clips, where a clip is a row of the unit `vectors`.
    """
    clips, labels = examples.T
    known, votes = vectors[clips], []
    for block in queries.split(_QUERIES_PER_BLOCK):
        cosines = (vectors[block] @ known.T).masked_fill(block[:, None] == clips, -torch.inf)
        nearest, index = cosines.topk(min(NEIGHBOURS, len(clips)))
        votes.append(torch.zeros(len(block), classes).scatter_add(1, labels[index], (nearest / TEMPERATURE).exp()))
    return torch.cat(votes)


def linear_scores(vectors: Tensor, examples: Tensor, queries: Tensor, classes: int) -> Tensor:
    """Logistic regression, with its L2 penalty chosen inside the examples. The arguments are those of `knn_scores`."""
    clips, labels = examples.T
    seen, labels = labels.unique(return_inverse=True)
    centred = vectors - vectors[clips].mean(0)  # towers differ in how much of their vectors all inputs share
    features = centred / centred[clips].square().sum(1).mean().sqrt().clamp(min=1e-12)

    weight, bias = fit_logistic(features[clips], labels, _choose_penalty(features[clips], labels))
    scores = torch.full((len(queries), classes), -torch.inf)
    return scores.index_copy(1, seen, features[queries] @ weight + bias)


def _choose_penalty(features: Tensor, labels: Tensor) -> float:
    """Holds out every fifth example of each class, fits on the others, and picks the lowest held-out loss."""
    is_held_out = torch.zeros_like(labels, dtype=torch.bool)
    for label in labels.unique():
        is_held_out[(labels == label).nonzero()[1::_VALIDATION_STRIDE]] = True
    if not is_held_out.any():
        return _FALLBACK_PENALTY

    def held_out_loss(penalty: float) -> float:
        weight, bias = fit_logistic(features[~is_held_out], labels[~is_held_out], penalty)
        return F.cross_entropy(features[is_held_out] @ weight + bias, labels[is_held_out]).item()

    return min(_PENALTIES, key=held_out_loss)


@torch.inference_mode(False)
def fit_logistic(features: Tensor, labels: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """The weight, (width, classes), and bias that minimise the summed cross-entropy + penalty * |weight|^2 / 2."""
    features, labels, classes = features.clone(), labels.clone(), int(labels.max()) + 1  # they may be inference tensors
    weight, bias = torch.zeros(features.shape[1], classes, requires_grad=True), torch.zeros(classes, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=500, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(features @ weight + bias, labels) + penalty * weight.square().sum() / (2 * len(labels))
        loss.backward()
        return loss

    optimizer.step(objective)
    return weight.detach(), bias.detach()


PROBES = {"knn": knn_scores, "linear": linear_scores}
