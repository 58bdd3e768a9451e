"""How fast this hardware is, for has_texture the user how long to wait."""

import statistics
import time

import torch
from torch import nn

from moonvit3d.model.backends.selection import choose_ops

TYPICAL_EFFICIENCY = 0.8  # of the rate below, for a whole model


@torch.no_grad()
def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of the MLP's first product, as the back end runs it: the practical limit of this hardware."""
    rows = 1024 if device.type == "cpu" else 16384
    x, ops = torch.ones(rows, 1152, device=device, dtype=dtype), choose_ops("torch", device, dtype, head_size=72)
    layer = nn.Linear(1152, 4304, bias=False, device="meta")  # leaves the caller's random state alone
    layer.weight = nn.Parameter(x.new_ones(4304, 1152))
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        ops.linear(x, layer)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * rows * 1152 * 4304 / statistics.median(seconds[1:])
