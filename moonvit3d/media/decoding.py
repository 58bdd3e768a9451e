"""Packets to timed frames. Like a player, it reads on after damage, and it keeps account of what was lost."""

import weakref
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from heapq import heappop, heappush
from itertools import chain, islice
from typing import Any, NamedTuple

import av
from av.packet import Packet
from av.video.codeccontext import VideoCodecContext
from av.video.frame import VideoFrame

from moonvit3d._utils.memory import usable_cpus
from moonvit3d.errors import MediaError
from moonvit3d.media.container import TRUNCATION_SECONDS, VideoContainer
from moonvit3d.media.source import Source, decoder_options

_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders drop WebM's alpha plane
_MAX_LOST_SHARE = 1 / 3
_MAX_WARNINGS = 5
_MAX_THREADS = 16
_LOOK_AROUND = 8  # packets, in each direction
_DECODER_DELAY = 32  # packets, with room for reordering and frame threads


class Decoded(NamedTuple):
    start: int  # ticks
    end: int
    frame: VideoFrame
    pixel_aspect: float  # as the bitstream has it


class Damage:
    """Warns of each damaged stretch of a video, and refuses the video once much of it is lost. In seconds."""

    def __init__(self, source: Source) -> None:
        self._source: Source = weakref.proxy(source)  # a cycle would keep the video's bytes until the collector ran
        self._lost: dict[float, float] = {}  # by start, since a seek can pass the same place again
        self._stretches: set[str] = set()

    def lose(self, start: float, end: float) -> None:
        """No frame could be decoded for this time."""
        self._lost[start] = end - start
        lost, duration = sum(self._lost.values()), (self._source.duration or 0) - min(0, *self._lost)
        if lost > max(TRUNCATION_SECONDS, _MAX_LOST_SHARE * duration):
            raise MediaError(
                f"{self._source.name}: the video is damaged at {max(0, min(self._lost)):.1f} s, and at least "
                f"{lost:.1f} s of its {duration:.1f} s cannot be decoded. "
                "Get a whole copy, or keep what is there with `ffmpeg -i IN OUT`."
            )

    def report(self, start: float, end: float) -> None:
        stretch = f"from {max(0, start):.1f} to {end:.1f} s"
        self._stretches.add(stretch)
        if len(self._stretches) <= _MAX_WARNINGS:
            self._source.warn(f"the video is damaged {stretch}. Frames there may be repeated or distorted.")
        else:
            self._source.warn(f"the video is damaged in more than {_MAX_WARNINGS} places. The rest are not listed.")


class Decoder:
    """A damaged stretch runs from the last frame before an error to the next key frame."""

    def __init__(self, container: VideoContainer, damage: Damage | None = None, origin: int = 0) -> None:
        """Without `damage`, nothing is reported. `origin` is the first frame's time."""
        self._container, self._damage, self._origin = container, damage, origin
        self._codec = _alpha_codec(container) or container.stream.codec_context
        self._end: int | None = None  # of the last frame
        self._damaged_from: int | None = None
        self._skipped: list[tuple[int, int]] = []  # a heap of starts and ends
        self.had_error = self.has_threads = False

    def use_threads(self) -> None:
        if av.logging.get_level() is None:  # with av's logging on, frame threads can hang at exit
            self._codec.thread_type, self.has_threads = "AUTO", True
            self._codec.thread_count = self._codec.thread_count or min(usable_cpus() + 1, _MAX_THREADS)

    def seconds(self, ticks: int) -> float:
        return self._container.seconds(ticks - self._origin)

    def seek(self, seconds: float) -> None:
        self.report_damage()
        self._container.seek(self._origin + int(seconds / self._container.tick))
        self._codec.flush_buffers()
        self._end, self._skipped = None, []

    def skipping(self, packets: Iterable["Packet[Any]"], times: Sequence[float]) -> Iterator["Packet[Any]"]:
        """Tells the codec to skip each frame that no other frame refers to and that none of these times shows."""
        packets = iter(packets)
        ahead = deque(islice(packets, _LOOK_AROUND))
        starts = deque((each.pts for each in ahead), maxlen=2 * _LOOK_AROUND)
        while ahead:
            packet, is_needed = ahead.popleft(), True
            for later in islice(packets, 1):
                ahead.append(later)
                starts.append(later.pts)
            is_sound = not (self.had_error or packet.is_corrupt or any(each.is_corrupt for each in ahead))
            if is_sound and self._damaged_from is None and packet.pts is not None and None not in starts:
                replaced = min((start for start in starts if start is not None and start > packet.pts), default=None)
                next_time = bisect_left(times, self.seconds(packet.pts))
                is_needed = replaced is None or next_time == len(times) or times[next_time] < self.seconds(replaced)
            if not is_needed and packet.pts is not None:
                heappush(self._skipped, (packet.pts, packet.pts + (packet.duration or self._container.usual_duration)))
            self._codec.skip_frame = "DEFAULT" if is_needed else "NONREF"
            yield packet

    def alone(self, key_packet: "Packet[Any]") -> Decoded | None:
        """Decodes a key frame without the packets around it."""
        self._codec.flush_buffers()
        self._end = None
        decoded = list(self.frames([key_packet]))
        return decoded[0] if decoded and not decoded[0].frame.is_corrupt else None

    def frames(self, packets: Iterable["Packet[Any]"]) -> Iterator[Decoded]:
        """In display order."""
        suspect_until = -1
        for number, packet in enumerate(chain(packets, [None])):  # None drains the decoder
            if packet is not None and packet.is_corrupt:  # also set at a clean join, so it counts only with a gap
                suspect_until = number + _DECODER_DELAY
            try:
                frames = self._codec.decode(packet)
            except av.error.MemoryError:
                raise
            except av.FFmpegError:
                self.had_error = True
                self._begin_damage()
                continue

            for frame in frames:
                stamp = frame.dts if self._container.format == "avi" else frame.pts
                start = (self._end or 0) if stamp is None else stamp
                while self._skipped and self._skipped[0][0] <= start:  # a skipped frame is not a gap
                    skipped_start, skipped_end = heappop(self._skipped)
                    if self._end is not None and skipped_start < start:
                        self._end = max(self._end, skipped_end)
                self._account_for(frame, start, is_suspect=number <= suspect_until)
                self._end = start + (frame.duration or self._container.usual_duration)
                yield Decoded(start, self._end, frame, float(self._codec.sample_aspect_ratio or 1))

    def stopped_early(self, duration: float) -> bool:
        """After the last frame. A last packet that is cut off is usual, and does not count."""
        assert self._end is not None
        allowance = min(TRUNCATION_SECONDS, self._container.seconds(2.5 * self._container.usual_duration))
        return duration - self.seconds(self._end) > allowance

    def reach_end(self, duration: float) -> None:
        """After the last frame: accounts for any time that is left."""
        assert self._end is not None and self._damage is not None
        end = self.seconds(self._end)
        if self._damaged_from is not None or self.stopped_early(duration):
            self._begin_damage()
            self._damage.lose(end, max(end, duration))
            self.report_damage(max(end, duration))

    def report_damage(self, until: float | None = None) -> None:
        """Ends the damaged stretch, if there is one; by default, with the last frame."""
        if self._damage and self._damaged_from is not None and self._end is not None:
            self._damage.report(self.seconds(self._damaged_from), self.seconds(self._end) if until is None else until)
        self._damaged_from = None

    def _begin_damage(self) -> None:
        if self._damaged_from is None:  # errors before the first frame are usual, after a cut or a seek
            self._damaged_from = self._end

    def _account_for(self, frame: VideoFrame, start: int, is_suspect: bool) -> None:
        if self._end is None:
            self._damaged_from = start if frame.is_corrupt else None
            return

        has_gap = start - self._end > 0.75 * self._container.usual_duration
        if frame.is_corrupt or (has_gap and is_suspect):
            self._begin_damage()
        if self._damage and self._damaged_from is not None:
            if has_gap:
                self._damage.lose(self.seconds(self._end), self.seconds(start))
            if frame.key_frame and not frame.is_corrupt and start > self._damaged_from:
                self.report_damage(self.seconds(start))


def declares_alpha(container: VideoContainer) -> bool:
    metadata = {key.lower(): value for key, value in container.stream.metadata.items()}
    return metadata.get("alpha_mode") == "1" and container.stream.codec_context.name in _ALPHA_DECODERS


def _alpha_codec(container: VideoContainer) -> VideoCodecContext | None:
    usual = container.stream.codec_context
    if not declares_alpha(container) or _ALPHA_DECODERS[usual.name] not in av.codecs_available:
        return None

    codec = av.CodecContext.create(_ALPHA_DECODERS[usual.name], "r")
    assert isinstance(codec, VideoCodecContext)
    codec.options = decoder_options()
    for tag in ("colorspace", "color_range", "color_primaries", "color_trc"):
        setattr(codec, tag, getattr(usual, tag))
    return codec
