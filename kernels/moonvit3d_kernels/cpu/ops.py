"""Calls the compiled kernels. ctypes releases the GIL, and each call uses as many threads as torch does."""

import ctypes
from pathlib import Path

import torch
from torch import Tensor

from moonvit3d_kernels.cpu.reference import ROTATION, Rows
from moonvit3d_kernels.reference import Keys

MAX_HEAD_SIZE = 128
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.uint8: 2}  # as in vectors.h


class _RowsStruct(ctypes.Structure):
    _fields_ = (*((name, ctypes.c_void_p) for name in Rows._fields), ("dtype", ctypes.c_int64))


def _address(tensor: Tensor | None) -> int | None:
    if tensor is None:
        return None
    assert tensor.is_cpu and tensor.is_contiguous()
    return tensor.data_ptr()


def _to_c(argument: Rows | Tensor | float | None) -> object:
    if isinstance(argument, Rows):
        return ctypes.pointer(_RowsStruct(*map(_address, argument), _DTYPES[argument.values.dtype]))
    if argument is None or isinstance(argument, Tensor):
        return ctypes.c_void_p(_address(argument))
    return ctypes.c_int64(argument) if isinstance(argument, int) else ctypes.c_double(argument)


def _empty_like(x: Tensor, dtype: torch.dtype) -> Rows:
    rows, width = x.shape
    if dtype != torch.uint8:
        return Rows(x.new_empty(rows, width, dtype=dtype))
    return Rows(x.new_empty(rows, width + -width % ROTATION, dtype=dtype), x.new_empty(rows, 1, dtype=torch.float32))


def _as(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype).contiguous()


class Kernels:
    """The functions of `moonvit3d_kernels.cpu.reference`, on contiguous tensors. `x` and its `out` are float32."""

    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library))

    def convert(self, rows: Rows, dtype: torch.dtype) -> Rows:
        output = _empty_like(rows.values, dtype)
        self._call("convert", rows, output, *rows.values.shape)
        return output

    def add(self, x: Tensor, update: Rows, out: Tensor) -> None:
        assert x.shape == update.values.shape == out.shape and x.dtype == out.dtype == torch.float32
        self._call("add", update, x, out, *x.shape)

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, rms: bool, dtype: torch.dtype) -> Rows:
        return self._add_norm(None, Rows(x), None, weight, bias, eps, rms, dtype)

    def add_norm(
        self, x: Tensor, update: Rows, out: Tensor,
        weight: Tensor, bias: Tensor | None, eps: float, rms: bool, dtype: torch.dtype,
    ) -> Rows:  # fmt: skip
        assert x.shape == update.values.shape == out.shape and x.dtype == out.dtype == torch.float32
        return self._add_norm(x, update, out, weight, bias, eps, rms, dtype)

    def gelu(self, rows: Rows, dtype: torch.dtype) -> Rows:
        # In place where it can be: a second buffer of this size makes malloc hand memory back after every block.
        output = Rows(rows.values) if rows.values.dtype == dtype else _empty_like(rows.values, dtype)
        self._call("gelu", rows, output, *rows.values.shape)
        return output

    def rope(self, qkv: Rows, rotary: Tensor | None, out: Tensor) -> None:
        rows, _, _, head_size = out.shape
        assert qkv.values.numel() == out.numel() and (rotary is None or rotary.numel() == rows * head_size)
        self._call("rope", qkv, _as(rotary, torch.float32), head_size, Rows(out), *qkv.values.shape)

    def attention(
        self, qkv: Tensor, cu_seqlens: Tensor, key_weights: Tensor | None = None, keys: Keys | None = None
    ) -> Tensor:
        patches, _, heads, head_size = qkv.shape
        assert head_size <= MAX_HEAD_SIZE and cu_seqlens[-1] == patches
        output = qkv.new_empty(patches, heads, head_size)
        key_rows, cu_keys = (None, cu_seqlens) if keys is None else (keys.rows, keys.cu_seqlens)
        self._call(
            "attention", qkv.contiguous(), output, _as(cu_seqlens, torch.int32), _as(key_weights, torch.float32),
            _as(key_rows, torch.int32), _as(cu_keys, torch.int32),
            _DTYPES[qkv.dtype], len(cu_seqlens) - 1, heads, head_size,
        )  # fmt: skip
        return output

    def _add_norm(
        self, x: Tensor | None, update: Rows, out: Tensor | None,
        weight: Tensor, bias: Tensor | None, eps: float, rms: bool, dtype: torch.dtype,
    ) -> Rows:  # fmt: skip
        assert weight.shape == update.values.shape[1:]
        normed = _empty_like(update.values, dtype)
        affine = _as(weight, torch.float32), _as(bias, torch.float32)
        self._call("add_norm", update, x, out, *affine, float(eps), rms, normed, *update.values.shape)
        return normed

    def _call(self, name: str, *arguments: Rows | Tensor | float | None) -> None:
        getattr(self._library, name)(*map(_to_c, (*arguments, torch.get_num_threads())))
