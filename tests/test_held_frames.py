"""A frame that stays on screen for minutes costs as much as any other, and times stay true."""

from contextlib import nullcontext
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image

from helpers import DATA
from material import write_video
from moonvit3d import Sampling, pack, plan, read_frames
from moonvit3d.media import isolated_decoding, open_media, video
from moonvit3d.media.writing import write_clip
from moonvit3d.preprocess import MediaPlaceholder, plan_input
from moonvit3d.preprocess.packing import PackInput, pack_each

pytestmark = pytest.mark.filterwarnings("ignore:.*stands still")

CLOCK_JUMP = DATA / "media-reports-2" / "clock_jump.mp4"
TIMES = [0, 0.5, 1, 1.5, 2, 2.5, 3, 200, 500, 500.5, 501, 501.5, 502]  # the frames at 3 s and at 200 s are held


def greys(count):
    return [np.full((32, 48, 3), 16 * number % 256, np.uint8) for number in range(count)]


def shown(media, sampling=None):
    return [(frame.seconds, round(frame.pixels.mean() / 16)) for frame in read_frames(media, sampling)]


@pytest.fixture(scope="module")
def paused(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("held") / "a.mp4", greys(len(TIMES)), fps=2, times=TIMES)


@pytest.mark.parametrize("is_isolated", [False, True])
@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.webm", "libvpx"), ("a.avi", "mpeg4"), ("a.flv", "libx264")],
)
def test_a_held_frame_comes_once_at_its_time(tmp_path, name, codec, is_isolated):
    path = write_video(tmp_path / name, greys(len(TIMES)), fps=2, codec=codec, times=TIMES)
    with isolated_decoding() if is_isolated else nullcontext():
        assert shown(path) == list(zip(TIMES, range(len(TIMES)), strict=True))
        assert shown(path, Sampling(start_seconds=100, end_seconds=400)) == [(100, 6), (200, 7)]


@pytest.mark.parametrize("after", range(1, 6))
def test_a_pause_among_the_last_reordered_frames(tmp_path, after):
    times = [*TIMES[:7], *TIMES[8 : 8 + after]]
    frames = [np.full((32, 48, 3), 100, np.uint8)] * len(times)
    with open_media(write_video(tmp_path / "a.mp4", frames, 2, times=times, options={"b_strategy": "0"})) as source:
        assert (source.holds, source.duration) == (((3, 500),), times[-1] + 0.5)


def test_an_animation_that_holds_its_last_frame(tmp_path):
    first, last = map(Image.fromarray, greys(2))
    first.save(tmp_path / "a.gif", save_all=True, append_images=[last], duration=[1000, 600_000])
    assert shown(tmp_path / "a.gif") == [(0, 0), (0.5, 0), (1, 1)]


def test_slow_video_still_repeats_its_frames(tmp_path):
    path = write_video(tmp_path / "a.mkv", greys(4), fps=1, times=[0, 1, 31, 32])
    assert [seconds for seconds, _ in shown(path)] == [tick / 2 for tick in range(66)]


def test_a_hold_that_begins_just_at_the_tolerance(tmp_path):
    for start in range(2, 12):
        times = [0, start / 2 + 0.002, 100, 100.3]
        path = write_video(tmp_path / "a.mkv", greys(4), fps=1000, codec="ffv1", times=times)
        assert [number for _, number in shown(path)][-3:] == [0, 1, 2]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_opening_an_ordinary_long_video_does_not_read_every_packet(tmp_path, monkeypatch, name):
    path = write_video(tmp_path / name, greys(100), fps=1, options={"g": "10"})
    monkeypatch.setattr(video.VideoSource, "frame_times", lambda source: pytest.fail("read every packet"))
    with open_media(path) as source:
        assert source.holds == ()


def test_a_held_frame_is_a_group_of_its_own(tiny, paused):
    embedding = tiny.encode(paused)
    assert embedding.grid_thw[:, 0].tolist() == [4, 2, 1, 1, 4, 1]
    assert embedding.start_seconds.tolist() == [0, 2, 3, 200, 500, 502]
    assert embedding.end_seconds.tolist() == [2, 3, 200, 500, 502, 502.5]


@pytest.mark.parametrize("per_group", [1, 3, 4])
@pytest.mark.parametrize("groups", [None, 1, 2, 4, 5])
def test_plans_agree_with_what_is_read(tiny, paused, per_group, groups):
    config, whole = tiny.config, plan(paused, tiny.config, Sampling(max_patches=4))
    budget = groups and groups * whole.tokens // whole.groups
    sampling = Sampling(frames_per_group=per_group, max_patches=4, max_tokens=budget)
    packed, planned = pack([paused], config, sampling), plan(paused, config, sampling)
    assert (planned.groups, planned.frames) == (len(packed.grid_thw), packed.grid_thw[:, 0].sum())
    assert planned.tokens == packed.tokens_per_group.sum() <= (budget or planned.tokens)
    with open_media(paused) as source:
        assert MediaPlaceholder.planned(plan_input(source, config, sampling), config) == MediaPlaceholder.of(packed)

    pieces = [range(first, min(first + per_group, planned.frames)) for first in range(0, planned.frames, per_group)]
    in_pieces = pack_each([PackInput(paused, sampling, piece) for piece in pieces], config)  # as on a cluster
    assert in_pieces.groups_per_input.min() > 0
    assert torch.equal(in_pieces.pixel_values, packed.pixel_values)
    assert torch.equal(in_pieces.start_seconds, packed.start_seconds)


def test_a_budget_is_spent_on_the_frames_and_not_on_the_pause(tiny):
    whole = plan(CLOCK_JUMP, tiny.config, Sampling(max_patches=4, frames_per_group=1))
    sampling = Sampling(max_patches=4, frames_per_group=1, max_tokens=whole.tokens * 5 // whole.groups)
    starts = pack([CLOCK_JUMP], tiny.config, sampling).start_seconds
    assert (starts < 1.9).sum() >= 2 <= (starts >= 39_600).sum()


@pytest.mark.parametrize(("start", "end"), [(0, 39_602), (1, 20_000), (5000, 39_601)])
def test_a_written_clip_keeps_the_pause_in_a_few_frames(tmp_path, start, end):
    write_clip(str(CLOCK_JUMP), start, end, clip := tmp_path / "clip.mp4")
    with av.open(clip) as container:
        assert container.streams.video[0].frames < 70
    with open_media(clip) as source:
        assert source.duration == pytest.approx(end - start, abs=0.11)
    for seconds in (start, (start + end) / 2, end - 0.5):
        ours = next(read_frames(clip, Sampling(start_seconds=seconds - start))).pixels
        theirs = next(read_frames(CLOCK_JUMP, Sampling(start_seconds=seconds))).pixels
        assert np.abs(ours.astype(int) - theirs).mean() < 4


def test_sound_keeps_its_time_after_a_pause(tmp_path):
    with av.open(path := tmp_path / "a.mkv", "w") as container:
        picture = container.add_stream("ffv1", rate=1, width=48, height=32)
        sound = container.add_stream("pcm_s16le", rate=8000, layout="mono")
        for seconds, pixels in zip((0, 1, 300, 301), greys(4), strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            tone = av.AudioFrame.from_ndarray(np.full((1, 8000), 1000, np.int16), "s16", "mono")
            frame.pts, tone.pts, tone.sample_rate, tone.time_base = seconds, 8000 * seconds, 8000, Fraction(1, 8000)
            container.mux([*picture.encode(frame), *sound.encode(tone)])
    write_clip(str(path), 0, 302, tmp_path / "clip.mp4")
    with av.open(tmp_path / "clip.mp4") as container:
        assert max(frame.time for frame in container.decode(audio=0)) == pytest.approx(302, abs=0.1)
