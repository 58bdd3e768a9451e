"""Sampled frames with their times."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import tee

import numpy as np

from moonvit3d.errors import MediaError
from moonvit3d.media.opening import Media, open_media
from moonvit3d.media.schedule import Schedule, make_schedule
from moonvit3d.media.source import DEFAULT_FPS, Pixels, Shortcuts, Source, over_white
from moonvit3d.sampling import Sampling, sampling_or_default


@dataclass(frozen=True, eq=False)
class Frame:
    pixels: Pixels  # uint8 (H, W, 3)
    seconds: float

    def __repr__(self) -> str:
        return f"Frame(pixels={self.pixels.shape}, seconds={self.seconds:g})"


def sample_frames(
    source: Source, schedule: Schedule, samples: Iterable[int], least_size: tuple[int, int] | None = None
) -> Iterator[tuple[int, Pixels]]:
    """Each of these samples with its frame, which may still have transparency."""
    numbers, to_look_up = tee(samples)
    pixels, shortcuts = None, Shortcuts(least_size, schedule.keyframes_only)
    for pixels in source.frames_at(map(schedule.seconds, to_look_up), schedule.tolerance, shortcuts):
        yield next(numbers), pixels
    if pixels is None:
        raise MediaError(f"{source.name}: ended before start_seconds ({schedule.start:g}). Start earlier.")


def read_frames(
    media: Media, sampling: Sampling | None = None, *, decoder: str = "pyav"
) -> Generator[Frame, None, None]:
    """Lazily yield the sampled frames, upright and in sRGB, at their own size.

    Args:
        media: An image or a video.
        sampling: Only the options that choose times apply. The default is 2 frames per second. A frame that
            stays on screen for over 45 s comes once.
        decoder: "pyav" or "decord".

    Yields:
        Frames with `.pixels`, uint8 (H, W, 3), and `.seconds`.

    Raises:
        MediaError: The input cannot be read, or is over a limit.
    """
    with open_media(media, decoder) as source:
        schedule = make_schedule(source, sampling_or_default(sampling), DEFAULT_FPS)
        for sample, pixels in sample_frames(source, schedule, schedule.indices()):
            # The caller owns the array. A video's frame may be shown again, so it is copied.
            shown = over_white(pixels)
            owned = np.require(shown, requirements=["C", "W"]) if source.is_image else shown.copy()
            yield Frame(owned, schedule.seconds(sample))
