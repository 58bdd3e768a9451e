"""Measures a model on your own labelled clips, beside frame-by-frame baselines."""

from moonvit3d.evaluation.evaluating import Evaluation, MethodResult, evaluate
from moonvit3d.evaluation.labels import Labels, read_labels
from moonvit3d.evaluation.scoring import Accuracy, score_vectors

__all__ = ["Accuracy", "Evaluation", "Labels", "MethodResult", "evaluate", "read_labels", "score_vectors"]
