"""The "cpu" back end: the fastest matrix products at hand, and our C++ kernels for everything between them.

The kernels are for inference. Where gradients are wanted, it runs as "torch" does.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from moonvit3d.model.backends import primitives
from moonvit3d.model.backends.fusing import is_plain_inference, is_stock, norm_arguments
from moonvit3d.model.backends.int8 import Int8Linear
from moonvit3d.model.backends.primitives import cpu_kernels, describe_kernels, has_bfloat16
from moonvit3d.model.backends.reference import Backend
from moonvit3d.model.block import Block
from moonvit3d.model.layout import Sequences
from moonvit3d_kernels.cpu.ops import MAX_HEAD_SIZE, PRODUCT_DTYPES
from moonvit3d_kernels.cpu.reference import Rows

# Enough for a product to reach full speed. The widest result stays under the 32 MB up to which malloc reuses memory.
_CHUNK_ROWS = 1600


def cpu_limitation(device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    """Why this back end cannot run a model, if it cannot."""
    if device.type != "cpu":
        return f"the model is on '{device}'"
    if dtype not in (torch.float32, torch.bfloat16):
        return f"it takes float32 or bfloat16, not {dtype}"
    return f"it takes head sizes up to {MAX_HEAD_SIZE}, not {head_size}" if head_size > MAX_HEAD_SIZE else None


class _TunedLinear(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: object, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        if (
            function is F.linear
            and not keywords
            and all(each is None or is_plain_inference(each) for each in arguments)
        ):
            return primitives.linear(*arguments)
        return function(*arguments, **keywords or {})


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, dtype: torch.dtype) -> None:
        self.kernels = describe_kernels()
        self._kernels, self._dtype = cpu_kernels(), dtype

    def run_block(self, block: nn.Module, x: Tensor, sequences: Sequences) -> Tensor:
        """The result is float32 where the block is fused, so that rounding does not add up in the residual stream."""
        if is_plain_inference(x) and is_stock(block):
            return self._fused_block(block, x.float().contiguous(), sequences)
        with self.linear_layers():
            return super().run_block(block, x.to(self._dtype), sequences)

    def linear_layers(self) -> AbstractContextManager[object]:
        return nullcontext() if torch.is_grad_enabled() or torch.compiler.is_compiling() else _TunedLinear()

    def attention(self, qkv: Tensor, sequences: Sequences) -> Tensor:
        if not is_plain_inference(qkv) or cpu_limitation(qkv.device, qkv.dtype, qkv.shape[-1]):
            return super().attention(qkv, sequences)
        return self._kernels.attention(qkv, sequences.cu_seqlens)

    def _fused_block(self, block: Block, x: Tensor, sequences: Sequences) -> Tensor:
        """`Block.forward`, with one sweep over memory between any two products."""
        kernels, rotary, fc1, fc2 = self._kernels, sequences.rotary, block.mlp.fc1, block.mlp.fc2
        chunk_rows = math.ceil(len(x) / math.ceil(len(x) / _CHUNK_ROWS))
        chunks = [slice(start, start + chunk_rows) for start in range(0, len(x), chunk_rows)]

        qkv = x.new_empty(len(x), *block.qkv_shape, dtype=_result_dtype(block.wqkv))
        for rows in chunks:
            normed = kernels.norm(x[rows], *norm_arguments(block.norm0), _operand_dtype(block.wqkv))
            product = _product(normed, block.wqkv, qkv[rows].flatten(1))
            if rotary is not None or not _has_own_product(normed, block.wqkv):  # or else qkv is complete
                kernels.rope(product, None if rotary is None else rotary[rows], qkv[rows])
        quantized = isinstance(block.wqkv, Int8Linear)
        attended = kernels.attention(qkv, sequences.cu_seqlens, quantized=quantized).flatten(1)

        output = torch.empty_like(x)
        for rows in chunks:
            update = _product(self._as_operand(Rows(attended[rows]), block.wo), block.wo)
            normed = kernels.add_norm(x[rows], update, output[rows], *norm_arguments(block.norm1), _operand_dtype(fc1))
            kernels.add(output[rows], _product(self._hidden(normed, fc1, fc2), fc2), output[rows])
        return output

    def _hidden(self, normed: Rows, fc1: Any, fc2: Any) -> Rows:
        """The GELU of fc1's result, as fc2 takes it. Our own products apply GELU themselves."""
        if _has_own_product(normed, fc1):
            return self._as_operand(_product(normed, fc1, with_gelu=True), fc2)
        return self._kernels.gelu(_product(normed, fc1), _operand_dtype(fc2))

    def _as_operand(self, rows: Rows, layer: Any) -> Rows:
        dtype = _operand_dtype(layer)
        return rows if rows.values.dtype == dtype else self._kernels.convert(rows, dtype)


def _operand_dtype(layer: Any) -> torch.dtype:
    return torch.uint8 if isinstance(layer, Int8Linear) else layer.weight.dtype


def _result_dtype(layer: Any) -> torch.dtype:
    if isinstance(layer, Int8Linear):  # bfloat16's rounding is small beside int8's
        return torch.bfloat16 if has_bfloat16() else torch.float32
    return _operand_dtype(layer)


def _has_own_product(rows: Rows, layer: Any) -> bool:
    if isinstance(layer, Int8Linear):
        return layer.scheme in PRODUCT_DTYPES
    return primitives.takes_own_product(rows.values, layer.weight, layer.bias)


def _product(rows: Rows, layer: Any, out: Tensor | None = None, with_gelu: bool = False) -> Rows:
    """Only our own products write into `out`, and apply GELU."""
    if out is None:
        channels = layer.out_features if isinstance(layer, Int8Linear) else len(layer.weight)  # it may be pruned
        out = rows.values.new_empty(len(rows.values), channels, dtype=_result_dtype(layer))
    if isinstance(layer, Int8Linear):
        return layer.product(rows, out, with_gelu)
    if _has_own_product(rows, layer):
        return cpu_kernels().product(rows, layer.weight, layer.bias, with_gelu, out)
    return Rows(primitives.linear(rows.values, layer.weight, layer.bias))
