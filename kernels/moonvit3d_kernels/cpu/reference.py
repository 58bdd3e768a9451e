"""What each CPU kernel computes, in plain PyTorch. Where the kernels are not compiled, these run in their place."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from moonvit3d_kernels import reference

ROTATION = 64  # channels that are mixed before quantizing; as in rows.cpp
ZERO_LEVEL = 128
PANEL, SPAN = 16, 16  # output and input channels in one block of an `Int8Weight`; as in products.cpp


class Rows(NamedTuple):
    """A matrix on its way into or out of a product.

    Float values stand for `values * scales + bias`, which finishes an int8 product. uint8 values are quantized:
    `(values - ZERO_LEVEL) * scales` is the matrix after `rotate`.
    """

    values: Tensor  # (rows, width)
    scales: Tensor | None = None  # float32 (rows, 1)
    bias: Tensor | None = None  # float32 (width,)


class Int8Weight(NamedTuple):
    """A weight matrix for our products. A weight is its level, times its multiplier, times its channel's scale.

    With AVX2, the eight levels that share a multiplier also share a 16-bit sum. So the positive ones among them add
    up to 128 at most, and the negative ones to -128. With VNNI, the levels are unconstrained and the multipliers are 1.
    """

    levels: Tensor  # int8 (panels, spans, 4 steps, PANEL, 2 halves, 2)
    multipliers: Tensor  # int16 (panels, spans, 1, PANEL, 2 halves, 1)
    scales: Tensor  # float32 (panels, PANEL)
    starts: Tensor  # int32 (panels, PANEL): each sum starts at this, which cancels the rows' ZERO_LEVEL
    channels: int  # without the padding of the last panel

    def dequantized(self) -> Tensor:
        """float32 (channels, depth)."""
        whole = rearrange(self.levels * self.multipliers, "panel span step c half i -> (panel c) (span step half i)")
        return (whole * self.scales.view(-1, 1))[: self.channels]


def rotate(x: Tensor) -> Tensor:
    """Pads the rows with zeros, and multiplies each ROTATION channels by an orthogonal Hadamard matrix."""
    hadamard = x.new_ones(1, 1)
    while len(hadamard) < ROTATION:
        hadamard = torch.kron(hadamard, x.new_tensor([[1, 1], [1, -1]]))
    blocks: Tensor = F.pad(x, (0, -x.shape[1] % ROTATION)).unflatten(1, (-1, ROTATION))
    return blocks.matmul(hadamard / math.sqrt(ROTATION)).flatten(1)


def load(rows: Rows) -> Tensor:
    x = rows.values.to(torch.promote_types(rows.values.dtype, torch.float32))
    x = x if rows.scales is None else x * rows.scales
    return x if rows.bias is None else x + rows.bias


def convert(rows: Rows, dtype: torch.dtype) -> Rows:
    """To a float dtype, or for uint8 rotated and quantized with one scale per row."""
    if dtype != torch.uint8:
        return Rows(load(rows).to(dtype))
    rotated = rotate(load(rows))
    scales = rotated.abs().amax(1, keepdim=True).clamp_min(1e-30) / 127
    return Rows((rotated / scales + ZERO_LEVEL).round().to(dtype), scales)


def add(x: Tensor, update: Rows, out: Tensor) -> None:
    """Writes `x + update` into `out`."""
    torch.add(x, load(update), out=out)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, rms: bool, dtype: torch.dtype) -> Rows:
    """LayerNorm or RMSNorm, converted to `dtype`."""
    weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    return convert(Rows(reference.norm(x, weight, bias, eps, rms)), dtype)


def add_norm(
    x: Tensor, update: Rows, out: Tensor, weight: Tensor, bias: Tensor | None, eps: float, rms: bool, dtype: torch.dtype
) -> Rows:
    """Writes `x + update` into `out`, and gives its norm."""
    add(x, update, out)
    return norm(out, weight, bias, eps, rms, dtype)


def gelu(rows: Rows, dtype: torch.dtype) -> Rows:
    """The tanh approximation, converted to `dtype`. The kernel may overwrite `rows`."""
    return convert(Rows(F.gelu(load(rows), approximate="tanh")), dtype)


def rope(qkv: Rows, rotary: Tensor | None, out: Tensor) -> None:
    """Writes qkv into `out`, (rows, 3, heads, d), with q and k rotated if there is a `rotary`."""
    values = load(qkv).view(out.shape)
    out.copy_(values if rotary is None else reference.rope(values, rotary))


def attention(qkv: Tensor, cu_seqlens: Tensor, quantized: bool = False) -> Tensor:
    """As `moonvit3d_kernels.reference.attention`. `quantized` lets a kernel run both products on integers."""
    return reference.attention(qkv, cu_seqlens)


def product(
    rows: Rows, weight: Tensor | Int8Weight, bias: Tensor | None = None, with_gelu: bool = False,
    out: Tensor | None = None,
) -> Rows:  # fmt: skip
    """A linear layer, and then GELU if asked. Float rows take a weight of their dtype, and quantized rows an int8 one.

    The result is float32, or is written into `out`.
    """
    x = rows.values
    if isinstance(weight, Int8Weight):
        assert rows.scales is not None
        x, weight = (x.float() - ZERO_LEVEL) * rows.scales, weight.dequantized()
    output = F.linear(x, weight.to(x.dtype), bias)
    output = F.gelu(output, approximate="tanh") if with_gelu else output
    return Rows(output if out is None else out.copy_(output))
