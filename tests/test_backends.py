"""Every back end gives the reference's result, whatever was done to the modules."""

import copy
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from helpers import KERNEL_DEVICE, needs_triton, random_patches, relative_error, small_config
from moonvit3d import MoonViT3D
from moonvit3d.model.backends.cpu import CpuBackend
from moonvit3d_kernels.cpu import library

GRIDS = [(2, 4, 6), (1, 2, 2), (2, 2, 4)]
TUNED = ["cpu", pytest.param("triton", marks=[needs_triton, pytest.mark.gpu])]
IN_A_BLOCK = ["", ".norm0", ".wqkv", ".wo", ".norm1", ".mlp", ".mlp.fc1", ".mlp.act", ".mlp.fc2"]


def random_model(**changes):
    model = MoonViT3D(small_config(**changes), backend="torch").requires_grad_(False).eval()
    for parameter in model.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))  # norms start as the identity
    return model


def with_backend(model, backend):
    model = copy.deepcopy(model).to(KERNEL_DEVICE if backend == "triton" else "cpu")
    model.tower.backend = backend
    return model


@pytest.mark.parametrize("instruction_set", ["none", *library.available()])
@pytest.mark.parametrize(
    "changes", [{}, {"bias": False, "norm": "rmsnorm", "qkv_size": 56}, {"rope_theta": None}], ids=str
)
def test_the_fused_cpu_block_equals_the_reference(monkeypatch, instruction_set, changes):
    monkeypatch.setenv(library.SWITCH, instruction_set)
    model, inputs = random_model(**changes), random_patches([(4, 18, 18), *GRIDS])  # several chunks of rows
    tuned, before, fused, fused_block = with_backend(model, "cpu"), inputs[0].clone(), [], CpuBackend._fused_block
    monkeypatch.setattr(CpuBackend, "_fused_block", lambda *arguments: fused.append(1) or fused_block(*arguments))
    with torch.no_grad():
        actual, expected = ([m(*inputs), *m.forward_features(*inputs, layers=[0, -1])] for m in (tuned, model.double()))
        rounded = tuned.bfloat16()(*inputs)
    assert len(fused) == 6
    assert max(map(relative_error, actual, expected)) < 1e-6
    assert rounded.dtype == torch.bfloat16
    assert relative_error(rounded, expected[0]) < 2e-2
    assert torch.equal(inputs[0], before)


@pytest.mark.parametrize("backend", TUNED)
@pytest.mark.parametrize("name", ["patch_embed", *(f"blocks.1{name}" for name in IN_A_BLOCK), "final_norm"])
def test_a_hook_sees_what_it_does_in_the_reference(backend, name):
    model, inputs, seen = random_model(), random_patches(GRIDS[1:]), ([], [])
    for each, kept in zip((with_backend(model, backend), model), seen, strict=True):
        module = each.tower.get_submodule(name)
        module.register_forward_hook(lambda _, given, output, kept=kept: kept.extend([given[0], output]))
        with torch.inference_mode():
            kept.append(each(*inputs))
    assert len(seen[0]) == 3
    assert max(relative_error(*pair) for pair in zip(*seen, strict=True)) < 1e-5


class Adapter(nn.Linear):
    def forward(self, x):
        return super().forward(x) + x.sin()


CHANGES = {
    "activation": lambda block: setattr(block.mlp, "act", nn.ReLU()),
    "exact GELU": lambda block: setattr(block.mlp, "act", nn.GELU()),
    "norm in the MLP": lambda block: setattr(
        block.mlp, "act", nn.Sequential(block.mlp.act, nn.LayerNorm(48, elementwise_affine=False))
    ),
    "norm without weights": lambda block: setattr(block, "norm1", nn.LayerNorm(32, elementwise_affine=False)),
    "other norm": lambda block: setattr(block, "norm1", nn.RMSNorm(32, eps=0.5, device=block.wo.weight.device)),
    "adapter": lambda block: setattr(block.wo, "__class__", Adapter),
    "parametrization": lambda block: nn.utils.parametrize.register_parametrization(block.wqkv, "weight", nn.Tanh()),
    "dropout": lambda block: setattr(block.mlp, "fc2", nn.Sequential(block.mlp.fc2, nn.Dropout(1).train())),
    "patched forward": lambda block: setattr(block.norm1, "forward", torch.tanh),
    "hook that edits": lambda block: block.norm1.register_forward_hook(lambda _, given, output: 2 * output),
    "pre-hook": lambda block: block.mlp.fc2.register_forward_pre_hook(lambda _, given: -given[0]),
}


@pytest.mark.parametrize("backend", TUNED)
@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_changed_submodule_takes_effect(backend, change):
    model, inputs = random_model(), random_patches(GRIDS[1:])
    tuned, before = with_backend(model, backend), model(*inputs)
    for each in (tuned, model):
        CHANGES[change](each.tower.blocks[1])
    assert relative_error(tuned(*inputs), model(*inputs)) < 1e-5 < relative_error(before, model(*inputs))


@pytest.mark.parametrize(
    "edit", [lambda weight: weight.data.mul_(2), lambda weight: weight.set_(weight.T.contiguous().flip(0).T)]
)
@torch.no_grad()
def test_weights_that_are_edited_after_a_run_take_effect(edit):
    model, inputs = random_model(), random_patches(GRIDS)
    tuned = with_backend(model, "cpu")
    before = tuned(*inputs)
    for each in (tuned, model):
        edit(each.tower.blocks[0].mlp.fc1.weight)
    assert relative_error(tuned(*inputs), model(*inputs)) < 1e-5 < relative_error(before, model(*inputs))


@torch.no_grad()
def test_a_global_hook_sees_every_module():
    model, seen = with_backend(random_model(), "cpu"), set()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.add(module)):
        model(*random_patches(GRIDS))
    assert seen >= set(model.tower.blocks[0].modules())


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@torch.no_grad()
def test_autocast_and_vmap_leave_the_fused_path():
    model, (pixels, grid_thw) = random_model(), random_patches(GRIDS)
    tuned = with_backend(model, "cpu")
    with torch.autocast("cpu"):
        assert torch.equal(tuned(pixels, grid_thw), model(pixels, grid_thw))
    batched = (torch.func.vmap(lambda x, m=m: m(x, grid_thw))(torch.stack([pixels, -pixels])) for m in (tuned, model))
    assert relative_error(*batched) < 1e-5


def test_threads_and_a_forked_child_get_the_same_result():
    model, inputs = with_backend(random_model(), "cpu"), random_patches([(4, 12, 12), *GRIDS])
    run = torch.no_grad()(lambda *_: model(*inputs))
    expected = run()
    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(tokens, expected) for tokens in pool.map(run, range(9)))

    child = multiprocessing.get_context("fork").Process(target=lambda: torch.testing.assert_close(run(), expected))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    assert torch.equal(run(), expected)


def test_a_pruned_mlp_runs_at_the_size_of_its_weights():
    model, inputs = random_model(), random_patches(GRIDS)
    mlp = model.tower.blocks[0].mlp
    mlp.fc1.weight.data, mlp.fc1.bias.data = mlp.fc1.weight[:10], mlp.fc1.bias[:10]
    mlp.fc2.weight.data = mlp.fc2.weight[:, :10].contiguous()
    with torch.no_grad():
        assert relative_error(with_backend(model, "cpu")(*inputs), model(*inputs)) < 1e-5
