"""Each C++ kernel against its reference in float64. `test_cpu_kernels.py` runs these, also under AddressSanitizer."""

import sys
from itertools import accumulate, product
from pathlib import Path

import torch

from moonvit3d_kernels.cpu import ops, reference
from moonvit3d_kernels.cpu.reference import Rows

TOLERANCE = {torch.float32: 2e-6, torch.bfloat16: 5e-3, torch.uint8: 2e-2}
FLOATS = (torch.float32, torch.bfloat16)
SHAPES = [(1, 1152), (7, 1), (3, 63), (5, 65), (33, 200)]
PRODUCT_SHAPES = [(1, 9, 1), (2, 16, 64), (5, 7, 3), (9, 33, 588), (100, 70, 130), (4, 24, 4304), (4099, 17, 8)]


def randn(*shape, dtype=torch.float32, scale=1, shift=0):
    """Through `new_empty`, which the tests surround with NaN."""
    return torch.empty(0, dtype=dtype).new_empty(shape).copy_(scale * torch.randn(shape) + shift)


def exact(value):
    if isinstance(value, Rows):
        return Rows(*map(exact, value))
    return value.double() if isinstance(value, torch.Tensor) else value


def assert_close(actual, expected, tolerance=None):
    if isinstance(actual, Rows):
        tolerance, quantized = TOLERANCE[actual.values.dtype], actual.values.dtype == torch.uint8
        expected = reference.rotate(expected.values) if quantized else expected.values
        actual = (actual.values.double() - reference.ZERO_LEVEL) * actual.scales if quantized else actual.values
    assert actual.shape == expected.shape
    error = (actual.double() - expected).norm() / expected.norm()
    assert error < (tolerance or TOLERANCE[actual.dtype]), error


def product_results(rows, width):
    """What a float product and an int8 product hand over."""
    for dtype in FLOATS:
        yield Rows(randn(rows, width, dtype=dtype, scale=3))
        yield Rows(randn(rows, width, dtype=dtype), randn(rows, 1), randn(width))


def offsets(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def attention(kernels):
    cases = [([1], 64), ([15, 16, 17], 72), ([63, 64, 65, 2], 128), ([95, 96, 97, 301], 72)]
    cases += [([33, 7], head_size) for head_size in (1, 3, 8, 36, 64, 127)]
    for (lengths, head_size), dtype in product(cases, FLOATS):
        qkv = randn(sum(lengths), 3, 2, head_size, dtype=dtype)
        expected = reference.attention(qkv.double(), offsets(lengths))
        assert_close(kernels.attention(qkv, offsets(lengths)), expected)


def quantized_attention(kernels, tolerance=2e-2):
    """8-bit rounding of normal values is 0.7% in each of four operands. Keys with a large mean cost nothing."""
    cases = [([1], 64), ([15, 16, 17], 72), ([63, 64, 65, 2], 128), ([95, 96, 97, 301], 72), ([33, 7], 3), ([9], 127)]
    for (lengths, head_size), dtype in product(cases, FLOATS):
        qkv = randn(sum(lengths), 3, 2, head_size, dtype=dtype)
        qkv[:, 1] += 20
        expected = reference.attention(qkv.double(), offsets(lengths))
        actual = kernels.attention(qkv, offsets(lengths), quantized=True)
        assert_close(actual, expected, max(tolerance, TOLERANCE[dtype]))

    qkv = randn(192, 3, 1, 128, scale=0, shift=1)  # the largest sums that there can be
    qkv[::2, 1] = -1
    assert_close(kernels.attention(qkv, offsets([192]), quantized=True), torch.ones(192, 1, 128).double(), 1e-4)


def attention_with_large_logits(kernels):
    """Logits near +-300 overflow or vanish in a plain exp. float32 holds them to 3e-5, which bounds the error."""
    for sign, dtype in product((1, -1), FLOATS):
        qkv = randn(200, 3, 2, 72, dtype=dtype)
        qkv[:, 0] += 6
        qkv[:, 1] += 6 * sign
        expected = reference.attention(qkv.double(), offsets([200]))
        assert_close(kernels.attention(qkv, offsets([200])), expected, max(3e-4, TOLERANCE[dtype]))


def attention_keeps_nan_in_its_sequence(kernels):
    for dtype in FLOATS:
        qkv = randn(100, 3, 2, 72, dtype=dtype)
        qkv[29, 1] = qkv[95, 2] = torch.nan
        output = kernels.attention(qkv, offsets([30, 65, 5]))
        assert output[30:95].isfinite().all()
        assert output[:30].isnan().all() and output[95:].isnan().all()


def convert_and_gelu(kernels):
    for shape, name, dtype in product(SHAPES, ("convert", "gelu"), TOLERANCE):
        for rows in product_results(*shape):
            expected = getattr(reference, name)(exact(rows), torch.float64)
            assert_close(getattr(kernels, name)(rows, dtype), expected)
    extremes = Rows(torch.tensor([[-1e20, -1e4, -30, 0, 30, 1e4, 1e20]]))
    torch.testing.assert_close(*(each.gelu(extremes, torch.float32).values for each in (reference, kernels)))
    assert kernels.convert(Rows(torch.tensor([[1, torch.nan]])), torch.uint8).scales.isnan().all()


def add_and_norm(kernels):
    for (count, width), rms, dtype in product(SHAPES, (False, True), TOLERANCE):
        x, total, expected_total = (
            randn(count, width, scale=30, shift=10),
            randn(count, width),
            torch.empty(count, width).double(),
        )
        options = randn(width), None if rms else randn(width), 0.5, rms
        assert_close(kernels.norm(x, *options, dtype), reference.norm(x.double(), *options, torch.float64))
        for update in product_results(count, width):
            expected = reference.add_norm(x.double(), exact(update), expected_total, *options, torch.float64)
            assert_close(kernels.add_norm(x, update, total, *options, dtype), expected)
            assert_close(total, expected_total)
            kernels.add(x, update, total.zero_())
            assert_close(total, expected_total)


def rope(kernels):
    for (count, head_size), dtype, rotates in product([(1, 64), (7, 72), (33, 4), (5, 128)], FLOATS, (True, False)):
        angles = 7 * torch.rand(count, head_size // 2)
        rotary = (
            randn(count, head_size // 2, 2).copy_(torch.stack([angles.cos(), angles.sin()], -1)) if rotates else None
        )
        for qkv in product_results(count, 9 * head_size):
            actual, expected = randn(count, 3, 3, head_size, dtype=dtype), torch.empty(count, 3, 3, head_size).double()
            kernels.rope(qkv, rotary, actual)
            reference.rope(exact(qkv), rotary, expected)
            assert_close(actual, expected)


def results(count, channels):
    return None, randn(count, channels, dtype=torch.bfloat16)


def float_product(kernels):
    for (count, channels, depth), dtype, has_bias, with_gelu in product(PRODUCT_SHAPES, FLOATS, *[(True, False)] * 2):
        x, weight = randn(count, depth, dtype=dtype), randn(channels, depth, dtype=dtype)
        arguments = Rows(x), weight, randn(channels, dtype=dtype) if has_bias else None, with_gelu
        for out in results(count, channels) if dtype == torch.float32 or kernels.multiplies(x) else ():
            assert_close(kernels.product(*arguments, out), reference.product(*map(exact, arguments)))


def int8_product(kernels):
    for (count, channels, depth), has_bias, with_gelu in product(PRODUCT_SHAPES, (True, False), (True, False)):
        rows = kernels.convert(Rows(randn(count, depth)), torch.uint8)
        weight = randn(channels, rows.values.shape[1])
        quantized, bias = kernels.quantize_weight(weight), randn(channels) if has_bias else None
        assert_close(quantized.dequantized(), weight.double(), 1.3e-2)  # plain 8-bit rounding gives 0.8e-2
        expected = reference.product(rows._replace(scales=rows.scales.double()), quantized, exact(bias), with_gelu)
        for out in results(count, channels):
            assert_close(kernels.product(rows, quantized, bias, with_gelu, out), expected)


def int8_sums_cannot_overflow(kernels):
    """Each channel meets the rows that drive its sums furthest up and down, at a depth that strains 32 bits too."""
    weight = randn(19, 16384)
    weight[:4] = torch.tensor([1, -1, 0, 1e-38])[:, None]
    weight[4:8].abs_()
    weight[8:12] **= 7
    weight[12] = torch.eye(16)[0].repeat(1024)
    quantized = kernels.quantize_weight(weight)
    levels = (255 * torch.cat([weight > 0, weight < 0])).byte()
    actual = kernels.product(Rows(levels, torch.ones(38, 1)), quantized).values
    expected = (levels.double() - reference.ZERO_LEVEL) @ quantized.dequantized().double().T
    assert ((actual - expected).abs() <= 1e-6 * expected.abs().amax(0)).all()
    if quantized.multipliers.max() > 1:
        assert_close(quantized.dequantized(), weight.double(), 5e-2)
    else:  # plain 8-bit rounding
        steps = weight.abs().amax(1, keepdim=True).clamp_min(1e-30) / 127
        assert ((quantized.dequantized() - weight).abs() <= 0.501 * steps).all()

    weight[1, 5], weight[2, 9] = torch.nan, torch.inf
    spoiled = kernels.product(Rows(levels, torch.ones(38, 1)), kernels.quantize_weight(weight)).values
    assert spoiled[:, 1:3].isnan().all() and torch.equal(spoiled[:, 3:], actual[:, 3:])


PRODUCT_CHECKS = [float_product, int8_product, int8_sums_cannot_overflow]
CHECKS = [
    attention, attention_with_large_logits, attention_keeps_nan_in_its_sequence,
    quantized_attention, convert_and_gelu, add_and_norm, rope,
]  # fmt: skip

if __name__ == "__main__":
    torch.manual_seed(0)
    for library in map(Path, sys.argv[1:]):
        for check in CHECKS + PRODUCT_CHECKS * library.name.startswith(tuple(ops.PRODUCT_DTYPES)):
            check(ops.Kernels(library))
