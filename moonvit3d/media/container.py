"""A video file's packets and their times, through PyAV. Nothing here decodes."""

import math
import re
from array import array
from collections.abc import Iterable, Iterator
from datetime import datetime
from fractions import Fraction
from itertools import chain, pairwise
from typing import Any, BinaryIO

import av
from av.container import InputContainer
from av.packet import Packet
from av.stream import Disposition, Stream
from av.video.stream import VideoStream

from moonvit3d.errors import MediaError
from moonvit3d.media.dates import camcorder_date, tag_date
from moonvit3d.media.headers.boxes import read_at
from moonvit3d.media.headers.tracks import (
    Track,
    has_several_movies,
    is_encrypted_movie,
    is_matroska_intact,
    is_open_ended,
    movie_date,
    read_matroska_track,
    read_mov_track,
    whole_fragments_end,
)
from moonvit3d.media.joins import JOINABLE, JoinedClock
from moonvit3d.media.source import check_size, decoder_options

TRUNCATION_SECONDS = 1.0
_MAX_READ_ERRORS = 100  # in a row
_NOT_VIDEO = re.compile(r"tty|bin|xbin|adf|idf|image2|.*_pipe")  # FFmpeg draws text files and opens broken images
_AVI_UNKNOWN_LENGTH = 2**30  # what a writer that cannot seek leaves in the header


class _UnnamedFile:
    """A view of a file with its own position and no name, so that FFmpeg goes by content, not by extension."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._position, self._size = file, 0, whole_fragments_end(file)

    def read(self, size: int) -> bytes:
        self._file.seek(self._position)
        data = self._file.read(min(size, self._size - self._position))
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = min(self._size, max(0, offset + (0, self._position, self._size)[whence]))
        return self._position

    def tell(self) -> int:
        return self._position


def open_container(file: BinaryIO, format_name: str | None = None) -> InputContainer:
    # av 18 fails on tags that are not UTF-8 unless told otherwise; av 19 has no such argument.
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
    options = decoder_options() | {"protocol_whitelist": "none"}  # no other file, and no network
    options["merge_pmt_versions"] = "1"  # in joined MPEG-TS, a programme's video may move to another stream id
    container: InputContainer = av.open(_UnnamedFile(file), "r", format_name, options=options, **lenient)
    return container


def _ogg_packets(packets: Iterable["Packet[Any]"], end: int) -> Iterator["Packet[Any]"]:
    """Corrects the times of Ogg packets, and drops the empty ones. `end` is the time on the last page.

    A page states when its last frame ends. FFmpeg gives that time to the next packet, so after a pause a frame comes
    early by the whole pause. An empty packet repeats a frame, so it lengthens the packet before it.
    """
    held = None
    timed = (packet for packet in packets if packet.size or packet.pts is not None)
    for packet, following in pairwise(chain(timed, [None])):
        assert packet is not None
        stop = end if following is None else following.pts
        if held and held.pts is not None and packet.pts is not None and stop is not None:
            packet.pts = packet.dts = max(packet.pts, stop - (packet.duration or 0))
            held.duration = max(0, packet.pts + (0 if packet.size else packet.duration or 0) - held.pts)

        if packet.size:
            yield from [held] if held else []
            held = packet
    yield from [held] if held else []


class VideoContainer:
    """The video stream that a player would show. Times are in ticks of that stream's own clock."""

    def __init__(self, name: str, file: BinaryIO, format_name: str | None = None) -> None:
        self.name, self._file = name, file
        self.had_read_error = self.stopped_recording = self._clock_restarted = False
        self.largest_key_packet: Packet[Any] | None = None  # among the packets that `spans` has seen
        self.starts = array("d")  # the time of each of those packets
        if is_encrypted_movie(file):
            raise MediaError(f"{name}: is encrypted (DRM), so only its own player can show it. Use a plain copy.")
        try:
            self._container = open_container(file, format_name)
        except av.FFmpegError as error:
            if read_at(file, 4, 4) == b"ftyp":
                raise MediaError(
                    f"{name}: is an MP4 or MOV whose index (moov) is missing or damaged, as when a recording or "
                    "download is cut short. Get a whole copy."
                ) from error
            raise self._unreadable() from error
        try:
            self._choose_stream()
        except MediaError:
            self.close()
            raise

    def close(self) -> None:
        self._container.close()

    def _unreadable(self) -> MediaError:
        return MediaError(f"{self.name}: is not an image or video that can be read. Check that it opens in a player.")

    def _choose_stream(self) -> None:
        self.format = self._container.format.name.partition(",")[0]
        if _NOT_VIDEO.fullmatch(self.format):
            raise self._unreadable()
        streams = [s for s in self._container.streams.video if not s.disposition & Disposition.attached_pic]
        if not streams:
            raise MediaError(f"{self.name}: has no video stream, only audio or cover art. Pass a video or an image.")
        # Several tracks can be flagged as default, and one can be a poster. Among equals, `max` takes the first.
        self.stream: VideoStream = max(streams, key=lambda s: (Disposition.default in s.disposition, s.frames != 1))
        if self.stream.codec_context is None:
            raise MediaError(f"{self.name}: there is no decoder for its video codec. Re-encode it as H.264.")
        if self.stream.codec_context.width:
            check_size(self.name, self.stream.codec_context.width, self.stream.codec_context.height)
        if not self.stream.time_base:
            raise self._unreadable()
        self.tick: Fraction = self.stream.time_base
        self.usual_duration = max(1, round(1 / ((self.stream.guessed_rate or 25) * self.tick)))
        self.indexed = self.format in ("mov", "matroska")  # where seeking is dependable
        self.clock = JoinedClock(self.format, self.tick, self.usual_duration)

    def read_track(self) -> Track:
        if self.format == "mov":
            return read_mov_track(self._file, self.stream.id)
        if self.format == "matroska":
            return read_matroska_track(self._file, self._container.streams.video.index(self.stream))
        return Track()

    def creation_date(self, key_packet: bytes) -> datetime | None:
        """A date in the stream comes first, since it has the local time and survives a change of container."""
        tags = {key.lower(): value for key, value in (self.stream.metadata | self._container.metadata).items()}
        in_stream = camcorder_date(self.stream.codec_context.name, key_packet)
        has_boxes = self.format == "mov" and "com.apple.quicktime.creationdate" not in tags
        return in_stream or (movie_date(self._file) if has_boxes else None) or tag_date(tags)

    def seconds(self, ticks: float) -> float:
        return ticks * self.tick.numerator / self.tick.denominator

    def seek(self, ticks: int) -> None:
        """To a key frame, usually at or before that time."""
        self._container.seek(ticks, stream=self.stream)

    def packets(self) -> Iterator["Packet[Any]"]:
        """From the present position. Where joined recordings restart the clock, the times run on."""
        packets = self._demux(self.stream)
        if self.format == "ogg":
            packets = _ogg_packets(packets, (self.stream.start_time or 0) + (self.stream.duration or 0))
        if self.format == "mov":  # the file may end inside its last packet
            size = self._file.seek(0, 2)
            packets = (each for each in packets if not (each.is_corrupt and (each.pos or 0) + each.size == size))
        packets = (self.clock.place(packet) for packet in packets if packet.size)
        return packets if self.format in JOINABLE or self.format == "mov" else self._watch_clock(packets)

    def is_joined(self) -> bool:
        """After `find_end`: whether files were joined end to end, in a format where time cannot run on."""
        return has_several_movies(self._file) if self.format == "mov" else self._clock_restarted

    def _watch_clock(self, packets: Iterable["Packet[Any]"]) -> Iterator["Packet[Any]"]:
        """Notes if the clock restarts. In Matroska, FFmpeg skips damage silently, so this flags the next packet."""
        latest, position = None, None
        for packet in packets:
            if packet.pts is not None:
                step = 0 if latest is None else packet.pts - latest
                self._clock_restarted |= packet.is_keyframe and self.seconds(step) < -TRUNCATION_SECONDS
                if self.format == "matroska" and step > 1.75 * self.usual_duration and position and packet.pos:
                    packet.is_corrupt |= not is_matroska_intact(self._file, position, packet.pos)
                latest, position = packet.pts - min(step, 0), packet.pos
            yield packet

    def _demux(self, *streams: Stream) -> Iterator["Packet[Any]"]:
        """Reads on after data that the demuxer rejects, and flags the packet that follows."""
        errors = 0
        while True:
            try:
                for packet in self._container.demux(*streams):
                    if errors:
                        packet.is_corrupt, errors = True, 0
                    yield packet
                return
            except IndexError:  # av raises it after the last packet, if a stream began in the middle of the file
                return
            except av.InvalidDataError:
                self.had_read_error, errors = True, errors + 1
                if errors > _MAX_READ_ERRORS:
                    raise

    def spans(self, packets: Iterable["Packet[Any]"]) -> Iterator[tuple[int, int]]:
        """When each shown frame starts and ends, in file order."""
        end = 0
        for packet in packets:
            if packet.is_keyframe and packet.size > getattr(self.largest_key_packet, "size", 0):
                self.largest_key_packet = packet
            if not packet.is_discard:  # hidden by an edit list
                stamp = packet.dts if self.format == "avi" else packet.pts  # AVI stores no presentation times
                start = end if stamp is None else stamp
                end = start + (packet.duration or self.usual_duration)
                self.starts.append(start)
                yield start, end

    def find_end(self, spans: Iterable[tuple[int, int]]) -> int:
        """When the last of `spans` ends. Refuses a truncated file. With an index, only the file's tail is read."""
        declared, end = self._declared_end(), None
        if self.indexed and declared is not None:
            try:
                self.seek(math.ceil(declared / self.tick))
                self.largest_key_packet = None
                start, end = max(self.spans(self.packets()), default=(0, None))
                # MP4 lists durations in decoding order, so the last frame can get the length of an earlier pause.
                overshoots = end and self.seconds(start) < declared < self.seconds(end) - TRUNCATION_SECONDS
                if overshoots and self.format == "mov":
                    end = round(declared / self.tick)
            except av.FFmpegError:
                pass  # the index points past the end of the file
            if end is None:
                self.seek(self.stream.start_time or 0)
                spans = self.spans(self.packets())
        if end is None:
            end = max(spans, default=(0, 0))[1]
        if declared is not None and self.seconds(end) < declared - TRUNCATION_SECONDS and not self._is_whole(declared):
            if self.format == "mov" and is_open_ended(self._file):
                self.stopped_recording = True
                return end
            raise MediaError(
                f"{self.name}: is truncated: it should run to {declared:.1f} s and stops at {self.seconds(end):.1f} s. "
                "Get a whole copy, or keep what is there with `ffmpeg -i IN -c copy OUT`."
            )
        return end

    def has_gap_in_index(self, start: int, end: int, seconds: float) -> bool:
        """Call it after `find_end`. If the index has no gap this long, no frame is held for that long."""
        entries, step = self.stream.index_entries, int(seconds / self.tick)
        while start + step < end:
            found = entries.search_timestamp(start + step, any_frame=True)
            if found < 0 or entries[found].timestamp <= start:
                return True
            start = entries[found].timestamp
        return False

    def _declared_end(self) -> float | None:
        """In seconds. None for formats that only estimate their duration or, as ASF does, pad it."""
        stream = self.stream
        if self.format == "mov" and stream.duration:
            return self.seconds((stream.start_time or 0) + stream.duration)
        if self.format == "avi" and 0 < stream.frames < _AVI_UNKNOWN_LENGTH:
            return self.seconds(stream.frames)
        tag = re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", ""))
        if self.format == "matroska" and tag:
            return 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3])
        if self.format in ("matroska", "flv") and self._container.duration:
            return self._container.duration / av.time_base
        return None

    def _is_whole(self, declared: float) -> bool:
        """Video may stop early for good reasons: a last frame that is held, or audio that runs longer."""
        if self.format == "avi":  # dropped frames are empty packets, and only a whole file ends with its index
            return int.from_bytes(read_at(self._file, 4, 4), "little") < self._file.seek(0, 2) < 2**30
        self.seek(self.stream.start_time or 0)
        if self.format == "mov":
            return 0 < self.stream.frames <= sum(1 for _ in self.packets())
        ends = (((p.pts or 0) + (p.duration or 0)) * p.time_base for p in self._demux() if p.size)
        return max(ends, default=0) >= declared - TRUNCATION_SECONDS
