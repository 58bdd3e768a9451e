"""What each kernel computes, in plain differentiable PyTorch.

`cu_seqlens` is int32 (sequences + 1,): where each sequence begins, and where the last one ends. It stays on the
host, so that reading it never waits for a device.
"""

from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor


def require(condition: bool, rule: str) -> None:
    if not condition:
        raise ValueError(f"{rule}.")


def check_attention(qkv: Tensor, cu_seqlens: Tensor) -> None:
    """Raise a ValueError for arguments that would make a kernel read or write outside its buffers."""
    require(qkv.ndim == 4 and qkv.shape[1] == 3, f"qkv must be (patches, 3, heads, d), not {tuple(qkv.shape)}")
    require(cu_seqlens.ndim == 1 and cu_seqlens.dtype in (torch.int32, torch.int64), "cu_seqlens must be integers")
    offsets = cu_seqlens.tolist()
    is_rising = offsets[:1] == [0] and offsets[-1] == len(qkv) and offsets == sorted(offsets)
    require(is_rising, f"cu_seqlens must rise from 0 to {len(qkv)}, and is {offsets[:8]}")


def attention(qkv: Tensor, cu_seqlens: Tensor) -> Tensor:
    """Non-causal attention inside each sequence: (patches, 3, heads, d) -> (patches, heads, d)."""
    output: Tensor = (_attention_op if torch.compiler.is_compiling() else _attention)(qkv, cu_seqlens)
    return output


def _attention(qkv: Tensor, cu_seqlens: Tensor) -> Tensor:
    """One call per run of equal lengths. A dense mask over the packed sequence would need quadratic memory."""
    runs = [(length, len(list(run))) for length, run in groupby(cu_seqlens.diff().tolist())]
    sizes = [length * count for length, count in runs]

    outputs = []
    for (_, count), run in zip(runs, qkv.split(sizes), strict=True):
        q, k, v = rearrange(run, "(s n) three heads d -> three s heads n d", s=count).unbind()
        outputs.append(rearrange(F.scaled_dot_product_attention(q, k, v), "s heads n d -> (s n) heads d"))
    return outputs[0].contiguous() if len(outputs) == 1 else torch.cat(outputs)


# Behind an op, the compiler does not see the lengths, and so does not compile again when they change.
_attention_op = torch.library.custom_op("moonvit3d::reference_attention", _attention, mutates_args=())


@torch.library.custom_op("moonvit3d::reference_attention_backward", mutates_args=())
def _attention_backward_op(qkv: Tensor, cu_seqlens: Tensor, d_output: Tensor) -> Tensor:
    """Written out, because autograd is off inside an op. One head at a time bounds the memory."""
    d_qkv, scale, offsets = qkv.new_empty(qkv.shape), qkv.shape[-1] ** -0.5, cu_seqlens.tolist()
    for rows in map(slice, offsets, offsets[1:]):
        for head in range(qkv.shape[2]):
            (q, k, v), d_out = qkv[rows, :, head].unbind(1), d_output[rows, head]
            weights = (q @ k.T * scale).softmax(1)
            d_weights = d_out @ v.T
            d_scores = weights * (d_weights - (weights * d_weights).sum(1, keepdim=True)) * scale
            d_qkv[rows, :, head] = torch.stack([d_scores @ k, d_scores.T @ q, weights.T @ d_out], dim=1)
    return d_qkv


def _backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, None]:
    return _attention_backward_op(*ctx.saved_tensors, d_output), None


_attention_op.register_fake(lambda qkv, *_: qkv.new_empty(qkv.shape[0], *qkv.shape[2:]))
_attention_op.register_autograd(_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
_attention_backward_op.register_fake(lambda qkv, *_: qkv.new_empty(qkv.shape))


def rope(qkv: Tensor, rotary: Tensor) -> Tensor:
    """Rotate each pair of adjacent channels of q and k. `rotary` is float32 (patches, d / 2, 2): cosine, sine."""
    qk, v = qkv.split([2, 1], dim=-3)
    even, odd = qk.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = rotary[:, None, None].unbind(-1)
    rotated = torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2)
    return torch.cat([rotated.to(qkv.dtype), v], dim=-3)


def pool_merge(x: Tensor, index: Tensor, offsets: Tensor) -> Tensor:
    """(patches, D) -> (slots, D). Slot s is the mean of the rows `index[offsets[s]:offsets[s + 1]]`."""
    return F.embedding_bag(index, x, offsets, mode="mean", include_last_offset=True)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, rms: bool) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps) if rms else F.layer_norm(x, weight.shape, weight, bias, eps)


def add_norm(
    x: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None, eps: float, rms: bool
) -> tuple[Tensor, Tensor]:
    """`x + update`, and that sum after LayerNorm or RMSNorm."""
    x = x + update
    return x, norm(x, weight, bias, eps, rms)
