"""Writes a part of a video as an MP4 that any player opens: H.264 and AAC, upright, in SDR."""

from collections.abc import Iterator
from contextlib import closing, suppress
from fractions import Fraction
from heapq import merge
from itertools import chain
from pathlib import Path
from typing import Any

import av
import numpy as np

from moonvit3d._utils.atomic import atomic_file
from moonvit3d.errors import MediaError
from moonvit3d.media.container import VideoContainer, open_container
from moonvit3d.media.opening import open_media
from moonvit3d.media.schedule import make_schedule, sample_frames
from moonvit3d.media.source import Source, fit_inside, over_white
from moonvit3d.sampling import Sampling

_MAX_FPS, _DEFAULT_FPS, _SAMPLE_RATE = 60, 25, 48_000
_BT709 = 1
_REPEAT_SECONDS = 3600  # a held frame is written this often, since MP4 has 32 bits for a frame's duration


def write_clip(source: str, start_seconds: float, end_seconds: float, output: Path) -> None:
    """The frames are encoded again, so the clip starts at its time rather than at a key frame."""
    with (
        open_media(source) as video,  # refuses what FFmpeg must not be given, such as a playlist
        atomic_file(output) as staged,
        av.open(str(staged), "w", format="mp4", options={"movflags": "+faststart"}) as container,
    ):
        rate, origin, has_sound = _probe(source)
        picture = container.add_stream("libx264", rate=rate, options={"crf": "20", "preset": "veryfast"})
        if video.holds:  # with frames out of order, players misjudge the length of a pause near the end
            picture.codec_context.max_b_frames = 0
        (picture.width, picture.height), picture.pix_fmt = _even_size(video), "yuv420p"
        picture.codec_context.colorspace = picture.codec_context.color_primaries = _BT709
        tracks = [_encode(picture, _read_pictures(video, rate, start_seconds, end_seconds))]
        if has_sound:
            sound = container.add_stream("aac", rate=_SAMPLE_RATE, layout="stereo")
            tracks.append(_encode(sound, _read_sound(source, origin + start_seconds, end_seconds - start_seconds)))
        try:
            for packet in merge(*tracks, key=lambda packet: packet.dts * packet.time_base):
                container.mux(packet)
        except (av.error.ArgumentError, av.error.ExternalError) as error:
            raise MediaError(f"{source}: cannot be encoded as H.264 ({error.strerror}).") from error


def _probe(source: str) -> tuple[Fraction, float, bool]:
    """The frame rate, the time of the first frame on the file's own clock, and whether there is sound."""
    with suppress(MediaError), Path(source).open("rb") as file, closing(VideoContainer(source, file)) as container:
        stream = container.stream
        rate = Fraction(min(stream.guessed_rate or _DEFAULT_FPS, _MAX_FPS)).limit_denominator(1001)
        has_sound = any(each.codec_context for each in stream.container.streams.audio[:1])
        return max(rate, Fraction(1)), container.seconds(stream.start_time or 0), has_sound
    return Fraction(_DEFAULT_FPS), 0.0, False  # an animation that only Pillow reads


def _encode(stream: Any, frames: Iterator[Any]) -> Iterator[Any]:
    for frame in chain(frames, [None]):  # None drains the encoder
        yield from stream.encode(frame)


def _even_size(video: Source) -> tuple[int, int]:
    """4:2:0 needs an even width and height."""
    return max(2, video.width // 2 * 2), max(2, video.height // 2 * 2)


def _read_pictures(video: Source, rate: Fraction, start: float, end: float) -> Iterator[av.VideoFrame]:
    """At this rate, timed from `start`. A held frame comes only a few times."""
    fps, (width, height) = float(rate), _even_size(video)
    schedule = make_schedule(video, Sampling(fps=fps, start_seconds=start, end_seconds=end), fps)
    for sample, pixels in sample_frames(video, schedule):
        shown = over_white(fit_inside(pixels, video.width, video.height))[:height, :width]
        rgb = av.VideoFrame.from_ndarray(np.ascontiguousarray(shown), "rgb24")
        first, stop = (round((schedule.seconds(each) - start) * fps) for each in (sample, sample + 1))
        numbers = range(first, max(stop, first + 1))
        for number in sorted({*numbers[:: round(_REPEAT_SECONDS * fps)], numbers[-1]}):
            frame = rgb.reformat(width, height, "yuv420p", dst_colorspace="ITU709")
            frame.pts, frame.time_base = number, 1 / rate
            yield frame


def _read_sound(source: str, start: float, seconds: float) -> Iterator[av.AudioFrame]:
    """In stereo, timed from `start`. Sound that is damaged ends there, and the picture goes on."""
    resampler, wanted = av.AudioResampler("fltp", "stereo", _SAMPLE_RATE), round(seconds * _SAMPLE_RATE)
    position = None  # of the next sample, counted from `start`
    with suppress(av.FFmpegError, ValueError), Path(source).open("rb") as file, open_container(file) as container:
        if start > 1:
            container.seek(int((start - 1) * av.time_base))
        for decoded in container.decode(audio=0):
            stated = round(((decoded.time or 0) - start) * _SAMPLE_RATE)
            if position is None or stated > position + _SAMPLE_RATE:  # the sound pauses too, or the clock jumps
                position = stated
            for resampled in resampler.resample(decoded):
                samples = resampled.to_ndarray()[:, max(0, -position) : max(0, wanted - position)]  # (2, samples)
                if samples.size:
                    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples, np.float32), "fltp", "stereo")
                    frame.pts, frame.time_base = max(0, position), Fraction(1, _SAMPLE_RATE)
                    frame.sample_rate = _SAMPLE_RATE
                    yield frame
                position += resampled.samples
            if position >= wanted:
                return
