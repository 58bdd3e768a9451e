"""Calls the compiled kernels. ctypes releases the GIL, and each call uses as many threads as torch does."""

import ctypes
from pathlib import Path

import torch
from torch import Tensor

from moonvit3d_kernels.cpu.reference import PANEL, ROTATION, SPAN, Int8Weight, Rows
from moonvit3d_kernels.reference import check_attention, require

MAX_HEAD_SIZE = 128
_FLOATS = torch.float32, torch.bfloat16
PRODUCT_DTYPES = {"avx2": (torch.float32,), "avx512_vnni": _FLOATS}  # the builds that have matrix products
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.uint8: 2}  # as in vectors.h


class _RowsStruct(ctypes.Structure):
    _fields_ = (*((name, ctypes.c_void_p) for name in Rows._fields), ("dtype", ctypes.c_int64))


def _address(tensor: Tensor | None) -> int | None:
    if tensor is None:
        return None
    require(tensor.is_cpu and tensor.is_contiguous(), "Tensors must be contiguous and on the CPU")
    return tensor.data_ptr()


def _to_c(argument: Rows | Tensor | float | None) -> object:
    if isinstance(argument, Rows):
        return ctypes.pointer(_RowsStruct(*map(_address, argument), _DTYPES[argument.values.dtype]))
    if argument is None or isinstance(argument, Tensor):
        return ctypes.c_void_p(_address(argument))
    return ctypes.c_int64(argument) if isinstance(argument, int) else ctypes.c_double(argument)


def _empty_like(x: Tensor, dtype: torch.dtype) -> Rows:
    require(dtype in _DTYPES, f"The kernels cannot write {dtype}")
    rows, width = x.shape
    if dtype != torch.uint8:
        return Rows(x.new_empty(rows, width, dtype=dtype))
    return Rows(x.new_empty(rows, width + -width % ROTATION, dtype=dtype), x.new_empty(rows, 1, dtype=torch.float32))


def _check(rows: Rows, *float32: Tensor) -> None:
    """C trusts what it is given, so anything that could make it leave a buffer is refused here."""
    values, scales, bias = rows
    require(values.ndim == 2 and values.dtype in _FLOATS, f"Rows must be a float matrix, not {values.dtype}")
    expected = [(scales, (len(values), 1)), (bias, values.shape[1:]), *((each, values.shape) for each in float32)]
    for tensor, shape in expected:
        _expect(tensor, shape, torch.float32)


def _expect(tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if tensor is not None and (tensor.shape != shape or tensor.dtype != dtype):
        raise ValueError(f"A {dtype} tensor of shape {tuple(shape)} was expected.")


def _int8_layout(channels: int, depth: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype of each tensor of an `Int8Weight`."""
    require(depth > 0 and depth % SPAN == 0, f"The depth must be a multiple of {SPAN}, not {depth}")
    panels, spans = -(-channels // PANEL), depth // SPAN
    return [
        ((panels, spans, 4, PANEL, 2, 2), torch.int8),
        ((panels, spans, 1, PANEL, 2, 1), torch.int16),
        ((panels, PANEL), torch.float32),
        ((panels, PANEL), torch.int32),
    ]


def _as(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype).contiguous()


class Kernels:
    """The functions of `moonvit3d_kernels.cpu.reference`, on contiguous tensors. `x` and its `out` are float32."""

    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library))
        self._product_dtypes = PRODUCT_DTYPES.get(library.name.split("-")[0], ())

    def convert(self, rows: Rows, dtype: torch.dtype) -> Rows:
        _check(rows)
        output = _empty_like(rows.values, dtype)
        self._call("convert", rows, output, *rows.values.shape)
        return output

    def add(self, x: Tensor, update: Rows, out: Tensor) -> None:
        _check(update, x, out)
        self._call("add", update, x, out, *x.shape)

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, rms: bool, dtype: torch.dtype) -> Rows:
        _check(Rows(x))
        return self._add_norm(None, Rows(x), None, weight, bias, eps, rms, dtype)

    def add_norm(
        self, x: Tensor, update: Rows, out: Tensor,
        weight: Tensor, bias: Tensor | None, eps: float, rms: bool, dtype: torch.dtype,
    ) -> Rows:  # fmt: skip
        _check(update, x, out)
        return self._add_norm(x, update, out, weight, bias, eps, rms, dtype)

    def gelu(self, rows: Rows, dtype: torch.dtype) -> Rows:
        _check(rows)
        # In place where it can be: a second buffer of this size makes malloc hand memory back after every block.
        output = Rows(rows.values) if rows.values.dtype == dtype else _empty_like(rows.values, dtype)
        self._call("gelu", rows, output, *rows.values.shape)
        return output

    def rope(self, qkv: Rows, rotary: Tensor | None, out: Tensor) -> None:
        _check(qkv)
        rows, three, heads, head_size = out.shape
        require(three == 3 and qkv.values.shape == (rows, 3 * heads * head_size), "out must have the size of qkv")
        require(out.dtype in _FLOATS, f"out must be float32 or bfloat16, not {out.dtype}")
        require(rotary is None or rotary.shape == (rows, head_size / 2, 2), "rotary must be (rows, head size / 2, 2)")
        self._call("rope", qkv, _as(rotary, torch.float32), head_size, Rows(out), *qkv.values.shape)

    def attention(self, qkv: Tensor, cu_seqlens: Tensor, quantized: bool = False) -> Tensor:
        check_attention(qkv, cu_seqlens)
        patches, _, heads, head_size = qkv.shape
        require(qkv.dtype in _FLOATS, f"qkv must be float32 or bfloat16, not {qkv.dtype}")
        require(0 < head_size <= MAX_HEAD_SIZE, f"The head size must be 1 to {MAX_HEAD_SIZE}, not {head_size}")
        output = qkv.new_empty(patches, heads, head_size)
        sizes = len(cu_seqlens) - 1, heads, head_size
        offsets = _as(cu_seqlens, torch.int32)
        self._call("attention", qkv.contiguous(), output, offsets, _DTYPES[qkv.dtype], *sizes, quantized)
        return output

    def product(
        self, rows: Rows, weight: Tensor | Int8Weight, bias: Tensor | None = None, with_gelu: bool = False,
        out: Tensor | None = None,
    ) -> Rows:  # fmt: skip
        """Only the builds in `PRODUCT_DTYPES` have it. An int8 weight must be from this build's `quantize_weight`."""
        x = rows.values
        require(x.ndim == 2 and x.numel() > 0 and rows.bias is None, "Rows must be a matrix with no bias, not empty")
        count, depth = x.shape
        if isinstance(weight, Int8Weight):
            name, channels, operands = "int8_product", weight.channels, list(weight[:4])
            require(x.dtype == torch.uint8 and rows.scales is not None, "An int8 weight must get quantized rows")
            _expect(rows.scales, (count, 1), torch.float32)
            for tensor, (shape, dtype) in zip(operands, _int8_layout(channels, depth), strict=True):
                _expect(tensor, shape, dtype)
        else:
            name, channels, operands = "float_product", len(weight), [weight]
            require(self.multiplies(x) and rows.scales is None, "Rows must be floats that this build multiplies")
            _expect(weight, (channels, depth), x.dtype)
        out = x.new_empty(count, channels, dtype=torch.float32) if out is None else out
        require(channels > 0 and out.dtype in _FLOATS, "The weight must not be empty, and out must be floats")
        _expect(out, (count, channels), out.dtype)
        _expect(bias := _as(bias, torch.float32), (channels,), torch.float32)
        self._call(name, rows, *operands, bias, with_gelu, Rows(out), count, channels, depth)
        return Rows(out)

    def multiplies(self, x: Tensor) -> bool:
        """Whether `product` takes such floats. It reads bfloat16 in pairs."""
        return x.dtype in self._product_dtypes and x.shape[-1] * x.itemsize % 4 == 0

    def quantize_weight(self, weight: Tensor) -> Int8Weight:
        """From float32 (channels, depth). Only the builds in `PRODUCT_DTYPES` have it."""
        require(weight.ndim == 2 and weight.dtype == torch.float32, "The weight must be a float32 matrix")
        levels, multipliers, scales, starts = (
            weight.new_empty(shape, dtype=dtype) for shape, dtype in _int8_layout(*weight.shape)
        )
        self._call("quantize_weight", weight, levels, multipliers, scales, starts, *weight.shape)
        return Int8Weight(levels, multipliers, scales, starts, len(weight))

    def _add_norm(
        self, x: Tensor | None, update: Rows, out: Tensor | None,
        weight: Tensor, bias: Tensor | None, eps: float, rms: bool, dtype: torch.dtype,
    ) -> Rows:  # fmt: skip
        is_wide = all(each is None or each.shape == update.values.shape[1:] for each in (weight, bias))
        require(is_wide, "The weight and bias must be as wide as the rows")
        normed = _empty_like(update.values, dtype)
        affine = _as(weight, torch.float32), _as(bias, torch.float32)
        self._call("add_norm", update, x, out, *affine, float(eps), rms, normed, *update.values.shape)
        return normed

    def _call(self, name: str, *arguments: Rows | Tensor | float | None) -> None:
        getattr(self._library, name)(*map(_to_c, (*arguments, torch.get_num_threads())))
