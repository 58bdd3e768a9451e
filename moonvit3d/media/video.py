"""A video file as a `Source`, through PyAV."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, tee
from typing import BinaryIO

import av
from av.video.frame import VideoFrame

from moonvit3d.errors import MediaError
from moonvit3d.media.container import TRUNCATION_SECONDS, VideoContainer
from moonvit3d.media.decoding import Damage, Decoded, Decoder, declares_alpha
from moonvit3d.media.display import Display
from moonvit3d.media.files import translating_os_errors
from moonvit3d.media.source import Pixels, Source

_SEEK_GAP_SECONDS = 4.0
_UNSPECIFIED_TRANSFER = 2


class VideoSource(Source):
    """Opening one decodes its first frame and finds its end, so a bad file is refused before any work is done."""

    duration: float

    def __init__(self, name: str, file: BinaryIO, format_name: str | None = None) -> None:
        self.name, self._file, self._format_name = name, file, format_name
        self._damage = Damage(self)
        with self._container() as container:
            decoder = Decoder(container)
            to_decode, to_time = tee(container.packets())
            first = next(decoder.frames(to_decode), None)
            del to_decode  # or `tee` would keep every later packet for it
            spans = container.spans(to_time)
            first_span = next(spans, None)
            if first is None or first_span is None:
                raise MediaError(f"{name}: no frame of its video can be decoded. Check that it opens in a player.")
            self._read_display(container, first.frame)
            self.captured = container.creation_date()

            # AVI's decoded frames carry the decoder's delay, and its packets do not.
            self._origin = first.start
            self._packet_origin = first_span[0] if container.format == "avi" else first.start
            end = container.find_end(chain([first_span], spans))
            self.duration = container.seconds(max(end - self._packet_origin, first.end - first.start))

            self._check_start(container.seconds(first.start - first_span[0]), decoder.had_error and container.indexed)
            self._check_continuity(container)

    def frame_times(self) -> Sequence[float]:
        with self._container() as container:
            starts = sorted(start - self._packet_origin for start, _ in container.spans(container.packets()))
            return [container.seconds(start) for start in starts if start >= 0] or [0.0]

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
                shown, pixels = frame, self._display.show(frame)
            yield pixels

    @contextmanager
    def _container(self) -> Iterator[VideoContainer]:
        with translating_os_errors(self.name):
            try:
                with closing(VideoContainer(self.name, self._file, self._format_name)) as container:
                    yield container
            except av.FFmpegError as error:
                raise MediaError(f"{self.name}: the video is damaged ({error.strerror}). Re-encode it.") from error

    def _read_display(self, container: VideoContainer, first: VideoFrame) -> None:
        track = container.read_track()
        has_dolby_data = "DOVI_RPU_BUFFER" in first.side_data or "DOVI_METADATA" in first.side_data
        if track.needs_dolby_decoder or (has_dolby_data and first.color_trc == _UNSPECIFIED_TRANSFER):
            self.warn(
                "is Dolby Vision with no ordinary base layer (profile 5), so its colours come out green and purple. "
                "Export it as HDR10, HLG or SDR."
            )

        pixel_aspect = float(container.stream.sample_aspect_ratio or 1)
        self._display = Display(self.name, first, pixel_aspect, track.margins)
        self.width, self.height, self.is_cropped = self._display.width, self._display.height, self._display.is_cropped
        if self._display.problem:
            self.warn(self._display.problem)
        if declares_alpha(container) and not self._display.has_alpha and "libvpx" not in av.codecs_available:
            self.warn("its transparency is ignored, since this build of av has no libvpx. Install av's wheel.")

    def _check_start(self, skipped_seconds: float, is_damaged: bool) -> None:
        """A stream that was cut between key frames has a short start that cannot be decoded, and that is no damage."""
        if skipped_seconds > (0 if is_damaged else TRUNCATION_SECONDS) and self._origin == self._packet_origin:
            if is_damaged:
                self._damage.lose(-skipped_seconds, 0)
            self.warn(
                f"its first {skipped_seconds:.1f} s are damaged or lack a key frame. Times count from after them."
            )

    def _check_continuity(self, container: VideoContainer) -> None:
        if jumps := container.timeline.jumps:
            seconds, length = container.seconds(jumps[0][0] - self._origin), container.seconds(jumps[0][1])
            more = f", and {len(jumps) - 1} more times later" if len(jumps) > 1 else ""
            self.warn(
                f"its clock jumps by {length:.1f} s at {seconds:.1f} s{more}. "
                "It is read as joined recordings, with no pause between them."
            )
        if container.timeline.left_out_video(self._file):
            self.warn(
                f"only {self.duration:.1f} s of it are read: it also holds video of another programme, as joined "
                "MPEG-TS recordings can. Pass the parts one by one."
            )
        if container.is_joined():
            self.warn("is several files joined end to end, and only part of it is read. Pass the parts one by one.")
        if container.had_read_error:
            self.warn(f"its container is damaged. {self.duration:.1f} s of video were found in it.")

    def _on_screen(self, times: Iterator[float], use_threads: bool = True) -> Iterator[VideoFrame]:
        """The last frame to have started by each time. Decodes in order, and seeks only across long gaps."""
        with self._container() as container:
            decoder = Decoder(container, self._damage, self._origin)
            if use_threads:
                decoder.use_threads()
            frames = decoder.frames(container.packets())
            current, upcoming = next(frames, None), next(frames, None)
            if current is None:
                raise MediaError(f"{self.name}: no frame of its video can be decoded. Check that it opens in a player.")

            seek_gap = _SEEK_GAP_SECONDS
            for wanted in times:
                if container.indexed and upcoming and wanted - decoder.seconds(upcoming.start) > seek_gap:
                    before = upcoming.start
                    current, frames = self._seek(container, decoder, wanted)
                    upcoming = next(frames, None)
                    if current.start < before:  # key frames are further apart than that, and ground was lost
                        seek_gap = 2 * (wanted - decoder.seconds(current.start))

                while upcoming and decoder.seconds(upcoming.start) <= wanted:
                    current, upcoming = upcoming, next(frames, None)
                if upcoming is None and decoder.has_threads and decoder.stopped_early(self.duration):
                    # av drops the frames that are still in other threads when one of the last packets fails.
                    yield from self._on_screen(chain([wanted], times), use_threads=False)
                    return
                if upcoming is None:
                    decoder.reach_end(self.duration)
                yield current.frame
            decoder.report_damage()

    def _seek(self, container: VideoContainer, decoder: Decoder, wanted: float) -> tuple[Decoded, Iterator[Decoded]]:
        """A frame at or before `wanted`, and those after it. A seek can land late, so it backs off until it has one."""
        back = 0.0
        while True:
            decoder.seek(max(0.0, wanted - back))
            frames = decoder.frames(container.packets())
            first = next(frames, None)
            if first and decoder.seconds(first.start) <= wanted:
                return first, frames
            if back >= wanted:
                raise MediaError(f"{self.name}: its index is damaged. Rebuild it with `ffmpeg -i IN -c copy OUT`.")
            back = 2 * back + 1
