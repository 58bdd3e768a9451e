"""Recordings that were joined end to end, each with its own clock."""

import io
from fractions import Fraction
from typing import Any, BinaryIO

from av.packet import Packet

from moonvit3d.media.headers.tracks import video_pids

JOINABLE = ("mpegts", "mpeg", "ogg")
_JUMP_SECONDS = 10  # in MPEG, a larger step forward is a new recording and not a pause, as in FFmpeg
_TS_PACKET_BYTES = 204  # at most
_SEARCH_BYTES = 2**22


class JoinedClock:
    """Shifts the times of packets, given in file order, so that each recording begins where the last one ends."""

    def __init__(self, format_name: str, tick: Fraction, usual_duration: int) -> None:
        self._format, self._usual_duration = format_name, usual_duration
        self._max_step = float("inf") if format_name == "ogg" else float(_JUMP_SECONDS / tick)
        self._offset, self._end = 0, 0
        self._last_dts: int | None = None
        self._was_steady = False
        self._position: int | None = None  # of the last packet, in bytes
        self._join_positions: list[int] = []  # of the last packet before each join
        self.jumps: list[tuple[int, int]] = []  # the time and length of each step forward that was taken out

    def place(self, packet: "Packet[Any]") -> "Packet[Any]":
        if self._format not in JOINABLE or packet.pts is None or packet.dts is None:
            return packet

        step = 0 if self._last_dts is None else packet.dts - self._last_dts
        gap = packet.pts + self._offset - self._end
        # At a join, pts and dts jump together after a steady step. At a pause among B-frames, one jumps before the
        # other, and a slide show has no steady steps.
        is_jump = self._was_steady and min(step, gap) > self._max_step
        if is_jump:
            self.jumps.append((self._end, gap))
        if is_jump or step < 0:
            self._offset -= gap
            self._join_positions += [] if self._position is None else [self._position]

        is_first = self._last_dts is None
        self._was_steady = not is_first and 0 <= step <= self._max_step
        self._last_dts = packet.dts
        self._position = self._position if packet.pos is None else packet.pos

        packet.pts, packet.dts = packet.pts + self._offset, packet.dts + self._offset
        end = packet.pts + (packet.duration or self._usual_duration)
        self._end = end if is_first else max(self._end, end)
        return packet

    def left_out_video(self, file: BinaryIO) -> bool:
        """After the last packet: whether a recording in MPEG-TS is followed by video that FFmpeg did not pass on."""
        if self._format != "mpegts" or self._position is None:
            return False

        ends = [*self._join_positions, self._position]
        read = set().union(*(video_pids(file, end, end + _TS_PACKET_BYTES) for end in ends))
        searched = [*ends, max(self._position, file.seek(0, io.SEEK_END) - _SEARCH_BYTES)]
        return bool(read) and any(video_pids(file, start, start + _SEARCH_BYTES) - read for start in set(searched))
