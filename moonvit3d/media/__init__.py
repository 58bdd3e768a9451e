"""Bytes to timed RGB frames, as a player would show them."""

from moonvit3d.media.clip import Clip
from moonvit3d.media.files import READABLE_SUFFIXES
from moonvit3d.media.opening import DECODERS, Media, can_reopen, open_media
from moonvit3d.media.reading import Frame, read_frames, sample_frames
from moonvit3d.media.schedule import Schedule, make_schedule
from moonvit3d.media.source import Pixels, Shortcuts, Source, Strip, letterbox, over_white
from moonvit3d.media.workers import Cancellation, isolated_decoding

__all__ = [
    "DECODERS",
    "READABLE_SUFFIXES",
    "Cancellation",
    "Clip",
    "Frame",
    "Media",
    "Pixels",
    "Schedule",
    "Shortcuts",
    "Source",
    "Strip",
    "can_reopen",
    "isolated_decoding",
    "letterbox",
    "make_schedule",
    "open_media",
    "over_white",
    "read_frames",
    "sample_frames",
]
