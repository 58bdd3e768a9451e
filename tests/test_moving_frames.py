"""Pooling only frames that agree: `split_at_motion`, when `ask` chooses it, and the wait that `ask` announces."""

import re
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch

from helpers import noise, relative_error, single_frame_vlm, small_config
from moonvit3d import Clip, Encoder, MoonViT3D, Sampling, pack, plan
from moonvit3d.vlm import VideoLM, media_encoding

CONFIG = small_config(
    time_embedding="learned", rope_theta=None, projector="linear", frames_apart=True
)  # like SmolVLM's
SCENES, FRAME_TOKENS = noise(100, 112, 112), 16
AS_ASK = Sampling(split_at_motion=True)


def clip(scenes):
    return Clip(SCENES[list(scenes)], fps=2)


def prompt(vlm, *videos, sampling=None):
    content = [{"type": "video", "video": video} for video in videos]
    return vlm.prepare([{"role": "user", "content": content}], sampling=sampling)["inputs_embeds"]


def assert_shown_as(vlm, videos, expected, sampling=None):
    pairs = zip(videos, expected, strict=True)
    encoded = [vlm.encoder.encode(video, replace(each, frames_per_group=4)) for video, each in pairs]
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert torch.equal(prompt(vlm, *videos, sampling=sampling), prompt(vlm, *encoded))


def test_a_frame_that_differs_from_its_groups_first_starts_a_new_one():
    sampling = Sampling(split_at_motion=True)
    video = clip([0, 0, 0, 0, 0, 1, 2, 2])
    packed, planned = pack([video], CONFIG, sampling), plan(video, CONFIG, sampling)
    assert (packed.grid_thw[:, 0].tolist(), packed.start_seconds.tolist()) == ([4, 1, 1, 2], [0, 2, 2.5, 3])
    assert (planned.is_upper_bound, planned.tokens) == (True, 8 * FRAME_TOKENS)

    fade = Clip(np.stack([np.full((112, 112, 3), 8 * step, np.uint8) for step in range(4)]), fps=2)
    assert pack([fade], CONFIG, sampling).grid_thw[:, 0].tolist() == [2, 2]
    with pytest.raises(ValueError, match="split_at_motion"):
        Sampling(max_tokens=100, split_at_motion=True)


def test_each_group_has_the_tokens_of_its_frame_alone():
    encoder = Encoder(MoonViT3D(CONFIG).eval())
    apart = encoder.encode(clip([0, 1, 2]), Sampling(frames_per_group=1))
    assert relative_error(encoder.encode(clip([0, 0, 0, 1, 2, 2]), AS_ASK).tokens, apart.tokens) < 1e-5


@pytest.mark.parametrize(
    ("scenes", "asked", "expected"),
    [
        ([[0, 0, 1, 2]], None, [AS_ASK]),
        ([[0] * 28 + [1, 2]], None, [AS_ASK]),  # fits only because most frames agree
        ([range(32)], Sampling(num_frames=32), [Sampling()]),
        ([range(20), range(4)], Sampling(max_tokens=600), [Sampling(), AS_ASK]),
        ([range(4)], Sampling(frames_per_group=4), [Sampling()]),
        ([range(4)], Sampling(max_tokens=4 * FRAME_TOKENS), [AS_ASK]),
        ([range(4)], Sampling(max_tokens=4 * FRAME_TOKENS - 1), [Sampling()]),
    ],
    ids=["room", "mostly still", "no room", "shortest first", "explicit groups", "in budget", "over budget"],
)
def test_moving_frames_stay_apart_where_there_is_room(scenes, asked, expected):
    assert_shown_as(single_frame_vlm(context=600), [clip(each) for each in scenes], expected, asked)


def test_frames_that_can_be_read_only_once_stay_apart_too():
    vlm, scenes = single_frame_vlm(context=600), [0, 0, 1, 2]
    assert torch.equal(prompt(vlm, Clip(iter(SCENES[scenes]), fps=2)), prompt(vlm, clip(scenes)))
    with pytest.raises(ValueError, match="pass the media as files"):
        prompt(vlm, Clip(iter(SCENES), fps=2))


def test_an_embedding_that_the_vlm_would_misread_is_refused():
    vlm, video, joint = single_frame_vlm(), clip(range(4)), Sampling(frames_apart=False)
    with pytest.raises(ValueError, match="never learned to read"):
        prompt(vlm, vlm.encoder.encode(video, joint))
    with pytest.raises(ValueError, match="made with frames_apart=False"):
        prompt(vlm, vlm.encoder.encode(video, replace(joint, frames_per_group=4)))
    for sampling in (None, Sampling(max_tokens=20), Sampling(frames_per_group=2)):  # what it makes itself, it takes
        assert torch.equal(prompt(vlm, vlm.encoder.encode(video, sampling)), prompt(vlm, video, sampling=sampling))
    assert prompt(vlm, vlm.encoder.encode(video, joint), sampling=joint).shape[1] < prompt(vlm, video).shape[1]


def test_a_video_too_long_even_when_pooled_gets_a_budget():
    with pytest.warns(UserWarning, match=r"room for 472.*max_tokens=\d+\.$"):
        assert (
            prompt(single_frame_vlm(context=600), clip(range(100)), sampling=Sampling(frames_per_group=4)).shape[1]
            <= 472
        )


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, AS_ASK), ({"single_frames": False}, Sampling()), ({"frames_apart": False}, Sampling())],
)
def test_only_the_loaders_options_change_what_a_vlm_is_shown(options, expected, tmp_path):
    single_frame_vlm().save_pretrained(tmp_path)
    vlm = VideoLM.from_pretrained(tmp_path, **options)
    asked = {"role": "user", "content": [{"type": "image", "image": SCENES[0]}]}
    vlm.model(**vlm.processor.collate([[asked, {"role": "assistant", "content": "Noise."}]])).loss.backward()
    torch.optim.SGD(vlm.model.parameters(), lr=0.1).step()
    vlm.save_pretrained(tmp_path)
    for each in (vlm, VideoLM.from_pretrained(tmp_path, device="cpu", dtype="float16", backend="torch")):
        assert_shown_as(each, [clip(range(4))], [expected])
        assert f"frames_apart={'frames_apart' not in options}" in repr(each)
        assert f"single_frames={not options}" in repr(each)


def test_the_wait_follows_the_precision_of_the_tower_and_of_the_language_model(monkeypatch, capsys):
    rates = {(torch.float32, None): 1e4, (torch.bfloat16, None): 4e4, (torch.float32, "int8"): 2e4}
    monkeypatch.setattr(media_encoding, "matmul_rate", lambda _, *precision: rates[precision])

    def wait(vlm):
        vlm.ask(clip([0, 1]), "What?", max_new_tokens=1, progress=True)
        clock = re.search(r"Expect about (\d+):(\d+):(\d+) .*less if little moves", capsys.readouterr().err)
        return np.dot([int(part) for part in clock.groups()], [3600, 60, 1])

    vlm, waits = single_frame_vlm(), []
    for narrowed in (torch.nn.Identity(), vlm.language_model, vlm.encoder.model):
        narrowed.to(torch.bfloat16)
        waits.append(wait(vlm))
    quantized = single_frame_vlm()
    quantized.encoder.model.quantize_int8()
    assert waits[0] / 2 < wait(quantized) < waits[0]
    assert waits[0] > waits[1] > waits[2] == pytest.approx(waits[0] / 4, abs=1)
