"""Temporal pooling and spatial merging in one kernel, forward and backward."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moonvit3d_kernels.launch import on_device_of
from moonvit3d_kernels.tiles import INTERPRETED

MAX_FRAMES = tl.constexpr(4)


@triton.jit
def _program_tile(
    offsets: tl.tensor, slots: tl.tensor, D: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's slots and columns, where each slot begins in the index, its frame count, and the mask."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first = tl.load(offsets + rows, mask=rows < slots, other=0)
    frames = tl.load(offsets + rows + 1, mask=rows < slots, other=1) - first
    return rows, columns, first, frames, (rows < slots) & (columns < D)


@triton.jit(do_not_specialize=["slots"])
def pool_merge_forward_kernel(
    x: tl.tensor, pooled: tl.tensor, index: tl.tensor, offsets: tl.tensor, slots: tl.tensor,
    D: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns, first, frames, inside = _program_tile(offsets, slots, D, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for frame in tl.static_range(MAX_FRAMES):
        patch = tl.load(index + first + frame, mask=frame < frames, other=0)
        total += tl.load(x + patch * D + columns, mask=inside & (frame < frames), other=0.0).to(tl.float32)
    tl.store(pooled + rows * D + columns, (total / frames.to(tl.float32)).to(pooled.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["slots"])
def pool_merge_backward_kernel(
    d_x: tl.tensor, d_pooled: tl.tensor, index: tl.tensor, offsets: tl.tensor, slots: tl.tensor,
    D: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns, first, frames, inside = _program_tile(offsets, slots, D, ROWS, COLUMNS)
    share = tl.load(d_pooled + rows * D + columns, mask=inside, other=0.0).to(tl.float32) / frames.to(tl.float32)
    for frame in tl.static_range(MAX_FRAMES):
        patch = tl.load(index + first + frame, mask=frame < frames, other=0)
        tl.store(d_x + patch * D + columns, share.to(d_x.dtype.element_ty), mask=inside & (frame < frames))


def _launch(kernel: Any, x: Tensor, pooled: Tensor, index: Tensor, offsets: Tensor) -> None:
    slots, width = pooled.shape
    rows, columns = 128 if INTERPRETED else 16, 128  # the interpreter's cost is per program
    with on_device_of(x):
        kernel[triton.cdiv(slots, rows), triton.cdiv(width, columns)](
            x, pooled, index.contiguous(), offsets.contiguous(), slots, D=width, ROWS=rows, COLUMNS=columns
        )


def _empty_pooled(x: Tensor, index: Tensor, offsets: Tensor) -> Tensor:
    return x.new_empty(offsets.shape[0] - 1, x.shape[1])


def _empty_gradient(d_pooled: Tensor, index: Tensor, offsets: Tensor) -> Tensor:
    return d_pooled.new_empty(index.shape[0], d_pooled.shape[1])


@torch.library.custom_op("moonvit3d::pool_merge", mutates_args=())
def pool_merge_op(x: Tensor, index: Tensor, offsets: Tensor) -> Tensor:
    pooled = _empty_pooled(x, index, offsets)
    _launch(pool_merge_forward_kernel, x.contiguous(), pooled, index, offsets)
    return pooled


@torch.library.custom_op("moonvit3d::pool_merge_backward", mutates_args=())
def pool_merge_backward_op(d_pooled: Tensor, index: Tensor, offsets: Tensor) -> Tensor:
    d_x = _empty_gradient(d_pooled, index, offsets)
    _launch(pool_merge_backward_kernel, d_x, d_pooled.contiguous(), index, offsets)
    return d_x


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


def _backward(ctx: Any, d_pooled: Tensor) -> tuple[Tensor, None, None]:
    return pool_merge_backward_op(d_pooled, *ctx.saved_tensors), None, None


pool_merge_op.register_fake(_empty_pooled)
pool_merge_backward_op.register_fake(_empty_gradient)
pool_merge_op.register_autograd(_backward, setup_context=_save)


def pool_merge(x: Tensor, index: Tensor, offsets: Tensor) -> Tensor:
    """As the reference, where `index` is an int64 permutation of the rows and a slot has at most 4."""
    pooled: Tensor = pool_merge_op(x, index, offsets)
    return pooled
