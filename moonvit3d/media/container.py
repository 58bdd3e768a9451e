"""A video file's packets and their times, through PyAV. Nothing here decodes."""

import math
import re
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any, BinaryIO

import av
from av.container import InputContainer
from av.format import Flags
from av.packet import Packet
from av.stream import Disposition
from av.video.stream import VideoStream

from moonvit3d.errors import MediaError
from moonvit3d.media.source import MAX_PIXELS, check_size

TRUNCATION_SECONDS = 1.0
_CLOCK_JUMP_SECONDS = 10.0  # in MPEG-TS, a larger step forward is a new recording, not a pause; FFmpeg's own rule
_NOT_VIDEO = re.compile(r"tty|bin|xbin|adf|idf|image2|.*_pipe")  # FFmpeg draws text files and opens broken images
_AVI_UNKNOWN_LENGTH = 2**30  # what a writer that cannot seek leaves in the header


class _UnnamedFile:
    """A view of a file with its own position and no name, so that FFmpeg goes by content, not by extension."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._position, self._size = file, 0, file.seek(0, 2)

    def read(self, size: int) -> bytes:
        self._file.seek(self._position)
        data = self._file.read(size)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = min(self._size, max(0, offset + (0, self._position, self._size)[whence]))
        return self._position

    def tell(self) -> int:
        return self._position


class VideoContainer:
    """The first real video stream of a file. Times are in ticks of that stream's own clock."""

    def __init__(self, name: str, file: BinaryIO) -> None:
        self.name, self._file = name, file
        # av 18 fails on tags that are not UTF-8 unless told otherwise; av 19 has no such argument.
        lenient: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
        options = {"protocol_whitelist": "none", "max_pixels": str(2 * MAX_PIXELS)}  # no other file, and no network
        try:
            self._container: InputContainer = av.open(_UnnamedFile(file), "r", options=options, **lenient)
        except av.FFmpegError as error:
            file.seek(4)
            if file.read(4) == b"ftyp":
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
        self.stream: VideoStream = streams[0]
        if self.stream.codec_context is None:
            raise MediaError(f"{self.name}: there is no decoder for its video codec. Re-encode it as H.264.")
        if self.stream.codec_context.width:
            check_size(self.name, self.stream.codec_context.width, self.stream.codec_context.height)
        assert self.stream.time_base is not None
        self.tick: Fraction = self.stream.time_base
        self.usual_duration = max(1, round(1 / ((self.stream.guessed_rate or 25) * self.tick)))
        self.indexed = self.format in ("mov", "matroska")  # where seeking is dependable
        self._restarts_clock = bool(Flags(self._container.format.flags) & Flags.ts_discont)

    def seconds(self, ticks: float) -> float:
        return ticks * self.tick.numerator / self.tick.denominator

    def seek(self, ticks: int) -> None:
        """To a key frame, usually at or before that time."""
        self._container.seek(ticks, stream=self.stream)

    def packets(self) -> Iterator["Packet[Any]"]:
        """From the present position. Where joined recordings restart the clock, the times run on."""
        offset, end, previous = 0, 0, None
        for packet in self._container.demux(self.stream):
            if not packet.size:
                continue
            if self._restarts_clock and packet.pts is not None and packet.dts is not None:
                if previous is not None and not 0 <= self.seconds(packet.dts - previous) <= _CLOCK_JUMP_SECONDS:
                    offset = end - packet.pts
                previous = packet.dts
                packet.pts, packet.dts = packet.pts + offset, packet.dts + offset
                end = max(end, packet.pts + (packet.duration or self.usual_duration))
            yield packet

    def spans(self, packets: Iterable["Packet[Any]"]) -> Iterator[tuple[int, int]]:
        """When each shown frame starts and ends, in file order."""
        end = 0
        for packet in packets:
            if not packet.is_discard:  # hidden by an edit list
                stamp = packet.dts if self.format == "avi" else packet.pts  # AVI stores no presentation times
                start = end if stamp is None else stamp
                end = start + (packet.duration or self.usual_duration)
                yield start, end

    def find_end(self, spans: Iterable[tuple[int, int]]) -> int:
        """When the last of `spans` ends. Refuses a truncated file. With an index, only the file's tail is read."""
        declared, end = self._declared_end(), None
        if self.indexed and declared is not None:
            try:
                self.seek(math.ceil(declared / self.tick))
                end = max(self.spans(self.packets()), default=(None, None))[1]
            except av.FFmpegError:
                pass  # the index points past the end of the file
            if end is None:
                self.seek(self.stream.start_time or 0)
                spans = self.spans(self.packets())
        if end is None:
            end = max(spans, default=(0, 0))[1]
        if declared is not None and self.seconds(end) < declared - TRUNCATION_SECONDS and not self._is_whole(declared):
            raise MediaError(
                f"{self.name}: is truncated: it should run to {declared:.1f} s and stops at {self.seconds(end):.1f} s. "
                "Get a whole copy, or keep what is there with `ffmpeg -i IN -c copy OUT`."
            )
        return end

    def _declared_end(self) -> float | None:
        """In seconds. Other formats estimate their duration, or (ASF) pad it."""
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
            self._file.seek(4)
            return int.from_bytes(self._file.read(4), "little") < self._file.seek(0, 2) < 2**30
        self.seek(self.stream.start_time or 0)
        if self.format == "mov":
            return 0 < self.stream.frames <= sum(1 for _ in self.packets())
        ends = (((p.pts or 0) + (p.duration or 0)) * p.time_base for p in self._container.demux() if p.size)
        return max(ends, default=0) >= declared - TRUNCATION_SECONDS
