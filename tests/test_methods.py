"""`config.frames_apart`: one stored fact says how a model attends, and every entry point follows it."""

import warnings
from dataclasses import replace

import pytest
import timm
import torch
import torch.nn.functional as F

import moonvit3d.timm_models  # noqa: F401
from helpers import edit_json, noise, relative_error, small_config, tiny_siglip
from moonvit3d import Clip, Encoder, MoonViT3D, Sampling, pack, plan
from moonvit3d.config import TIME_GAIN
from moonvit3d.sampling import search_sampling
from moonvit3d.training import DecoupledEncoder

INFLATED = {"time_embedding": "learned", "rope_theta": None, "vector_pooling": "attention", "merge_size": 1}
RELEASED = INFLATED | {"projector": "none", "frames_apart": True, "single_frames": True}
JOINT, APART = Sampling(frames_apart=False), Sampling(frames_apart=True)
CLIP = Clip(noise(4, 56, 56), fps=2)


def make_encoder(**changes):
    return Encoder(MoonViT3D(small_config(**changes)))


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A SigLIP as transformers saves it."""
    tiny_siglip(folder := tmp_path_factory.mktemp("siglip"))
    return folder


@torch.no_grad()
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


def test_an_attention_pool_pools_each_frame():
    encoder = make_encoder(**INFLATED)
    model, batch = encoder.model, pack([CLIP], encoder.config)
    frames = model.tower.final_norm(*model.forward_features(batch.pixel_values, batch.grid_thw)).unflatten(0, (4, -1))
    expected = F.normalize(F.normalize(model.vector_head.attention(frames)).mean(0, keepdim=True))
    assert relative_error(encoder.encode(CLIP).vectors, expected) < 1e-5


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("changes", [INFLATED, {}], ids=["inflated", "K2.5"])
def test_every_entry_point_follows_the_config(changes, stored):
    encoder = make_encoder(**changes, frames_apart=stored)
    model, batch = encoder.model, pack([CLIP], encoder.config)
    packed = batch.pixel_values, batch.grid_thw
    expected, other = (encoder.encode(CLIP, Sampling(frames_apart=each)) for each in (stored, not stored))
    assert relative_error(other.tokens, expected.tokens) > 1e-3

    features = model.tower.final_norm(*model.forward_features(*packed)).unflatten(0, (4, -1)).mean((0, 1))
    assert relative_error(features, model.tower(*packed).mean((0, 1))) < 1e-5
    routes = [encoder.encode(CLIP).tokens, next(encoder.stream(CLIP)).tokens, DecoupledEncoder(model).forward(batch)]
    for tokens in (*routes, model(*packed), model.projector(model.tower(*packed))):
        assert relative_error(tokens, expected.tokens) < 1e-5
    for vectors in (model.forward_vectors(*packed), model.embed(batch).per_group):
        assert relative_error(vectors, expected.vectors) < 1e-5
    assert bool(model.attention_maps(*packed, query=0)[0][:, 1:].any()) is not stored
    assert plan(CLIP, encoder.config) == plan(CLIP, encoder.config, Sampling(frames_apart=stored))
    assert f"frames_apart={stored}" in repr(encoder) and f"frames_apart={stored}" in repr(model)


def test_an_override_is_for_inference_only_and_a_packed_batch_remembers_it():
    encoder = make_encoder(**RELEASED)
    model, batch = encoder.model, pack([CLIP], encoder.config, JOINT)
    calls = [
        lambda: model.embed(batch).per_group,
        lambda: DecoupledEncoder(model).embed(batch).per_group,
        lambda: model.forward_vectors(batch.pixel_values, batch.grid_thw, sampling=JOINT),
    ]
    for call in calls:
        with torch.no_grad():
            assert relative_error(call(), encoder.encode(CLIP, JOINT).vectors) < 1e-5
        with pytest.raises(ValueError, match="pass frames_apart=False to from_pretrained or attach"):
            call()
    assert model.embed(batch, APART).per_group.requires_grad


@pytest.mark.parametrize("chosen", [None, True, False])
def test_neither_training_nor_saving_changes_it(released, tmp_path, chosen):
    encoder = Encoder.from_pretrained(released, frames_apart=chosen)
    assert encoder.model.identity == Encoder.from_pretrained(released).model.identity
    model, optimizer = encoder.model, torch.optim.AdamW(encoder.model.parameters(), 1e-4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.embed(pack([CLIP], model.config))  # no backward pass
        model.embed(pack([CLIP.frames[0]], model.config)).per_group.sum().backward()  # no group
        assert not caught
        for _ in range(2):
            model.embed(pack([CLIP], model.config)).per_group.sum().backward()
            optimizer.step()
    assert ["Load it with frames_apart=False" in str(each.message) for each in caught] == [True] * (chosen is None)
    assert bool(model.tower.positions.time_table().any()) is (chosen is False)

    encoder.save_pretrained(tmp_path)
    loaded = Encoder.from_pretrained(tmp_path)
    assert loaded.config == model.config and model.config.frames_apart is (chosen is not False)
    assert loaded.model.identity.fingerprint == model.identity.fingerprint
    assert torch.equal(loaded.encode(CLIP).vectors, encoder.encode(CLIP).vectors)


@pytest.mark.parametrize("chosen", [None, True])
def test_a_timm_model_of_a_released_tower_attends_jointly(released, chosen):
    options = {"pretrained_cfg_overlay": {"file": str(released)}, "frames_apart": chosen}
    model = timm.create_model("moonvit3d_base_siglip", pretrained=True, **options)
    model(torch.randn(1, 3, 4, 16, 16)).sum().backward()
    assert bool(model.tower.positions.time_weight.grad.any()) is not bool(chosen)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
def test_the_gain_multiplies_the_time_tables_learning_rate_under_any_optimizer(optimizer):
    positions, plain, gradient = make_encoder(**INFLATED).model.tower.positions, torch.zeros(4, 32), torch.randn(4, 32)
    positions.time_table().backward(gradient)
    plain.grad = gradient
    optimizer([positions.time_weight], lr=1e-4).step()
    optimizer([plain], lr=1e-4 * TIME_GAIN).step()
    assert relative_error(positions.time_table(), plain) < 1e-6


def test_a_state_dict_that_holds_the_time_table_itself_keeps_its_meaning():
    model, table = make_encoder(**INFLATED).model, torch.randn(4, 32)
    state = {name: each for name, each in model.state_dict().items() if "time" not in name}
    model.load_state_dict(state | {"tower.positions.time": table})
    assert torch.equal(model.tower.positions.time_table(), table)


@pytest.mark.parametrize(
    ("version", "changes", "has_time_table", "expected"),
    [
        (3, {}, False, (True, True)),
        (3, {}, True, (False, False)),
        (3, {"projector": "prenorm_mlp"}, False, (False, False)),
        (3, {"trained_on_groups": False, "trained_with_reuse": True}, False, (True, False)),
        (4, {"projector": "prenorm_mlp", "learned_groups": False}, False, (True, True)),
        (4, {"learned_groups": True}, True, (False, False)),
        (4, {"trained_on_groups": True, "learned_groups": False}, False, (False, False)),
    ],
)
def test_an_earlier_format_gets_the_method_that_it_ran_with(tmp_path, version, changes, has_time_table, expected):
    def downgrade(values):
        del values["checksums"], values["config"]["frames_apart"], values["config"]["single_frames"]
        values["format_version"], values["config"] = version, values["config"] | changes

    model = make_encoder(**INFLATED, projector=changes.get("projector", "none")).model
    model.tower.positions.time_weight.data.fill_(has_time_table)
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", downgrade)
    loaded = MoonViT3D.from_pretrained(tmp_path)
    assert (loaded.config.frames_apart, loaded.config.single_frames) == expected
    assert plan(CLIP, tmp_path) == plan(CLIP, loaded.config)


def test_a_search_takes_each_changed_frame_of_a_released_2d_tower(tiny):
    config = small_config(**RELEASED)
    expected = Sampling(fps=1, frames_apart=True, frames_per_group=1, skip_unchanged=True)
    assert search_sampling(Sampling(fps=1), config) == expected
    for keeps_groups in ({"frames_per_group": 4}, {"split_at_cuts": True}):
        assert search_sampling(Sampling(**keeps_groups), config) == Sampling(**keeps_groups, frames_apart=True)
    assert search_sampling(None, replace(config, single_frames=False)) == APART
    assert search_sampling(JOINT, config) == search_sampling(None, tiny.config) == JOINT


def test_options_are_laid_over_a_base_and_overrule_what_they_conflict_with():
    base = Sampling(num_frames=8, max_patches=64, split_at_cuts=True)
    assert Sampling(fps=1, max_tokens=99).over(base) == Sampling(fps=1, max_tokens=99, max_patches=64)
    assert Sampling(max_patches=16).over(base) == replace(base, max_patches=16)
