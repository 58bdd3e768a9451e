"""The ops that a block is made of, once per back end. The only module that imports the kernels."""

from itertools import accumulate

import torch
from timm.layers.mlp import Mlp
from torch import Tensor, nn

from moonvit3d_kernels import reference
from moonvit3d_kernels.groups import Groups, upload

__all__ = ["Groups", "Norm", "Ops", "TritonOps", "VarlenOps"]

Norm = nn.LayerNorm | nn.RMSNorm


def _norm_arguments(norm: Norm) -> tuple[Tensor, Tensor | None, float, bool]:
    assert norm.eps is not None
    return norm.weight, getattr(norm, "bias", None), norm.eps, isinstance(norm, nn.RMSNorm)


class Ops:
    """Plain PyTorch: differentiable, on any device, and the reference for the other back ends.

    An instance lives for one pass. An op may overwrite its first argument, which a block never reads again.
    """

    name = "torch"

    def linear(self, x: Tensor, layer: nn.Module) -> Tensor:
        output: Tensor = layer(x)
        return output

    def mlp(self, x: Tensor, mlp: Mlp) -> Tensor:
        output: Tensor = mlp(x)
        return output

    def add_norm(self, x: Tensor, update: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        return reference.add_norm(x, update, *_norm_arguments(norm))

    def rope(self, qkv: Tensor, rotary: Tensor) -> Tensor:
        return reference.rope(qkv, rotary)

    def attention(self, qkv: Tensor, groups: Groups) -> Tensor:
        return reference.attention(qkv, groups)

    def pool_merge(self, x: Tensor, groups: Groups, merge: int) -> Tensor:
        return reference.pool_merge(x, groups, merge)


class TritonOps(Ops):
    """Our kernels. Matrix products stay with torch."""

    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        try:
            from moonvit3d_kernels import add_norm, attention, launch, pool_merge, rope
        except ImportError as error:
            raise ValueError(f"Triton cannot be imported ({error}). Use backend='torch'.") from error
        launch.check_runnable(device, dtype)
        self._add_norm, self._attention = add_norm.add_norm, attention.attention
        self._pool_merge, self._rope = pool_merge.pool_merge, rope.rope

    def add_norm(self, x: Tensor, update: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        if torch.is_grad_enabled():
            return super().add_norm(x, update, norm)
        return self._add_norm(x, update, *_norm_arguments(norm))

    def rope(self, qkv: Tensor, rotary: Tensor) -> Tensor:
        return self._rope(qkv, rotary)

    def attention(self, qkv: Tensor, groups: Groups) -> Tensor:
        return self._attention(qkv, groups)

    def pool_merge(self, x: Tensor, groups: Groups, merge: int) -> Tensor:
        return self._pool_merge(x, groups, merge)


class VarlenOps(TritonOps):
    """Our kernels around torch's own packed attention."""

    name = "triton+varlen_attn"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        from torch.nn.attention.varlen import varlen_attn

        super().__init__(device, dtype)
        self._varlen_attn = varlen_attn
        self._offsets: Tensor | None = None  # every block of a pass has the same groups

    def attention(self, qkv: Tensor, groups: Groups) -> Tensor:
        lengths = [t * h * w for t, h, w in groups.grids]
        if self._offsets is None:
            offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
            self._offsets = offsets if torch.compiler.is_compiling() else upload(offsets, qkv.device)
        q, k, v = qkv.unbind(1)
        offsets = self._offsets.to(qkv.device, non_blocking=True)
        output = self._varlen_attn(q, k, v, offsets, offsets, max(lengths), max(lengths))
        assert isinstance(output, Tensor)
        return output
