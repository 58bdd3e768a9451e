"""Rotary positions on the packed qkv buffer, in a kernel before attention.

Rotating k inside the attention loop would repeat the work for every block of queries.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moonvit3d_kernels.launch import on_device_of
from moonvit3d_kernels.tiles import INTERPRETED


@triton.jit(do_not_specialize=["patches"])
def rope_kernel(
    qkv: tl.tensor, rotary: tl.tensor, patches: tl.tensor,
    SIGN: tl.constexpr, WIDTH: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """q and k are the first 2 * WIDTH channels of a row, taken flat so that no lane idles on a head of 72."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < patches) & (columns < 2 * WIDTH)
    pointers = qkv + rows * (3 * WIDTH) + columns
    even, odd = tl.split(tl.reshape(tl.load(pointers, mask=inside).to(tl.float32), (ROWS, COLUMNS // 2, 2)))
    cos, sin = tl.split(tl.reshape(tl.load(rotary + rows * D + columns % D, mask=inside), (ROWS, COLUMNS // 2, 2)))
    rotated = tl.join(even * cos - SIGN * odd * sin, SIGN * even * sin + odd * cos)
    tl.store(pointers, tl.reshape(rotated, (ROWS, COLUMNS)).to(qkv.dtype.element_ty), mask=inside)


def launch_in_place(qkv: Tensor, rotary: Tensor, inverse: bool = False) -> None:
    if not qkv.is_contiguous():
        raise ValueError("RoPE in place needs a contiguous qkv buffer.")
    patches, _, heads, head_size = qkv.shape
    rows, columns = 128 if INTERPRETED else 8, 256  # the interpreter's cost is per program
    with on_device_of(qkv):
        rope_kernel[triton.cdiv(patches, rows), triton.cdiv(2 * heads * head_size, columns)](
            qkv, rotary.contiguous(), patches,
            SIGN=-1 if inverse else 1, WIDTH=heads * head_size, D=head_size, ROWS=rows, COLUMNS=columns,
        )  # fmt: skip


@torch.library.custom_op("moonvit3d::rope_", mutates_args=("qkv",))
def rope_in_place_op(qkv: Tensor, rotary: Tensor) -> None:
    launch_in_place(qkv, rotary)


@torch.library.custom_op("moonvit3d::rope", mutates_args=())
def rope_op(qkv: Tensor, rotary: Tensor, inverse: bool) -> Tensor:
    rotated = qkv.new_empty(qkv.shape).copy_(qkv)
    launch_in_place(rotated, rotary, inverse)
    return rotated


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, bool], output: Tensor) -> None:
    _, rotary, ctx.inverse = inputs
    ctx.save_for_backward(rotary)


def _backward(ctx: Any, d_rotated: Tensor) -> tuple[Tensor, None, None]:
    return rope_op(d_rotated, *ctx.saved_tensors, not ctx.inverse), None, None  # a rotation's transpose is its inverse


rope_op.register_fake(lambda qkv, *_: qkv.new_empty(qkv.shape))
rope_op.register_autograd(_backward, setup_context=_save)


def rope(qkv: Tensor, rotary: Tensor) -> Tensor:
    """Rotate each pair of adjacent channels of q and k. `rope_in_place_op` saves the copy."""
    rotated: Tensor = rope_op(qkv, rotary, False)
    return rotated
