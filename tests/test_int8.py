"""int8 inference. On x86-64 these tests never skip: if int8 breaks, they fail."""

import copy
import pickle
import platform
from itertools import permutations

import pytest
import torch
import torch.nn.functional as F

from helpers import K25, SAMPLE, SIGLIP, relative_error
from moonvit3d import Encoder, Sampling
from moonvit3d.model.backends import int8
from moonvit3d_kernels.cpu import library, ops
from moonvit3d_kernels.cpu.reference import rotate

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="int8 is for x86-64")
# Those that multiply exactly on this CPU.
OWN_SCHEMES = [name for name in library.available() if name in ops.PRODUCT_DTYPES]
SCHEMES = ["pairs", *OWN_SCHEMES, *["full"] * int8._onednn_is_exact((127, 127))]


@on_x86
def test_vectors_and_tokens_stay_close_on_real_weights(siglip, tmp_path):
    quantized, sampling = Encoder.from_pretrained(SIGLIP, quantize="int8"), Sampling(fps=0.5, frames_per_group=1)
    actual, expected = quantized.encode(SAMPLE, sampling), siglip.encode(SAMPLE, sampling)
    cosines = (actual.vectors * expected.vectors).sum(1)
    assert ((cosines > 0.99) & (cosines < 0.99999)).all()
    assert F.cosine_similarity(actual.tokens, expected.tokens).mean() > 0.99
    assert quantized.model.identity.fingerprint == siglip.model.identity.fingerprint
    assert "quantize='int8'" in repr(quantized)
    with pytest.raises(ValueError, match="cannot be saved"):
        quantized.save_pretrained(tmp_path)


@on_x86
@pytest.mark.parametrize("backend", ["torch", "cpu"])
@pytest.mark.parametrize("instruction_set", ["none", *library.available()])
def test_either_back_end_on_every_instruction_set(tiny, monkeypatch, backend, instruction_set):
    expected = tiny.encode(SAMPLE).tokens
    monkeypatch.setenv(library.SWITCH, instruction_set)
    tokens = Encoder.from_pretrained(K25, quantize="int8", backend=backend).encode(SAMPLE).tokens
    assert 1e-4 < relative_error(tokens, expected) < 3e-2


@on_x86
@pytest.mark.parametrize("apart", [False, True])
def test_with_either_kind_of_attention(tiny, apart):
    sampling = Sampling(frames_apart=apart)
    tokens = Encoder.from_pretrained(K25, quantize="int8").encode(SAMPLE, sampling).tokens
    assert F.cosine_similarity(tokens, tiny.encode(SAMPLE, sampling).tokens).mean() > 0.99


@pytest.fixture(params=SCHEMES)
def scheme(request, monkeypatch):
    monkeypatch.setattr(int8, "_scheme", lambda: request.param)


@on_x86
@pytest.mark.usefixtures("scheme")
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_the_same_model(duplicate):
    encoder = Encoder.from_pretrained(K25, quantize="int8")
    copied = Encoder(duplicate(encoder.model))
    assert copied.model.identity == encoder.model.identity
    assert torch.equal(copied.encode(SAMPLE).tokens, encoder.encode(SAMPLE).tokens)


@on_x86
@pytest.mark.parametrize(("there", "here"), [*permutations(SCHEMES, 2), ("full", "pairs")])
def test_a_pickle_opens_on_another_kind_of_cpu(monkeypatch, there, here):
    linear, x = torch.nn.Linear(100, 9).requires_grad_(False), torch.randn(30, 100)
    monkeypatch.setattr(int8, "_scheme", lambda: there)
    pickled = pickle.dumps(int8.Int8Linear(linear))
    monkeypatch.setattr(int8, "_scheme", lambda: here)
    layer = pickle.loads(pickled)
    assert layer.scheme == here
    assert relative_error(layer(x), linear(x)) < 2e-2


@on_x86
def test_neighbouring_weights_cannot_overflow_16_bits():
    levels = int8._quantize(torch.randn(500, 64), "pairs").levels().int()
    assert (levels[:, ::2] + levels[:, 1::2]).abs().max() <= 128
    assert levels.abs().max() == 127


@pytest.mark.parametrize(
    ("kernels", "largest_pair", "expected", "is_default"),
    [
        ("avx512_vnni", 254, "avx512_vnni", True),
        ("avx512_bf16", 254, "full", True),
        ("avx2", 254, "full", True),
        ("avx512", 128, "pairs", True),
        ("avx2", 128, "avx2", True),
        ("avx2", 0, "avx2", True),
        ("avx512", 0, None, False),
        ("portable", 254, "full", False),
        (None, 128, "pairs", False),
    ],
)
def test_what_each_kind_of_cpu_uses(monkeypatch, kernels, largest_pair, expected, is_default):
    monkeypatch.setattr(library, "chosen", lambda: kernels)
    monkeypatch.setattr(int8, "_onednn_is_exact", lambda pair: sum(pair) <= largest_pair)
    assert (int8._scheme(), int8.has_good_int8()) == (expected, is_default)


@on_x86
@pytest.mark.usefixtures("scheme")
@pytest.mark.parametrize("bias", [True, False])
def test_a_layer_does_not_saturate_or_divide_by_zero(bias):
    linear, x = torch.nn.Linear(200, 24, bias=bias).requires_grad_(False), torch.randn(4, 200)
    linear.weight[0], x[0], x[1] = 0, 0, 3
    linear.weight[1], x[2] = 0, 0
    linear.weight[1, ::64], x[2, 64::64] = 1, 1
    assert rotate(x[2:3])[0, 64:].unique().numel() == 1  # a run of the largest level
    torch.testing.assert_close(int8.Int8Linear(linear)(x), linear(x), atol=0.08, rtol=0)


def test_a_cpu_without_it_says_so(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "riscv64")
    monkeypatch.setenv(library.SWITCH, "portable")
    monkeypatch.setattr(int8, "_onednn_is_exact", int8._onednn_is_exact.__wrapped__)
    with pytest.raises(ValueError, match=r"this CPU \(riscv64\)"):
        Encoder.from_pretrained(K25, quantize="int8")
