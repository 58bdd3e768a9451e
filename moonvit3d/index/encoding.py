"""Encodes files for an index, here or on a worker, and estimates what that will cost."""

from collections.abc import Generator, Sequence
from contextlib import closing
from typing import NamedTuple

from moonvit3d._utils.console import Advance
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.errors import MediaError
from moonvit3d.index.parts import Rows
from moonvit3d.inference.encoder import Encoder
from moonvit3d.inference.jobs import search_job
from moonvit3d.inference.pipeline import embed_each
from moonvit3d.media import Source
from moonvit3d.preprocess import plan_input
from moonvit3d.sampling import Sampling


class Piece(NamedTuple):
    """A whole file, or a range of its samples that starts at the start of a group."""

    path: str
    samples: range | None = None


class FileResult(NamedTuple):
    path: str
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
        for (path, _), (embedding, error, messages) in zip(pieces, results, strict=True):
            if embedding is None:
                yield FileResult(path, failure=str(error))
            else:
                rows = Rows(embedding.start_seconds.numpy(), embedding.end_seconds.numpy(), embedding.vectors.numpy())
                yield FileResult(path, rows, messages)
