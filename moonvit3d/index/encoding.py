"""Encoding files for an index, here or on a worker, and what that is expected to cost."""

import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

from moonvit3d._utils.console import Advance
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.errors import MediaError
from moonvit3d.index.records import Rows
from moonvit3d.inference.encoder import Encoder
from moonvit3d.inference.jobs import search_job
from moonvit3d.inference.pipeline import embed_each
from moonvit3d.media import Source
from moonvit3d.preprocess import plan_input
from moonvit3d.sampling import Sampling


class Piece(NamedTuple):
    """A file, or some of its samples, beginning where a group does."""

    path: str
    samples: range | None = None


class FileResult(NamedTuple):
    rows: Rows | None = None
    warnings: tuple[str, ...] = ()
    failure: str = ""  # the cause, if there are no rows


class Estimate(NamedTuple):
    flops: int
    samples: int = 1
    frames_per_group: int = 1
    middle_seconds: float = 0.0  # see `Record`


def estimate(source: Source, config: MoonViT3DConfig, sampling: Sampling) -> Estimate:
    try:
        input_plan = plan_input(source, config, sampling)
    except ValueError as error:  # such as a budget that is too small for this file
        raise error if isinstance(error, MediaError) else MediaError(f"{source.name}: {error}") from None
    schedule, frames = input_plan.schedule, input_plan.frames_per_group
    middle_seconds = frames // 2 / schedule.fps if schedule.fps else 0.0
    return Estimate(input_plan.flops(config), schedule.samples or 1, frames, middle_seconds)


def encode_pieces(
    encoder: Encoder, pieces: Sequence[Piece], sampling: Sampling, advance: Advance = lambda flops: None
) -> Generator[FileResult, None, None]:
    """One result for each piece, in order."""
    jobs = [search_job(path, sampling, encoder.config, samples) for path, samples in pieces]
    results = embed_each(encoder.model, jobs, decoder=encoder.decoder, workers=encoder.workers, advance=advance)
    with closing(results):
        for embedding, error, messages in results:
            if embedding is None:
                yield FileResult(failure=str(error))
            else:
                rows = Rows(embedding.start_seconds.numpy(), embedding.end_seconds.numpy(), embedding.vectors.numpy())
                yield FileResult(rows, messages)


def encode_here(
    encoder: Encoder,
    estimates: Mapping[str, Estimate],
    sampling: Sampling,
    advance: Advance,
    busy_seconds: dict[str, float],
) -> Generator[tuple[str, FileResult], None, None]:
    start, unaccounted = time.perf_counter() - busy_seconds.get("local", 0.0), 0.0

    def advance_in_file(flops: float) -> None:
        nonlocal unaccounted
        unaccounted += flops
        advance(flops)

    with closing(encode_pieces(encoder, [Piece(path) for path in estimates], sampling, advance_in_file)) as results:
        for path, result in zip(estimates, results, strict=True):
            advance(max(0.0, estimates[path].flops - unaccounted))  # what a failure left undone
            unaccounted = max(0.0, unaccounted - estimates[path].flops)
            busy_seconds["local"] = time.perf_counter() - start
            yield path, result
