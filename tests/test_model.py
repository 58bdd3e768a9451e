"""MoonViT3D as a module: its arguments, its gradients, and compiling it."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

from helpers import KERNEL_DEVICE, needs_triton, random_patches, relative_error, small_config
from moonvit3d import MoonViT3D, MoonViT3DConfig
from moonvit3d.export import extract_encoder
from moonvit3d.model.backends.triton import VarlenBackend
from moonvit3d.model.layout import packed_layout
from moonvit3d.preprocess import cost
from moonvit3d_kernels import reference

GRIDS = [(4, 4, 6), (1, 2, 2), (2, 6, 4), (2, 6, 4)]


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
        model(*inputs)  # must leave nothing behind that training cannot use
    expected = gradients(reference.double(), inputs)
    for name, gradient in gradients(model, inputs).items():
        assert relative_error(gradient, expected[name]) < 1e-5, name


@pytest.mark.parametrize("name", ["positions.space", "blocks.0.mlp.fc1.weight"])
def test_results_follow_any_change_to_the_weights(name):
    model, inputs = MoonViT3D(small_config()), random_patches(GRIDS)
    with torch.no_grad():
        before = model(*inputs)
        model.tower.get_parameter(name).data.mul_(30)  # does not even bump the version counter
        fresh = MoonViT3D(small_config())
        fresh.load_state_dict(model.state_dict())
        assert torch.equal(model(*inputs), fresh(*inputs))
        assert relative_error(model(*inputs), before) > 1e-2


def test_a_batch_reads_nothing_back_from_the_device():
    """The meta device has no values, so anything that would wait for a GPU fails on it."""
    model = MoonViT3D(small_config()).to("meta")
    assert model(*random_patches(GRIDS)).shape == (19, 24)


def opaque_varlen_attn(q, k, v, offsets, _key_offsets, longest, _longest_keys):
    """As torch's, an op that is handed the longest length."""
    return reference.attention(torch.stack([q, k, v], 1), offsets.cpu()) * (q.new_zeros(longest).sum() + 1)


@pytest.mark.parametrize(
    "backend", ["torch", "cpu", *(pytest.param(name, marks=needs_triton) for name in ("triton", "varlen"))]
)
@pytest.mark.parametrize("training", [False, True])
def test_compiled_blocks_last_any_number_of_packings(backend, training, monkeypatch):
    torch.compiler.reset()
    config, device = small_config(num_attention_heads=1), "cpu" if backend == "cpu" else KERNEL_DEVICE
    model = MoonViT3D(config, backend=backend.replace("varlen", "triton")).to(device)
    if backend == "varlen":
        monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", opaque_varlen_attn)
        monkeypatch.setattr("moonvit3d.model.backends.selection.TritonBackend", VarlenBackend)
    compiled, counter = copy.deepcopy(model), CompileCounterWithBackend("aot_eager")
    for block in compiled.tower.blocks:
        block.compile(fullgraph=True, backend=counter)

    for index in range(12):
        inputs = random_patches([(1 + index % 4, 2, 2 + 2 * index), (2, 2, 2), (1, 4, 2)][: 1 + index % 3])
        with torch.set_grad_enabled(training):
            tokens = compiled(*inputs)
            if index % 5 == 0:
                assert relative_error(tokens, model(*inputs)) < 1e-5
    if training:
        name = "tower.patch_embed.weight"
        assert relative_error(gradients(compiled, inputs)[name], gradients(model, inputs)[name]) < 1e-5
    assert 1 <= counter.frame_count <= 3


def test_the_whole_model_compiles():
    torch.compiler.reset()
    model, inputs = MoonViT3D(small_config()), random_patches(GRIDS)
    with torch.no_grad():
        assert relative_error(torch.compile(model, backend="aot_eager")(*inputs), model(*inputs)) < 1e-5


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


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_identity_survives_rounding_copying_and_saving(tmp_path, dtype):
    MoonViT3D(small_config()).save_pretrained(tmp_path / "float32")
    expected = MoonViT3D.from_pretrained(tmp_path / "float32").identity
    rounded = MoonViT3D.from_pretrained(tmp_path / "float32", dtype=dtype)
    for same in (rounded, copy.deepcopy(rounded), pickle.loads(pickle.dumps(rounded)), copy.deepcopy(rounded).float()):
        assert same.identity == expected

    copy.deepcopy(rounded).save_pretrained(tmp_path / "rounded")
    extract_encoder(tmp_path / "rounded", tmp_path / "extracted")
    MoonViT3D.from_pretrained(tmp_path / "extracted", dtype="bfloat16").save_pretrained(tmp_path / "again")
    for name in ("rounded", "extracted", "again"):
        assert MoonViT3D.from_pretrained(tmp_path / name).identity.fingerprint == expected.fingerprint

    rounded.tower.final_norm.bias.data.add_(1)
    rounded.save_pretrained(tmp_path / "changed")
    assert MoonViT3D.from_pretrained(tmp_path / "changed").identity.fingerprint == rounded.identity.fingerprint
    assert rounded.identity.fingerprint != expected.fingerprint


@pytest.mark.parametrize("mode", ["bicubic", "bilinear"])
@pytest.mark.parametrize("size", [(2, 2), (6, 8), (4, 30), (14, 6)])
def test_positions_are_the_resized_table(mode, size):
    config = small_config(position_table_size=(6, 8), position_interpolation=mode)
    positions, patches = MoonViT3D(config).tower.positions, size[0] * size[1]
    layout = packed_layout(torch.tensor([[1, *size]]), patches, config, torch.device("cpu"))
    expected = F.interpolate(positions.space.permute(2, 0, 1)[None], size, mode=mode)[0].flatten(1).T
    assert relative_error(positions(torch.zeros(patches, 32), layout.coordinates, layout.grids), expected) < 1e-6


def test_the_vector_head_takes_groups_of_about_one_size_in_one_call():
    head, calls = MoonViT3D(small_config(vector_pooling="attention")).vector_head, []
    lengths = [5, 40, 8, 7, 1, 33]
    features = torch.randn(sum(lengths), 4, 32)
    expected = [F.normalize(head.attention(group.flatten(0, 1)[None])) for group in features.split(lengths)]
    head.attention.register_forward_hook(lambda *_: calls.append(1))
    assert relative_error(head(features, lengths), torch.cat(expected)) < 1e-6
    assert len(calls) == 3


def test_the_packed_forward_exports():
    model, dynamic = MoonViT3D(small_config()).eval(), {0: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(model, random_patches(GRIDS), dynamic_shapes=(dynamic, dynamic)).module()
    other = random_patches([(3, 8, 2), (1, 4, 4)])
    assert relative_error(exported(*other), model(*other)) < 1e-5
