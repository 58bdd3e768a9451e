"""The torch back end for inference on a CPU: the same arithmetic in reused memory.

A large fresh tensor comes from the operating system page by page, which costs a quarter as much as the matrix
product that fills it. So every large result here is written into a buffer that lasts for the whole pass.
"""

import math
from collections.abc import Iterator

import torch
from timm.layers.mlp import Mlp
from torch import Tensor, nn

from moonvit3d.model.backends.int8 import Int8Linear
from moonvit3d.model.backends.reference import Norm, Ops

_GELU_ELEMENTS = 2**19  # a piece and its temporary stay in the cache between the steps
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


def gelu_tanh_(x: Tensor) -> Tensor:
    """In place, as `x * sigmoid(2u)`: that equals `x * (1 + tanh(u)) / 2`, and torch's sigmoid is the faster."""
    slope = x.new_tensor(_GELU_SLOPE)
    scratch = x.new_empty(min(x.numel(), _GELU_ELEMENTS))
    for piece in x.view(-1).split(_GELU_ELEMENTS):
        gate = torch.addcmul(slope, piece, piece, value=0.044715 * _GELU_SLOPE, out=scratch[: len(piece)])
        piece.mul_(gate.mul_(piece).sigmoid_())
    return x


def _is_plain(*modules: nn.Module) -> bool:
    """Whether going around the modules' `forward` is safe: no hook, no adapter, and nothing being traced."""
    return not torch.compiler.is_compiling() and all(
        type(module) in (nn.Linear, Int8Linear, Mlp) and not module._forward_hooks and not module._forward_pre_hooks
        for module in modules
    )


class CpuOps(Ops):
    """A result of `linear` or `mlp` is valid until the next one of the same width."""

    chunk_rows = 2048  # of the MLP: bounds the widest buffer, and is enough for a product to reach full speed

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, int], Tensor] = {}

    def linear(self, x: Tensor, layer: nn.Module) -> Tensor:
        if not _is_plain(layer):
            return super().linear(x, layer)
        assert isinstance(layer, nn.Linear | Int8Linear)
        return self._linear_into(x, layer, self._buffer("output", len(x), layer.out_features))

    def mlp(self, x: Tensor, mlp: Mlp) -> Tensor:
        if not _is_plain(mlp, mlp.fc1, mlp.fc2):
            return super().mlp(x, mlp)
        assert isinstance(mlp.fc1, nn.Linear | Int8Linear) and isinstance(mlp.fc2, nn.Linear | Int8Linear)
        output = self._buffer("output", *x.shape)
        for rows, output_rows in self._chunks(x, output):
            self._linear_into(self._linear_gelu(rows, mlp.fc1), mlp.fc2, output_rows)
        return output

    def add_norm(self, x: Tensor, update: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        return x.add_(update), norm(x)

    def rope(self, qkv: Tensor, rotary: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # inductor has no complex numbers
            return super().rope(qkv, rotary)
        torch.view_as_complex(qkv[:, :2].unflatten(-1, (-1, 2))).mul_(torch.view_as_complex(rotary)[:, None, None])
        return qkv

    def _chunks(self, x: Tensor, out: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        count = math.ceil(len(x) / self.chunk_rows)
        return zip(x.chunk(count), out.chunk(count), strict=True)

    def _buffer(self, role: str, rows: int, width: int) -> Tensor:
        if (role, width) not in self._buffers:  # the first request is the largest
            self._buffers[role, width] = torch.empty(rows, width, dtype=torch.float32, device="cpu")
        return self._buffers[role, width][:rows]

    def _linear_into(self, x: Tensor, layer: nn.Linear | Int8Linear, out: Tensor) -> Tensor:
        if isinstance(layer, Int8Linear):
            return layer.forward(x, out)
        if layer.bias is None:
            return torch.mm(x, layer.weight.T, out=out)
        return torch.addmm(layer.bias, x, layer.weight.T, out=out)

    def _linear_gelu(self, x: Tensor, layer: nn.Linear | Int8Linear) -> Tensor:
        return gelu_tanh_(self._linear_into(x, layer, self._buffer("hidden", len(x), layer.out_features)))
