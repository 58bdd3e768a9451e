"""What `train --objective retrieval` gains on real video, beside a linear probe. About 15 minutes on two cores.

FOOTAGE holds workouts/ and order/, each with a labels.csv. docs/quality.md says where they come from.

Usage: python benchmarks/retrieval.py FOOTAGE [workouts] [order]
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from measuring import SIGLIP2, publish
from moonvit3d import Encoder, Sampling
from moonvit3d.cli import app
from moonvit3d.labels import read_labels

OPTIONS = {"workouts": (), "order": ("--learning-rate", 5e-3)}  # order is new to the model, so the head must move far


def trained(labels: Path, *options: object) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as output:
        command = "train", labels, "--objective", "retrieval", "-o", output, "--steps", 100, "--batch-size", 32
        app(list(map(str, (*command, "--num-frames", 4, *options))), standalone_mode=False)
        first, *_, last = map(json.loads, Path(output, "metrics.jsonl").read_text().splitlines())
    return {"before": first["held_out_before"]["top-1"], "after": last["held_out"]["top-1"]}


def probes(labels: Path) -> dict[str, float]:
    """Ridge regression on the first and last frames' vectors: on their sum, and on their difference."""
    clips, encoder = read_labels(labels).examples, Encoder.from_pretrained(SIGLIP2, quantize="auto")
    embeddings = encoder.encode([each.path for each in clips], Sampling(num_frames=2, frames_per_group=1), tokens=False)
    first, last = torch.stack([each.vectors for each in embeddings]).unbind(1)
    names = sorted({each.text for each in clips})
    classes = torch.tensor([names.index(each.text) for each in clips])
    is_test, results = torch.tensor([each.split == "test" for each in clips]), {}
    for name, features in (("sum", F.normalize(first + last)), ("difference", F.normalize(last - first))):
        seen = features[~is_test]
        weights = seen.T @ torch.linalg.solve(
            seen @ seen.T + 0.1 * torch.eye(len(seen)), F.one_hot(classes[~is_test]).float()
        )
        results[f"probe on the {name}"] = ((features @ weights).argmax(1) == classes)[is_test].float().mean().item()
    return results


if __name__ == "__main__":
    for name in sys.argv[2:] or OPTIONS:
        labels = Path(sys.argv[1], name, "labels.csv")
        results: dict[str, Any] = trained(labels, *OPTIONS[name]) | probes(labels)
        publish(f"retrieval-{name}", results)
