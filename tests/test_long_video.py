"""Token budgets, skipping what has not changed, and splitting at cuts."""

import random
import re
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from helpers import MEDIA, SAMPLE, noise, relative_error
from material import CLIPS, footage, photo, slide, write_lecture, write_video
from moonvit3d import Clip, MediaError, MoonViT3DConfig, Sampling, architectures, pack, plan

SKIP, CUTS = Sampling(skip_unchanged=True), Sampling(split_at_cuts=True)
SMOLVLM = replace(architectures.SIGLIP_BASE, position_table_size=(32, 32), merge_size=4, max_frame_patches=1024)


def blank_clip(frames, height, width, fps=30):
    return Clip(np.broadcast_to(np.uint8(0), (frames, height, width, 3)), fps)


def smallest_budget(media, config, sampling):
    with pytest.raises(ValueError, match="smallest budget") as caught:
        plan(media, config, replace(sampling, max_tokens=1))
    return int(re.search(r"works is (\d+)", str(caught.value))[1])


@pytest.mark.parametrize("seed", range(120))
def test_a_budget_is_kept_and_used(seed):
    rng = random.Random(seed)
    config = rng.choice([MoonViT3DConfig(), architectures.SIGLIP_BASE, architectures.KIMI_VL, SMOLVLM])
    size = rng.choice([(720, 1280), (1080, 1920), (224, 224), (144, 176), (640, 272), (512, 512)])
    clip = blank_clip(round(10 ** rng.uniform(0, 4)), *size)
    sampling = rng.choice([Sampling(fps=2), Sampling(num_frames=50), Sampling(), Sampling(fps=1, frames_per_group=1)])
    smallest, full = smallest_budget(clip, config, sampling), plan(clip, config, sampling)
    with pytest.raises(ValueError, match="smallest budget"):
        plan(clip, config, replace(sampling, max_tokens=smallest - 1))
    for budget in (smallest, 2 * smallest - 1, round(smallest * 10 ** rng.uniform(0, 3))):
        assert (
            0.7 * min(budget, full.tokens) <= plan(clip, config, replace(sampling, max_tokens=budget)).tokens <= budget
        )
    assert plan(clip, config, replace(sampling, max_tokens=full.tokens)) == full


def test_resolution_gives_way_before_the_frame_rate():
    hour, config = blank_clip(108_000, 720, 1280), MoonViT3DConfig()
    full, half, small = (plan(hour, config, Sampling(fps=2, max_tokens=n)) for n in (None, 10**6, 10**4))
    assert (full.tokens, full.fps, half.fps) == (1800 * 1075, 2, 2)
    assert 4096 > half.max_patches > small.max_patches >= 256
    assert small.fps < 0.2


@pytest.mark.parametrize("budget", [4, 9, 20, 35])
def test_a_budget_covers_the_whole_range(tiny, budget):
    sampling = Sampling(fps=4, start_seconds=1, max_tokens=budget)
    embedding, planned = tiny.encode(MEDIA / "vfr.mp4", sampling), plan(MEDIA / "vfr.mp4", tiny.config, sampling)
    assert len(embedding.tokens) == planned.tokens <= budget
    assert (embedding.start_seconds[0], embedding.end_seconds[-1]) == pytest.approx((1, 6))


def test_budgets_that_cannot_hold(tiny):
    with pytest.raises(ValueError, match="split_at_cuts"):
        Sampling(max_tokens=100, split_at_cuts=True)
    with pytest.raises(MediaError, match="max_tokens needs its length"):
        tiny.encode(Clip(iter(noise(2, 28, 28)), 2), Sampling(max_tokens=100))


def test_a_lecture_is_encoded_only_where_it_changes(tmp_path, tiny):
    video = write_lecture(tmp_path / "lecture.mp4", frames=200, slides=4)
    skipped, full, streamed = tiny.encode(video, SKIP), tiny.encode(video), list(tiny.stream(video, SKIP))
    assert 4 <= len(skipped.vectors) == len(streamed) <= 7  # each slide, and a group that spans each change
    assert skipped.end_seconds.tolist() == [*skipped.start_seconds[1:].tolist(), 100]
    assert [(group.end_seconds - group.start_seconds).item() for group in streamed] == [2] * len(streamed)
    assert relative_error(skipped.vectors, full.vectors[(skipped.start_seconds / 2).long()]) < 1e-5
    assert torch.equal(pack([video], tiny.config, SKIP).end_seconds, skipped.end_seconds)
    assert plan(video, tiny.config, SKIP).is_upper_bound


@pytest.mark.parametrize("corner", [(0, 0), (101, 203), (344, 624)])
def test_a_small_mark_in_one_frame_is_kept(tmp_path, tiny, corner):
    frames = np.stack([np.asarray(photo("coffee.png").resize((640, 360)))] * 24)
    mark = frames[13, corner[0] :, corner[1] :][:16, :16]
    mark[:] = np.where(mark < 128, mark + 40, mark - 40)
    video = write_video(tmp_path / "mark.mp4", frames, fps=2)
    assert tiny.encode(video, SKIP).start_seconds.tolist() == [0, 6, 8]


@pytest.mark.parametrize("size", [(1920, 1080), (3840, 2160), (1001, 563)])
def test_a_small_mark_is_kept_however_far_its_frame_is_shrunk(tiny, size):
    plain, rng = np.asarray(photo("coffee.png").resize(size)), random.Random(0)
    marked = [plain.copy() for _ in range(3)]
    for frame in marked:
        mark = frame[rng.randrange(size[1] - 16) :, rng.randrange(size[0] - 16) :][:16, :16]
        mark[:] = np.where(mark.mean((0, 1)) < 128, np.minimum(mark, 215) + 40, np.maximum(mark, 40) - 40)
    video = tiny.encode(Clip([plain, plain, *marked], fps=2), replace(SKIP, frames_per_group=1))
    assert video.start_seconds.tolist() == [0, 1, 1.5, 2]


def test_camera_noise_is_no_change(tiny):
    plain, rng = np.asarray(photo("coffee.png").resize((640, 360))), np.random.default_rng(0)
    frames = [(plain + rng.normal(0, 20, plain.shape)).clip(0, 255).astype(np.uint8) for _ in range(4)]
    assert tiny.encode(Clip(frames, fps=2), replace(SKIP, frames_per_group=1)).end_seconds.tolist() == [2]


def test_slow_drift_is_caught(tiny):
    dawn = [np.full((56, 56, 3), level // 2, np.uint8) for level in range(200)]
    assert len(tiny.encode(Clip(dawn, fps=2), SKIP).vectors) == 13  # 2 levels a group; every fourth passes 6


def test_a_short_tail_is_skipped_only_after_a_still_group(tiny):
    a, b = slide(0), slide(1)
    assert tiny.encode(Clip([a] * 6, fps=2), SKIP).end_seconds.tolist() == [3]
    assert tiny.encode(Clip([a, a, b, b, a, a], fps=2), SKIP).end_seconds.tolist() == [2, 3]


@pytest.mark.parametrize("name", CLIPS)
def test_moving_footage_loses_nothing(tiny, name):
    assert len(tiny.encode(footage(name), SKIP).vectors) == plan(footage(name), tiny.config).groups


def test_a_still_camera_does_not_keep_the_stream_waiting_or_open(tiny):
    def still():
        while True:
            yield np.zeros((28, 28, 3), np.uint8)

    stream = tiny.stream(Clip(still(), fps=2), SKIP)
    assert next(stream).end_seconds.item() == 2
    stream.close()
    assert "moonvit3d-decode" not in [thread.name for thread in threading.enumerate()]


def test_cuts_in_real_footage_start_groups(tiny):
    """The cuts are at 1.2, 3.04, 5.48, 7.48 and 9.68 s. The last comes after the last sample."""
    embedding, planned = tiny.encode(footage("bikes.mp4"), CUTS), plan(footage("bikes.mp4"), tiny.config, CUTS)
    assert embedding.start_seconds.tolist() == [0, 1.5, 3.5, 5.5, 7.5, 9.5]
    assert planned.is_upper_bound
    assert len(embedding.tokens) <= planned.tokens
    for name in ("bigbuckbunny.mp4", "carphone_pristine.mp4"):
        assert torch.equal(tiny.encode(footage(name), CUTS).grid_thw, tiny.encode(footage(name)).grid_thw)


@pytest.mark.parametrize("bars", [0, 120])
def test_a_cut_is_found_behind_black_bars_too(tiny, bars):
    cat, cup = (
        np.pad(photo(name).resize((320, 180)), ((bars, bars), (0, 0), (0, 0))) for name in ("chelsea.png", "coffee.png")
    )
    assert tiny.encode(Clip([cat] * 2 + [cup] * 5, fps=2), CUTS).grid_thw[:, 0].tolist() == [2, 4, 1]


def test_both_options_together(tiny):
    both = Sampling(fps=3, skip_unchanged=True, split_at_cuts=True)
    assert tiny.encode(SAMPLE, both).start_seconds.tolist() == pytest.approx([0, 4 / 3, 2, 10 / 3, 4, 16 / 3])
