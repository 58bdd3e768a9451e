"""int8 linear layers for the blocks, on oneDNN. Weights are scaled per output channel and activations per token.

A few channels of a vision transformer are far larger than the rest, and would use up the range of a token. So
activations and weights are both rotated by a block Hadamard matrix first. That leaves their product as it is,
spreads each outlier over 64 channels, and needs no calibration data.
"""

import platform
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from moonvit3d.model.backends.primitives import cpu_kernels, passes_probe
from moonvit3d.model.layout import never_compiled
from moonvit3d_kernels.cpu import library
from moonvit3d_kernels.cpu.reference import ZERO_LEVEL, Rows, rotate

# Without VNNI, x86 adds two products in 16 bits, and 2 * 255 * 64 is the most that fits.
_WEIGHT_LEVELS = (127, 64)


def _pack(levels: Tensor) -> Tensor:
    packed: Tensor = torch.ops.onednn.qlinear_prepack(levels.to(torch.int8), None)
    return packed


def _unpack(packed: Tensor) -> Tensor:
    return packed.to_dense().T.contiguous()


def _multiply(levels: Tensor, packed: Tensor, scales: Tensor, bias: Tensor, dtype: torch.dtype) -> Tensor:
    """`levels @ weight.T * scales + bias`, for uint8 levels."""
    zeros = torch.zeros_like(scales, dtype=torch.int64)
    output: Tensor = torch.ops.onednn.qlinear_pointwise(
        levels, 1.0, 0, packed, scales, zeros, bias, 1.0, 0, dtype, "none", [], ""
    )
    return output


@cache
def _weight_levels() -> int | None:
    """The largest weight that this CPU multiplies exactly. None if torch has no int8 product for it."""

    def is_exact(top: int) -> bool:
        weight, ones = torch.full((32, 64), top, dtype=torch.int8), torch.ones(32, dtype=torch.float32)
        packed = _pack(weight)
        sums = _multiply(torch.full((8, 64), 255, dtype=torch.uint8), packed, ones, ones, torch.float32)
        return bool((sums == 64 * 255 * top + 1).all()) and torch.equal(_unpack(packed), weight)

    return next((top for top in _WEIGHT_LEVELS if passes_probe(lambda top=top: is_exact(top))), None)  # type: ignore[misc]


class Int8Linear(nn.Module):
    """For inference on a CPU."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self._bias = None if linear.bias is None else linear.bias.detach()
        self._set_weight(rotate(linear.weight.detach()))

    def _set_weight(self, rotated: Tensor) -> None:
        self._top = _weight_levels() or 0
        self._scales = rotated.abs().amax(1).clamp_min(1e-30) / self._top
        levels = (rotated / self._scales[:, None]).round()
        self._packed = _pack(levels)
        self._zero_correction = -ZERO_LEVEL * levels.sum(1) * self._scales

    def product(self, rows: Rows, dtype: torch.dtype) -> Rows:
        """From quantized rows. The next kernel applies their scales and the bias as it reads the result."""
        return Rows(
            _multiply(rows.values, self._packed, self._scales, self._zero_correction, dtype), rows.scales, self._bias
        )

    @never_compiled
    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad:
            raise ValueError("An int8 model has no gradients. Use torch.no_grad(), or load it without quantize.")
        kernels = cpu_kernels()
        quantized = kernels.convert(Rows(x.reshape(-1, self.in_features).float().contiguous()), torch.uint8)
        output = kernels.convert(self.product(quantized, torch.float32), torch.float32).values
        return output.view(*x.shape[:-1], self.out_features)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_packed": _unpack(self._packed)}  # oneDNN's layout cannot be copied

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_int8(torch.device("cpu"), torch.float32, "auto")
        vars(self).update(state, _packed=_pack(state["_packed"]))
        if self._top > (_weight_levels() or 0):  # pickled on a CPU with a wider range
            self._set_weight(state["_packed"] * self._scales[:, None])


def has_good_int8() -> bool:
    """Whether int8 is worth using unasked: it is slow without our vectorised kernels, and rough with 7-bit weights."""
    return library.chosen() not in (None, "portable") and _weight_levels() == max(_WEIGHT_LEVELS)


def check_int8(device: torch.device, dtype: torch.dtype, backend: str) -> None:
    if device.type != "cpu" or dtype != torch.float32 or backend == "triton":
        raise ValueError("quantize='int8' runs on a CPU, in float32, and not with Triton. Drop one of the options.")
    if _weight_levels() is None:
        raise ValueError(
            f"quantize='int8' needs oneDNN's int8 matrix product, which torch {torch.__version__} does not have for "
            f"this CPU ({platform.machine()}). Load the model without quantize."
        )


def quantize_blocks(blocks: Iterable[nn.Module]) -> None:
    for block in blocks:
        for name, module in list(block.named_modules()):
            if isinstance(module, nn.Linear):
                block.set_submodule(name, Int8Linear(module))
