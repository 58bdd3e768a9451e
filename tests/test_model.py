"""MoonViT3D as a module: its arguments, its gradients, its caches, and compiling it."""

import copy
import platform

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from helpers import KERNEL_DEVICE, needs_triton, random_patches, relative_error, small_config
from moonvit3d import MoonViT3D, MoonViT3DConfig
from moonvit3d.model import positions
from moonvit3d.model.backends.cpu import gelu_tanh_
from moonvit3d.model.backends.reference import Groups
from moonvit3d.preprocess import cost

GRIDS = [(4, 4, 6), (1, 2, 2), (2, 6, 4), (2, 6, 4)]
needs_onednn = pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN is chosen on x86-64 only")


@pytest.mark.parametrize(
    ("grids", "patches", "message"),
    [
        ([[5, 2, 2]], 20, "1 to 4 frames"),
        ([[0, 2, 2]], 0, "1 to 4 frames"),
        ([[1, 3, 2]], 6, "multiples of 2"),
        ([[1, -2, -2]], 4, "positive"),
        ([[2, 2, 2]], 12, "describes 8 patches, but pixel_values has 12"),
        ([1, 2, 2], 4, r"shape \(groups, 3\)"),
        ([[1.0, 2.0, 2.0]], 4, "integers"),
    ],
)
def test_bad_grids_are_refused(grids, patches, message):
    with pytest.raises(ValueError, match=message):
        MoonViT3D(small_config())(torch.zeros(patches, 3, 14, 14), torch.tensor(grids))


@pytest.mark.parametrize("pixels", [torch.zeros(4, 3, 16, 16), torch.zeros(4, 3, 14, 14, dtype=torch.uint8)])
def test_bad_patches_are_refused(pixels):
    with pytest.raises(ValueError, match="normalised floats"):
        MoonViT3D(small_config())(pixels, torch.tensor([[1, 2, 2]]))


@pytest.mark.parametrize(
    "changes",
    [
        {"norm": "batch"},
        {"hidden_size": 0},
        {"num_attention_heads": 7},
        {"frames_per_group": 5},
        {"image_std": (1, 0, 1)},
    ],
)
def test_nonsense_configs_are_refused(changes):
    with pytest.raises(ValueError, match=next(iter(changes))):
        MoonViT3DConfig(**changes)


@pytest.fixture(params=["default products", pytest.param("oneDNN", marks=needs_onednn)])
def either_cpu_path(request, monkeypatch):
    monkeypatch.setattr("moonvit3d.model.backends.selection.onednn_is_faster", lambda: request.param == "oneDNN")


@pytest.mark.parametrize("bias", [True, False])
def test_inference_in_reused_buffers_equals_the_reference(either_cpu_path, bias):
    model, inputs = MoonViT3D(small_config(bias=bias)), random_patches([(4, 24, 24), *GRIDS])  # several pieces of rows
    before = inputs[0].clone()
    with torch.inference_mode():
        fast = model(*inputs), *model.forward_features(*inputs, layers=[0, -1])
    for actual, expected in zip(fast, (model(*inputs), *model.forward_features(*inputs, layers=[0, 1])), strict=True):
        assert relative_error(actual, expected) < 1e-6
    assert torch.equal(inputs[0], before)


def test_in_place_gelu():
    x = torch.cat([torch.randn(600_000) * 3, torch.tensor([-1e4, -30, 0, 30, 1e4])])
    torch.testing.assert_close(gelu_tanh_(x.clone()), F.gelu(x.double(), approximate="tanh").float())


def test_hooks_on_linear_layers_run_during_inference(either_cpu_path):
    model, calls = MoonViT3D(small_config()), []
    for layer in (model.tower.blocks[0].wqkv, model.tower.blocks[1].mlp.fc2):
        layer.register_forward_hook(lambda module, *_: calls.append(module))
    with torch.no_grad():
        model(*random_patches(GRIDS))
    assert len(calls) == 2


def gradients(model, inputs):
    model.zero_grad()
    model(*inputs).sin().sum().backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=needs_triton)])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_every_gradient_matches_float64(backend, checkpointing):
    reference, inputs = MoonViT3D(small_config(time_embedding="learned")), random_patches(GRIDS)
    model = copy.deepcopy(reference).to(KERNEL_DEVICE)
    model.tower.backend = backend
    model.set_grad_checkpointing(checkpointing)
    with torch.inference_mode():
        model(*inputs)  # what this leaves in the caches must serve training too
    expected = gradients(reference.double(), inputs)
    for name, gradient in gradients(model, inputs).items():
        assert relative_error(gradient, expected[name]) < 1e-5, name


@pytest.mark.parametrize("name", ["positions.space", "blocks.0.mlp.fc1.weight"])
def test_results_follow_any_change_to_the_weights(either_cpu_path, name):
    model, inputs = MoonViT3D(small_config()), random_patches(GRIDS)
    with torch.no_grad():
        before = model(*inputs)
        model.tower.get_parameter(name).data.mul_(30)  # does not even bump the version counter
        fresh = MoonViT3D(small_config())
        fresh.load_state_dict(model.state_dict())
        assert torch.equal(model(*inputs), fresh(*inputs))
        assert relative_error(model(*inputs), before) > 1e-2


def test_position_caches_are_used_and_bounded():
    model = MoonViT3D(small_config())
    positions.frame_rotary.cache_clear()
    for columns in range(2, 100, 2):
        model.tower.positions.rotary([(4, 2, columns)])
    info = positions.frame_rotary.cache_info()
    assert (info.misses, info.currsize) == (49, 32)


def test_a_pass_reads_nothing_back_from_the_device():
    """The meta device has no values, so anything that would wait for a GPU fails on it."""
    model = MoonViT3D(small_config()).to("meta")
    assert model(*random_patches(GRIDS)).shape == (19, 24)


@needs_triton
def test_a_triton_pass_reads_only_the_grids(monkeypatch):
    model, (pixels, grid_thw) = MoonViT3D(small_config(), backend="triton").to(KERNEL_DEVICE), random_patches(GRIDS)
    read = []
    for method in ("tolist", "item", "__bool__", "__int__", "__index__"):
        original = getattr(torch.Tensor, method)
        monkeypatch.setattr(torch.Tensor, method, lambda self, original=original: read.append(self) or original(self))
    with torch.no_grad():
        model(pixels, grid_thw)
    monkeypatch.undo()
    assert read
    assert all(tensor.device.type == "cpu" and torch.equal(tensor, grid_thw) for tensor in read)


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=needs_triton)])
@pytest.mark.parametrize("training", [False, True])
def test_blocks_compile_without_a_graph_break(backend, training):
    torch.compiler.reset()
    model, inputs = MoonViT3D(small_config(), backend=backend).to(KERNEL_DEVICE), random_patches(GRIDS)
    compiled = copy.deepcopy(model)
    for block in compiled.tower.blocks:
        block.compile(fullgraph=True, backend="aot_eager")
    with torch.set_grad_enabled(training):
        assert relative_error(compiled(*inputs), model(*inputs)) < 1e-5
    if training:
        name = "tower.patch_embed.weight"
        assert relative_error(gradients(compiled, inputs)[name], gradients(model, inputs)[name]) < 1e-5


def test_the_whole_model_compiles():
    torch.compiler.reset()
    model, inputs = MoonViT3D(small_config()), random_patches(GRIDS)
    with torch.no_grad():
        assert relative_error(torch.compile(model, backend="aot_eager")(*inputs), model(*inputs)) < 1e-5


def test_equal_groups_share_one_call():
    assert Groups(GRIDS).runs == ((1, (4, 4, 6)), (1, (1, 2, 2)), (2, (2, 6, 4)))


def test_flop_count_matches_torch():
    config = small_config(position_table_size=(4, 6))
    with FlopCounterMode(display=False) as counter:
        MoonViT3D(config).to("meta")(*random_patches([(3, 4, 6)]))
    assert cost.group_flops(config, (3, 4, 6)) == counter.get_total_flops()


def test_identity_follows_the_weights(tiny):
    model = copy.deepcopy(tiny.model)
    assert model.identity == tiny.model.identity
    assert model.double().identity == tiny.model.identity
    model.projector.proj.fc2.weight.data.add_(1e-4)
    retrained = model.identity
    assert retrained.fingerprint != tiny.model.identity.fingerprint
    assert retrained.source is None
    with torch.no_grad():
        model.tower.blocks[1].wo.weight[3, 5] += 1e-3
    assert model.identity != retrained
