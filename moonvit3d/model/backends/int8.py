"""int8 linear layers for the blocks. Weights are scaled per output channel and activations per token.

A few channels of a vision transformer are far larger than the rest, and would use up the range of a token. So
activations and weights are both rotated by a block Hadamard matrix first. That leaves their product as it is,
spreads each outlier over 64 channels, and needs no calibration data.

Without VNNI, x86 adds products of bytes in 16 bits, so the weights must be rounded to levels that cannot overflow.
"""

import platform
from collections.abc import Iterable
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _get_current_dispatch_mode as dispatch_mode

from moonvit3d.model.backends.primitives import cpu_kernels, load_kernels, passes_probe
from moonvit3d.model.layout import never_compiled
from moonvit3d_kernels.cpu import library, reference
from moonvit3d_kernels.cpu.ops import PRODUCT_DTYPES
from moonvit3d_kernels.cpu.reference import ZERO_LEVEL, Int8Weight, Rows, rotate

# One of our builds' products; oneDNN's with all 8 bits, which needs VNNI; or oneDNN's with pairs that add up to 128.
Scheme = Literal["avx2", "avx512_vnni", "full", "pairs"]


class _OneDnnWeight(NamedTuple):
    packed: Tensor
    scales: Tensor  # (channels,)
    zero_correction: Tensor  # (channels,): cancels the rows' ZERO_LEVEL

    @classmethod
    def from_levels(cls, levels: Tensor, scales: Tensor) -> "_OneDnnWeight":
        packed = torch.ops.onednn.qlinear_prepack(levels.to(torch.int8), None)
        return cls(packed, scales, -ZERO_LEVEL * levels.sum(1) * scales)

    def levels(self) -> Tensor:
        return self.packed.to_dense().T.contiguous()

    def multiply(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """`(x - ZERO_LEVEL) @ levels.T * scales`, for uint8 x."""
        zeros = torch.zeros_like(self.scales, dtype=torch.int64)
        output: Tensor = torch.ops.onednn.qlinear_pointwise(
            x, 1.0, 0, self.packed, self.scales, zeros, self.zero_correction, 1.0, 0, dtype, "none", [], ""
        )
        return output


@cache
def _onednn_is_exact(pair: tuple[int, int]) -> bool:
    """On the largest activations, and weights that repeat this pair."""

    def probe() -> bool:
        levels = torch.tensor(pair, dtype=torch.int8).repeat(32, 32)
        weight = _OneDnnWeight.from_levels(levels, torch.ones(32, dtype=torch.float32))
        sums = weight.multiply(torch.full((8, 64), 255, dtype=torch.uint8), torch.float32)
        return bool((sums == 32 * sum(pair) * (255 - ZERO_LEVEL)).all()) and torch.equal(weight.levels(), levels)

    return passes_probe(probe)


def _scheme() -> Scheme | None:
    """The fastest that is exact on this CPU."""
    if library.chosen() == "avx512_vnni":
        return "avx512_vnni"
    if _onednn_is_exact((127, 127)):
        return "full"
    if library.chosen() == "avx2":
        return "avx2"
    return "pairs" if _onednn_is_exact((127, 1)) else None


def _quantize(rotated: Tensor, scheme: Scheme | None) -> Int8Weight | _OneDnnWeight:
    if scheme in PRODUCT_DTYPES:
        return load_kernels(scheme).quantize_weight(rotated)
    scales = rotated.abs().amax(1).clamp_min(1e-30) / 127
    if scheme == "pairs":  # rounding adds at most 1 to a pair, whose sum is then a whole number under 129
        scales = scales.maximum((rotated[:, ::2] + rotated[:, 1::2]).abs().amax(1) / 127.9)
    return _OneDnnWeight.from_levels((rotated / scales[:, None]).round(), scales)


class Int8Linear(nn.Module):
    """For inference on a CPU."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.out_features, self.in_features = linear.weight.shape
        self._bias = None if linear.bias is None else linear.bias.detach()
        self.scheme = _scheme()
        self._weight = _quantize(rotate(linear.weight.detach()), self.scheme)

    def product(self, rows: Rows, out: Tensor, with_gelu: bool = False) -> Rows:
        """From quantized rows. Our own products write into `out`, and can apply GELU.

        oneDNN's only gives `out`'s dtype. The next kernel applies the rows' scales and the bias as it reads the result.
        """
        if isinstance(self._weight, _OneDnnWeight):
            assert not with_gelu
            return Rows(self._weight.multiply(rows.values, out.dtype), rows.scales, self._bias)
        kernels = reference if dispatch_mode() else load_kernels(self.scheme)  # FLOP counters cannot see C
        return kernels.product(rows, self._weight, self._bias, with_gelu, out)

    @never_compiled
    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad:
            raise ValueError("An int8 model has no gradients. Use torch.no_grad(), or load it without quantize.")
        kernels = cpu_kernels()
        quantized = kernels.convert(Rows(x.reshape(-1, self.in_features).float().contiguous()), torch.uint8)
        output = self.product(quantized, x.new_empty(len(quantized.values), self.out_features, dtype=torch.float32))
        return kernels.convert(output, torch.float32).values.view(*x.shape[:-1], self.out_features)

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(weight := self._weight, _OneDnnWeight):  # its layout cannot be copied
            return {**vars(self), "_weight": (weight.levels(), weight.scales)}
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_int8(torch.device("cpu"), torch.float32, "auto")
        vars(self).update(state, scheme=_scheme())
        stored = state["_weight"]
        if self.scheme != state["scheme"]:  # pickled on another kind of CPU
            rotated = stored.dequantized() if isinstance(stored, Int8Weight) else stored[0] * stored[1][:, None]
            self._weight = _quantize(rotated, self.scheme)
        elif not isinstance(stored, Int8Weight):
            self._weight = _OneDnnWeight.from_levels(*stored)


def has_good_int8() -> bool:
    """Whether int8 is worth using unasked. It is slow without our vector kernels."""
    return library.chosen() not in (None, "portable") and _scheme() is not None


def check_int8(device: torch.device, dtype: torch.dtype, backend: str) -> None:
    if device.type != "cpu" or dtype != torch.float32 or backend == "triton":
        raise ValueError("quantize='int8' runs on a CPU, in float32, and not with Triton. Drop one of the options.")
    if _scheme() is None:
        raise ValueError(
            f"quantize='int8' needs oneDNN's int8 matrix product, which torch {torch.__version__} does not have for "
            f"this CPU ({platform.machine()}). Load the model without quantize."
        )


def quantize_blocks(blocks: Iterable[nn.Module]) -> None:
    for block in blocks:
        for name, module in list(block.named_modules()):
            if isinstance(module, nn.Linear):
                block.set_submodule(name, Int8Linear(module))
