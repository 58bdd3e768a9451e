"""Decodes video with PyAV, and shows each frame as a player would: upright, with square pixels, in sRGB."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, tee
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np
from av.packet import Packet
from av.video.frame import VideoFrame
from av.video.reformatter import VideoReformatter

from moonvit3d.errors import MediaError
from moonvit3d.media.container import TRUNCATION_SECONDS, VideoContainer
from moonvit3d.media.source import Pixels, Source, check_size

_BT709 = 1
_HDR_TRANSFERS = (16, 18)  # PQ, HLG
_WIDE_PRIMARIES = (9, 11, 12)  # BT.2020, DCI-P3, Display P3
_SEEK_GAP_SECONDS = 4.0


class _Decoded(NamedTuple):
    start: int  # ticks
    end: int
    frame: VideoFrame


def _needs_tone_mapping(frame: VideoFrame) -> bool:
    return frame.color_trc in _HDR_TRANSFERS or frame.color_primaries in _WIDE_PRIMARIES


class VideoSource(Source):
    """Opening one decodes its first frame and finds its end, so a bad file is refused before any work is done."""

    duration: float

    def __init__(self, name: str, file: BinaryIO) -> None:
        self.name, self._file, self._origin = name, file, 0
        self._reformatter = VideoReformatter()  # one per video: its table for HDR takes seconds to build
        with self._container() as container:
            to_decode, to_time = tee(container.packets())
            first = next(self._decode(container, to_decode), None)
            del to_decode  # or `tee` would keep every later packet for it
            if first is None:
                raise MediaError(f"{name}: no frame of its video can be decoded. Check that it opens in a player.")
            self._origin = first.start
            self._read_display(first.frame, float(container.stream.sample_aspect_ratio or 1))
            spans = container.spans(to_time)
            first_span = next(spans)
            # AVI's decoded frames carry the decoder's delay, and its packets do not.
            self._packet_origin = first_span[0] if container.format == "avi" else self._origin
            end = container.find_end(chain([first_span], spans))
            self.duration = container.seconds(max(end - self._packet_origin, first.end - first.start))

    def frame_times(self) -> Sequence[float]:
        with self._container() as container:
            starts = sorted(start - self._packet_origin for start, _ in container.spans(container.packets()))
            return [container.seconds(start) for start in starts if start >= 0]

    def has_open_gop(self) -> bool:
        """Whether some frame is stored after a key frame and shown before it, which defeats simple seeking."""
        with self._container() as container:
            key = None
            for packet in container.packets():
                if packet.is_keyframe:
                    key = packet.pts
                elif key is not None and packet.pts is not None and packet.pts < key:
                    return True
        return False

    def frames_at(self, times: Iterable[float], tolerance: float) -> Iterator[Pixels]:
        shown, pixels = None, None
        for frame in self._on_screen(seconds + tolerance for seconds in times):
            if frame is not shown or pixels is None:
                shown, pixels = frame, self._display(frame)
            yield pixels

    @contextmanager
    def _container(self) -> Iterator[VideoContainer]:
        try:
            with closing(VideoContainer(self.name, self._file)) as container:
                yield container
        except av.FFmpegError as error:
            raise MediaError(f"{self.name}: the video is damaged ({error.strerror}). Re-encode it.") from error
        except OSError as error:
            raise MediaError(f"{self.name}: cannot be read ({error.strerror or error}). Check its drive.") from error

    def _decode(self, container: VideoContainer, packets: Iterable["Packet[Any]"]) -> Iterator[_Decoded]:
        """Frames in display order."""
        codec, end, failure = container.stream.codec_context, None, None
        for packet in chain(packets, [None]):  # None drains the decoder
            if failure and packet is not None:  # only a recording's first and last packets may be broken
                seconds = container.seconds((end or 0) - self._origin)
                raise MediaError(f"{self.name}: the video is damaged at {seconds:.1f} s. Re-encode it.") from failure
            try:
                frames = codec.decode(packet)
            except av.InvalidDataError as error:
                failure = None if end is None else error
                continue
            for frame in frames:
                stamp = frame.dts if container.format == "avi" else frame.pts
                start = (end or 0) if stamp is None else stamp
                end = start + (frame.duration or container.usual_duration)
                yield _Decoded(start, end, frame)

    def _on_screen(self, times: Iterable[float]) -> Iterator[VideoFrame]:
        """The last frame to have started by each time. Decodes in order, and seeks only across long gaps."""
        with self._container() as container:
            if av.logging.get_level() is None:  # with av's logging on, frame threads can hang at exit
                container.stream.thread_type = "AUTO"

            def seconds(ticks: int) -> float:
                return container.seconds(ticks - self._origin)

            frames = self._decode(container, container.packets())
            current, upcoming = next(frames), next(frames, None)
            seek_gap = _SEEK_GAP_SECONDS
            for wanted in times:
                if container.indexed and upcoming and wanted - seconds(upcoming.start) > seek_gap:
                    before = upcoming.start
                    current, frames = self._seek(container, wanted)
                    upcoming = next(frames, None)
                    if current.start < before:  # key frames are further apart than that, and ground was lost
                        seek_gap = 2 * (wanted - seconds(current.start))
                while upcoming and seconds(upcoming.start) <= wanted:
                    current, upcoming = upcoming, next(frames, None)
                if upcoming is None and seconds(current.end) < self.duration - TRUNCATION_SECONDS:
                    raise MediaError(
                        f"{self.name}: the video is damaged at {seconds(current.end):.1f} s. Re-encode it."
                    )
                yield current.frame

    def _seek(self, container: VideoContainer, wanted: float) -> tuple[_Decoded, Iterator[_Decoded]]:
        """A frame at or before `wanted`, and those after it. A seek can land late, so it backs off until it has one."""
        back = 0.0
        while True:
            container.seek(self._origin + int(max(0.0, wanted - back) / container.tick))
            frames = self._decode(container, container.packets())
            first = next(frames, None)
            if first and container.seconds(first.start - self._origin) <= wanted:
                return first, frames
            if back >= wanted:
                raise MediaError(f"{self.name}: its index is damaged. Rebuild it with `ffmpeg -i IN -c copy OUT`.")
            back = 2 * back + 1

    def _read_display(self, frame: VideoFrame, pixel_aspect: float) -> None:
        # The matrix, not `frame.rotation`, which reports a mirror as 180 degrees. A stored (x, y) is shown at
        # (a x + c y, b x + d y).
        matrix = frame.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        self._transposed = abs(b) > abs(a)
        down, across = (b, c) if self._transposed else (d, a)
        self._steps = (-1 if down < 0 else 1, -1 if across < 0 else 1)
        self._stored_size = (max(1, round(frame.width * pixel_aspect)), frame.height)
        self.width, self.height = self._stored_size[:: -1 if self._transposed else 1]
        check_size(self.name, self.width, self.height)
        self._has_alpha = any(component.is_alpha for component in frame.format.components)

    def _display(self, frame: VideoFrame) -> Pixels:
        colour = _BT709 if _needs_tone_mapping(frame) else None
        try:
            rgb = self._reformatter.reformat(
                frame,
                *self._stored_size,
                format="rgba" if self._has_alpha else "rgb24",
                interpolation="BICUBIC",
                dst_color_trc=colour,
                dst_color_primaries=colour,
                threads=1,
            )
        except av.FFmpegError as error:
            raise MediaError(
                f"{self.name}: its colours cannot be converted ({error.strerror}). Re-encode it."
            ) from error
        pixels = np.asarray(rgb.to_ndarray(), dtype=np.uint8)
        return (pixels.swapaxes(0, 1) if self._transposed else pixels)[:: self._steps[0], :: self._steps[1]]
