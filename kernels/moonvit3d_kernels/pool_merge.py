"""Temporal pooling and spatial merging in one pass, forward and backward."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from einops import rearrange
from torch import Tensor

from moonvit3d_kernels.groups import Grid, Groups, grids_of, upload
from moonvit3d_kernels.launch import on_device_of
from moonvit3d_kernels.tiles import INTERPRETED


@triton.jit
def _program_tile(
    sources: tl.tensor, slots: tl.tensor, D: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Offsets in the pooled buffer and in the first frame, the offset between frames, the frame count, the mask."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    patch = tl.load(sources + 3 * rows, mask=rows < slots, other=0)
    per_frame = tl.load(sources + 3 * rows + 1, mask=rows < slots, other=0)
    frames = tl.load(sources + 3 * rows + 2, mask=rows < slots, other=1)
    return rows * D + columns, patch * D + columns, per_frame * D, frames, (rows < slots) & (columns < D)


@triton.jit(do_not_specialize=["slots"])
def pool_merge_forward_kernel(
    x: tl.tensor, pooled: tl.tensor, sources: tl.tensor, slots: tl.tensor,
    D: tl.constexpr, FRAMES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    in_pooled, in_x, frame_stride, frames, inside = _program_tile(sources, slots, D, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for frame in tl.static_range(FRAMES):
        total += tl.load(x + in_x + frame * frame_stride, mask=inside & (frame < frames), other=0.0).to(tl.float32)
    tl.store(pooled + in_pooled, (total / frames.to(tl.float32)).to(pooled.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["slots"])
def pool_merge_backward_kernel(
    d_x: tl.tensor, d_pooled: tl.tensor, sources: tl.tensor, slots: tl.tensor,
    D: tl.constexpr, FRAMES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    in_pooled, in_x, frame_stride, frames, inside = _program_tile(sources, slots, D, ROWS, COLUMNS)
    share = tl.load(d_pooled + in_pooled, mask=inside, other=0.0).to(tl.float32) / frames.to(tl.float32)
    for frame in tl.static_range(FRAMES):
        tl.store(d_x + in_x + frame * frame_stride, share.to(d_x.dtype.element_ty), mask=inside & (frame < frames))


@lru_cache(maxsize=16)
def _source_table(grids: tuple[Grid, ...], merge: int, device: torch.device) -> Tensor:
    """int64 (slots, 3), a row per output patch: its patch in the first frame, patches per frame, frames."""
    tables, start = [], 0
    for t, h, w in grids:
        first_frame = torch.arange(start, start + h * w, device="cpu")
        patch = rearrange(first_frame, "(h mh w mw) -> (h w mh mw)", mh=merge, mw=merge, w=w // merge)
        tables.append(torch.stack([patch, torch.full_like(patch, h * w), torch.full_like(patch, t)], dim=1))
        start += t * h * w
    return upload(torch.cat(tables), device)


def _launch(kernel: Any, x: Tensor, pooled: Tensor, grid_thw: Tensor, merge: int) -> None:
    grids, width = grids_of(grid_thw), x.shape[1]
    sources = _source_table(grids, merge, x.device)
    rows, columns = 128 if INTERPRETED else 16, 128  # the interpreter's cost is per program
    with on_device_of(x):
        kernel[triton.cdiv(len(sources), rows), triton.cdiv(width, columns)](
            x, pooled, sources, len(sources), D=width, FRAMES=max(t for t, _, _ in grids), ROWS=rows, COLUMNS=columns
        )


def _empty_pooled(x: Tensor, grid_thw: Tensor, merge: int, tokens: int) -> Tensor:
    return x.new_empty(tokens, merge * merge, x.shape[1])


def _empty_gradient(d_pooled: Tensor, grid_thw: Tensor, merge: int, patches: int) -> Tensor:
    return d_pooled.new_empty(patches, d_pooled.shape[2])


# The output's length is an argument, because tracing knows shapes and cannot read `grid_thw`.
@torch.library.custom_op("moonvit3d::pool_merge", mutates_args=())
def pool_merge_op(x: Tensor, grid_thw: Tensor, merge: int, tokens: int) -> Tensor:
    pooled = _empty_pooled(x, grid_thw, merge, tokens)
    _launch(pool_merge_forward_kernel, x.contiguous(), pooled, grid_thw, merge)
    return pooled


@torch.library.custom_op("moonvit3d::pool_merge_backward", mutates_args=())
def pool_merge_backward_op(d_pooled: Tensor, grid_thw: Tensor, merge: int, patches: int) -> Tensor:
    d_x = _empty_gradient(d_pooled, grid_thw, merge, patches)
    _launch(pool_merge_backward_kernel, d_x, d_pooled.contiguous(), grid_thw, merge)
    return d_x


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, int, int], output: Tensor) -> None:
    x, grid_thw, ctx.merge, _ = inputs
    ctx.patches = x.shape[0]
    ctx.save_for_backward(grid_thw)


def _backward(ctx: Any, d_pooled: Tensor) -> tuple[Tensor, None, None, None]:
    return pool_merge_backward_op(d_pooled, *ctx.saved_tensors, ctx.merge, ctx.patches), None, None, None


pool_merge_op.register_fake(_empty_pooled)
pool_merge_backward_op.register_fake(_empty_gradient)
pool_merge_op.register_autograd(_backward, setup_context=_save)


def pool_merge(x: Tensor, groups: Groups, merge: int) -> Tensor:
    """The mean over each group's frames, in windows of merge x merge: (patches, D) -> (tokens, merge^2, D)."""
    pooled: Tensor = pool_merge_op(x, groups.grid_thw, merge, sum(h * w for _, h, w in groups.grids) // merge**2)
    return pooled
