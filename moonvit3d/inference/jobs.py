"""One input's way through the model, as events.

A job's events are `Started`, its groups in order, and `Finished`. After a failure, the next and last event is a
`Finished` that carries the error.
"""

from collections.abc import Generator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

from torch import Tensor

from moonvit3d.config import MoonViT3DConfig
from moonvit3d.media import Media, open_media
from moonvit3d.preprocess import Group, InputPlan, plan_input, read_groups
from moonvit3d.sampling import Sampling


@dataclass(frozen=True, eq=False)
class Job:
    media: Media
    sampling: Sampling
    samples: Sequence[int] | None = None  # the samples to use, in whole groups; by default all
    keep_tokens: bool = False
    shrink_early: bool = False  # see `read_groups`
    at_once: bool = False  # no group waits for others to share its batch; always so for a live input


def search_job(media: Media, sampling: Sampling, config: MoonViT3DConfig, samples: Sequence[int] | None = None) -> Job:
    """A job for vectors only. For SigLIP's single frames, the decoder does part of the resizing, which is faster."""
    return Job(media, sampling, samples, shrink_early=config.resize == "stretch" and sampling.frames_per_group == 1)


@dataclass(frozen=True)
class Started:
    name: str
    input_plan: InputPlan
    is_live: bool


@dataclass(frozen=True)
class EncodedGroup:
    group: Group  # without its patches
    tokens: Tensor | None
    vector: Tensor


@dataclass(frozen=True)
class Finished:
    error: BaseException | None = None
    warnings: tuple[str, ...] = ()


Event = Started | Group | EncodedGroup | Finished  # after the model, a `Group` is one that was skipped
Batch = list[tuple[Job, Event]]


def patch_count(event: Event) -> int:
    """How much work the event is for the model."""
    return len(event.patches) if isinstance(event, Group) and event.patches is not None else 0


def decode(job: Job, config: MoonViT3DConfig, decoder: str, resizing: Executor | None) -> Generator[Event, None, None]:
    """The job's events, up to the model."""
    try:
        with open_media(job.media, decoder) as source:
            input_plan = plan_input(source, config, job.sampling)
            yield Started(source.name, input_plan, is_live=source.duration is None)
            yield from read_groups(source, input_plan, config, job.sampling, job.samples, resizing, job.shrink_early)
    except GeneratorExit:
        raise
    except BaseException as error:  # it is raised or reported on the consumer's thread
        yield Finished(error)
    else:
        yield Finished(warnings=source.warnings)
