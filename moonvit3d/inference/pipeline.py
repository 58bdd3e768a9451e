"""Joins a batcher to a runner: threads decode and pack, the caller's thread runs the model, and groups are gathered."""

import logging
import math
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moonvit3d._utils.console import Advance
from moonvit3d._utils.memory import require_room_for_tokens
from moonvit3d.config import ModelIdentity, MoonViT3DConfig
from moonvit3d.errors import INPUT_FAILURES, MediaError
from moonvit3d.inference.batcher import Batcher
from moonvit3d.inference.embedding import Embedding, Method
from moonvit3d.inference.jobs import EncodedGroup, Event, Finished, Job, Started
from moonvit3d.inference.runner import Launched, Runner
from moonvit3d.model import MoonViT3D
from moonvit3d.preprocess import Group, cost
from moonvit3d.sampling import Sampling

logger = logging.getLogger(__name__)


class Result(NamedTuple):
    embedding: Embedding | None
    error: Exception | None = None  # one of INPUT_FAILURES
    warnings: tuple[str, ...] = ()


def run(batcher: Batcher, runner: Runner) -> Generator[tuple[Job, Event], None, None]:
    """Every job's events after the model. The batcher is stopped at the end."""
    launched: deque[Launched] = deque()
    try:
        for batch in batcher.batches():
            launched.append(runner.launch(batch))
            ahead = runner.batches_ahead if batch else 0  # before the batcher waits, every result is handed over
            while launched and (not launched[0].runs or sum(bool(each.runs) for each in launched) > ahead):
                for job, event in runner.collect(launched.popleft()):
                    if isinstance(event, Finished) and event.error:
                        batcher.cancel(job)
                    yield job, event
    finally:
        batcher.stop()


def embed_each(
    model: MoonViT3D,
    jobs: Iterable[Job],
    *,
    decoder: str = "pyav",
    workers: int | None = None,
    advance: Advance = lambda amount: None,
    count_inputs: bool = False,
) -> Generator[Result, None, None]:
    """One result per job, in order. An error that is not the input's fault is raised.

    `advance` is told each group's FLOPs, or with `count_inputs` the group's share of its input.
    """
    config, identity = model.config, model.identity
    batcher = Batcher(model, jobs, decoder=decoder, workers=workers)
    ended, planned, done = None, 0, 0.0
    with closing(run(batcher, Runner(model))) as events:
        for job, event in events:
            if job is ended:  # it was refused after some of its groups had been batched
                continue
            if isinstance(event, Started):
                planned = event.input_plan.flops(config)
                try:
                    collector = Collector(config, identity, job.sampling, _expected_groups(model, job, event))
                except MediaError as error:
                    batcher.cancel(job)
                    event = Finished(error)
            if isinstance(event, EncodedGroup | Group):
                collector.add(event)
                flops = cost.group_flops(config, (event.group if isinstance(event, EncodedGroup) else event).grid)
                step = flops / (planned or math.inf) if count_inputs else flops
                advance(step)
                done += step
            elif isinstance(event, Finished):
                advance(max(0, (1 if count_inputs else planned) - done))  # what a failure or split groups left over
                ended, planned, done = job, 0, 0
                if event.error is None:
                    yield Result(collector.finish(), warnings=event.warnings)
                elif isinstance(event.error, INPUT_FAILURES):
                    logger.debug("An input failed.", exc_info=event.error)
                    yield Result(None, event.error)
                else:
                    raise event.error


def embed_all(model: MoonViT3D, jobs: Sequence[Job], **options: Any) -> list[Embedding]:
    """As `embed_each`, but the first input that fails raises its error."""
    embeddings = []
    with closing(embed_each(model, jobs, **options)) as results:
        for result in results:
            if result.embedding is None:
                raise result.error or AssertionError
            embeddings.append(result.embedding)
    return embeddings


def _expected_groups(model: MoonViT3D, job: Job, started: Started) -> int:
    """How many groups' tokens to allocate at once. Raises a MediaError if they would not fit in memory."""
    if not job.keep_tokens or job.sampling.content_aware or started.is_live or job.samples:
        return 1
    groups, (_, _, rows, columns) = started.input_plan.grids().total(), started.input_plan.geometry
    values = groups * model.config.count_tokens(rows, columns) * model.config.token_size
    require_room_for_tokens(started.name, values * model.dtype.itemsize)
    return groups


class Collector:
    """Gathers one input's groups into an `Embedding`."""

    def __init__(self, config: MoonViT3DConfig, identity: ModelIdentity, sampling: Sampling, room: int = 1) -> None:
        """`room` is the number of groups expected. With the right one, the output is allocated once."""
        self._config, self._identity, self._sampling, self._room = config, identity, sampling, max(1, room)
        self._groups: list[Group] = []
        self._tokens: Tensor | None = None  # (room, tokens per group, width)
        self._vectors: Tensor | None = None

    def add(self, event: EncodedGroup | Group) -> None:
        if isinstance(event, Group):  # it was skipped, so the last encoded group lasts longer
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
            method=Method(bool(self._sampling.frames_apart)),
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
