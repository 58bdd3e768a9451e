"""Choosing a back end. The GPU is played by stand-ins, so this runs anywhere."""

import os
import platform
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from helpers import K25, KERNEL_DEVICE, needs_triton, run_python
from moonvit3d import Encoder
from moonvit3d.model import loading
from moonvit3d.model.backends import primitives, selection
from moonvit3d.model.backends.reference import Backend
from moonvit3d.model.backends.triton import SdpaBackend, TritonBackend, VarlenBackend
from moonvit3d_kernels.cpu import library

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


class Right(Backend):
    name = "stand-in"
    built = 0
    seconds = 2

    def __init__(self, device, dtype):
        type(self).built += 1


class Crashes(Right):
    def attention(self, qkv, sequences):
        raise RuntimeError("out of shared memory")


class WrongOutput(Right):
    def rope(self, qkv, rotary):
        return qkv


class NotANumber(Right):
    def pool_merge(self, *arguments):
        return super().pool_merge(*arguments) * torch.nan


class WrongGradient(Right):
    def attention(self, qkv, sequences):
        return super().attention(2 * qkv - qkv.detach(), sequences)


class IgnoresNormWeights(Right):
    def add_norm(self, x, update, weight, *rest):
        return super().add_norm(x, update, torch.ones_like(weight), *rest)


class WrongAfter256Keys(Right):
    def attention(self, qkv, sequences):
        return super().attention(qkv[torch.arange(len(qkv)) % 256], sequences)


@pytest.fixture
def choose_on_a_gpu(monkeypatch):
    run_ops = selection._run_ops
    monkeypatch.setattr(selection, "_run_ops", lambda backend, device, *rest: run_ops(backend, CPU, *rest))
    monkeypatch.setattr(selection, "attention_seconds", lambda backend, *_: backend.seconds)
    selection.fastest_on_gpu.cache_clear()

    def choose(*stand_ins):
        monkeypatch.setattr(selection, "gpu_candidates", lambda *_: stand_ins)
        return type(selection.choose_backend("auto", GPU, torch.bfloat16, 72))

    yield choose
    selection.fastest_on_gpu.cache_clear()


def test_auto_checks_once_and_leaves_the_random_state_alone(choose_on_a_gpu):
    state, Right.built = torch.get_rng_state(), 0
    with torch.inference_mode():
        assert [choose_on_a_gpu(Right) for _ in range(3)] == [Right] * 3
    assert Right.built == 1 + 3
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "stand_in",
    [Crashes, WrongOutput, NotANumber, WrongGradient, IgnoresNormWeights, WrongAfter256Keys],
)
def test_auto_falls_back_with_one_warning(choose_on_a_gpu, stand_in):
    with pytest.warns(UserWarning, match="out of shared memory" if stand_in is Crashes else "differs") as caught:
        assert [choose_on_a_gpu(stand_in) for _ in range(2)] == [Backend, Backend]
    assert len(caught) == 1


def test_auto_keeps_the_fastest_of_those_that_are_right(choose_on_a_gpu):
    slow, fast = (type("Timed", (Right,), {"seconds": seconds}) for seconds in (3, 1))
    with pytest.warns(UserWarning, match="differs"):
        assert choose_on_a_gpu(slow, type("Fastest", (WrongOutput,), {"seconds": 0}), fast, Right) is fast


@pytest.mark.parametrize("gradients", [False, True])
def test_the_timing_leaves_out_the_first_run(monkeypatch, gradients):
    monkeypatch.setattr(selection, "_TYPICAL_LENGTHS", [8, 8, 3])
    monkeypatch.setattr(selection, "time", SimpleNamespace(perf_counter=iter([0, 1, 0, 7, 0, 5, 0, 6]).__next__))
    assert selection.attention_seconds(Backend(), CPU, torch.float32, 8, gradients) == 5


def test_a_cost_for_each_new_length_counts_in_the_timing(monkeypatch):
    planned = set()

    class Plans(Backend):  # as cuDNN does, at a second a plan
        def attention(self, qkv, sequences):
            planned.add(sequences.max_seqlen)
            return super().attention(qkv, sequences)

    monkeypatch.setattr(selection, "_TYPICAL_LENGTHS", [8, 8, 3])
    monkeypatch.setattr(selection, "time", SimpleNamespace(perf_counter=planned.__len__))
    assert selection.attention_seconds(Plans(), CPU, torch.float32, 8, False) == 1


def test_the_next_candidate_comes_before_torch(choose_on_a_gpu):
    with pytest.warns(UserWarning, match="not used"):
        assert choose_on_a_gpu(Crashes, Right) is Right


@pytest.mark.filterwarnings("error")
def test_the_self_check_is_first_met_inside_a_checkpoint(choose_on_a_gpu):
    chosen, x = [], torch.ones(3, requires_grad=True)
    checkpoint(lambda x: chosen.append(choose_on_a_gpu(Right)) or x.exp(), x, use_reentrant=False).sum().backward()
    assert chosen == [Right, Right]
    assert torch.equal(x.grad, x.exp())


@pytest.mark.parametrize(
    ("capability", "dtype", "more"),
    [((9, 0), torch.bfloat16, [VarlenBackend]), ((9, 0), torch.float32, []), ((7, 5), torch.float16, [])],
)
def test_the_candidates(monkeypatch, capability, dtype, more):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert selection.gpu_candidates(GPU, dtype) == [TritonBackend, SdpaBackend, *more]


def passes_self_check(candidate, dtype, head_size, gradients):
    device = torch.device(KERNEL_DEVICE)
    error = selection.largest_error(candidate(device, dtype), device, dtype, head_size, gradients)
    return error <= selection.TOLERANCE[dtype]


@needs_triton
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "head_size", "gradients"), [(torch.float32, 72, False), (torch.float16, 64, True)], ids=str
)
def test_the_real_kernels_pass_the_self_check(dtype, head_size, gradients):
    assert passes_self_check(TritonBackend, dtype, head_size, gradients)
    assert passes_self_check(SdpaBackend, dtype, head_size, gradients)


@needs_triton
def test_varlen_attn_gets_the_right_arguments(monkeypatch):
    def stand_in(q, k, v, q_offsets, k_offsets, longest_q, longest_k):
        lengths = q_offsets.diff().tolist()
        assert (q_offsets.dtype, k_offsets.tolist()) == (torch.int32, q_offsets.tolist())
        assert longest_q == longest_k == max(lengths)
        parts = zip(*(x.transpose(0, 1).split(lengths, dim=1) for x in (q, k, v)), strict=True)
        return torch.cat([F.scaled_dot_product_attention(*part) for part in parts], dim=1).transpose(0, 1)

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", stand_in)
    assert passes_self_check(VarlenBackend, torch.float32, 128, False)


@pytest.mark.parametrize(("supported", "expected"), [(True, torch.bfloat16), (False, torch.float32)])
def test_default_dtype(monkeypatch, supported, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: supported)
    assert loading.resolve_dtype(None, GPU) == expected
    assert loading.resolve_dtype(None, CPU) == torch.float32


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, f"backend='cpu', kernels={library.chosen()!r}"),
        ({"dtype": "bfloat16"}, "backend='cpu'"),
        ({"dtype": "float64"}, "backend='torch', frames_apart"),
        ({"backend": "torch"}, "backend='torch', frames_apart"),
    ],
)
def test_repr_names_what_runs_on_a_cpu(options, expected):
    assert expected in repr(Encoder.from_pretrained(K25, device="cpu", **options))


def test_repr_says_when_the_kernels_are_not_compiled(tiny, monkeypatch):
    monkeypatch.setattr(library, "available", tuple)
    assert "not compiled" in repr(tiny)


def test_cpu_by_name_runs_or_fails():
    with pytest.raises(ValueError, match=r"cpu back end .* not torch\.float64"):
        Encoder.from_pretrained(K25, backend="cpu", dtype="float64")


@pytest.mark.parametrize("broken", [lambda x, *_: torch.ops.mkldnn.gone(x), lambda x, weight, bias: x @ weight.T])
def test_a_private_op_that_is_gone_or_has_changed_is_not_used(monkeypatch, broken):
    monkeypatch.setenv(library.SWITCH, "none")
    monkeypatch.setattr(primitives, "_onednn_linear", broken)
    monkeypatch.setattr(primitives, "_prefers_onednn", primitives._prefers_onednn.__wrapped__)
    arguments = [torch.randn(shape).bfloat16() for shape in ((3, 8), (4, 8), (4,))]
    assert torch.equal(primitives.linear(*arguments), F.linear(*arguments))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN is used on x86-64")
@pytest.mark.parametrize(("torch_seconds", "expected"), [(0.9, False), (1.1, False), (2.1, True)])
def test_onednn_replaces_torchs_float32_product_only_where_it_is_clearly_faster(monkeypatch, torch_seconds, expected):
    clock = SimpleNamespace(timeit=lambda product, number: torch_seconds if product.func is F.linear else 1)
    monkeypatch.setattr(primitives, "timeit", clock)
    assert primitives._prefers_onednn.__wrapped__(torch.float32) is expected


@pytest.mark.parametrize("instruction_set", ["none", *library.available()])
def test_linear_takes_whatever_torchs_does(monkeypatch, instruction_set):
    monkeypatch.setattr(primitives, "_prefers_onednn", lambda dtype: platform.machine() == "x86_64")
    monkeypatch.setenv(library.SWITCH, instruction_set)
    x, weight, bias = torch.randn(2, 5, 8), torch.randn(8, 8), torch.randn(16)
    usual = [(x, weight, bias[:8]), (x.transpose(0, 1), weight), (x[0, 0], weight), (x[:0], weight)]
    for arguments in [*usual, (x, weight.T), (x, weight, bias[::2]), (x, weight, bias[:1]), (x, weight[0])]:
        torch.testing.assert_close(primitives.linear(*arguments), F.linear(*arguments))
    with pytest.raises(RuntimeError, match="shapes"):
        primitives.linear(x, weight[:, :7])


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
