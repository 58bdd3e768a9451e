"""Per-frame attention, patch reuse, pooling each frame, and the rule that chooses among them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from helpers import CHECKPOINTS, KERNEL_DEVICE, SAMPLE, edit_json, needs_triton, noise, relative_error, small_config
from moonvit3d import Clip, Encoder, MoonViT3D, Sampling, pack, plan
from moonvit3d.model import reuse
from moonvit3d.sampling import Method, resolve_sampling, search_sampling

INFLATED = {"time_embedding": "learned", "rope_theta": None, "vector_pooling": "attention", "merge_size": 1}
REUSING = INFLATED | {"trained_on_groups": False, "trained_with_reuse": True}
JOINT = Sampling(frames_apart=False)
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
    assert relative_error(group.vectors, encoder.encode(clip, JOINT).vectors) > 1e-3

    batch, images = pack([clip], encoder.config), pack(list(clip.frames), encoder.config)
    expected = encoder.model.tower(images.pixel_values, images.grid_thw).unflatten(0, (4, -1)).mean(0)
    assert relative_error(encoder.model.tower(batch.pixel_values, batch.grid_thw, frames_apart=True), expected) < 1e-5


def test_an_attention_pool_pools_each_frame_unless_told_otherwise():
    encoder, clip = make_encoder(**INFLATED), Clip(noise(3, 56, 56), fps=2)
    model, batch = encoder.model, pack([clip], encoder.config)
    frames = model.tower.final_norm(*model.forward_features(batch.pixel_values, batch.grid_thw)).unflatten(0, (3, -1))
    each_frame, time_first = encoder.encode(clip, JOINT), encoder.encode(clip, Sampling(pool_time_first=True))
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


@pytest.mark.parametrize(
    ("changes", "asked", "expected"),
    [
        ({}, {}, Method()),
        ({}, {"frames_apart": True}, Method(frames_apart=True)),
        (INFLATED, {}, Method(frames_apart=True)),
        (INFLATED, {"frames_apart": False}, Method()),
        (INFLATED, {"pool_time_first": True}, Method(pool_time_first=True)),
        (INFLATED | {"trained_on_groups": True}, {}, Method()),
        (REUSING, {}, Method(frames_apart=True, reuse_patches=True)),
        (REUSING, {"reuse_patches": False}, Method(frames_apart=True)),
        (REUSING, {"frames_apart": False}, Method()),
    ],
)
def test_the_checkpoint_decides_the_method_everywhere(changes, asked, expected):
    encoder, clip, sampling = make_encoder(**changes), Clip(noise(4, 56, 56), fps=2), Sampling(**asked)
    embedding, spelled_out = encoder.encode(clip, sampling), Sampling(**expected._asdict())
    assert embedding.method == next(encoder.stream(clip, sampling)).method == expected
    assert (
        resolve_sampling(sampling, encoder.config).method == search_sampling(sampling, encoder.model).method == expected
    )
    assert plan(clip, encoder.config, sampling) == plan(clip, encoder.config, spelled_out)
    assert torch.equal(embedding.vectors, encoder.encode(clip, spelled_out).vectors)
    assert (
        relative_error(encoder.model.embed(pack([clip], encoder.config), sampling).per_group, embedding.vectors) < 1e-5
    )


def test_forward_stays_joint_and_a_tower_that_trains_through_it_then_runs_that_way(tmp_path):
    encoder, clip = make_encoder(**INFLATED), Clip(noise(4, 56, 56), fps=2)
    batch, model = pack([clip], encoder.config), encoder.model
    tokens = model(batch.pixel_values, batch.grid_thw)
    assert relative_error(tokens, encoder.encode(clip, JOINT).tokens) < 1e-5
    assert relative_error(tokens, encoder.encode(clip).tokens) > 1e-3

    tokens.sin().sum().backward()
    torch.optim.SGD(model.parameters(), 1e-3).step()
    encoder.save_pretrained(tmp_path)
    loaded = Encoder.from_pretrained(tmp_path)
    assert loaded.model.identity.fingerprint == model.identity.fingerprint
    assert encoder.encode(clip).method == loaded.encode(clip).method == Method()
    assert plan(clip, tmp_path) == plan(clip, loaded.config) == plan(clip, model.config, JOINT)

    edit_json(tmp_path / "config.json", as_version_3)
    assert plan(clip, tmp_path) == plan(clip, model.config, JOINT)


def as_version_3(values):
    del values["checksums"], values["config"]["learned_groups"]
    values["format_version"] = 3


@pytest.mark.parametrize("changes", [{"projector": "none"}, {"projector": "prenorm_mlp"}], ids=["extract", "attached"])
def test_a_saved_projector_that_learned_joint_groups_keeps_them(tmp_path, changes):
    encoder = make_encoder(**INFLATED, **changes)
    encoder.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", as_version_3)
    loaded = Encoder.from_pretrained(tmp_path).model
    assert loaded.identity.fingerprint == encoder.model.identity.fingerprint
    assert loaded.attends_jointly == (changes["projector"] == "prenorm_mlp")


def test_a_search_takes_each_changed_frame_of_a_per_frame_tower(tiny):
    model = make_encoder(**INFLATED).model
    assert search_sampling(Sampling(fps=1), model) == Sampling(
        fps=1, frames_apart=True, frames_per_group=1, skip_unchanged=True
    )
    for keeps_groups in ({"frames_per_group": 4}, {"reuse_patches": True}, {"split_at_cuts": True}):
        assert search_sampling(Sampling(**keeps_groups), model) == Sampling(**keeps_groups, frames_apart=True)
    assert search_sampling(JOINT, model) == JOINT
    assert search_sampling(None, tiny.model) == Sampling()


def test_an_embedding_of_another_method_is_refused_unless_it_has_single_frames():
    encoder, clip = make_encoder(**INFLATED), Clip(noise(4, 56, 56), fps=2)
    with pytest.raises(ValueError, match=r"made with joint attention, and it uses per-frame .*frames_apart=True"):
        encoder.encode(clip, JOINT).require_method(Method(frames_apart=True), "it")
    encoder.encode(clip, Sampling(frames_apart=False, frames_per_group=1)).require_method(Method(True), "it")
