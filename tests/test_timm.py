import pytest
import timm
import torch
import torch.nn.functional as F

import moonvit3d.timm_models  # noqa: F401
from helpers import K25, noise, relative_error, run_example, small_config
from moonvit3d import Clip, Encoder, MoonViT3D, Sampling


def create(**options):
    return timm.create_model("moonvit3d_so400m", pretrained=True, pretrained_cfg_overlay={"file": K25}, **options)


def as_tensor(frames):
    return torch.tensor(frames).movedim(-1, 0)[None] / 127.5 - 1


def test_the_models_are_registered():
    assert len(timm.list_models("moonvit3d*", pretrained=True)) == 2
    with torch.device("meta"):
        model = timm.create_model("moonvit3d_so400m")
    assert sum(parameter.numel() for parameter in model.parameters()) == 416_866_032
    assert timm.data.resolve_model_data_config(model)["mean"] == (0.5, 0.5, 0.5)


@pytest.mark.parametrize(("pooling", "joint"), [("mean", True), ("attention", False)])
def test_a_model_that_was_trained_for_retrieval_gives_its_vectors(tmp_path, pooling, joint):
    encoder = Encoder(MoonViT3D(small_config(vector_pooling=pooling, vector_head_size=8, frames_apart=not joint)))
    encoder.save_pretrained(tmp_path)
    model = timm.create_model("moonvit3d_so400m", pretrained=True, pretrained_cfg_overlay={"file": tmp_path}).eval()
    frames = noise(7, 56, 84)
    clip, expected = as_tensor(frames), encoder.encode(Clip(frames, 2)).vector[None]
    assert relative_error(model(clip), expected) < 1e-5
    if not joint:
        assert relative_error(torch.export.export(model, (clip,)).module()(clip), expected) < 1e-5
    assert relative_error(model(as_tensor(frames[0])), encoder.encode(frames[0]).vectors) < 1e-5
    for global_pool, width in ((None, 8), ("max", 32)):
        model.reset_classifier(3, global_pool)
        assert (model.head_hidden_size, model(clip).shape) == (width, (1, 3))


def test_pooled_features_are_the_encoders_vectors(tiny):
    model, frames = create().eval(), noise(4, 56, 84)
    assert relative_error(F.normalize(model(as_tensor(frames))), tiny.encode(Clip(frames, 2)).vectors) < 1e-5
    assert relative_error(F.normalize(model(as_tensor(frames[0]))), tiny.encode(frames[0]).vectors) < 1e-5


def test_pretrained_siglip(siglip):
    model, image = timm.create_model("moonvit3d_base_siglip", pretrained=True).eval(), noise(96, 96)
    assert (
        relative_error(F.normalize(model(as_tensor(image))), siglip.encode(image, Sampling(max_patches=36)).vectors)
        < 1e-5
    )


@pytest.mark.parametrize(("frames", "groups"), [((), 1), ((6,), 2)])
def test_conventions(frames, groups):
    model, x = create(num_classes=7), torch.randn(2, 3, *frames, 45, 70)
    features = model.forward_features(x)
    assert features.shape == (2, groups * 3 * 5, model.num_features)
    assert torch.equal(model.forward_head(features), model(x))
    assert (model(x).shape, model.forward_head(features, pre_logits=True).shape) == ((2, 7), (2, 144))
    assert relative_error(model(x[1:]), model(x)[1:]) < 1e-5

    final, layers = model.forward_intermediates(x)
    assert relative_error(final, features) < 1e-5
    assert [layer.shape for layer in layers] == [(2, 144, *frames, 3, 5)] * 2
    (first,) = model.forward_intermediates(x, [0], output_fmt="NLC", intermediates_only=True)
    assert torch.equal(first, layers[0].flatten(2).transpose(1, 2))
    assert torch.equal(create(features_only=True, out_indices=[0])(x)[0], layers[0])

    model.set_grad_checkpointing()
    model(x).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    model.reset_classifier(0, "")
    assert (model.num_classes, model(x).shape, type(model.get_classifier())) == (0, features.shape, torch.nn.Identity)


@pytest.mark.parametrize("gradients", [True, False])
def test_drop_path_drops_a_branch_for_a_whole_sample(gradients):
    plain, model = create().eval(), create(drop_path_rate=0.5)
    x = torch.randn(1, 3, 3, 28, 42).expand(64, -1, -1, -1, -1)
    with torch.set_grad_enabled(gradients):
        first, last = model.forward_intermediates(x, output_fmt="NLC", intermediates_only=True)
        assert relative_error(first, first[:1].expand_as(first)) < 1e-5  # the first block's rate is 0
        outcomes = ((last[:, None] - last).abs().amax((2, 3)) < 1e-4).unique(dim=0)
        assert len(outcomes) == 4  # attention and the MLP, each kept or dropped
        assert (last == first).flatten(1).all(1).any()
        assert torch.equal(model.eval()(x[:2]), plain(x[:2]))


def test_checkpointing_drops_the_same_paths():
    model, x, gradients = create(drop_path_rate=0.5), torch.randn(8, 3, 28, 28), []
    for checkpointing in (False, True):
        model.set_grad_checkpointing(checkpointing)
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(model(x).square().sum(), model.tower.patch_embed.weight))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("rate", [-0.1, 1.5])
def test_drop_path_rate_is_a_probability(rate):
    with pytest.raises(ValueError, match="drop_path_rate"):
        create(drop_path_rate=rate)


def test_channels_last_is_refused():
    with pytest.raises(ValueError, match=r"\(B, 3, T, H, W\)"):
        create()(torch.zeros(1, 28, 28, 3))


def test_the_example(capsys):
    assert run_example("timm_backbone.py", capsys) == "features (2, 48, 768)\nlogits (2, 10)\n"
