"""A video file as a `Source`, through PyAV."""

import math
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, islice, tee
from typing import Any, BinaryIO

import av
import numpy as np
from av.packet import Packet
from av.video.frame import VideoFrame

from moonvit3d.errors import MediaError
from moonvit3d.media.container import TRUNCATION_SECONDS, VideoContainer
from moonvit3d.media.decoding import Damage, Decoded, Decoder, declares_alpha
from moonvit3d.media.display import Display
from moonvit3d.media.files import translating_os_errors
from moonvit3d.media.schedule import clock
from moonvit3d.media.source import EXACT_TOLERANCE, HOLD_SECONDS, Pixels, Shortcuts, Source, find_holds

_SEEK_GAP_SECONDS = 4.0
_LONG_PAUSE_SECONDS = 600
_UNSPECIFIED_TRANSFER = 2
_MAX_LEAD_PACKETS = 64  # before the first key frame, which holds a camcorder's date


class VideoSource(Source):
    """Opening one decodes its first frame and finds its end, so a bad file is refused before any work is done."""

    duration: float

    def __init__(self, name: str, file: BinaryIO, format_name: str | None = None) -> None:
        self.name, self._file, self._format_name = name, file, format_name
        self._damage = Damage(self)
        with self._container() as container:
            decoder = Decoder(container)
            to_decode, to_time, to_date = tee(container.packets(), 3)
            first = next(decoder.frames(to_decode), None)
            key_packet = next((bytes(each) for each in islice(to_date, _MAX_LEAD_PACKETS) if each.is_keyframe), b"")
            del to_decode, to_date  # or `tee` would keep every later packet for them
            spans = container.spans(to_time)
            first_span = next(spans, None)
            if first is None or first_span is None:
                raise MediaError(f"{name}: no frame of its video can be decoded. Check that it opens in a player.")
            self._read_display(container, first.frame)
            # In other video, FFmpeg skips frames that are still needed, such as one field of a pair.
            self._can_skip = container.stream.codec_context.name == "h264" and not first.frame.interlaced_frame
            self._can_skip &= container.format != "avi"
            self.recorded = container.creation_date(key_packet)

            # AVI's decoded frames carry the decoder's delay, and its packets do not.
            self._origin = first.start
            self._packet_origin = first_span[0] if container.format == "avi" else first.start
            end = container.find_end(chain([first_span], spans))
            self.duration = container.seconds(max(end - self._packet_origin, first.end - first.start))

            self._check_start(container.seconds(first.start - first_span[0]), decoder.had_error and container.indexed)
            self._check_continuity(container)
            self.holds = self._find_holds(container, end)

            # A recorded call starts at a low resolution, so the size may come from a later key frame.
            later = container.largest_key_packet and decoder.alone(container.largest_key_packet)
            sizes = [self._display.size_of(each) for each in (first, later) if each]
            (self.width, self.height), self.changes_size = max(sizes, key=math.prod), sizes[0] != sizes[-1]

    def _find_holds(self, container: VideoContainer, end: int) -> tuple[tuple[float, float], ...]:
        """Without an index, all packets have been read by now. With one, they are read only if the index has a gap."""
        if not container.indexed:
            ticks = np.asarray(container.starts) - self._packet_origin
            return find_holds(ticks * container.tick.numerator / container.tick.denominator, self.duration)
        has_gap = container.has_gap_in_index(self._origin, end, HOLD_SECONDS)
        return find_holds(self.frame_times(), self.duration) if has_gap else ()

    def frame_times(self, keyframes_only: bool = False) -> Sequence[float]:
        with self._container() as container:
            timed = self._timed_packets(container)
            times = [start for start, packet in timed if start >= 0 and (packet.is_keyframe or not keyframes_only)]
        return sorted({0.0, *times} if keyframes_only else times) or [0.0]

    def _timed_packets(self, container: VideoContainer) -> Iterator[tuple[float, "Packet[Any]"]]:
        packets, to_time = tee(packet for packet in container.packets() if not packet.is_discard)
        for (start, _), packet in zip(container.spans(to_time), packets, strict=True):
            yield container.seconds(start - self._packet_origin), packet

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

    def frames_at(self, times: Iterable[float], shortcuts: Shortcuts | None = None) -> Iterator[Pixels]:
        least_size, keyframes_only = shortcuts or Shortcuts()
        shown, pixels = None, None
        with self._translating_errors():
            for decoded in self._key_frames(times) if keyframes_only else self._on_screen(list(times)):
                if decoded is not shown or pixels is None:
                    shown, pixels = decoded, self._display.show(decoded, least_size)
                yield pixels

    @contextmanager
    def _container(self) -> Iterator[VideoContainer]:
        with self._translating_errors(), closing(VideoContainer(self.name, self._file, self._format_name)) as container:
            yield container

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """PyAV raises many classes on a bad file, so we tell them from our own bugs by where they were raised."""
        with translating_os_errors(self.name):
            try:
                yield
            except Exception as error:
                *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
                is_from_av = innermost.f_globals.get("__name__", "").partition(".")[0] == "av"
                if not (is_from_av or isinstance(error, av.FFmpegError)):
                    raise
                cause = getattr(error, "strerror", None) or repr(error)
                raise MediaError(f"{self.name}: the video is damaged ({cause}). Re-encode it.") from error

    def _read_display(self, container: VideoContainer, first: VideoFrame) -> None:
        track = container.read_track()
        has_dolby_data = "DOVI_RPU_BUFFER" in first.side_data or "DOVI_METADATA" in first.side_data
        if track.needs_dolby_decoder or (has_dolby_data and first.color_trc == _UNSPECIFIED_TRANSFER):
            self.warn(
                "is Dolby Vision with no ordinary base layer (profile 5), so its colours come out green and purple. "
                "Export it as HDR10, HLG or SDR."
            )

        pixel_aspect = float(container.stream.sample_aspect_ratio or 1)
        self._display = Display(self, first, pixel_aspect, track.margins)
        self.is_cropped = self._display.is_cropped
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
        if jumps := container.clock.jumps:
            seconds, length = container.seconds(jumps[0][0] - self._origin), container.seconds(jumps[0][1])
            more = f", and {len(jumps) - 1} more times later" if len(jumps) > 1 else ""
            self.warn(
                f"its clock jumps by {length:.1f} s at {seconds:.1f} s{more}. "
                "It is read as joined recordings, with no pause between them."
            )
        if container.clock.left_out_video(self._file):
            self.warn(
                f"only {self.duration:.1f} s of it are read: it also holds video of another programme, as joined "
                "MPEG-TS recordings can. Pass the parts one by one."
            )
        if container.is_joined():
            self.warn("is several files joined end to end, and only part of it is read. Pass the parts one by one.")
        if container.stopped_recording:
            self.warn(f"its recording stopped in the middle of a fragment. {self.duration:.1f} s of video are read.")
        elif container.had_read_error:
            self.warn(f"its container is damaged. {self.duration:.1f} s of video were found in it.")

    def _check_pause(self, start: float, end: float) -> None:
        if end - start > _LONG_PAUSE_SECONDS:
            self.warn(
                f"its picture stands still from {clock(start)} to {clock(end)}: a pause, or a jump of its clock. "
                "Later times count that pause."
            )

    def _key_frames(self, times: Iterable[float]) -> Iterator[Decoded]:
        """The key frames at these times, each decoded from its own packet alone."""
        with self._container() as container:
            decoder = Decoder(container)
            keys = ((start, packet) for start, packet in self._timed_packets(container) if packet.is_keyframe)
            key = next(keys, None)
            for wanted in times:
                while key and key[0] < wanted - 2 * EXACT_TOLERANCE:
                    key = next(keys, None)
                decoded = decoder.alone(key[1]) if key and key[0] <= wanted else None
                # A key frame that is damaged, or only begins a gradual refresh, needs the packets around it.
                yield from [decoded] if decoded else self._on_screen([wanted])

    def _on_screen(self, times: list[float], use_threads: bool = True) -> Iterator[Decoded]:
        """The last frame to have started by each time. Decodes in order, and seeks only across long gaps."""
        with self._container() as container:
            decoder = Decoder(container, self._damage, self._origin)
            if use_threads:
                decoder.use_threads()
            frames = self._decode(container, decoder, times)
            current, upcoming = next(frames, None), next(frames, None)
            if current is None:
                raise MediaError(f"{self.name}: no frame of its video can be decoded. Check that it opens in a player.")

            seek_gap = _SEEK_GAP_SECONDS
            for number, wanted in enumerate(times):
                if container.indexed and upcoming and wanted - decoder.seconds(upcoming.start) > seek_gap:
                    before = upcoming.start
                    current, frames = self._seek(container, decoder, wanted, times)
                    upcoming = next(frames, None)
                    if current.start < before:  # the seek went backwards, so key frames are far apart: seek less often
                        seek_gap = 2 * (wanted - decoder.seconds(current.start))

                while upcoming and decoder.seconds(upcoming.start) <= wanted:
                    current, upcoming = upcoming, next(frames, None)
                if upcoming is None and decoder.has_threads and decoder.stopped_early(self.duration):
                    # av drops the frames that are still in other threads when one of the last packets fails.
                    yield from self._on_screen(times[number:], use_threads=False)
                    return
                if upcoming is None:
                    decoder.reach_end(self.duration)
                self._check_pause(
                    decoder.seconds(current.start), decoder.seconds(upcoming.start) if upcoming else self.duration
                )
                yield current
            decoder.report_damage()

    def _decode(self, container: VideoContainer, decoder: Decoder, times: list[float]) -> Iterator[Decoded]:
        return decoder.frames(decoder.skipping(container.packets(), times) if self._can_skip else container.packets())

    def _seek(
        self, container: VideoContainer, decoder: Decoder, wanted: float, times: list[float]
    ) -> tuple[Decoded, Iterator[Decoded]]:
        """A frame at or before `wanted`, and those after it. A seek can land late, so it backs off until it has one."""
        back = 0.0
        while True:
            decoder.seek(max(0.0, wanted - back))
            frames = self._decode(container, decoder, times)
            first = next(frames, None)
            if first and decoder.seconds(first.start) <= wanted:
                return first, frames
            if back >= wanted:
                raise MediaError(f"{self.name}: its index is damaged. Rebuild it with `ffmpeg -i IN -c copy OUT`.")
            back = 2 * back + 1
