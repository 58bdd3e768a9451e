"""Encoding files for an index, here or on a worker, and what that is expected to cost."""

from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, replace

from moonvit3d._utils.progress import Advance
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.errors import MediaError
from moonvit3d.index.parts import Rows
from moonvit3d.inference import jobs as feed
from moonvit3d.inference import pipeline
from moonvit3d.inference.encoder import Encoder
from moonvit3d.media import open_media
from moonvit3d.preprocess import plan_input
from moonvit3d.sampling import Sampling

Outcome = Rows | str  # or the cause of a failure


@dataclass(frozen=True)
class Job:
    media: str
    samples: range | None = None


@dataclass(frozen=True)
class Estimate:
    flops: int
    samples: int = 1
    frames_per_group: int = 1


def estimate(path: str, config: MoonViT3DConfig, sampling: Sampling) -> Estimate:
    """From headers. A bad file costs next to nothing: its failure is recorded when its turn comes."""
    try:
        with open_media(path) as source:
            input_plan = plan_input(source, config, sampling)
    except MediaError:
        return Estimate(1)
    return Estimate(input_plan.flops(config), input_plan.schedule.samples or 1, input_plan.frames_per_group)


def encode_jobs(
    encoder: Encoder, jobs: Iterable[Job], sampling: Sampling, advance: Advance = lambda flops: None
) -> Generator[Outcome, None, None]:
    fed = [feed.Job(job.media, replace(sampling, pool_time_first=True), job.samples) for job in jobs]
    results = pipeline.embed_each(encoder.model, fed, decoder=encoder.decoder, workers=encoder.workers, advance=advance)
    with closing(results):
        for result, error, _ in results:
            if result is None:
                yield str(error)
            else:
                yield Rows(result.start_seconds.numpy(), result.end_seconds.numpy(), result.vectors.numpy())
