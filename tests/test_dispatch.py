"""Choosing a back end. The GPU is played by stand-ins, so this runs anywhere."""

import os

import pytest
import torch
import torch.nn.functional as F

from helpers import K25, KERNEL_DEVICE, needs_triton, run_python
from moonvit3d import Encoder
from moonvit3d.model import placement
from moonvit3d.model.backends import onednn as onednn_ops
from moonvit3d.model.backends import selection as dispatch
from moonvit3d.model.backends.cpu import CpuOps
from moonvit3d.model.backends.reference import Ops, TritonOps, VarlenOps

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


class Right(Ops):
    name = "stand-in"
    built = 0

    def __init__(self, device, dtype):
        type(self).built += 1


class Crashes(Right):
    def attention(self, qkv, groups):
        raise RuntimeError("out of shared memory")


class WrongOutput(Right):
    def rope(self, qkv, rotary):
        return qkv


class NotANumber(Right):
    def pool_merge(self, x, groups, merge):
        return super().pool_merge(x, groups, merge) * torch.nan


class WrongGradient(Right):
    def attention(self, qkv, groups):
        return super().attention(2 * qkv - qkv.detach(), groups)


@pytest.fixture
def choose_on_a_gpu(monkeypatch):
    exercise = dispatch._run_ops
    monkeypatch.setattr(dispatch, "_run_ops", lambda ops, device, *rest: exercise(ops, CPU, *rest))
    dispatch.passes_self_check.cache_clear()

    def choose(stand_in):
        monkeypatch.setattr(dispatch, "preferred_gpu_ops", lambda *_: stand_in)
        return dispatch.choose_ops("auto", GPU, torch.bfloat16, 72)

    yield choose
    dispatch.passes_self_check.cache_clear()


def test_auto_checks_once_and_leaves_the_random_state_alone(choose_on_a_gpu):
    state, Right.built = torch.get_rng_state(), 0
    with torch.inference_mode():
        assert [type(choose_on_a_gpu(Right)) for _ in range(3)] == [Right] * 3
    assert Right.built == 1 + 3
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("stand_in", "message"),
    [(Crashes, "out of shared memory"), (WrongOutput, "differs"), (NotANumber, "differs"), (WrongGradient, "differs")],
)
def test_auto_falls_back_with_one_warning(choose_on_a_gpu, stand_in, message):
    with pytest.warns(UserWarning, match=message) as caught:
        assert [type(choose_on_a_gpu(stand_in)) for _ in range(2)] == [Ops, Ops]
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("capability", "dtype", "head_size", "expected"),
    [
        ((9, 0), torch.bfloat16, 128, VarlenOps),
        ((9, 0), torch.bfloat16, 72, TritonOps),
        ((9, 0), torch.float32, 128, TritonOps),
        ((8, 0), torch.bfloat16, 128, TritonOps),
    ],
)
def test_the_rule(monkeypatch, capability, dtype, head_size, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert dispatch.preferred_gpu_ops(GPU, dtype, head_size) is expected


@needs_triton
@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_real_kernels_pass_the_self_check(dtype, gradients):
    assert dispatch.passes_self_check(TritonOps, torch.device(KERNEL_DEVICE), dtype, 72, gradients)


@needs_triton
def test_varlen_attn_gets_the_right_arguments(monkeypatch):
    def stand_in(q, k, v, q_offsets, k_offsets, longest_q, longest_k):
        lengths = q_offsets.diff().tolist()
        assert (q_offsets.dtype, k_offsets.tolist()) == (torch.int32, q_offsets.tolist())
        assert longest_q == longest_k == max(lengths)
        parts = zip(*(x.transpose(0, 1).split(lengths, dim=1) for x in (q, k, v)), strict=True)
        return torch.cat([F.scaled_dot_product_attention(*part) for part in parts], dim=1).transpose(0, 1)

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", stand_in)
    assert dispatch.passes_self_check.__wrapped__(VarlenOps, torch.device(KERNEL_DEVICE), torch.float32, 128, True)


@pytest.mark.parametrize(("supported", "expected"), [(True, torch.bfloat16), (False, torch.float32)])
def test_default_dtype(monkeypatch, supported, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: supported)
    assert placement.resolve_dtype(None, GPU) == expected
    assert placement.resolve_dtype(None, CPU) == torch.float32


@pytest.mark.parametrize(
    ("amd_with_avx512", "enabled", "expected"),
    [(True, True, onednn_ops.OneDnnOps), (True, False, CpuOps), (False, True, CpuOps)],
)
def test_the_rule_on_a_cpu(monkeypatch, amd_with_avx512, enabled, expected):
    monkeypatch.setattr(onednn_ops, "_is_amd_with_avx512", lambda: amd_with_avx512)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", enabled)
    assert type(dispatch.choose_ops("auto", CPU, torch.float32, 72)) is Ops  # oneDNN's product has no gradient
    with torch.no_grad():
        assert type(dispatch.choose_ops("auto", CPU, torch.float32, 72)) is expected


def test_auto_is_torch_on_a_cpu(tiny):
    assert "backend='torch'" in repr(tiny)


@pytest.mark.skipif(KERNEL_DEVICE != "cpu", reason="the interpreter is not in use")
@needs_triton
def test_the_interpreter_refuses_bfloat16():
    with pytest.raises(ValueError, match="bfloat16"):
        Encoder.from_pretrained(K25, backend="triton", dtype="bfloat16")


@needs_triton
def test_triton_by_name_fails_on_a_plain_cpu():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    code = f"import moonvit3d; moonvit3d.Encoder.from_pretrained({str(K25)!r}, backend='triton', device='cpu')"
    assert "ValueError: The Triton kernels need a GPU" in run_python("-c", code, env=environment, check=False).stderr
