"""Cuts the work for a cluster. Wall time is the slowest worker's, so tasks are of bounded cost and go longest first."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from moonvit3d.index.work import Estimate, Piece

_TASKS_PER_WORKER = 8  # the last task to finish is then at most an eighth of a worker's share
_MAX_TASK_FLOPS = 2e15  # seconds on a GPU; bounds what a lost worker costs
_MAX_TASK_FILES = 256


@dataclass
class Task:
    pieces: list[Piece]
    flops: float


def make_tasks(estimates: Mapping[str, Estimate], workers: int, *, split_videos: bool) -> list[Task]:
    """Long videos are split where groups begin, and small files are bundled so that they can share batches."""
    target = min(_MAX_TASK_FLOPS, sum(each.flops for each in estimates.values()) / (workers * _TASKS_PER_WORKER))
    tasks, bundle = [], Task([], 0)
    for path, each in estimates.items():
        groups = math.ceil(each.samples / each.frames_per_group)
        if split_videos and each.flops > target and groups > 1:
            step = max(1, int(groups * target / each.flops)) * each.frames_per_group
            segments = (range(first, min(first + step, each.samples)) for first in range(0, each.samples, step))
            tasks += [Task([Piece(path, samples)], each.flops * len(samples) / each.samples) for samples in segments]
            continue
        if not bundle.pieces or bundle.flops + each.flops > target or len(bundle.pieces) == _MAX_TASK_FILES:
            tasks.append(bundle := Task([], 0))
        bundle.pieces.append(Piece(path))
        bundle.flops += each.flops
    return sorted(tasks, key=lambda task: -task.flops)
