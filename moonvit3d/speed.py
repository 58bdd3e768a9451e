"""How fast this hardware is, for telling the user how long to wait."""

import statistics
import time

import torch

TYPICAL_EFFICIENCY = 0.8  # of the rate below, for a whole model


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of a product of the shape that the MLP has: the practical limit of this hardware."""
    rows = 1024 if device.type == "cpu" else 16384
    a, b, out = (torch.ones(shape, device=device, dtype=dtype) for shape in ((rows, 1152), (4304, 1152), (rows, 4304)))
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        torch.mm(a, b.T, out=out)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * rows * 1152 * 4304 / statistics.median(seconds[1:])
