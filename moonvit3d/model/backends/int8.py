"""int8 linear layers for the blocks, on oneDNN. Weights are scaled per output channel and activations per token.

A few channels of a vision transformer are far larger than the rest, and would use up the range of a token. So
activations and weights are both rotated by a block Hadamard matrix first. That leaves their product as it is,
spreads each outlier over 16 channels, and needs no calibration data.
"""

import math
import platform
from collections.abc import Iterable

import torch
from torch import Tensor, nn

_ROTATION_SIZE = 16
_WEIGHT_LEVELS = 64  # not 127: without VNNI, x86 adds two products in 16 bits, and 2 * 255 * 64 is the most that fits
_CHUNK_ELEMENTS = 2**19  # stays in the cache through the steps of quantizing


def _hadamard(size: int) -> Tensor:
    """Orthogonal and symmetric."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    return matrix / math.sqrt(size)


class Int8Linear(nn.Module):
    """For inference on a CPU, in float32."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.out_features = linear.out_features
        self._rotation = _hadamard(math.gcd(linear.in_features, _ROTATION_SIZE))
        weight = self._rotate(linear.weight.detach())
        self._weight_scale = weight.abs().amax(1).clamp_min(1e-30) / _WEIGHT_LEVELS
        levels = (weight / self._weight_scale[:, None]).round()
        self._packed = torch.ops.onednn.qlinear_prepack(levels.to(torch.int8), None)
        self._weight_zero = torch.zeros(self.out_features, dtype=torch.int64)
        bias = torch.zeros(self.out_features) if linear.bias is None else linear.bias.detach()
        self._offset_terms = torch.stack([levels.sum(1) * self._weight_scale, bias])  # (2, out)

    def forward(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """With `x = step * levels + low`, this is `step * (levels @ W.T + low / step * W.sum(1) + bias / step)`."""
        if x.requires_grad:
            raise ValueError("An int8 model has no gradients. Use torch.no_grad(), or load it without quantize.")
        levels, step, low = self._quantize(x)
        out = torch.mm(torch.cat([low / step, 1 / step], dim=1), self._offset_terms, out=out)
        torch.ops.onednn.qlinear_pointwise.binary(
            levels, 1.0, 0, self._packed, self._weight_scale, self._weight_zero, out, None,
            1.0, 0, torch.float32, 1.0, 0, "sum", 1.0, "none", [], "",
        )  # fmt: skip
        return out.mul_(step)

    def _rotate(self, x: Tensor) -> Tensor:
        return (x.reshape(-1, len(self._rotation)) @ self._rotation).view(x.shape)

    def _quantize(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """uint8 levels, (rows, in), with each row's step and lowest value, (rows, 1)."""
        levels = torch.empty(x.shape, dtype=torch.uint8)
        steps, lows = [], []
        rows = max(1, _CHUNK_ELEMENTS // x.shape[1])
        for piece, chunk_levels in zip(x.split(rows), levels.split(rows), strict=True):
            rotated = self._rotate(piece)
            low = rotated.amin(1, keepdim=True)
            step = ((rotated.amax(1, keepdim=True) - low) / 255).clamp_min(1e-12)
            # Casting truncates, so half a step is added. Going through int16 is twice as fast as going straight.
            chunk_levels.copy_(rotated.sub_(low - step / 2).mul_(1 / step).to(torch.int16))
            steps.append(step)
            lows.append(low)
        return levels, torch.cat(steps), torch.cat(lows)


def check_int8(device: torch.device, dtype: torch.dtype, backend: str) -> None:
    if device.type != "cpu" or dtype != torch.float32 or backend == "triton":
        raise ValueError("quantize='int8' runs on a CPU, in float32, with the torch back end. Drop one of the options.")
    if not _int8_works():
        raise ValueError(
            f"quantize='int8' needs oneDNN's int8 matrix product, which torch {torch.__version__} does not have for "
            f"this CPU ({platform.machine()}). Load the model without quantize."
        )


def _int8_works() -> bool:
    if platform.machine().lower() not in ("x86_64", "amd64"):  # elsewhere oneDNN may fall back to a slow reference
        return False
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        linear, x = nn.Linear(64, 32), torch.randn(8, 64)
        try:
            return torch.allclose(Int8Linear(linear)(x), linear(x), atol=0.05)
        except (AttributeError, RuntimeError):
            return False


def quantize_blocks(blocks: Iterable[nn.Module]) -> None:
    for block in blocks:
        for name, module in list(block.named_modules()):
            if isinstance(module, nn.Linear):
                block.set_submodule(name, Int8Linear(module))
