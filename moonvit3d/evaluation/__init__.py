"""Scores a model on your own labelled clips: zero-shot, or with a k-NN or linear probe."""

from moonvit3d.evaluation.evaluating import DEFAULT_TEMPLATE, evaluate
from moonvit3d.evaluation.results import Evaluation, MethodResult
from moonvit3d.evaluation.scores import Accuracy, score_vectors
from moonvit3d.labels import read_labels

__all__ = ["DEFAULT_TEMPLATE", "Accuracy", "Evaluation", "MethodResult", "evaluate", "read_labels", "score_vectors"]
