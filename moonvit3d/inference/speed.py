"""How fast this hardware is, to tell the user how long to wait."""

import statistics
import time

import torch
import torch.nn.functional as F

from moonvit3d.model.backends.selection import choose_backend

TYPICAL_EFFICIENCY = 0.8  # of the rate below, for a whole model


@torch.no_grad()
def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of the MLP's first product, as the back end runs it: the practical limit of this hardware."""
    rows = 1024 if device.type == "cpu" else 16384
    x, weight = (torch.ones(size, 1152, device=device, dtype=dtype) for size in (rows, 4304))
    seconds = []
    with choose_backend("auto" if device.type == "cpu" else "torch", device, dtype, head_size=72).linear_layers():
        for _ in range(6):
            start = time.perf_counter()
            F.linear(x, weight)[0, 0].item()
            seconds.append(time.perf_counter() - start)
    return 2 * rows * 1152 * 4304 / statistics.median(seconds[1:])
