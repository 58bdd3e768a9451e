"""Encoding files for an index, here or on a worker, and what that is expected to cost."""

import time
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from moonvit3d._utils.console import Advance
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.errors import MediaError, MediaWarning
from moonvit3d.index.crashes import Journal
from moonvit3d.index.storage.entries import Rows
from moonvit3d.inference.encoder import Encoder
from moonvit3d.inference.jobs import Job
from moonvit3d.inference.pipeline import embed_each
from moonvit3d.media import open_media
from moonvit3d.preprocess import plan_input
from moonvit3d.sampling import Sampling


class Piece(NamedTuple):
    """A file, or some of its samples, beginning where a group does."""

    path: str
    samples: range | None = None


class Encoded(NamedTuple):
    rows: Rows
    warnings: tuple[str, ...]


Outcome = Encoded | str  # or the cause of a failure


@dataclass(frozen=True)
class Estimate:
    flops: int
    samples: int = 1
    frames_per_group: int = 1
    duration: float | None = None


def estimate(path: str, config: MoonViT3DConfig, sampling: Sampling) -> Estimate:
    """From headers. A bad file costs next to nothing: its failure is recorded when its turn comes."""
    try:
        with warnings.catch_warnings(action="ignore", category=MediaWarning), open_media(path) as source:
            input_plan = plan_input(source, config, sampling)
    except MediaError:
        return Estimate(1)
    samples = input_plan.schedule.samples or 1
    return Estimate(input_plan.flops(config), samples, input_plan.frames_per_group, source.duration)


@dataclass(frozen=True)
class _Jobs:
    """Lazy, so that `on_start` comes just before a file is opened. It has a length, so that batches leave full."""

    pieces: Sequence[Piece]
    sampling: Sampling
    on_start: Callable[[str], None]

    def __len__(self) -> int:
        return len(self.pieces)

    def __iter__(self) -> Iterator[Job]:
        for path, samples in self.pieces:
            self.on_start(path)
            yield Job(path, self.sampling, samples)


def encode_pieces(
    encoder: Encoder,
    pieces: Sequence[Piece],
    sampling: Sampling,
    advance: Advance = lambda flops: None,
    on_start: Callable[[str], None] = lambda path: None,
) -> Generator[Outcome, None, None]:
    """One outcome for each piece, in order."""
    jobs = _Jobs(pieces, sampling, on_start)
    results = embed_each(encoder.model, jobs, decoder=encoder.decoder, workers=encoder.workers, advance=advance)
    with closing(results):
        for embedding, error, messages in results:
            if embedding is None:
                yield str(error)
            else:
                rows = Rows(embedding.start_seconds.numpy(), embedding.end_seconds.numpy(), embedding.vectors.numpy())
                yield Encoded(rows, messages)


def encode_here(
    encoder: Encoder,
    estimates: Mapping[str, Estimate],
    sampling: Sampling,
    advance: Advance,
    busy_seconds: dict[str, float],
    journal: Journal,
) -> Generator[tuple[str, Outcome], None, None]:
    start, unaccounted = time.perf_counter(), 0.0

    def advance_in_file(flops: float) -> None:
        nonlocal unaccounted
        unaccounted += flops
        advance(flops)

    pieces = [Piece(path) for path in estimates]
    with closing(encode_pieces(encoder, pieces, sampling, advance_in_file, journal.begin)) as outcomes:
        for path, outcome in zip(estimates, outcomes, strict=True):
            journal.end(path)
            advance(max(0.0, estimates[path].flops - unaccounted))  # what a failure left undone
            unaccounted = max(0.0, unaccounted - estimates[path].flops)
            busy_seconds["local"] = time.perf_counter() - start
            yield path, outcome
