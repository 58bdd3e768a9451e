"""The residual add fused with LayerNorm or RMSNorm. For inference: it has no backward pass."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from moonvit3d_kernels.launch import on_device_of
from moonvit3d_kernels.tiles import INTERPRETED


@triton.jit(do_not_specialize=["patches"])
def add_norm_kernel(
    x: tl.tensor, update: tl.tensor, weight: tl.tensor, bias: tl.tensor, total: tl.tensor, normed: tl.tensor,
    patches: tl.tensor,
    EPS: tl.constexpr, RMS: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    offsets, inside = rows * D + columns, (rows < patches) & (columns < D)
    values = tl.load(x + offsets, mask=inside, other=0.0).to(tl.float32)
    values += tl.load(update + offsets, mask=inside, other=0.0).to(tl.float32)
    rounded = values.to(total.dtype.element_ty)  # the norm sees the sum as it is stored, as in the reference
    tl.store(total + offsets, rounded, mask=inside)

    values = rounded.to(tl.float32)
    if not RMS:
        values = tl.where(inside, values - tl.sum(values, 1, keep_dims=True) / D, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / D + EPS)
    values *= tl.load(weight + columns, mask=columns < D).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + columns, mask=columns < D).to(tl.float32)
    tl.store(normed + offsets, values.to(normed.dtype.element_ty), mask=inside)


def _empty_outputs(x: Tensor, update: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(x.dtype, update.dtype)  # they differ under autocast
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(x.shape, dtype=dtype)


@torch.library.custom_op("moonvit3d::add_norm", mutates_args=())
def add_norm_op(
    x: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None, eps: float, rms: bool
) -> tuple[Tensor, Tensor]:
    total, normed = _empty_outputs(x, update)
    patches, width = x.shape
    rows = 128 if INTERPRETED else 1  # the interpreter's cost is per program
    with on_device_of(x):
        add_norm_kernel[(triton.cdiv(patches, rows),)](
            x.contiguous(), update.contiguous(), weight.contiguous(), None if bias is None else bias.contiguous(),
            total, normed, patches,
            EPS=eps, RMS=rms, D=width, ROWS=rows, COLUMNS=triton.next_power_of_2(width),
        )  # fmt: skip
    return total, normed


add_norm_op.register_fake(_empty_outputs)


def add_norm(
    x: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None, eps: float, rms: bool
) -> tuple[Tensor, Tensor]:
    """`x + update`, and that sum after LayerNorm or RMSNorm. Both are (patches, D)."""
    outputs: tuple[Tensor, Tensor] = add_norm_op(x, update, weight, bias, eps, rms)
    return outputs
