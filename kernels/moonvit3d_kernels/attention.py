"""Launches the attention kernels, as differentiable torch ops."""

from typing import Any

import torch
from torch import Tensor

from moonvit3d_kernels.attention_kernels import attention_dkv_kernel, attention_dq_kernel, attention_forward_kernel
from moonvit3d_kernels.launch import on_device_of
from moonvit3d_kernels.reference import check_attention
from moonvit3d_kernels.tiles import Tile, backward_tile, block_table, forward_tile, split_head


def _launch(kernel: Any, tile: Tile, cu_seqlens: Tensor, qkv: Tensor, *buffers: Tensor) -> None:
    patches, _, heads, head_size = qkv.shape
    main, tail = split_head(head_size)
    blocks = block_table(tuple(cu_seqlens.tolist()), tile.block_m, qkv.device)
    # Strides are compile-time constants: a run-time stride of 72 would give 2-byte loads and no pipelining.
    kernel[len(blocks), heads](
        qkv, *buffers, blocks, patches,
        SCALE=head_size**-0.5, WIDTH=heads * head_size, D=head_size, MAIN=main, TAIL=tail,
        BLOCK_M=tile.block_m, BLOCK_N=tile.block_n, num_warps=tile.warps, num_stages=tile.stages,
        **({"maxnreg": tile.registers} if tile.registers else {}),
    )  # fmt: skip


def _empty_outputs(qkv: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    patches, _three, heads, head_size = qkv.shape
    return qkv.new_empty(patches, heads, head_size), qkv.new_empty(heads, patches, dtype=torch.float32)


def launch_forward(qkv: Tensor, cu_seqlens: Tensor, tile: Tile | None = None) -> tuple[Tensor, Tensor]:
    check_attention(qkv, cu_seqlens)
    output, log_sum_exp = _empty_outputs(qkv)
    with on_device_of(qkv):
        tile = tile or forward_tile(qkv.shape[-1], qkv.dtype)
        _launch(attention_forward_kernel, tile, cu_seqlens, qkv.contiguous(), output, log_sum_exp)
    return output, log_sum_exp


def launch_backward(
    qkv: Tensor, cu_seqlens: Tensor, output: Tensor, log_sum_exp: Tensor, d_output: Tensor,
    tile: Tile | None = None,
) -> Tensor:  # fmt: skip
    qkv, d_output = qkv.contiguous(), d_output.contiguous()
    d_qkv, deltas = qkv.new_empty(qkv.shape), log_sum_exp.new_empty(log_sum_exp.shape)
    with on_device_of(qkv):
        tile = tile or backward_tile(qkv.shape[-1], qkv.dtype)
        _launch(attention_dq_kernel, tile, cu_seqlens, qkv, output, log_sum_exp, d_output, deltas, d_qkv)
        _launch(attention_dkv_kernel, tile, cu_seqlens, qkv, log_sum_exp, d_output, deltas, d_qkv)
    return d_qkv


@torch.library.custom_op("moonvit3d::attention", mutates_args=())
def attention_op(qkv: Tensor, cu_seqlens: Tensor) -> tuple[Tensor, Tensor]:
    return launch_forward(qkv, cu_seqlens)


@torch.library.custom_op("moonvit3d::attention_backward", mutates_args=())
def attention_backward_op(
    qkv: Tensor, cu_seqlens: Tensor, output: Tensor, log_sum_exp: Tensor, d_output: Tensor
) -> Tensor:
    return launch_backward(qkv, cu_seqlens, output, log_sum_exp, d_output)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, *output)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, d_output: Tensor, _d_log_sum_exp: Tensor) -> tuple[Tensor, None]:
    return attention_backward_op(*ctx.saved_tensors, d_output), None


attention_op.register_fake(_empty_outputs)
attention_backward_op.register_fake(lambda qkv, *_: qkv.new_empty(qkv.shape))
attention_op.register_autograd(_backward, setup_context=_save)


def attention(qkv: Tensor, cu_seqlens: Tensor) -> Tensor:
    """As `reference.attention`."""
    output: Tensor = attention_op(qkv, cu_seqlens)[0]
    return output
