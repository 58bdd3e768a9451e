"""Streams inputs through the model: a thread decodes and fills passes, and the caller's thread runs them.

The events of an input are always `Started`, its groups in order, and `Finished`. A failure can cut that short,
to a `Finished` that carries the error, and the next input goes on.
"""

import threading
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moonvit3d._utils.memory import require_room_for_tokens
from moonvit3d._utils.progress import Advance
from moonvit3d.checkpoints.identity import ModelIdentity
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.inference.embedding import Embedding
from moonvit3d.inference.prefetch import prefetch
from moonvit3d.media import Media, open_media
from moonvit3d.model import MoonViT3D
from moonvit3d.preprocess import Group, InputPlan, cost, normalise, plan_input, read_groups
from moonvit3d.sampling import Sampling


@dataclass(frozen=True)
class Job:
    media: Media
    samples: range | None = None  # a part of the input, beginning where a group does


@dataclass(frozen=True)
class Started:
    name: str
    input_plan: InputPlan
    is_live: bool


@dataclass(frozen=True)
class Encoded:
    group: Group  # without its patches
    tokens: Tensor | None
    vector: Tensor


@dataclass(frozen=True)
class Finished:
    error: ValueError | OSError | None = None


Event = Started | Group | Encoded | Finished  # after the model, a `Group` is one that was skipped


def _decode(
    jobs: Iterable[Job], config: MoonViT3DConfig, sampling: Sampling, decoder: str
) -> Generator[Event, None, None]:
    for job in jobs:
        try:
            with open_media(job.media, decoder) as source:
                input_plan = plan_input(source, config, sampling)
                yield Started(source.name, input_plan, is_live=source.duration is None)
                yield from read_groups(source, input_plan, config, sampling, job.samples)
        except (ValueError, OSError) as error:
            yield Finished(error)
        else:
            yield Finished()


def _fill_passes(
    events: Generator[Event, None, None], capacity: int, at_once: bool, stopping: threading.Event
) -> Generator[list[Event], None, None]:
    """A pass leaves when another group like its last would not fit. A live input's groups leave one by one."""
    batch: list[Event] = []
    patches, is_live = 0, False
    with closing(events):
        for event in events:
            if stopping.is_set():
                return
            is_live = event.is_live if isinstance(event, Started) else is_live
            size = len(event.patches) if isinstance(event, Group) and event.patches is not None else 0
            if patches and patches + size > capacity:
                yield batch
                batch, patches = [], 0
            batch.append(event)
            patches += size
            if not patches or patches + size > capacity or at_once or is_live:
                yield batch
                batch, patches = [], 0
    if batch:
        yield batch


@torch.no_grad()
def _run_pass(model: MoonViT3D, groups: list[Group], keep_tokens: bool) -> list[Encoded]:
    config = model.config
    patches = torch.cat([group.patches for group in groups if group.patches is not None]).to(model.device)
    counts = [config.count_tokens(*group.grid[1:]) for group in groups]
    grid_thw = torch.tensor([group.grid for group in groups], device="cpu")
    try:
        pooled = model.tower(normalise(patches, config), grid_thw)
        vectors = model.vector_head(pooled, counts)
        projected = model.projector(pooled) if keep_tokens else None
    except torch.OutOfMemoryError as error:
        raise MemoryError(
            f"{model.device} ran out of memory on {len(patches):,} patches. Lower max_patches."
        ) from error
    if not all(output.isfinite().all() for output in (vectors, projected) if output is not None):
        raise ValueError(f"The model's output is not finite in {model.dtype}. Use float32, or check its weights.")
    tokens = [None] * len(groups) if projected is None else projected.cpu().split(counts)
    return [Encoded(replace(g, patches=None), t, v) for g, t, v in zip(groups, tokens, vectors.cpu(), strict=True)]


def run(
    model: MoonViT3D, jobs: Iterable[Job], sampling: Sampling, decoder: str, *, keep_tokens: bool, at_once: bool = False
) -> Generator[Event, None, None]:
    """With `at_once`, no group waits for others to share its pass."""
    stopping = threading.Event()
    decoded = _decode(jobs, model.config, sampling, decoder)
    passes = _fill_passes(decoded, cost.batch_patches(model.device.type), at_once, stopping)
    with closing(prefetch(passes, stopping)) as ready:
        for batch in ready:
            groups = [event for event in batch if isinstance(event, Group) and event.patches is not None]
            encoded = dict(zip(groups, _run_pass(model, groups, keep_tokens), strict=True)) if groups else {}
            for event in batch:
                yield encoded.get(event, event) if isinstance(event, Group) else event


class Collector:
    """Gathers the groups of one input into an `Embedding`."""

    def __init__(self, config: MoonViT3DConfig, identity: ModelIdentity, sampling: Sampling, room: int = 1) -> None:
        """`room` is the number of groups expected. With the right one, the output is allocated once."""
        self._config, self._identity, self._sampling, self._room = config, identity, sampling, max(1, room)
        self._groups: list[Group] = []
        self._tokens: Tensor | None = None  # (room, tokens per group, width)
        self._vectors: Tensor | None = None

    def add(self, event: Encoded | Group) -> None:
        if isinstance(event, Group):
            self._groups[-1] = replace(self._groups[-1], end_seconds=event.end_seconds)
            return
        self._vectors = self._append(self._vectors, event.vector)
        if event.tokens is not None:
            self._tokens = self._append(self._tokens, event.tokens)
        self._groups.append(event.group)

    def finish(self) -> Embedding:
        assert self._vectors is not None
        groups = self._groups
        return Embedding(
            tokens=None if self._tokens is None else self._trim(self._tokens).flatten(0, 1),
            vectors=self._trim(self._vectors),
            start_seconds=torch.tensor([group.start_seconds for group in groups], dtype=torch.float64),
            end_seconds=torch.tensor([group.end_seconds for group in groups], dtype=torch.float64),
            grid_thw=torch.tensor([group.grid for group in groups]),
            tokens_per_group=torch.tensor([self._config.count_tokens(*group.grid[1:]) for group in groups]),
            model=self._identity,
            sampling=self._sampling,
        )

    def _append(self, buffer: Tensor | None, row: Tensor) -> Tensor:
        filled = len(self._groups)
        if buffer is None:
            buffer = row.new_empty(self._room, *row.shape)
        elif filled == len(buffer):
            buffer = torch.cat([buffer, torch.empty_like(buffer)])
        buffer[filled] = row
        return buffer

    def _trim(self, buffer: Tensor) -> Tensor:
        return buffer if len(buffer) == len(self._groups) else buffer[: len(self._groups)].clone()


def embed_each(
    model: MoonViT3D, jobs: Iterable[Job], sampling: Sampling, decoder: str, *, keep_tokens: bool, advance: Advance
) -> Generator[Embedding | ValueError | OSError, None, None]:
    """One result per job, in order. `advance` is told the FLOPs of each group as it is dealt with."""
    config, identity = model.config, model.identity
    with closing(run(model, jobs, sampling, decoder, keep_tokens=keep_tokens)) as events:
        for event in events:
            if isinstance(event, Started):
                exact = keep_tokens and not (sampling.content_aware or event.is_live)
                room = event.input_plan.grids().total() if exact else 1
                if exact:
                    _require_room(event, model, room)
                collector = Collector(config, identity, sampling, room)
            elif isinstance(event, Finished):
                yield event.error or collector.finish()
            else:
                collector.add(event)
                advance(cost.group_flops(config, (event.group if isinstance(event, Encoded) else event).grid))


def _require_room(started: Started, model: MoonViT3D, groups: int) -> None:
    tokens = groups * model.config.count_tokens(started.input_plan.geometry.rows, started.input_plan.geometry.columns)
    require_room_for_tokens(started.name, tokens * model.config.token_size * model.dtype.itemsize)
