"""Frames attending apart, patch reuse, and pooling each frame."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from helpers import CHECKPOINTS, KERNEL_DEVICE, SAMPLE, needs_triton, noise, relative_error, small_config
from moonvit3d import Clip, Encoder, MoonViT3D, Sampling, pack, plan
from moonvit3d.inference.search_method import search_sampling
from moonvit3d.model import reuse
from moonvit3d.sampling import Method

INFLATED = {"time_embedding": "learned", "rope_theta": None, "vector_pooling": "attention", "merge_size": 1}
BACKENDS = ["torch", "cpu", pytest.param("triton", marks=[needs_triton, pytest.mark.gpu])]


def make_encoder(backend="cpu", **changes):
    model = MoonViT3D(small_config(num_hidden_layers=3, **changes), backend=backend)
    return Encoder(model.to(KERNEL_DEVICE if backend == "triton" else "cpu"))


def partly_moving(frames=4, seed=0):
    """A still background of 4x4 patches, of which the top row changes."""
    pixels = np.stack([noise(56, 56, seed=seed)] * frames)
    pixels[:, :14] = noise(frames, 14, 56, seed=seed + 1)
    return Clip(pixels, fps=2)


@pytest.fixture
def rows_per_block(monkeypatch):
    rows, drop_repeats = [], reuse.Survivors.drop_repeats

    def counting(*arguments):
        rows.append(len(survivors := drop_repeats(*arguments)))
        return survivors

    monkeypatch.setattr(reuse.Survivors, "drop_repeats", counting)
    return rows


@pytest.mark.parametrize("changes", [INFLATED, {}], ids=["inflated", "K2.5"])
def test_frames_apart_is_frame_by_frame_with_one_vector_per_group(changes):
    encoder, clip = make_encoder(**changes), Clip(noise(4, 56, 56), fps=2)
    group, single = (encoder.encode(clip, each) for each in (Sampling(frames_apart=True), Sampling(frames_per_group=1)))
    if encoder.config.vector_pooling == "attention":  # a mean pool averages features, not unit vectors
        assert relative_error(group.vectors[0], single.vector) < 1e-5
    assert relative_error(group.vectors, encoder.encode(clip).vectors) > 1e-3

    batch, images = pack([clip], encoder.config), pack(list(clip.frames), encoder.config)
    expected = encoder.model.tower(images.pixel_values, images.grid_thw).unflatten(0, (4, -1)).mean(0)
    assert relative_error(encoder.model.tower(batch.pixel_values, batch.grid_thw, frames_apart=True), expected) < 1e-5


def test_an_attention_pool_pools_each_frame_unless_told_otherwise():
    encoder, clip = make_encoder(**INFLATED), Clip(noise(3, 56, 56), fps=2)
    model, batch = encoder.model, pack([clip], encoder.config)
    frames = model.tower.final_norm(*model.forward_features(batch.pixel_values, batch.grid_thw)).unflatten(0, (3, -1))
    each_frame, time_first = encoder.encode(clip), encoder.encode(clip, Sampling(pool_time_first=True))
    pool = model.vector_head.attention
    assert relative_error(each_frame.vectors, F.normalize(F.normalize(pool(frames)).mean(0, keepdim=True))) < 1e-5
    assert relative_error(time_first.vectors, F.normalize(pool(frames.mean(0, keepdim=True)))) < 1e-5
    assert torch.equal(each_frame.tokens, time_first.tokens)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("changes", [INFLATED, {"time_embedding": "none"}], ids=["inflated", "RoPE"])
def test_reuse_is_exact_on_identical_frames(rows_per_block, backend, apart, changes):
    first, second = noise(2, 28, 56)
    encoder, clips = (
        make_encoder(backend, **changes),
        [Clip([first, first, second, first], fps=2), Clip([second] * 3, fps=2)],
    )
    reused, exact = (encoder.encode(clips, Sampling(frames_apart=apart, reuse_patches=on)) for on in (True, False))
    assert rows_per_block == [8 * 3] * 3
    for ours, expected in zip(reused, exact, strict=True):
        assert relative_error(ours.tokens, expected.tokens) < 1e-5
        assert relative_error(ours.vectors, expected.vectors) < 1e-5


@pytest.mark.parametrize("apart", [False, True])
def test_back_ends_packing_and_chunking_change_nothing(monkeypatch, rows_per_block, apart):
    encoder, sampling = make_encoder(**INFLATED), Sampling(frames_apart=apart, reuse_patches=True)
    inputs = [partly_moving(7), noise(28, 42), partly_moving(4), partly_moving(2, seed=5)]
    together = encoder.encode(inputs, sampling)
    assert rows_per_block[0] == 4 * 16 + 9 * 4 + 6  # first frames, moving patches, and the image

    monkeypatch.setattr(reuse, "_CHUNK_PATCHES", 5)
    encoder.model.tower.backend = "torch"
    for packed, media in zip(together, inputs, strict=True):
        assert relative_error(packed.tokens, encoder.encode(media, sampling).tokens) < 1e-5


@pytest.mark.parametrize(("apart", "survivors"), [(True, 16), (False, 32)])
def test_a_patch_that_moved_is_found_only_where_frames_are_apart(rows_per_block, apart, survivors):
    frame = noise(56, 56)
    clip = Clip([frame, np.roll(frame, 14, axis=1)], fps=2)
    make_encoder(**INFLATED).encode(clip, Sampling(frames_apart=apart, reuse_patches=True))
    assert rows_per_block[-1] == survivors


@pytest.mark.parametrize("family", ["kimi-k25-tiny", "kimi-k3-tiny", "kimi-vl-tiny"])
@pytest.mark.parametrize("options", [{"skip_unchanged": True, "split_at_cuts": True}, {"max_tokens": 40}], ids=str)
def test_reuse_keeps_shapes_beside_the_other_options(family, options):
    encoder = Encoder.from_pretrained(CHECKPOINTS / family, device="cpu")
    exact, reused = (encoder.encode(SAMPLE, Sampling(**options, reuse_patches=on)) for on in (False, True))
    assert torch.equal(reused.grid_thw, exact.grid_thw)
    assert F.cosine_similarity(reused.tokens, exact.tokens).mean() > 0.9
    planned = plan(SAMPLE, encoder.config, reused.sampling)
    assert planned.is_upper_bound and planned.tokens >= len(reused.tokens)


def test_reuse_has_gradients_and_runs_in_bfloat16():
    encoder = make_encoder(**INFLATED)
    batch, tower = pack([Clip([noise(28, 28)] * 3, fps=2)], encoder.config), encoder.model.tower
    outputs = [tower(batch.pixel_values, batch.grid_thw, reuse_patches=on) for on in (True, False)]
    assert relative_error(*(torch.autograd.grad(y.sin().sum(), tower.patch_embed.weight)[0] for y in outputs)) < 1e-4

    sampling = Sampling(frames_apart=True, reuse_patches=True)
    expected = encoder.encode(partly_moving(), sampling).vectors
    assert relative_error(Encoder(encoder.model.bfloat16()).encode(partly_moving(), sampling).vectors, expected) < 3e-2


def test_search_jobs_keep_frames_apart_only_for_a_tower_that_never_learned_groups(tiny):
    model = make_encoder(**INFLATED).model
    assert search_sampling(model, Sampling(fps=1)) == Sampling(fps=1, frames_apart=True, reuse_patches=True)
    assert search_sampling(model, Sampling(reuse_patches=False)).method == Method(frames_apart=True)
    assert search_sampling(model, Sampling(frames_apart=False)).method == Method()
    assert search_sampling(tiny.model) == Sampling()
    model.tower.positions.time.data[1, 0] = 1e-4
    assert search_sampling(model) == Sampling()
