"""Decodes video with decord, for pipelines that are built on it."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from moonvit3d._utils.checks import require_extra
from moonvit3d.errors import MediaError
from moonvit3d.media.source import Pixels, Shortcuts, Source, check_size, find_holds, over_white, scale_to

if TYPE_CHECKING:
    from moonvit3d.media.video import VideoSource

_BATCH_PIXELS = 2**24  # 50 MB of frames at a time
_MAX_FIRST_FRAME_ERROR = 8  # mean, in levels of 255; two right decoders differ by up to 5 where they rescale


def is_video_reader(media: object) -> bool:
    """It goes by the name of the class, so that decord need not be imported."""
    return any(cls.__name__ == "VideoReader" and cls.__module__.startswith("decord") for cls in type(media).__mro__)


def open_with_decord(expected: "VideoSource", file: BinaryIO) -> Source:
    """decord misreads many files silently, so its frame times and first frame are checked against PyAV's."""
    name = expected.name
    require_extra("decord", "decoder='decord'", MediaError)
    import decord

    if expected.is_cropped:
        raise MediaError(f"{name}: its container crops the picture, which decord ignores. Use decoder='pyav'.")
    if expected.changes_size:
        raise MediaError(f"{name}: its size changes, and decord would scale it to the first. Use decoder='pyav'.")
    file.seek(0)
    try:
        source = DecordSource(name, decord.VideoReader(file), size=(expected.width, expected.height))
    except (RuntimeError, decord.DECORDError) as error:
        raise MediaError(f"{name}: decord cannot open it. Use decoder='pyav'.") from error
    times, true_times = source.frame_times(), expected.frame_times()
    if len(times) != len(true_times) or not np.allclose(times, true_times, atol=source.tolerance):
        raise MediaError(f"{name}: decord gets its frames' times wrong. Use decoder='pyav'.")
    if expected.has_open_gop():
        raise MediaError(f"{name}: has open groups of pictures, where decord seeks wrongly. Use decoder='pyav'.")
    (first,), (true_first,) = (each.frames_at([source.tolerance]) for each in (source, expected))
    if np.abs(first.astype(np.int16) - over_white(true_first)).mean() > _MAX_FIRST_FRAME_ERROR:
        raise MediaError(f"{name}: decord gets its colours or orientation wrong. Use decoder='pyav'.")
    source.duration, source.recorded, source.warnings = expected.duration, expected.recorded, expected.warnings
    source.holds = find_holds(times, source.duration)
    return source


class DecordSource(Source):
    def __init__(self, name: str, reader: Any, size: tuple[int, int] | None = None) -> None:
        """`size` is the width and height on screen, where the pixels are not square."""
        self.name, self._reader = name, reader
        spans = np.asarray(reader.get_frame_timestamp(range(len(reader))), dtype=np.float64)  # (frames, 2)
        self._times: list[float] = (spans[:, 0] - spans[0, 0]).tolist()
        self.duration = float(spans[-1, 1] - spans[0, 0])
        if not 0 < self.duration < np.inf or (np.diff(self._times) <= 0).any():
            raise MediaError(f"{name}: decord finds no usable timestamps in it. Use decoder='pyav'.")
        self.holds = find_holds(self._times, self.duration)
        self.width, self.height = size or self._read([0]).shape[2:0:-1]
        check_size(name, self.width, self.height)

    def frame_times(self, keyframes_only: bool = False) -> Sequence[float]:
        return self._times

    def frames_at(self, times: Iterable[float], shortcuts: Shortcuts | None = None) -> Iterator[Pixels]:
        indices = (bisect_right(self._times, seconds) - 1 for seconds in times)
        while batch := list(islice(indices, max(1, _BATCH_PIXELS // (self.width * self.height)))):
            yield from (scale_to(pixels, self.width, self.height) for pixels in self._read(batch))

    def _read(self, indices: list[int]) -> Pixels:
        import decord

        try:
            batch = self._reader.get_batch(indices)
            self._reader.seek(0)  # stops it decoding ahead, without bound, while the model works
        except (RuntimeError, decord.DECORDError) as error:
            raise MediaError(f"{self.name}: decord cannot decode it. Use decoder='pyav'.") from error
        # The type follows decord's global `bridge` setting.
        return np.asarray(batch.asnumpy() if hasattr(batch, "asnumpy") else batch.cpu(), dtype=np.uint8)
