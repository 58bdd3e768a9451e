"""What each kernel computes, in plain differentiable PyTorch."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from moonvit3d_kernels.groups import Groups


def attention(qkv: Tensor, groups: Groups) -> Tensor:
    """Non-causal attention inside each group: (patches, 3, heads, d) -> (patches, heads, d)."""
    outputs = []
    for (count, _), run in zip(groups.runs, groups.split_runs(qkv), strict=True):
        q, k, v = rearrange(run, "(g n) three heads d -> three g heads n d", g=count).unbind()
        outputs.append(rearrange(F.scaled_dot_product_attention(q, k, v), "g heads n d -> (g n) heads d"))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def rope(qkv: Tensor, rotary: Tensor) -> Tensor:
    """Turn each pair of adjacent channels of q and k. `rotary` is float32 (patches, d / 2, 2): cosine, sine."""
    even, odd = rearrange(qkv[:, :2], "n qk heads (pairs two) -> two n qk heads pairs", two=2).unbind()
    cos, sin = rotary[:, None, None].unbind(-1)
    rotated = torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2)
    return torch.cat([rotated.to(qkv.dtype), qkv[:, 2:]], dim=1)


def pool_merge(x: Tensor, groups: Groups, merge: int) -> Tensor:
    """The mean over each group's frames, in windows of merge x merge: (patches, D) -> (tokens, merge^2, D)."""
    outputs = []
    for (_, (t, h, w)), run in zip(groups.runs, groups.split_runs(x), strict=True):
        pooled = rearrange(run, "(g t h w) d -> g t h w d", t=t, h=h, w=w).mean(1)
        outputs.append(rearrange(pooled, "g (h mh) (w mw) d -> (g h w) (mh mw) d", mh=merge, mw=merge))
    return torch.cat(outputs)


def add_norm(
    x: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None, eps: float, rms: bool
) -> tuple[Tensor, Tensor]:
    """`x + update`, and that sum after LayerNorm or RMSNorm."""
    x = x + update
    return x, F.rms_norm(x, weight.shape, weight, eps) if rms else F.layer_norm(x, weight.shape, weight, bias, eps)
