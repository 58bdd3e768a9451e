"""What a real video costs when only its changes are computed, in units of one frame."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from moonvit3d.benchmark.scaling import time_repeatedly
from moonvit3d.benchmark.workload import Workload
from moonvit3d.inference.embedding import Embedding
from moonvit3d.inference.encoder import Encoder
from moonvit3d.inference.planning import Plan, plan
from moonvit3d.media import Source
from moonvit3d.sampling import Sampling, resolve_sampling

TABLE_HEADER = (
    f"{'':8}{'exact':>22}{'skipping unchanged':>22}{'groups':>14}{'cosine to exact':>18}\n"
    f"{'frames':>8}{'seconds':>10}{'x 1 frame':>12}{'seconds':>10}{'x 1 frame':>12}"
    f"{'encoded':>14}{'mean':>9}{'lowest':>9}"
)


@dataclass(frozen=True)
class Excerpt:
    """The first frames of a video: the sampling that takes them, and its plan."""

    sampling: Sampling
    plan: Plan


def choose_excerpts(
    source: Source, workload: Workload, frame_counts: Sequence[int], *, fps: float | None, frames_apart: bool | None
) -> list[Excerpt]:
    """Shortest first, from one frame. A count that the video does not reach becomes its length."""
    if source.is_image:
        raise ValueError(f"{source.name}: is an image. --video takes a video.")
    config = workload.config
    sampling = Sampling(fps=fps, frames_apart=frames_apart, frames_per_group=workload.own_config.frames_per_group)
    sampling = resolve_sampling(sampling, config)
    rate = sampling.fps or source.own_fps or config.fps
    excerpts: dict[int, Excerpt] = {}
    for frames in sorted({1, *frame_counts}):
        shortened = replace(sampling, end_seconds=frames / rate)
        planned = plan(source, config, shortened)
        excerpts.setdefault(planned.frames, Excerpt(shortened, planned))
    return list(excerpts.values())


def measure_excerpts(workload: Workload, path: str, excerpts: Sequence[Excerpt]) -> Iterator[dict[str, Any]]:
    """A row for each excerpt: its time from the file to its vectors, exactly and with `skip_unchanged`."""
    encoder = Encoder(workload.load())
    encoder.encode(path, excerpts[0].sampling, tokens=False)  # warms up
    one_frame = None
    for excerpt in excerpts:
        exact, exact_seconds = _time(encoder, path, excerpt.sampling)
        cheap, seconds = _time(encoder, path, replace(excerpt.sampling, skip_unchanged=True))
        one_frame = one_frame or exact_seconds
        # A skipped group is represented by the last one that was encoded.
        standing_in = torch.searchsorted(cheap.start_seconds, exact.start_seconds, right=True) - 1
        cosines = torch.linalg.vecdot(exact.vectors, cheap.vectors[standing_in])
        yield {
            "frames": excerpt.plan.frames,
            "exact_seconds": exact_seconds,
            "exact_over_one_frame": exact_seconds / one_frame,
            "seconds": seconds,
            "over_one_frame": seconds / one_frame,
            "groups": len(exact.vectors),
            "groups_encoded": len(cheap.vectors),
            "mean_cosine": cosines.mean().item(),
            "lowest_cosine": cosines.min().item(),
        }


def table_row(row: dict[str, Any]) -> str:
    """A row of the results, to go under `TABLE_HEADER`."""
    groups = f"{row['groups_encoded']:,} of {row['groups']:,}"
    return (
        f"{row['frames']:>8,}{row['exact_seconds']:>10.3f}{row['exact_over_one_frame']:>12,.1f}"
        f"{row['seconds']:>10.3f}{row['over_one_frame']:>12,.1f}{groups:>14}"
        f"{row['mean_cosine']:>9.4f}{row['lowest_cosine']:>9.4f}"
    )


def _time(encoder: Encoder, path: str, sampling: Sampling) -> tuple[Embedding, float]:
    embeddings: list[Embedding] = []
    timing = time_repeatedly(
        lambda: embeddings.append(encoder.encode(path, sampling, tokens=False)), encoder.model.device
    )
    return embeddings[-1], statistics.median(timing.seconds)
