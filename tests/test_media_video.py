"""Damage, pauses, joins, tracks, crops and transparency in video files."""

import gc
import io
import re
import struct
import weakref
from contextvars import copy_context
from itertools import groupby

import av
import numpy as np
import pytest
from av.stream import Disposition

from helpers import DATA, SAMPLE, noise
from material import footage, write_video
from moonvit3d import MediaError, MediaWarning, Sampling, read_frames
from moonvit3d.media import open_media
from moonvit3d.media.decoding import Decoder
from moonvit3d.media.source import pixel_limit
from moonvit3d.media.writing import write_clip

pytestmark = pytest.mark.filterwarnings("error")

RED, GREEN, BLUE = range(3)


def plain(channel):
    return np.broadcast_to(np.eye(3, dtype=np.uint8)[channel] * 200, (48, 64, 3))


def runs(media):
    """Each colour that is shown, with its number of samples."""
    colours = (frame.pixels.mean(axis=(0, 1)).argmax() for frame in read_frames(media))
    return [(colour, len(list(samples))) for colour, samples in groupby(colours)]


def recording(channel, kind="mpegts", codec="libx264", tags=(), **container_options):
    """Two seconds."""
    with av.open(file := io.BytesIO(), "w", kind, container_options=container_options) as container:
        container.metadata.update(tags)
        stream = container.add_stream(codec, rate=25, width=64, height=48)
        for _ in range(50):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(plain(channel).copy(), "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def damaged_video(path, codec, lost):
    """Six seconds at 10 fps with a key frame every second. Frame k is grey at 4 k, and the `lost` ones are zeroed."""
    options = {"g": "10", "bf": "0", "sc_threshold": "0"} if codec == "libx264" else {"g": "10"}
    options |= {"x265-params": "log-level=none:bframes=0:scenecut=0"} if codec == "libx265" else {}
    frames = [np.full((48, 64, 3), 4 * k, np.uint8) for k in range(60)]
    data = bytearray(write_video(path, frames, fps=10, codec=codec, options=options).read_bytes())
    with av.open(str(path)) as container:
        for packet in container.demux():
            if packet.size and round(packet.pts * packet.time_base * 10) in lost:
                start = data.index(bytes(packet), packet.pos)
                data[start : start + packet.size] = bytes(packet.size)
    return data


CODECS = [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.mov", "libx265"), ("a.webm", "libvpx-vp9")]


@pytest.mark.parametrize(("name", "codec"), CODECS)
def test_a_damaged_packet_gives_a_warning_with_its_time(tmp_path, name, codec):
    with pytest.warns(MediaWarning) as caught:
        frames = list(read_frames(damaged_video(tmp_path / name, codec, {27})))
    (warning,) = caught
    start, end = map(float, re.search(r"damaged from (\S+) to (\S+) s", str(warning.message)).groups())
    assert 2.5 <= start <= 2.7 < end <= 3.0
    assert np.abs([frame.pixels.mean() - 40 * frame.seconds for frame in frames]).max() < 4
    assert len(frames) == 12


@pytest.mark.parametrize("lost", [{0}, {52}, {57}, {7, 27, 47}])
def test_damage_anywhere_is_read_past_on_any_number_of_cores(tmp_path, monkeypatch, lost):
    data, results, use_threads = damaged_video(tmp_path / "a.mp4", "libx264", lost), [], Decoder.use_threads
    for threads in (1, 16):
        monkeypatch.setattr(
            Decoder, "use_threads", lambda self, n=threads: (setattr(self._codec, "thread_count", n), use_threads(self))
        )
        with pytest.warns(MediaWarning, match="damaged"):
            results.append([frame.pixels.mean() for frame in read_frames(data, Sampling(fps=10))])

    assert len(results[0]) == (50 if lost == {0} else 60)
    assert results[0][-1] > results[0][-2]
    assert results[0] == results[1]


@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "libx264"), ("a.webm", "libvpx-vp9")])
def test_frames_that_the_matroska_demuxer_skips_count_as_damage(tmp_path, name, codec):
    frames = [noise(48, 64, seed=k // 10) for k in range(60)]
    path = write_video(tmp_path / name, frames, fps=10, codec=codec, options={"g": "5", "bf": "0"})
    with av.open(str(path)) as container:
        block = [packet.pos for packet in container.demux()][32]
    data = bytearray(path.read_bytes())
    data[block - 3 : block + 8] = bytes(11)
    with pytest.warns(MediaWarning, match=r"damaged from 3\.2 to [34]\.\d s"):
        assert len(list(read_frames(data))) == 12


@pytest.mark.parametrize("lost", [range(30), range(15, 45), range(30, 60)])
@pytest.mark.parametrize(("name", "codec"), CODECS[:2])
def test_a_video_that_is_half_lost_is_refused(tmp_path, name, codec, lost):
    with pytest.raises(MediaError, match=r"damaged at \d.* cannot be decoded"):
        list(read_frames(damaged_video(tmp_path / name, codec, lost)))


def test_a_hole_in_real_footage():
    data = bytearray(footage("bikes.mp4").read_bytes())
    data[200_000:260_000] = bytes(60_000)
    with pytest.warns(MediaWarning, match=r"damaged from 3\.\d to 5\.\d s"):
        frames = list(read_frames(data))
    for frame, clean in zip(frames, read_frames(footage("bikes.mp4")), strict=True):
        assert 3.5 < frame.seconds < 6 or np.array_equal(frame.pixels, clean.pixels)


@pytest.mark.parametrize("name", ["slides_cfr.ogv", "slides_slow.ogv", "slides_vfr.ogv"])
def test_slides_in_ogg_keep_their_time(name):
    colours, samples = zip(*runs(DATA / "media-ffmpeg" / name), strict=True)
    assert colours == (RED, GREEN, BLUE)
    assert samples == pytest.approx((30, 30, 28), abs=1)


@pytest.mark.parametrize(("name", "codec"), [("a.ts", "libx264"), ("a.ogv", "libvpx"), ("a.mkv", "libx264")])
def test_slides_in_other_containers(tmp_path, name, codec):
    slides = [plain(channel) for channel in (RED, GREEN, BLUE, BLUE)]
    path = write_video(tmp_path / name, slides, codec=codec, times=[0, 15, 30, 44])
    assert runs(path) == [(RED, 30), (GREEN, 30), (BLUE, 29)]


def test_joined_mpeg_ts_whose_video_moves_to_another_stream_id():
    assert runs(recording(RED) + recording(GREEN, mpegts_start_pid="512")) == [(RED, 4), (GREEN, 4)]


def test_joined_mpeg_ts_whose_clock_jumps_forward():
    with pytest.warns(MediaWarning, match=r"clock jumps by 9\d\.\d s at 2\.0 s"):
        assert runs(recording(RED) + recording(GREEN, output_ts_offset="100")) == [(RED, 4), (GREEN, 4)]


def test_joined_mpeg_ts_of_another_programme():
    other = recording(GREEN, mpegts_start_pid="512", mpegts_service_id="7", mpegts_pmt_start_pid="1280")
    with pytest.warns(MediaWarning, match=r"only 2\.0 s of it are read"):
        assert runs(recording(RED) + other) == [(RED, 4)]


@pytest.mark.parametrize("kind", ["mp4", "matroska"])
def test_other_joined_files_give_a_warning(kind):
    with pytest.warns(MediaWarning, match="several files joined end to end"):
        assert runs(recording(RED, kind) + recording(GREEN, kind)) == [(RED, 4)]


@pytest.mark.parametrize("kind", ["mp4", "matroska"])
@pytest.mark.parametrize("default", [RED, GREEN, BLUE])
def test_the_default_track_is_read(kind, default):
    with av.open(file := io.BytesIO(), "w", kind) as container:
        streams = [container.add_stream("libx264", rate=2, width=64, height=48) for _ in range(3)]
        streams[default].disposition = Disposition.default
        for channel, stream in enumerate(streams):
            for _ in range(2):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(plain(channel).copy(), "rgb24")))
            container.mux(stream.encode())
    assert runs(file) == [(default, 2)]


def test_a_written_clip_neither_stretches_nor_crops_a_frame_of_another_size(tmp_path):
    write_clip(str(DATA / "media-reports-2" / "turned.webm"), 2.5, 3, tmp_path / "clip.mp4")
    is_white = next(read_frames(tmp_path / "clip.mp4")).pixels.min(2) > 220  # a square
    assert is_white.any(0).sum() / is_white.any(1).sum() == pytest.approx(1, abs=0.15)


def test_a_matroska_crop(tmp_path):
    picture = plain(RED).copy()
    picture[8:, 16:] = plain(GREEN)[8:, 16:]
    data = write_video(tmp_path / "a.mkv", [picture], codec="ffv1", pixel_format="bgr0").read_bytes()

    # The crop takes the place of the track's id, which is as long, and moves into the video element.
    track_id, video = re.search(rb"\x73\xc5\x88.{8}", data, re.DOTALL), re.search(rb"\xe0(.)\xb0\x81\x40", data)
    crop = b"\x54\xcc\x82\0\x10" + b"\x54\xbb\x83\0\0\x08"
    data = data[: track_id.start()] + data[track_id.end() :].replace(
        video[0], bytes([0xE0, video[1][0] + len(crop)]) + crop + video[0][2:], 1
    )
    assert np.array_equal(next(read_frames(data)).pixels, plain(GREEN)[8:, 16:])


def test_a_crop_comes_before_rotation():
    data = (DATA / "media-reports" / "container_crop.mov").read_bytes()
    matrix = data.index(b"tkhd") + 44
    rotated = data[:matrix] + struct.pack(">5i", 0, 2**16, 0, -(2**16), 0) + data[matrix + 20 :]
    assert np.array_equal(next(read_frames(rotated)).pixels, np.rot90(next(read_frames(data)).pixels, -1))


@pytest.mark.parametrize(("codec", "options"), [("libvpx", {"auto-alt-ref": "0"}), ("libvpx-vp9", {})])
def test_transparent_webm_shows_white_also_after_a_seek(tmp_path, codec, options):
    picture = np.zeros((48, 64, 4), np.uint8)
    picture[:, 32:, 3] = 255
    options = {"g": "4", **options}
    path = write_video(tmp_path / "a.webm", [picture] * 12, 1, codec=codec, pixel_format="yuva420p", options=options)
    for frame in read_frames(path, Sampling(fps=0.1)):
        assert frame.pixels[:, :24].min() > 250
        assert frame.pixels[:, 40:].max() < 5


@pytest.mark.parametrize(
    ("kind", "created", "apple", "expected"),
    [
        ("mp4", "2024-05-06T07:08:09Z", "", "2024-05-06 07:08:09+00:00"),
        ("matroska", "2024-05-06T07:08:09Z", "soon", "2024-05-06 07:08:09+00:00"),
        ("mov", "2024-05-06T07:08:09Z", "2023-12-31T23:30:00-0800", "2023-12-31 23:30:00-08:00"),
        ("mp4", "1970-01-01T00:00:05Z", "", "None"),
        ("matroska", "2001-01-01T00:00:00Z", "", "None"),
        ("mpegts", "", "", "None"),
    ],
)
def test_the_creation_date(kind, created, apple, expected):
    tags = {"creation_time": created, "com.apple.quicktime.creationdate": apple}
    options = {"movflags": "use_metadata_tags"} if kind == "mov" else {}
    with open_media(recording(RED, kind, tags=tags, **options)) as source:
        assert str(source.captured) == expected


@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "libx264"), ("a.webm", "libvpx")])
def test_intact_variable_rate_matroska_is_never_called_damaged(tmp_path, name, codec):
    rng = np.random.default_rng(0)
    times = np.cumsum(rng.choice([1, 1, 3, 20], 1500)) / 30
    frames = (noise(16, 16, seed=k) // rng.integers(1, 9, dtype=np.uint8) for k in range(len(times)))
    assert len(list(read_frames(write_video(tmp_path / name, frames, 30, codec=codec, times=list(times))))) > 500


def test_an_encrypted_mp4_is_named():
    keys = {"encryption_scheme": "cenc-aes-ctr", "encryption_key": "ab" * 16, "encryption_kid": "cd" * 16}
    with pytest.raises(MediaError, match="is encrypted"):
        runs(recording(RED, "mp4", **keys))


def test_the_pixel_limit_holds_when_a_video_grows(tmp_path):
    sizes = [(48, 64), (480, 640), (48, 64)]
    parts = [
        write_video(tmp_path / "a.h264", [noise(*size) // (1 + size[0] // 2)] * 25, 25).read_bytes() for size in sizes
    ]
    context = copy_context()
    context.run(pixel_limit.set, 100_000)
    with pytest.raises(MediaError, match="640x480 is over the limit"):
        context.run(runs, b"".join(parts))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_skipping_unreferenced_frames_changes_no_pixel(tmp_path, monkeypatch, name):
    times = np.cumsum(np.random.default_rng(0).choice([1, 1, 1, 2, 9], 200)) / 30
    frames = [np.roll(noise(48, 64), k, axis=1) for k in range(200)]
    path, decoded = write_video(tmp_path / name, frames, 30, times=list(times), options={"b_strategy": "0"}), []
    account = Decoder._account_for
    monkeypatch.setattr(Decoder, "_account_for", lambda *a, **k: decoded.append(1) or account(*a, **k))
    skipping, count = [frame.pixels for frame in read_frames(path)], len(decoded)
    monkeypatch.setattr(Decoder, "skipping", lambda self, packets, times: packets)
    assert np.array_equal(skipping, [frame.pixels for frame in read_frames(path)])
    assert count < 0.75 * (len(decoded) - count)


@pytest.mark.parametrize(("name", "codec"), [*CODECS, ("a.ts", "libx264"), ("a.avi", "mpeg4")])
def test_key_frames_come_at_their_true_times(tmp_path, name, codec):
    frames = [np.full((48, 64, 3), 4 * k, np.uint8) for k in range(60)]
    options = {"g": "13", "keyint_min": "13", "sc_threshold": "1000000000" if codec == "mpeg4" else "0"}
    options |= {"x265-params": "log-level=none:scenecut=0"} if codec == "libx265" else {}
    path = write_video(tmp_path / name, frames, 10, codec=codec, options=options)
    keys = list(read_frames(path, Sampling(keyframes_only=True)))
    assert [frame.seconds for frame in keys] == pytest.approx([0, 1.3, 2.6, 3.9, 5.2])
    assert [frame.pixels.mean() for frame in keys] == pytest.approx([0, 52, 104, 156, 208], abs=2.5)
    thinned = read_frames(path, Sampling(keyframes_only=True, fps=0.4, start_seconds=3))
    assert [frame.seconds for frame in thinned] == pytest.approx([2.6, 5.2])


def test_a_video_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        with open_media(SAMPLE.read_bytes()) as source:
            alive = weakref.ref(source)
        del source
        assert alive() is None
    finally:
        gc.enable()
