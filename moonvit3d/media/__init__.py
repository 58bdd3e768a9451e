"""Bytes to timed RGB frames, as a player would show them."""

from moonvit3d.media.clip import Clip
from moonvit3d.media.files import READABLE_SUFFIXES
from moonvit3d.media.opening import DECODERS, Media, can_reopen, open_media, read_frames
from moonvit3d.media.schedule import Schedule
from moonvit3d.media.source import Pixels, Source
from moonvit3d.media.workers import Cancellation, isolated_decoding

__all__ = [
    "DECODERS",
    "READABLE_SUFFIXES",
    "Cancellation",
    "Clip",
    "Media",
    "Pixels",
    "Schedule",
    "Source",
    "can_reopen",
    "isolated_decoding",
    "open_media",
    "read_frames",
]
